"""Installing on a cluster's nodes the packages that a job needs and the nodes lack."""

import logging
from collections.abc import Sequence
from importlib.metadata import requires
from typing import Any

from packaging.requirements import Requirement

from corral.cluster.jobs import Cluster
from trainer_service.core.errors import CorralError
from trainer_service.transport.address import Address

log = logging.getLogger(__name__)

_MIN_PYTHON = [3, 11]
_OLDEST_RAY = Requirement("ray>=2.44")
_INSTALL_TIMEOUT_S = 900  # Ray gives up on a pending job after this long in any case.
_STOP_TIMEOUT_S = 300  # Ray's default kills a stopped job after 3 s.


def list_requirements(env_path: str) -> list[Requirement]:
    """List the packages that a job needs to train in this environment."""
    extra = {"extra": "gym" if env_path.startswith("gym:") else ""}
    declared = map(Requirement, requires("corral") or ())
    needed = [each for each in declared if each.marker is None or each.marker.evaluate(extra)]
    # The cap on Ray is for the one that a local run starts, so a cluster's may be newer.
    return [_OLDEST_RAY if each.name == "ray" else each for each in needed]


def prepare_runtime_env(
    cluster: Cluster, probe: dict[str, Any], needed: Sequence[Requirement]
) -> dict[str, Any]:
    """Return a runtime environment that installs only what the head lacks. torch takes minutes.

    Args:
        probe: The result of the node task `probe` on the head.

    Raises:
        CorralError: The cluster's Python or its Ray is too old.
    """
    versions: dict[str, str] = probe["versions"]
    missing = {
        each.name: f"{each.name}{each.specifier}"
        for each in needed
        if not _is_met(each, versions.get(each.name))
    }
    if probe["python"] < _MIN_PYTHON or "ray" in missing:
        python = ".".join(map(str, probe["python"]))
        raise CorralError(
            f"On the cluster, `python` is {python} with Ray {versions.get('ray', 'missing')}. "
            f"corral needs 3.11 or newer, with {missing.get('ray', 'Ray')}. Activate Ray's "
            "environment before `ray start`."
        )
    runtime_env: dict[str, Any] = {"env_vars": {"RAY_JOB_STOP_WAIT_TIME_S": str(_STOP_TIMEOUT_S)}}
    if missing:
        log.info("Ray will install on each node: %s.", ", ".join(missing))
        runtime_env["pip"] = list(missing.values())
        runtime_env["config"] = {"setup_timeout_seconds": _INSTALL_TIMEOUT_S}
        _preinstall_on_local_nodes(cluster, runtime_env)
    return runtime_env


def _is_met(requirement: Requirement, version: str | None) -> bool:
    return version is not None and requirement.specifier.contains(version, prereleases=True)


def _preinstall_on_local_nodes(cluster: Cluster, runtime_env: dict[str, Any]) -> None:
    """Install the runtime environment, one node at a time, on nodes that share a machine.

    Such nodes share Ray's folder, and each rebuilds the environment there on first use.
    """
    local = [node.address for node in cluster.nodes() if Address(node.address, 0).is_loopback]
    if len(local) > 1:
        for address in local:
            list(cluster.run_node_task("probe", "", node=address, runtime_env=runtime_env))
