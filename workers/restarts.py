"""How often a player may be started again."""

from trainer_service.config.run import EnvSettings

_UNLIMITED = -1


class RestartBudget:
    """Applies ML-Agents' two limits to one player."""

    def __init__(self, env: EnvSettings) -> None:
        """Start with nothing spent.

        Args:
            env: Gives the limits.
        """
        self._env = env
        self._recent_s: list[float] = []
        self.spent = 0

    def spend(self, now_s: float) -> str | None:
        """Count a restart, or name the limit that forbids it.

        Args:
            now_s: The time on a monotonic clock.
        """
        lifetime, rate = self._env.max_lifetime_restarts, self._env.restarts_rate_limit_n
        period_s = self._env.restarts_rate_limit_period_s
        self._recent_s = [then_s for then_s in self._recent_s if now_s - then_s < period_s]
        if lifetime != _UNLIMITED and self.spent >= lifetime:
            return f"--max-lifetime-restarts allows {lifetime}"
        if rate != _UNLIMITED and len(self._recent_s) >= rate:
            return f"--restarts-rate-limit-n allows {rate} in {period_s:g} s"
        self._recent_s.append(now_s)
        self.spent += 1
        return None
