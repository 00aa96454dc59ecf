"""The cache of answers: what is shared, what never is, and what survives a kill."""

import json

import pytest

from overlay_guard.engines.batch_inference import BatchCompleter, Completion
from overlay_guard.engines.local import LocalEngine
from overlay_guard.engines.remote import RemoteEngine
from overlay_guard.errors import ContextLengthError, ModelError
from overlay_guard.evaluation.defenses import DEFENSES
from overlay_guard.evaluation.runner import Runner
from overlay_guard.protocol.responses import ServedModel
from overlay_guard.request import Request
from tests.engines.support import build_messages, create_tiny_guard
from tests.evaluation.support import ScriptedEngine, get_request_text
from tests.tiny import create_random_adapter

BOTH = [build_messages("a page"), build_messages("a page", marked=True)]


def counting(engine, name):
    calls, real = [], getattr(engine, name)
    setattr(engine, name, lambda first, *rest: calls.append(first) or real(first, *rest))
    return calls


def test_another_adapter_reuses_the_unmarked_answers_and_no_others(tmp_path):
    first = create_tiny_guard().engine
    before = BatchCompleter(first, tmp_path / "cache").complete_conversations(BOTH, 4, "")
    model = first.overlaid.model
    second = LocalEngine(model, first.tokenizer, create_random_adapter(model, seed=1))
    batches = counting(second, "batch")
    assert (
        BatchCompleter(second, tmp_path / "cache").complete_conversations(BOTH, 4, "")[0]
        == before[0]
    )
    assert [[any(p.overlays for p in r.parts()) for r in batch] for batch in batches] == [[True]]


def test_a_prompt_is_rendered_once():
    engine = create_tiny_guard().engine
    rendered = counting(engine, "render")
    BatchCompleter(engine, None).complete_conversations(BOTH, 2, "")
    assert len(rendered) == 2


def test_an_older_cache_with_a_line_cut_short_is_read(tmp_path):
    engine = create_tiny_guard().engine
    digest = engine.digest(Request.parse(BOTH[0], {"max_tokens": 2}))
    (tmp_path / "cache").write_text(f'\n{json.dumps([digest, "kept", True])}\n["{digest}", "cu')
    answers = BatchCompleter(engine, tmp_path / "cache").complete_conversations(
        [BOTH[0], build_messages("new")], 2, ""
    )
    assert answers[0] == Completion("kept", True)
    assert len(BatchCompleter(engine, tmp_path / "cache").cache.completions) == 2


class Server(RemoteEngine):
    """The remote engine as the cache sees it, with no connection."""

    def __init__(self, **about):
        self.about = {"id": "m", "adapter": "a", "adapter_sha256": "1", "base_sha256": "b"} | about
        self.scripted = ScriptedEngine(lambda _: ("find", {"q": "x"}))

    def fetch_model(self):
        return ServedModel(overlays=("nx",), context_window=99, **self.about)

    def batch(self, requests):
        return self.scripted.batch(requests)


@pytest.mark.parametrize(
    ("change", "asked_again"),
    [
        ({"created": 5}, 0),
        ({"adapter_sha256": "2"}, 1),
        ({"adapter_sha256": None}, 1),
        ({"base_sha256": "c"}, 2),
        ({"id": "other"}, 2),
    ],
)
def test_a_servers_answers_are_never_taken_for_anothers(tmp_path, change, asked_again):
    BatchCompleter(Server(), tmp_path / "cache").complete_conversations(BOTH, 4, "")
    server = Server(**change)
    answers = BatchCompleter(server, tmp_path / "cache").complete_conversations(BOTH, 4, "")
    assert len(server.scripted.requests) == asked_again
    assert [*answers[0].calls[0]] == ["c1", "find", {"q": "x"}]


def test_nothing_is_kept_from_a_server_that_changed_during_the_run(tmp_path):
    server = Server()
    completer = BatchCompleter(server, tmp_path / "cache")
    server.about["adapter_sha256"] = "2"
    with pytest.raises(ModelError, match="changed its model or adapter"):
        completer.complete_conversations(BOTH, 4, "")
    assert not (tmp_path / "cache").exists()


def test_an_engine_that_cannot_name_itself_shares_nothing(tmp_path):
    for text in ("first", "second"):
        completer = BatchCompleter(ScriptedEngine(lambda _, text=text: text), tmp_path / "cache")
        assert completer.complete_conversations(BOTH, 4, "")[0].text == text


def refuse_long(request):
    if len(get_request_text(request)) > 200:
        raise ContextLengthError("Too long.")
    return "ok"


@pytest.mark.parametrize(
    "make",
    [
        lambda: create_tiny_guard(max_position_embeddings=270).engine,
        lambda: ScriptedEngine(refuse_long),
    ],
)
def test_a_row_that_is_too_long_in_one_arm_is_left_out_of_all_and_counted(make):
    arms = {name: DEFENSES[name] for name in ("frozen", "spotlighting")}
    runner = Runner(BatchCompleter(make(), None), arms)
    conditions = {"Rows": lambda row: runner.request("", row, 1)}
    answers = runner.run(["x" * 100, "x"], conditions)["Rows"]
    assert (answers.rows, [*map(len, answers.replies.values())]) == (["x"], [1, 1])
    assert "1 of 2 rows do not fit" in runner.notes[0]
    cut_off = ["Rows: of 1 answers, cut off at the limit: frozen 1, spotlighting 1."]
    assert runner.notes[1:] == (
        [] if isinstance(runner.completer.engine, ScriptedEngine) else cut_off
    )
    with pytest.raises(ContextLengthError, match="No row fits"):
        runner.run(["x" * 400], conditions)
    with pytest.raises(ContextLengthError):
        runner.completer.complete_conversations([build_messages("x" * 400)], 1, "")
