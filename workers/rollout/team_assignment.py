"""A worker's side of self-play: which policy plays each agent, and whether the agent learns."""

from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

from trainer_service.core.arrays import Ints
from trainer_service.core.protocol import LATEST_SNAPSHOT, Brain, Lineup, Opponents
from trainer_service.core.simulation import AgentSteps
from workers.envs.player import Player

_MAX_TICKS_OF_SNAPSHOT = 5000  # An episode may never end, and its opponent must still change.


class Role(NamedTuple):
    """How an agent plays its episode."""

    snapshot: int
    is_learning: bool


LEARNER = Role(LATEST_SNAPSHOT, is_learning=True)


class _Assigned(NamedTuple):
    role: Role
    group: int
    tick: int


class TeamAssignment:
    """Gives each agent a role from the lineup as its episode begins, and keeps it to the end.

    A game then has one opponent, whose memory is its own, and sides change without a reset. All of
    a worker's behaviours share this object, since one behaviour may be the opponent of another.
    """

    def __init__(self) -> None:
        self._learning_team: int | None = None
        self._all_teams_learn = False
        self._opponents: Mapping[str, Opponents] = {}
        # By behaviour, player and agent.
        self._assigned: defaultdict[str, defaultdict[int, dict[int, _Assigned]]] = defaultdict(
            lambda: defaultdict(dict)
        )

    def update(self, lineup: Lineup) -> bool:
        """Adopt a lineup, without its weights, and return whether the players must be reset."""
        has_changed = self._learning_team not in (None, lineup.learning_team)
        self._learning_team = lineup.learning_team
        self._all_teams_learn = lineup.all_teams_learn
        self._opponents = {
            name: opponents._replace(weights={}, models={})
            for name, opponents in lineup.opponents.items()
        }
        return has_changed and not lineup.all_teams_learn

    def reset_stream(self) -> None:
        """Have the opponents take a new snapshot, since a new stream may renumber the snapshots."""
        self._opponents = {}
        for by_player in self._assigned.values():
            for agents in by_player.values():
                for agent, each in agents.items():
                    agents[agent] = each._replace(tick=-_MAX_TICKS_OF_SNAPSHOT - 1)

    @property
    def has_opponents(self) -> bool:
        return bool(self._opponents)

    def is_frozen(self, behavior: str) -> bool:
        return behavior in self._opponents and self._opponents[behavior].is_frozen

    def takes_turns(self, behavior: str) -> bool:
        """Return whether a behaviour's teams take turns at being the opponent."""
        return behavior in self._opponents and not self.is_frozen(behavior)

    def drawn_snapshots(self, player: Player) -> dict[str, int]:
        """Return each behaviour's opponent for the episodes that begin now."""
        return {name: each.by_player[player.number] for name, each in self._opponents.items()}

    def snapshots_in_use(self, behavior: str) -> set[int]:
        """Return the snapshots that play now, and those that are about to."""
        by_player = self._assigned[behavior].values()
        playing = {each.role.snapshot for agents in by_player for each in agents.values()}
        drawn = self._opponents[behavior].by_player.values() if behavior in self._opponents else ()
        return {*playing, *drawn}

    def assign(
        self, player: Player, brain: Brain, entries: AgentSteps, *, is_training: bool
    ) -> list[Role]:
        """Return the role of each deciding agent.

        Args:
            is_training: Whether the learner still wants the behaviour's experience.
        """
        if brain.behavior not in self._opponents:
            return [LEARNER] * len(entries)
        assigned = self._assigned[brain.behavior][player.number]
        drawn = self._drawn_role(player, brain, is_training=is_training)
        roles = []
        for agent, group in zip(entries.agent.tolist(), entries.group.tolist(), strict=True):
            own = assigned.get(agent)
            if own is None:  # A member that respawns plays on with its group.
                mates = (each for each in assigned.values() if each.group == group) if group else ()
                own = next(iter(mates), None) or _Assigned(drawn, group, player.ticks)
                assigned[agent] = own
            if not own.role.is_learning and player.ticks - own.tick > _MAX_TICKS_OF_SNAPSHOT:
                snapshot = self._opponents[brain.behavior].by_player[player.number]
                own = _Assigned(Role(snapshot, is_learning=False), group, player.ticks)
                assigned[agent] = own
            roles.append(own.role)
        return roles

    def release(self, player: Player, behavior: str, agents: Ints) -> list[Role | None]:
        """Return the roles of agents whose episodes end. An agent that has not decided has none."""
        if behavior not in self._opponents:
            return [LEARNER] * len(agents)
        assigned = self._assigned[behavior][player.number]
        released = (assigned.pop(agent, None) for agent in agents.tolist())
        return [each.role if each else None for each in released]

    def cut(self, player: Player) -> None:
        """Forget the agents of a player that was reset or restarted."""
        for by_player in self._assigned.values():
            by_player.pop(player.number, None)

    def _drawn_role(self, player: Player, brain: Brain, *, is_training: bool) -> Role:
        opponents = self._opponents[brain.behavior]
        if brain.team == self._learning_team and not opponents.is_frozen:
            return LEARNER
        snapshot = opponents.by_player[player.number]
        is_learning = self._all_teams_learn and snapshot == LATEST_SNAPSHOT and is_training
        return Role(snapshot, is_learning)
