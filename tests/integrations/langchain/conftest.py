import pytest
from langchain.agents import create_agent

from overlay_guard.langchain import OverlayGuard, OverlayMiddleware, start_request
from tests.integrations.langchain.apps import MODES, SYSTEM, build_model, search


@pytest.fixture(params=MODES)
def run_app(request):
    """Each way to run a runnable."""
    return MODES[request.param]


@pytest.fixture
def llm():
    return build_model()


@pytest.fixture(params=["wrapper", "middleware"])
def build_agent(request):
    """`create_agent`, under each kind of guard."""

    def build(llm, tools=(search,), middleware=(), trusted_text=(), **options):
        options = {"system_prompt": SYSTEM} | options
        if request.param == "wrapper":
            agent = create_agent(llm, tools, middleware=middleware, **options)
            return OverlayGuard(agent, trusted_text=trusted_text)
        guard = OverlayMiddleware(trusted_text=trusted_text)
        return create_agent(llm, tools, middleware=[*middleware, guard], **options)

    return build


@pytest.fixture(autouse=True)
def _clear_request_scope():
    start_request()
