"""The reward signals, by their keys under `reward_signals`."""

from collections.abc import Callable
from typing import Any

from trainer_service.compute.workshop import Workshop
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
