from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class GetStatsRequest(_message.Message):
    __slots__ = ("cursor",)
    CURSOR_FIELD_NUMBER: _ClassVar[int]
    cursor: int
    def __init__(self, cursor: _Optional[int] = ...) -> None: ...

class GetStatsResponse(_message.Message):
    __slots__ = ("run_id", "state", "elapsed_s", "workers", "behaviors", "lessons", "history", "cursor", "time", "parameters", "current_lessons", "troubles", "steered")
    class BehaviorsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: BehaviorStats
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[BehaviorStats, _Mapping]] = ...) -> None: ...
    class LessonsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    class ParametersEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: float
        def __init__(self, key: _Optional[str] = ..., value: _Optional[float] = ...) -> None: ...
    class CurrentLessonsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: LessonStats
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[LessonStats, _Mapping]] = ...) -> None: ...
    class SteeredEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: float
        def __init__(self, key: _Optional[str] = ..., value: _Optional[float] = ...) -> None: ...
    RUN_ID_FIELD_NUMBER: _ClassVar[int]
    STATE_FIELD_NUMBER: _ClassVar[int]
    ELAPSED_S_FIELD_NUMBER: _ClassVar[int]
    WORKERS_FIELD_NUMBER: _ClassVar[int]
    BEHAVIORS_FIELD_NUMBER: _ClassVar[int]
    LESSONS_FIELD_NUMBER: _ClassVar[int]
    HISTORY_FIELD_NUMBER: _ClassVar[int]
    CURSOR_FIELD_NUMBER: _ClassVar[int]
    TIME_FIELD_NUMBER: _ClassVar[int]
    PARAMETERS_FIELD_NUMBER: _ClassVar[int]
    CURRENT_LESSONS_FIELD_NUMBER: _ClassVar[int]
    TROUBLES_FIELD_NUMBER: _ClassVar[int]
    STEERED_FIELD_NUMBER: _ClassVar[int]
    run_id: str
    state: str
    elapsed_s: float
    workers: int
    behaviors: _containers.MessageMap[str, BehaviorStats]
    lessons: _containers.ScalarMap[str, int]
    history: _containers.RepeatedCompositeFieldContainer[Summary]
    cursor: int
    time: TimeUse
    parameters: _containers.ScalarMap[str, float]
    current_lessons: _containers.MessageMap[str, LessonStats]
    troubles: _containers.RepeatedCompositeFieldContainer[WorkerTrouble]
    steered: _containers.ScalarMap[str, float]
    def __init__(self, run_id: _Optional[str] = ..., state: _Optional[str] = ..., elapsed_s: _Optional[float] = ..., workers: _Optional[int] = ..., behaviors: _Optional[_Mapping[str, BehaviorStats]] = ..., lessons: _Optional[_Mapping[str, int]] = ..., history: _Optional[_Iterable[_Union[Summary, _Mapping]]] = ..., cursor: _Optional[int] = ..., time: _Optional[_Union[TimeUse, _Mapping]] = ..., parameters: _Optional[_Mapping[str, float]] = ..., current_lessons: _Optional[_Mapping[str, LessonStats]] = ..., troubles: _Optional[_Iterable[_Union[WorkerTrouble, _Mapping]]] = ..., steered: _Optional[_Mapping[str, float]] = ...) -> None: ...

class WorkerTrouble(_message.Message):
    __slots__ = ("worker", "host", "reason", "has_left")
    WORKER_FIELD_NUMBER: _ClassVar[int]
    HOST_FIELD_NUMBER: _ClassVar[int]
    REASON_FIELD_NUMBER: _ClassVar[int]
    HAS_LEFT_FIELD_NUMBER: _ClassVar[int]
    worker: str
    host: str
    reason: str
    has_left: bool
    def __init__(self, worker: _Optional[str] = ..., host: _Optional[str] = ..., reason: _Optional[str] = ..., has_left: bool = ...) -> None: ...

class LessonStats(_message.Message):
    __slots__ = ("name", "value")
    NAME_FIELD_NUMBER: _ClassVar[int]
    VALUE_FIELD_NUMBER: _ClassVar[int]
    name: str
    value: str
    def __init__(self, name: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...

class TimeUse(_message.Message):
    __slots__ = ("workers", "updating", "limit")
    WORKERS_FIELD_NUMBER: _ClassVar[int]
    UPDATING_FIELD_NUMBER: _ClassVar[int]
    LIMIT_FIELD_NUMBER: _ClassVar[int]
    workers: WorkerTime
    updating: float
    limit: str
    def __init__(self, workers: _Optional[_Union[WorkerTime, _Mapping]] = ..., updating: _Optional[float] = ..., limit: _Optional[str] = ...) -> None: ...

class WorkerTime(_message.Message):
    __slots__ = ("environment", "inference", "waiting")
    ENVIRONMENT_FIELD_NUMBER: _ClassVar[int]
    INFERENCE_FIELD_NUMBER: _ClassVar[int]
    WAITING_FIELD_NUMBER: _ClassVar[int]
    environment: float
    inference: float
    waiting: float
    def __init__(self, environment: _Optional[float] = ..., inference: _Optional[float] = ..., waiting: _Optional[float] = ...) -> None: ...

class BehaviorStats(_message.Message):
    __slots__ = ("step", "max_steps", "training", "episodes", "mean_reward", "episode_length", "losses", "steps_per_s", "policy_version", "lag", "ledger", "mean_group_reward", "elo", "reached_target", "findings", "statistics", "sensors", "actions", "branches", "reward_std", "self_play", "score", "is_too_early", "limits", "steered_reward", "win_rates")
    class LossesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: float
        def __init__(self, key: _Optional[str] = ..., value: _Optional[float] = ...) -> None: ...
    class StatisticsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: float
        def __init__(self, key: _Optional[str] = ..., value: _Optional[float] = ...) -> None: ...
    STEP_FIELD_NUMBER: _ClassVar[int]
    MAX_STEPS_FIELD_NUMBER: _ClassVar[int]
    TRAINING_FIELD_NUMBER: _ClassVar[int]
    EPISODES_FIELD_NUMBER: _ClassVar[int]
    MEAN_REWARD_FIELD_NUMBER: _ClassVar[int]
    EPISODE_LENGTH_FIELD_NUMBER: _ClassVar[int]
    LOSSES_FIELD_NUMBER: _ClassVar[int]
    STEPS_PER_S_FIELD_NUMBER: _ClassVar[int]
    POLICY_VERSION_FIELD_NUMBER: _ClassVar[int]
    LAG_FIELD_NUMBER: _ClassVar[int]
    LEDGER_FIELD_NUMBER: _ClassVar[int]
    MEAN_GROUP_REWARD_FIELD_NUMBER: _ClassVar[int]
    ELO_FIELD_NUMBER: _ClassVar[int]
    REACHED_TARGET_FIELD_NUMBER: _ClassVar[int]
    FINDINGS_FIELD_NUMBER: _ClassVar[int]
    STATISTICS_FIELD_NUMBER: _ClassVar[int]
    SENSORS_FIELD_NUMBER: _ClassVar[int]
    ACTIONS_FIELD_NUMBER: _ClassVar[int]
    BRANCHES_FIELD_NUMBER: _ClassVar[int]
    REWARD_STD_FIELD_NUMBER: _ClassVar[int]
    SELF_PLAY_FIELD_NUMBER: _ClassVar[int]
    SCORE_FIELD_NUMBER: _ClassVar[int]
    IS_TOO_EARLY_FIELD_NUMBER: _ClassVar[int]
    LIMITS_FIELD_NUMBER: _ClassVar[int]
    STEERED_REWARD_FIELD_NUMBER: _ClassVar[int]
    WIN_RATES_FIELD_NUMBER: _ClassVar[int]
    step: int
    max_steps: int
    training: bool
    episodes: int
    mean_reward: float
    episode_length: float
    losses: _containers.ScalarMap[str, float]
    steps_per_s: float
    policy_version: int
    lag: float
    ledger: Ledger
    mean_group_reward: float
    elo: float
    reached_target: bool
    findings: _containers.RepeatedCompositeFieldContainer[Finding]
    statistics: _containers.ScalarMap[str, float]
    sensors: _containers.RepeatedCompositeFieldContainer[SensorStats]
    actions: _containers.RepeatedCompositeFieldContainer[ActionStats]
    branches: _containers.RepeatedCompositeFieldContainer[BranchStats]
    reward_std: float
    self_play: SelfPlayStats
    score: Score
    is_too_early: bool
    limits: _containers.RepeatedCompositeFieldContainer[Limit]
    steered_reward: float
    win_rates: _containers.RepeatedCompositeFieldContainer[WinRate]
    def __init__(self, step: _Optional[int] = ..., max_steps: _Optional[int] = ..., training: bool = ..., episodes: _Optional[int] = ..., mean_reward: _Optional[float] = ..., episode_length: _Optional[float] = ..., losses: _Optional[_Mapping[str, float]] = ..., steps_per_s: _Optional[float] = ..., policy_version: _Optional[int] = ..., lag: _Optional[float] = ..., ledger: _Optional[_Union[Ledger, _Mapping]] = ..., mean_group_reward: _Optional[float] = ..., elo: _Optional[float] = ..., reached_target: bool = ..., findings: _Optional[_Iterable[_Union[Finding, _Mapping]]] = ..., statistics: _Optional[_Mapping[str, float]] = ..., sensors: _Optional[_Iterable[_Union[SensorStats, _Mapping]]] = ..., actions: _Optional[_Iterable[_Union[ActionStats, _Mapping]]] = ..., branches: _Optional[_Iterable[_Union[BranchStats, _Mapping]]] = ..., reward_std: _Optional[float] = ..., self_play: _Optional[_Union[SelfPlayStats, _Mapping]] = ..., score: _Optional[_Union[Score, _Mapping]] = ..., is_too_early: bool = ..., limits: _Optional[_Iterable[_Union[Limit, _Mapping]]] = ..., steered_reward: _Optional[float] = ..., win_rates: _Optional[_Iterable[_Union[WinRate, _Mapping]]] = ...) -> None: ...

class WinRate(_message.Message):
    __slots__ = ("model", "share", "games")
    MODEL_FIELD_NUMBER: _ClassVar[int]
    SHARE_FIELD_NUMBER: _ClassVar[int]
    GAMES_FIELD_NUMBER: _ClassVar[int]
    model: str
    share: float
    games: int
    def __init__(self, model: _Optional[str] = ..., share: _Optional[float] = ..., games: _Optional[int] = ...) -> None: ...

class Limit(_message.Message):
    __slots__ = ("stat", "min", "max", "by")
    STAT_FIELD_NUMBER: _ClassVar[int]
    MIN_FIELD_NUMBER: _ClassVar[int]
    MAX_FIELD_NUMBER: _ClassVar[int]
    BY_FIELD_NUMBER: _ClassVar[int]
    stat: str
    min: float
    max: float
    by: str
    def __init__(self, stat: _Optional[str] = ..., min: _Optional[float] = ..., max: _Optional[float] = ..., by: _Optional[str] = ...) -> None: ...

class Score(_message.Message):
    __slots__ = ("mean", "low", "high", "episodes", "unfinished", "stats")
    class StatsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: float
        def __init__(self, key: _Optional[str] = ..., value: _Optional[float] = ...) -> None: ...
    MEAN_FIELD_NUMBER: _ClassVar[int]
    LOW_FIELD_NUMBER: _ClassVar[int]
    HIGH_FIELD_NUMBER: _ClassVar[int]
    EPISODES_FIELD_NUMBER: _ClassVar[int]
    UNFINISHED_FIELD_NUMBER: _ClassVar[int]
    STATS_FIELD_NUMBER: _ClassVar[int]
    mean: float
    low: float
    high: float
    episodes: int
    unfinished: int
    stats: _containers.ScalarMap[str, float]
    def __init__(self, mean: _Optional[float] = ..., low: _Optional[float] = ..., high: _Optional[float] = ..., episodes: _Optional[int] = ..., unfinished: _Optional[int] = ..., stats: _Optional[_Mapping[str, float]] = ...) -> None: ...

class SelfPlayStats(_message.Message):
    __slots__ = ("teams", "learning_team", "opponent_ratings", "all_teams_learn", "opponent_steps", "matchups")
    TEAMS_FIELD_NUMBER: _ClassVar[int]
    LEARNING_TEAM_FIELD_NUMBER: _ClassVar[int]
    OPPONENT_RATINGS_FIELD_NUMBER: _ClassVar[int]
    ALL_TEAMS_LEARN_FIELD_NUMBER: _ClassVar[int]
    OPPONENT_STEPS_FIELD_NUMBER: _ClassVar[int]
    MATCHUPS_FIELD_NUMBER: _ClassVar[int]
    teams: _containers.RepeatedScalarFieldContainer[int]
    learning_team: int
    opponent_ratings: _containers.RepeatedScalarFieldContainer[float]
    all_teams_learn: bool
    opponent_steps: _containers.RepeatedScalarFieldContainer[int]
    matchups: _containers.RepeatedCompositeFieldContainer[Matchup]
    def __init__(self, teams: _Optional[_Iterable[int]] = ..., learning_team: _Optional[int] = ..., opponent_ratings: _Optional[_Iterable[float]] = ..., all_teams_learn: bool = ..., opponent_steps: _Optional[_Iterable[int]] = ..., matchups: _Optional[_Iterable[_Union[Matchup, _Mapping]]] = ...) -> None: ...

class Matchup(_message.Message):
    __slots__ = ("step", "opponent", "share", "games")
    STEP_FIELD_NUMBER: _ClassVar[int]
    OPPONENT_FIELD_NUMBER: _ClassVar[int]
    SHARE_FIELD_NUMBER: _ClassVar[int]
    GAMES_FIELD_NUMBER: _ClassVar[int]
    step: int
    opponent: str
    share: float
    games: int
    def __init__(self, step: _Optional[int] = ..., opponent: _Optional[str] = ..., share: _Optional[float] = ..., games: _Optional[int] = ...) -> None: ...

class Finding(_message.Message):
    __slots__ = ("code", "severity", "message")
    CODE_FIELD_NUMBER: _ClassVar[int]
    SEVERITY_FIELD_NUMBER: _ClassVar[int]
    MESSAGE_FIELD_NUMBER: _ClassVar[int]
    code: str
    severity: str
    message: str
    def __init__(self, code: _Optional[str] = ..., severity: _Optional[str] = ..., message: _Optional[str] = ...) -> None: ...

class SensorStats(_message.Message):
    __slots__ = ("name", "min", "max", "mean", "std")
    NAME_FIELD_NUMBER: _ClassVar[int]
    MIN_FIELD_NUMBER: _ClassVar[int]
    MAX_FIELD_NUMBER: _ClassVar[int]
    MEAN_FIELD_NUMBER: _ClassVar[int]
    STD_FIELD_NUMBER: _ClassVar[int]
    name: str
    min: float
    max: float
    mean: float
    std: float
    def __init__(self, name: _Optional[str] = ..., min: _Optional[float] = ..., max: _Optional[float] = ..., mean: _Optional[float] = ..., std: _Optional[float] = ...) -> None: ...

class ActionStats(_message.Message):
    __slots__ = ("min", "max", "mean", "std", "saturation", "change")
    MIN_FIELD_NUMBER: _ClassVar[int]
    MAX_FIELD_NUMBER: _ClassVar[int]
    MEAN_FIELD_NUMBER: _ClassVar[int]
    STD_FIELD_NUMBER: _ClassVar[int]
    SATURATION_FIELD_NUMBER: _ClassVar[int]
    CHANGE_FIELD_NUMBER: _ClassVar[int]
    min: float
    max: float
    mean: float
    std: float
    saturation: float
    change: float
    def __init__(self, min: _Optional[float] = ..., max: _Optional[float] = ..., mean: _Optional[float] = ..., std: _Optional[float] = ..., saturation: _Optional[float] = ..., change: _Optional[float] = ...) -> None: ...

class BranchStats(_message.Message):
    __slots__ = ("taken", "masked", "likeliest", "change")
    TAKEN_FIELD_NUMBER: _ClassVar[int]
    MASKED_FIELD_NUMBER: _ClassVar[int]
    LIKELIEST_FIELD_NUMBER: _ClassVar[int]
    CHANGE_FIELD_NUMBER: _ClassVar[int]
    taken: _containers.RepeatedScalarFieldContainer[float]
    masked: _containers.RepeatedScalarFieldContainer[float]
    likeliest: _containers.RepeatedScalarFieldContainer[float]
    change: float
    def __init__(self, taken: _Optional[_Iterable[float]] = ..., masked: _Optional[_Iterable[float]] = ..., likeliest: _Optional[_Iterable[float]] = ..., change: _Optional[float] = ...) -> None: ...

class Ledger(_message.Message):
    __slots__ = ("decisions", "trained", "buffered", "not_training", "discarded")
    class DiscardedEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    DECISIONS_FIELD_NUMBER: _ClassVar[int]
    TRAINED_FIELD_NUMBER: _ClassVar[int]
    BUFFERED_FIELD_NUMBER: _ClassVar[int]
    NOT_TRAINING_FIELD_NUMBER: _ClassVar[int]
    DISCARDED_FIELD_NUMBER: _ClassVar[int]
    decisions: int
    trained: int
    buffered: int
    not_training: int
    discarded: _containers.ScalarMap[str, int]
    def __init__(self, decisions: _Optional[int] = ..., trained: _Optional[int] = ..., buffered: _Optional[int] = ..., not_training: _Optional[int] = ..., discarded: _Optional[_Mapping[str, int]] = ...) -> None: ...

class Summary(_message.Message):
    __slots__ = ("behavior", "step", "elapsed_s", "scalars")
    class ScalarsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: float
        def __init__(self, key: _Optional[str] = ..., value: _Optional[float] = ...) -> None: ...
    BEHAVIOR_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    ELAPSED_S_FIELD_NUMBER: _ClassVar[int]
    SCALARS_FIELD_NUMBER: _ClassVar[int]
    behavior: str
    step: int
    elapsed_s: float
    scalars: _containers.ScalarMap[str, float]
    def __init__(self, behavior: _Optional[str] = ..., step: _Optional[int] = ..., elapsed_s: _Optional[float] = ..., scalars: _Optional[_Mapping[str, float]] = ...) -> None: ...

class ListWorkersRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class ListWorkersResponse(_message.Message):
    __slots__ = ("workers",)
    WORKERS_FIELD_NUMBER: _ClassVar[int]
    workers: _containers.RepeatedCompositeFieldContainer[WorkerStats]
    def __init__(self, workers: _Optional[_Iterable[_Union[WorkerStats, _Mapping]]] = ...) -> None: ...

class WorkerStats(_message.Message):
    __slots__ = ("name", "host", "connected_s", "restarts", "steps_per_s", "time", "players", "build", "mean_rewards", "lag", "last_error")
    class MeanRewardsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: float
        def __init__(self, key: _Optional[str] = ..., value: _Optional[float] = ...) -> None: ...
    NAME_FIELD_NUMBER: _ClassVar[int]
    HOST_FIELD_NUMBER: _ClassVar[int]
    CONNECTED_S_FIELD_NUMBER: _ClassVar[int]
    RESTARTS_FIELD_NUMBER: _ClassVar[int]
    STEPS_PER_S_FIELD_NUMBER: _ClassVar[int]
    TIME_FIELD_NUMBER: _ClassVar[int]
    PLAYERS_FIELD_NUMBER: _ClassVar[int]
    BUILD_FIELD_NUMBER: _ClassVar[int]
    MEAN_REWARDS_FIELD_NUMBER: _ClassVar[int]
    LAG_FIELD_NUMBER: _ClassVar[int]
    LAST_ERROR_FIELD_NUMBER: _ClassVar[int]
    name: str
    host: str
    connected_s: float
    restarts: int
    steps_per_s: float
    time: WorkerTime
    players: _containers.RepeatedCompositeFieldContainer[PlayerStats]
    build: str
    mean_rewards: _containers.ScalarMap[str, float]
    lag: int
    last_error: str
    def __init__(self, name: _Optional[str] = ..., host: _Optional[str] = ..., connected_s: _Optional[float] = ..., restarts: _Optional[int] = ..., steps_per_s: _Optional[float] = ..., time: _Optional[_Union[WorkerTime, _Mapping]] = ..., players: _Optional[_Iterable[_Union[PlayerStats, _Mapping]]] = ..., build: _Optional[str] = ..., mean_rewards: _Optional[_Mapping[str, float]] = ..., lag: _Optional[int] = ..., last_error: _Optional[str] = ...) -> None: ...

class PlayerStats(_message.Message):
    __slots__ = ("number", "connected", "steps", "steps_per_s", "restarts", "silent_s")
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    CONNECTED_FIELD_NUMBER: _ClassVar[int]
    STEPS_FIELD_NUMBER: _ClassVar[int]
    STEPS_PER_S_FIELD_NUMBER: _ClassVar[int]
    RESTARTS_FIELD_NUMBER: _ClassVar[int]
    SILENT_S_FIELD_NUMBER: _ClassVar[int]
    number: int
    connected: bool
    steps: int
    steps_per_s: float
    restarts: int
    silent_s: float
    def __init__(self, number: _Optional[int] = ..., connected: bool = ..., steps: _Optional[int] = ..., steps_per_s: _Optional[float] = ..., restarts: _Optional[int] = ..., silent_s: _Optional[float] = ...) -> None: ...

class ReadPlayerLogRequest(_message.Message):
    __slots__ = ("worker", "player")
    WORKER_FIELD_NUMBER: _ClassVar[int]
    PLAYER_FIELD_NUMBER: _ClassVar[int]
    worker: str
    player: int
    def __init__(self, worker: _Optional[str] = ..., player: _Optional[int] = ...) -> None: ...

class ReadPlayerLogResponse(_message.Message):
    __slots__ = ("text",)
    TEXT_FIELD_NUMBER: _ClassVar[int]
    text: str
    def __init__(self, text: _Optional[str] = ...) -> None: ...

class GetFramesRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class GetFramesResponse(_message.Message):
    __slots__ = ("frames",)
    FRAMES_FIELD_NUMBER: _ClassVar[int]
    frames: _containers.RepeatedCompositeFieldContainer[Frames]
    def __init__(self, frames: _Optional[_Iterable[_Union[Frames, _Mapping]]] = ...) -> None: ...

class Frames(_message.Message):
    __slots__ = ("behavior", "sensor", "png")
    BEHAVIOR_FIELD_NUMBER: _ClassVar[int]
    SENSOR_FIELD_NUMBER: _ClassVar[int]
    PNG_FIELD_NUMBER: _ClassVar[int]
    behavior: str
    sensor: str
    png: bytes
    def __init__(self, behavior: _Optional[str] = ..., sensor: _Optional[str] = ..., png: _Optional[bytes] = ...) -> None: ...

class RemoveWorkerRequest(_message.Message):
    __slots__ = ("name",)
    NAME_FIELD_NUMBER: _ClassVar[int]
    name: str
    def __init__(self, name: _Optional[str] = ...) -> None: ...

class RemoveWorkerResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class PauseRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class PauseResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class ResumeRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class ResumeResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class CheckpointRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class CheckpointResponse(_message.Message):
    __slots__ = ("steps",)
    class StepsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    STEPS_FIELD_NUMBER: _ClassVar[int]
    steps: _containers.ScalarMap[str, int]
    def __init__(self, steps: _Optional[_Mapping[str, int]] = ...) -> None: ...

class StopRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class StopResponse(_message.Message):
    __slots__ = ("steps",)
    class StepsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    STEPS_FIELD_NUMBER: _ClassVar[int]
    steps: _containers.ScalarMap[str, int]
    def __init__(self, steps: _Optional[_Mapping[str, int]] = ...) -> None: ...

class SetParameterRequest(_message.Message):
    __slots__ = ("name", "value", "unset")
    NAME_FIELD_NUMBER: _ClassVar[int]
    VALUE_FIELD_NUMBER: _ClassVar[int]
    UNSET_FIELD_NUMBER: _ClassVar[int]
    name: str
    value: float
    unset: bool
    def __init__(self, name: _Optional[str] = ..., value: _Optional[float] = ..., unset: bool = ...) -> None: ...

class SetParameterResponse(_message.Message):
    __slots__ = ("outcome", "warning")
    OUTCOME_FIELD_NUMBER: _ClassVar[int]
    WARNING_FIELD_NUMBER: _ClassVar[int]
    outcome: str
    warning: str
    def __init__(self, outcome: _Optional[str] = ..., warning: _Optional[str] = ...) -> None: ...

class AuthenticateRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class AuthenticateResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class DownloadRequest(_message.Message):
    __slots__ = ("whole_run", "best")
    WHOLE_RUN_FIELD_NUMBER: _ClassVar[int]
    BEST_FIELD_NUMBER: _ClassVar[int]
    whole_run: bool
    best: bool
    def __init__(self, whole_run: bool = ..., best: bool = ...) -> None: ...

class DownloadResponse(_message.Message):
    __slots__ = ("path", "data")
    PATH_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    path: str
    data: bytes
    def __init__(self, path: _Optional[str] = ..., data: _Optional[bytes] = ...) -> None: ...
