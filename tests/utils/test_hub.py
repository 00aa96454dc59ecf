"""What has been downloaded loads without the hub, and asks it no more than once."""

import http.server
import shutil
import socket
import threading

import huggingface_hub
import pytest
from huggingface_hub import constants

from overlay_guard import Guard, untrusted
from overlay_guard.errors import AdapterError, ModelError
from overlay_guard.overlays.base_model import create_empty_model, read_stored_fingerprint
from overlay_guard.utils import hub
from tests.server.support import save_ascii_model

CHAT = [{"role": "user", "content": untrusted("hi")}]
COMMIT = "c0" * 20


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """A model and its adapter in directories, and as `org/model` and `org/adapter` in a cache."""
    directory = tmp_path_factory.mktemp("saved")
    save_ascii_model(directory)
    for name in ("model", "adapter"):
        repo = directory / "cache" / f"models--org--{name}"
        shutil.copytree(directory / name, repo / "snapshots" / COMMIT)
        (repo / "refs").mkdir()
        (repo / "refs" / "main").write_text(COMMIT)
    return directory


@pytest.fixture
def redirect_hub(saved, monkeypatch):
    """Points the hub's client at a local port, and lists the requests that it then makes."""
    requests = []

    def redirect(port):
        endpoint = f"http://127.0.0.1:{port}"
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        template = endpoint + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(huggingface_hub.hf_api.api, "endpoint", endpoint)
        return requests

    def record_request(request):
        requests.append(request.url.path)
        if not request.url.path.startswith("/api/") or requests.count(request.url.path) > 1:
            pytest.fail(f"The hub was asked for {request.url.path}.")  # It is no Exception.

    session = huggingface_hub.get_session()
    hooks = session.event_hooks
    monkeypatch.setattr(
        session, "event_hooks", hooks | {"request": [*hooks["request"], record_request]}
    )
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(saved / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr("transformers.utils.hub._hf_api", None)  # It keeps its first address.
    monkeypatch.setattr(hub, "_CACHED_TIMEOUT", 0.2)
    monkeypatch.setattr(hub, "_DOWNLOAD_TIMEOUT", 0.2)
    monkeypatch.setattr(hub, "_RESULT_TTL", 10**12)
    hub._is_reachable.cache_clear()
    hub._unreachable_until.clear()
    return redirect


@pytest.fixture(params=["refusing", "silent", "offline mode"])
def requests(request, redirect_hub, monkeypatch):
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        if request.param == "silent":
            listener.listen()
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", request.param == "offline mode")
        yield redirect_hub(listener.getsockname()[1])


def assert_loads(saved):
    with (
        Guard.local("org/model", adapter="org/adapter") as cached,
        Guard.local(saved / "model", adapter=saved / "adapter") as direct,
    ):
        assert cached.chat(CHAT, max_tokens=4) == direct.chat(CHAT, max_tokens=4)
        assert cached.engine.model_name == "org/model"
    assert read_stored_fingerprint("org/model", create_empty_model("org/model"))


def test_a_downloaded_model_and_adapter_load(saved, requests):
    assert_loads(saved)
    assert len([path for path in requests if "org/" in path]) <= 2


@pytest.mark.parametrize("status", [200, 403, 503])
def test_they_load_when_a_proxy_completions_for_the_hub(saved, redirect_hub, status):
    class Proxy(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_error(status)

    with http.server.HTTPServer(("127.0.0.1", 0), Proxy) as proxy:
        threading.Thread(target=proxy.serve_forever, args=[0.01]).start()
        try:
            redirect_hub(proxy.server_port)
            assert_loads(saved)
        finally:
            proxy.shutdown()


def test_what_was_never_downloaded_is_rejected_without_retries(requests):
    with pytest.raises(ModelError, match=r"org/other.*couldn't connect"):
        Guard.local("org/other")
    with pytest.raises(AdapterError, match="can be reached"):
        Guard.local("org/model", adapter="org/another")
