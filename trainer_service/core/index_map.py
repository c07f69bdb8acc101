"""Mapping the positions of a resized axis to the positions that they had before."""

from collections.abc import Collection, Iterable
from typing import NamedTuple

import numpy as np

from trainer_service.core.arrays import Array, Ints

NEW = -1


class IndexMap(NamedTuple):
    """Maps an axis as it is now to the axis as it was.

    Attributes:
        sources: The old index of each position, or `NEW`.
    """

    sources: Ints
    old_size: int

    @classmethod
    def resized(
        cls, old_size: int, size: int, changed: Collection[int] | None = None
    ) -> "IndexMap":
        """Map an axis that has grown or shrunk, by default at its end.

        Args:
            changed: The added positions as they are now, or the removed ones as they were.
        """
        shorter, longer = sorted((old_size, size))
        kept = np.setdiff1d(np.arange(longer), list(changed or range(shorter, longer)))
        if size <= old_size:
            return cls(kept, old_size)
        sources = np.full(size, NEW)
        sources[kept] = np.arange(old_size)
        return cls(sources, old_size)

    @classmethod
    def same(cls, size: int) -> "IndexMap":
        return cls.resized(size, size)

    @classmethod
    def joined(cls, parts: Iterable["IndexMap"]) -> "IndexMap":
        """Map the concatenation of several axes, whose order has not changed."""
        sources = [np.zeros(0, int)]
        old_size = 0
        for part in parts:
            sources.append(part.shifted(old_size))
            old_size += part.old_size
        return cls(np.concatenate(sources), old_size)

    def apply(self, values: Array, if_new: float) -> Array:
        """Rearrange values from the old positions to the present. New positions get `if_new`."""
        moved: Array = np.append(values, if_new)[self.sources]  # `NEW` indexes `if_new`.
        return moved

    def shifted(self, offset: int) -> Ints:
        """Return `sources` for an old axis that began at `offset` within a longer axis."""
        return np.where(self.sources == NEW, NEW, self.sources + offset)

    def by(self, inner: "IndexMap") -> "IndexMap":
        """Map the flattened grid that has this axis first and `inner` second."""
        is_new = (self.sources[:, None] == NEW) | (inner.sources == NEW)
        sources = np.where(is_new, NEW, self.sources[:, None] * inner.old_size + inner.sources)
        return IndexMap(sources.ravel(), self.old_size * inner.old_size)
