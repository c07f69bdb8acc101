"""The reward signals, by their keys under `reward_signals`."""

from collections.abc import Callable
from typing import Any

from trainer_service.compute.workshop import Workshop
from trainer_service.config.rewards import RewardSignalSettings
from trainer_service.core import plugins
from trainer_service.rewards.curiosity import Curiosity
from trainer_service.rewards.extrinsic import Extrinsic
from trainer_service.rewards.gail import GAIL
from trainer_service.rewards.rnd import RND
from trainer_service.rewards.signal import RewardSignal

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
