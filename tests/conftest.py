import ctypes
import gc
import logging
import os
import signal
import sys
from collections import defaultdict

import pytest
from hypothesis import settings

from tests.support.processes import Commands, tokens_at

# Before any test imports ONNX Runtime, which would report to Microsoft.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
for name in [name for name in os.environ if name.startswith(("RAY_", "CORRAL_TOKEN"))]:
    del os.environ[name]  # The caller's shell must not change what the tests do.
# A shell's background job ignores SIGINT, and so would every process that a test interrupts.
signal.signal(signal.SIGINT, signal.default_int_handler)
if sys.platform == "win32":
    ctypes.windll.kernel32.SetConsoleCtrlHandler(None, False)

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=200
)
settings.load_profile("seeded")


def pytest_itemcollected(item):
    helpers = {getattr(value, "__module__", None) for value in vars(item.module).values()}
    if "commands" in item.fixturenames or "tests.support.in_process" in helpers:
        item.add_marker("slow")


def pytest_collection_finish():
    gc.freeze()  # Otherwise every full collection walks all of torch, Ray and the tests.


@pytest.fixture(autouse=True, scope="session")
def _private_tokens(tmp_path_factory):
    os.environ.update(tokens_at(tmp_path_factory.mktemp("config")))


@pytest.fixture(autouse=True, scope="session")
def _one_torch_thread():
    import torch

    torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def _fresh_loggers():
    """A command that runs inside the test's process takes corral's loggers over."""
    yield
    for logger in map(logging.getLogger, ("corral", "trainer_service", "workers")):
        logger.handlers = []
        logger.propagate = True
        logger.setLevel(logging.NOTSET)


@pytest.fixture
def commands(tmp_path):
    """Runs `corral` in a scratch folder, and ends whatever a failed test leaves running."""
    commands = Commands(tmp_path)
    yield commands
    commands.kill_leftovers()


@pytest.fixture
def replace_ppo(monkeypatch):
    """Registers a subclass of `PPO` as the algorithm that `trainer_type: ppo` names."""
    from trainer_service.algorithms.registry import ALGORITHMS

    def register(algorithm):
        monkeypatch.setitem(ALGORITHMS, "ppo", ALGORITHMS["ppo"]._replace(optimizer=algorithm))

    return register


@pytest.fixture
def trained(replace_ppo):
    """What reached each behaviour's optimizer, an update at a time."""
    from trainer_service.algorithms.ppo import PPO

    updates = defaultdict(list)

    class RecordingPPO(PPO):
        def prepare(self, trajectories, progress):
            updates[self.policy.spec.name].append(trajectories)
            return super().prepare(trajectories, progress)

    replace_ppo(RecordingPPO)
    return updates
