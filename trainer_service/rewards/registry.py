"""The reward signals, by their keys under `reward_signals`."""

from trainer_service.rewards.extrinsic import Extrinsic
from trainer_service.rewards.signal import RewardSignal

REWARD_SIGNALS: dict[str, type[RewardSignal]] = {"extrinsic": Extrinsic}
