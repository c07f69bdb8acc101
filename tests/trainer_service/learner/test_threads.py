"""The end of the coordinator's thread."""

import gc
import threading

import torch

from tests.support.in_process import run_settings
from tests.support.processes import wait_until
from trainer_service.core.protocol import Hello
from trainer_service.learner.learner import Learner
from trainer_service.restore.start import resolve_start
from trainer_service.runs.run_folder import RunFolder


def test_a_learner_that_is_dropped_with_a_stream_open_leaves_no_task_pending(tmp_path, caplog):
    folder = RunFolder(tmp_path, "run")
    earlier_threads = set(threading.enumerate())
    learner = Learner(resolve_start(folder, run_settings(tmp_path)), folder, [torch.device("cpu")])
    new_threads = set(threading.enumerate()) - earlier_threads
    (coordinator,) = (thread for thread in new_threads if thread.name == "coordinator")
    learner.join(Hello((0,), is_essential=False))
    learner.close(will_return=True)  # The worker is left to wait for the next learner.
    del learner

    def has_ended():
        gc.collect()
        return not coordinator.is_alive()

    wait_until(has_ended)
    gc.collect()
    assert "Task was destroyed" not in caplog.text
