"""Numbers, times and states as the page shows them."""

import math
from datetime import timedelta
from typing import NamedTuple
from urllib.parse import urlencode

from trainer_service.core.stats.episode_stats import CUMULATIVE_REWARD, ELO, GROUP_REWARD
from trainer_service.core.stats.run_stats import BehaviorStats

MISSING = "\N{EN DASH}"
_ROUNDS_UP = 0.9995  # To three digits, this share of a unit is shown as 1.

# Each state has an icon and a word, so that its colour is never the only signal.
STATES = {
    "training": ("play_circle", "good"),
    "inference": ("visibility", "good"),
    "starting": ("hourglass_top", "neutral"),
    "waiting": ("hourglass_top", "caution"),
    "paused": ("pause_circle", "caution"),
    "stopping": ("hourglass_bottom", "caution"),
    "finished": ("check_circle", "info"),
    "stopped": ("stop_circle", "neutral"),
    "failed": ("error", "bad"),
    "killed": ("error", "bad"),
    "disconnected": ("cloud_off", "bad"),
    "live, no contact": ("cloud_off", "bad"),
    "ML-Agents": ("folder", "neutral"),
}
UNKNOWN_STATE = "help", "neutral"


def state_label(state: str) -> str:
    return state[:1].upper() + state[1:]


def number(value: float | None) -> str:
    """Format to three digits, or a large value in full."""
    if value is None or not math.isfinite(value):
        return MISSING
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e9 else f"{value:.3g}"


def count(value: float) -> str:
    """Format as 950, 12.3k or 4.56M."""
    if value >= _ROUNDS_UP * 1e15:
        return "no limit"
    for size, unit in ((1e12, "T"), (1e9, "B"), (1e6, "M"), (1e3, "k")):
        if value >= _ROUNDS_UP * size:
            return f"{value / size:.3g}{unit}"
    return f"{value:.0f}"


def counted(amount: int, noun: str) -> str:
    """Format as 1 worker or 2 workers."""
    return f"1 {noun}" if amount == 1 else f"{amount} {noun}s"


def duration(time: timedelta | None) -> str:
    """Format in the two largest units, as 3 h 20 min."""
    if time is None:
        return MISSING
    minutes, seconds = divmod(round(time.total_seconds()), 60)
    hours, minutes = divmod(minutes, 60)
    days, hours = divmod(hours, 24)
    if days > 99:
        return "over 99 d"
    if days:
        return f"{days} d {hours} h"
    if hours:
        return f"{hours} h {minutes} min"
    if minutes:
        return f"{minutes} min {seconds} s"
    return f"{seconds} s"


class ShownScore(NamedTuple):
    """A behaviour's score as the page shows it. `tag` is that of the curve nearest to the score."""

    label: str
    tag: str
    value: float | None


def score_of(behavior: BehaviorStats) -> ShownScore:
    value = behavior.score.mean if behavior.score else None
    if behavior.elo is not None:
        return ShownScore("ELO", ELO, value)
    if behavior.mean_group_reward is not None and not behavior.mean_reward:
        return ShownScore("Group reward", GROUP_REWARD, value)
    return ShownScore("Reward", CUMULATIVE_REWARD, value)


def link(path: str, **query: object) -> str:
    """Link to a view such as `/run`. The link is relative, so that it keeps the secret path."""
    text = urlencode({key: value for key, value in query.items() if value}, doseq=True)
    return f".{path}?{text}" if text else f".{path}"
