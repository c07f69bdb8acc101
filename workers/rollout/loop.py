"""The loop that steps a worker's players."""

import re
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from enum import Enum, auto

from trainer_service.core.protocol import (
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
from trainer_service.core.specs import BehaviorSpec
from workers.envs.environment import PlayerLeftError
from workers.envs.log_file import read_player_logs
from workers.envs.player import Player
from workers.envs.registry import is_build
from workers.link import LearnerLink
from workers.plan import WorkerPlan
from workers.rollout.behavior import BehaviorRunner, DecisionRequest
from workers.rollout.game_reporter import GameReporter
from workers.rollout.team_assignment import TeamAssignment

LOCKSTEP_TICKS = 16
_FLUSH_INTERVAL_S = 0.5
_PULSE_INTERVAL_S = 1.0
_NOT_RENDERED = re.compile("grid|match3", re.IGNORECASE)


class Activity(Enum):
    """What the worker's thread is doing or waiting for. `WorkerTime` explains each activity."""

    ENVIRONMENT = auto()
    INFERENCE = auto()
    WAITING = auto()
    IDLE = auto()


class Stopwatch:
    """Attributes every moment to one activity.

    Attributes:
        seconds: The total for each activity, up to the last `switch`.
    """

    def __init__(self) -> None:
        self.seconds = defaultdict[Activity, float](float)
        self._activity = Activity.IDLE
        self._since_s = time.perf_counter()

    def switch(self, activity: Activity) -> None:
        now_s = time.perf_counter()
        self.seconds[self._activity] += now_s - self._since_s
        self._activity = activity
        self._since_s = now_s


class RolloutLoop:
    """Answers the players that are ready, in one batch, for as long as the learner keeps up.

    In lockstep, the loop sends after `LOCKSTEP_TICKS` ticks and waits for the acknowledgement, so
    that results do not depend on timing.
    """

    def __init__(
        self,
        plan: WorkerPlan,
        players: Sequence[Player],
        link: LearnerLink,
        lesson: Lesson,
        welcome: Welcome,
        notify: Callable[[Notice], None],
        is_for_one_play: bool,
    ) -> None:
        self._plan = plan
        self._notify = notify
        self._is_for_one_play = is_for_one_play
        self._players = players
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
        self._flushed_s = self._pulsed_s = time.monotonic()
        self._stopwatch = Stopwatch()
        self._is_paused = False
        for tick in filter(None, (player.tick for player in players)):  # left by an earlier run
            self._validate_tick(tick)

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
            self._link.send(Report(logs={n: self._read_logs(n) for n in message.log_requests}))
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
        deliveries = tuple(filter(None, (b.take_delivery() for b in self._behaviors.values())))
        if deliveries or self._stats:
            stats = tuple(self._stats)
            lesson = self._stats_lesson
            self._link.send(Report(deliveries=deliveries, stats=stats, stats_lesson=lesson))
        self._stats = []
        self._ticks_since_flush = 0
        self._flushed_s = time.monotonic()

    def _read_logs(self, number: int) -> str:
        players = self._plan.players
        is_own = number in self._plan.numbers and is_build(players.env.env_path)
        return read_player_logs(players.logs, number) if is_own else ""

    def _apply_lineup(self, lineup: Lineup) -> None:
        for name, opponents in lineup.opponents.items():
            self._behaviors[name].load_opponents(opponents)
        if self._teams.update(lineup):
            for player in self._players:
                self._cut(player)
                player.request_reset()

    def _poll(self, player: Player) -> None:
        try:
            had_agents = bool(self._brains)
            if player.poll(self._lesson, self._validate_new_tick):
                self._cut(player)
                if self._is_for_one_play and had_agents:  # The Editor has crashed, and is back.
                    raise PlayerLeftError
        except PlayerLeftError as error:
            if self._plan.is_essential and not (str(error) or self._is_for_one_play):
                raise
            self._cut(player)
            self.flush()
            self._link.send(Report(wants_checkpoint=True))
            text = (refusal := str(error)) or f"Player {player.number} has left."
            self._notify(Notice(f"{text} Waiting for the next Play.", is_warning=bool(refusal)))
            if self._is_for_one_play:  # The next Play may have other sensors and actions.
                raise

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
        if not (self._is_for_one_play and tick.is_first and self._brains):  # the next worker's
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
                self._mention_headless_cameras(entries.spec)
            if brain not in self._brains:
                self._brains.append(brain)
                brains.append(brain)
        if brains:
            self._link.send(Report(behaviors=tuple(specs), brains=tuple(brains)))
        for brain, entries in all_entries:
            self._behaviors[brain.behavior].check(entries)

    def _mention_headless_cameras(self, spec: BehaviorSpec) -> None:
        """The learner's `constant-observation` cannot tell, while any other player renders."""
        players = self._plan.players
        if is_build(players.env.env_path) and any(map(players.is_headless, self._plan.numbers)):
            # Unity does not say which images are rendered, and a grid sensor's are not.
            for sensor in spec.observations:
                if sensor.is_image and not _NOT_RENDERED.search(sensor.name):
                    text = (
                        f"{spec.name!r} has the image sensor {sensor.name!r}. If that is a camera, "
                        "it sees nothing under --no-graphics. Use a display or xvfb-run instead."
                    )
                    self._notify(Notice(text))

    def _can_answer(self, player: Player) -> bool:
        if (tick := player.tick) is None:
            return False
        return all(self._behaviors[b.behavior].can_act for b in (*tick.endings, *tick.decisions))

    def _answer(self, players: Sequence[Player]) -> None:
        self._stopwatch.switch(Activity.INFERENCE)
        requests: defaultdict[str, list[DecisionRequest]] = defaultdict(list)
        for player in players:
            assert player.tick is not None
            if player.tick.stats:
                oldest = min(player.lesson, self._stats_lesson) if self._stats else player.lesson
                self._stats_lesson = max(0, oldest)
                self._stats += player.tick.stats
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
            for request, brain_actions in self._behaviors[name].act(batch):
                actions[request.player][request.brain] = brain_actions

        self._stopwatch.switch(Activity.ENVIRONMENT)
        for player in players:
            if player.must_reset(self._lesson):
                self._cut(player)
            player.reply(actions[player], self._lesson)
        self._ticks_since_flush += len(players)

    def _cut(self, player: Player) -> None:
        for behavior in self._behaviors.values():
            behavior.cut(player)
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
        return (
            any(behavior.has_full_fragment(unsent_s) for behavior in self._behaviors.values())
            or self._must_wait()
            or unsent_s >= _FLUSH_INTERVAL_S
        )
