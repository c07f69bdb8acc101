"""How many actors a cluster gets, what each actor reserves, and why an actor is not placed."""

import math
from collections.abc import Mapping, Sequence

from workers.plan import ClusterPlan

Resources = Mapping[str, float]
"""Amounts by Ray's resource names, such as CPU and GPU."""

_PLAYERS_PER_WORKER = 4  # Enough to batch their inference, and few enough for one thread.
_UPDATE_INTERVAL_S = 10.0  # An autoscaler's nodes arrive one by one, and each changes the count.
_REPEAT_INTERVAL_S = 300.0


def actor_resources(cluster: ClusterPlan, players: int) -> Resources:
    """Return the resources that an actor with `players` players reserves."""
    amounts = {"CPU": cluster.cpus_per_env * players, "GPU": cluster.gpus_per_env * players}
    return {name: _round_for_ray(amount) for name, amount in amounts.items() if amount}


def _round_for_ray(amount: float) -> float:
    """Ray takes fractions only below 1. A float's rounding error must not cost a whole unit."""
    return math.ceil(round(amount, 4)) if amount > 1 else amount


def count_workers(cluster: ClusterPlan, players: int, nodes: Sequence[Resources]) -> int:
    """Choose enough actors to use every live node, each small enough for the smallest node."""
    usable = [node for node in nodes if fits(actor_resources(cluster, 1), node)]
    size = _PLAYERS_PER_WORKER
    while not all(fits(actor_resources(cluster, size), node) for node in usable):
        size -= 1
    return min(players, max(len(usable), math.ceil(players / size)))


def fits(required: Resources, node: Resources) -> bool:
    """Return whether an empty node would have the required resources."""
    return all(node.get(name, 0) >= amount for name, amount in required.items())


def explain_wait(required: Resources, nodes: Sequence[Resources], free: Resources) -> str:
    """Describe the resources that an unplaced actor is waiting for.

    Args:
        required: The actor's resources.
        nodes: The total resources of each live node.
        free: The resources left in the whole cluster.
    """
    needs = " and ".join(_list_amounts(required)) or "a node"
    if any(fits(required, node) for node in nodes):
        available = {name: free.get(name, 0) for name in required}
        listed = " and ".join(_list_amounts(available))
        return f"{needs} on one node, and the whole cluster has {listed} free"
    largest = {name: max((node.get(name, 0) for node in nodes), default=0) for name in required}
    listed = " or ".join(_list_amounts(largest))
    return f"{needs} on one node, and no node has more than {listed}"


def _list_amounts(resources: Resources) -> list[str]:
    return [f"{amount:g} {name}" for name, amount in resources.items()]


class PlacementWarningThrottle:
    """Limits warnings about unplaced actors: soon after their count changes, otherwise rarely."""

    def __init__(self) -> None:
        self._count = 0
        self._warned_s = -math.inf

    def is_due(self, count: int, now_s: float) -> bool:
        """Return whether to warn now about `count` unplaced actors, and record any warning."""
        if not count:
            self._count = 0
            return False
        interval_s = _REPEAT_INTERVAL_S if count == self._count else _UPDATE_INTERVAL_S
        if now_s - self._warned_s < interval_s:
            return False
        self._count = count
        self._warned_s = now_s
        return True
