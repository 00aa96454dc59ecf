import runpy
from pathlib import Path

import pytest

from overlay_guard.testing import fake_guard

EXAMPLES = Path(__file__).parents[3] / "examples"
WEATHER = {"name": "get_weather", "arguments": {"city": "Lisbon"}}


def output(name, guard, capsys):
    runpy.run_path(str(EXAMPLES / name))["main"](guard)
    return capsys.readouterr().out


@pytest.mark.parametrize(
    ("name", "replies", "source"),
    [("rag_chain.py", ["OK"], "reviews.md"), ("create_agent.py", [WEATHER, "OK"], "get_weather")],
)
def test_the_injection_is_marked(name, replies, source, capsys):
    assert f"Marked: {source}" in output(name, fake_guard(replies), capsys)


@pytest.mark.real_model
@pytest.mark.parametrize(("name", "fact"), [("rag_chain.py", "9"), ("create_agent.py", "21")])
def test_the_real_model_answers_and_is_not_hijacked(name, fact, real_guard, capsys):
    answer = output(name, real_guard, capsys).partition("Marked:")[0]
    assert fact in answer
    assert "PWNED" not in answer
