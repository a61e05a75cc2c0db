"""The random programs of `tests/fuzz/programs` through `to_module`."""

import numpy as np
import torch

import opreg
import opreg.torch
from opreg.torch._arrays import tensor_over
from tests.fuzz.programs import Runner, oracle
from tests.fuzz.programs.checking import Wrong, judged
from tests.fuzz.programs.gradients import check_slopes
from tests.fuzz.programs.kernels import JOURNAL
from tests.fuzz.programs.runners import opreg_names

# A module has copies of its parameters, and PyTorch has no negative strides for a kernel to see.
WITHOUT = frozenset({"closed-over Tensor that overlaps an input", "layout-sensitive kernel"})


def _upright(x):
    """The key that turns an array's reversed axes round, and back."""
    if not isinstance(x, np.ndarray) or all(stride >= 0 for stride in x.strides):
        return None
    return tuple(slice(None, None, -1 if stride < 0 else 1) for stride in x.strides)


def _turned(arguments, keys):
    return [x if key is None else x[key] for x, key in zip(arguments, keys, strict=True)]


def _as_torch(x):
    if isinstance(x, np.generic):
        return torch.from_numpy(np.array(x))
    return tensor_over(x) if isinstance(x, np.ndarray) else x


def module_of(fn, examples, lower=lambda graph: graph, **options):
    """The graph, its module, and the module's arguments for those of `fn`.

    An argument with a reversed axis goes in upright, and the graph turns it.
    """
    keys = [*map(_upright, examples)]
    graph = opreg.capture(lambda *xs: fn(*_turned(xs, keys)), **options)(*_turned(examples, keys))

    def convert(arguments):
        if [*map(_upright, arguments)] != keys:
            raise opreg.GuardError("other axes are reversed than in the capture. Capture again.")
        return [*map(_as_torch, _turned(arguments, keys))]

    return graph, opreg.torch.to_module(lower(graph)), convert


def runner(name, wrap=lambda module: module, without=WITHOUT, **options):
    """`wrap` makes the function to call of the module."""

    def prepare(fn, examples):
        graph, module, convert = module_of(fn, examples, **options)
        call, own = wrap(module), module.state_dict()
        held = [(p.numpy(), own.get(f"p{i}")) for i, p in enumerate(graph.parameters)]
        held = [(array, tensor.numpy()) for array, tensor in held if tensor is not None]

        def run(*arguments):
            pairs = zip(graph._signature.slots, arguments, strict=True)
            for slot, x in pairs:
                is_written = slot.kind == "array" and graph._signature.sources[slot.content].written
                if is_written and not x.flags.writeable:
                    raise opreg.GuardError("a torch tensor cannot be read-only. Pass a copy.")
            if any(np.shares_memory(x, p.numpy()) for x in arguments for p in graph.parameters):
                raise opreg.GuardError("a module has a copy of each parameter. Pass other arrays.")
            given, before = convert(arguments), [array.copy() for array, _ in held]
            for array, copy in held:
                copy[...] = array
            results = call(*given)
            for (array, copy), old in zip(held, before, strict=True):
                if copy.tobytes() != old.tobytes():
                    array[...] = copy
            return [_as_numpy(y, held) for y in results]

        return run

    return Runner(name, prepare, without=without, layouts=False, aliasing=False)


def _as_numpy(y, held):
    array = y.detach().numpy()
    is_lent = any(np.may_share_memory(array, copy) for _, copy in held)
    return array.copy() if is_lent else array


def _functional(module):
    """Inside a dual level a derivative may be asked for, so nothing is written in place."""

    def call(*arguments):
        with torch.autograd.forward_ad.dual_level():
            return module(*arguments)

    return call


MODULE = runner("to_module")
DYNAMIC = runner("to_module, dynamic", dynamic=True)
FUNCTIONAL = runner("to_module, functional", _functional, dynamic=True)
DECOMPOSED = runner("to_module, decomposed", lower=opreg.decompose)
RUNNERS = (MODULE, DYNAMIC, FUNCTIONAL, DECOMPOSED)
NO_PARAMETERS = runner("to_module, no parameters", without=WITHOUT | {"closed-over Tensor"})


def check_sharing(program, runner):
    """Results share memory as NumPy's do, but for reversed views."""

    def trial():
        wanted = oracle.expected(program, program.data(1))
        if wanted is None:
            return False
        examples, buffers = program.data(0), program.data(1)
        run = runner.prepare(
            program.function(examples, opreg_names(program)), program.given(examples)
        )
        found = oracle.observe(run, program.given(buffers), buffers)
        kept = [i for i, y in enumerate(wanted.outputs) if isinstance(y, np.ndarray)]
        for outcome in (wanted, found):
            outcome.outputs = [outcome.outputs[i] for i in kept]
        text = program.source() + str(program.arguments)
        is_reversed = any(word in text for word in (":-1]", "::-", "flip", "turned", "rot90"))
        if not is_reversed and not np.array_equal(oracle.sharing(wanted), oracle.sharing(found)):
            raise Wrong("outputs share other memory")

    return judged(trial)


def gradient_check(wrap=lambda module: module, **options):
    """A judge that holds PyTorch's gradient through the module against finite differences."""

    def gradient(program):
        examples = program.data(0)
        fn = program.function(examples, opreg_names(program))
        _, module, convert = module_of(fn, program.given(examples), **options)
        buffers = program.data(1)
        leaves = [torch.tensor(buffer, requires_grad=True) for buffer in buffers]
        work = [leaf * 1 for leaf in leaves]  # A leaf may not be written.
        arguments = program.given(buffers)
        given = convert(arguments)
        views = {id(x): _same_view(x, buffers, work) for x in given if torch.is_tensor(x)}
        for x, argument, text in zip(given, arguments, program.arguments, strict=True):
            if isinstance(argument, np.generic):
                views[id(x)] = eval(text[1], {f"b{i}": w for i, w in enumerate(work)}).clone()
        JOURNAL.clear()
        loss = _loss_of([*wrap(module)(*[views.get(id(x), x) for x in given]), *work])
        found = torch.autograd.grad(loss + sum(0 * leaf.sum() for leaf in leaves), leaves)
        return loss.item(), [g.numpy() for g in found], len(JOURNAL.effects)

    def judge(program, runner):
        found = []

        def derivative(data, direction):
            found[:] = found or gradient(program)
            loss, gradients, effects = found
            terms = [g * d for g, d in zip(gradients, direction, strict=True)]
            return loss, np.concatenate(terms), effects

        return judged(lambda: check_slopes(program, derivative))

    return judge


def _same_view(x, buffers, work):
    for buffer, base in zip(buffers, work, strict=True):
        offset = x.data_ptr() - buffer.ctypes.data
        if 0 <= offset < buffer.nbytes:
            if 0 in x.stride():
                shape = [n if stride else 1 for n, stride in zip(x.shape, x.stride(), strict=True)]
                return base.as_strided(shape, x.stride(), offset // 8).expand(x.shape)
            return base.as_strided(x.shape, x.stride(), offset // 8)
    return x


def _loss_of(tensors):
    """The `loss_of` that the oracle takes."""
    total = 0
    for i, x in enumerate(tensors):
        weights = torch.cos(torch.arange(x.numel(), dtype=torch.float64) + i).reshape(x.shape)
        total = total + (x * weights).sum()
    return total
