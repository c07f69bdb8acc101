"""The running average of a policy's weights, which `--auto` saves in place of the last weights.

Each update leaves noise in the weights, and now and then a bad policy. Their average plays better
and more steadily. In a checkpoint it has the policy's names, so that every reader gets it, and the
last weights count as the optimizer's state.
"""

from collections.abc import Mapping

from trainer_service.core.arrays import Array

_LAST = "adam.last."
_SHARE_OF_RUN = 0.05  # A longer average would lag behind a policy that is still improving.
_MAX_UPDATES = 16  # So would one that spans a change of lesson or of scene.


def next_average(
    average: Mapping[str, Array],
    tensors: Mapping[str, Array],
    new_steps: int,
    step: int,
    *,
    may_cycle: bool = False,
) -> dict[str, Array]:
    """Move each averaged weight towards its value in `tensors`, after an update.

    Args:
        may_cycle: Whether the policy circles around its best play, as under self-play. A longer
            average is then nearer to the centre.
    """
    share = max(1 / _MAX_UPDATES, new_steps / max(1.0, _SHARE_OF_RUN * step))
    share = min(1.0, share / 2 if may_cycle else share)
    return {name: (1 - share) * each + share * tensors[name] for name, each in average.items()}


def with_average(tensors: Mapping[str, Array], average: Mapping[str, Array]) -> dict[str, Array]:
    """Lay out an optimizer's tensors and the average for a checkpoint."""
    return {**tensors, **average, **{f"{_LAST}{name}": tensors[name] for name in average}}


def without_average(saved: Mapping[str, Array]) -> dict[str, Array]:
    """Return a checkpoint's tensors as the optimizer had them, to train on from."""
    last = {name.removeprefix(_LAST): saved[name] for name in saved if name.startswith(_LAST)}
    return {name: saved[name] for name in saved if not name.startswith(_LAST)} | last
