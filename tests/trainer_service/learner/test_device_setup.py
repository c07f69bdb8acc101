"""Which device trains. `cpu:0` stands in for a GPU, since torch tells it apart from `cpu`."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from tests.support.data import CAMERA, make_settings, make_spec
from tests.support.in_process import train
from trainer_service.compute.device import has_bf16
from trainer_service.config.loading import load_configuration
from trainer_service.config.run import RunSettings
from trainer_service.learner.device_setup import DeviceSetup
from trainer_service.runs.checkpoint import read_newest

GPU = torch.device("cpu:0")
CPU = torch.device("cpu")
RUN = RunSettings.model_validate({"env_settings": {"seed": 1}})


def with_batch(batch_size, **sections):
    sizes = {"batch_size": batch_size, "buffer_size": batch_size}
    return make_settings(hyperparameters=sizes, **{"network_settings": {}, **sections})


@pytest.mark.parametrize(
    ("sensor", "batch_size", "expected"),
    [(5, 16, CPU), (5, 2048, GPU), (replace(CAMERA, shape=(3, 84, 84)), 16, GPU)],
)
def test_the_size_of_a_step_chooses_the_device(sensor, batch_size, expected):
    settings = with_batch(batch_size)
    setup = DeviceSetup(make_spec(sensors=[sensor]), settings, RUN, [GPU, CPU])
    assert setup.make_workshop(settings).device == expected


@pytest.mark.parametrize(("trainer", "moves"), [("ppo", True), ("poca", True), ("sac", False)])
def test_a_growing_batch_moves_training_unless_a_replay_buffer_would_be_lost(trainer, moves):
    small = with_batch(16, trainer_type=trainer)
    large = with_batch(2048, trainer_type=trainer)
    setup = DeviceSetup(make_spec(), small, RUN, [GPU, CPU])
    assert not setup.should_move(setup.make_workshop(small), small)
    assert setup.should_move(setup.make_workshop(small), large) == moves
    assert not setup.should_move(setup.make_workshop(large), small)


def test_a_run_that_moves_learns_exactly_what_one_that_stays_does(tmp_path, caplog):
    caplog.set_level("INFO")

    def learn(run_id, devices):
        flags = {
            "env_settings": {"env_path": "builtin:ball", "seed": 1, "num_areas": 20},
            "checkpoint_settings": {"results_dir": tmp_path, "run_id": run_id},
        }
        behavior = {"auto": True, "max_steps": 20_000}
        configuration = load_configuration({"behaviors": {"Ball": behavior}}, flags)
        run = train(configuration.settings, devices=devices)
        return read_newest(run.folder.behavior("Ball")).tensors

    moved = learn("moved", [GPU, CPU])
    choices = [message.split()[3] for message in caplog.messages if "trains on" in message]
    assert choices == ["cpu,", "cpu:0,"]
    np.testing.assert_equal(dict(moved), dict(learn("stayed", [CPU])))


@pytest.mark.parametrize(
    ("flag", "auto", "batch_size", "is_wanted"),
    [
        (None, True, 2048, True),
        (None, True, 16, False),
        (None, False, 2048, False),
        (False, True, 2048, False),
        (True, False, 16, True),
    ],
)
def test_auto_uses_bf16_for_a_large_step_unless_a_flag_decides(flag, auto, batch_size, is_wanted):
    settings = with_batch(batch_size, auto=auto)
    run = RunSettings.model_validate(
        {"env_settings": {"seed": 1}, "torch_settings": {"bf16": flag}}
    )
    setup = DeviceSetup(make_spec(), settings, run, [CPU])
    assert setup.wants_bf16(CPU, settings) == (is_wanted and has_bf16(CPU))
