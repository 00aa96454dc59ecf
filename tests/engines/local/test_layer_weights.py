"""Which hooks keep a model from the runners that do not call its modules."""

import pytest
import torch

from overlay_guard.engines.local.layer_weights import ModelWeights
from overlay_guard.overlays import OverlaidModel
from tests.tiny import create_random_adapter, create_tiny_model


@pytest.mark.parametrize("name", ["", "model.layers.1", "model.layers.0.mlp", "lm_head"])
def test_only_a_callers_hook_prevents_a_description(name):
    model = create_tiny_model()
    OverlaidModel(model, create_random_adapter(model))
    model(torch.tensor([[5, 6]]), output_hidden_states=True)
    assert ModelWeights.from_model(model)
    model.get_submodule(name).register_forward_hook(lambda *_: None)
    assert ModelWeights.from_model(model) is None
