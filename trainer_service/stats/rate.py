"""The recent speed of a growing count."""

from collections import deque

_WINDOW_S = 30.0
_SAMPLE_EVERY_S = 0.25


class Rate:
    """Measures over the last 30 seconds, and falls to 0 when the count stands still."""

    def __init__(self, count: float = 0) -> None:
        """Start with no samples.

        Args:
            count: Its first value.
        """
        self._samples: deque[tuple[float, float]] = deque()
        self._count = count

    def observe(self, count: float, now_s: float) -> None:
        """Note the count.

        Args:
            count: Its present value.
            now_s: The time on a monotonic clock.
        """
        self._count = count
        if not self._samples or now_s - self._samples[-1][0] >= _SAMPLE_EVERY_S:
            self._samples.append((now_s, count))
        while now_s - self._samples[0][0] > _WINDOW_S:
            self._samples.popleft()

    def per_second(self, now_s: float) -> float:
        """Return the speed.

        Args:
            now_s: The time on the same clock.
        """
        self.observe(self._count, now_s)
        then_s, count = self._samples[0]
        return (self._count - count) / max(now_s - then_s, _SAMPLE_EVERY_S)
