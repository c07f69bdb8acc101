"""Packaging a run and starting it as a Ray job."""

import logging
import re
from collections.abc import Collection, Sequence
from dataclasses import replace
from importlib.metadata import requires
from pathlib import Path
from typing import Any, NamedTuple

from packaging.requirements import Requirement

from corral.cluster import results, shipping
from corral.cluster.jobs import PLACEMENT_AMOUNT, Cluster
from corral.cluster.package import (
    Certificate,
    Manifest,
    Package,
    PackageTooLargeError,
    temporary_package,
)
from trainer_service.config.run import RunSettings
from trainer_service.core.errors import CorralError
from trainer_service.transport.address import Address
from trainer_service.transport.tls import ca_certificate, certify
from trainer_service.transport.tokens import TokenVerifier
from workers.envs.registry import is_build

log = logging.getLogger(__name__)

_BUILT_IN_RESOURCES = {"CPU", "GPU", "memory", "object_store_memory"}
_MANIFEST = "manifest.json"
_MIN_PYTHON = [3, 11]
_OLDEST_RAY = Requirement("ray>=2.44")
_INSTALL_TIMEOUT_S = 900  # Ray gives up on a pending job after this long in any case.
_STOP_TIMEOUT_S = 300  # Ray's default kills a stopped job after 3 s.


class Submission(NamedTuple):
    """Everything needed to start a run on a cluster.

    Attributes:
        settings: Already validated on this machine.
        flags: Extra flags for the job's `corral train`.
        token: The run's token, which stays on this machine.
        has_tls: Whether the learner's port has TLS.
        has_own_certificate: Whether the user has named a certificate on the learner's node.
        learner_resources: Custom Ray resources that the learner's node must have.
        wait_for_node: Submit even if no node has those resources yet.
        secrets: Files that must not be shipped.
    """

    settings: RunSettings
    flags: Sequence[str]
    token: str
    has_tls: bool
    has_own_certificate: bool
    learner_resources: Sequence[str]
    wait_for_node: bool
    secrets: Collection[Path]


def submit(cluster: Cluster, submission: Submission) -> str:
    """Package and start a run, and return the job's id.

    Raises:
        CorralError: The run's files cannot be shipped, or the cluster cannot run the job.
    """
    settings = submission.settings
    options = submission.settings.checkpoint_settings
    env_path = str(settings.env_settings.env_path)
    build = shipping.find_local_build(env_path)
    results_dir = results.remote_results_dir(options)
    folder = str(results_dir / options.run_id)
    resources, gpus = _place_learner(cluster, submission, folder)
    needed = _requirements(env_path)
    names = (requirement.name for requirement in needed)
    (probe,) = cluster.run_node_task("probe", str(build or env_path), *names)
    if build is None and is_build(env_path) and not probe["has_file"]:
        log.warning(
            "%s is neither here nor on the head. Workers fail where it is missing.", env_path
        )
    runtime_env = _runtime_env(probe, needed)
    if "pip" in runtime_env:
        _preinstall_on_local_nodes(cluster, runtime_env)

    def start(package: Package, env_path: str) -> str:
        shipping.ship_modules(package, settings)
        shipping.ship_settings(package, settings, env_path)
        if submission.has_own_certificate or not submission.has_tls:
            return start_job(package, None, resources)
        with cluster.making_key(resources, gpus, runtime_env) as key:
            certificate = Certificate(
                chain=certify(key.public_key, submission.token),
                authority=ca_certificate(submission.token),
                key_file=key.key_file,
            )
            return start_job(
                package, certificate, resources | {f"node:{key.node}": PLACEMENT_AMOUNT}
            )

    def start_job(
        package: Package, certificate: Certificate | None, resources: dict[str, float]
    ) -> str:
        verifier = TokenVerifier.for_token(submission.token)
        manifest = Manifest(
            verifier=replace(verifier, proof_key="") if submission.has_tls else verifier,
            certificate=certificate,
            executables=tuple(package.executables),
            has_gpu=bool(gpus),
        )
        package.add_text(_MANIFEST, manifest.model_dump_json())
        command = ["corral", "train", shipping.CONFIG, "--ray-address=auto"]
        command += [f"--manifest={_MANIFEST}", f"--results-dir={results_dir}", *submission.flags]
        log.info("Uploading %.1f MiB.", package.nbytes / 2**20)
        return cluster.submit(
            re.sub("[^A-Za-z0-9]+", "-", options.run_id)[:40].strip("-"),
            command + ["--force"] * options.force,
            package.finish(),
            resources=resources,
            gpus=gpus,
            runtime_env=runtime_env,
            metadata={results.RUN_ID_KEY: options.run_id, results.FOLDER_KEY: folder},
        )

    if build is not None:
        with temporary_package() as package:
            if shipped := _try_to_ship(package, build, submission.secrets, probe["has_file"]):
                return start(package, shipped)
    with temporary_package() as package:
        return start(package, str(build or env_path))


def _preinstall_on_local_nodes(cluster: Cluster, runtime_env: dict[str, Any]) -> None:
    """Install the runtime environment, one node at a time, on nodes that share a machine.

    Such nodes share Ray's folder, and each rebuilds the environment there on first use.
    """
    local = [node.address for node in cluster.nodes() if Address(node.address, 0).is_loopback]
    for address in local if len(local) > 1 else ():
        list(cluster.run_node_task("probe", "", node=address, runtime_env=runtime_env))


def _try_to_ship(
    package: Package, build: Path, secrets: Collection[Path], exists_on_cluster: bool
) -> str | None:
    try:
        return shipping.ship_build(package, build, secrets)
    except PackageTooLargeError as error:
        if not exists_on_cluster:
            raise CorralError(
                f"{error} Put the folder {build.parent} at one path on every node, by a shared "
                "disk, the nodes' image or rsync, and give --env that absolute path."
            ) from None
    log.info("The build is too large to ship, so the nodes' own %s is used.", build)
    return None


def _place_learner(
    cluster: Cluster, submission: Submission, folder: str
) -> tuple[dict[str, float], int]:
    """Choose the custom resources and the number of GPUs for the learner's process."""
    nodes = cluster.nodes()
    required = list(submission.learner_resources)
    if _BUILT_IN_RESOURCES.intersection(required):
        raise CorralError("--learner-resource takes a custom one. For a GPU: --torch-device cuda.")
    jobs = results.list_job_records(cluster)
    if live := next((job for job in jobs if job.folder == folder and job.is_live), None):
        raise CorralError(
            f"This run is still live as the job {live.job_id}. Stop it, or choose another --run-id."
        )
    last_node = results.find_results_node(cluster, jobs, folder)
    if last_node and not required:
        required = [f"node:{last_node}"]
    candidates = [node for node in nodes if all(name in node.resources for name in required)]
    if last_node and [node.address for node in candidates] != [last_node]:
        log.warning(
            "This run was on %s. Another node has its results only by a shared disk.", last_node
        )

    device = submission.settings.torch_settings.device or ""
    # Ray shows a job only the GPUs that it has reserved, so cuda:N needs N + 1 of them.
    gpus = int(named[1] or 0) + 1 if (named := re.fullmatch(r"cuda(?::(\d+))?", device)) else 0
    if not device:
        gpus = int(any(node.resources.get("GPU", 0) >= 1 for node in candidates))
    # Ray cannot stop a job that has no node yet, so catch a mistyped resource here.
    fits = any(node.resources.get("GPU", 0) >= gpus for node in candidates)
    if not (fits or submission.wait_for_node):
        offered = sorted({name for node in nodes for name in node.resources} - _BUILT_IN_RESOURCES)
        needs = required + ["a GPU" if gpus == 1 else f"{gpus} GPUs"] * bool(gpus)
        raise CorralError(
            f"No node has {' and '.join(needs)} for the learner. "
            f"The nodes have: {', '.join(offered)}. If an autoscaler will add one, give "
            "--wait-for-node."
        )
    return dict.fromkeys(required, PLACEMENT_AMOUNT), gpus


def _requirements(env_path: str) -> list[Requirement]:
    extra = {"extra": "gym" if env_path.startswith("gym:") else ""}
    requirements = map(Requirement, requires("corral") or ())
    return [each for each in requirements if each.marker is None or each.marker.evaluate(extra)]


def _runtime_env(probe: dict[str, Any], needed: Sequence[Requirement]) -> dict[str, Any]:
    """Build a runtime environment that installs only what the head lacks. torch takes minutes."""
    versions: dict[str, str] = probe["versions"]
    # The cap on Ray is for the one that a local run starts, so a cluster's may be newer.
    needed = [_OLDEST_RAY if each.name == "ray" else each for each in needed]
    missing = {
        each.name: f"{each.name}{each.specifier}"
        for each in needed
        if each.name not in versions or not each.specifier.contains(versions[each.name], True)
    }
    if probe["python"] < _MIN_PYTHON or "ray" in missing:
        raise CorralError(
            f"On the cluster, `python` is {'.'.join(map(str, probe['python']))} with Ray "
            f"{versions.get('ray', 'missing')}. corral needs 3.11 or newer, with "
            f"{missing.get('ray', 'Ray')}. Activate Ray's environment before `ray start`."
        )
    runtime_env: dict[str, Any] = {"env_vars": {"RAY_JOB_STOP_WAIT_TIME_S": str(_STOP_TIMEOUT_S)}}
    if missing:
        log.info("Ray will install on each node: %s.", ", ".join(missing))
        runtime_env["pip"] = list(missing.values())
        runtime_env["config"] = {"setup_timeout_seconds": _INSTALL_TIMEOUT_S}
    return runtime_env
