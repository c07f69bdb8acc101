import struct

import numpy as np
import pytest

from trainer_service.config.run import RunSettings
from trainer_service.core.errors import CorralError
from trainer_service.core.fragment import RowKind
from trainer_service.core.protocol import Brain
from trainer_service.core.simulation import Actions, Reply
from trainer_service.core.specs import ActionSpec
from trainer_service.messages.generated import exchange_pb2 as pb
from trainer_service.messages.unity import UnityCodec

KEY = "Car?team=1"
BRAIN = Brain("Car", 1)
HYBRID = {"action_spec": {"continuous_size": 1, "branch_count": 1, "branch_sizes": [3]}}


def info(agent, *readings, shape=None, **fields):
    observations = [
        {"shape": shape or [len(r)], "floats": {"packed": np.array(r, "<f4").tobytes()}}
        for r in readings
    ]
    return pb.AgentInfo(id=agent, observations=observations, **fields)


def request(*infos, brain=HYBRID):
    step = {"agents": {KEY: pb.AgentInfos(infos=infos), "Idle?team=0": pb.AgentInfos()}}
    return pb.Message(output={"step": step, "introduction": {"brains": [{"name": KEY, **brain}]}})


def handshake(version, package=""):
    metadata = {"communication_version": version, "package_version": package}
    codec = UnityCodec()
    hello = {"introduction": metadata}
    return codec, codec.answer_handshake(pb.Message(output=hello), 42, RunSettings().engine)


def nested(number, *parts):
    """Encode a length-delimited field by hand, so that our .proto is not checked against itself."""
    body = b"".join(parts)
    return bytes([number << 3 | 2, len(body)]) + body


def test_unitys_own_encoding_of_an_agent_is_understood():
    floats = nested(4, nested(1, struct.pack("<2f", 0.5, -1)))
    agent = b"".join(
        [
            b"\x3d" + struct.pack("<f", 0.25),  # 7 reward
            b"\x50\x07",  # 10 id
            nested(11, b"\x00\x01\x00"),  # action_mask
            nested(13, nested(1, b"\x02"), floats),  # observations
            b"\x70\x02",  # 14 group_id
            b"\x7d" + struct.pack("<f", 4),  # 15 group_reward
        ]
    )
    step = nested(1, nested(2, nested(1, KEY.encode()), nested(2, nested(1, agent))))
    brain = nested(5, nested(7, KEY.encode()), nested(9, b"\x08\x01\x10\x01", nested(3, b"\x03")))
    tick = UnityCodec().decode(pb.Message.FromString(nested(2, step, nested(2, brain))))
    entries = tick.decisions[BRAIN]
    assert entries.spec.actions == ActionSpec(1, (3,))
    assert entries.observations[0].tolist() == [[0.5, -1]]
    assert entries.action_mask.tolist() == [[True, False, True]]
    scalars = entries.agent, entries.reward, entries.group, entries.group_reward
    assert np.concatenate(scalars).tolist() == [7, 0.25, 2, 4]


def test_actions_are_encoded_as_unity_reads_them():
    codec = UnityCodec()
    codec.decode(request(info(1, [0])))
    reply = codec.encode(Reply({BRAIN: Actions(np.float32([[0.5]]), np.array([[2]]))}))
    action = nested(1, nested(6, struct.pack("<f", 0.5)), nested(7, b"\x02"))
    step = nested(1, nested(1, nested(1, KEY.encode()), nested(2, action)))
    assert reply.SerializeToString() == nested(1, b"\x08\xc8\x01") + nested(3, step)


def test_endings_are_separated_from_decisions_and_keep_their_order():
    tick = UnityCodec().decode(
        request(
            info(5, [1], [2, 3], done=True, max_step_reached=True),
            info(9, [4], [5, 6], forbidden_actions=b"\x01"),
            info(6, [7], [8, 9], done=True),
            info(5, [0], [0, 0]),
        )
    )
    assert tick.endings[BRAIN].kind.tolist() == [RowKind.TRUNCATED, RowKind.TERMINATED]
    assert tick.endings[BRAIN].observations[1].tolist() == [[2, 3], [8, 9]]
    assert tick.decisions[BRAIN].agent.tolist() == [9, 5]
    assert tick.decisions[BRAIN].action_mask.all(), "a mask of the wrong length forbids nothing"


def test_a_reply_without_actions_still_has_a_step():
    assert UnityCodec().encode(Reply()).input.HasField("step")


def test_the_handshake_has_the_fields_that_unity_requires():
    greeting = handshake("1.5.0")[1].input.initialization
    assert (greeting.seed, greeting.communication_version, greeting.num_areas) == (42, "1.5.0", 1)
    assert greeting.capabilities.hybrid_actions


@pytest.mark.parametrize("version", ["0.15.0", "2.0.0", "API-13"])
def test_another_major_version_is_refused(version):
    with pytest.raises(CorralError, match=version):
        handshake(version)


def test_an_old_player_is_served_through_the_deprecated_fields():
    codec, _ = handshake("1.0.0")
    tick = codec.decode(request(info(1, [0]), brain={"legacy_action_sizes": [3, 2]}))
    assert tick.decisions[BRAIN].spec.actions == ActionSpec(0, (3, 2))
    reply = codec.encode(Reply({BRAIN: Actions(np.empty((1, 0)), np.array([[2, 1]]))}))
    assert reply.input.step.agents[KEY].actions[0].legacy == struct.pack("<2f", 2, 1)


@pytest.mark.parametrize(
    ("infos", "message"),
    [
        ([info(1, [0]), info(2, [0, 0])], r"'Car'.* shape \[1\], but .* has 2 floats. All agents"),
        ([info(1, [0]), info(2, [0], [0])], r"has 1 sensor\(s\), another 2"),
        ([info(1, [0], shape=[1, 1, 1, 1])], "not that of a vector, a buffer"),
        ([info(1, [0], shape=[3, 9999, 9999])], "over 16,777,216 values"),
    ],
)
def test_unusable_sensors_are_named(infos, message):
    with pytest.raises(CorralError, match=message):
        UnityCodec().decode(request(*infos))


@pytest.mark.parametrize(
    ("package", "shape"),
    [("1.0.8", (4, 2, 3)), ("2.3.0-exp.3", (4, 2, 3)), ("3.0.0-exp.1", (2, 3, 4))],
)
def test_the_package_version_says_where_the_channels_are_if_the_sensor_does_not(package, shape):
    tick = handshake("1.5.0", package)[0].decode(request(info(1, [0] * 24, shape=[2, 3, 4])))
    assert tick.decisions[BRAIN].spec.observations[0].shape == shape


def test_small_pngs_that_stand_for_gigabytes_are_refused_before_any_is_decoded():
    reading = {"shape": [2048, 2048, 3], "compression": 1, "compressed": b"not even a PNG"}
    agents = [pb.AgentInfo(id=n, observations=[reading]) for n in range(50)]
    with pytest.raises(CorralError, match="over 500 MiB of observations"):
        handshake("1.5.0")[0].decode(request(*agents))


@pytest.mark.parametrize("size", [-1, 2**31 - 1])
def test_an_impossible_branch_is_refused(size):
    brain = {"action_spec": {"branch_count": 1, "branch_sizes": [size]}}
    with pytest.raises(CorralError, match="actions and choices"):
        handshake("1.5.0")[0].decode(request(info(1, [0]), brain=brain))
