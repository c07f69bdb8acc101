import io
import struct
import zlib

import numpy as np
import pytest
from PIL import Image

from trainer_service.core.errors import CorralError
from trainer_service.core.unity_package import UnityPackage
from trainer_service.messages.generated import exchange_pb2 as pb
from trainer_service.messages.sensors import SensorReader

PLANES = np.random.default_rng(0).integers(256, size=(6, 2, 5), dtype=np.uint8)  # 2 high, 5 wide


def png(planes):
    file = io.BytesIO()
    Image.fromarray(planes.transpose(1, 2, 0)).save(file, "PNG")
    return file.getvalue()


ONE = png(PLANES[:3])
TWO = png(PLANES[:3]) + png(PLANES[3:])


def read(shape, properties=(1, 2, 2), order=None, package="", **fields):
    reading = pb.Observation(shape=shape, dimension_properties=properties, **fields)
    reading.compression = int(reading.HasField("compressed"))
    reader = SensorReader(reading, UnityPackage(package, order))
    first, second = reader.read([reading, reading])
    assert (first == second).all()
    assert (first.shape, first.dtype) == (reader.spec.shape, reader.spec.dtype)
    return first


def grey(planes):
    return planes.mean(axis=0).round()


@pytest.mark.parametrize(
    ("files", "mapping", "expected"),
    [
        (ONE, [], PLANES[:3]),
        (ONE, [], [grey(PLANES[:3])]),
        (TWO, [], PLANES[:5]),
        (TWO, [0, 1, 2, 3, -1, -1], PLANES[:4]),
        (TWO, [0, 0, 0, 1, 1, 1], [grey(PLANES[:3]), grey(PLANES[3:])]),
        (TWO, [0, 1, -1, 2, 3, -1], PLANES[[0, 1, 3, 4]]),
    ],
    ids=["colour", "grey", "concatenated", "padded", "stacked grey", "stacked grid"],
)
def test_png_files_are_joined_and_mapped_to_channels(files, mapping, expected):
    channels = len(expected)
    fields = {"compressed": files, "channel_mapping": mapping}
    np.testing.assert_array_equal(read([channels, 2, 5], **fields), expected)
    for old_properties in ([2, 2, 1], []):
        np.testing.assert_array_equal(read([2, 5, channels], old_properties, **fields), expected)


def test_uncompressed_pixels_are_interleaved_whatever_the_shape_says_unless_switched():
    floats = {"packed": struct.pack("<6f", 1, 2, 3, 10, 20, 30)}  # two pixels of red, green, blue
    expected = [[[1, 10]], [[2, 20]], [[3, 30]]]
    assert read([3, 1, 2], floats=floats).tolist() == expected
    assert read([1, 2, 3], [2, 2, 1], floats=floats).tolist() == expected
    assert read([3, 1, 2], order="chw", floats=floats).tolist() == [[[1, 2]], [[3, 10]], [[20, 30]]]


def test_a_buffer_has_a_row_for_each_entity():
    floats = {"packed": struct.pack("<6f", *range(6))}
    assert read([3, 2], [4, 1], floats=floats).tolist() == [[0, 1], [2, 3], [4, 5]]


@pytest.mark.parametrize(
    ("package", "is_planar"),
    [
        *[("", False), ("3.0.0-exp.1", False), ("4.0.0", False), ("4.0.0-exp.2", False)],
        *[("4.0.1", True), ("4.1.0-pre.1", True), ("4.0.10", True), ("10.0.0", True)],
    ],
)
def test_the_package_version_decides_the_order_of_uncompressed_pixels(package, is_planar):
    floats = {"packed": struct.pack("<6f", *range(6))}
    assert (read([3, 1, 2], package=package, floats=floats)[0, 0, 1] == 1) == is_planar
    assert read([3, 1, 2], order="hwc", package=package, floats=floats)[0, 0, 1] == 3


@pytest.mark.parametrize(
    ("shape", "properties", "is_table"),
    [
        *[([3, 2], [4, 1], False), ([3, 2], [1, 1], True), ([3, 2], [], True)],
        *[([3, 2], [1, 4], True), ([3, 2], [2, 2], True), ([3, 2, 1], [1, 1, 1], True)],
        *[([3, 2, 1], [], False), ([3, 2, 1], [0, 0, 0], False), ([6], [1], False)],
    ],
)
def test_what_is_no_vector_buffer_or_image_is_a_table(shape, properties, is_table):
    reading = pb.Observation(shape=shape, dimension_properties=properties)
    assert SensorReader(reading, UnityPackage("3.0.0")).spec.is_table == is_table


@pytest.mark.parametrize("files_when_empty", [1, 2], ids=["up to 4.0.3", "from 4.1.0"])
@pytest.mark.parametrize("empty", [0, 1, 2])
def test_the_empty_slots_of_a_stacked_grid_are_zeros(files_when_empty, empty):
    files = png(0 * PLANES[:3]) * files_when_empty * empty + TWO * (3 - empty)
    mapping = [c for slot in range(3) for c in (*range(5 * slot, 5 * slot + 5), -1)]
    expected = np.concatenate([0 * PLANES[:5]] * empty + [PLANES[:5]] * (3 - empty))
    found = read([15, 2, 5], compressed=files, channel_mapping=mapping)
    np.testing.assert_array_equal(found, expected)


RED = PLANES[:3] * np.array([1, 0, 0], np.uint8)[:, None, None]


@pytest.mark.parametrize(
    ("name", "is_grid"),
    [
        ("GridSensor-OneHot", True),
        ("Heights", True),
        ("Camp-OneHot", True),
        ("CameraSensor", False),
    ],
)
def test_a_grid_of_one_channel_is_its_red_plane_and_a_grey_camera_the_mean(name, is_grid):
    expected = RED[0] if is_grid else grey(RED)
    np.testing.assert_array_equal(read([1, 2, 5], name=name, compressed=png(RED)), [expected])
    stacked = read([2, 2, 5], name=name, compressed=png(RED) * 2, channel_mapping=[0] * 3 + [1] * 3)
    np.testing.assert_array_equal(stacked, [expected] * 2)


def test_a_sensor_that_has_shown_colour_stays_a_camera_when_it_sees_only_red():
    colour, red = (
        pb.Observation(name="Eye", shape=[2, 5, 1], compression=1, compressed=files)
        for files in (ONE, png(RED))
    )
    found = SensorReader(colour, UnityPackage()).read([colour, red])
    np.testing.assert_array_equal(found[:, 0], [grey(PLANES[:3]), grey(RED)])


def png_with_false_size(side):
    header = b"IHDR" + struct.pack(">2I", side, side) + ONE[24:29]
    return ONE[:12] + header + struct.pack(">I", zlib.crc32(header)) + ONE[33:]


@pytest.mark.parametrize(
    ("channels", "fields", "message"),
    [
        (4, {"compressed": ONE}, r"1 PNG file\(s\) instead of 2"),
        (3, {"compressed": ONE[:50]}, "a damaged PNG"),
        (3, {"compressed": png_with_false_size(5000)}, "5000 wide"),
        (3, {"compressed": png_with_false_size(10**6)}, "a damaged PNG"),
        (3, {"compressed": ONE, "channel_mapping": [0, 1, 7]}, "channel mapping"),
        (6, {"compressed": ONE, "channel_mapping": range(6)}, r"1 PNG file\(s\) instead of 2"),
        (3, {"compressed": png(PLANES[:3].transpose(0, 2, 1))}, "not square. Give its Grid Size"),
    ],
)
def test_an_image_that_contradicts_its_shape_is_refused(channels, fields, message):
    with pytest.raises(CorralError, match=f"'Eye' .*{message}"):
        read([channels, 2, 5], name="Eye", **fields)
