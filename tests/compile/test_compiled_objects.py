"""`compile` on objects whose attributes change between calls."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose

import opreg

X = np.array([[1.0, -2.0], [3.0, 0.5]])


def make_model():
    class Model:
        activation, axes, options = np.tanh, (0,), {"shift": 0}

        def __init__(self):
            self.training, self.weight = True, np.ones(2)
            self.inner = Scale()
            self.words = dict.fromkeys(range(6000))

        def gate(self, x):
            return x

        def __call__(self, x):
            y = self.activation(self.gate(x) * self.weight).sum(self.axes) + self.options["shift"]
            return self.inner(y) * getattr(self, "extra", 1) * (2 if self.training else 1)

    return Model()


class Scale:
    def __init__(self):
        self.by = 1

    def __call__(self, x):
        return x * self.by


def as_argument(model):
    compiled = opreg.compile(type(model).__call__)
    return lambda x: compiled(model, x)


def as_method_argument(model):
    compiled, method = opreg.compile(lambda fn, x: fn(x)), model.__call__
    return lambda x: compiled(method, x)


def held_by_itself(model):
    model.fast = opreg.compile(model.__call__)
    return model.fast


WAYS = [opreg.compile, as_argument, as_method_argument, held_by_itself]


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(
    "change",
    [
        lambda m: setattr(m, "training", False),
        lambda m: setattr(m, "weight", np.full(2, 3.0)),
        lambda m: setattr(m, "activation", np.sin),
        lambda m: setattr(m, "axes", (1,)),
        lambda m: setattr(m, "gate", np.square),
        lambda m: setattr(m, "extra", 5),
        lambda m: setattr(m.inner, "by", 7),
        lambda m: m.options.update(shift=1),
    ],
)
def test_a_changed_model_is_captured_again(way, change):
    model = make_model()
    compiled = way(model)
    for _ in range(2):
        assert_allclose(compiled(X), model(X))
    change(model)
    assert_allclose(compiled(X), model(X))


def test_an_unchanged_model_is_captured_once_for_each_shape(captures):
    class Model:
        def __init__(self):
            self.seen, self.scale = [], opreg.leaf("objects::scale", Scale())
            self.fast = opreg.compile(self.forward)

        def forward(self, x):
            self.seen.append(x.shape)
            return self.scale(x)

        @opreg.compile
        def other(self, x):
            return x

    model = Model()
    for x in (X, X[0], X, X[0]):
        model.fast(x)
        model.other(1)
    assert model.seen == [(2, 2), (2,)] * 2 and len(captures) == 3
    model.scale.by = 3
    assert_allclose(model.fast(X), 3 * X)


def test_a_model_that_counts_and_logs_its_calls_goes_on_doing_so():
    class Spy:
        calls = 0

        def __init__(self):
            self.log = []

        def __call__(self, x):
            self.calls += 1
            self.log.append(x)
            return -x

    compiled = opreg.compile(spy := Spy())
    for step in range(3):
        assert_allclose(compiled(X + step), -X - step)
    assert spy.calls == 3 and [x[0, 0] for x in spy.log] == [1, 2, 3]


@pytest.mark.parametrize("way", WAYS)
def test_a_first_call_that_sets_up_does_not_stand_for_the_rest(way):
    class Average:
        def __init__(self):
            self.started, self.mean, self.table = False, opreg.tensor(0.0), None

        def __call__(self, x):
            if self.table is None:
                self.table = np.arange(2.0)
            self.mean[...] = (self.mean + x.mean()) / 2 if self.started else x.mean()
            self.started = True
            return x * self.table + self.mean

    eager, model = Average(), Average()
    compiled = way(model)
    for step in range(6):
        if step == 3:
            eager.started = model.started = False
            eager.table = model.table = np.ones(2)
        assert_allclose(compiled(X + step), eager(X + step).numpy())


def test_a_compiled_model_replaces_its_state_by_real_values():
    class Cell:
        def __init__(self):
            self.state = opreg.tensor(np.zeros(2))

        def __call__(self, x):
            self.state = self.state + x

    compiled = opreg.compile(cell := Cell())
    for _ in range(3):
        compiled(X[0])
    assert type(cell.state) is opreg.Tensor and cell.state.tolist() == [3, -6]


def test_a_pickled_graph_guards_the_object_of_a_method():
    method = Scale().__call__
    graph = opreg.capture(lambda fn, x: fn(x))(method, X)
    graph, method = pickle.loads(pickle.dumps((graph, method)))
    assert_allclose(graph(method, X), X)
    method.__self__.by = 2
    with pytest.raises(opreg.GuardError, match=r"fn\.by has changed"):
        graph(method, X)
