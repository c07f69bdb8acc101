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
    __slots__ = ("run_id", "state", "elapsed_s", "workers", "behaviors", "lessons", "history", "cursor")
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
    RUN_ID_FIELD_NUMBER: _ClassVar[int]
    STATE_FIELD_NUMBER: _ClassVar[int]
    ELAPSED_S_FIELD_NUMBER: _ClassVar[int]
    WORKERS_FIELD_NUMBER: _ClassVar[int]
    BEHAVIORS_FIELD_NUMBER: _ClassVar[int]
    LESSONS_FIELD_NUMBER: _ClassVar[int]
    HISTORY_FIELD_NUMBER: _ClassVar[int]
    CURSOR_FIELD_NUMBER: _ClassVar[int]
    run_id: str
    state: str
    elapsed_s: float
    workers: int
    behaviors: _containers.MessageMap[str, BehaviorStats]
    lessons: _containers.ScalarMap[str, int]
    history: _containers.RepeatedCompositeFieldContainer[Summary]
    cursor: int
    def __init__(self, run_id: _Optional[str] = ..., state: _Optional[str] = ..., elapsed_s: _Optional[float] = ..., workers: _Optional[int] = ..., behaviors: _Optional[_Mapping[str, BehaviorStats]] = ..., lessons: _Optional[_Mapping[str, int]] = ..., history: _Optional[_Iterable[_Union[Summary, _Mapping]]] = ..., cursor: _Optional[int] = ...) -> None: ...

class BehaviorStats(_message.Message):
    __slots__ = ("step", "max_steps", "training", "episodes", "mean_reward", "episode_length", "losses", "steps_per_s", "policy_version", "lag", "ledger")
    class LossesEntry(_message.Message):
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
    def __init__(self, step: _Optional[int] = ..., max_steps: _Optional[int] = ..., training: bool = ..., episodes: _Optional[int] = ..., mean_reward: _Optional[float] = ..., episode_length: _Optional[float] = ..., losses: _Optional[_Mapping[str, float]] = ..., steps_per_s: _Optional[float] = ..., policy_version: _Optional[int] = ..., lag: _Optional[float] = ..., ledger: _Optional[_Union[Ledger, _Mapping]] = ...) -> None: ...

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
