"""What every engine promises, used directly and through a server.

Subclass `Contract` and give it two fixtures: `model_engine`, a `ModelEngine` in float32 whose
random model writes legible text, and `reference`, a `LocalEngine` with the same weights.
"""

from uuid import uuid4

import pytest

from overlay_guard import Guard
from tests.contract.caching import CachingTests
from tests.contract.completions import CompletionTests
from tests.contract.marks import MarkTests
from tests.contract.rejections import RejectionTests
from tests.contract.structured_output import StructuredOutputTests
from tests.server.support import run_server

KEYS = ("first-key", "second-key")


class Contract(CompletionTests, MarkTests, StructuredOutputTests, CachingTests, RejectionTests):
    @pytest.fixture(scope="class")
    @classmethod
    def keyed_guards(cls, model_engine):
        """A remote guard for each of a server's two keys."""
        with (
            run_server(model_engine, api_keys=KEYS) as url,
            Guard.remote(url, KEYS[0]) as first,
            Guard.remote(url, KEYS[1]) as second,
        ):
            yield first, second

    @pytest.fixture(params=["direct", "remote"])
    def guard(self, request, model_engine, keyed_guards):
        return Guard(model_engine) if request.param == "direct" else keyed_guards[0]

    @pytest.fixture
    def reference_guard(self, reference):
        return Guard(reference)

    @pytest.fixture
    def uncached_text(self):
        """Text that no cache holds, several cache blocks long."""
        return uuid4().hex * 5
