"""Real weights, from the Hugging Face Hub. `make test-models` runs these."""

import pytest
import torch
import transformers

from opreg.torch import from_exported
from tests.torch.importer.harness import decomposed
from tests.torch.importer.models import IMAGES, TEXT, export_model, largest_error

pytestmark = [pytest.mark.peer, pytest.mark.models]

MODELS = {
    "distilbert/distilgpt2": ("AutoModelForCausalLM", TEXT),
    "sentence-transformers/all-MiniLM-L6-v2": ("AutoModel", TEXT),
    "microsoft/resnet-50": ("AutoModelForImageClassification", IMAGES),
    "HuggingFaceTB/SmolLM2-135M-Instruct": ("AutoModelForCausalLM", TEXT),
}


@pytest.mark.parametrize("name", MODELS)
def test_agrees_with_pytorch_at_another_shape(name):
    loader, inputs = MODELS[name]
    model = getattr(transformers, loader).from_pretrained(name, dtype=torch.float32)
    model.config.use_cache = False
    graph = from_exported(export_model(model, inputs))
    kwargs = inputs.make(3, 14)
    for form, each in {"whole": graph, "decomposed": decomposed(graph)}.items():
        error = largest_error(each, model, kwargs)
        print(f"\n{name}, {form}: {len(each.nodes)} nodes, largest error {error:.1e}", end="")
        assert error < 1e-3
