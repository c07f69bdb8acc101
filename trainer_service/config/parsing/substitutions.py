"""Substitutes for invalid values that ML-Agents trains with, and that working files may have."""

import math
from typing import Any

from pydantic_core import ErrorDetails

USE_DEFAULT = None
"""A substitute: a key with no value has its default."""
REFUSE = object()
"""There is no substitute."""

# Out of range, ML-Agents acts as it does at the nearest limit, or learns worse than it would there.
_CLAMPED = frozenset(
    "batch_size buffer_size num_epoch beta epsilon lambd tau buffer_init_steps steps_per_update "  # noqa: SIM905
    "reward_signal_steps_per_update time_horizon gamma steps samples_per_update min_lesson_length "
    "play_against_latest_model_ratio st_dev seed width height quality_level target_frame_rate "
    "capture_frame_rate max_lifetime_restarts restarts_rate_limit_n".split()
)
# Below 1, ML-Agents does these at every step, which nobody means.
_DEFAULTED = frozenset(
    "save_steps swap_steps team_change summary_freq checkpoint_interval "  # noqa: SIM905
    "restarts_rate_limit_period_s".split()
)
_LARGEST_THRESHOLD = 3.4e38


def substitute(error: ErrorDetails) -> Any:
    """Choose the value that stands in for one that validation has refused, or `REFUSE`.

    Args:
        error: Of a value in a file.
    """
    key, value, limits = error["loc"][-1], error["input"], error.get("ctx", {})
    match error["type"]:
        case "int_from_float":
            return int(float(value))
        case "bool_parsing" | "bool_type":
            return bool(value)
        case "string_type" if key in ("name", "behavior", "run_id") and isinstance(value, bool):
            return str(value)
        case "finite_number" if key == "threshold" and not math.isnan(float(value)):
            return math.copysign(_LARGEST_THRESHOLD, float(value))
        case "greater_than_equal" | "greater_than" if key in _DEFAULTED:
            return USE_DEFAULT
        case "greater_than_equal" if key in _CLAMPED or key == "num_layers":
            return limits["ge"]
        case "less_than_equal" if key in _CLAMPED and isinstance(limits["le"], float):
            return limits["le"]  # The limits of whole numbers are those of Unity or of memory.
    return REFUSE
