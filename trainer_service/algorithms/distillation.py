"""Cloning a teacher's policy on the student's own steps (arXiv 1011.0686, 1803.03835)."""

import logging
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from typing_extensions import override

from trainer_service.algorithms.cloning import BehavioralCloning, CloningData, CloningMinibatch
from trainer_service.algorithms.matching import describe_actions, distance_to_targets
from trainer_service.algorithms.optimizer import Optimizer, rows_per_pass
from trainer_service.buffers.minibatch_sampler import MinibatchIndices
from trainer_service.buffers.packed_episodes import CriticMemory, PackedEpisodes
from trainer_service.compute.batch import Batch
from trainer_service.compute.workshop import Workshop
from trainer_service.config.behavior import BehaviorSettings
from trainer_service.core.arrays import Bools
from trainer_service.core.trajectories import Trajectories
from trainer_service.policy.policy import Policy

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class DistillationData(CloningData):
    """An update's N steps, with what the teacher would have done."""

    steps: Batch
    targets: Mapping[str, Tensor]  # [N, any] by kind of action, from `Distribution.describe`


class Distillation(BehavioralCloning):
    """Imitates on each update's steps, which unlike recordings include the student's mistakes."""

    def __init__(self, inner: Optimizer[Any], settings: BehaviorSettings, shop: Workshop) -> None:
        super().__init__(inner, settings, shop)
        assert settings.behavioral_cloning is not None
        self._shop = shop
        self._rows_per_pass = rows_per_pass(settings, shop)
        self._path = settings.behavioral_cloning.teacher
        self._is_resumed = False

    @cached_property
    def _teacher(self) -> tuple[Policy, CriticMemory] | None:
        """The teacher, loaded at first use, since a student may resume after its file is gone."""
        assert self._path is not None
        assert self._shop.teacher is not None
        if self._is_resumed and not self._path.exists():
            log.warning("%s goes on without its teacher, %s.", self._shop.spec.name, self._path)
            return None
        policy = self._shop.teacher(self._path).to(self._device)
        return policy, CriticMemory(policy.settings.memory_size, self._device)

    @override
    def _minibatches(
        self, trajectories: Trajectories, step: int, rounds: int
    ) -> Iterator[CloningMinibatch]:
        self._is_resumed = step > 0
        is_over = 0 < self._last_step <= step
        if not is_over and self._teacher is not None:
            yield from super()._minibatches(trajectories, step, rounds)

    @override
    @torch.no_grad()
    def _examples(
        self, trajectories: Trajectories, learning_rate: Tensor
    ) -> tuple[CloningData, Bools]:
        assert self._teacher is not None
        teacher, memory = self._teacher
        steps = Batch.upload(trajectories, self._device)
        packed = PackedEpisodes(trajectories, self._device, self._rows_per_pass)
        targets = describe_actions(teacher, memory, steps, packed)
        return DistillationData(learning_rate, (), None, steps, targets), trajectories.is_last

    @override
    def _loss(self, data: CloningData, indices: MinibatchIndices) -> Tensor:
        assert isinstance(data, DistillationData)
        policy = self.policy
        steps = data.steps.select(indices.steps)
        memory = steps.rows.memory.index_select(0, indices.gather_first(data.steps.decision))
        features = policy.trunk.unroll(
            policy.normalizer(steps.observations), memory, indices.sequences
        )
        distributions = policy.distributions(features, steps.action_mask)
        return distance_to_targets(distributions, data.targets, indices)
