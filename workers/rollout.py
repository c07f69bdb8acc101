"""The loop that steps a worker's players."""

import time
from collections import defaultdict
from collections.abc import Sequence

from trainer_service.core.conversation import Lesson, Notice, Orders, PlayerStat, Report, Welcome
from trainer_service.core.seeds import derive_seed
from trainer_service.core.simulation import Actions, Brain, Tick
from workers.behavior import Behavior, Request
from workers.link import LearnerLink
from workers.player import Player

LOCKSTEP_TICKS = 16
_FLUSH_EVERY_S = 0.5


class Rollout:
    """Answers whichever players are ready, in one batch, for as long as the learner keeps up."""

    def __init__(
        self, players: Sequence[Player], link: LearnerLink, lesson: Lesson, welcome: Welcome
    ) -> None:
        """Start knowing no behaviours.

        Args:
            players: Already started.
            link: Already welcomed.
            lesson: The one in force.
            welcome: Gives a seed, and says whether to keep in lockstep: to send after a fixed
                number of ticks and wait for the acknowledgement, so that timing decides nothing.
        """
        self._players, self._link, self._lesson = players, link, lesson
        self._seed, self._lockstep = welcome.seeds[0], welcome.lockstep
        self._behaviors: dict[str, Behavior] = {}
        self._brains: set[Brain] = set()
        self._stats: list[PlayerStat] = []
        self._ticks_since_flush = 0
        self._flushed_s = time.monotonic()

    def obey(self, orders: Orders) -> None:
        """Apply what the learner says.

        Args:
            orders: Any but the welcome and the order to stop.
        """
        self._lesson = orders.lesson or self._lesson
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
        for player in self._players:
            if (tick := player.poll(self._lesson)) is not None:
                self._examine(player, tick)
        if not self._must_wait():
            self._answer(list(filter(self._can_answer, self._players)))
        if self._should_flush():
            self.flush()

    def flush(self) -> None:
        """Send all that has been recorded."""
        deliveries = tuple(filter(None, (b.delivery() for b in self._behaviors.values())))
        if deliveries or self._stats:
            self._link.send(Report(deliveries=deliveries, stats=tuple(self._stats)))
        self._stats, self._ticks_since_flush, self._flushed_s = [], 0, time.monotonic()

    def _examine(self, player: Player, tick: Tick) -> None:
        """Check a tick as it arrives, and announce the behaviours that are new."""
        if tick.is_first:
            self._cut(player)
        new = []
        for brain, entries in (*tick.endings.items(), *tick.decisions.items()):
            if brain.behavior not in self._behaviors:
                seed = derive_seed(self._seed, brain.behavior)
                behavior = Behavior(entries.spec, len(self._players), seed, self._link.notify)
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
            self._link.notify(Notice(text, is_warning=True))
        self._brains.add(brain)

    def _can_answer(self, player: Player) -> bool:
        if (tick := player.tick) is None:
            return False
        return all(self._behaviors[b.behavior].can_act for b in (*tick.endings, *tick.decisions))

    def _answer(self, players: Sequence[Player]) -> None:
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
