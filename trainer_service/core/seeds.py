"""Derivation of independent seeds from the run's seed."""

import zlib

import numpy as np


def derive_seed(*parts: int | str) -> int:
    """Hash names and non-negative numbers into a seed that fits Unity's int32.

    Changing any part gives an unrelated seed.
    """
    numbers = [zlib.crc32(part.encode()) if isinstance(part, str) else part for part in parts]
    return int(np.random.SeedSequence(numbers).generate_state(1)[0]) >> 1
