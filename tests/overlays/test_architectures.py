import pytest
import torch

from overlay_guard.errors import AdapterError
from overlay_guard.overlays import Adapter, load_adapter, save_adapter
from tests.overlays.support import MULTI_OVERLAY_ARCHITECTURES, NAMES, create_random_overlays
from tests.tiny import create_tiny_model

MODEL = create_tiny_model()
STATES = torch.randn(8, 32, generator=torch.Generator().manual_seed(0))
every_architecture = pytest.mark.parametrize(
    "architecture", ["code_free", *MULTI_OVERLAY_ARCHITECTURES]
)


def create_marks(adapter):
    return torch.arange(8) % 2 ** len(adapter.config.overlays)


@every_architecture
def test_a_new_adapter_does_nothing_and_can_learn(architecture):
    overlays = NAMES[: 1 if architecture == "code_free" else 3]
    adapter = Adapter.untrained(MODEL, overlays=overlays, architecture=architecture)
    delta = adapter(0, STATES, create_marks(adapter))
    assert not delta.any()
    (delta * STATES).sum().backward()
    assert any(weight.grad.any() for weight in adapter.at(0).parameters())


@pytest.mark.parametrize("architecture", MULTI_OVERLAY_ARCHITECTURES)
def test_overlapping_overlays_read_the_same_state_and_add_up(architecture):
    adapter = create_random_overlays(MODEL, architecture)
    red, blue, green, every = (adapter(1, STATES, torch.full((8,), m)) for m in (1, 2, 4, 7))
    assert not torch.allclose(red, blue)
    torch.testing.assert_close(every, red + blue + green)


@every_architecture
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_is_close_even_with_outliers(architecture, dtype):
    adapter, states = create_random_overlays(MODEL, architecture), STATES.to(dtype)
    states[::3, 5] = 3e4
    delta = adapter(0, states, create_marks(adapter))
    exact = adapter(0, states.float(), create_marks(adapter))
    assert delta.dtype == dtype
    assert (delta.float() - exact).norm() < 0.02 * exact.norm()


@every_architecture
@pytest.mark.parametrize("value", [0, 1, float("inf"), float("nan")])
def test_an_unmarked_token_gets_zero_whatever_its_state(architecture, value):
    adapter = create_random_overlays(MODEL, architecture)
    assert not adapter(0, torch.full((2, 32), value).float(), torch.zeros(2, dtype=int)).any()


@every_architecture
def test_it_traces_as_one_graph_and_reads_no_value(architecture):
    adapter = create_random_overlays(MODEL, architecture)
    torch.compiler.reset()
    compiled = torch.compile(adapter, fullgraph=True, backend="eager", dynamic=True)
    marks = create_marks(adapter).int()
    assert torch.equal(compiled(1, STATES, marks), adapter(1, STATES, marks))
    adapter.move_layer(1, torch.device("meta"))
    assert adapter(1, STATES.to("meta"), marks.to("meta")).shape == STATES.shape


@every_architecture
def test_an_update_shows_in_the_next_call(architecture):
    adapter, marks = create_random_overlays(MODEL, architecture), torch.ones(8, dtype=int)
    before = adapter(0, STATES.bfloat16(), marks)
    next(adapter.parameters()).mul_(2)
    assert not torch.equal(adapter(0, STATES.bfloat16(), marks), before)


@every_architecture
def test_every_architecture_round_trips_through_its_directory(architecture, tmp_path):
    adapter = create_random_overlays(MODEL, architecture).bfloat16()
    save_adapter(adapter, tmp_path)
    loaded, marks = load_adapter(tmp_path), create_marks(adapter)
    assert loaded.config.format_version == 3
    assert torch.equal(loaded(1, STATES, marks), adapter(1, STATES, marks))
    assert {weight.dtype for weight in loaded.requires_grad_().parameters()} == {torch.float32}


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"overlays": NAMES}, "code_free architecture supports one"),
        ({"overlays": ["a", "a"], "architecture": "mlp"}, "different names"),
        ({"overlays": ["red ink"]}, "overlays.0"),
        ({"overlays": [f"o{n}" for n in range(32)], "architecture": "mlp"}, "at most 31"),
        ({"architecture": "lora"}, "layervec"),
        ({"descriptions": {"other": "words"}}, "only the adapter's overlays"),
    ],
)
def test_an_impossible_adapter_is_rejected(fields, message):
    with pytest.raises(AdapterError, match=message):
        Adapter.untrained(MODEL, **fields)
