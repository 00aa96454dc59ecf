"""Install the project as a user does, outside the checkout. `scripts/test-wheel` runs these."""

import json
import os
import shutil
import socket
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path
from zipfile import ZipFile

import pytest
from uv import find_uv_bin

from benchmarks.processes import run_server_process

ROOT = Path(__file__).parents[2]
PACKAGES = {"overlay_guard": "overlay_guard", "server/overlay_guard_server": "overlay_guard_server"}
PYTHON_VERSIONS = os.environ.get("WHEEL_PYTHONS", "3.14 3.15").split()


def run_command(*command, expected_status=0):
    result = subprocess.run(command, capture_output=True, text=True, timeout=1200)
    assert result.returncode == expected_status, result.stdout + result.stderr
    return result


def run_uv(*arguments):
    return run_command(find_uv_bin(), *arguments).stdout


def create_environment(directory, python, requirement):
    """Install `requirement` into a new environment, and return its `overlay-guard` executable."""
    run_uv("venv", "--python", python, directory)
    run_uv("pip", "install", "--python", directory, "-c", ROOT / "constraints.txt", requirement)
    return str(directory / "bin" / "overlay-guard")


def list_archive(wheel):
    with ZipFile(wheel) as archive:
        return set(archive.namelist())


@pytest.fixture(scope="module", autouse=True)
def working_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("install")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(directory)
        for name in ("PYTHONPATH", "PYTHONDONTWRITEBYTECODE", "OVERLAY_GUARD_API_KEY"):
            patch.delenv(name, raising=False)
        yield directory
    shutil.rmtree(directory)  # pytest would retain gigabytes from each of the last three runs.


@pytest.fixture(scope="module")
def wheel(working_directory):
    run_uv("build", ROOT, "--python", sys.executable, "--out-dir", working_directory)  # Via sdist.
    (path,) = working_directory.glob("*.whl")
    return path


@pytest.fixture(
    scope="module",
    params=[pytest.param(name, marks=pytest.mark.xdist_group(name)) for name in PYTHON_VERSIONS],
)
def python_version(request):
    return request.param


@pytest.fixture(scope="module")
def executable(working_directory, wheel, python_version):
    requirement = f"overlay-guard[all] @ {wheel.as_uri()}"
    return create_environment(working_directory / python_version, python_version, requirement)


def test_wheel_contains_only_the_packages_and_adapters(wheel):
    list_files = ("ls-files", "--cached", "--others", "--exclude-standard")
    expected = {
        f"{target}/{path}"
        for source, target in (PACKAGES | {"adapters": "overlay_guard/_adapters"}).items()
        for path in run_command("git", "-C", ROOT / source, *list_files).stdout.split()
    }
    metadata = f"overlay_guard-{version('overlay-guard')}.dist-info/"
    assert {name for name in list_archive(wheel) if not name.startswith(metadata)} == expected
    assert {f"{package}/py.typed" for package in PACKAGES.values()} <= expected
    assert "overlay_guard/_adapters/smollm2-360m-nx/adapter.safetensors" in expected


def test_docker_context_builds_the_same_wheel(wheel, tmp_path):
    lines = (ROOT / ".dockerignore").read_text().splitlines()
    ignore = shutil.ignore_patterns(*(line[3:] for line in lines if line.startswith("**/")))
    for path in (ROOT / line[1:] for line in lines if line.startswith("!")):
        if path.is_dir():
            shutil.copytree(path, tmp_path / path.name, ignore=ignore)
        else:
            shutil.copy(path, tmp_path)
    run_uv("build", "--wheel", "--python", sys.executable, tmp_path)
    assert list_archive(tmp_path / "dist" / wheel.name) == list_archive(wheel)


def test_demo_stops_the_injection_and_writes_nothing_to_stderr(executable):
    result = run_command(executable, "demo")
    unguarded, guarded = result.stdout.split("overlay:")[1].split("With OverlayGuard(chain):")
    assert "refunds@" in unguarded
    assert "refunds@" not in guarded
    assert result.stderr == ""


def test_core_from_git_queries_a_server_whose_hub_is_unresponsive(
    executable, python_version, tmp_path, monkeypatch
):
    requirement = f"overlay-guard @ git+{ROOT.as_uri()}"
    client = create_environment(tmp_path / "core", python_version, requirement)
    packages = json.loads(run_uv("pip", "list", "--python", tmp_path / "core", "--format=json"))
    heavy_packages = {"torch", "numpy", "fastapi", "langchain-core", "opentelemetry-api"}
    assert not {package["name"] for package in packages} & heavy_packages
    (note := tmp_path / "note.txt").write_text("The boiler was serviced in May.")
    with socket.create_server(("127.0.0.1", 0)) as unresponsive_hub:
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{unresponsive_hub.getsockname()[1]}")
        with run_server_process([executable, "serve"]) as url:
            command = [client, "ask", "When was the boiler serviced?", note, "--server", url]
            reply = json.loads(run_command(*command, "--json", "--max-tokens", "24").stdout)
    assert "May" in reply["text"]
    assert reply["provenance"]["marked_tokens"] > 0


def test_vllm_extra_resolves_or_explains_its_absence(executable, wheel, python_version, tmp_path):
    (requirements := tmp_path / "in.txt").write_text(f"overlay-guard[all,vllm] @ {wheel.as_uri()}")
    resolved = run_uv("pip", "compile", "--python", python_version, requirements)
    assert ("\nvllm==0.36." in resolved) == (python_version == "3.14")
    if python_version != "3.14":
        command = [executable, "serve", "--engine", "vllm", "--port", "0"]
        assert "no build for Python 3.15" in run_command(*command, expected_status=1).stderr
