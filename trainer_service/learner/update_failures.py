"""What follows when an update is not finite, or runs out of memory."""

import logging
import math

from trainer_service.compute.device import is_out_of_memory
from trainer_service.compute.workshop import Workshop
from trainer_service.config.behavior import BehaviorSettings
from trainer_service.core.errors import CorralError
from trainer_service.policy.vision import images_per_piece

log = logging.getLogger(__name__)

MAX_FAILURES_IN_A_ROW = 3
_PIECES_PER_MINIBATCH = 16


class UpdateFailures:
    """Decides whether one behaviour trains on after a failed update, and tells the user."""

    def __init__(self, shop: Workshop) -> None:
        self._shop = shop
        self._in_a_row = 0

    def note_success(self) -> None:
        self._in_a_row = 0

    def note_not_finite(self, quantity: str) -> None:
        """Warn that an update is rolled back, since a statistic or a tensor was NaN or infinite.

        Raises:
            CorralError: Too many updates in a row were not finite.
        """
        self._in_a_row += 1
        name = self._shop.spec.name
        if self._in_a_row >= MAX_FAILURES_IN_A_ROW:
            raise CorralError(
                f"Training of {name!r} diverged: in {self._in_a_row} updates in a row, {quantity} "
                "was NaN or infinite. The weights from before those updates are kept. Look for "
                "huge rewards or observations, or lower learning_rate or a signal's strength."
            )
        log.warning("An update of %s was rolled back: %s was NaN or infinite.", name, quantity)

    def can_recover_from(self, error: RuntimeError) -> bool:
        """Whether the error is a lack of memory, and `use_less_memory` would still save some."""
        if not is_out_of_memory(error) or images_per_piece.get() is not None:
            return False
        return self._shop.captures or any(s.is_image for s in self._shop.spec.observations)

    def use_less_memory(self, batch_size: int) -> None:
        images_per_piece.set(math.ceil(batch_size / _PIECES_PER_MINIBATCH))
        self._shop.stop_capturing()
        log.warning(
            "An update of %s ran out of memory, and was rolled back. Training goes on more slowly, "
            "without captured steps and with any images in smaller pieces.",
            self._shop.spec.name,
        )


def memory_advice(settings: BehaviorSettings) -> str:
    """Say which settings to lower when training cannot go on for lack of memory."""
    sizes = settings.hyperparameters
    return (
        f"Lower batch_size ({sizes.batch_size}), buffer_size ({sizes.buffer_size}) or hidden_units "
        f"({settings.network_settings.hidden_units}), or use smaller cameras. After lowering "
        "batch_size or buffer_size, --resume goes on from the last finished update."
    )
