"""OpenSpiel's turn-based games as scenes, and exact measures of a model's play."""

from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import pyspiel
from open_spiel.python import policy as spiel_policy
from open_spiel.python.algorithms import exploitability as spiel_exploitability
from typing_extensions import override

from trainer_service.core.arrays import Array
from trainer_service.core.fragment import RowKind
from trainer_service.core.protocol import Brain
from trainer_service.core.simulation import AgentSteps, Reply, SyncEnvironment, Tick
from trainer_service.core.specs import ActionSpec, BehaviorSpec, ObservationSpec
from workers.rollout.unity_model import UnityModel

BEHAVIOR = "Player"
_TABLES = 10
_SAMPLES = 10_000  # of each state's action, since a model gives no probabilities


class BoardGame(SyncEnvironment):
    """Ten tables, with a team for each seat. An agent decides only in its turn."""

    def __init__(self, name: str, seed: int) -> None:
        self._game = pyspiel.load_game(name)
        self._rng = np.random.default_rng(seed)
        self._states = [self._new_state() for _ in range(_TABLES)]
        sensor = ObservationSpec("state", _observe(self._states[0], 0).shape)
        actions = ActionSpec(0, (self._game.num_distinct_actions(),))
        self._spec = BehaviorSpec(BEHAVIOR, (sensor,), actions)

    @override
    def step(self, reply: Reply) -> Tick:
        if reply.reset:
            self._states = [self._new_state() for _ in range(_TABLES)]
        else:
            waiting = {seat: self._tables_waiting_for(seat) for seat in (0, 1)}
            for brain, actions in reply.actions.items():
                for table, (move,) in zip(waiting[brain.team], actions.discrete, strict=True):
                    self._states[table].apply_action(move)
                    self._deal(self._states[table])
        over = [table for table, state in enumerate(self._states) if state.is_terminal()]
        endings = self._entries({0: over, 1: over}, RowKind.TERMINATED)
        for table in over:
            self._states[table] = self._new_state()
        waiting = {seat: self._tables_waiting_for(seat) for seat in (0, 1)}
        return Tick(endings, self._entries(waiting, RowKind.DECISION))

    def _tables_waiting_for(self, seat: int) -> list[int]:
        return [table for table, state in enumerate(self._states) if state.current_player() == seat]

    def _new_state(self) -> Any:
        state = self._game.new_initial_state()
        self._deal(state)
        return state

    def _deal(self, state: Any) -> None:
        while state.is_chance_node():  # Every card is equally likely.
            cards = state.legal_actions()
            state.apply_action(cards[self._rng.integers(len(cards))])

    def _entries(self, tables: dict[int, list[int]], kind: RowKind) -> dict[Brain, AgentSteps]:
        entries = {}
        for seat, own in tables.items():
            states = [self._states[table] for table in own]
            if not states:
                continue
            mask = np.ones((len(states), self._spec.actions.choices), bool)
            if kind == RowKind.DECISION:
                mask = np.array([state.legal_actions_mask() for state in states], bool)
            entries[Brain(BEHAVIOR, seat)] = AgentSteps(
                self._spec,
                agent=2 * np.array(own) + seat,
                kind=np.full(len(states), kind),
                observations=(np.array([_observe(state, seat) for state in states]),),
                action_mask=mask,
                reward=np.array([state.returns()[seat] for state in states], np.float32),
                group_reward=np.zeros(len(states), np.float32),
                group=np.zeros(len(states), int),
            )
        return entries


def exploitability(name: str, path: Path) -> float:
    """Return the mean, over the two seats, of what a best response wins in a game."""
    game = pyspiel.load_game(name)
    model = UnityModel(path, None, seed=0)
    table = spiel_policy.TabularPolicy(game)
    for row, state in enumerate(table.states):
        table.action_probability_array[row] = _chances(model, state, _SAMPLES)
    return float(spiel_exploitability.exploitability(game, table))


def losses_to_perfect_player(name: str, path: Path) -> list[float]:
    """Return the chance of a loss from each seat, if the other picks any best move at random."""
    model = UnityModel(path, None, seed=0)
    states: dict[str, Any] = {}

    def key_of(state: Any) -> str:
        states.setdefault(str(state), state)
        return str(state)

    @cache
    def value(key: str) -> float:
        """For the first seat."""
        state = states[key]
        if state.is_terminal():
            return float(state.returns()[0])
        values = [value(key_of(state.child(move))) for move in state.legal_actions()]
        return max(values) if state.current_player() == 0 else min(values)

    @cache
    def chance_of_loss(key: str, seat: int) -> float:
        state = states[key]
        if state.is_terminal():
            return float(state.returns()[seat] < 0)
        children = {move: key_of(state.child(move)) for move in state.legal_actions()}
        if state.current_player() != seat:
            best = [child for child in children.values() if value(child) == value(key)]
            return float(np.mean([chance_of_loss(child, seat) for child in best]))
        chances = _chances(model, state, _SAMPLES // 5)
        played = (move for move in children if chances[move])
        return float(sum(chances[move] * chance_of_loss(children[move], seat) for move in played))

    root = key_of(pyspiel.load_game(name).new_initial_state())
    return [chance_of_loss(root, seat) for seat in (0, 1)]


def _observe(state: Any, seat: int) -> Array:
    if state.get_game().get_type().provides_information_state_tensor:
        return np.array(state.information_state_tensor(seat), np.float32)
    return np.array([*state.observation_tensor(seat), seat], np.float32)


def _chances(model: UnityModel, state: Any, samples: int) -> Array:
    observations = np.tile(_observe(state, state.current_player()), (samples, 1))
    mask = np.tile(np.array(state.legal_actions_mask(), bool), (samples, 1))
    actions, _ = model.act([observations], mask, np.zeros((samples, 0), np.float32))
    return np.bincount(actions.discrete[:, 0], minlength=mask.shape[1]) / samples
