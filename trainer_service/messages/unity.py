"""The trainer's side of the ML-Agents protocol: decoding ticks and encoding replies."""

from itertools import filterfalse
from operator import attrgetter

import numpy as np

from trainer_service import __version__
from trainer_service.core.errors import CorralError, ProtocolError
from trainer_service.core.protocol import Brain, Engine
from trainer_service.core.simulation import Reply, Tick
from trainer_service.core.specs import ActionSpec
from trainer_service.core.unity_package import UnityPackage
from trainer_service.messages import side_channels
from trainer_service.messages.agents import AgentReader, action_spec
from trainer_service.messages.generated import exchange_pb2 as pb

COMMUNICATION_VERSION = "1.5.0"
STATUS_OK = 200
STATUS_CLOSING = 400
# Analytics would only feed Unity's telemetry.
CAPABILITIES = pb.Capabilities(
    base=True,
    concatenated_png=True,
    channel_mapping=True,
    hybrid_actions=True,
    variable_length_observations=True,
    multi_agent_groups=True,
)

MAX_DECODED_BYTES = 500 << 20  # A few bytes of PNG can stand for a very large image.

_is_done = attrgetter("done")


def closing_message() -> pb.Message:
    """Make the message with which either side ends the exchange."""
    return pb.Message(header=pb.Header(status=STATUS_CLOSING))


class UnityCodec:
    """The codec for one player's connection. It has state, as a player describes a brain once."""

    def __init__(self) -> None:
        self._package = UnityPackage()
        self._actions: dict[str, ActionSpec] = {}  # by Unity's key, `Name?team=0`
        self._brains: dict[str, tuple[Brain, AgentReader]] = {}
        self._keys: dict[Brain, str] = {}
        self._reads_legacy_actions = False

    def answer_handshake(self, request: pb.Message, seed: int, engine: Engine) -> pb.Message:
        """Answer the player's handshake.

        Args:
            seed: Seeds UnityEngine.Random.
            engine: Gives the number of training areas, and may override the image order.

        Raises:
            CorralError: The player uses another major version of the protocol.
        """
        intro = request.output.introduction
        major, _, rest = intro.communication_version.partition(".")
        minor = rest.partition(".")[0]
        if major != COMMUNICATION_VERSION.partition(".")[0]:
            raise CorralError(
                f"The player speaks version {intro.communication_version!r} of the ML-Agents "
                f"protocol, and corral speaks {COMMUNICATION_VERSION}. "
                "Build the player with com.unity.ml-agents 2.0 or newer."
            )
        self._reads_legacy_actions = minor in ("0", "1", "2")
        self._package = UnityPackage(intro.package_version, engine.uncompressed_image_order)
        initialization = pb.Initialization(
            seed=seed,
            communication_version=COMMUNICATION_VERSION,
            package_version=__version__,
            capabilities=CAPABILITIES,
            num_areas=engine.num_areas,
        )
        return pb.Message(
            header=pb.Header(status=STATUS_OK), input=pb.Input(initialization=initialization)
        )

    def decode(self, request: pb.Message) -> Tick:
        """Decode a request that follows the handshake.

        Raises:
            CorralError: The request contradicts an earlier one, or has an unusable sensor.
        """
        for described in request.output.introduction.brains:
            self._actions[described.name] = action_spec(described)
        endings = {}
        decisions = {}
        size = 0
        # Sorted, because the order of a protobuf map changes from run to run.
        for key, agents in sorted(request.output.step.agents.items()):
            infos = agents.infos[:]
            if not infos:
                continue
            brain, reader = self._brains.get(key) or self._register_brain(key, infos[0])
            size += len(infos) * reader.row_bytes
            if size > MAX_DECODED_BYTES:
                raise ProtocolError(
                    f"One message holds over {MAX_DECODED_BYTES >> 20} MiB of observations."
                )
            if any(map(_is_done, infos)):
                endings[brain] = reader.read(list(filter(_is_done, infos)))
                infos = list(filterfalse(_is_done, infos))
            if infos:
                decisions[brain] = reader.read(infos)
        stats = side_channels.decode_stats(request.output.step.side_channel)
        return Tick(endings, decisions, stats)

    def encode(self, reply: Reply, engine: Engine | None = None) -> pb.Message:
        """Encode the response to a tick. A player needs the `engine` settings only once."""
        message = pb.Message()
        message.header.status = STATUS_OK
        step = message.input.step
        step.SetInParent()  # Unity loses sync if the step field is missing, even an empty one.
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

    def _register_brain(self, key: str, first: pb.AgentInfo) -> tuple[Brain, AgentReader]:
        if key not in self._actions:
            raise ProtocolError(f"The player sent agents of {key!r} without describing them.")
        name, _, team = key.partition("?team=")
        try:
            brain = Brain(name, int(np.int32(int(team or 0))))
        except (ValueError, OverflowError):
            raise ProtocolError(f"The team of {key!r} is not a 32-bit number.") from None
        self._keys[brain] = key
        reader = AgentReader(name, self._actions[key], first, self._package)
        self._brains[key] = (brain, reader)
        return brain, reader
