"""One behaviour's networks and optimizer, and the rollback of updates that fail."""

import logging
import math
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cache, partial
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from trainer_service.algorithms.registry import build_optimizer
from trainer_service.algorithms.timing import choose_workshop
from trainer_service.compute.device import (
    RunAheadLimit,
    explaining_errors,
    has_bf16,
    is_out_of_memory,
)
from trainer_service.compute.workshop import Workshop
from trainer_service.config.behavior import BehaviorSettings
from trainer_service.config.run import RunSettings
from trainer_service.core.arrays import Array
from trainer_service.core.errors import CorralError
from trainer_service.core.protocol import ActingGraph, Assignment, PlayerStat, Weights
from trainer_service.core.seeds import derive_seed
from trainer_service.core.specs import BehaviorSpec
from trainer_service.core.trajectories import Trajectories
from trainer_service.demos.loading import load_demonstrations
from trainer_service.policy.body import uses_bf16
from trainer_service.policy.export.acting_graph import build_acting_graph
from trainer_service.policy.vision import images_per_piece
from trainer_service.restore.behavior import restore_behavior
from trainer_service.restore.start import BehaviorStart
from trainer_service.restore.tensors import copy_into, load_teacher
from trainer_service.runs.file_names import REPLAY_BUFFER
from trainer_service.stats.episode_rewards import EpisodeRewards

log = logging.getLogger(__name__)

MAX_FAILURES_IN_A_ROW = 3
_PIECES_PER_MINIBATCH = 16


class LearnedState(NamedTuple):
    """An immutable copy, on the host, of all that has been learned as of a finished update.

    Saves and exports read it, so they never wait for an update and work after the device has
    failed. A bad update is rolled back to it.

    Attributes:
        weights: The policy alone, serialised for the workers.
        tensors: The optimizer's whole state.
        random_state: Of each random generator, by its purpose.
    """

    weights: Weights
    tensors: Mapping[str, Array]
    random_state: Mapping[str, Any]


class UpdateResult(NamedTuple):
    """The outcome of one update. After a rollback, `learned` is the state from before it."""

    learned: LearnedState
    statistics: Mapping[str, float] = {}  # means over the minibatches, by TensorBoard tag
    episode_rewards: Sequence[PlayerStat] = ()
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
        *,
        lockstep: bool,
    ) -> None:
        """Build the networks, and load what the run starts from.

        Args:
            directory: The behaviour's folder within the run's.
        """
        self._replay_path = directory / REPLAY_BUFFER
        self._failures = 0
        self._episode_rewards = EpisodeRewards()
        is_inference = run.checkpoint_settings.inference
        demonstrations = cache(partial(load_demonstrations, spec))
        for path in settings.demo_paths.values():  # Now, and not under the lock of `seeded`.
            demonstrations(path)
        seed = derive_seed(run.env_settings.seed, spec.name)
        teacher = partial(load_teacher, spec)
        candidates = [
            Workshop(spec, device, seed, demonstrations, _captures(settings, run, device), teacher)
            for device in (devices[-1:] if is_inference else devices)
        ]
        if devices[0].type == "cuda" and devices[0].index is not None:
            torch.cuda.set_device(devices[0])  # for this thread's events and pinned memory
        advice = _memory_advice(settings)
        self._explaining_errors = partial(explaining_errors, behavior=spec.name, advice=advice)
        with self._explaining_errors(devices[0]):
            self._shop = shop = choose_workshop(settings, candidates, is_repeatable=lockstep)
            self._optimizer = optimizer = build_optimizer(settings, shop)
            self.restored = restore_behavior(optimizer.state(), shop, settings, start)
            self.learned = self._copy_state(self.restored.policy_version)

        self.has_replay_buffer = optimizer.replay_buffer is not None
        was_scrambled = start.resumed and spec.reorders_images_of(start.resumed.metadata.spec)
        if self.restored.counts.step and not (is_inference or was_scrambled):
            self._load_replay_buffer()
        network = settings.policy
        self.assignment = Assignment(
            network.model_dump_json(), self._acting_graph(), network.memory_size, spec=spec
        )
        if run.torch_settings.bf16:  # Only now, so that the workers' graph is in float32.
            uses_bf16.set(has_bf16(shop.device))
            if not uses_bf16.get():
                log.warning(
                    "%s trains without --bf16, which this %s lacks.", spec.name, shop.device
                )

    def update(
        self,
        trajectories: Trajectories,
        settings: BehaviorSettings,
        progress: float,
    ) -> Iterator[UpdateResult | None]:
        """Run one update, yielding None after each minibatch and then the result.

        Args:
            progress: The step as a fraction of `max_steps`.

        Raises:
            CorralError: Too many updates in a row were not finite, or the device failed.
        """
        with self._explaining_errors(self._shop.device):
            try:
                yield from self._update(trajectories, settings, progress, -math.inf)
            except RuntimeError as error:
                if not (is_out_of_memory(error) and self._can_use_less_memory()):
                    raise
                self._use_less_memory(settings.hyperparameters.batch_size)
            else:
                return
            copy_into(self._optimizer.state(), self.learned.tensors)
            yield UpdateResult(self.learned, was_rolled_back=True)

    def _update(
        self,
        trajectories: Trajectories,
        settings: BehaviorSettings,
        progress: float,
        idle_until_s: float,
    ) -> Iterator[UpdateResult | None]:
        optimizer = self._optimizer
        by_tag = defaultdict(list)
        run_ahead = RunAheadLimit(self._shop.device)
        optimizer.update_settings(settings)
        prepared = optimizer.prepare(trajectories, progress)
        spare = _until(idle_until_s, prepared.spare_minibatches)
        for minibatch in chain(prepared.minibatches, spare):
            for tag, value in optimizer.update(minibatch).items():
                by_tag[tag].append(value)
            run_ahead.record_step()
            yield None

        change = prepared.measure_change()
        # The host reads from the device only here and for interim weights.
        means = {tag: torch.stack(values).mean() for tag, values in by_tag.items()}
        measured = {**prepared.statistics, **means, **change}
        statistics = {tag: float(value) for tag, value in measured.items()}
        learned = self._copy_state(self.learned.weights.version + 1)
        not_finite = [tag for tag, value in statistics.items() if not math.isfinite(value)]
        not_finite += [name for name, t in learned.tensors.items() if not np.isfinite(t).all()]
        if not_finite:
            self._roll_back(cause=not_finite[0])
            yield UpdateResult(self.learned, was_rolled_back=True)
        else:
            self.learned = learned
            self._failures = 0
            rewards = {name: reward.cpu().numpy() for name, reward in prepared.rewards.items()}
            yield UpdateResult(
                learned, statistics, self._episode_rewards.add(trajectories, rewards)
            )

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

    def _load_replay_buffer(self) -> None:
        try:
            if self._optimizer.replay_buffer is not None:
                self._optimizer.replay_buffer.load(self._replay_path)
        except CorralError as error:
            log.warning("The replay buffer starts empty, without %s: %s", self._replay_path, error)

    def _copy_state(self, version: int) -> LearnedState:
        state = self._optimizer.state()
        weights = self._optimizer.policy.dump_weights()
        tensors = {name: t.detach().to("cpu", copy=True).numpy() for name, t in state.items()}
        return LearnedState(Weights(version, weights), tensors, self._shop.random_state())

    def _roll_back(self, cause: str) -> None:
        copy_into(self._optimizer.state(), self.learned.tensors)
        self._failures += 1
        name = self._shop.spec.name
        if self._failures >= MAX_FAILURES_IN_A_ROW:
            raise CorralError(
                f"Training of {name!r} diverged: in {self._failures} updates in a row, {cause} "
                "was NaN or infinite. Its weights from before them are kept. Look for huge "
                "rewards or observations, or lower learning_rate or a signal's strength."
            )
        log.warning("An update of %s was rolled back: %s was NaN or infinite.", name, cause)

    def _can_use_less_memory(self) -> bool:
        has_images = any(sensor.is_image for sensor in self._shop.spec.observations)
        return images_per_piece.get() is None and (has_images or self._shop.captures)

    def _use_less_memory(self, batch_size: int) -> None:
        images_per_piece.set(math.ceil(batch_size / _PIECES_PER_MINIBATCH))
        self._shop.stop_capturing()
        log.warning(
            "An update of %s ran out of memory, and was rolled back. Training goes on more slowly, "
            "without captured steps and with any images in smaller pieces.",
            self._shop.spec.name,
        )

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


def _until(deadline_s: float, minibatches: Iterable[Any]) -> Iterator[Any]:
    """Look at the clock before sampling, which uses up random numbers."""
    remaining = iter(minibatches)
    while time.monotonic() < deadline_s and (minibatch := next(remaining, None)) is not None:
        yield minibatch


def _captures(settings: BehaviorSettings, run: RunSettings, device: torch.device) -> bool:
    options = run.torch_settings
    signals = settings.reward_signals.enabled.values()
    networks = settings.policy, *(signal.network_settings for signal in signals)
    is_wanted = not options.eager and (device.type == "cpu" or options.cuda_graphs)
    return is_wanted and all(network.can_be_captured for network in networks)


def _memory_advice(settings: BehaviorSettings) -> str:
    sizes = settings.hyperparameters
    return (
        f"Lower batch_size ({sizes.batch_size}), buffer_size ({sizes.buffer_size}) or hidden_units "
        f"({settings.network_settings.hidden_units}), or use smaller cameras. With the first two, "
        "--resume goes on from the last finished update."
    )
