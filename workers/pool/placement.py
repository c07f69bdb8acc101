"""How many actors a cluster gets, what each reserves, and why some have no place."""

import math
from collections.abc import Mapping, Sequence

from workers.plan import ClusterPlan

Resources = Mapping[str, float]
"""By Ray's names, such as CPU and GPU."""

_PLAYERS_PER_WORKER = 4  # Enough to batch their inference, and few enough for one thread.
_CORRECT_AFTER_S = 10.0  # An autoscaler's nodes arrive one by one, and each changes the count.
_REMIND_AFTER_S = 300.0


def demand(cluster: ClusterPlan, players: int) -> Resources:
    """Say what one actor reserves.

    Args:
        cluster: Gives what each player needs.
        players: How many the actor hosts.
    """
    amounts = {"CPU": cluster.cpus_per_env * players, "GPU": cluster.gpus_per_env * players}
    # Ray takes fractions only below 1.
    return {name: math.ceil(round(n, 4)) if n > 1 else n for name, n in amounts.items() if n}


def count_workers(cluster: ClusterPlan, players: int, nodes: Sequence[Resources]) -> int:
    """Choose enough actors to use every node, each small enough for the smallest.

    Args:
        cluster: Gives what each player needs.
        players: How many there are in all.
        nodes: What each live node has.
    """
    usable = [node for node in nodes if fits(demand(cluster, 1), node)]
    sizes = range(_PLAYERS_PER_WORKER, 0, -1)
    size = next(n for n in sizes if all(fits(demand(cluster, n), node) for node in usable))
    return min(players, max(len(usable), math.ceil(players / size)))


def fits(wanted: Resources, node: Resources) -> bool:
    """Say whether a node would have room if it were empty.

    Args:
        wanted: By one actor.
        node: All that it has.
    """
    return all(node.get(name, 0) >= amount for name, amount in wanted.items())


def explain_wait(wanted: Resources, nodes: Sequence[Resources], free: Resources) -> str:
    """Say what an actor that has no place is waiting for.

    Args:
        wanted: By the actor.
        nodes: What each live node has.
        free: What the whole cluster has left.
    """
    needs = " and ".join(f"{amount:g} {name}" for name, amount in wanted.items()) or "a node"
    if not any(fits(wanted, node) for node in nodes):
        most = (f"{max((n.get(name, 0) for n in nodes), default=0):g} {name}" for name in wanted)
        return f"{needs} on one node, and no node has more than {' or '.join(most)}"
    left = " and ".join(f"{free.get(name, 0):g} {name}" for name in wanted)
    return f"{needs} on one node, and the whole cluster has {left} free"


class Reminder:
    """Times the warnings about actors with no place, so that the last one stays true."""

    def __init__(self) -> None:
        """Start with nothing said."""
        self._count, self._said_s = 0, -math.inf

    def is_due(self, count: int, now_s: float) -> bool:
        """Say whether to warn now, and if so take it as done.

        Args:
            count: How many actors have no place.
            now_s: On any one clock.
        """
        if not count:
            self._count = 0
            return False
        if now_s - self._said_s < (_REMIND_AFTER_S if count == self._count else _CORRECT_AFTER_S):
            return False
        self._count, self._said_s = count, now_s
        return True
