"""Long work shows how far it has come, on stderr."""

from tqdm import tqdm

from overlay_guard.engines.batch_inference import BatchCompleter
from overlay_guard.evaluation import runner as progress
from overlay_guard.evaluation.defenses import DEFENSES
from overlay_guard.evaluation.runner import Runner
from tests.engines.support import build_messages, create_tiny_guard
from tests.evaluation.support import ScriptedEngine


def test_progress_bar_advances_with_each_completion(monkeypatch):
    get_counts, update = [], tqdm.update
    monkeypatch.setattr(tqdm, "update", lambda bar, n=1: (update(bar, n), get_counts.append(bar.n)))
    BatchCompleter(create_tiny_guard().engine, None).complete_conversations(
        [build_messages(text) for text in "abc"], 1, ""
    )
    assert list(dict.fromkeys(get_counts)) == [1, 2, 3]


def test_scoring_shows_a_bar_only_if_it_is_slow(monkeypatch, capsys):
    runner = Runner(
        BatchCompleter(ScriptedEngine(lambda _: "ok"), None), {"frozen": DEFENSES["frozen"]}
    )
    answers = runner.run(["row"], {"Rows": lambda row: runner.request("", row, 1)})["Rows"]
    for delay, is_shown in ((600, False), (0, True)):
        monkeypatch.setattr(progress, "PROGRESS_DELAY_SECONDS", delay)
        assert answers.score(lambda _, answer: answer == "ok") == {"frozen": [True]}
        shown = capsys.readouterr()
        assert (shown.out, "Scoring frozen" in shown.err) == ("", is_shown)
