import ast
import subprocess
import sys
from importlib import import_module
from pathlib import Path

import pytest

import overlay_guard
from overlay_guard import errors

EXPORTS = {
    "overlay_guard": "Chunk Guard OverlayGuard OverlayGuardError Rendered Reply Span TokenLogprob "
    "ToolCall ToolPolicy marked render trusted untrusted",
    "overlay_guard.audit": "AuditEvent EventCallback PolicyDecisionEvent RefusalEvent RequestEvent "
    "SourceSummary WithheldCallEvent emit_event",
    "overlay_guard.integrations.mcp": "call_tool convert_result list_tools",
    "overlay_guard.langchain": "ChatOverlay OverlayGuard OverlayMiddleware start_request",
    "overlay_guard.policy": "PolicyContext PolicyDecision ToolPolicy",
    "overlay_guard.testing": "FakeGuard InjectionReport InjectionResult SentPart assert_marked "
    "assert_trusted fake_guard run_injection_tests",
}
ERROR_NAMES = (
    "AdapterError ContextLengthError InputError MissingExtraError ModelError OutOfMemoryError "
    "OverlayGuardError RenderError ServerError StorageError TagError TrainingError UnprotectedError"
)


def run_python(code):
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)


@pytest.mark.parametrize("module_name", EXPORTS)
def test_export_list(module_name):
    module = import_module(module_name)
    assert {name for name in module.__all__ if getattr(module, name)} == set(
        EXPORTS[module_name].split()
    )


def test_every_error_derives_from_base_class():
    for name in ERROR_NAMES.split():
        assert issubclass(getattr(errors, name), overlay_guard.OverlayGuardError)


def test_import_loads_no_heavy_dependency():
    code = "import sys, overlay_guard; print(*sys.modules); import overlay_guard.testing; "
    root_modules, all_modules = run_python(code + "print(*sys.modules)").stdout.splitlines()
    assert not {*root_modules.split()} & {"click", "httpx", "pydantic", "tenacity"}
    assert not {*all_modules.split()} & {"torch", "transformers", "langchain_core", "jinja2", "mcp"}


def test_spans_module_has_no_syntax_newer_than_python_3_12():
    source = Path(overlay_guard.__file__).with_name("spans.py").read_text()
    assert ast.parse(source, feature_version=(3, 12)).body


@pytest.mark.parametrize(
    ("extra", "library", "statement"),
    [
        ("local", "torch", "overlay_guard.Guard.local()"),
        ("langchain", "langchain_core", "overlay_guard.OverlayGuard"),
        ("mcp", "mcp", "import overlay_guard.integrations.mcp"),
    ],
)
def test_missing_extra_gives_install_command(extra, library, statement):
    code = f"import sys, overlay_guard; sys.modules[{library!r}] = None; {statement}"
    assert f"pip install '.[{extra}]'" in run_python(code).stderr
