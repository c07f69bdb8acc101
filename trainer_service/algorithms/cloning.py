"""Behavioural cloning, as a wrapper around any algorithm."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

import numpy as np
from torch import Tensor
from typing_extensions import override

from trainer_service.algorithms.action_noise import adapting_noise, lowest_log_std
from trainer_service.algorithms.optimizer import (
    MIN_LEARNING_RATE,
    Optimizer,
    PreparedUpdate,
    prefixed,
    scheduled,
    scheduled_learning_rate,
)
from trainer_service.buffers.minibatch_sampler import MinibatchIndices, MinibatchSampler
from trainer_service.compute.adam import Adam
from trainer_service.compute.batch import Batch, scalar, upload
from trainer_service.compute.workshop import Workshop
from trainer_service.config.behavior import BehaviorSettings
from trainer_service.core.arrays import Bools
from trainer_service.core.stats.update_stats import IMITATION_LOSS
from trainer_service.core.trajectories import Trajectories
from trainer_service.demos.action_echoes import find_action_echoes
from trainer_service.policy.distributions import MaskedCategorical

_LABEL_SMOOTHING = 0.1  # The agent can only outgrow a recording by trying other choices.
_ECHO_NOISE = 0.7  # in standard deviations of the input
_ROOM_ABOVE_FLOOR = 1.5  # Cloning always asks for less noise, but the agent has yet to explore.


@dataclass(frozen=True)
class CloningData:
    """The tensors that stay fixed during one update, besides the demonstrations."""

    learning_rate: Tensor  # scalar
    input_noise: tuple[
        Tensor | None, ...
    ]  # [batch size, sensor size] for each sensor that gets any
    lowest_log_std: Tensor | None  # [1, K] under `noise_floor`


@dataclass(frozen=True)
class CloningMinibatch:
    """B steps, as indices into the demonstrations."""

    data: CloningData
    indices: MinibatchIndices


class BehavioralCloning(Optimizer[Any]):
    """Follows each update of the `inner` optimizer with epochs of imitation, by a second Adam."""

    def __init__(self, inner: Optimizer[Any], settings: BehaviorSettings, shop: Workshop) -> None:
        assert settings.behavioral_cloning is not None
        cloning = settings.behavioral_cloning
        hyperparameters = settings.hyperparameters
        self.policy = inner.policy
        self._inner = inner
        self.replay_buffer = inner.replay_buffer
        self._last_step = cloning.steps
        smooths_labels = settings.auto and shop.spec.actions.branches > 0
        self._label_smoothing = _LABEL_SMOOTHING * (1 - cloning.style) * smooths_labels
        self._buffer_size = hyperparameters.buffer_size

        self._pretraining_batches = cloning.pretraining_batches if cloning.demo_path else 0
        if cloning.demo_path:
            demonstrations = shop.demonstrations(cloning.demo_path)
            self._is_last = demonstrations.is_last
            self._expert = Batch.upload(demonstrations, shop.device)
            self._echoes: list[Bools | None] = [None] * len(shop.spec.observations)
            if settings.auto and settings.network_settings.normalize:
                self._echoes = find_action_echoes(shop.spec, demonstrations)
        self._sampler = MinibatchSampler(
            cloning.batch_size or hyperparameters.batch_size,
            settings.network_settings.sequence_length,
            cloning.num_epoch,
            shop.rng("cloning"),
            shop.device,
            cloning.samples_per_update,
        )
        self.update_settings(settings)
        self._adam = Adam(self.policy.named_parameters())
        self._device = shop.device
        self._capturer = shop.step_capturer(self.state)

    @override
    def prepare(self, trajectories: Trajectories, progress: float) -> PreparedUpdate[Any]:
        is_pretraining = self._pretraining_batches and not self._adam.state()["step"]
        self._pretraining_batches *= bool(is_pretraining)  # The device is asked only once.
        if is_pretraining:  # The agent's own first steps cover little of what the copy will see.
            self.policy.normalizer.absorb(self._expert.rows.observations, self._expert.decision)
        prepared = self._inner.prepare(trajectories, progress)
        if is_pretraining:
            return prepared._replace(minibatches=chain(prepared.minibatches, self._pretraining()))
        # As in ML-Agents, the schedule is read at the step where the buffer began to fill, so the
        # first update has the full learning rate. If less than a buffer of steps came before, they
        # can only be unfinished trajectories, and this is still the first update.
        start_step = round(progress * self._max_steps) - len(trajectories)
        is_first = start_step < min(self._buffer_size, len(trajectories))
        imitation = self._minibatches(trajectories, 0 if is_first else start_step, prepared.rounds)
        return prepared._replace(minibatches=chain(prepared.minibatches, imitation))

    def _pretraining(self) -> Iterator[CloningMinibatch]:
        count = self._pretraining_batches
        sampler = replace(self._sampler, epochs=count, max_steps_per_epoch=1)
        data = self._data(scalar(self._hyperparameters.learning_rate, self._device))
        for indices in sampler.sample(self._is_last):
            yield CloningMinibatch(data, indices)

    def _minibatches(
        self, trajectories: Trajectories, step: int, rounds: int
    ) -> Iterator[CloningMinibatch]:
        if learning_rate := self._learning_rate_at(step):
            data, is_last = self._examples(trajectories, scalar(learning_rate, self._device))
            for _ in range(rounds):
                for indices in self._sampler.sample(is_last):
                    yield CloningMinibatch(data, indices)

    def _learning_rate_at(self, step: int) -> float:
        """Return 0 once cloning is over."""
        config = self._hyperparameters
        full_rate = config.learning_rate
        if config.learning_rate_schedule == "inverse_sqrt":  # Or cloning would have the last word.
            progress = step / max(1, self._max_steps)
            full_rate = scheduled_learning_rate(config, progress, self._max_steps)
        faded = step / self._last_step if self._last_step else 0.0
        rate = 0.0
        if faded < 1 and self._strength:
            start = full_rate * self._strength
            rate = scheduled("linear", start, MIN_LEARNING_RATE, faded, self._last_step)
        return max(rate, full_rate * self._style**2)

    def _examples(
        self, trajectories: Trajectories, learning_rate: Tensor
    ) -> tuple[CloningData, Bools]:
        """Return an update's data, and whether each step to imitate ends its trajectory, [N]."""
        return self._data(learning_rate), self._is_last

    def _data(self, learning_rate: Tensor) -> CloningData:
        rows = max(self._sampler.batch_size, self._sampler.sequence_length)

        def draw_noise(is_echo: Bools) -> Tensor:
            noise = self._sampler.rng.standard_normal((rows, len(is_echo)), np.float32)
            return upload(_ECHO_NOISE * is_echo.astype(np.float32) * noise, self._device)

        noise = tuple(None if each is None else draw_noise(each) for each in self._echoes)
        floor = getattr(self._hyperparameters, "noise_floor", 0.0)
        lowest = lowest_log_std(self.policy, _ROOM_ABOVE_FLOOR * floor)
        return CloningData(learning_rate, noise, lowest)

    @override
    def update(self, minibatch: Any) -> Mapping[str, Tensor]:
        if not isinstance(minibatch, CloningMinibatch):
            return self._inner.update(minibatch)
        indices = minibatch.indices
        return self._capturer.run(self._gradient_step, indices.shape, minibatch.data, indices)

    def _gradient_step(self, data: CloningData, indices: MinibatchIndices) -> dict[str, Tensor]:
        loss = self._loss(data, indices)
        with adapting_noise(self.policy, data.lowest_log_std):
            self._adam.minimize(loss, data.learning_rate)
        return {IMITATION_LOSS: loss.detach()}

    def _loss(self, data: CloningData, indices: MinibatchIndices) -> Tensor:
        policy = self.policy
        steps = self._expert.select(indices.steps)
        # Demonstrations hold no memory, so every sequence starts from zeros.
        memory = steps.action_mask.new_zeros(len(indices.first_steps), policy.settings.memory_size)
        pairs = zip(policy.normalizer(steps.observations), data.input_noise, strict=True)
        observations = [
            each if noise is None else each + noise[: len(each)] for each, noise in pairs
        ]
        features = policy.trunk.unroll(observations, memory, indices.sequences)
        loss = policy.imitation_loss(features, steps.actions)
        if self._label_smoothing:
            discrete = policy.distributions(features, features.new_ones(()))["discrete"]
            assert isinstance(discrete, MaskedCategorical)
            loss = loss - self._label_smoothing * discrete.all_log_probs().mean()
        return loss

    @override
    def update_settings(self, settings: BehaviorSettings) -> None:
        self._inner.update_settings(settings)
        self._hyperparameters = settings.hyperparameters
        self._max_steps = settings.max_steps
        cloning = settings.behavioral_cloning
        assert cloning is not None
        self._strength = cloning.strength
        self._style = cloning.style
        limit = cloning.samples_per_update
        self._sampler = replace(self._sampler, max_steps_per_epoch=limit)

    @override
    def state(self) -> Mapping[str, Tensor]:
        return {**self._inner.state(), **prefixed({"cloning.adam": self._adam.state()})}
