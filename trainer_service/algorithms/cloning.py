"""Behavioural cloning, as an addition to any algorithm."""

from collections.abc import Iterator, Mapping
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

from torch import Tensor
from typing_extensions import override

from trainer_service.algorithms import maths
from trainer_service.algorithms.optimizer import Optimizer, PreparedUpdate, prefixed
from trainer_service.buffers.minibatch_sampler import MinibatchIndices, MinibatchSampler
from trainer_service.compute.adam import Adam
from trainer_service.compute.batch import Batch, scalar
from trainer_service.compute.capture.step import Tensors
from trainer_service.compute.workshop import Workshop
from trainer_service.config.behavior import BehaviorSettings
from trainer_service.core.trajectories import Trajectories


class CloningMinibatch(NamedTuple):
    """A minibatch of the demonstrations. Its one table is the `learning_rate`."""

    tables: Tensors
    hand: MinibatchIndices


class Cloning(Optimizer[Any]):
    """Follows each of another optimizer's updates with some epochs of imitation."""

    def __init__(self, inner: Optimizer[Any], settings: BehaviorSettings, shop: Workshop) -> None:
        """Load the demonstrations, and give the policy a second Adam.

        Args:
            inner: The algorithm proper.
            settings: With `behavioral_cloning`.
            shop: What it is built with.
        """
        assert settings.behavioral_cloning is not None
        cloning, hyperparameters = settings.behavioral_cloning, settings.hyperparameters
        self.policy, self._inner = inner.policy, inner
        self.replay_buffer = inner.replay_buffer
        self._strength, self._last_step = cloning.strength, cloning.steps
        self._buffer_size = hyperparameters.buffer_size
        self.update_settings(settings)

        demonstrations = shop.demonstrations(cloning.demo_path)
        self._is_last = demonstrations.is_last
        self._expert = Batch.upload(demonstrations, shop.device)
        self._sampler = MinibatchSampler(
            cloning.batch_size or hyperparameters.batch_size,
            settings.network_settings.sequence_length,
            cloning.num_epoch,
            shop.rng("cloning"),
            shop.device,
            cloning.samples_per_update,
        )
        self._adam = Adam(self.policy.named_parameters())
        self._device, self._capture = shop.device, shop.capture(self.state)

    @override
    def prepare(self, trajectories: Trajectories, progress: float) -> PreparedUpdate[Any]:
        prepared = self._inner.prepare(trajectories, progress)
        # As in ML-Agents the rate is that of the step at which the buffer began, so the first pass
        # is at the full rate. Less than a buffer before it can only be unfinished trajectories.
        began = round(progress * self._max_steps) - len(trajectories)
        is_first = began < min(self._buffer_size, len(trajectories))
        imitation = self._minibatches(0 if is_first else began, prepared.rounds)
        return prepared._replace(minibatches=chain(prepared.minibatches, imitation))

    @override
    def update(self, minibatch: Any) -> Tensors:
        if not isinstance(minibatch, CloningMinibatch):
            return self._inner.update(minibatch)
        tables, hand = minibatch
        return self._capture.run(partial(self._step, hand), hand.shape, tables, hand.tensors())

    @override
    def update_settings(self, settings: BehaviorSettings) -> None:
        self._inner.update_settings(settings)
        self._learning_rate = settings.hyperparameters.learning_rate * self._strength
        self._max_steps = settings.max_steps

    @override
    def state(self) -> Mapping[str, Tensor]:
        return {**self._inner.state(), **prefixed({"cloning.adam": self._adam.state()})}

    def _minibatches(self, step: int, rounds: int) -> Iterator[CloningMinibatch]:
        progress = step / self._last_step if self._last_step else 0.0
        if progress < 1:
            learning_rate = maths.scheduled("linear", self._learning_rate, 1e-10, progress)
            tables = {"learning_rate": scalar(learning_rate, self._device)}
            for _ in range(rounds):
                yield from map(
                    partial(CloningMinibatch, tables), self._sampler.sample(self._is_last)
                )

    def _step(self, like: MinibatchIndices, tables: Tensors, tensors: Tensors) -> Tensors:
        hand, policy = like.with_tensors(tensors), self.policy
        steps = self._expert.select(hand.steps)
        # A recording holds no memory, so every sequence starts with none.
        blank = steps.action_mask.new_zeros(len(hand.first_steps), policy.settings.memory_size)
        features = policy.trunk.unroll(policy.normalizer(steps.observations), blank, hand.sequences)
        loss = policy.imitation_loss(features, steps.actions)
        self._adam.minimize(loss, tables["learning_rate"])
        return {"Losses/Pretraining Loss": loss.detach()}
