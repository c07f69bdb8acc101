"""`RunSpec`, the resolved and validated description of a run."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from corral.runtime.editor.series import Series
from trainer_service.config.run import RunSettings
from trainer_service.diagnostics.observation_profile import ObservationProfile
from trainer_service.transport.address import Address
from trainer_service.transport.tls import TlsIdentity
from trainer_service.transport.tokens import TokenVerifier
from workers.plan import ClusterPlan


@dataclass(frozen=True)
class NetworkOptions:
    """The learner's address, authentication and encryption.

    Attributes:
        listen: None means the default port, or any free port if the default is taken.
        verifier: Replaces the token in a submitted job, which never receives the token itself.
        identity: The TLS certificate. If None, a learner beyond loopback derives it from the token.
        metrics_port: The Prometheus port, on the same host as `listen`.
        plaintext: Use no TLS, even beyond loopback.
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
        device: The device for policy inference.
        cluster: The Ray cluster for the workers, or None for this machine.
    """

    environ: Mapping[str, str]
    num_workers: int | None = None
    device: str = "cpu"
    cluster: ClusterPlan | None = None


@dataclass(frozen=True)
class RunSpec:
    """Everything that `launch` needs to start a run.

    Attributes:
        settings: The YAML configuration, with the flags applied.
        workers: None for a learner that only waits for workers to join.
        lockstep: Whether workers pause during updates (`--policy-lag 0`).
        default_device: The learner's device, unless the settings name one. It is not stored.
        resume_from: The checkpoint to go back to before resuming.
        export_to: A folder that gets a copy of each behaviour's newest model.
        series: Under `--stay-open`, the series of runs that this run belongs to.
        given_keys: The dotted keys that `--set` gives anew in a resume.
        observed: What each behaviour observed in the Play that caused this new run of a series.
        command: The record of the flags, which the run's folder keeps for a resume.
    """

    settings: RunSettings
    network: NetworkOptions
    workers: WorkerOptions | None
    lockstep: bool = False
    default_device: str | None = None
    resume_from: int | Literal["best"] | None = None
    export_to: Path | None = None
    series: Series | None = None
    given_keys: frozenset[str] = frozenset()
    observed: Mapping[str, ObservationProfile] = field(default_factory=dict)
    command: bytes = b""

    @property
    def on_cluster(self) -> bool:
        return self.workers is not None and self.workers.cluster is not None

    @property
    def stay_open(self) -> bool:
        """Whether the run outlasts the Editor's Stop."""
        return self.series is not None
