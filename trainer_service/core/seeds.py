"""Many independent seeds from one."""

import zlib

import numpy as np


def derive_seed(*parts: int | str) -> int:
    """Mix numbers and names into a seed that fits Unity's int32.

    Args:
        *parts: Names, and numbers that are not negative. Changing any gives an unrelated seed.
    """
    numbers = [zlib.crc32(part.encode()) if isinstance(part, str) else part for part in parts]
    return int(np.random.SeedSequence(numbers).generate_state(1)[0]) >> 1
