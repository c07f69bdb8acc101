"""One behaviour's training, from its first agent to its last checkpoint."""

import logging
import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, partial

import torch
from torch import Tensor

from trainer_service.compute.workshop import Workshop
from trainer_service.config.run import RunSettings
from trainer_service.core.conversation import ActingGraph, Assignment, Delivery, PlayerStat, Weights
from trainer_service.core.errors import CorralError, ProtocolError
from trainer_service.core.run_stats import BehaviorStats
from trainer_service.core.seeds import derive_seed
from trainer_service.core.specs import BehaviorSpec
from trainer_service.core.trajectories import Trajectories
from trainer_service.demos.library import load_demonstrations
from trainer_service.learner.archive import Archive
from trainer_service.learner.connection import Connection
from trainer_service.learner.curriculum import Curriculum
from trainer_service.learner.description import Description
from trainer_service.learner.fair_lock import FairLock
from trainer_service.learner.intake import Intake, Progress
from trainer_service.learner.lag import LagMeter
from trainer_service.learner.pacing import Pacer
from trainer_service.optimizers.registry import ALGORITHMS, build_optimizer
from trainer_service.policy.acting_graph import build_acting_graph
from trainer_service.policy.export import export_onnx
from trainer_service.stats.episode_rewards import EpisodeRewards
from trainer_service.stats.time_use import BusyMeter
from trainer_service.stats.tracker import Tracker
from trainer_service.stats.writer import StatsWriter

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class RunContext:
    """What the trainers of one run share.

    Attributes:
        settings: The run's.
        device: Where they compute.
        lockstep: Whether workers stand still during updates.
        curriculum: Hears of their episodes.
        writers: Where their summaries go.
        elapsed_s: The run's clock.
        on_checkpoint: Called after each save.
    """

    settings: RunSettings
    device: torch.device
    lockstep: bool
    curriculum: Curriculum
    writers: Sequence[StatsWriter]
    elapsed_s: Callable[[], float]
    on_checkpoint: Callable[[], None]


class Trainer:
    """Loops over updates and checkpoints. What an update does is the optimizer's business."""

    def __init__(self, spec: BehaviorSpec, run: RunContext) -> None:
        """Build the networks, restore them, and open the intake.

        Args:
            spec: The behaviour, as a worker announced it.
            run: What it shares with the others.

        Raises:
            CorralError: The behaviour has no settings, or cannot be built or restored.
        """
        self.spec, self._run = spec, run
        self._settings = settings = run.settings.for_behavior(spec.name)
        self._inference = run.settings.checkpoint_settings.inference
        self._archive = Archive(spec.name, settings, run.settings.checkpoint_settings)

        env, network = run.settings.env_settings, settings.network_settings
        demonstrations = cache(partial(load_demonstrations, spec, env.uncompressed_image_order))
        shop = Workshop(spec, run.device, derive_seed(env.seed, spec.name), demonstrations)
        self._optimizer = build_optimizer(settings, shop)
        resumed = self._archive.restore(self._optimizer.state())
        start = Progress(resumed.step, resumed.ledger) if resumed else Progress()
        self._version = resumed.policy_version if resumed else 0
        self._resumed_reward = resumed.mean_reward if resumed else None

        self.updates = BusyMeter()
        self._networks = FairLock()  # Held by whoever changes or reads them.
        self._is_sound = True
        self._lag = LagMeter(spec.name, settings.hyperparameters.buffer_size, settings.time_horizon)
        self._episode_rewards = EpisodeRewards()
        self._tracker = Tracker(
            spec.name, start.step, settings.summary_freq, run.writers, run.elapsed_s
        )
        self.intake = Intake(
            spec.name,
            settings.max_steps,
            ALGORITHMS[settings.trainer_type].experience(settings),
            start,
            Assignment(network.model_dump_json(), self._acting_graph(), network.memory_size),
            self._weights(),
            Pacer(),
            lockstep=run.lockstep,
            inference=self._inference,
            on_delivery=self._observe,
        )

    def train(self) -> None:
        """Train until `max_steps` or until the intake closes, then save.

        Raises:
            CorralError: Training diverged, or the last checkpoint could not be written.
        """
        self._archive.export(self._optimizer.policy)  # Trouble should show now, not at the end.
        interval = self._settings.steps_between_checkpoints
        step = self.intake.progress().step
        while not self.intake.is_closed:
            checkpoint_step = (step // interval + 1) * interval
            if (trajectories := self.intake.next_update(checkpoint_step)) is not None:
                with self._networks, self.updates.busy():
                    self._update(trajectories)
            elif not self.intake.is_training:
                break
            step = self.intake.progress().step
            if step >= checkpoint_step and self.intake.is_training and not self.intake.is_closed:
                try:
                    self.checkpoint()
                except CorralError as error:
                    log.warning(
                        "%s Training goes on, and the next checkpoint will try again.", error
                    )
        self.checkpoint()

    def checkpoint(self) -> int:
        """Save between two updates, from any thread, and return the step.

        Raises:
            CorralError: It could not be written. Earlier checkpoints are intact.
        """
        with self._between_updates():
            stats = self.stats()
            description = Description(
                spec=self.spec,
                settings=self._settings.model_dump(mode="json"),
                step=stats.step,
                policy_version=stats.policy_version,
                ledger=stats.ledger,
                mean_reward=stats.mean_reward if stats.episodes else self._resumed_reward,
                created=time.time(),
            )
            try:
                self._archive.save(description, self._optimizer.state(), self._optimizer.policy)
            except OSError as error:
                raise CorralError(
                    f"Cannot save {self.spec.name!r} at step {stats.step}: {error}."
                ) from None
        self._run.on_checkpoint()
        return stats.step

    def export(self) -> bytes:
        """Make a model for Unity between two updates, from any thread."""
        with self._between_updates():
            return export_onnx(self._optimizer.policy)

    def deliver(self, connection: Connection, delivery: Delivery) -> None:
        """Pass a delivery to the intake.

        Args:
            connection: Where it came from.
            delivery: Of this behaviour.

        Raises:
            ProtocolError: Its memory is not of the size that the worker was assigned.
        """
        size = self._settings.network_settings.memory_size
        if delivery.fragment is not None and delivery.fragment.memory.shape[1] != size:
            raise ProtocolError(f"The memory of {self.spec.name!r} must have {size} floats.")
        self.intake.deliver(connection, delivery)

    def add_player_stats(self, stats: Sequence[PlayerStat]) -> None:
        """Record what the scene reported, for the next summary.

        Args:
            stats: From Unity's StatsRecorder.
        """
        if self.intake.is_training or self._inference:
            self._tracker.add_stats(stats)

    def stats(self) -> BehaviorStats:
        """Say how training stands."""
        step, ledger = self.intake.progress()
        return BehaviorStats(
            step=step,
            max_steps=self._settings.max_steps,
            training=self.intake.is_training,
            policy_version=self._version,
            lag=self._lag.latest,
            ledger=ledger,
            **self._tracker.recent()._asdict(),
        )

    @contextmanager
    def _between_updates(self) -> Iterator[None]:
        with self._networks:
            if not self._is_sound:
                raise CorralError(f"The last update of {self.spec.name!r} failed.")
            yield

    def _weights(self) -> Weights:
        return Weights(self._version, self._optimizer.policy.dump_weights())

    def _acting_graph(self) -> ActingGraph | None:
        try:
            return build_acting_graph(self._optimizer.policy)
        except Exception as error:
            log.warning("Workers will run %s in torch, which is slower: %s", self.spec.name, error)
            return None

    def _observe(self, delivery: Delivery, step: int, counts: bool) -> None:
        curriculum = self._run.curriculum
        curriculum.observe(self.spec.name, delivery.episodes, self._progress(step))
        self._tracker.add_episodes(delivery.episodes, summarized=counts)
        self._tracker.advance(step, curriculum.lessons)

    def _progress(self, step: int) -> float:
        return step / max(1, self._settings.max_steps)

    def _update(self, trajectories: Trajectories) -> None:
        self._is_sound = False
        lag = self._lag.measure(trajectories, self._version)
        progress = self._progress(self.intake.progress().step)
        prepared = self._optimizer.prepare(trajectories, progress)
        by_tag = defaultdict(list)
        for minibatch in prepared.minibatches:
            for tag, value in self._optimizer.update(minibatch).items():
                by_tag[tag].append(value)
            if self.intake.is_closed:
                break  # The weights are sound after any minibatch, and Ctrl-C should not wait.
            if self.intake.wants_draft and _is_finite(self._optimizer.policy.state_dict()):
                self.intake.share_draft(self._weights())

        # Only here, and for a draft, does the host wait for the device.
        means = {tag: torch.stack(values).mean() for tag, values in by_tag.items()}
        statistics = self._read({**prepared.statistics, **means})
        if not self.intake.is_closed:
            rewards = {name: reward.cpu().numpy() for name, reward in prepared.rewards.items()}
            self._tracker.add_stats(self._episode_rewards.add(trajectories, rewards))
            self._tracker.add_update(statistics | {"Policy/Lag": lag})
            self._version += 1
            self.intake.finish_update(self._weights())
        self._is_sound = True

    def _read(self, statistics: Mapping[str, Tensor | float]) -> dict[str, float]:
        """Fetch an update's statistics, and keep a diverged policy from being sent or saved."""
        numbers = {tag: float(value) for tag, value in statistics.items()}
        if not (_is_finite(self._optimizer.state()) and all(map(math.isfinite, numbers.values()))):
            raise CorralError(
                f"Training of {self.spec.name!r} diverged: its loss is no longer finite. Earlier "
                "checkpoints are intact. Look for huge rewards or observations, or lower "
                "learning_rate."
            )
        return numbers


def _is_finite(state: Mapping[str, Tensor]) -> bool:
    return all(tensor.isfinite().all() for tensor in state.values())
