"""One behaviour's training, from its first agent to its last checkpoint."""

import logging
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial

import torch

from trainer_service.compute.workshop import Workshop
from trainer_service.config.run import RunSettings
from trainer_service.core.conversation import ActingGraph, Assignment, Delivery, PlayerStat
from trainer_service.core.errors import CorralError, ProtocolError
from trainer_service.core.run_stats import BehaviorStats
from trainer_service.core.seeds import derive_seed
from trainer_service.core.specs import BehaviorSpec
from trainer_service.core.throttle import Throttle
from trainer_service.core.trajectories import Trajectories
from trainer_service.demos.library import load_demonstrations
from trainer_service.learner.archive import Archive
from trainer_service.learner.books import Progress
from trainer_service.learner.checkpoint import Checkpoint
from trainer_service.learner.connection import Connection
from trainer_service.learner.curriculum import Curriculum
from trainer_service.learner.description import Description
from trainer_service.learner.device import advise_on_size
from trainer_service.learner.intake import Intake
from trainer_service.learner.lag import LagMeter
from trainer_service.learner.pacing import Pacer
from trainer_service.learner.restoring import initialize_from, rebuild_policy, resume_from
from trainer_service.learner.save_schedule import SaveSchedule
from trainer_service.learner.snapshot import Snapshot
from trainer_service.learner.updater import Updater
from trainer_service.optimizers.registry import ALGORITHMS, build_optimizer
from trainer_service.policy.acting_graph import build_acting_graph
from trainer_service.policy.export import export_onnx
from trainer_service.policy.policy import Policy
from trainer_service.stats.episode_rewards import EpisodeRewards
from trainer_service.stats.history import History
from trainer_service.stats.time_use import BusyMeter
from trainer_service.stats.tracker import Tracker
from trainer_service.stats.writer import StatsWriter

log = logging.getLogger(__name__)

_GLANCE_S = 0.5  # how often an idle trainer looks whether a checkpoint is due


@dataclass(frozen=True)
class RunContext:
    """What the trainers of one run share.

    Attributes:
        settings: The run's.
        device: Where they compute.
        lockstep: Whether workers stand still during updates.
        curriculum: Hears of their episodes.
        history: Keeps their summaries.
        writers: Where those go, the history included.
        elapsed_s: The run's clock.
        borrow_cores: Told during updates whether the workers stand still.
        holds_folder: Says whether the run's folder may still be written.
        on_checkpoint: Called after each save.
    """

    settings: RunSettings
    device: torch.device
    lockstep: bool
    curriculum: Curriculum
    history: History
    writers: Sequence[StatsWriter]
    elapsed_s: Callable[[], float]
    borrow_cores: Callable[[bool], None]
    holds_folder: Callable[[], bool]
    on_checkpoint: Callable[[], None]


class Trainer:
    """Loops over updates and checkpoints. What an update does is the optimizer's business."""

    def __init__(self, spec: BehaviorSpec, run: RunContext, resumed: Checkpoint | None) -> None:
        """Build the networks, restore them, and open the intake.

        Args:
            spec: The behaviour, as a worker announced it or its checkpoint describes it.
            run: What it shares with the others.
            resumed: Its own checkpoint, if it goes on from one.

        Raises:
            CorralError: The behaviour has no settings, or cannot be built or restored.
        """
        self.spec, self._run = spec, run
        self._settings = settings = run.settings.for_behavior(spec.name)
        self._inference = run.settings.checkpoint_settings.inference
        self._archive = Archive(spec.name, settings, run.settings.checkpoint_settings)

        env, network = run.settings.env_settings, settings.network_settings
        demonstrations = cache(partial(load_demonstrations, spec, env.uncompressed_image_order))
        how = run.settings.torch_settings
        captures = not how.eager and (run.device.type == "cpu" or how.cuda_graphs)
        seed = derive_seed(env.seed, spec.name)
        shop = Workshop(spec, run.device, seed, demonstrations, captures)
        optimizer = build_optimizer(settings, shop)
        if run.device.type == "cuda" and not (captures or self._inference):
            advise_on_size(optimizer.policy, settings.hyperparameters.batch_size)
        start, version = Progress(), 0
        if resumed is not None:
            about = resumed.description
            log.info("Resuming %s from step %d.", spec.name, about.step)
            resume_from(resumed, optimizer.state(), settings.model_dump(mode="json"))
            shop.set_random_state(about.random)
            start, version = Progress(about.step, about.ledger, about.heard), about.policy_version
        elif initial := self._archive.initial_checkpoint():
            log.info("Initializing %s from %s.", spec.name, initial.path)
            initialize_from(initial, optimizer.state())
        elif run.settings.checkpoint_settings.resume or self._inference:
            log.warning("%s has no checkpoint, so it starts untrained.", spec.name)

        self.updates, self._updater = BusyMeter(), Updater(optimizer, shop, run.borrow_cores)
        self._snapshot = Snapshot.take(version, optimizer.state(), shop)
        self._snapshot_lock = threading.Lock()  # so that it and the ledger change as one
        self._saving, self._save_warnings = threading.Lock(), Throttle()
        seconds = run.settings.checkpoint_settings.checkpoint_seconds
        self.saves = SaveSchedule(start.step, settings.steps_between_checkpoints, seconds)
        self._lag = LagMeter(spec.name, settings.hyperparameters.buffer_size, settings.time_horizon)
        self._episode_rewards = EpisodeRewards()
        self._tracker = Tracker(
            spec.name, start.step, settings.summary_freq, run.writers, run.elapsed_s
        )
        if resumed is not None and not self._inference:
            self._tracker.restore(resumed.description.episodes, resumed.description.recent_episodes)
        graph = _acting_graph(optimizer.policy)
        self.intake = Intake(
            spec.name,
            settings.max_steps,
            ALGORITHMS[settings.trainer_type].experience(settings),
            start,
            Assignment(network.model_dump_json(), graph, network.memory_size),
            self._updater.weights(version),
            Pacer(),
            lockstep=run.lockstep,
            inference=self._inference,
            on_delivery=self._observe,
        )

    def train(self) -> None:
        """Train until `max_steps` or until the intake closes, then save, whatever has happened.

        Raises:
            CorralError: Training diverged, or the last checkpoint could not be written.
        """
        self._archive.export(self.export)  # Trouble should show now, not at the end.
        try:
            self._train()
        except Exception:
            self._try_to_save("")
            raise
        advice = "The run waits to try again. Meanwhile, corral pull fetches the model."
        self._save_warnings = Throttle()
        while not self.intake.is_closed:
            if self._try_to_save(advice):
                return
            self.intake.wait_until_closed(self.saves.retry_after_s)
        self.checkpoint()

    def checkpoint(self, *, is_interim: bool = False) -> int:
        """Save the result of the last sound update, from any thread, and return the step.

        Args:
            is_interim: Whether it is to last only until there are newer ones.

        Raises:
            CorralError: It could not be written. Earlier checkpoints are intact.
        """
        name = self.spec.name
        with self._saving:
            if not self._run.holds_folder():
                raise CorralError(f"Cannot save {name!r}: another learner has taken the run over.")
            with self._snapshot_lock:
                snapshot, progress = self._snapshot, self.intake.progress()
            description = self._describe(snapshot, progress, is_interim=is_interim)
            history = [s for s in self._run.history.of(name) if s.step <= progress.step]
            try:
                models = self._archive.save(description, snapshot.tensors, history)
            except OSError as error:
                raise CorralError(
                    f"Cannot save {name!r} at step {progress.step}: {error}."
                ) from None
            self._archive.export(partial(self.export, snapshot), models)
            self.saves.note_saved(progress.step, is_interim=is_interim)
        self._run.on_checkpoint()
        return progress.step

    def export(self, snapshot: Snapshot | None = None) -> bytes:
        """Make a model for Unity, from any thread.

        Args:
            snapshot: What of, if not the last sound update.
        """
        tensors = (snapshot or self._snapshot).tensors
        return export_onnx(rebuild_policy(self.spec, self._settings.network_settings, tensors))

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
        step, ledger, _ = self.intake.progress()
        return BehaviorStats(
            step=step,
            max_steps=self._settings.max_steps,
            training=self.intake.is_training,
            policy_version=self._snapshot.version,
            lag=self._lag.latest,
            ledger=ledger,
            **self._tracker.recent()._asdict(),
        )

    def _train(self) -> None:
        intake, saves = self.intake, self.saves
        while not intake.is_closed:
            if (trajectories := intake.next_update(saves.next_step, _GLANCE_S)) is not None:
                with self.updates.busy():
                    self._update(trajectories)
            elif not intake.is_training:
                break
            is_due = saves.is_due(intake.progress().step)
            if is_due and intake.is_training and not intake.is_closed:
                advice = "Training goes on, and the save will be tried again."
                self._try_to_save(advice, is_interim=saves.is_interim)

    def _try_to_save(self, advice: str, *, is_interim: bool = False) -> bool:
        try:
            self.checkpoint(is_interim=is_interim)
        except CorralError as error:
            self.saves.note_failed()
            if self._save_warnings.admits():
                log.warning("%s %s", error, advice)
            return False
        self._save_warnings = Throttle()
        return True

    def _describe(self, snapshot: Snapshot, progress: Progress, *, is_interim: bool) -> Description:
        episodes, recent = self._tracker.episodes()
        return Description(
            spec=self.spec,
            settings=self._settings.model_dump(mode="json"),
            step=progress.step,
            policy_version=snapshot.version,
            ledger=progress.ledger,
            mean_reward=self._tracker.recent().mean_reward,
            created=time.time(),
            elapsed_s=self._run.elapsed_s(),
            is_interim=is_interim,
            heard=progress.heard,
            episodes=episodes,
            recent_episodes=recent,
            curriculum=self._run.curriculum.state(),
            random=snapshot.random,
        )

    def _observe(self, delivery: Delivery, step: int, counts: bool) -> None:
        curriculum = self._run.curriculum
        curriculum.observe(self.spec.name, delivery.episodes, self._progress(step))
        self._tracker.add_episodes(delivery.episodes, summarized=counts)
        self._tracker.advance(step, curriculum.lessons)

    def _progress(self, step: int) -> float:
        return step / max(1, self._settings.max_steps)

    def _update(self, trajectories: Trajectories) -> None:
        before, intake = self._snapshot, self.intake
        lag = self._lag.measure(trajectories, before.version)
        progress = self._progress(intake.progress().step)
        outcome = self._updater.update(before, trajectories, progress, intake)
        if outcome is None:
            if not intake.is_closed:
                intake.finish_update(self._updater.weights(before.version), rolled_back=True)
            return
        self._tracker.add_stats(self._episode_rewards.add(trajectories, outcome.rewards))
        self._tracker.add_update(outcome.statistics | {"Policy/Lag": lag})
        weights = self._updater.weights(outcome.snapshot.version)
        with self._snapshot_lock:
            self._snapshot = outcome.snapshot
            intake.finish_update(weights)


def _acting_graph(policy: Policy) -> ActingGraph | None:
    try:
        return build_acting_graph(policy)
    except Exception as error:
        log.warning("Workers will run %s in torch, which is slower: %s", policy.spec.name, error)
        return None
