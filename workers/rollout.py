"""The loop that steps a worker's players."""

import time
from collections import defaultdict
from collections.abc import Callable, Sequence

from trainer_service.core.conversation import (
    Lesson,
    Notice,
    Orders,
    PlayerStat,
    Pulse,
    Report,
    Welcome,
)
from trainer_service.core.seeds import derive_seed
from trainer_service.core.simulation import Actions, Brain, Tick
from workers.behavior import Behavior, Request
from workers.envs.environment import PlayerLeftError
from workers.link import LearnerLink
from workers.plan import WorkerPlan
from workers.player import Player
from workers.stopwatch import Activity, Stopwatch

LOCKSTEP_TICKS = 16
_FLUSH_EVERY_S = 0.5
_PULSE_EVERY_S = 1.0


class Rollout:
    """Answers whichever players are ready, in one batch, for as long as the learner keeps up."""

    def __init__(
        self,
        plan: WorkerPlan,
        players: Sequence[Player],
        link: LearnerLink,
        lesson: Lesson,
        welcome: Welcome,
        notify: Callable[[Notice], None],
    ) -> None:
        """Start knowing no behaviours.

        Args:
            plan: The worker's.
            players: Already started.
            link: Already welcomed.
            lesson: The one in force.
            welcome: Gives a seed, and says whether to keep in lockstep: to send after a fixed
                number of ticks and wait for the acknowledgement, so that timing decides nothing.
            notify: Shows the user a line.
        """
        self._plan, self._notify = plan, notify
        self._players, self._link, self._lesson = players, link, lesson
        self._seed, self._lockstep = welcome.seeds[0], welcome.lockstep
        self._behaviors: dict[str, Behavior] = {}
        self._brains: set[Brain] = set()
        self._stats: list[PlayerStat] = []
        self._ticks_since_flush = 0
        self._flushed_s = self._pulsed_s = time.monotonic()
        self._stopwatch, self._is_paused = Stopwatch(), False

    def obey(self, orders: Orders) -> None:
        """Apply what the learner says.

        Args:
            orders: A welcome or an order to stop is not heeded here.
        """
        self._stopwatch.switch(Activity.INFERENCE)
        self._lesson = orders.lesson or self._lesson
        if orders.paused is not None:
            self._is_paused = orders.paused
        for name, assignment in orders.assignments.items():
            self._behaviors[name].assign(assignment)
        for name, fragments in orders.acknowledged.items():
            self._behaviors[name].window.acknowledge(fragments)
        if orders.weights:
            self.flush()
        for name, weights in orders.weights.items():
            self._behaviors[name].load(weights)

    def step(self) -> None:
        """Answer the players that can be answered now."""
        self._stopwatch.switch(Activity.ENVIRONMENT)
        for player in self._players:
            self._poll(player)
        if not (self._is_paused or self._must_wait()):
            self._answer(list(filter(self._can_answer, self._players)))
        if self._should_flush():
            self._stopwatch.switch(Activity.INFERENCE)
            self.flush()
        if time.monotonic() - self._pulsed_s >= _PULSE_EVERY_S:
            self._send_pulse()
        self._stopwatch.switch(self._what_comes_next())

    def flush(self) -> None:
        """Send all that has been recorded."""
        deliveries = tuple(filter(None, (b.delivery() for b in self._behaviors.values())))
        if deliveries or self._stats:
            self._link.send(Report(deliveries=deliveries, stats=tuple(self._stats)))
        self._stats, self._ticks_since_flush, self._flushed_s = [], 0, time.monotonic()

    def _poll(self, player: Player) -> None:
        try:
            if (tick := player.poll(self._lesson)) is not None:
                self._examine(player, tick)
        except PlayerLeftError:
            if self._plan.is_essential:
                raise
            self._cut(player)
            self._notify(Notice(f"Player {player.number} has left. Waiting for the next Play."))

    def _what_comes_next(self) -> Activity:
        if self._is_paused or not any(player.is_connected for player in self._players):
            return Activity.IDLE
        if not all(behavior.can_act for behavior in self._behaviors.values()):
            return (
                Activity.IDLE
            )  # The learner is building a policy, which says nothing of its pace.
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

    def _examine(self, player: Player, tick: Tick) -> None:
        """Check a tick as it arrives, and announce the behaviours that are new."""
        if tick.is_first:
            self._cut(player)
        new = []
        for brain, entries in (*tick.endings.items(), *tick.decisions.items()):
            if brain.behavior not in self._behaviors:
                seed = derive_seed(self._seed, brain.behavior)
                behavior = Behavior(entries.spec, self._plan, seed, self._notify)
                self._behaviors[brain.behavior] = behavior
                new.append(entries.spec)
            if brain not in self._brains:
                self._meet(brain)
            self._behaviors[brain.behavior].check(entries)
        if new:
            self._link.send(Report(behaviors=tuple(new)))

    def _meet(self, brain: Brain) -> None:
        if sum(known.behavior == brain.behavior for known in self._brains) == 1:
            text = f"{brain.behavior!r} has several teams. They share one policy, and all learn."
            self._notify(Notice(text, is_warning=True))
        self._brains.add(brain)

    def _can_answer(self, player: Player) -> bool:
        if (tick := player.tick) is None:
            return False
        return all(self._behaviors[b.behavior].can_act for b in (*tick.endings, *tick.decisions))

    def _answer(self, players: Sequence[Player]) -> None:
        self._stopwatch.switch(Activity.INFERENCE)
        requests: defaultdict[str, list[Request]] = defaultdict(list)
        for player in players:
            assert player.tick is not None
            self._stats += player.tick.stats
            for brain, entries in player.tick.endings.items():
                self._behaviors[brain.behavior].end_episodes(player, brain.team, entries)
            for brain, entries in player.tick.decisions.items():
                requests[brain.behavior].append(Request(player, brain, entries))

        actions: defaultdict[Player, dict[Brain, Actions]] = defaultdict(dict)
        for name, batch in requests.items():
            for request, chosen in zip(batch, self._behaviors[name].act(batch), strict=True):
                actions[request.player][request.brain] = chosen

        self._stopwatch.switch(Activity.ENVIRONMENT)
        for player in players:
            if player.must_reset(self._lesson):
                self._cut(player)
            player.reply(actions[player], self._lesson)
        self._ticks_since_flush += len(players)

    def _cut(self, player: Player) -> None:
        for behavior in self._behaviors.values():
            behavior.cut(player)

    def _must_wait(self) -> bool:
        """One tick carries every behaviour, so one that is not training must never wait."""
        training = (behavior for behavior in self._behaviors.values() if behavior.is_training)
        if self._lockstep:
            return not all(behavior.window.is_settled for behavior in training)
        return any(behavior.window.is_full(behavior.recorder.decisions) for behavior in training)

    def _should_flush(self) -> bool:
        if self._lockstep:
            return self._ticks_since_flush >= LOCKSTEP_TICKS
        return (
            any(behavior.is_worth_sending for behavior in self._behaviors.values())
            or self._must_wait()
            or time.monotonic() - self._flushed_s >= _FLUSH_EVERY_S
        )
