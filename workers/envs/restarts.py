"""How often, and how soon, something that has died is started again."""

from trainer_service.config.run import EnvSettings

_UNLIMITED = -1
_MLAGENTS_RATE, _MLAGENTS_PERIOD_S = 1, 60.0
_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 0.5, 30.0
_SETTLED_S = 10.0


class Backoff:
    """Doubles the pause for as long as each life is over before it has settled."""

    def __init__(self) -> None:
        """Start with no pause."""
        self._next_s = 0.0

    def pause_after(self, worked_s: float) -> float:
        """Return how many seconds to wait before the next start.

        Args:
            worked_s: From the first step of the life that has ended, or 0 if it made none.
        """
        pause_s = 0.0 if worked_s >= _SETTLED_S else self._next_s
        self._next_s = min(max(2 * pause_s, _FIRST_PAUSE_S), _LONGEST_PAUSE_S)
        return pause_s


class RestartBudget:
    """Applies ML-Agents' two limits to one player, if the user has set them."""

    def __init__(self, env: EnvSettings) -> None:
        """Start with nothing spent.

        Args:
            env: Gives the limits. Either half of the rate limit implies the other's usual value.
        """
        self._lifetime, self._rate = env.max_lifetime_restarts, env.restarts_rate_limit_n
        if self._rate is None and env.restarts_rate_limit_period_s is not None:
            self._rate = _MLAGENTS_RATE
        self._period_s = env.restarts_rate_limit_period_s or _MLAGENTS_PERIOD_S
        self._recent_s: list[float] = []
        self._spent = 0

    def spend(self, now_s: float) -> str | None:
        """Count a restart, or name the limit that forbids it.

        Args:
            now_s: The time on a monotonic clock.
        """
        self._recent_s = [then_s for then_s in self._recent_s if now_s - then_s < self._period_s]
        if _is_reached(self._lifetime, self._spent):
            return f"--max-lifetime-restarts allows {self._lifetime}"
        if _is_reached(self._rate, len(self._recent_s)):
            return f"--restarts-rate-limit-n allows {self._rate} in {self._period_s:g} s"
        self._recent_s.append(now_s)
        self._spent += 1
        return None


def _is_reached(limit: int | None, count: int) -> bool:
    return limit is not None and limit != _UNLIMITED and count >= limit
