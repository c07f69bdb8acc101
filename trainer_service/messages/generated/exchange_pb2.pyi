from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Message(_message.Message):
    __slots__ = ("header", "output", "input")
    HEADER_FIELD_NUMBER: _ClassVar[int]
    OUTPUT_FIELD_NUMBER: _ClassVar[int]
    INPUT_FIELD_NUMBER: _ClassVar[int]
    header: Header
    output: Output
    input: Input
    def __init__(self, header: _Optional[_Union[Header, _Mapping]] = ..., output: _Optional[_Union[Output, _Mapping]] = ..., input: _Optional[_Union[Input, _Mapping]] = ...) -> None: ...

class Header(_message.Message):
    __slots__ = ("status", "message")
    STATUS_FIELD_NUMBER: _ClassVar[int]
    MESSAGE_FIELD_NUMBER: _ClassVar[int]
    status: int
    message: str
    def __init__(self, status: _Optional[int] = ..., message: _Optional[str] = ...) -> None: ...

class Output(_message.Message):
    __slots__ = ("step", "introduction")
    STEP_FIELD_NUMBER: _ClassVar[int]
    INTRODUCTION_FIELD_NUMBER: _ClassVar[int]
    step: StepOutput
    introduction: Introduction
    def __init__(self, step: _Optional[_Union[StepOutput, _Mapping]] = ..., introduction: _Optional[_Union[Introduction, _Mapping]] = ...) -> None: ...

class Input(_message.Message):
    __slots__ = ("step", "initialization")
    STEP_FIELD_NUMBER: _ClassVar[int]
    INITIALIZATION_FIELD_NUMBER: _ClassVar[int]
    step: StepInput
    initialization: Initialization
    def __init__(self, step: _Optional[_Union[StepInput, _Mapping]] = ..., initialization: _Optional[_Union[Initialization, _Mapping]] = ...) -> None: ...

class Introduction(_message.Message):
    __slots__ = ("name", "communication_version", "log_path", "brains", "package_version", "capabilities")
    NAME_FIELD_NUMBER: _ClassVar[int]
    COMMUNICATION_VERSION_FIELD_NUMBER: _ClassVar[int]
    LOG_PATH_FIELD_NUMBER: _ClassVar[int]
    BRAINS_FIELD_NUMBER: _ClassVar[int]
    PACKAGE_VERSION_FIELD_NUMBER: _ClassVar[int]
    CAPABILITIES_FIELD_NUMBER: _ClassVar[int]
    name: str
    communication_version: str
    log_path: str
    brains: _containers.RepeatedCompositeFieldContainer[Brain]
    package_version: str
    capabilities: Capabilities
    def __init__(self, name: _Optional[str] = ..., communication_version: _Optional[str] = ..., log_path: _Optional[str] = ..., brains: _Optional[_Iterable[_Union[Brain, _Mapping]]] = ..., package_version: _Optional[str] = ..., capabilities: _Optional[_Union[Capabilities, _Mapping]] = ...) -> None: ...

class Initialization(_message.Message):
    __slots__ = ("seed", "communication_version", "package_version", "capabilities", "num_areas")
    SEED_FIELD_NUMBER: _ClassVar[int]
    COMMUNICATION_VERSION_FIELD_NUMBER: _ClassVar[int]
    PACKAGE_VERSION_FIELD_NUMBER: _ClassVar[int]
    CAPABILITIES_FIELD_NUMBER: _ClassVar[int]
    NUM_AREAS_FIELD_NUMBER: _ClassVar[int]
    seed: int
    communication_version: str
    package_version: str
    capabilities: Capabilities
    num_areas: int
    def __init__(self, seed: _Optional[int] = ..., communication_version: _Optional[str] = ..., package_version: _Optional[str] = ..., capabilities: _Optional[_Union[Capabilities, _Mapping]] = ..., num_areas: _Optional[int] = ...) -> None: ...

class Capabilities(_message.Message):
    __slots__ = ("base", "concatenated_png", "channel_mapping", "hybrid_actions", "training_analytics", "variable_length_observations", "multi_agent_groups")
    BASE_FIELD_NUMBER: _ClassVar[int]
    CONCATENATED_PNG_FIELD_NUMBER: _ClassVar[int]
    CHANNEL_MAPPING_FIELD_NUMBER: _ClassVar[int]
    HYBRID_ACTIONS_FIELD_NUMBER: _ClassVar[int]
    TRAINING_ANALYTICS_FIELD_NUMBER: _ClassVar[int]
    VARIABLE_LENGTH_OBSERVATIONS_FIELD_NUMBER: _ClassVar[int]
    MULTI_AGENT_GROUPS_FIELD_NUMBER: _ClassVar[int]
    base: bool
    concatenated_png: bool
    channel_mapping: bool
    hybrid_actions: bool
    training_analytics: bool
    variable_length_observations: bool
    multi_agent_groups: bool
    def __init__(self, base: bool = ..., concatenated_png: bool = ..., channel_mapping: bool = ..., hybrid_actions: bool = ..., training_analytics: bool = ..., variable_length_observations: bool = ..., multi_agent_groups: bool = ...) -> None: ...

class Brain(_message.Message):
    __slots__ = ("legacy_stacked_vectors", "legacy_action_sizes", "legacy_is_continuous", "name", "is_training", "action_spec")
    LEGACY_STACKED_VECTORS_FIELD_NUMBER: _ClassVar[int]
    LEGACY_ACTION_SIZES_FIELD_NUMBER: _ClassVar[int]
    LEGACY_IS_CONTINUOUS_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    IS_TRAINING_FIELD_NUMBER: _ClassVar[int]
    ACTION_SPEC_FIELD_NUMBER: _ClassVar[int]
    legacy_stacked_vectors: int
    legacy_action_sizes: _containers.RepeatedScalarFieldContainer[int]
    legacy_is_continuous: bool
    name: str
    is_training: bool
    action_spec: ActionSpec
    def __init__(self, legacy_stacked_vectors: _Optional[int] = ..., legacy_action_sizes: _Optional[_Iterable[int]] = ..., legacy_is_continuous: bool = ..., name: _Optional[str] = ..., is_training: bool = ..., action_spec: _Optional[_Union[ActionSpec, _Mapping]] = ...) -> None: ...

class ActionSpec(_message.Message):
    __slots__ = ("continuous_size", "branch_count", "branch_sizes")
    CONTINUOUS_SIZE_FIELD_NUMBER: _ClassVar[int]
    BRANCH_COUNT_FIELD_NUMBER: _ClassVar[int]
    BRANCH_SIZES_FIELD_NUMBER: _ClassVar[int]
    continuous_size: int
    branch_count: int
    branch_sizes: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, continuous_size: _Optional[int] = ..., branch_count: _Optional[int] = ..., branch_sizes: _Optional[_Iterable[int]] = ...) -> None: ...

class StepOutput(_message.Message):
    __slots__ = ("agents", "side_channel")
    class AgentsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: AgentInfos
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[AgentInfos, _Mapping]] = ...) -> None: ...
    AGENTS_FIELD_NUMBER: _ClassVar[int]
    SIDE_CHANNEL_FIELD_NUMBER: _ClassVar[int]
    agents: _containers.MessageMap[str, AgentInfos]
    side_channel: bytes
    def __init__(self, agents: _Optional[_Mapping[str, AgentInfos]] = ..., side_channel: _Optional[bytes] = ...) -> None: ...

class AgentInfos(_message.Message):
    __slots__ = ("infos",)
    INFOS_FIELD_NUMBER: _ClassVar[int]
    infos: _containers.RepeatedCompositeFieldContainer[AgentInfo]
    def __init__(self, infos: _Optional[_Iterable[_Union[AgentInfo, _Mapping]]] = ...) -> None: ...

class AgentInfo(_message.Message):
    __slots__ = ("reward", "done", "max_step_reached", "id", "forbidden_actions", "observations", "group_id", "group_reward")
    REWARD_FIELD_NUMBER: _ClassVar[int]
    DONE_FIELD_NUMBER: _ClassVar[int]
    MAX_STEP_REACHED_FIELD_NUMBER: _ClassVar[int]
    ID_FIELD_NUMBER: _ClassVar[int]
    FORBIDDEN_ACTIONS_FIELD_NUMBER: _ClassVar[int]
    OBSERVATIONS_FIELD_NUMBER: _ClassVar[int]
    GROUP_ID_FIELD_NUMBER: _ClassVar[int]
    GROUP_REWARD_FIELD_NUMBER: _ClassVar[int]
    reward: float
    done: bool
    max_step_reached: bool
    id: int
    forbidden_actions: bytes
    observations: _containers.RepeatedCompositeFieldContainer[Observation]
    group_id: int
    group_reward: float
    def __init__(self, reward: _Optional[float] = ..., done: bool = ..., max_step_reached: bool = ..., id: _Optional[int] = ..., forbidden_actions: _Optional[bytes] = ..., observations: _Optional[_Iterable[_Union[Observation, _Mapping]]] = ..., group_id: _Optional[int] = ..., group_reward: _Optional[float] = ...) -> None: ...

class Observation(_message.Message):
    __slots__ = ("shape", "compression", "compressed", "floats", "channel_mapping", "dimension_properties", "is_goal", "name")
    class Floats(_message.Message):
        __slots__ = ("packed",)
        PACKED_FIELD_NUMBER: _ClassVar[int]
        packed: bytes
        def __init__(self, packed: _Optional[bytes] = ...) -> None: ...
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    COMPRESSION_FIELD_NUMBER: _ClassVar[int]
    COMPRESSED_FIELD_NUMBER: _ClassVar[int]
    FLOATS_FIELD_NUMBER: _ClassVar[int]
    CHANNEL_MAPPING_FIELD_NUMBER: _ClassVar[int]
    DIMENSION_PROPERTIES_FIELD_NUMBER: _ClassVar[int]
    IS_GOAL_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    shape: _containers.RepeatedScalarFieldContainer[int]
    compression: int
    compressed: bytes
    floats: Observation.Floats
    channel_mapping: _containers.RepeatedScalarFieldContainer[int]
    dimension_properties: _containers.RepeatedScalarFieldContainer[int]
    is_goal: bool
    name: str
    def __init__(self, shape: _Optional[_Iterable[int]] = ..., compression: _Optional[int] = ..., compressed: _Optional[bytes] = ..., floats: _Optional[_Union[Observation.Floats, _Mapping]] = ..., channel_mapping: _Optional[_Iterable[int]] = ..., dimension_properties: _Optional[_Iterable[int]] = ..., is_goal: bool = ..., name: _Optional[str] = ...) -> None: ...

class StepInput(_message.Message):
    __slots__ = ("agents", "command", "side_channel")
    class Command(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        STEP: _ClassVar[StepInput.Command]
        RESET: _ClassVar[StepInput.Command]
        QUIT: _ClassVar[StepInput.Command]
    STEP: StepInput.Command
    RESET: StepInput.Command
    QUIT: StepInput.Command
    class AgentsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: AgentActions
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[AgentActions, _Mapping]] = ...) -> None: ...
    AGENTS_FIELD_NUMBER: _ClassVar[int]
    COMMAND_FIELD_NUMBER: _ClassVar[int]
    SIDE_CHANNEL_FIELD_NUMBER: _ClassVar[int]
    agents: _containers.MessageMap[str, AgentActions]
    command: StepInput.Command
    side_channel: bytes
    def __init__(self, agents: _Optional[_Mapping[str, AgentActions]] = ..., command: _Optional[_Union[StepInput.Command, str]] = ..., side_channel: _Optional[bytes] = ...) -> None: ...

class AgentActions(_message.Message):
    __slots__ = ("actions",)
    ACTIONS_FIELD_NUMBER: _ClassVar[int]
    actions: _containers.RepeatedCompositeFieldContainer[AgentAction]
    def __init__(self, actions: _Optional[_Iterable[_Union[AgentAction, _Mapping]]] = ...) -> None: ...

class AgentAction(_message.Message):
    __slots__ = ("legacy", "continuous", "discrete")
    LEGACY_FIELD_NUMBER: _ClassVar[int]
    CONTINUOUS_FIELD_NUMBER: _ClassVar[int]
    DISCRETE_FIELD_NUMBER: _ClassVar[int]
    legacy: bytes
    continuous: bytes
    discrete: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, legacy: _Optional[bytes] = ..., continuous: _Optional[bytes] = ..., discrete: _Optional[_Iterable[int]] = ...) -> None: ...

class DemoHeader(_message.Message):
    __slots__ = ("api_version", "name", "records", "episodes", "mean_reward")
    API_VERSION_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    RECORDS_FIELD_NUMBER: _ClassVar[int]
    EPISODES_FIELD_NUMBER: _ClassVar[int]
    MEAN_REWARD_FIELD_NUMBER: _ClassVar[int]
    api_version: int
    name: str
    records: int
    episodes: int
    mean_reward: float
    def __init__(self, api_version: _Optional[int] = ..., name: _Optional[str] = ..., records: _Optional[int] = ..., episodes: _Optional[int] = ..., mean_reward: _Optional[float] = ...) -> None: ...

class DemoRecord(_message.Message):
    __slots__ = ("info", "action")
    INFO_FIELD_NUMBER: _ClassVar[int]
    ACTION_FIELD_NUMBER: _ClassVar[int]
    info: AgentInfo
    action: AgentAction
    def __init__(self, info: _Optional[_Union[AgentInfo, _Mapping]] = ..., action: _Optional[_Union[AgentAction, _Mapping]] = ...) -> None: ...
