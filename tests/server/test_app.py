"""Seeded fuzzing of every route from its OpenAPI schema."""

from collections import Counter

import pytest
import schemathesis
from hypothesis import HealthCheck, given, settings, strategies
from schemathesis import GenerationMode
from schemathesis.checks import not_a_server_error

from overlay_guard.protocol.connection import ALLOW_UNMARKED_HEADER
from tests.server.support import (
    CHAT_PATH,
    RESPONSES_PATH,
)


@pytest.fixture(scope="module")
def schema(url):
    return schemathesis.openapi.from_url(f"{url}/openapi.json")


@pytest.mark.parametrize("mode", GenerationMode)
@pytest.mark.parametrize("path", [CHAT_PATH, RESPONSES_PATH, "/v1/render"])
def test_generated_bodies_cause_no_5xx(schema, local, monkeypatch, path, mode):
    monkeypatch.setattr(
        local.engine, "get_max_completion_tokens", lambda *_: 2
    )  # A random model never ends.
    statuses = Counter()

    @given(schema[path]["POST"].as_strategy(generation_mode=mode))
    @settings(max_examples=25, suppress_health_check=list(HealthCheck))
    def send_case(case):
        if isinstance(case.body, dict) and isinstance(case.body.get("model"), str):
            case.body["model"] = "tiny"  # Any other name is refused before the engine is reached.
        response = case.call_and_validate(
            checks=[not_a_server_error], headers={ALLOW_UNMARKED_HEADER: "true"}
        )
        statuses[response.status_code] += 1

    send_case()
    if path != RESPONSES_PATH:  # Its schema is too permissive to generate valid bodies reliably.
        assert statuses[200 if mode is GenerationMode.POSITIVE else 400]


def test_generated_get_requests_cause_no_5xx(schema):
    operations = [
        schema[path]["GET"]
        for path in schema
        if path not in (CHAT_PATH, RESPONSES_PATH, "/v1/render")
    ]
    assert len(operations) == 5

    @given(strategies.one_of(operation.as_strategy() for operation in operations))
    @settings(max_examples=25, suppress_health_check=list(HealthCheck))
    def send_case(case):
        case.call_and_validate(checks=[not_a_server_error])

    send_case()
