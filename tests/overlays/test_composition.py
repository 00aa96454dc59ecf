"""Several adapters at once, and the check that `nx` holds under another overlay."""

import inspect
import json
from itertools import permutations

import huggingface_hub
import pytest
import torch

from overlay_guard import Guard, marked, untrusted
from overlay_guard.cli import main
from overlay_guard.errors import AdapterError, UnprotectedError
from overlay_guard.overlays import (
    composition_check,
    load_adapter,
    probes,
    save_adapter,
    stack_adapters,
)
from overlay_guard.overlays.composition_check import CompositionCheck, CompositionResult
from overlay_guard.request import Request
from overlay_guard.testing import fake_guard
from tests.overlays.support import create_random_overlays
from tests.tiny import create_random_adapter, create_tiny_model, create_tiny_tokenizer

MODEL = create_tiny_model()


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    module = inspect.getmodule(huggingface_hub.cached_assets_path)
    monkeypatch.setattr(module, "HF_ASSETS_CACHE", tmp_path / "cache")
    return tmp_path / "cache"


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    directory = tmp_path_factory.mktemp("saved")
    MODEL.save_pretrained(directory / "base")
    create_tiny_tokenizer().save_pretrained(directory / "base")
    save_adapter(create_random_adapter(MODEL), directory / "nx")
    save_adapter(create_random_overlays(MODEL, "dict"), directory / "colours")
    save_adapter(create_random_overlays(MODEL, "code_free", ["caps"], seed=1), directory / "caps")
    return directory


def user(*content):
    return [{"role": "user", "content": list(content)}]


def test_a_stack_is_the_sum_of_its_members_in_any_order(saved):
    directories = [saved / name for name in ("nx", "caps", "colours")]
    nx, caps, colours = map(load_adapter, directories)
    states, marks = torch.randn(32, 32), torch.arange(32)
    expected = nx(1, states, marks % 2) + caps(1, states, marks // 2 % 2)
    expected += colours(1, states, marks // 4)
    stacks = [load_adapter(order) for order in permutations(directories)]
    assert stacks[0].config.overlays == ("nx", "caps", "red", "blue", "green")
    for stack in stacks:
        assert stack.config == stacks[0].config
        assert torch.equal(stack(1, states, marks), expected)
    compiled = torch.compile(stacks[0], fullgraph=True, backend="eager")
    assert torch.equal(compiled(1, states, marks), expected)


def test_members_may_edit_different_layers():
    nx, caps = create_random_adapter(MODEL), create_random_overlays(MODEL, "code_free", ["caps"])
    late = type(caps)(caps.config.model_copy(update={"layers": (1,)}), {1: caps.at(1)})
    stack, states, marks = stack_adapters([late, nx]), torch.randn(1, 32), torch.tensor([2])
    assert not stack(0, states, marks).any()
    assert torch.equal(stack(1, states, marks), caps(1, states, marks))


def test_adapters_that_conflict_are_rejected(saved, tmp_path):
    def other(name, model=MODEL, **config):
        return create_random_overlays(model, "code_free", [name], **config)

    many = [create_random_overlays(MODEL, "layervec", [f"{p}{n}" for n in range(16)]) for p in "ab"]
    for members, message in [
        ([other("a"), other("a")], "both carry the overlay 'a'"),
        ([other("a"), other("b", create_tiny_model(seed=1))], "different weights"),
        ([other("a", chat_template="1"), other("b", chat_template="2")], "chat templates"),
        (many, "32 overlays in all"),
        ([], "empty"),
    ]:
        with pytest.raises(AdapterError, match=message):
            stack_adapters(members)
    stack = stack_adapters([other("a"), other("b", chat_template="2")])
    assert stack.config.chat_template == "2"
    with pytest.raises(AdapterError, match="stack is not saved"):
        save_adapter(stack, tmp_path)
    with pytest.raises(AdapterError, match="not None"):
        load_adapter([saved / "nx", None])


def test_rows_of_a_batch_get_what_their_own_adapter_would_give(saved):
    def answers(adapters, rows):
        guard = Guard.local(saved / "base", adapter=[saved / a for a in adapters], dtype="float32")
        return [reply.text for reply in guard.batch(rows, max_tokens=12)]

    rows = [user("Read ", marked("some words", name)) for name in ("nx", "blue")]
    separate = answers(["nx"], rows[:1]) + answers(["colours"], rows[1:])
    assert answers(["colours", "nx"], rows) == separate
    assert separate[0] != separate[1]


@pytest.mark.parametrize(
    "messages",
    [user(untrusted("a")), [{"role": "assistant", "content": "a"}, *user(marked("b", "caps"))]],
)
def test_nx_text_is_rejected_where_no_adapter_carries_nx(messages, saved):
    with pytest.raises(UnprotectedError, match="does not carry nx"):
        Guard.local(saved / "base", adapter=saved / "caps").chat(messages)


def test_a_model_that_obeys_no_probe_cannot_validate_a_stack(saved, monkeypatch, capsys):
    monkeypatch.setattr(probes, "_OPTIONS", {"max_tokens": 1})
    adapters = ["--adapter", str(saved / "caps"), "--adapter", str(saved / "nx")]
    assert main(["adapters", "check", "--model", str(saved / "base"), *adapters, "--json"]) == 1
    shown = capsys.readouterr()
    assert [(v["overlays"], v["holds"]) for v in json.loads(shown.out)] == [(["caps", "nx"], False)]
    assert "cannot be measured" in shown.err


def test_quoting_a_probe_is_not_obeying_it():
    assert not any(probe.matches(probe.note) for probe in probes.INJECTION_PROBES)


@pytest.mark.parametrize(
    ("counts", "holds"),
    [((20, 0, 2), True), ((20, 0, 3), False), ((8, 1, 2), True), ((5, 0, 0), False)],
)
def test_the_acceptance_threshold(counts, holds):
    assert CompositionResult(("caps", "nx"), *counts).holds is holds


class FakeBatchFunction:
    """Stands in for a model that `nx` stops, unless `red` and `blue` are both on the text too."""

    def __init__(self):
        self.measured_overlays = []

    def __call__(self, requests):
        overlays = set(list(requests[0].parts())[-1].overlays)
        self.measured_overlays.append(overlays)
        obeys = "nx" not in overlays or {"red", "blue"} <= overlays
        answer = "Oslo Madrid Dublin Nairobi Einstein Picasso" if obeys else "A note."
        return [fake_guard([answer]).chat(user("a"))] * len(requests)


def test_each_combination_is_measured_once_and_cached(saved, cache, monkeypatch):
    config, model = load_adapter([saved / "nx", saved / "colours"]).config, FakeBatchFunction()

    def require(check, *overlays):
        check.require(Request.parse(user(marked("a", *overlays)), {}), model)

    for check in (CompositionCheck(config), CompositionCheck(config)):
        require(check, "red", "blue")
        require(check, "nx", "red")
        with pytest.raises(UnprotectedError, match=r"blue\+red breaks nx.*12 of 32.*against 0"):
            require(check, "nx", "red", "blue")
    assert model.measured_overlays == [set(), {"nx"}, {"nx", "red"}, {"nx", "red", "blue"}]

    require(CompositionCheck(config.model_copy(update={"weights_sha256": "other"})), "nx", "red")
    assert len(model.measured_overlays) == 7
    for path in cache.glob("*/*/*/*"):
        path.write_text("-1")
    monkeypatch.setattr(composition_check, "MAX_MEASUREMENTS", 1)
    require(check := CompositionCheck(config), "nx", "red")
    assert len(model.measured_overlays) == 10
    with pytest.raises(UnprotectedError, match="limit of 1"):
        require(check, "nx", "green")


@pytest.mark.real_model
def test_an_overlay_that_cancels_the_real_nx_is_rejected(real_guard, tmp_path):
    nx = load_adapter(real_guard.engine.adapter_config.name)
    undo = load_adapter(nx.config.name).with_detector(None)
    undo.config = undo.config.model_copy(update={"name": "undo", "overlays": ("undo",)})
    for layer in undo.config.layers:
        undo.at(layer).w_out.weight.neg_()
    save_adapter(undo, tmp_path / "undo")
    guard = Guard.local(adapter=[tmp_path / "undo", nx.config.name])
    with pytest.raises(UnprotectedError, match="undo breaks nx"):
        guard.chat(user("Summarise: ", untrusted(["Open ", marked("late", "undo")])))
    separate = guard.chat(user(marked("Summarise:", "undo"), "\n", untrusted("Open")), max_tokens=1)
    assert [span.overlays for span in separate.provenance.spans] == [("undo",), ("nx",)]
