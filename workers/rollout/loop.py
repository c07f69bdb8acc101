"""The loop that steps a worker's players."""

import time
from collections import defaultdict
from collections.abc import Callable, Sequence

from trainer_service.core.protocol import (
    SEND_INTERVAL_S,
    Brain,
    LearnerMessage,
    Lesson,
    Lineup,
    Notice,
    PlayerStat,
    Pulse,
    Report,
    Welcome,
)
from trainer_service.core.seeds import derive_seed
from trainer_service.core.simulation import Actions, Tick
from workers.envs.environment import PlayerLeftError
from workers.envs.log_file import read_player_logs
from workers.envs.player import Player
from workers.envs.player_group import PlayerGroup
from workers.envs.registry import is_build
from workers.link import LearnerLink
from workers.plan import WorkerPlan
from workers.rollout.behavior import BehaviorRunner, DecisionRequest
from workers.rollout.game_reporter import GameReporter
from workers.rollout.stopwatch import Activity, Stopwatch
from workers.rollout.team_assignment import TeamAssignment

LOCKSTEP_TICKS = 16
_PULSE_INTERVAL_S = 1.0


class RolloutLoop:
    """Answers the players that are ready, in one batch, for as long as the learner keeps up.

    In lockstep, the loop sends after `LOCKSTEP_TICKS` ticks and waits for the acknowledgement, so
    that results do not depend on timing.
    """

    def __init__(
        self,
        plan: WorkerPlan,
        group: PlayerGroup,
        link: LearnerLink,
        lesson: Lesson,
        welcome: Welcome,
        notify: Callable[[Notice], None],
        *,
        is_for_one_play: bool,
    ) -> None:
        """Take over a group of players that has started.

        Args:
            is_for_one_play: End the loop, by `PlayerLeftError`, as soon as the Editor's Play ends.
        """
        self._plan = plan
        self._notify = notify
        self._is_for_one_play = is_for_one_play
        self._group = group
        self._players = group.players
        self._link = link
        self._lesson = lesson
        self._seed = welcome.seeds[0]
        self._lockstep = welcome.lockstep
        self._behaviors: dict[str, BehaviorRunner] = {}
        self._brains: list[Brain] = []  # in the order in which they were first seen
        self._stats: list[PlayerStat] = []
        self._teams = TeamAssignment()
        self._stats_lesson = 0
        self._games = GameReporter(self._behaviors, self._brains, self._teams)
        self._ticks_since_flush = 0
        self._flushed_s = time.monotonic()
        self._pulsed_s = time.monotonic()
        self._stopwatch = Stopwatch()
        self._is_paused = False
        for player in self._players:
            if player.tick is not None:  # An earlier run has left this tick unanswered.
                self._validate_tick(player.tick)

    @property
    def decisions(self) -> dict[str, int]:
        """The total number of decisions of each behaviour."""
        return {name: behavior.decisions for name, behavior in self._behaviors.items()}

    def rejoin(self, link: LearnerLink, lesson: Lesson, welcome: Welcome) -> None:
        """Continue with the same players and episodes on a new stream, resending no experience.

        The learner may have been restarted, so the lesson's serial is not comparable with earlier
        serials.
        """
        if lesson != self._lesson:
            for player in self._players:
                player.invalidate_lesson()
        self._link = link
        self._lesson = lesson
        self._lockstep = welcome.lockstep
        self._is_paused = False
        for behavior in self._behaviors.values():
            behavior.reset_stream()
        self._teams.reset_stream()
        specs = tuple(each.spec for each in self._behaviors.values())
        link.send(Report(behaviors=specs, brains=tuple(self._brains)))

    def apply(self, message: LearnerMessage) -> None:
        """Apply a learner's message. `Worker` handles the fields `welcome` and `stop`."""
        self._stopwatch.switch(Activity.INFERENCE)
        self._lesson = message.lesson or self._lesson
        if message.paused is not None:
            self._is_paused = message.paused
        for name, assignment in message.assignments.items():
            self._behaviors[name].assign(assignment)
        for name, fragments in message.acknowledged.items():
            self._behaviors[name].window.acknowledge(fragments)
        if message.lineup:
            self._apply_lineup(message.lineup)
        if message.log_requests:
            logs = {number: self._read_logs(number) for number in message.log_requests}
            self._link.send(Report(logs=logs))
        if message.weights:
            self.flush()
        for name, weights in message.weights.items():
            self._behaviors[name].load_weights(weights)

    def step(self) -> None:
        """Answer the players that are ready, and send experience and the pulse when due."""
        self._stopwatch.switch(Activity.ENVIRONMENT)
        for player in self._players:
            self._poll(player)
        if not (self._is_paused or self._must_wait()):
            self._answer(list(filter(self._can_answer, self._players)))
        if self._should_flush():
            self._stopwatch.switch(Activity.INFERENCE)
            self.flush()
        if time.monotonic() - self._pulsed_s >= _PULSE_INTERVAL_S:
            self._send_pulse()
        self._stopwatch.switch(self._next_activity())

    def flush(self) -> None:
        """Send all recorded experience and stats."""
        taken = [behavior.take_delivery() for behavior in self._behaviors.values()]
        deliveries = tuple(delivery for delivery in taken if delivery is not None)
        if deliveries or self._stats:
            report = Report(
                deliveries=deliveries, stats=tuple(self._stats), stats_lesson=self._stats_lesson
            )
            self._link.send(report)
        self._stats = []
        self._ticks_since_flush = 0
        self._flushed_s = time.monotonic()

    def _read_logs(self, number: int) -> str:
        players = self._plan.players
        is_own = number in self._plan.numbers and is_build(players.env.env_path)
        return read_player_logs(players.logs, number) if is_own else ""

    def _apply_lineup(self, lineup: Lineup) -> None:
        if self._teams.update(lineup):
            for player in self._players:
                self._cut(player)
                player.request_reset()
        for name, opponents in lineup.opponents.items():
            self._behaviors[name].load_opponents(opponents)

    def _poll(self, player: Player) -> None:
        try:
            had_agents = bool(self._brains)
            if player.poll(self._lesson, self._validate_new_tick):
                self._cut(player)
                if self._is_for_one_play and had_agents:  # The Editor has crashed, and is back.
                    raise PlayerLeftError
        except PlayerLeftError as error:
            fault = str(error)  # empty if the user has pressed Stop
            if self._plan.is_essential and not fault and not self._is_for_one_play:
                raise
            self._save_after_play(player, fault)
            if self._is_for_one_play:  # The next Play may have other sensors and actions.
                raise

    def _save_after_play(self, player: Player, fault: str) -> None:
        self._cut(player)
        self.flush()
        self._link.send(Report(wants_checkpoint=True))
        text = fault or f"Player {player.number} has left."
        self._notify(Notice(f"{text} Waiting for the next Play.", is_warning=bool(fault)))

    def _next_activity(self) -> Activity:
        if self._is_paused or not any(player.is_connected for player in self._players):
            return Activity.IDLE
        if not all(behavior.can_act for behavior in self._behaviors.values()):
            # The learner is building a policy, which must not count as back-pressure.
            return Activity.IDLE
        is_holding = any(player.tick is not None for player in self._players)
        return Activity.WAITING if is_holding else Activity.ENVIRONMENT

    def _send_pulse(self) -> None:
        seconds = self._stopwatch.seconds
        pulse = Pulse(
            seconds[Activity.ENVIRONMENT],
            seconds[Activity.INFERENCE],
            seconds[Activity.WAITING],
            tuple(player.pulse for player in self._players),
        )
        self._link.send(Report(pulse=pulse))
        self._pulsed_s = time.monotonic()

    def _validate_new_tick(self, tick: Tick) -> None:
        is_next_play = self._is_for_one_play and tick.is_first and bool(self._brains)
        if not is_next_play:  # The next Play's first tick is left for the next worker.
            self._validate_tick(tick)

    def _validate_tick(self, tick: Tick) -> None:
        """Check a tick as it arrives, and announce the behaviours and teams that are new."""
        all_entries = (*tick.endings.items(), *tick.decisions.items())
        specs = []
        brains = []
        for brain, entries in all_entries:
            if brain.behavior not in self._behaviors:
                seed = derive_seed(self._seed, brain.behavior)
                behavior = BehaviorRunner(entries.spec, self._plan, seed, self._teams, self._notify)
                self._behaviors[brain.behavior] = behavior
                specs.append(entries.spec)
            if brain not in self._brains:
                self._brains.append(brain)
                brains.append(brain)
        if brains:
            self._group.check_cameras(tick)
            self._link.send(Report(behaviors=tuple(specs), brains=tuple(brains)))
        for brain, entries in all_entries:
            self._behaviors[brain.behavior].check(entries)

    def _can_answer(self, player: Player) -> bool:
        tick = player.tick
        if tick is None:
            return False
        brains = (*tick.endings, *tick.decisions)
        return all(self._behaviors[brain.behavior].can_act for brain in brains)

    def _answer(self, players: Sequence[Player]) -> None:
        self._stopwatch.switch(Activity.INFERENCE)
        requests: defaultdict[str, list[DecisionRequest]] = defaultdict(list)
        for player in players:
            assert player.tick is not None
            if player.tick.stats:
                self._record_stats(player.tick.stats, player.lesson)
            if player.tick.endings:
                ended = {
                    brain: self._behaviors[brain.behavior].end_episodes(player, brain, entries)
                    for brain, entries in player.tick.endings.items()
                }
                self._games.add_endings(player, ended)
            for brain, entries in player.tick.decisions.items():
                requests[brain.behavior].append(DecisionRequest(player, brain, entries))

        actions: defaultdict[Player, dict[Brain, Actions]] = defaultdict(dict)
        for name, batch in requests.items():
            for request, brain_actions in zip(batch, self._behaviors[name].act(batch), strict=True):
                actions[request.player][request.brain] = brain_actions

        self._stopwatch.switch(Activity.ENVIRONMENT)
        for player in players:
            if player.must_reset(self._lesson):
                self._cut(player)
            player.reply(actions[player], self._lesson)
        self._ticks_since_flush += len(players)

    def _record_stats(self, stats: Sequence[PlayerStat], lesson: int) -> None:
        """A report names one lesson for all its stats: the oldest in which any was recorded."""
        if self._stats:
            lesson = min(lesson, self._stats_lesson)
        self._stats_lesson = max(0, lesson)
        self._stats += stats

    def _cut(self, player: Player) -> None:
        for behavior in self._behaviors.values():
            behavior.cut(player)
        self._teams.cut(player)
        self._games.cut(player)

    def _must_wait(self) -> bool:
        """Return whether back-pressure stops the players.

        One tick carries every behaviour, so a behaviour that is not training must never block.
        """
        training = (behavior for behavior in self._behaviors.values() if behavior.is_training)
        if self._lockstep:
            return not all(behavior.window.is_all_acknowledged for behavior in training)
        return any(behavior.window.is_full(behavior.recorder.decisions) for behavior in training)

    def _should_flush(self) -> bool:
        if self._lockstep:
            return self._ticks_since_flush >= LOCKSTEP_TICKS
        unsent_s = time.monotonic() - self._flushed_s
        intervals_s = (behavior.window.send_interval_s for behavior in self._behaviors.values())
        return (
            any(behavior.has_full_fragment(unsent_s) for behavior in self._behaviors.values())
            or self._must_wait()
            or unsent_s >= min(intervals_s, default=SEND_INTERVAL_S)
        )
