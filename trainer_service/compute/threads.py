"""Lending the learner the cores that its workers are not using."""

from typing import NamedTuple

import torch


class SpareThreads(NamedTuple):
    """Switches the calling thread between two sizes of torch's pool.

    Attributes:
        own: While the workers and their players run.
        most: While they stand still.
    """

    own: int
    most: int

    def borrow(self, is_free: bool) -> None:
        """Take the spare cores, or give them back.

        Args:
            is_free: Whether nobody else needs them just now.
        """
        if torch.get_num_threads() != (wanted := self.most if is_free else self.own):
            torch.set_num_threads(wanted)
