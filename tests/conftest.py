import os

import pytest

from tests.support.processes import Commands

# Before any test imports ONNX Runtime, which would report to Microsoft.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ.pop("CORRAL_TOKEN", None)


@pytest.fixture(autouse=True, scope="session")
def _private_tokens(tmp_path_factory):
    os.environ["XDG_CONFIG_HOME"] = str(tmp_path_factory.mktemp("config"))


@pytest.fixture(autouse=True, scope="session")
def _one_torch_thread():
    import torch

    torch.set_num_threads(1)


@pytest.fixture
def commands(tmp_path):
    """Runs `corral` in a scratch folder, and ends whatever a failed test leaves running."""
    commands = Commands(tmp_path)
    yield commands
    commands.kill_leftovers()
