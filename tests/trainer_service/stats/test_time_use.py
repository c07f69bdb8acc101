from types import SimpleNamespace

import pytest

from trainer_service.core.protocol import Hello, PlayerPulse, Pulse
from trainer_service.core.stats.run_stats import WorkerTime
from trainer_service.stats.time_use import BusyMeter, WorkerMeter, find_bottleneck


@pytest.mark.parametrize(
    ("workers", "updating", "limit"),
    [
        ([], 0.0, ""),
        ([(0, 0, 0)], 0.0, ""),
        ([(0.8, 0.15, 0.05)], 0.9, "environment"),
        ([(0.3, 0.7, 0), (0.4, 0.6, 0)], 0.2, "inference"),
        ([(0.5, 0.2, 0.3)], 0.99, "updating"),
        ([(0.2, 0.1, 0.7)], 0.2, "network"),
    ],
)
def test_the_limit_is_named(workers, updating, limit):
    times = [WorkerTime(*shares) for shares in workers]
    assert find_bottleneck(times, updating, lockstep=False).limit == limit


@pytest.mark.parametrize(
    ("waiting", "updating", "limit"),
    [(0.3, 0.28, "environment"), (0.6, 0.55, "updating"), (0.6, 0.1, "network")],
)
def test_in_lockstep_the_limit_is_the_largest_share(waiting, updating, limit):
    times = [WorkerTime(0.9 - waiting, 0.1, waiting)]
    assert find_bottleneck(times, updating, lockstep=True).limit == limit


def test_a_workers_figures_are_of_the_last_30_seconds():
    clock = SimpleNamespace(now_s=0.0)
    meter = WorkerMeter(Hello((3,)), 0, lambda: clock.now_s)
    for second in range(1, 101):
        clock.now_s = second
        late_s = max(0, second - 50)
        player = PlayerPulse(3, True, steps=1000 * min(second, 50) + 10 * late_s)
        meter.record(Pulse(min(second, 50), 0.25 * late_s, 0.75 * late_s, (player,)))
    assert (meter.time, meter.describe().steps_per_s) == (WorkerTime(0, 0.25, 0.75), 10)


def test_a_running_update_counts_before_it_ends():
    clock = SimpleNamespace(now_s=0.0)
    meter = BusyMeter(lambda: clock.now_s)
    clock.now_s = 5.0
    with meter.busy():
        clock.now_s = 20.0
        assert (meter.share(), meter.total_s) == (0.75, 0)
    assert meter.total_s == 15
