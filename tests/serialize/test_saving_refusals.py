"""What cannot be saved, and saves that fail half way."""

import collections
import itertools
import os
import sys
import threading

import numpy as np
import pytest

import opreg
from tests.saving import samples

X = np.ones(2)


def doubling():
    return opreg.capture(lambda x: x * 2)(X)


class Settings(dict):
    pass


def closed_over_generator(x, rng=np.random.default_rng(0)):  # noqa: B008
    return samples.noise(x, rng)


@pytest.mark.parametrize(
    ("fn", "arguments", "message"),
    [
        (
            closed_over_generator,
            [X],
            r"call of saved::noise at .*refusals\.py:\d+ holds a Generator",
        ),
        (lambda x: samples.note(x, [object()]), [X], r"saved::note at .*refusals\.py:\d+ holds a"),
        (lambda x: samples.note(x, np.array([None])), [X], "saved::note .* the dtype object"),
        (lambda x: samples.note(x, opreg.ops.saved.tail), [X], "saved::note .* Op"),
        (lambda x, act: act(x), [X, np.tanh], "the argument act holds a ufunc"),
        (lambda x: Settings(a=x), [X], "the result holds a Settings"),
        (lambda x: collections.defaultdict(os.getcwd, a=x), [X], "the result holds a defaultdict"),
        (lambda x: type("Local", (), {}), [X], "the result holds the class Local"),
    ],
)
def test_what_is_no_plain_data_is_refused_by_its_place(path, fn, arguments, message):
    path.write_bytes(b"old")
    graph = opreg.capture(fn)(*arguments)
    with pytest.raises(opreg.GraphFileError, match=message):
        graph.save(path)
    assert path.read_bytes() == b"old"
    assert os.listdir(path.parent) == [path.name]


def test_a_graph_that_closes_over_another_capture_is_refused(path):
    with pytest.raises(opreg.GraphFileError, match="another capture"):
        opreg.capture(lambda x: opreg.capture(lambda y: x + y)(X).save(path))(X)


def test_a_graph_whose_abstract_impl_was_replaced_is_not_saved(path):
    graph = opreg.capture(lambda x: samples.tail(x))(X)
    with opreg.Library("saved") as lib:
        lib.impl("tail", "Abstract", override=True)(lambda x: x[2:])
        with pytest.raises(opreg.GuardError, match="saved::tail"):
            graph.save(path)


@pytest.mark.parametrize("given", [None, 3, "", "a\0b"])
def test_a_path_must_be_one(given):
    with pytest.raises(opreg.CallError, match="takes a path"):
        doubling().save(given)
    with pytest.raises(opreg.CallError, match="takes a path"):
        opreg.Graph.load(given)


def test_errors_of_the_system_name_the_given_path(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    for name in ("missing/graph", ".", "pipe"):
        with pytest.raises(OSError) as caught:
            doubling().save(tmp_path / name)
        assert caught.value.filename == str(tmp_path / name)
    assert os.listdir(tmp_path) == ["pipe"]
    with pytest.raises(FileNotFoundError):
        opreg.Graph.load(tmp_path / "missing")


@pytest.mark.parametrize("name", ["größe é\u00a0(1).v2", "x" * 255, b"bytes"])
def test_any_name_will_do(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    doubling().save(name)
    assert os.listdir() == [os.fsdecode(name)]
    assert opreg.Graph.load(name)(X).tolist() == [2, 2]


def test_saving_over_a_file_keeps_its_permissions_and_links_to_it(path):
    path.write_bytes(b"old")
    path.chmod(0o640)
    link = path.with_name("latest")
    link.symlink_to(path)
    doubling().save(link)
    assert link.is_symlink()
    assert path.stat().st_mode & 0o777 == 0o640
    assert opreg.Graph.load(path)(X).tolist() == [2, 2]


def test_ctrl_c_at_any_line_leaves_the_old_file_or_the_new(path):
    graph = doubling()
    graph.save(path)
    new, outcomes = path.read_bytes(), set()
    for stop in itertools.count():
        path.write_bytes(b"old")
        lines = itertools.count()

        def interrupt(frame, event, arg, stop=stop, lines=lines):
            if not frame.f_code.co_filename.endswith(("container.py", "_serialize/__init__.py")):
                return None
            if event == "line" and next(lines) == stop:
                raise KeyboardInterrupt
            return interrupt

        before = sys.gettrace()
        sys.settrace(interrupt)
        try:
            graph.save(path)
            break
        except KeyboardInterrupt:
            outcomes.add(path.read_bytes())
            assert os.listdir(path.parent) == [path.name]
        finally:
            sys.settrace(before)
    assert outcomes == {b"old", new}


def test_threads_that_save_to_one_path_leave_a_whole_file(path):
    results = []

    def work(k):
        graph = opreg.capture(lambda x: x * np.full(2000, k)[:, None])(X)
        for _ in range(3):
            graph.save(path)
            results.append(np.unique(opreg.Graph.load(path)(X)).size)

    threads = [threading.Thread(target=work, args=[k]) for k in range(8)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert results == [1] * 24


def test_no_file_is_written_that_would_not_load(path):
    sizes = iter([2, 3])
    with opreg.Library("fickle") as lib:
        op = lib.define("op(Tensor x) -> Tensor")
        op.impl_abstract(lambda x: np.empty_like(x, shape=next(sizes)))
        with pytest.raises(opreg.GraphFileError, match=r"would not load.*fickle::op"):
            opreg.capture(op)(X).save(path)
    assert not path.exists()
