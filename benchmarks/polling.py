"""Time `GetStats` against a live run, from many pollers at once.

python benchmarks/polling.py 127.0.0.1:7600 --pollers 20 --every 0.1
"""

import time
from concurrent.futures import ThreadPoolExecutor

import click
import numpy as np

import corral


def _poll(address: str, seconds: float, every_s: float) -> list[float]:
    """Return each call's milliseconds."""
    times_ms = []
    end_s = time.monotonic() + seconds
    with corral.Client(address) as client:
        cursor = client.stats().cursor
        while time.monotonic() < end_s:
            began_s = time.monotonic()
            cursor = client.stats(cursor).cursor
            times_ms.append(1000 * (time.monotonic() - began_s))
            time.sleep(every_s)
    return times_ms


@click.command(help=__doc__)
@click.argument("address")
@click.option("--pollers", default=20, help="Each has a connection of its own.")
@click.option("--seconds", default=20.0)
@click.option("--every", "every_s", default=0.1, help="A poller's pause between calls, in seconds.")
def _main(address: str, pollers: int, seconds: float, every_s: float) -> None:
    def step() -> int:
        with corral.Client(address) as client:
            return sum(behavior.step for behavior in client.stats().behaviors.values())

    first_step = step()
    with ThreadPoolExecutor(pollers) as threads:
        polls = [threads.submit(_poll, address, seconds, every_s) for _ in range(pollers)]
    times_ms = np.concatenate([poll.result() for poll in polls])
    median, p99, longest = np.percentile(times_ms, [50, 99, 100])
    print(
        f"{len(times_ms):,} calls: median {median:.1f} ms, 99% {p99:.1f} ms, most {longest:.1f} ms"
    )
    print(f"The run took {(step() - first_step) / seconds:,.0f} steps/s meanwhile.")


if __name__ == "__main__":
    _main()
