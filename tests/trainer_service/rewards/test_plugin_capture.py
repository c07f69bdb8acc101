from types import SimpleNamespace

import pytest

from tests.support.data import (
    SPEC,
    make_optimizer,
    make_settings,
    random_trajectories,
    run_update,
)
from trainer_service.config.network import NetworkSettings
from trainer_service.core.plugins import PluginKind
from trainer_service.rewards import signal_set
from trainer_service.rewards.signal import RewardSignal


class Counting(RewardSignal):
    updates = 0

    def reward(self, batch):
        return batch.reward

    def update(self, batch, drawn):
        self.updates += 1
        return {"Counting/Updates": batch.reward.new_tensor(self.updates)}


class Captured(Counting):
    can_capture_update = True

    def update(self, batch, drawn):
        super().update(batch, drawn)
        return {"Counting/Reward": batch.reward.mean()}


@pytest.mark.parametrize("trainer_type", ["ppo", "sac"])
@pytest.mark.parametrize("signal", [Counting, Captured])
def test_a_signals_python_code_runs_at_every_update_unless_it_opts_in(
    monkeypatch, trainer_type, signal
):
    monkeypatch.setitem(signal_set.REWARD_SIGNALS, "extrinsic", signal)
    settings = make_settings(trainer_type=trainer_type, hyperparameters={"batch_size": 4})
    optimizer = make_optimizer(SPEC, settings, captures=True)
    tags = [tag for each in run_update(optimizer, random_trajectories()) for tag in each]
    steps = sum("Counting/" in tag for tag in tags)
    updates = optimizer.signals["extrinsic"].updates
    assert steps >= 30
    assert updates == steps if signal is Counting else updates < 10


@pytest.mark.parametrize("attributes", [{}, {"can_capture": True}])
def test_an_encoder_is_captured_only_if_it_opts_in_and_keeps_its_exact_name(
    monkeypatch, attributes
):
    monkeypatch.setattr(PluginKind, "names", ["ResNet"])
    monkeypatch.setattr(PluginKind, "load", lambda *_: SimpleNamespace(**attributes))
    network = NetworkSettings(vis_encode_type="ResNet")
    assert (network.vis_encode_type, network.can_be_captured) == ("ResNet", bool(attributes))
