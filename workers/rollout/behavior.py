"""One behaviour's state in a worker: its policies, recorder and send window."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from trainer_service.core.arrays import Array, Bools, Floats, Ints
from trainer_service.core.errors import CorralError
from trainer_service.core.protocol import (
    ERRATIC_SNAPSHOT,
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
from workers.rollout.inference import (
    GraphInference,
    Inference,
    randomize_some_choices,
    sample_noise,
)
from workers.rollout.memories import AgentMemories
from workers.rollout.outliers import OutlierFilter
from workers.rollout.outside_models import OutsideModels
from workers.rollout.recorder import FragmentRecorder
from workers.rollout.send_window import SendWindow
from workers.rollout.team_assignment import LEARNER, Role, TeamAssignment
from workers.rollout.validation import ObservationValidator, first_allowed_actions

_MAX_FRAGMENT_BYTES = 8 << 20


class DecisionRequest(NamedTuple):
    """The agents of one brain of one player that wait for actions."""

    player: Player
    brain: Brain
    entries: AgentSteps


class EndedEpisode(NamedTuple):
    """An episode, and the role in which its agent played it."""

    episode: AgentEpisode
    role: Role


class _Part(NamedTuple):
    """The agents of a request that have the same role."""

    request: DecisionRequest  # with only these agents' entries
    role: Role
    rows: Bools | None  # [R] within the whole request, or None for all
    actions: Actions  # of the whole request, to be filled in

    def answer(self, actions: Actions) -> None:
        rows = slice(None) if self.rows is None else self.rows
        self.actions.continuous[rows] = actions.continuous
        self.actions.discrete[rows] = actions.discrete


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
        self._outside_models = OutsideModels(spec, seed)
        self._teams = teams
        self._version = 0

    @property
    def can_act(self) -> bool:
        """Whether the first weights have arrived, or else the frozen model."""
        return LATEST_SNAPSHOT in self._policies or self._teams.is_frozen(self.spec.name)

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
        self._outside_models.load(opponents.models)
        in_use = {LATEST_SNAPSHOT, *self._teams.snapshots_in_use(self.spec.name)}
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

    def act(self, requests: Sequence[DecisionRequest]) -> list[Actions]:
        """Choose and record actions, in one batch for each policy or opponent snapshot."""
        answers = []
        batches: defaultdict[int, list[_Part]] = defaultdict(list)  # by snapshot
        for request in requests:
            answers.append(self._blank_actions(len(request.entries)))
            for part in self._split_by_role(request, answers[-1]):
                batches[part.role.snapshot].append(part)
            self.decisions += len(request.entries)
        for snapshot, parts in batches.items():
            if snapshot in self._outside_models:
                self._act_with_outside_model(snapshot, parts)
                continue
            if snapshot in self._pending_weights:
                weights = self._pending_weights.pop(snapshot)
                self._policies[snapshot] = self._start_inference(weights)
            is_erratic = snapshot == ERRATIC_SNAPSHOT
            policy = self._policies[LATEST_SNAPSHOT if is_erratic else snapshot]
            self._act_with(policy, parts, is_erratic=is_erratic)
        return answers

    def end_episodes(self, player: Player, brain: Brain, entries: AgentSteps) -> list[EndedEpisode]:
        """Record the last rows of episodes, clear the agents' memory, and return the episodes."""
        self._forget(player, entries.agent)
        roles = self._teams.release(player, brain.behavior, entries.agent)
        own = _select(entries, [role == LEARNER for role in roles])
        opposing = _select(entries, [role not in (None, LEARNER) for role in roles])
        ended = []
        if own:
            ended += self.recorder.add_endings(player, brain.team, self._sanitize(own))
        if opposing:
            valid = self._validate(opposing)
            ended += self._opponent_tracker.add_endings(player.number, valid, player.ticks)
        # The order of the agents tells the judge who has played whom.
        by_agent = {episode.agent: episode for episode in ended}
        return [
            EndedEpisode(by_agent.pop(agent), role)
            for agent, role in zip(entries.agent.tolist(), roles, strict=True)
            if role and agent in by_agent
        ]

    def first_ticks(self, player: Player) -> set[int]:
        """Return when the games of a player's running episodes began, over all teams."""
        own = self.recorder.tracker.first_ticks(player.number)
        return own | self._opponent_tracker.first_ticks(player.number)

    def cut(self, player: Player) -> None:
        """Abandon all episodes of a player that was reset or restarted."""
        self.recorder.cut(player)
        self._opponent_tracker.abandon(player.number)
        self._forget(player)

    def take_delivery(self) -> Delivery | None:
        """Drain the recorder, and count the resulting fragment as in flight."""
        delivery = self.recorder.drain(with_rows=self.is_training)
        if delivery is not None and delivery.fragment is not None:
            self.window.record_sent(delivery.decisions + delivery.invalid_decisions)
        return delivery

    def _sanitize(self, entries: AgentSteps) -> AgentSteps:
        return self._clip_outliers(self._validate(entries))

    def _forget(self, player: Player, agents: Ints | None = None) -> None:
        for memories in (self._memories, *self._outside_models.memories):
            memories.forget(player.number, agents)

    def _blank_actions(self, rows: int) -> Actions:
        actions = self.spec.actions
        continuous = np.empty((rows, actions.continuous_size), np.float32)
        return Actions(continuous, np.empty((rows, actions.branches), np.int32))

    def _split_by_role(self, request: DecisionRequest, answer: Actions) -> Iterator[_Part]:
        player, brain, entries = request
        roles = self._teams.assign(player, brain, entries, is_training=self.is_training)
        distinct = dict.fromkeys(roles)
        for role in distinct:
            rows = np.array([each == role for each in roles]) if len(distinct) > 1 else None
            own = entries if rows is None else entries.select(rows)
            # An outside model gets what it would get in Unity, where nothing clips an outlier.
            clean = self._validate if role.snapshot in self._outside_models else self._sanitize
            yield _Part(DecisionRequest(player, brain, clean(own)), role, rows, answer)

    def _act_with_outside_model(self, number: int, parts: Sequence[_Part]) -> None:
        for part in parts:
            player, _, entries = part.request
            part.answer(self._outside_models.act(number, player, entries))
            self._count_opponents(player, entries)

    def _act_with(self, policy: Inference, parts: Sequence[_Part], *, is_erratic: bool) -> None:
        inputs = self._gather_inputs([part.request for part in parts])
        if is_erratic:
            randomize_some_choices(self._rng, inputs)
        memory = inputs["memory"]  # [R, M]
        outputs = policy.act(inputs)
        no_columns = np.empty((len(memory), 0))
        continuous = outputs.pop("continuous_for_unity", no_columns)
        discrete = outputs.pop("discrete_for_unity", no_columns)
        next_memory = outputs.pop("next_memory", None)
        outputs["memory"] = memory

        start = 0
        for part in parts:
            player, _, entries = part.request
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
            if part.role.is_learning:
                self._record_decisions(part.request, outputs, rows)
            else:
                self._count_opponents(player, entries)
            if next_memory is not None:
                self._memories.put(player.number, entries.agent, next_memory[rows])
            part.answer(Actions(continuous[rows], discrete[rows]))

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
        player, brain, entries = request
        columns: dict[str, Array | int] = {name: column[rows] for name, column in outputs.items()}
        columns["policy_version"] = self._version
        self.recorder.add_decisions(player, brain.team, entries, columns)
        self.window.record_message_size(len(entries))

    def _count_opponents(self, player: Player, entries: AgentSteps) -> None:
        self.recorder.opponent_decisions[player.number] += len(entries)
        self._opponent_tracker.add_decisions(player.number, entries, player.lesson, player.ticks)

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


def _select(entries: AgentSteps, is_chosen: list[bool]) -> AgentSteps | None:
    """Pick some rows, without a copy in the usual cases of all and none."""
    if all(is_chosen):
        return entries
    return entries.select(np.array(is_chosen)) if any(is_chosen) else None
