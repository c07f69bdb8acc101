"""Unity's messages, from the trainer's side."""

from collections.abc import Sequence
from importlib.metadata import version
from itertools import filterfalse
from operator import attrgetter

import numpy as np

from trainer_service.core.arrays import Bools, Floats
from trainer_service.core.conversation import Engine
from trainer_service.core.errors import CorralError, NotSupportedError, ProtocolError
from trainer_service.core.fragment import RowKind
from trainer_service.core.simulation import Brain, Entries, Reply, Tick
from trainer_service.core.specs import ActionSpec, BehaviorSpec, ObservationSpec
from trainer_service.messages import side_channels
from trainer_service.messages.generated import exchange_pb2 as pb

COMMUNICATION_VERSION = "1.5.0"
CARRY_ON, CLOSING = 200, 400
# Analytics would only feed Unity's telemetry.
CAPABILITIES = pb.Capabilities(
    base=True,
    concatenated_png=True,
    channel_mapping=True,
    hybrid_actions=True,
    variable_length_observations=True,
    multi_agent_groups=True,
)

# These read every agent of every message, so they keep the loop over agents out of Python.
_SCALAR_TYPES = {"id": "<i4", "reward": "<f4", "group_id": "<i4", "group_reward": "<f4"}
_SCALARS, _scalars = np.dtype(list(_SCALAR_TYPES.items())), attrgetter(*_SCALAR_TYPES)
_is_done = attrgetter("done")
_ENDINGS = {False: RowKind.TERMINATED, True: RowKind.TRUNCATED}


def closing_message() -> pb.Message:
    """Make the message with which either side ends the exchange."""
    return pb.Message(header=pb.Header(status=CLOSING))


class UnityCodec:
    """Translates the exchange with one player, which describes each brain only once."""

    def __init__(self) -> None:
        """Start before the handshake."""
        self._actions: dict[str, ActionSpec] = {}  # by Unity's key, `Name?team=0`
        self._brains: dict[str, tuple[Brain, BehaviorSpec]] = {}
        self._keys: dict[Brain, str] = {}
        self._reads_legacy_actions = False

    def greet(self, request: pb.Message, seed: int, engine: Engine) -> pb.Message:
        """Answer the player's first call.

        Args:
            request: Its introduction.
            seed: For UnityEngine.Random.
            engine: Gives the number of training areas.

        Raises:
            CorralError: The player speaks another major version of the protocol.
        """
        about = request.output.introduction
        major, minor, *_ = (*about.communication_version.split("."), "")
        if major != COMMUNICATION_VERSION.split(".")[0]:
            raise CorralError(
                f"The player speaks version {about.communication_version!r} of the ML-Agents "
                f"protocol, and corral speaks {COMMUNICATION_VERSION}. "
                "Build it with com.unity.ml-agents 1.0 or newer."
            )
        self._reads_legacy_actions = minor in ("0", "1", "2")
        initialization = pb.Initialization(
            seed=seed,
            communication_version=COMMUNICATION_VERSION,
            package_version=version("corral"),
            capabilities=CAPABILITIES,
            num_areas=engine.num_areas,
        )
        return pb.Message(
            header=pb.Header(status=CARRY_ON), input=pb.Input(initialization=initialization)
        )

    def decode(self, request: pb.Message) -> Tick:
        """Read a call that follows the handshake.

        Args:
            request: The player's message.

        Raises:
            CorralError: It contradicts what the player said before, or holds a sensor of an
                unsupported kind.
        """
        for described in request.output.introduction.brains:
            self._actions[described.name] = _action_spec(described)
        endings, decisions = {}, {}
        # Sorted, because the order of a protobuf map changes from run to run.
        for key, agents in sorted(request.output.step.agents.items()):
            if not (infos := agents.infos[:]):
                continue
            brain, spec = self._brains.get(key) or self._meet(key, infos[0])
            if any(map(_is_done, infos)):
                endings[brain] = _entries(spec, list(filter(_is_done, infos)), are_endings=True)
                infos = list(filterfalse(_is_done, infos))
            if infos:
                decisions[brain] = _entries(spec, infos, are_endings=False)
        return Tick(
            endings, decisions, side_channels.decode_stats(request.output.step.side_channel)
        )

    def encode(self, reply: Reply, engine: Engine | None = None) -> pb.Message:
        """Answer any call but the first.

        Args:
            reply: Actions and parameters.
            engine: Settings to send along, which a player needs once.
        """
        message = pb.Message()
        message.header.status = CARRY_ON
        step = message.input.step
        step.SetInParent()  # Unity falls out of step if even an empty one is missing.
        if reply.reset:
            step.command = pb.StepInput.RESET
        if engine is not None:
            step.side_channel = side_channels.encode_engine(engine)
        if reply.parameters:
            step.side_channel += side_channels.encode_parameters(reply.parameters)
        for brain, (continuous, discrete) in reply.actions.items():
            add = step.agents[self._keys[brain]].actions.add
            if self._reads_legacy_actions:
                for joined in np.hstack([continuous, discrete]).astype("<f4"):
                    add(legacy=joined.tobytes())
            else:
                for values, choices in zip(continuous, discrete.tolist(), strict=True):
                    add(continuous=values.tobytes(), discrete=choices)
        return message

    def _meet(self, key: str, first: pb.AgentInfo) -> tuple[Brain, BehaviorSpec]:
        """Learn a brain's sensors from its first agent."""
        if key not in self._actions:
            raise ProtocolError(f"The player sent agents of {key!r} without describing it.")
        name, _, team = key.partition("?team=")
        try:
            brain = Brain(name, int(team or 0))
        except ValueError:
            raise ProtocolError(f"The team of {key!r} is not a number.") from None
        sensors = tuple(_observation_spec(name, reading) for reading in first.observations)
        self._keys[brain] = key
        self._brains[key] = brain, BehaviorSpec(name, sensors, self._actions[key])
        return self._brains[key]


def _action_spec(brain: pb.Brain) -> ActionSpec:
    spec = brain.action_spec
    if spec.continuous_size or spec.branch_count:
        return ActionSpec(spec.continuous_size, tuple(spec.branch_sizes))
    if brain.legacy_is_continuous:
        return ActionSpec(continuous_size=sum(brain.legacy_action_sizes[:1]))
    return ActionSpec(branch_sizes=tuple(brain.legacy_action_sizes))


def _observation_spec(behavior: str, reading: pb.Observation) -> ObservationSpec:
    if len(reading.shape) != 1:
        kind = "buffer" if len(reading.shape) == 2 else "camera or grid"
        raise NotSupportedError(
            f"The sensor {reading.name!r} of {behavior!r}, a {kind} sensor "
            f"of shape {list(reading.shape)},"
        )
    return ObservationSpec(reading.name, tuple(reading.shape), reading.is_goal)


def _entries(spec: BehaviorSpec, infos: Sequence[pb.AgentInfo], *, are_endings: bool) -> Entries:
    scalars = np.fromiter(map(_scalars, infos), _SCALARS, len(infos))
    if are_endings:
        kind = np.array([_ENDINGS[info.max_step_reached] for info in infos], np.uint8)
    else:
        kind = np.zeros(len(infos), np.uint8)  # RowKind.DECISION
    return Entries(
        spec,
        agent=scalars["id"],
        kind=kind,
        observations=_observations(spec, infos),
        action_mask=_action_mask(spec.actions, infos),
        reward=scalars["reward"],
        group_reward=scalars["group_reward"],
        group=scalars["group_id"],
    )


def _observations(spec: BehaviorSpec, infos: Sequence[pb.AgentInfo]) -> tuple[Floats, ...]:
    # Slicing a repeated field is much faster than iterating over it.
    readings = [reading.floats.packed for info in infos for reading in info.observations[:]]
    sizes = [4 * sensor.shape[0] for sensor in spec.observations]
    if list(map(len, readings)) != sizes * len(infos):
        found = {tuple(len(r.floats.packed) // 4 for r in info.observations) for info in infos}
        raise CorralError(
            f"The agents of {spec.name!r} began with {spec.describe()}, but now have sensors of "
            f"{' and '.join(str(list(each)) for each in sorted(found))} floats. "
            "Agents that share a Behavior Name must have the same sensors."
        )
    return tuple(
        np.frombuffer(b"".join(readings[i :: len(sizes)]), "<f4").reshape(len(infos), size // 4)
        for i, size in enumerate(sizes)
    )


def _action_mask(actions: ActionSpec, infos: Sequence[pb.AgentInfo]) -> Bools:
    """Turn Unity's "forbidden" into "allowed". A mask of the wrong length forbids nothing."""
    if (size := actions.choices) == 0:
        return np.empty((len(infos), 0), bool)
    masks = (info.forbidden_actions for info in infos)
    forbidden = b"".join(mask if len(mask) == size else bytes(size) for mask in masks)
    allowed: Bools = np.frombuffer(forbidden, np.uint8) == 0
    return allowed.reshape(len(infos), size)
