"""A distributed reinforcement-learning trainer for Unity ML-Agents environments.

What is listed here is the whole Python interface. The submodules, and the packages
`trainer_service` and `workers`, may change in any release.
"""

from corral.client import Client
from trainer_service.core.errors import CorralError
from trainer_service.core.run_stats import BehaviorStats, Ledger, RunStats, Summary

__all__ = ["BehaviorStats", "Client", "CorralError", "Ledger", "RunStats", "Summary"]
