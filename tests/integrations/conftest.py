import os

import pytest

from overlay_guard.integrations.request_scope import start_request

os.environ["HAYSTACK_TELEMETRY_ENABLED"] = "False"


@pytest.fixture(autouse=True)
def isolate_request():
    """Synchronous tests share one thread, and so one request."""
    start_request()
