"""Plays a simulation over Unity's protocol, as a Unity build would."""

import io
from collections.abc import Callable
from contextlib import suppress

import grpc
import numpy as np
from PIL import Image

from trainer_service.core.arrays import Array
from trainer_service.core.errors import CorralError
from trainer_service.core.fragment import RowKind
from trainer_service.core.protocol import Brain
from trainer_service.core.simulation import Actions, AgentSteps, Reply, SyncEnvironment, Tick
from trainer_service.core.specs import ObservationSpec
from trainer_service.messages import side_channels
from trainer_service.messages.generated import exchange_pb2 as pb
from trainer_service.messages.sensors import CHANNELS_FIRST, PLAIN, PNG, VARIABLE_SIZE
from trainer_service.messages.unity import (
    CAPABILITIES,
    COMMUNICATION_VERSION,
    STATUS_OK,
    closing_message,
)
from trainer_service.transport.address import LOOPBACK, Address
from trainer_service.transport.endpoints import LearnerEndpoint, exchange_stub, open_channel

PACKAGE_VERSION = "3.0.0"
"""The version of com.unity.ml-agents that this client imitates."""

_CLOSE_TIMEOUT_S = 2.0


def play(build: Callable[[int, int], SyncEnvironment], port: int) -> None:
    """Play until the trainer says stop. On Ctrl-C, tell the trainer, as the Editor does.

    Args:
        build: Makes the simulation from the trainer's seed and number of areas.
        port: The trainer's port on this machine.

    Raises:
        CorralError: No trainer listens on the port, or the trainer went away.
    """
    with open_channel(LearnerEndpoint(Address(LOOPBACK, port)), keepalive=False) as channel:
        exchange = exchange_stub(channel)
        try:
            _run_protocol(build, exchange)
        except grpc.RpcError as error:
            raise CorralError(f"No trainer answers on port {port} ({error.code().name}).") from None
        except KeyboardInterrupt:
            with suppress(grpc.RpcError):
                exchange(closing_message(), timeout=_CLOSE_TIMEOUT_S)


def _run_protocol(
    build: Callable[[int, int], SyncEnvironment], exchange: Callable[[pb.Message], pb.Message]
) -> None:
    header = pb.Header(status=STATUS_OK)
    introduction = pb.Introduction(
        name="AcademySingleton",
        communication_version=COMMUNICATION_VERSION,
        package_version=PACKAGE_VERSION,
        capabilities=CAPABILITIES,
    )
    greeting = exchange(pb.Message(header=header, output=pb.Output(introduction=introduction)))
    initialization = greeting.input.initialization
    simulation = build(initialization.seed, initialization.num_areas)
    brains: dict[str, Brain] = {}  # those introduced so far, by Unity's key
    response = exchange(pb.Message(header=header))
    while response.header.status == STATUS_OK and response.input.step.command != pb.StepInput.QUIT:
        tick = simulation.step(decode_reply(response.input.step, brains))
        response = exchange(pb.Message(header=header, output=encode_tick(tick, brains)))


def decode_reply(step: pb.StepInput, brains: dict[str, Brain]) -> Reply:
    actions = {
        brains[key]: Actions(
            np.array([np.frombuffer(action.continuous, "<f4") for action in agents.actions]),
            np.array([action.discrete for action in agents.actions], np.int32),
        )
        for key, agents in step.agents.items()
    }
    parameters = side_channels.decode_parameters(step.side_channel)
    is_first = not brains
    return Reply(actions, parameters, reset=is_first or step.command == pb.StepInput.RESET)


def encode_tick(tick: Tick, brains: dict[str, Brain]) -> pb.Output:
    output = pb.Output(step=pb.StepOutput(side_channel=side_channels.encode_stats(tick.stats)))
    for brain, steps in (*tick.endings.items(), *tick.decisions.items()):
        key = f"{brain.behavior}?team={brain.team}"
        if key not in brains:
            brains[key] = brain
            actions = steps.spec.actions
            spec = pb.ActionSpec(
                continuous_size=actions.continuous_size,
                branch_count=actions.branches,
                branch_sizes=actions.branch_sizes,
            )
            output.introduction.brains.add(name=key, is_training=True, action_spec=spec)
        output.step.agents[key].infos.extend(agent_info(steps, row) for row in range(len(steps)))
    return output


def agent_info(steps: AgentSteps, row: int) -> pb.AgentInfo:
    """Encode one row of `steps` as Unity would."""
    kind = int(steps.kind[row])
    sensors = zip(steps.spec.observations, steps.observations, strict=True)
    return pb.AgentInfo(
        id=steps.agent[row],
        reward=steps.reward[row],
        done=kind != RowKind.DECISION,
        max_step_reached=kind == RowKind.TRUNCATED,
        forbidden_actions=(~steps.action_mask[row]).tobytes(),
        group_id=steps.group[row],
        group_reward=steps.group_reward[row],
        observations=(_observation(sensor, readings[row]) for sensor, readings in sensors),
    )


def _observation(sensor: ObservationSpec, reading: Array) -> pb.Observation:
    message = pb.Observation(name=sensor.name, shape=sensor.shape, is_goal=sensor.is_goal)
    if sensor.is_table:
        message.dimension_properties[:] = [PLAIN] * reading.ndim
    elif sensor.is_image:
        message.dimension_properties[:] = CHANNELS_FIRST
    elif reading.ndim > 1:
        message.dimension_properties[:] = [VARIABLE_SIZE, PLAIN]
    if reading.ndim == 3:
        reading = reading.transpose(1, 2, 0)  # Package 3.0.0 sends HWC, whatever the shape says.
    if sensor.is_8_bit:  # The scenes' cameras all have three colours.
        file = io.BytesIO()
        Image.fromarray(reading).save(file, "PNG", compress_level=1)
        message.compression = PNG
        message.compressed = file.getvalue()
    else:
        message.floats.packed = reading.tobytes()
    return message
