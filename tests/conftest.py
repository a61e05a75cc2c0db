import pytest


@pytest.fixture(scope="session")
def distilgpt2():
    """The real model, for tests marked `peer`. All of them share it, so it is read-only."""
    from examples.gpt2.hub import load_model

    model = load_model()
    for weight in model.weights.values():
        weight.flags.writeable = False
    return model


@pytest.fixture
def tiny_gpt2():
    from tests.gpt2_models import random_gpt2

    return random_gpt2()
