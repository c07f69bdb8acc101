"""What the user asked for."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from trainer_service.config.run import RunSettings
from trainer_service.transport.address import Address
from trainer_service.transport.tls import TlsIdentity
from trainer_service.transport.tokens import TokenVerifier
from workers.plan import ClusterPlan


@dataclass(frozen=True)
class NetworkOptions:
    """Who can reach the learner, and how.

    Attributes:
        listen: Its address, or None for the default port or else any free one.
        token_file: Holds the run's token.
        verifier: Stands in for the token in a submitted job, which never sees that.
        identity: For TLS. Without one, a learner beyond loopback makes its own from the token.
        metrics_port: For Prometheus, on the same host.
        plaintext: Do without TLS even beyond loopback.
    """

    listen: Address | None = None
    token_file: Path | None = None
    verifier: TokenVerifier | None = None
    identity: TlsIdentity | None = None
    metrics_port: int | None = None
    plaintext: bool = False


@dataclass(frozen=True)
class WorkerOptions:
    """The workers that a run starts itself.

    Attributes:
        environ: The environment variables for players on this machine.
        num_workers: None to go by the cores or the nodes, or 0 for one worker without Ray.
        device: Where they run the policy.
        cluster: Where they run, if not on this machine.
    """

    environ: Mapping[str, str]
    num_workers: int | None = None
    device: str = "cpu"
    cluster: ClusterPlan | None = None


@dataclass(frozen=True)
class RunSpec:
    """One run.

    Attributes:
        settings: All that ML-Agents would also understand.
        network: The learner's port.
        workers: None for a learner that only waits for workers.
        lockstep: Whether workers stand still during updates.
    """

    settings: RunSettings
    network: NetworkOptions
    workers: WorkerOptions | None
    lockstep: bool = False
