import struct

import pytest

from trainer_service.core.errors import ProtocolError
from trainer_service.core.protocol import Aggregation, Engine, PlayerStat, Sampler
from trainer_service.messages import side_channels

ENGINE = bytes.fromhex("2c3451e9 7e4f ea11 b238 784f4387d1f7")
PARAMETERS = bytes.fromhex("1e894c53 0f81 ea11 a9d0 822485860400")
STATS = bytes.fromhex("b7f7d8a1 c8ce f950 b78b d3e165a78520")


def frame(channel, layout, *values):
    payload = struct.pack("<" + layout, *values)
    return channel + struct.pack("<i", len(payload)) + payload


def test_each_engine_setting_has_a_frame_of_its_own():
    assert side_channels.encode_engine(Engine(640, 480, 5, 20.0, -1, 60, 1)) == (
        frame(ENGINE, "iii", 0, 640, 480)
        + frame(ENGINE, "ii", 1, 5)
        + frame(ENGINE, "if", 2, 20.0)
        + frame(ENGINE, "ii", 3, -1)
        + frame(ENGINE, "ii", 4, 60)
    )


@pytest.mark.parametrize(
    ("sampler", "layout", "values"),
    [
        (Sampler("constant", (2.5,)), "if", (0, 2.5)),
        (Sampler("uniform", (1, 2), 7), "iiiff", (1, 7, 0, 1, 2)),
        (Sampler("gaussian", (1, 0.5), 7), "iiiff", (1, 7, 1, 1, 0.5)),
        (Sampler("multirangeuniform", (1, 2, 5, 6), 7), "iiii4f", (1, 7, 2, 4, 1, 2, 5, 6)),
    ],
)
def test_parameters_are_laid_out_as_unity_reads_them(sampler, layout, values):
    expected = frame(PARAMETERS, "i4s" + layout, 4, b"mass", *values)
    assert side_channels.encode_parameters({"mass": sampler}) == expected
    assert side_channels.decode_parameters(expected) == {"mass": sampler}


def test_stats_are_read_past_unknown_channels():
    data = frame(bytes(16), "i", 1) + frame(STATS, "i3sfi", 3, b"a/b", 1.5, 3)
    assert side_channels.decode_stats(data) == [PlayerStat("a/b", 1.5, Aggregation.HISTOGRAM)]


@pytest.mark.parametrize(
    "data",
    [
        STATS,
        STATS + struct.pack("<i", -20),
        STATS + struct.pack("<i", 99),
        frame(STATS, "i", -1),
        frame(STATS, "i1sfi", 1, b"a", 0, 9),
    ],
)
def test_a_malformed_frame_is_refused(data):
    with pytest.raises(ProtocolError):
        side_channels.decode_stats(data)
