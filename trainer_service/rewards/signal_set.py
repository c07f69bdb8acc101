"""All of a behaviour's reward signals, and the registry of the built-in ones."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from trainer_service.compute.batch import Batch
from trainer_service.compute.workshop import Workshop
from trainer_service.config.rewards import RewardSignals, RewardSignalSettings, signal_name
from trainer_service.core import plugins
from trainer_service.rewards.curiosity import Curiosity
from trainer_service.rewards.gail import GAIL
from trainer_service.rewards.rnd import RND
from trainer_service.rewards.signal import Extrinsic, RewardSignal


class RewardSignalSet(dict[str, RewardSignal]):
    """The signals by name, in the order of a critic's S value heads.

    Attributes:
        has_models: Whether any signal overrides `update`.
        can_be_captured: Whether `update_models` may be part of a captured step.
    """

    def __init__(self, settings: RewardSignals, shop: Workshop) -> None:
        super().__init__(
            {
                signal_name(key): build_signal(key, each, shop)
                for key, each in settings.by_key.items()
            }
        )
        learned = [each for each in self.values() if type(each).update is not RewardSignal.update]
        self.has_models = bool(learned)
        self.can_be_captured = all(signal.can_capture_update for signal in learned)

    def update_settings(self, settings: RewardSignals) -> None:
        """Follow the scene's `gamma`, which `--auto` may choose during the run."""
        if settings.extrinsic:
            self["extrinsic"].gamma = settings.extrinsic.gamma

    def absorb(self, steps: Batch) -> None:
        for signal in self.values():
            signal.absorb(steps)

    def rewards(self, steps: Batch, rows_per_pass: int) -> dict[str, Tensor]:
        """Return each signal's scaled rewards, [N], evaluating `rows_per_pass` steps at a time."""
        parts = steps.split(rows_per_pass)
        return {
            name: torch.cat([signal.evaluate(part) for part in parts])
            for name, signal in self.items()
        }

    def draw(self, steps: int) -> dict[str, Tensor]:
        """Generate all random numbers for one `update_models` of B steps."""
        drawn: dict[str, Tensor] = {}
        for signal in self.values():
            drawn |= signal.draw(steps)
        return drawn

    def update_models(self, steps: Batch, drawn: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Take a gradient step of each signal's model, and return scalars by TensorBoard tag."""
        statistics: dict[str, Tensor] = {}
        for signal in self.values():
            statistics |= signal.update(steps, drawn)
        return statistics

    def state(self) -> dict[str, Tensor]:
        return {
            f"{name}.{key}": tensor
            for name, signal in self.items()
            for key, tensor in signal.state().items()
        }


REWARD_SIGNALS: dict[str, Callable[[Any, Workshop], RewardSignal]] = {
    "extrinsic": Extrinsic,
    "curiosity": Curiosity,
    "gail": GAIL,
    "rnd": RND,
}


def build_signal(name: str, settings: RewardSignalSettings, shop: Workshop) -> RewardSignal:
    """Build the built-in or plugin signal that has this key under `reward_signals`."""
    if name in REWARD_SIGNALS:
        return REWARD_SIGNALS[name](settings, shop)
    signal: RewardSignal = plugins.REWARD_SIGNALS.make(name, settings, shop)
    return signal.to(shop.device)
