"""One behaviour's training, from its first agent to its last checkpoint."""

import logging
import threading
import time
from collections.abc import Sequence
from functools import cache, partial
from itertools import starmap

from trainer_service.algorithms.registry import ALGORITHMS, build_optimizer
from trainer_service.compute.device import advise_on_size
from trainer_service.compute.workshop import Workshop
from trainer_service.config.overrides import Override, apply_overrides, configured_value
from trainer_service.core.episode_stats import ELO, mean_return
from trainer_service.core.errors import CorralError, ProtocolError
from trainer_service.core.protocol import ActingGraph, Assignment, Delivery, PlayerStat
from trainer_service.core.run_stats import BehaviorStats
from trainer_service.core.seeds import derive_seed
from trainer_service.core.specs import BehaviorSpec
from trainer_service.core.trajectories import Trajectories
from trainer_service.demos.library import load_demonstrations
from trainer_service.learner.context import RunContext
from trainer_service.learner.ingest.connection import Connection
from trainer_service.learner.ingest.experience_queue import ExperienceQueue
from trainer_service.learner.ingest.lag import LagMeter
from trainer_service.learner.ingest.pacing import Pacer
from trainer_service.learner.saver import Saver, Standing
from trainer_service.learner.self_play.opponent_pool import OpponentPool
from trainer_service.learner.snapshot import Snapshot
from trainer_service.learner.updater import Updater
from trainer_service.policy.export.acting_graph import build_acting_graph
from trainer_service.policy.policy import Policy
from trainer_service.stats.episode_rewards import EpisodeRewards
from trainer_service.stats.time_use import BusyMeter
from trainer_service.stats.tracker import RECENT_EPISODES, StatsTracker
from trainer_service.storage.archive import Archive
from trainer_service.storage.checkpoint import Checkpoint
from trainer_service.storage.metadata import CheckpointMetadata, Score
from trainer_service.storage.origin import restore, restore_experience

log = logging.getLogger(__name__)

_MAX_INT64 = 2**63 - 1  # People write max_steps: 2e31 for "never stop".
_GLANCE_S = 0.5  # how often an idle trainer looks whether a checkpoint is due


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
        self._configured = run.settings.for_behavior(spec.name)
        stored = resumed.metadata.overrides if resumed else {}
        self._overrides = {
            key: override
            for key, override in stored.items()
            if override.configured == configured_value(self._configured, key)
        }
        self._settings = settings = apply_overrides(self._configured, self._overrides)
        self._inference = run.settings.checkpoint_settings.inference
        self._archive = Archive(spec.name, settings, run.folder)

        env, network = run.settings.env_settings, settings.policy
        demonstrations = cache(partial(load_demonstrations, spec))
        how = run.settings.torch_settings
        networks = (
            network,
            *(s.network_settings for s in settings.reward_signals.enabled.values()),
        )
        captures = not how.eager and (run.device.type == "cpu" or how.cuda_graphs)
        captures = captures and all(each.can_be_captured for each in networks)
        seed = derive_seed(env.seed, spec.name)
        shop = Workshop(spec, run.device, seed, demonstrations, captures)
        self._optimizer = optimizer = build_optimizer(settings, shop)
        if run.device.type == "cuda" and not (captures or self._inference):
            advise_on_size(optimizer.policy, settings.hyperparameters.batch_size)
        origin = restore(optimizer.state(), shop, run.settings, self._archive, resumed)
        for key, (value, _) in self._overrides.items():
            log.info("%s of %s is still set to %g.", key, spec.name, value)
        start, version = origin.progress, origin.version
        experience = ALGORITHMS[settings.trainer_type].buffer(settings)
        was_scrambled = resumed is not None and spec.reorders_images_of(resumed.metadata.spec)
        if start.step and not (self._inference or was_scrambled):
            restore_experience(optimizer.replay_buffer, self._archive)

        self.updates, self._updater = BusyMeter(), Updater(optimizer, shop)
        self._snapshot = Snapshot.take(version, optimizer.state(), shop)
        self._weights, self._has_reached_target = self._updater.weights(version), False
        self._snapshot_lock = threading.Lock()  # so that it and the ledger change as one
        self.saver = Saver(
            spec, run, self._archive, start.step, self._standing, optimizer.replay_buffer, resumed
        )
        if settings.self_play and not self._inference:
            ladder = OpponentPool(settings.self_play, origin.self_play, origin.opponents)
            ladder.save_if_due(start.step, self._weights.safetensors)
            run.league.enter(spec.name, ladder)
        own = settings.hyperparameters
        self._lag = LagMeter(spec.name, own.buffer_size, matters=own.is_on_policy)
        self._episode_rewards = EpisodeRewards()
        self._tracker = StatsTracker(
            spec.name, start.step, settings.summary_freq, run.writers, run.elapsed_s
        )
        if resumed is not None and not self._inference:
            self._tracker.restore(resumed.metadata.episodes, resumed.metadata.recent_episodes)
        graph = _acting_graph(optimizer.policy)
        self.intake = ExperienceQueue(
            spec.name,
            settings.max_steps,
            experience,
            start,
            Assignment(network.model_dump_json(), graph, network.memory_size, spec=spec),
            self._weights,
            Pacer(),
            lockstep=run.lockstep,
            inference=self._inference,
            on_delivery=self._observe,
        )

    @property
    def overrides(self) -> dict[str, float]:
        """The settings that were changed in the live run, by key."""
        return {key: value for key, (value, _) in self._overrides.items()}

    def train(self) -> None:
        """Train until it is finished, and save. If the intake closes first, the save stays owed.

        Raises:
            CorralError: Training diverged.
        """
        saver = self.saver
        saver.owes_checkpoint = True
        saver.try_export()
        self._train()
        self._nominate()

        def save() -> None:
            saver.save()
            saver.owes_checkpoint = self._run.is_stopping.is_set()  # A stop cuts a save short.

        advice = "The run waits to try again. Meanwhile, corral pull fetches the model."
        while not (self.intake.is_closed or saver.try_to(save, advice)):
            self.intake.wait_until_closed(saver.schedule.retry_after_s)

    def export(self) -> bytes:
        """Make a model of the last sound update, from any thread."""
        return self._standing().export()

    def has_setting(self, key: str) -> bool:
        """Say whether its algorithm has one of the live settings.

        Args:
            key: The setting's.
        """
        return configured_value(self._configured, key) is not None

    def check_override(self, key: str, value: float | None) -> dict[str, Override]:
        """Make sure that `override` can work, and return all the overrides as they would be.

        Args:
            key: One of the live settings.
            value: None for the configured one.

        Raises:
            CorralError: It cannot.
        """
        name, configured = self.spec.name, configured_value(self._configured, key)
        if configured is None:
            raise CorralError(
                f"{name} trains with {self._settings.trainer_type}, which has no {key}."
            )
        if not self.intake.is_training:
            raise CorralError(
                f"{name} is not training. Change {key} in the configuration, and resume."
            )
        overrides = {other: each for other, each in self._overrides.items() if other != key}
        if value is not None:
            overrides[key] = Override(value, configured)
        apply_overrides(self._configured, overrides)
        return overrides

    def override(self, key: str, value: float | None) -> None:
        """Change a live setting from the next update on, and have that saved.

        Args:
            key: One of the live settings.
            value: None for the configured one.
        """
        self._overrides = self.check_override(key, value)
        self._settings = apply_overrides(self._configured, self._overrides)
        log.info("%s of %s is now %g.", key, self.spec.name, configured_value(self._settings, key))
        self.intake.set_max_steps(self._settings.max_steps)
        self.saver.schedule.hasten()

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

    def add_player_stats(self, stats: Sequence[PlayerStat], lesson: int) -> None:
        """Record what the scene reported, for the next summary.

        Args:
            stats: From Unity's StatsRecorder.
            lesson: The serial of the one in which they came about.
        """
        if self.intake.is_training or self._inference:
            self._tracker.add_scene_stats(stats)
            self._run.curriculum.observe_stats(self.spec.name, stats, lesson)

    def stats(self) -> BehaviorStats:
        """Say how training stands."""
        step, ledger, _ = self.intake.progress()
        return BehaviorStats(
            step=step,
            max_steps=min(self._settings.max_steps, _MAX_INT64),
            training=self.intake.is_training,
            policy_version=self._snapshot.version,
            lag=self._lag.latest,
            ledger=ledger,
            elo=self._run.league.rating(self.spec.name),
            reached_target=self._has_reached_target,
            **self._tracker.recent()._asdict(),
        )

    def _train(self) -> None:
        intake, saves = self.intake, self.saver.schedule
        while not intake.is_closed:
            if (trajectories := intake.next_update(saves.next_step, _GLANCE_S)) is not None:
                with self.updates.busy():
                    self._update(trajectories)
            elif not intake.is_training:
                break
            is_due = saves.is_due(intake.progress().step)
            if is_due and intake.is_training and not intake.is_closed:
                advice = "Training goes on, and the save will be tried again."
                self.saver.try_to(partial(self.saver.save, is_interim=saves.is_interim), advice)

    def _standing(self) -> Standing:
        with self._snapshot_lock:
            snapshot, progress = self._snapshot, self.intake.progress()
        episodes, recent = self._tracker.episodes()
        self_play, opponents = self._run.league.state(self.spec.name)
        metadata = CheckpointMetadata(
            spec=self.spec,
            settings=self._configured.model_dump(mode="json"),
            step=progress.step,
            policy_version=snapshot.version,
            ledger=progress.ledger,
            mean_reward=self._tracker.recent().mean_reward,
            created=time.time(),
            elapsed_s=self._run.elapsed_s(),
            is_interim=False,
            heard=progress.heard,
            episodes=episodes,
            recent_episodes=recent,
            curriculum=self._run.curriculum.state(),
            random=snapshot.random,
            self_play=self_play,
            overrides=self._overrides,
        )
        return Standing(metadata, snapshot.tensors, opponents)

    def _observe(self, connection: Connection, delivery: Delivery, step: int, counts: bool) -> None:
        curriculum = self._run.curriculum
        curriculum.observe(self.spec.name, delivery.episodes, self._progress(step))
        self._tracker.add_episodes(delivery.episodes, summarized=counts)
        if delivery.episodes and self._settings.target_reward is not None:
            self._finish_at(self._settings.target_reward)
        weights = self._weights.safetensors if self.intake.is_training else None
        ratings = self._run.league.hear(connection, delivery, step, weights)
        self._record([PlayerStat(ELO, rating) for rating in ratings], curriculum.current.serial)
        self._tracker.advance(step, curriculum.lessons)

    def _record(self, stats: Sequence[PlayerStat], lesson: int) -> None:
        self._tracker.add_stats(stats)
        self._run.curriculum.observe_stats(self.spec.name, stats, lesson)

    def _recent_return(self) -> float | None:
        """Average a full window of episodes, if all of them are of the present lesson."""
        (_, episodes), is_current = self._tracker.episodes(), self._run.curriculum.is_current
        is_full = sum(is_current(episode.lesson) for episode in episodes) == RECENT_EPISODES
        return mean_return(episodes) if is_full else None

    def _finish_at(self, target: float) -> None:
        if not self.intake.is_training or self._run.curriculum.waits_for(self.spec.name):
            return
        if (reward := self._recent_return()) is not None and reward >= target:
            log.info("%s has reached its target reward, with %.3f.", self.spec.name, reward)
            self._has_reached_target = True
            self.intake.set_max_steps(0)

    def _nominate(self) -> None:
        """Judge the policy that has played most recently, before an update replaces it."""
        if (reward := self._recent_return()) is not None:
            lessons, elo = self._run.curriculum.lessons, self._run.league.rating(self.spec.name)
            self.saver.nominate(Score(sum(lessons.values()), reward if elo is None else elo))

    def _progress(self, step: int) -> float:
        return step / max(1, self._settings.max_steps)

    def _update(self, trajectories: Trajectories) -> None:
        self._nominate()
        before, intake, lesson = self._snapshot, self.intake, self._run.curriculum.current.serial
        lag = self._lag.measure(trajectories, before.version)
        self._optimizer.update_settings(self._settings)
        progress = self._progress(intake.progress().step)
        outcome = self._updater.update(before, trajectories, progress, intake)
        if outcome is None:
            if not intake.is_closed:
                intake.finish_update(self._weights, rolled_back=True)
            return
        self._tracker.note_losses(outcome.statistics)
        means = starmap(PlayerStat, (outcome.statistics | {"Policy/Lag": lag}).items())
        self._record([*self._episode_rewards.add(trajectories, outcome.rewards), *means], lesson)
        weights = self._updater.weights(outcome.snapshot.version)
        with self._snapshot_lock:
            self._snapshot, self._weights = outcome.snapshot, weights
            intake.finish_update(weights)


def _acting_graph(policy: Policy) -> ActingGraph | None:
    try:
        return build_acting_graph(policy)
    except Exception as error:
        log.warning("Workers will run %s in torch, which is slower: %s", policy.spec.name, error)
        return None
