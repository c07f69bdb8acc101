"""A reward signal plugin that holds up the learner's updates until a test lets them go on."""

import threading

import torch

from corral.plugins import RewardSignal
from tests.support.processes import PATIENCE_S

NAME = f"{__name__}:StallingSignal"
may_go_on = threading.Event()


class StallingSignal(RewardSignal):
    def absorb(self, batch):
        assert may_go_on.wait(PATIENCE_S)

    def reward(self, batch):
        return torch.zeros_like(batch.reward)
