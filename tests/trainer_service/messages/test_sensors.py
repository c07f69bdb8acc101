import io
import struct
import zlib

import numpy as np
import pytest
from PIL import Image

from trainer_service.core.errors import CorralError
from trainer_service.messages.generated import exchange_pb2 as pb
from trainer_service.messages.sensors import ImageConventions, SensorReader

PLANES = np.random.default_rng(0).integers(256, size=(6, 2, 5), dtype=np.uint8)  # 2 high, 5 wide


def png(planes):
    file = io.BytesIO()
    Image.fromarray(planes.transpose(1, 2, 0)).save(file, "PNG")
    return file.getvalue()


ONE, TWO = png(PLANES[:3]), png(PLANES[:3]) + png(PLANES[3:])


def read(shape, properties=(1, 2, 2), order="hwc", **fields):
    reading = pb.Observation(shape=shape, dimension_properties=properties, **fields)
    reading.compression = int(reading.HasField("compressed"))
    reader = SensorReader(reading, ImageConventions(order=order))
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
    channels, fields = len(expected), {"compressed": files, "channel_mapping": mapping}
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


def claiming(side):
    header = b"IHDR" + struct.pack(">2I", side, side) + ONE[24:29]
    return ONE[:12] + header + struct.pack(">I", zlib.crc32(header)) + ONE[33:]


@pytest.mark.parametrize(
    ("channels", "fields", "message"),
    [
        (4, {"compressed": ONE}, r"1 PNG file\(s\) instead of 2"),
        (3, {"compressed": ONE[:50]}, "a damaged PNG"),
        (3, {"compressed": claiming(5000)}, "5000 wide"),
        (3, {"compressed": claiming(10**6)}, "a damaged PNG"),
        (3, {"compressed": ONE, "channel_mapping": [0, 1, 7]}, "channel mapping"),
    ],
)
def test_an_image_that_belies_its_shape_is_refused(channels, fields, message):
    with pytest.raises(CorralError, match=f"'Eye' .*{message}"):
        read([channels, 2, 5], name="Eye", **fields)
