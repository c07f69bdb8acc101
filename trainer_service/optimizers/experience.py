"""The interface of what an algorithm keeps of the workers' fragments."""

from collections import Counter
from pathlib import Path
from typing import Protocol

from trainer_service.core.fragment import Fragment, RowKind
from trainer_service.core.trajectories import Trajectories

INVALID_VALUE = "invalid_value"
CUTS = {RowKind.CUT: "reset_or_crash", RowKind.INVALID: INVALID_VALUE}
"""The rows that leave a decision without an outcome, and the ledger's reason for each."""


class Experience(Protocol):
    """Holds one behaviour's steps until they are trained on. Not thread-safe."""

    @property
    def is_due(self) -> bool:
        """Whether an update should run. While it should, the trainer declines fragments."""

    @property
    def buffered(self) -> int:
        """How many decisions it holds."""

    @property
    def window_steps(self) -> int:
        """How many unacknowledged steps all workers together may have."""

    def take(self, stream: int, fragment: Fragment) -> Counter[str]:
        """Add a fragment.

        Args:
            stream: Which worker's stream it came on. A stream's fragments arrive in order.
            fragment: The rows.

        Returns:
            How many decisions were discarded because a cut left them without an outcome, by reason.
        """

    def cut(self, stream: int) -> int:
        """End the trajectories of a stream that will bring no more.

        Args:
            stream: As given to `take`.

        Returns:
            How many decisions were discarded, because they have no outcome.
        """

    def draw(self) -> Trajectories:
        """Hand over the steps for the update that is due."""

    def save(self, path: Path) -> None:
        """Write what is worth having after a resume, if anything is. Any thread may ask.

        Args:
            path: The file.

        Raises:
            OSError: It could not be written. An earlier one is intact.
        """
        return

    def load(self, path: Path) -> None:
        """Take that back, before the first fragment.

        Args:
            path: The file.

        Raises:
            CorralError: It is wanted but missing, damaged, or of another shape.
        """
        return
