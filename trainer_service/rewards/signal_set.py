"""All of a behaviour's reward signals, used as one."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from trainer_service.compute.batch import Batch
from trainer_service.compute.workshop import Workshop
from trainer_service.config.rewards import RewardSignals, RewardSignalSettings
from trainer_service.core import plugins
from trainer_service.rewards.curiosity import Curiosity
from trainer_service.rewards.gail import GAIL
from trainer_service.rewards.rnd import RND
from trainer_service.rewards.signal import Extrinsic, RewardSignal


class RewardSignalSet(dict[str, RewardSignal]):
    """The signals by name, in the order of a critic's S values.

    Attributes:
        learns: Whether any of them has an `update`.
        can_be_captured: Whether `learn` may be part of a captured step.
    """

    def __init__(self, settings: RewardSignals, shop: Workshop) -> None:
        """Build them with fresh weights.

        Args:
            settings: The behaviour's `reward_signals`.
            shop: What they are built with.
        """
        super().__init__({n: build_signal(n, own, shop) for n, own in settings.enabled.items()})
        learning = [each for each in self.values() if type(each).update is not RewardSignal.update]
        self.learns = bool(learning)
        self.can_be_captured = all(signal.can_capture_update for signal in learning)

    def absorb(self, steps: Batch) -> None:
        """Show each of them new experience.

        Args:
            steps: Not shown before.
        """
        for signal in self.values():
            signal.absorb(steps)

    def rewards(self, steps: Batch, rows_per_pass: int) -> dict[str, Tensor]:
        """Return each one's scaled rewards, [N].

        Args:
            steps: Any number.
            rows_per_pass: How many of them are evaluated at once.
        """
        parts = steps.split(rows_per_pass)
        return {n: torch.cat([s.evaluate(part).scaled for part in parts]) for n, s in self.items()}

    def draw(self, steps: int) -> dict[str, Tensor]:
        """Draw all that is random in one `learn`.

        Args:
            steps: B.
        """
        return {name: t for signal in self.values() for name, t in signal.draw(steps).items()}

    def learn(self, steps: Batch, drawn: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Take a gradient step of each model, and return scalars by TensorBoard tag.

        Args:
            steps: A minibatch.
            drawn: Holds what `draw` gave.
        """
        return {
            tag: t for signal in self.values() for tag, t in signal.update(steps, drawn).items()
        }

    def state(self) -> dict[str, Tensor]:
        """Return all that they have learned, by name."""
        return {f"{n}.{key}": t for n, signal in self.items() for key, t in signal.state().items()}


REWARD_SIGNALS: dict[str, Callable[[Any, Workshop], RewardSignal]] = {
    "extrinsic": Extrinsic,
    "curiosity": Curiosity,
    "gail": GAIL,
    "rnd": RND,
}


def build_signal(name: str, settings: RewardSignalSettings, shop: Workshop) -> RewardSignal:
    """Make one of these, or a plugin's.

    Args:
        name: Its key.
        settings: What stands under that.
        shop: What it is built with.
    """
    if name in REWARD_SIGNALS:
        return REWARD_SIGNALS[name](settings, shop)
    signal: RewardSignal = plugins.REWARD_SIGNALS.make(name, settings, shop)
    return signal.to(shop.device)
