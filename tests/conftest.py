import gc
import json
import subprocess
import sys

import pytest
import torch
from hypothesis import settings
from pretend_device import PretendDevice
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from typer.testing import CliRunner

from torchhw.cli import app

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=30, database=None)
settings.load_profile("quick")
gc.set_threshold(50_000)  # compiling makes millions of small objects


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """`-m cuda` selects every test that needs a GPU."""
    for item in items:
        parameters = item.callspec.params.values() if hasattr(item, "callspec") else []
        if "cuda" in item.fixturenames or any(isinstance(x, str) and x == "cuda" for x in parameters):
            item.add_marker("cuda")


@pytest.fixture(autouse=True, scope="module")
def _short_collections():
    """The garbage collector need not walk again through the tests, modules and kernels that stay."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def _own_folder_and_seed(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)


@pytest.fixture
def cuda():
    if not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    return "cuda"


@pytest.fixture
def pretend(monkeypatch):
    """Makes "meta" a device that can be trained on."""
    monkeypatch.setattr("torchhw.runtime.device_choice.present_devices", lambda: ["cpu", "meta"])
    with PretendDevice() as mode:
        yield mode


@pytest.fixture(params=["meta", "cuda"])
def device(request):
    request.getfixturevalue("pretend" if request.param == "meta" else "cuda")
    return request.param


@pytest.fixture
def cli():
    """Runs a command in this process. Returns its JSON, or with as_json=False its text."""

    def run(*arguments, as_json=True):
        result = CliRunner().invoke(
            app, [*map(str, arguments), *["--json"] * as_json], catch_exceptions=False
        )
        assert result.exit_code == 0, result.output
        return json.loads(result.stdout, parse_constant=pytest.fail) if as_json else result.stdout

    return run


@pytest.fixture
def python():
    """Runs Python in a new process."""

    def run(*arguments, check=True, **options):
        options = {
            "stdout": subprocess.PIPE,
            "stderr": subprocess.PIPE,
            "text": True,
            "timeout": 300,
        } | options
        done = subprocess.run([sys.executable, *map(str, arguments)], **options)
        assert not (check and done.returncode), done.stderr
        return done

    return run


@pytest.fixture
def curve():
    """Reads one TensorBoard curve back, as {step: value}."""

    def read(folder, tag="loss"):
        return {event.step: event.value for event in EventAccumulator(str(folder)).Reload().Scalars(tag)}

    return read
