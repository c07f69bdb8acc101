"""One behaviour's state in a worker: its policies, recorder and send window."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from trainer_service.core.arrays import Array, Floats
from trainer_service.core.errors import CorralError
from trainer_service.core.protocol import (
    LATEST_SNAPSHOT,
    Assignment,
    Brain,
    Delivery,
    Notice,
    Opponents,
    Weights,
)
from trainer_service.core.simulation import Actions, AgentSteps
from trainer_service.core.specs import BehaviorSpec
from workers.envs.player import Player
from workers.plan import WorkerPlan
from workers.rollout.episodes import AgentEpisode, EpisodeTracker
from workers.rollout.inference import GraphInference, Inference, sample_noise
from workers.rollout.memories import AgentMemories
from workers.rollout.outliers import OutlierFilter
from workers.rollout.recorder import FragmentRecorder
from workers.rollout.send_window import SendWindow
from workers.rollout.team_assignment import TeamAssignment
from workers.rollout.validation import ObservationValidator, first_allowed_actions

_MAX_FRAGMENT_BYTES = 8 << 20


class DecisionRequest(NamedTuple):
    """The agents of one brain of one player that wait for actions."""

    player: Player
    brain: Brain
    entries: AgentSteps


class BehaviorRunner:
    """Chooses actions for one behaviour's agents, in all players and teams, and records them.

    Attributes:
        decisions: The total number of decisions made.
    """

    def __init__(
        self,
        spec: BehaviorSpec,
        plan: WorkerPlan,
        seed: int,
        teams: TeamAssignment,
        notify: Callable[[Notice], None],
    ) -> None:
        """Start without a policy, which the learner sends later. `seed` is for sampling actions."""
        self.spec = spec
        self._device = plan.device
        self._notify = notify
        self._players = len(plan.numbers)
        self.decisions = 0
        self._validate = ObservationValidator(notify)
        self.recorder = FragmentRecorder(spec, memory_size=0)
        self._opponent_tracker = EpisodeTracker()  # Their returns decide the games.
        self.window = SendWindow(self._players)
        self._memories = AgentMemories(size=0)
        self._clip_outliers = OutlierFilter(spec, notify)
        self._rng = np.random.default_rng(seed)
        self._assignment = Assignment(network_json="", acting_graph=None)
        self._policies: dict[int, Inference] = {}  # by snapshot
        self._pending_weights: dict[int, bytes] = {}  # of snapshots that have not acted yet
        self._teams = teams
        self._version = 0

    @property
    def can_act(self) -> bool:
        """Whether the first weights have arrived."""
        return LATEST_SNAPSHOT in self._policies

    @property
    def is_training(self) -> bool:
        """Whether the learner wants this behaviour's experience."""
        return self._assignment.training

    def has_full_fragment(self, unsent_s: float) -> bool:
        """Return whether enough is recorded to send, `unsent_s` after the last fragment."""
        has_steps = self.recorder.decisions >= self.window.fragment_steps(unsent_s)
        return (has_steps and self.is_training) or self.recorder.nbytes >= _MAX_FRAGMENT_BYTES

    def assign(self, assignment: Assignment) -> None:
        """Apply an assignment, which arrives before the first weights and whenever it changes."""
        size = assignment.memory_size
        if size != self._memories.size:  # The size changes only on a new stream.
            self.recorder = FragmentRecorder(self.spec, size)
            self._memories = AgentMemories(size)
        self._assignment = assignment
        self.window.granted_steps = assignment.window_steps
        self.window.send_interval_s = assignment.send_interval_s

    def load_weights(self, weights: Weights) -> None:
        if policy := self._policies.get(LATEST_SNAPSHOT):
            policy.load(weights.safetensors)
        else:
            self._policies[LATEST_SNAPSHOT] = self._start_inference(weights.safetensors)
        self._version = weights.version

    def load_opponents(self, opponents: Opponents) -> None:
        """Keep only the snapshots that are in use. This may be called before `assign`."""
        in_use = {LATEST_SNAPSHOT, *opponents.by_player.values()}
        self._policies = {
            snapshot: policy for snapshot, policy in self._policies.items() if snapshot in in_use
        }
        not_started = in_use - self._policies.keys()
        known = self._pending_weights | dict(opponents.weights)
        self._pending_weights = {
            snapshot: weights for snapshot, weights in known.items() if snapshot in not_started
        }

    def check(self, entries: AgentSteps) -> None:
        """Raise `CorralError` if the agents' sensors or actions differ from the behaviour's."""
        if entries.spec is not self.spec and entries.spec != self.spec:
            raise CorralError(
                f"The agents of {self.spec.name!r} differ: some have {self.spec.describe()}, "
                f"and others {entries.spec.describe()}."
            )

    def reset_stream(self) -> None:
        """Drop the state of a stream that has ended. Running episodes and memories continue."""
        self.recorder.drain(with_rows=False)
        self.recorder.tracker.disown_running()
        self.window = SendWindow(self._players)
        self._policies = {}
        self._pending_weights = {}

    def act(self, requests: Sequence[DecisionRequest]) -> Iterator[tuple[DecisionRequest, Actions]]:
        """Choose and record actions, in one batch for each policy or opponent snapshot."""
        batches: defaultdict[int, list[DecisionRequest]] = defaultdict(list)  # by snapshot
        for player, brain, entries in requests:
            snapshot = LATEST_SNAPSHOT
            if self._teams.is_opponent(brain):
                snapshot = self._teams.opponent_snapshot(player, self.spec.name)
            batches[snapshot].append(DecisionRequest(player, brain, self._sanitize(entries)))
        for snapshot, batch in batches.items():
            if snapshot in self._pending_weights:
                weights = self._pending_weights.pop(snapshot)
                self._policies[snapshot] = self._start_inference(weights)
            yield from zip(batch, self._act_with(self._policies[snapshot], batch), strict=True)

    def end_episodes(self, player: Player, brain: Brain, entries: AgentSteps) -> list[AgentEpisode]:
        """Record the last rows of episodes, clear the agents' memory, and return the episodes."""
        self._memories.forget(player.number, entries.agent)
        if self._teams.is_opponent(brain):
            valid = self._validate(entries)
            return self._opponent_tracker.add_endings(player.number, valid, player.ticks)
        return self.recorder.add_endings(player, brain.team, self._sanitize(entries))

    def first_ticks(self, player: Player) -> set[int]:
        """Return when the games of a player's running episodes began, over all teams."""
        own = self.recorder.tracker.first_ticks(player.number)
        return own | self._opponent_tracker.first_ticks(player.number)

    def cut(self, player: Player) -> None:
        """Abandon all episodes of a player that was reset or restarted."""
        self.recorder.cut(player)
        self._opponent_tracker.abandon(player.number)
        self._memories.forget(player.number)

    def take_delivery(self) -> Delivery | None:
        """Drain the recorder, and count the resulting fragment as in flight."""
        delivery = self.recorder.drain(with_rows=self.is_training)
        if delivery is not None and delivery.fragment is not None:
            self.window.record_sent(delivery.decisions + delivery.invalid_decisions)
        return delivery

    def _sanitize(self, entries: AgentSteps) -> AgentSteps:
        return self._clip_outliers(self._validate(entries))

    def _act_with(self, policy: Inference, requests: Sequence[DecisionRequest]) -> list[Actions]:
        inputs = self._gather_inputs(requests)
        memory = inputs["memory"]  # [R, M]
        outputs = policy.act(inputs)
        no_columns = np.empty((len(memory), 0))
        continuous = outputs.pop("continuous_for_unity", no_columns)
        discrete = outputs.pop("discrete_for_unity", no_columns)
        next_memory = outputs.pop("next_memory", None)
        outputs["memory"] = memory

        actions = []
        start = 0
        for request in requests:
            player, _, entries = request
            rows = slice(start, start + len(entries))
            start = rows.stop
            if entries.kind.any():  # An invalid row gets a neutral action, and keeps its memory.
                invalid = np.flatnonzero(entries.kind)
                invalid_in_batch = rows.start + invalid
                masks = entries.action_mask[invalid]
                continuous[invalid_in_batch] = 0.0
                discrete[invalid_in_batch] = first_allowed_actions(masks, self.spec.actions)
                if next_memory is not None:
                    next_memory[invalid_in_batch] = memory[invalid_in_batch]
            self._record_decisions(request, outputs, rows)
            if next_memory is not None:
                self._memories.put(player.number, entries.agent, next_memory[rows])
            actions.append(Actions(continuous[rows], discrete[rows]))
        self.decisions += len(memory)
        return actions

    def _gather_inputs(self, requests: Sequence[DecisionRequest]) -> dict[str, Array]:
        """Join the requests into one batch of the inputs of `acting_graph.act`."""
        by_sensor = zip(*(request.entries.observations for request in requests), strict=True)
        inputs = {f"obs_{i}": np.concatenate(readings) for i, readings in enumerate(by_sensor)}
        masks = [request.entries.action_mask for request in requests]
        inputs["action_mask"] = np.concatenate(masks, dtype=np.float32)
        rows = len(inputs["action_mask"])
        inputs["memory"] = self._gather_memory(requests, rows)
        inputs.update(sample_noise(self._rng, self.spec.actions, rows))
        return inputs

    def _record_decisions(
        self, request: DecisionRequest, outputs: Mapping[str, Array], rows: slice
    ) -> None:
        """Record a request's `rows` of the outputs. An opponent's decisions are only counted."""
        player, brain, entries = request
        if self._teams.is_opponent(brain):
            self.recorder.opponent_decisions[player.number] += len(entries)
            self._opponent_tracker.add_decisions(
                player.number, entries, player.lesson, player.ticks
            )
            return
        columns: dict[str, Array | int] = {name: column[rows] for name, column in outputs.items()}
        columns["policy_version"] = self._version
        self.recorder.add_decisions(player, brain.team, entries, columns)
        self.window.record_message_size(len(entries))

    def _gather_memory(self, requests: Sequence[DecisionRequest], rows: int) -> Floats:
        if not self._memories.size:  # Without memory, skip the loop over agents.
            return np.empty((rows, 0), np.float32)
        memories = [
            self._memories.get(player.number, entries.agent) for player, _, entries in requests
        ]
        return np.concatenate(memories)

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

        from workers.rollout.eager_inference import EagerInference  # Imports torch, which is slow.

        spec = self._assignment.spec or self.spec
        inference = EagerInference(spec, self._assignment.network_json, self._device)
        inference.load(weights)
        return inference
