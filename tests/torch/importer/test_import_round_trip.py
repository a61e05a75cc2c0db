"""Models from PyTorch to a graph and back, at other sizes than the export's."""

import pytest
import torch
import transformers
from torch.export import Dim
from torch.utils._pytree import tree_leaves

from opreg.torch import from_exported, to_module
from tests.torch.importer import test_import_pretrained as pretrained
from tests.torch.importer.models import export_model, largest_error
from tests.torch.importer.test_import_models import exported

pytestmark = pytest.mark.peer


def round_trip(model, program):
    """The module, and for each of its parameters the model's own."""
    graph, signature = from_exported(program), program.graph_signature
    named = dict(model.named_parameters(remove_duplicate=False))
    named |= dict(model.named_buffers(remove_duplicate=False))
    targets = [spec.target for spec in signature.input_specs if spec.target in named]
    originals = list({id(named[name]): named[name] for name in targets}.values())
    for tensor, original in zip(graph.parameters, originals, strict=True):
        tensor.requires_grad = original.requires_grad
    return to_module(graph), [original for original in originals if original.requires_grad]


def errors(module, model, originals, kwargs):
    """The largest of the results, and the largest of a gradient relative to the largest one."""
    got, want = module(**kwargs), model(**kwargs)
    assert type(got) is type(want) and got.keys() == want.keys()
    weights = [torch.randn_like(y) / y.numel() ** 0.5 for y in tree_leaves(want)]
    ours = torch.autograd.grad(tree_leaves(got), list(module.parameters()), weights)
    theirs = torch.autograd.grad(tree_leaves(want), originals, weights)

    def largest(a, b):
        return max((x - y).abs().max().item() for x, y in zip(a, b, strict=True))

    scale = max(gradient.abs().max().item() for gradient in theirs)
    return largest(tree_leaves(got), tree_leaves(want)), largest(ours, theirs) / scale


@pytest.mark.parametrize("name", ["gpt2", "bert", "llama", "resnet"])
def test_results_and_gradients_agree(name):
    model, inputs, program = exported(name)
    module, originals = round_trip(model, program)
    for shape in ((3, 9), (1, 4)):
        assert max(errors(module, model, originals, inputs.make(*shape))) < 1e-4


def test_a_model_compiles_once_for_all_sizes_and_exports_again():
    model, inputs, program = exported("gpt2")
    module, _ = round_trip(model, program)
    compiled = torch.compile(module, backend="aot_eager", fullgraph=True, dynamic=True)
    with torch.no_grad():
        compiled(**inputs.make(2, 5))
        with torch.compiler.set_stance("fail_on_recompile"):
            kwargs = inputs.make(3, 9)
            torch.testing.assert_close(compiled(**kwargs).logits, model(**kwargs).logits)
    shapes = {name: dict.fromkeys(axes, Dim.DYNAMIC) for name, axes in inputs.dynamic.items()}
    again = torch.export.export(module, (), inputs.make(2, 5), dynamic_shapes=shapes)
    assert largest_error(from_exported(again), model, kwargs) < 1e-4


@pytest.mark.models
@pytest.mark.parametrize("name", pretrained.MODELS)
def test_a_pretrained_model_comes_back(name):
    loader, inputs = pretrained.MODELS[name]
    model = getattr(transformers, loader).from_pretrained(name, dtype=torch.float32)
    model.config.use_cache = False
    module, originals = round_trip(model, export_model(model, inputs))
    found = errors(module, model, originals, inputs.make(3, 14))
    print(f"\n{name}, back: largest error {found[0]:.1e}, of a gradient {found[1]:.1e}", end="")
    assert max(found) < 1e-3
