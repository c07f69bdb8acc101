"""Writing `.demo` files as Unity's Demonstration Recorder does."""

import io

import numpy as np
from google.protobuf.proto import serialize_length_prefixed

from trainer_service.core.simulation import Actions, Reply
from trainer_service.messages.generated import exchange_pb2 as pb
from workers.scenes.simulation import Simulation
from workers.scenes.unity_client import agent_info


def record(number, continuous=(), discrete=(), legacy=(), sensors=(1,), **info):
    """Make a record whose sensors all read `number`, with the action that led to the record."""
    observations = [
        {"name": f"s{n}", "shape": [n], "floats": {"packed": np.full(n, number, "<f4").tobytes()}}
        for n in sensors
    ]
    return pb.DemoRecord(
        info={"observations": observations, **info}, action=action(continuous, discrete, legacy)
    )


def action(continuous, discrete, legacy=()):
    return pb.AgentAction(
        continuous=np.array(continuous, "<f4").tobytes(),
        discrete=discrete,
        legacy=np.array(legacy, "<f4").tobytes(),
    )


def write_demo(path, records, actions, is_closed=True, **brain):
    # Unity writes the count of records only when it closes the file.
    count = len(records) if is_closed else 0
    header = pb.DemoHeader(api_version=1, name="Expert", records=count)
    if actions is not None:
        brain["action_spec"] = {
            "continuous_size": actions.continuous_size,
            "branch_count": actions.branches,
            "branch_sizes": actions.branch_sizes,
        }
    file = io.BytesIO()
    serialize_length_prefixed(header, file)
    file.seek(33)
    for message in (pb.Brain(name="Agent?team=0", **brain), *records):
        serialize_length_prefixed(message, file)
    stray_tail = header.SerializeToString() if is_closed else b""
    path.write_bytes(file.getvalue() + stray_tail)
    return path


def record_expert(path, scene, expert, episodes):
    """Follow a scene's first agent while `expert` turns all the agents' entries into actions."""
    simulation = Simulation(scene, seed=0)
    records = []
    actions = scene.spec.actions
    tick = simulation.step(Reply(reset=True))
    no_action = action([0] * actions.continuous_size, [0] * actions.branches)
    previous = no_action
    while episodes:
        ((brain, entries),) = tick.decisions.items()
        records.append(pb.DemoRecord(info=agent_info(entries, 0), action=previous))
        chosen = Actions(*expert(entries))
        previous = action(chosen.continuous[0], chosen.discrete[0])
        tick = simulation.step(Reply({brain: chosen}))
        if tick.endings and tick.endings[brain].agent[0] == 0:
            records.append(pb.DemoRecord(info=agent_info(tick.endings[brain], 0), action=previous))
            previous = no_action
            episodes -= 1
    return write_demo(path, records, actions)
