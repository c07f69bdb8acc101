"""A distributed reinforcement-learning trainer for Unity ML-Agents environments.

What is listed here is the whole Python interface. The submodules, and the packages
`trainer_service` and `workers`, may change in any release.
"""

from typing import TYPE_CHECKING

from trainer_service.core.errors import CorralError
from trainer_service.core.run_stats import BehaviorStats, Ledger, RunStats, Summary

if TYPE_CHECKING:
    from corral.client import Client

__all__ = ["BehaviorStats", "Client", "CorralError", "Ledger", "RunStats", "Summary"]


def __getattr__(name: str) -> "type[Client]":
    """Import gRPC only on demand, so that the command can set itself up first."""
    if name != "Client":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from corral.client import Client

    return Client
