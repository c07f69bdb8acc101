"""One behaviour inside a worker: its policy, its recorder and its window."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from trainer_service.core.arrays import Floats
from trainer_service.core.errors import CorralError
from trainer_service.core.protocol import (
    LATEST,
    Assignment,
    Brain,
    Delivery,
    Notice,
    Opponents,
    Weights,
)
from trainer_service.core.simulation import Actions, Entries
from trainer_service.core.specs import BehaviorSpec
from workers.envs.player import Player
from workers.plan import WorkerPlan
from workers.rollout.inference import GraphInference, Inference, draw_noise
from workers.rollout.memories import AgentMemories
from workers.rollout.outliers import OutlierFilter
from workers.rollout.recorder import Recorder
from workers.rollout.send_window import SendWindow
from workers.rollout.team_assignment import TeamAssignment
from workers.rollout.validation import ObservationValidator, first_choices

_MAX_FRAGMENT_BYTES = 8 << 20


class Request(NamedTuple):
    """The agents of one brain of one player that wait for actions."""

    player: Player
    brain: Brain
    entries: Entries


class Behavior:
    """Acts for a behaviour's agents, of whichever player and team, and records what they do.

    Attributes:
        decisions: How many they have made in all.
    """

    def __init__(
        self,
        spec: BehaviorSpec,
        plan: WorkerPlan,
        seed: int,
        casting: TeamAssignment,
        notify: Callable[[Notice], None],
    ) -> None:
        """Start without a policy, which only the learner can give.

        Args:
            spec: As the first player described it.
            plan: The worker's.
            seed: For sampling actions.
            casting: The worker's.
            notify: Shows the user a line.
        """
        self.spec, self._device, self._notify = spec, plan.device, notify
        self._players, self._screen, self.decisions = (
            len(plan.numbers),
            ObservationValidator(notify),
            0,
        )
        self.recorder, self.window = Recorder(spec, memory_size=0), SendWindow(self._players)
        self._memories, self._clip_outliers = AgentMemories(size=0), OutlierFilter(spec, notify)
        self._rng = np.random.default_rng(seed)
        self._assignment = Assignment(network_json="", acting_graph=None)
        self._policies: dict[int, Inference] = {}  # by snapshot
        self._unloaded: dict[int, bytes] = {}  # the weights of snapshots that have yet to act
        self._casting, self._version = casting, 0

    @property
    def can_act(self) -> bool:
        """Whether its first weights have come."""
        return LATEST in self._policies

    @property
    def is_training(self) -> bool:
        """Whether the learner wants its steps."""
        return self._assignment.training

    def is_worth_sending(self, unsent_s: float) -> bool:
        """Say whether the recorder holds a whole fragment.

        Args:
            unsent_s: How long ago the last one was sent.
        """
        has_steps = self.recorder.decisions >= self.window.fragment_steps(unsent_s)
        return (has_steps and self.is_training) or self.recorder.nbytes >= _MAX_FRAGMENT_BYTES

    def assign(self, assignment: Assignment) -> None:
        """Do as the learner says.

        Args:
            assignment: It comes before the first weights, and again whenever it changes.
        """
        if (size := assignment.memory_size) != self._memories.size:  # Only on a new stream.
            self.recorder, self._memories = Recorder(self.spec, size), AgentMemories(size)
        self._assignment = assignment
        self.window.granted_steps = assignment.window_steps

    def load(self, weights: Weights) -> None:
        """Act with new weights from now on.

        Args:
            weights: The learner's newest.
        """
        if policy := self._policies.get(LATEST):
            policy.load(weights.safetensors)
        else:
            self._policies[LATEST] = self._start_inference(weights.safetensors)
        self._version = weights.version

    def load_opponents(self, opponents: Opponents) -> None:
        """Have just the snapshots that are in use. This may come before the assignment.

        Args:
            opponents: From the learner's newest lineup.
        """
        in_use = {LATEST, *opponents.by_player.values()}
        self._policies = {n: policy for n, policy in self._policies.items() if n in in_use}
        known = {**self._unloaded, **opponents.weights}
        self._unloaded = {n: w for n, w in known.items() if n in in_use - self._policies.keys()}

    def check(self, entries: Entries) -> None:
        """Make sure that some agents are like the first.

        Args:
            entries: From any player.

        Raises:
            CorralError: They have other sensors or actions.
        """
        if entries.spec is not self.spec and entries.spec != self.spec:
            raise CorralError(
                f"The agents of {self.spec.name!r} differ: some have {self.spec.describe()}, "
                f"and others {entries.spec.describe()}."
            )

    def start_over(self) -> None:
        """Drop all that belonged to a stream that has ended. Episodes and memories go on."""
        self.recorder.drain(with_rows=False)
        self.window, self._policies, self._unloaded = SendWindow(self._players), {}, {}

    def act(self, requests: Sequence[Request]) -> Iterator[tuple[Request, Actions]]:
        """Choose and record actions, in one batch for each snapshot that plays.

        Args:
            requests: From all the players that are ready.
        """
        batches = defaultdict[int, list[Request]](list)
        for player, brain, entries in requests:
            is_opponent = self._casting.is_opponent(brain)
            snapshot = self._casting.cast(player, self.spec.name) if is_opponent else LATEST
            batches[snapshot].append(Request(player, brain, self._clean(entries)))
        for snapshot, batch in batches.items():
            if snapshot in self._unloaded:
                self._policies[snapshot] = self._start_inference(self._unloaded.pop(snapshot))
            yield from zip(batch, self._act_with(self._policies[snapshot], batch), strict=True)

    def end_episodes(self, player: Player, brain: Brain, entries: Entries) -> None:
        """Record the ends of episodes, and with them of memories.

        Args:
            player: Whose tick they are in.
            brain: The agents'.
            entries: Their last observations and rewards.
        """
        self._memories.forget(player.number, entries.agent)
        if self._casting.is_opponent(brain):
            return
        for verdict in self.recorder.add_endings(player, brain.team, self._clean(entries)):
            if game := self._casting.game(player, brain.behavior, verdict):
                self.recorder.games.append(game)

    def cut(self, player: Player) -> None:
        """Abandon all of a player's episodes.

        Args:
            player: One that was reset or has started afresh.
        """
        self.recorder.cut(player)
        self._memories.forget(player.number)

    def delivery(self) -> Delivery | None:
        """Hand over what has been recorded, if anything, and count it as in flight."""
        delivery = self.recorder.drain(with_rows=self.is_training)
        if delivery is not None and delivery.fragment is not None:
            self.window.note_sent(delivery.decisions + delivery.invalid_decisions)
        return delivery

    def _clean(self, entries: Entries) -> Entries:
        return self._clip_outliers(self._screen(entries))

    def _act_with(self, policy: Inference, requests: Sequence[Request]) -> list[Actions]:
        by_sensor = zip(*(request.entries.observations for request in requests), strict=True)
        masks = np.concatenate([r.entries.action_mask for r in requests], dtype=np.float32)
        memory = self._recall(requests, len(masks))
        chosen = policy.act(
            {f"obs_{i}": np.concatenate(readings) for i, readings in enumerate(by_sensor)}
            | {"action_mask": masks, "memory": memory}
            | draw_noise(self._rng, self.spec.actions, len(masks))
        )
        absent = np.empty((len(masks), 0))
        continuous, discrete = (chosen.pop(f"{kind}_for_unity", absent) for kind in Actions._fields)
        next_memory, chosen["memory"] = chosen.pop("next_memory", None), memory

        actions, end = [], 0
        for player, brain, entries in requests:
            rows = slice(end, end := end + len(entries))
            if entries.kind.any():
                invalid = np.flatnonzero(entries.kind)
                at = rows.start + invalid
                continuous[at] = 0.0
                discrete[at] = first_choices(entries.action_mask[invalid], self.spec.actions)
                if next_memory is not None:
                    next_memory[at] = memory[at]
            if self._casting.is_opponent(brain):
                self.recorder.opponent_decisions[player.number] += len(entries)
            else:
                own = {name: column[rows] for name, column in chosen.items()}
                self.recorder.add_decisions(
                    player, brain.team, entries, {**own, "policy_version": self._version}
                )
                self.window.note_message(len(entries))
            if next_memory is not None:
                self._memories.keep(player.number, entries.agent, next_memory[rows])
            actions.append(Actions(continuous[rows], discrete[rows]))
        self.decisions += len(masks)
        return actions

    def _recall(self, requests: Sequence[Request], rows: int) -> Floats:
        if not self._memories.size:  # Spares most policies a loop over their agents.
            return np.empty((rows, 0), np.float32)
        return np.concatenate(
            [self._memories.recall(r.player.number, r.entries.agent) for r in requests]
        )

    def _start_inference(self, weights: bytes) -> Inference:
        inference: Inference
        if self._assignment.acting_graph and self._device == "cpu":
            try:
                inference = GraphInference(self._assignment.acting_graph)
                inference.load(weights)
                return inference
            except Exception as error:  # ONNX Runtime's errors have no base class of their own.
                text = f"A worker will run {self.spec.name} in torch, which is slower: {error}"
                self._notify(Notice(text, is_warning=True))

        from workers.rollout.eager_inference import (
            EagerInference,  # Only now is torch worth its import.
        )

        spec = self._assignment.spec or self.spec
        inference = EagerInference(spec, self._assignment.network_json, self._device)
        inference.load(weights)
        return inference
