import inspect
import os
import shutil
from pathlib import Path

import huggingface_hub
import pytest
from hypothesis import HealthCheck, settings

from overlay_guard import Guard

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=50,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("seeded")

if not shutil.which("nvidia-smi"):  # Triton reads this when it is imported, which torch may do.
    os.environ.setdefault("TRITON_INTERPRET", "1")

SHARED_DATA = Path(__file__).parents[2] / "shared" / "data"
"""Public benchmark rows and chat templates. Tests that read them skip where they are absent."""


@pytest.fixture(scope="session", autouse=True)
def probe_cache_directory(tmp_path_factory):
    """Keep the tests' probe counts out of the user's cache, in subprocesses too."""
    directory = tmp_path_factory.mktemp("assets")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_ASSETS_CACHE", str(directory))
        module = inspect.getmodule(huggingface_hub.cached_assets_path)
        patch.setattr(module, "HF_ASSETS_CACHE", directory)
        yield directory


@pytest.fixture(scope="session")
def real_guard():
    """The default model with its bundled adapter."""
    return Guard.local()
