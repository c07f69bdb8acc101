import pytest

from workers.plan import ClusterPlan
from workers.pool.placement import (
    PlacementWarningThrottle,
    actor_resources,
    count_workers,
    explain_wait,
)

DEFAULT = ClusterPlan(address="auto")
RENDERING = ClusterPlan(address="auto", cpus_per_env=0.5, gpus_per_env=0.3)


@pytest.mark.parametrize(
    ("cluster", "players", "nodes", "workers"),
    [
        (DEFAULT, 64, [{"CPU": 32}] * 2, 16),
        (DEFAULT, 3, [{"CPU": 32}] * 2, 2),
        (DEFAULT, 1, [{"CPU": 32}] * 2, 1),
        (DEFAULT, 8, [{"GPU": 1}, {"CPU": 2}, {"CPU": 8}], 4),
        (DEFAULT, 8, [], 2),
        (RENDERING, 6, [{"CPU": 64}, {"CPU": 8, "GPU": 1}], 2),
    ],
)
def test_actors_cover_every_usable_node_and_fit_the_smallest(cluster, players, nodes, workers):
    assert count_workers(cluster, players, nodes) == workers


def test_a_demand_above_one_is_whole():
    assert actor_resources(RENDERING, 1) == {"CPU": 0.5, "GPU": 0.3}
    assert actor_resources(RENDERING, 10) == {"CPU": 5, "GPU": 3}
    assert actor_resources(RENDERING, 4) == {"CPU": 2, "GPU": 2}


def test_a_demand_that_no_node_could_meet_is_told_from_a_full_cluster():
    nodes = [{"CPU": 2}, {"CPU": 4}]
    assert "no node has more than 4 CPU or 0 GPU" in explain_wait({"CPU": 1, "GPU": 1}, nodes, {})
    assert "has 3 CPU free" in explain_wait({"CPU": 4}, nodes, {"CPU": 3})


def test_a_warning_is_corrected_soon_and_repeated_seldom():
    throttle = PlacementWarningThrottle()
    each_second = [2] * 3 + [1] * 320 + [0] * 400 + [1] * 20 + [0] + [1] * 20
    said = [(now_s, n) for now_s, n in enumerate(each_second) if throttle.is_due(n, now_s)]
    assert said == [(0, 2), (10, 1), (310, 1), (723, 1), (744, 1)]
