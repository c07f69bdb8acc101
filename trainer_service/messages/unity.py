"""Unity's messages, from the trainer's side."""

from importlib.metadata import version
from itertools import filterfalse
from operator import attrgetter

import numpy as np

from trainer_service.core.errors import CorralError, ProtocolError
from trainer_service.core.protocol import Brain, Engine
from trainer_service.core.simulation import Reply, Tick
from trainer_service.core.specs import ActionSpec
from trainer_service.core.unity_package import UnityPackage
from trainer_service.messages import side_channels
from trainer_service.messages.agents import AgentReader, action_spec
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

MAX_DECODED_BYTES = 500 << 20  # A few bytes of PNG can stand for a very large image.

_is_done = attrgetter("done")


def closing_message() -> pb.Message:
    """Make the message with which either side ends the exchange."""
    return pb.Message(header=pb.Header(status=CLOSING))


class UnityCodec:
    """Translates the exchange with one player, which describes each brain only once."""

    def __init__(self) -> None:
        """Start before the handshake."""
        self._package = UnityPackage()
        self._actions: dict[str, ActionSpec] = {}  # by Unity's key, `Name?team=0`
        self._brains: dict[str, tuple[Brain, AgentReader]] = {}
        self._keys: dict[Brain, str] = {}
        self._reads_legacy_actions = False

    def greet(self, request: pb.Message, seed: int, engine: Engine) -> pb.Message:
        """Answer the player's first call.

        Args:
            request: Its introduction.
            seed: For UnityEngine.Random.
            engine: Gives the number of training areas, and may override the order of images.

        Raises:
            CorralError: The player speaks another major version of the protocol.
        """
        intro = request.output.introduction
        major, minor, *_ = (*intro.communication_version.split("."), "")
        if major != COMMUNICATION_VERSION.split(".")[0]:
            raise CorralError(
                f"The player speaks version {intro.communication_version!r} of the ML-Agents "
                f"protocol, and corral speaks {COMMUNICATION_VERSION}. "
                "Build it with com.unity.ml-agents 2.0 or newer."
            )
        self._reads_legacy_actions = minor in ("0", "1", "2")
        self._package = UnityPackage(intro.package_version, engine.uncompressed_image_order)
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
            CorralError: It contradicts what the player said before, or has an unusable sensor.
        """
        for described in request.output.introduction.brains:
            self._actions[described.name] = action_spec(described)
        endings, decisions, size = {}, {}, 0
        # Sorted, because the order of a protobuf map changes from run to run.
        for key, agents in sorted(request.output.step.agents.items()):
            if not (infos := agents.infos[:]):
                continue
            brain, reader = self._brains.get(key) or self._meet(key, infos[0])
            if (size := size + len(infos) * reader.row_bytes) > MAX_DECODED_BYTES:
                raise ProtocolError(
                    f"One message holds over {MAX_DECODED_BYTES >> 20} MiB of observations."
                )
            if any(map(_is_done, infos)):
                endings[brain] = reader.read(list(filter(_is_done, infos)))
                infos = list(filterfalse(_is_done, infos))
            if infos:
                decisions[brain] = reader.read(infos)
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

    def _meet(self, key: str, first: pb.AgentInfo) -> tuple[Brain, AgentReader]:
        if key not in self._actions:
            raise ProtocolError(f"The player sent agents of {key!r} without describing it.")
        name, _, team = key.partition("?team=")
        try:
            brain = Brain(name, int(np.int32(int(team or 0))))
        except (ValueError, OverflowError):
            raise ProtocolError(f"The team of {key!r} is not a 32-bit number.") from None
        self._keys[brain] = key
        self._brains[key] = brain, AgentReader(name, self._actions[key], first, self._package)
        return self._brains[key]
