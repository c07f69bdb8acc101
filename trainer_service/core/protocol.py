"""The messages between a worker and the learner. `learner.proto` documents each field."""

import logging
import secrets
from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import IntEnum
from typing import NamedTuple

from trainer_service.core.fragment import Fragment
from trainer_service.core.specs import BehaviorSpec
from trainer_service.core.unity_package import ImageOrder

PROTOCOL_VERSION = 4
LATEST_SNAPSHOT = 0
"""The snapshot number that stands for a behaviour's current policy."""
ERRATIC_SNAPSHOT = -(1 << 40)
"""Stands for the current policy with some of its discrete actions chosen at random."""


@dataclass(frozen=True)
class Hello:
    """The first message on a worker's stream."""

    players: tuple[int, ...]
    name: str = ""
    host: str = ""
    is_essential: bool = False
    protocol_version: int = PROTOCOL_VERSION
    instance: str = field(default_factory=lambda: secrets.token_hex(8))
    run_id: str = ""
    decisions: Mapping[str, int] = field(default_factory=dict)
    build: str = ""


class StatTotal(NamedTuple):
    """An episode's share of one of the scene's stats. The stat's mean is `total / samples`."""

    key: str
    total: float
    samples: float


class Episode(NamedTuple):
    """The result of one agent's episode, which has finished or is overdue.

    Attributes:
        stats: Not sent by workers. The learner credits the scene's stats to episodes.
    """

    reward: float
    decisions: int
    lesson: int
    group_reward: float | None = None
    is_unfinished: bool = False
    player: int = 0
    number: int | None = None
    stats: tuple[StatTotal, ...] = ()


class EpisodeCounts(NamedTuple):
    """Counts of the episodes that one player's agents have begun.

    Attributes:
        begun: The total so far.
        cut: The total at the time when the player's running episodes were last cut short.
    """

    begun: int
    cut: int = 0


class Brain(NamedTuple):
    """One team's agents of one behaviour."""

    behavior: str
    team: int = 0


class Contestant(NamedTuple):
    """A behaviour's present policy, one of its snapshots, or below 0 one of its outside models."""

    behavior: str
    snapshot: int = LATEST_SNAPSHOT


class Game(NamedTuple):
    """A learning agent's episode against opponents.

    Attributes:
        result: From 0 for a loss to 1 for a win. None if the winner cannot be told, or if Max Step
            ended the game undecided.
        opponents: One from each other team. Empty if the winner cannot be told.
        team: The learning agent's.
        margin: As in `GameResult`.
    """

    result: float | None
    opponents: tuple[Contestant, ...]
    team: int = 0
    margin: float = 0.0


class Aggregation(IntEnum):
    """How a statistic's values are reduced to one point of a summary. The numbers are Unity's."""

    AVERAGE = 0
    MOST_RECENT = 1
    SUM = 2
    HISTOGRAM = 3


class PlayerStat(NamedTuple):
    """A value from Unity's StatsRecorder."""

    key: str
    value: float
    aggregation: Aggregation = Aggregation.AVERAGE


class Notice(NamedTuple):
    """A log line from a worker, for the learner to show."""

    text: str
    is_warning: bool = False

    @property
    def level(self) -> int:
        """The `logging` level."""
        return logging.WARNING if self.is_warning else logging.INFO


class Farewell(NamedTuple):
    """Marks a worker's last report. `error` is empty after a clean shutdown."""

    error: str = ""


class PlayerPulse(NamedTuple):
    """One player's status within a worker's heartbeat. `PlayerStats` explains the fields."""

    number: int
    connected: bool = False
    steps: int = 0
    restarts: int = 0
    silent_s: float = 0.0


class Pulse(NamedTuple):
    """A worker's heartbeat. Times and counts are totals since the worker started."""

    environment_s: float = 0.0
    inference_s: float = 0.0
    waiting_s: float = 0.0
    players: tuple[PlayerPulse, ...] = ()


@dataclass(frozen=True)
class Delivery:
    """One behaviour's experience and episode results since its previous delivery."""

    behavior: str
    decisions: int
    fragment: Fragment | None = None
    episodes: tuple[Episode, ...] = ()
    invalid_decisions: int = 0
    opponent_decisions: Mapping[int, int] = field(default_factory=dict)
    games: tuple[Game, ...] = ()
    episode_counts: Mapping[int, EpisodeCounts] = field(default_factory=dict)


@dataclass(frozen=True)
class Report:
    """Any message that a worker sends after its `Hello`."""

    behaviors: tuple[BehaviorSpec, ...] = ()
    deliveries: tuple[Delivery, ...] = ()
    stats: tuple[PlayerStat, ...] = ()
    notices: tuple[Notice, ...] = ()
    farewell: Farewell | None = None
    pulse: Pulse | None = None
    wants_checkpoint: bool = False
    brains: tuple[Brain, ...] = ()
    stats_lesson: int = 0
    logs: Mapping[int, str] = field(default_factory=dict)


class Engine(NamedTuple):
    """Unity's simulation and rendering settings."""

    width: int
    height: int
    quality_level: int
    time_scale: float
    target_frame_rate: int
    capture_frame_rate: int
    num_areas: int
    uncompressed_image_order: ImageOrder | None = None


@dataclass(frozen=True)
class Welcome:
    """The learner's reply to `Hello`, which a worker needs before it starts its players."""

    seeds: tuple[int, ...]
    engine: Engine
    lockstep: bool
    run_id: str = ""


class Sampler(NamedTuple):
    """The distribution of an environment parameter, which the player samples on every read.

    Attributes:
        kind: `constant`, `uniform`, `gaussian` or `multirangeuniform`.
        values: Respectively the value, the bounds, the mean and deviation, or pairs of bounds.
        seed: Seeds the player's random sequence.
    """

    kind: str
    values: tuple[float, ...]
    seed: int = 0


@dataclass(frozen=True)
class Lesson:
    """The current environment parameters."""

    serial: int = 0
    parameters: Mapping[str, Sampler] = field(default_factory=dict)
    reset_serial: int = 0


class ActingGraph(NamedTuple):
    """A policy's inference graph, as an ONNX model without weights."""

    model: bytes
    weight_names: tuple[str, ...]


SEND_INTERVAL_S = 0.5
"""How long a worker gathers a fragment that is not yet full, unless the learner allows longer."""


class Assignment(NamedTuple):
    """A worker's settings for running one behaviour."""

    network_json: str
    acting_graph: ActingGraph | None
    memory_size: int = 0
    training: bool = False
    window_steps: int = 0
    spec: BehaviorSpec | None = None
    send_interval_s: float = SEND_INTERVAL_S


class Weights(NamedTuple):
    """One version of a policy, serialised once for all workers."""

    version: int
    safetensors: bytes


class OutsideModel(NamedTuple):
    """An ONNX model that the user has named as an opponent."""

    name: str
    onnx: bytes


class Opponents(NamedTuple):
    """Which snapshot of one behaviour each player faces, and what the worker lacks to play it."""

    by_player: Mapping[int, int]
    weights: Mapping[int, bytes]
    models: Mapping[int, OutsideModel] = {}
    is_frozen: bool = False


class Lineup(NamedTuple):
    """The learning team and its opponents. `opponents` is keyed by behaviour."""

    learning_team: int
    opponents: Mapping[str, Opponents]
    all_teams_learn: bool = False

    def merged_with_unread(self, older: "Lineup | None") -> "Lineup":
        """Add the weights and models that are still needed from an older, unread lineup."""
        if older is None:
            return self
        merged = dict(self.opponents)
        for name in merged.keys() & older.opponents:
            new = merged[name]
            old = older.opponents[name]
            in_use = old.weights.keys() & new.by_player.values()
            needed = {number: old.weights[number] for number in in_use}
            merged[name] = new._replace(
                weights={**needed, **new.weights}, models={**old.models, **new.models}
            )
        return self._replace(opponents=merged)


@dataclass(frozen=True)
class LearnerMessage:
    """A message from the learner to one worker. The mappings are keyed by behaviour name."""

    welcome: Welcome | None = None
    lesson: Lesson | None = None
    assignments: Mapping[str, Assignment] = field(default_factory=dict)
    weights: Mapping[str, Weights] = field(default_factory=dict)
    acknowledged: Mapping[str, int] = field(default_factory=dict)
    stop: bool = False
    paused: bool | None = None
    lineup: Lineup | None = None
    log_requests: frozenset[int] = frozenset()

    def merged_with(self, newer: "LearnerMessage") -> "LearnerMessage":
        """Return one message with the effect of both. `newer` wins where both set a field."""
        return LearnerMessage(
            welcome=newer.welcome or self.welcome,
            lesson=newer.lesson or self.lesson,
            assignments={**self.assignments, **newer.assignments},
            weights={**self.weights, **newer.weights},
            acknowledged={**self.acknowledged, **newer.acknowledged},
            stop=newer.stop or self.stop,
            paused=self.paused if newer.paused is None else newer.paused,
            lineup=newer.lineup.merged_with_unread(self.lineup) if newer.lineup else self.lineup,
            log_requests=self.log_requests | newer.log_requests,
        )
