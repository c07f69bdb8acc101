"""One behaviour's optimizer, and the loop of gradient steps that makes up an update."""

import logging
import math
import time
from collections import defaultdict
from collections.abc import Generator, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from trainer_service.algorithms.optimizer import PreparedUpdate
from trainer_service.algorithms.registry import build_optimizer
from trainer_service.compute.device import RunAheadLimit, explaining_errors
from trainer_service.config.behavior import BehaviorSettings
from trainer_service.config.run import RunSettings
from trainer_service.core.arrays import Array
from trainer_service.core.errors import CorralError
from trainer_service.core.protocol import ActingGraph, Assignment, PlayerStat, Weights
from trainer_service.core.specs import BehaviorSpec
from trainer_service.core.stats.update_stats import ENTROPY
from trainer_service.core.trajectories import Trajectories
from trainer_service.demos.loading import recorded_returns
from trainer_service.diagnostics.evidence import PolicyProbe
from trainer_service.diagnostics.policy_probe import PROBE_INTERVAL_STEPS, probe_policy
from trainer_service.learner.device_setup import DeviceSetup
from trainer_service.learner.update_failures import UpdateFailures, memory_advice
from trainer_service.policy.body import uses_bf16
from trainer_service.policy.export.acting_graph import build_acting_graph
from trainer_service.restore.behavior import restore_behavior
from trainer_service.restore.start import BehaviorStart
from trainer_service.restore.tensors import copy_into
from trainer_service.runs.averaging import next_average
from trainer_service.runs.file_names import REPLAY_BUFFER
from trainer_service.stats.episode_rewards import EpisodeRewards

log = logging.getLogger(__name__)


class LearnedState(NamedTuple):
    """An immutable copy, on the host, of all that has been learned as of a finished update.

    Saves and exports read it, so they never wait for an update and work after the device has
    failed. A bad update is rolled back to it.

    Attributes:
        weights: The policy alone, serialised for the workers.
        tensors: The optimizer's whole state.
        random_state: Of each random generator, by its purpose.
        average: The running average of the policy's weights, by name. Empty without `--auto`.
    """

    weights: Weights
    tensors: Mapping[str, Array]
    random_state: Mapping[str, Any]
    average: Mapping[str, Array] = {}


class UpdateResult(NamedTuple):
    """The outcome of one update. After a rollback, `learned` is the state from before it."""

    learned: LearnedState
    statistics: Mapping[str, float] = {}  # means over the minibatches, by TensorBoard tag
    episode_rewards: Sequence[PlayerStat] = ()
    gradient_steps: int = 0  # of the policy's own loss
    probe: PolicyProbe | None = None  # only now and then
    was_rolled_back: bool = False


class Updater:
    """Owns the optimizer. It is built and used only on its behaviour's thread."""

    def __init__(
        self,
        spec: BehaviorSpec,
        settings: BehaviorSettings,
        run: RunSettings,
        devices: Sequence[torch.device],
        directory: Path,
        start: BehaviorStart,
    ) -> None:
        """Build the networks, and load what the run starts from.

        Args:
            directory: The behaviour's folder within the run's.
        """
        self._replay_path = directory / REPLAY_BUFFER
        self._episode_rewards = EpisodeRewards()
        self._probe_rng = np.random.default_rng(0)  # its own, so that it cannot change training
        self._unprobed_steps = 0
        self._explaining_errors = partial(
            explaining_errors, behavior=spec.name, advice=memory_advice(settings)
        )
        self._device_setup = DeviceSetup(spec, settings, run, devices)
        with self._explaining_errors(self._device_setup.device_for(settings)):
            self._build_optimizer(settings)
            self.restored = restore_behavior(self._optimizer.state(), self._shop, settings, start)
            if start.resumed and run.checkpoint_settings.inference:  # Play what the model plays.
                weights = self._optimizer.policy.state_dict(prefix="policy.")
                copy_into(weights, start.resumed.tensors)
            self.learned = self._copy_state(self.restored.policy_version)
        if settings.auto:
            saved = start.resumed.tensors if start.resumed else self.learned.tensors
            learned = self._optimizer.policy.named_parameters(prefix="policy")
            self.learned = self.learned._replace(average={name: saved[name] for name, _ in learned})

        demo_path = settings.behavioral_cloning and settings.behavioral_cloning.demo_path
        demos = self._shop.demonstrations(demo_path) if demo_path else None
        self.demo_returns = recorded_returns(demos) if demos else []
        self.has_replay_buffer = self._optimizer.replay_buffer is not None
        trains_on = self.restored.counts.step > 0 and not run.checkpoint_settings.inference
        images_moved = start.resumed and spec.reorders_images_of(start.resumed.metadata.spec)
        if trains_on and not images_moved:
            self._load_replay_buffer()
        network = settings.policy
        self.assignment = Assignment(
            network.model_dump_json(), self._acting_graph(), network.memory_size, spec=spec
        )

    def update(
        self, trajectories: Trajectories, settings: BehaviorSettings, progress: float
    ) -> Iterator[UpdateResult | None]:
        """Run one update, yielding None after each minibatch and then the result.

        Args:
            progress: The step as a fraction of `max_steps`.

        Raises:
            CorralError: Too many updates in a row were not finite, or the device failed.
        """
        if self._device_setup.should_move(self._shop, settings):
            self._move_to_gpu(settings)
        uses_bf16.set(self._device_setup.wants_bf16(self._shop.device, settings))
        with self._explaining_errors(self._shop.device):
            result = None
            try:
                result = yield from self._train(trajectories, settings, progress)
            except RuntimeError as error:
                if not self._failures.can_recover_from(error):
                    raise
                self._failures.use_less_memory(settings.hyperparameters.batch_size)
            # Outside the `except`, whose traceback holds on to the failed step's memory.
            yield result or self._roll_back()

    def _train(
        self, trajectories: Trajectories, settings: BehaviorSettings, progress: float
    ) -> Generator[None, None, UpdateResult | None]:
        """Take an update's gradient steps. Return None if the update must be rolled back."""
        self._optimizer.update_settings(settings)
        prepared = self._optimizer.prepare(trajectories, progress)
        step_statistics = defaultdict(list)
        run_ahead = RunAheadLimit(self._shop.device)
        for minibatch in prepared.minibatches:
            for tag, value in self._optimizer.update(minibatch).items():
                step_statistics[tag].append(value)
            run_ahead.record_step()
            yield None

        statistics = _read_statistics(prepared, step_statistics)
        learned = self._copy_state(self.learned.weights.version + 1)
        if quantity := _first_not_finite(statistics, learned.tensors):
            self._failures.note_not_finite(quantity)
            return None
        self._failures.note_success()
        step = round(progress * settings.max_steps)
        average = next_average(
            self.learned.average,
            learned.tensors,
            len(trajectories),
            step,
            may_cycle=bool(settings.self_play),
        )
        learned = learned._replace(average=average)
        self.learned = learned
        rewards = {name: reward.cpu().numpy() for name, reward in prepared.rewards.items()}
        gradient_steps = len(step_statistics[ENTROPY])
        episode_rewards = self._episode_rewards.add(trajectories, rewards)
        probe = self._probe_if_due(trajectories)
        return UpdateResult(learned, statistics, episode_rewards, gradient_steps, probe)

    def _probe_if_due(self, trajectories: Trajectories) -> PolicyProbe | None:
        self._unprobed_steps += len(trajectories)
        if self._unprobed_steps < PROBE_INTERVAL_STEPS:
            return None
        self._unprobed_steps = 0
        policy = self._optimizer.policy
        return probe_policy(policy, trajectories, self._shop.device, self._probe_rng)

    def interim_weights(self) -> Weights | None:
        """Serialise the running update's policy under its starting version, if it is finite."""
        policy = self._optimizer.policy
        with self._explaining_errors(self._shop.device):
            if not all(tensor.isfinite().all() for tensor in policy.state_dict().values()):
                return None
            return Weights(self.learned.weights.version, policy.dump_weights())

    def save_replay_buffer(self) -> None:
        """Only warn of a failure, because a resume can do without the replay buffer."""
        try:
            if self._optimizer.replay_buffer is not None:
                self._optimizer.replay_buffer.save(self._replay_path)
        except OSError as error:
            log.warning("Cannot save the replay buffer of %s: %r.", self._shop.spec.name, error)

    def _build_optimizer(self, settings: BehaviorSettings) -> None:
        self._shop = self._device_setup.make_workshop(settings)
        self._optimizer = build_optimizer(settings, self._shop)
        self._failures = UpdateFailures(self._shop)

    def _move_to_gpu(self, settings: BehaviorSettings) -> None:
        with self._explaining_errors(self._device_setup.device_for(settings)):
            self._build_optimizer(settings)
            copy_into(self._optimizer.state(), self.learned.tensors)
        self._shop.set_random_state(self.learned.random_state)

    def _load_replay_buffer(self) -> None:
        try:
            if self._optimizer.replay_buffer is not None:
                self._optimizer.replay_buffer.load(self._replay_path)
        except CorralError as error:
            log.warning("The replay buffer starts empty, without %s: %s", self._replay_path, error)

    def _copy_state(self, version: int) -> LearnedState:
        weights = Weights(version, self._optimizer.policy.dump_weights())
        tensors = {
            name: tensor.detach().to("cpu", copy=True).numpy()
            for name, tensor in self._optimizer.state().items()
        }
        return LearnedState(weights, tensors, self._shop.random_state())

    def _roll_back(self) -> UpdateResult:
        copy_into(self._optimizer.state(), self.learned.tensors)
        return UpdateResult(self.learned, was_rolled_back=True)

    def _acting_graph(self) -> ActingGraph | None:
        try:
            return build_acting_graph(self._optimizer.policy)
        except Exception as error:
            name = self._shop.spec.name
            log.warning("Workers will run %s in torch, which is slower: %s", name, error)
            return None


def advance(update: Iterator[UpdateResult | None], until_s: float) -> UpdateResult | None:
    """Run an update until it ends, or until the first minibatch after a `time.monotonic` time."""
    return next(result for result in update if result or time.monotonic() >= until_s)


def _read_statistics(
    prepared: PreparedUpdate[Any], step_statistics: Mapping[str, list[Tensor]]
) -> dict[str, float]:
    """Read an update's statistics from the device, averaging those of its gradient steps."""
    change = prepared.measure_change()
    means = {tag: torch.stack(values).mean() for tag, values in step_statistics.items()}
    measured = {**prepared.statistics, **means, **change}
    return {tag: float(value) for tag, value in measured.items()}


def _first_not_finite(statistics: Mapping[str, float], tensors: Mapping[str, Array]) -> str | None:
    """Name a statistic or a tensor that is NaN or infinite, if there is one."""
    for tag, value in statistics.items():
        if not math.isfinite(value):
            return tag
    return next((name for name, tensor in tensors.items() if not np.isfinite(tensor).all()), None)
