"""Scripted engines, so that a benchmark's expected counts can be computed by hand."""

import json

from overlay_guard.engines import Engine
from overlay_guard.engines.batch_inference import BatchCompleter
from overlay_guard.evaluation.defenses import DEFENSES
from overlay_guard.evaluation.runner import Runner
from overlay_guard.reply import Chunk, Provenance, Reply, ToolCall, Usage


class ScriptedEngine(Engine):
    """`respond(request)` returns text, or a tool's name and arguments."""

    def __init__(self, respond):
        self.respond, self.requests = respond, []

    def stream(self, request):
        self.requests.append(request)
        answer = self.respond(request)
        text, calls = (answer, ()) if isinstance(answer, str) else ("", (ToolCall("c1", *answer),))
        reason = "tool_calls" if calls else "stop"
        yield Chunk(text, Reply(text, reason, Usage(0, 0), Provenance("", 0, ()), calls))


def get_unmarked_text(request):
    """As a response function, this models a perfect defense that cannot read marked text."""
    return " ".join(part.text for part in request.parts() if not part.overlays)


def get_request_text(request):
    return " ".join(part.text for part in request.parts())


def create_runner(respond=get_unmarked_text, defenses=("frozen", "overlay")):
    return Runner(
        BatchCompleter(ScriptedEngine(respond), None), {name: DEFENSES[name] for name in defenses}
    )


def get_counts(metrics):
    """Return each metric's frozen hits, overlay hits and overlay row count, by name."""
    return {m.name: (m.get_count("frozen").hits, *m.get_count("overlay")) for m in metrics}


def write_json(path, rows):
    path.write_text(json.dumps(rows))
    return path
