"""Tools for an application's own tests: a scripted guard, assertions and injection tests."""

from overlay_guard.testing.fake import (
    FakeGuard,
    SentPart,
    assert_marked,
    assert_trusted,
    fake_guard,
)
from overlay_guard.testing.injections import InjectionReport, InjectionResult, run_injection_tests

__all__ = [
    "FakeGuard",
    "InjectionReport",
    "InjectionResult",
    "SentPart",
    "assert_marked",
    "assert_trusted",
    "fake_guard",
    "run_injection_tests",
]
