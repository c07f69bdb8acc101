from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class RolloutRequest(_message.Message):
    __slots__ = ("hello", "report")
    HELLO_FIELD_NUMBER: _ClassVar[int]
    REPORT_FIELD_NUMBER: _ClassVar[int]
    hello: Hello
    report: Report
    def __init__(self, hello: _Optional[_Union[Hello, _Mapping]] = ..., report: _Optional[_Union[Report, _Mapping]] = ...) -> None: ...

class Hello(_message.Message):
    __slots__ = ("protocol_version", "players", "name", "host", "is_essential", "instance", "run_id", "decisions", "build")
    class DecisionsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    PROTOCOL_VERSION_FIELD_NUMBER: _ClassVar[int]
    PLAYERS_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    HOST_FIELD_NUMBER: _ClassVar[int]
    IS_ESSENTIAL_FIELD_NUMBER: _ClassVar[int]
    INSTANCE_FIELD_NUMBER: _ClassVar[int]
    RUN_ID_FIELD_NUMBER: _ClassVar[int]
    DECISIONS_FIELD_NUMBER: _ClassVar[int]
    BUILD_FIELD_NUMBER: _ClassVar[int]
    protocol_version: int
    players: _containers.RepeatedScalarFieldContainer[int]
    name: str
    host: str
    is_essential: bool
    instance: str
    run_id: str
    decisions: _containers.ScalarMap[str, int]
    build: str
    def __init__(self, protocol_version: _Optional[int] = ..., players: _Optional[_Iterable[int]] = ..., name: _Optional[str] = ..., host: _Optional[str] = ..., is_essential: bool = ..., instance: _Optional[str] = ..., run_id: _Optional[str] = ..., decisions: _Optional[_Mapping[str, int]] = ..., build: _Optional[str] = ...) -> None: ...

class Report(_message.Message):
    __slots__ = ("behaviors", "deliveries", "stats", "notices", "farewell", "pulse", "wants_checkpoint", "brains", "stats_lesson", "logs")
    class LogsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: int
        value: str
        def __init__(self, key: _Optional[int] = ..., value: _Optional[str] = ...) -> None: ...
    BEHAVIORS_FIELD_NUMBER: _ClassVar[int]
    DELIVERIES_FIELD_NUMBER: _ClassVar[int]
    STATS_FIELD_NUMBER: _ClassVar[int]
    NOTICES_FIELD_NUMBER: _ClassVar[int]
    FAREWELL_FIELD_NUMBER: _ClassVar[int]
    PULSE_FIELD_NUMBER: _ClassVar[int]
    WANTS_CHECKPOINT_FIELD_NUMBER: _ClassVar[int]
    BRAINS_FIELD_NUMBER: _ClassVar[int]
    STATS_LESSON_FIELD_NUMBER: _ClassVar[int]
    LOGS_FIELD_NUMBER: _ClassVar[int]
    behaviors: _containers.RepeatedCompositeFieldContainer[BehaviorSpec]
    deliveries: _containers.RepeatedCompositeFieldContainer[Delivery]
    stats: _containers.RepeatedCompositeFieldContainer[PlayerStat]
    notices: _containers.RepeatedCompositeFieldContainer[Notice]
    farewell: Farewell
    pulse: Pulse
    wants_checkpoint: bool
    brains: _containers.RepeatedCompositeFieldContainer[Brain]
    stats_lesson: int
    logs: _containers.ScalarMap[int, str]
    def __init__(self, behaviors: _Optional[_Iterable[_Union[BehaviorSpec, _Mapping]]] = ..., deliveries: _Optional[_Iterable[_Union[Delivery, _Mapping]]] = ..., stats: _Optional[_Iterable[_Union[PlayerStat, _Mapping]]] = ..., notices: _Optional[_Iterable[_Union[Notice, _Mapping]]] = ..., farewell: _Optional[_Union[Farewell, _Mapping]] = ..., pulse: _Optional[_Union[Pulse, _Mapping]] = ..., wants_checkpoint: bool = ..., brains: _Optional[_Iterable[_Union[Brain, _Mapping]]] = ..., stats_lesson: _Optional[int] = ..., logs: _Optional[_Mapping[int, str]] = ...) -> None: ...

class Brain(_message.Message):
    __slots__ = ("behavior", "team")
    BEHAVIOR_FIELD_NUMBER: _ClassVar[int]
    TEAM_FIELD_NUMBER: _ClassVar[int]
    behavior: str
    team: int
    def __init__(self, behavior: _Optional[str] = ..., team: _Optional[int] = ...) -> None: ...

class Pulse(_message.Message):
    __slots__ = ("environment_s", "inference_s", "waiting_s", "players")
    ENVIRONMENT_S_FIELD_NUMBER: _ClassVar[int]
    INFERENCE_S_FIELD_NUMBER: _ClassVar[int]
    WAITING_S_FIELD_NUMBER: _ClassVar[int]
    PLAYERS_FIELD_NUMBER: _ClassVar[int]
    environment_s: float
    inference_s: float
    waiting_s: float
    players: _containers.RepeatedCompositeFieldContainer[PlayerPulse]
    def __init__(self, environment_s: _Optional[float] = ..., inference_s: _Optional[float] = ..., waiting_s: _Optional[float] = ..., players: _Optional[_Iterable[_Union[PlayerPulse, _Mapping]]] = ...) -> None: ...

class PlayerPulse(_message.Message):
    __slots__ = ("number", "connected", "steps", "restarts", "silent_s")
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    CONNECTED_FIELD_NUMBER: _ClassVar[int]
    STEPS_FIELD_NUMBER: _ClassVar[int]
    RESTARTS_FIELD_NUMBER: _ClassVar[int]
    SILENT_S_FIELD_NUMBER: _ClassVar[int]
    number: int
    connected: bool
    steps: int
    restarts: int
    silent_s: float
    def __init__(self, number: _Optional[int] = ..., connected: bool = ..., steps: _Optional[int] = ..., restarts: _Optional[int] = ..., silent_s: _Optional[float] = ...) -> None: ...

class BehaviorSpec(_message.Message):
    __slots__ = ("name", "observations", "continuous_size", "branch_sizes", "package_version", "image_order_override")
    NAME_FIELD_NUMBER: _ClassVar[int]
    OBSERVATIONS_FIELD_NUMBER: _ClassVar[int]
    CONTINUOUS_SIZE_FIELD_NUMBER: _ClassVar[int]
    BRANCH_SIZES_FIELD_NUMBER: _ClassVar[int]
    PACKAGE_VERSION_FIELD_NUMBER: _ClassVar[int]
    IMAGE_ORDER_OVERRIDE_FIELD_NUMBER: _ClassVar[int]
    name: str
    observations: _containers.RepeatedCompositeFieldContainer[ObservationSpec]
    continuous_size: int
    branch_sizes: _containers.RepeatedScalarFieldContainer[int]
    package_version: str
    image_order_override: str
    def __init__(self, name: _Optional[str] = ..., observations: _Optional[_Iterable[_Union[ObservationSpec, _Mapping]]] = ..., continuous_size: _Optional[int] = ..., branch_sizes: _Optional[_Iterable[int]] = ..., package_version: _Optional[str] = ..., image_order_override: _Optional[str] = ...) -> None: ...

class ObservationSpec(_message.Message):
    __slots__ = ("name", "shape", "is_goal", "is_8_bit", "is_table")
    NAME_FIELD_NUMBER: _ClassVar[int]
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    IS_GOAL_FIELD_NUMBER: _ClassVar[int]
    IS_8_BIT_FIELD_NUMBER: _ClassVar[int]
    IS_TABLE_FIELD_NUMBER: _ClassVar[int]
    name: str
    shape: _containers.RepeatedScalarFieldContainer[int]
    is_goal: bool
    is_8_bit: bool
    is_table: bool
    def __init__(self, name: _Optional[str] = ..., shape: _Optional[_Iterable[int]] = ..., is_goal: bool = ..., is_8_bit: bool = ..., is_table: bool = ...) -> None: ...

class Delivery(_message.Message):
    __slots__ = ("behavior", "decisions", "fragment", "episodes", "invalid_decisions", "opponent_decisions", "games", "episode_counts")
    class OpponentDecisionsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: int
        value: int
        def __init__(self, key: _Optional[int] = ..., value: _Optional[int] = ...) -> None: ...
    class EpisodeCountsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: int
        value: EpisodeCounts
        def __init__(self, key: _Optional[int] = ..., value: _Optional[_Union[EpisodeCounts, _Mapping]] = ...) -> None: ...
    BEHAVIOR_FIELD_NUMBER: _ClassVar[int]
    DECISIONS_FIELD_NUMBER: _ClassVar[int]
    FRAGMENT_FIELD_NUMBER: _ClassVar[int]
    EPISODES_FIELD_NUMBER: _ClassVar[int]
    INVALID_DECISIONS_FIELD_NUMBER: _ClassVar[int]
    OPPONENT_DECISIONS_FIELD_NUMBER: _ClassVar[int]
    GAMES_FIELD_NUMBER: _ClassVar[int]
    EPISODE_COUNTS_FIELD_NUMBER: _ClassVar[int]
    behavior: str
    decisions: int
    fragment: Fragment
    episodes: _containers.RepeatedCompositeFieldContainer[Episode]
    invalid_decisions: int
    opponent_decisions: _containers.ScalarMap[int, int]
    games: _containers.RepeatedCompositeFieldContainer[Game]
    episode_counts: _containers.MessageMap[int, EpisodeCounts]
    def __init__(self, behavior: _Optional[str] = ..., decisions: _Optional[int] = ..., fragment: _Optional[_Union[Fragment, _Mapping]] = ..., episodes: _Optional[_Iterable[_Union[Episode, _Mapping]]] = ..., invalid_decisions: _Optional[int] = ..., opponent_decisions: _Optional[_Mapping[int, int]] = ..., games: _Optional[_Iterable[_Union[Game, _Mapping]]] = ..., episode_counts: _Optional[_Mapping[int, EpisodeCounts]] = ...) -> None: ...

class EpisodeCounts(_message.Message):
    __slots__ = ("begun", "cut")
    BEGUN_FIELD_NUMBER: _ClassVar[int]
    CUT_FIELD_NUMBER: _ClassVar[int]
    begun: int
    cut: int
    def __init__(self, begun: _Optional[int] = ..., cut: _Optional[int] = ...) -> None: ...

class Game(_message.Message):
    __slots__ = ("result", "opponents", "team", "margin")
    RESULT_FIELD_NUMBER: _ClassVar[int]
    OPPONENTS_FIELD_NUMBER: _ClassVar[int]
    TEAM_FIELD_NUMBER: _ClassVar[int]
    MARGIN_FIELD_NUMBER: _ClassVar[int]
    result: float
    opponents: _containers.RepeatedCompositeFieldContainer[Contestant]
    team: int
    margin: float
    def __init__(self, result: _Optional[float] = ..., opponents: _Optional[_Iterable[_Union[Contestant, _Mapping]]] = ..., team: _Optional[int] = ..., margin: _Optional[float] = ...) -> None: ...

class Contestant(_message.Message):
    __slots__ = ("behavior", "snapshot")
    BEHAVIOR_FIELD_NUMBER: _ClassVar[int]
    SNAPSHOT_FIELD_NUMBER: _ClassVar[int]
    behavior: str
    snapshot: int
    def __init__(self, behavior: _Optional[str] = ..., snapshot: _Optional[int] = ...) -> None: ...

class Fragment(_message.Message):
    __slots__ = ("rows", "columns", "memory_size")
    class ColumnsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: bytes
        def __init__(self, key: _Optional[str] = ..., value: _Optional[bytes] = ...) -> None: ...
    ROWS_FIELD_NUMBER: _ClassVar[int]
    COLUMNS_FIELD_NUMBER: _ClassVar[int]
    MEMORY_SIZE_FIELD_NUMBER: _ClassVar[int]
    rows: int
    columns: _containers.ScalarMap[str, bytes]
    memory_size: int
    def __init__(self, rows: _Optional[int] = ..., columns: _Optional[_Mapping[str, bytes]] = ..., memory_size: _Optional[int] = ...) -> None: ...

class Episode(_message.Message):
    __slots__ = ("reward", "decisions", "lesson", "group_reward", "is_unfinished", "player", "number")
    REWARD_FIELD_NUMBER: _ClassVar[int]
    DECISIONS_FIELD_NUMBER: _ClassVar[int]
    LESSON_FIELD_NUMBER: _ClassVar[int]
    GROUP_REWARD_FIELD_NUMBER: _ClassVar[int]
    IS_UNFINISHED_FIELD_NUMBER: _ClassVar[int]
    PLAYER_FIELD_NUMBER: _ClassVar[int]
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    reward: float
    decisions: int
    lesson: int
    group_reward: float
    is_unfinished: bool
    player: int
    number: int
    def __init__(self, reward: _Optional[float] = ..., decisions: _Optional[int] = ..., lesson: _Optional[int] = ..., group_reward: _Optional[float] = ..., is_unfinished: bool = ..., player: _Optional[int] = ..., number: _Optional[int] = ...) -> None: ...

class PlayerStat(_message.Message):
    __slots__ = ("key", "value", "aggregation")
    KEY_FIELD_NUMBER: _ClassVar[int]
    VALUE_FIELD_NUMBER: _ClassVar[int]
    AGGREGATION_FIELD_NUMBER: _ClassVar[int]
    key: str
    value: float
    aggregation: int
    def __init__(self, key: _Optional[str] = ..., value: _Optional[float] = ..., aggregation: _Optional[int] = ...) -> None: ...

class Notice(_message.Message):
    __slots__ = ("text", "is_warning")
    TEXT_FIELD_NUMBER: _ClassVar[int]
    IS_WARNING_FIELD_NUMBER: _ClassVar[int]
    text: str
    is_warning: bool
    def __init__(self, text: _Optional[str] = ..., is_warning: bool = ...) -> None: ...

class Farewell(_message.Message):
    __slots__ = ("error",)
    ERROR_FIELD_NUMBER: _ClassVar[int]
    error: str
    def __init__(self, error: _Optional[str] = ...) -> None: ...

class RolloutResponse(_message.Message):
    __slots__ = ("welcome", "lesson", "assignments", "weights", "acknowledged", "stop", "paused", "lineup", "log_requests")
    class AssignmentsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: Assignment
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[Assignment, _Mapping]] = ...) -> None: ...
    class WeightsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: Weights
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[Weights, _Mapping]] = ...) -> None: ...
    class AcknowledgedEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    WELCOME_FIELD_NUMBER: _ClassVar[int]
    LESSON_FIELD_NUMBER: _ClassVar[int]
    ASSIGNMENTS_FIELD_NUMBER: _ClassVar[int]
    WEIGHTS_FIELD_NUMBER: _ClassVar[int]
    ACKNOWLEDGED_FIELD_NUMBER: _ClassVar[int]
    STOP_FIELD_NUMBER: _ClassVar[int]
    PAUSED_FIELD_NUMBER: _ClassVar[int]
    LINEUP_FIELD_NUMBER: _ClassVar[int]
    LOG_REQUESTS_FIELD_NUMBER: _ClassVar[int]
    welcome: Welcome
    lesson: Lesson
    assignments: _containers.MessageMap[str, Assignment]
    weights: _containers.MessageMap[str, Weights]
    acknowledged: _containers.ScalarMap[str, int]
    stop: bool
    paused: bool
    lineup: Lineup
    log_requests: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, welcome: _Optional[_Union[Welcome, _Mapping]] = ..., lesson: _Optional[_Union[Lesson, _Mapping]] = ..., assignments: _Optional[_Mapping[str, Assignment]] = ..., weights: _Optional[_Mapping[str, Weights]] = ..., acknowledged: _Optional[_Mapping[str, int]] = ..., stop: bool = ..., paused: bool = ..., lineup: _Optional[_Union[Lineup, _Mapping]] = ..., log_requests: _Optional[_Iterable[int]] = ...) -> None: ...

class Lineup(_message.Message):
    __slots__ = ("learning_team", "opponents", "all_teams_learn")
    class OpponentsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: Opponents
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[Opponents, _Mapping]] = ...) -> None: ...
    LEARNING_TEAM_FIELD_NUMBER: _ClassVar[int]
    OPPONENTS_FIELD_NUMBER: _ClassVar[int]
    ALL_TEAMS_LEARN_FIELD_NUMBER: _ClassVar[int]
    learning_team: int
    opponents: _containers.MessageMap[str, Opponents]
    all_teams_learn: bool
    def __init__(self, learning_team: _Optional[int] = ..., opponents: _Optional[_Mapping[str, Opponents]] = ..., all_teams_learn: bool = ...) -> None: ...

class Opponents(_message.Message):
    __slots__ = ("by_player", "weights", "models", "is_frozen")
    class ByPlayerEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: int
        value: int
        def __init__(self, key: _Optional[int] = ..., value: _Optional[int] = ...) -> None: ...
    class WeightsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: int
        value: bytes
        def __init__(self, key: _Optional[int] = ..., value: _Optional[bytes] = ...) -> None: ...
    class ModelsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: int
        value: OutsideModel
        def __init__(self, key: _Optional[int] = ..., value: _Optional[_Union[OutsideModel, _Mapping]] = ...) -> None: ...
    BY_PLAYER_FIELD_NUMBER: _ClassVar[int]
    WEIGHTS_FIELD_NUMBER: _ClassVar[int]
    MODELS_FIELD_NUMBER: _ClassVar[int]
    IS_FROZEN_FIELD_NUMBER: _ClassVar[int]
    by_player: _containers.ScalarMap[int, int]
    weights: _containers.ScalarMap[int, bytes]
    models: _containers.MessageMap[int, OutsideModel]
    is_frozen: bool
    def __init__(self, by_player: _Optional[_Mapping[int, int]] = ..., weights: _Optional[_Mapping[int, bytes]] = ..., models: _Optional[_Mapping[int, OutsideModel]] = ..., is_frozen: bool = ...) -> None: ...

class OutsideModel(_message.Message):
    __slots__ = ("name", "onnx")
    NAME_FIELD_NUMBER: _ClassVar[int]
    ONNX_FIELD_NUMBER: _ClassVar[int]
    name: str
    onnx: bytes
    def __init__(self, name: _Optional[str] = ..., onnx: _Optional[bytes] = ...) -> None: ...

class Welcome(_message.Message):
    __slots__ = ("seeds", "engine", "lockstep", "run_id")
    SEEDS_FIELD_NUMBER: _ClassVar[int]
    ENGINE_FIELD_NUMBER: _ClassVar[int]
    LOCKSTEP_FIELD_NUMBER: _ClassVar[int]
    RUN_ID_FIELD_NUMBER: _ClassVar[int]
    seeds: _containers.RepeatedScalarFieldContainer[int]
    engine: Engine
    lockstep: bool
    run_id: str
    def __init__(self, seeds: _Optional[_Iterable[int]] = ..., engine: _Optional[_Union[Engine, _Mapping]] = ..., lockstep: bool = ..., run_id: _Optional[str] = ...) -> None: ...

class Engine(_message.Message):
    __slots__ = ("width", "height", "quality_level", "time_scale", "target_frame_rate", "capture_frame_rate", "num_areas", "uncompressed_image_order")
    WIDTH_FIELD_NUMBER: _ClassVar[int]
    HEIGHT_FIELD_NUMBER: _ClassVar[int]
    QUALITY_LEVEL_FIELD_NUMBER: _ClassVar[int]
    TIME_SCALE_FIELD_NUMBER: _ClassVar[int]
    TARGET_FRAME_RATE_FIELD_NUMBER: _ClassVar[int]
    CAPTURE_FRAME_RATE_FIELD_NUMBER: _ClassVar[int]
    NUM_AREAS_FIELD_NUMBER: _ClassVar[int]
    UNCOMPRESSED_IMAGE_ORDER_FIELD_NUMBER: _ClassVar[int]
    width: int
    height: int
    quality_level: int
    time_scale: float
    target_frame_rate: int
    capture_frame_rate: int
    num_areas: int
    uncompressed_image_order: str
    def __init__(self, width: _Optional[int] = ..., height: _Optional[int] = ..., quality_level: _Optional[int] = ..., time_scale: _Optional[float] = ..., target_frame_rate: _Optional[int] = ..., capture_frame_rate: _Optional[int] = ..., num_areas: _Optional[int] = ..., uncompressed_image_order: _Optional[str] = ...) -> None: ...

class Lesson(_message.Message):
    __slots__ = ("serial", "parameters", "reset_serial")
    class ParametersEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: Sampler
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[Sampler, _Mapping]] = ...) -> None: ...
    SERIAL_FIELD_NUMBER: _ClassVar[int]
    PARAMETERS_FIELD_NUMBER: _ClassVar[int]
    RESET_SERIAL_FIELD_NUMBER: _ClassVar[int]
    serial: int
    parameters: _containers.MessageMap[str, Sampler]
    reset_serial: int
    def __init__(self, serial: _Optional[int] = ..., parameters: _Optional[_Mapping[str, Sampler]] = ..., reset_serial: _Optional[int] = ...) -> None: ...

class Sampler(_message.Message):
    __slots__ = ("kind", "values", "seed")
    KIND_FIELD_NUMBER: _ClassVar[int]
    VALUES_FIELD_NUMBER: _ClassVar[int]
    SEED_FIELD_NUMBER: _ClassVar[int]
    kind: str
    values: _containers.RepeatedScalarFieldContainer[float]
    seed: int
    def __init__(self, kind: _Optional[str] = ..., values: _Optional[_Iterable[float]] = ..., seed: _Optional[int] = ...) -> None: ...

class Assignment(_message.Message):
    __slots__ = ("network_json", "acting_graph", "training", "window_steps", "memory_size", "spec", "send_interval_s")
    NETWORK_JSON_FIELD_NUMBER: _ClassVar[int]
    ACTING_GRAPH_FIELD_NUMBER: _ClassVar[int]
    TRAINING_FIELD_NUMBER: _ClassVar[int]
    WINDOW_STEPS_FIELD_NUMBER: _ClassVar[int]
    MEMORY_SIZE_FIELD_NUMBER: _ClassVar[int]
    SPEC_FIELD_NUMBER: _ClassVar[int]
    SEND_INTERVAL_S_FIELD_NUMBER: _ClassVar[int]
    network_json: str
    acting_graph: ActingGraph
    training: bool
    window_steps: int
    memory_size: int
    spec: BehaviorSpec
    send_interval_s: float
    def __init__(self, network_json: _Optional[str] = ..., acting_graph: _Optional[_Union[ActingGraph, _Mapping]] = ..., training: bool = ..., window_steps: _Optional[int] = ..., memory_size: _Optional[int] = ..., spec: _Optional[_Union[BehaviorSpec, _Mapping]] = ..., send_interval_s: _Optional[float] = ...) -> None: ...

class ActingGraph(_message.Message):
    __slots__ = ("model", "weight_names")
    MODEL_FIELD_NUMBER: _ClassVar[int]
    WEIGHT_NAMES_FIELD_NUMBER: _ClassVar[int]
    model: bytes
    weight_names: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, model: _Optional[bytes] = ..., weight_names: _Optional[_Iterable[str]] = ...) -> None: ...

class Weights(_message.Message):
    __slots__ = ("version", "safetensors")
    VERSION_FIELD_NUMBER: _ClassVar[int]
    SAFETENSORS_FIELD_NUMBER: _ClassVar[int]
    version: int
    safetensors: bytes
    def __init__(self, version: _Optional[int] = ..., safetensors: _Optional[bytes] = ...) -> None: ...
