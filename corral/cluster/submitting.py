"""Starting a run as a job."""

import logging
import re
from collections.abc import Collection, Sequence
from importlib.metadata import requires
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

from packaging.requirements import Requirement

from corral.cluster import shipping
from corral.cluster.history import FOLDER, RUN_ID, node_with_results, past_jobs
from corral.cluster.jobs import A_SLIVER, Cluster
from corral.cluster.manifest import Manifest
from corral.cluster.package import Package, TooLargeError, new_package
from trainer_service.config.run import CheckpointSettings, RunSettings
from trainer_service.core.errors import CorralError
from trainer_service.transport.address import Address
from trainer_service.transport.tls import TlsIdentity
from trainer_service.transport.tokens import TokenVerifier
from workers.envs.registry import is_build

log = logging.getLogger(__name__)

_BUILT_IN_RESOURCES = {"CPU", "GPU", "memory", "object_store_memory"}
_MANIFEST = "manifest.json"
_OLDEST_PYTHON = [3, 11]
_INSTALL_PATIENCE_S = 900  # after which Ray gives up on a pending job in any case
_SAVE_PATIENCE_S = 300  # Ray's default kills a stopped job after 3 s.


class Submission(NamedTuple):
    """What the user asked for.

    Attributes:
        settings: Checked on this machine.
        flags: corral's own, for `corral train` on the cluster.
        verifier: Recognises the run's token.
        identity: The certificate made from that token, if the run needs one.
        learner_resources: What the learner's node must have.
        waits_for_node: Submit even if no node has that yet.
        secrets: Files that must not be shipped.
    """

    settings: RunSettings
    flags: Sequence[str]
    verifier: TokenVerifier
    identity: TlsIdentity | None
    learner_resources: Sequence[str]
    waits_for_node: bool
    secrets: Collection[Path]


def results_dir(options: CheckpointSettings) -> PurePosixPath:
    """Say where results go on the learner's node. Ray deletes a job's own working folder.

    Args:
        options: The run's. A relative `results_dir` starts in that node's home folder, and so does
            one in this machine's, which is what a shell has made of `~`.
    """
    wanted = options.results_dir
    if wanted.is_relative_to(Path.home()):
        wanted = wanted.relative_to(Path.home())
    return PurePosixPath("~", wanted.as_posix())


def submit(cluster: Cluster, submission: Submission) -> str:
    """Ship and start a run, and return the job's id.

    Args:
        cluster: Where.
        submission: What.

    Raises:
        CorralError: It cannot be shipped, or the cluster cannot run it.
    """
    settings, options = submission.settings, submission.settings.checkpoint_settings
    env_path = str(settings.env_settings.env_path)
    build = shipping.find_local_build(env_path)
    folder = str(results_dir(options) / options.run_id)
    resources, gpus = _place_learner(cluster, submission, folder)
    needed = _requirements(env_path)
    names = (requirement.name for requirement in needed)
    (survey,) = cluster.run_errand("survey", str(build or env_path), *names)
    if build is None and is_build(env_path) and not survey["has_file"]:
        log.warning(
            "%s is neither here nor on the head. Workers fail where it is missing.", env_path
        )
    runtime_env = _runtime_env(survey, needed)
    if "pip" in runtime_env:
        _install_in_turn(cluster, runtime_env)

    def start(package: Package, env_path: str) -> str:
        shipping.ship_gym_module(package, env_path)
        shipping.ship_settings(package, settings, env_path)
        manifest = Manifest(
            verifier=submission.verifier,
            identity=submission.identity,
            executables=tuple(package.executables),
        )
        package.add_text(_MANIFEST, manifest.model_dump_json())
        words = [
            "corral",
            "train",
            shipping.CONFIG,
            "--ray-address=auto",
            f"--manifest={_MANIFEST}",
        ]
        words += [f"--results-dir={results_dir(options)}", *submission.flags]
        log.info("Uploading %.1f MiB.", package.nbytes / 2**20)
        return cluster.submit(
            re.sub("[^A-Za-z0-9]+", "-", options.run_id)[:40].strip("-"),
            words + ["--force"] * options.force,
            package.finish(),
            resources=resources,
            gpus=gpus,
            runtime_env=runtime_env,
            metadata={RUN_ID: options.run_id, FOLDER: folder},
        )

    if build is not None:
        with new_package() as package:
            if shipped := _try_to_ship(package, build, submission.secrets, survey["has_file"]):
                return start(package, shipped)
    with new_package() as package:
        return start(package, str(build or env_path))


def _install_in_turn(cluster: Cluster, runtime_env: dict[str, Any]) -> None:
    """Have nodes that share a machine install before the job starts.

    They share Ray's folder too, and each builds the environment there anew at its first need.
    """
    local = [node.address for node in cluster.nodes() if Address(node.address, 0).is_loopback]
    for address in local if len(local) > 1 else ():
        list(cluster.run_errand("survey", "", node=address, runtime_env=runtime_env))


def _try_to_ship(
    package: Package, build: Path, secrets: Collection[Path], is_there: bool
) -> str | None:
    try:
        return shipping.ship_build(package, build, secrets)
    except TooLargeError as error:
        if not is_there:
            raise CorralError(
                f"{error} Put the folder {build.parent} at one path on every node, by a shared "
                "disk, the nodes' image or rsync, and give --env that absolute path."
            ) from None
    log.info("The build is too large to ship, so the nodes' own %s is used.", build)
    return None


def _place_learner(
    cluster: Cluster, submission: Submission, folder: str
) -> tuple[dict[str, float], int]:
    """Choose the custom resources and the GPUs for the job's own process."""
    nodes, wanted = cluster.nodes(), list(submission.learner_resources)
    if _BUILT_IN_RESOURCES.intersection(wanted):
        raise CorralError("--learner-resource takes a custom one. For a GPU: --torch-device cuda.")
    jobs = past_jobs(cluster)
    if live := next((job for job in jobs if job.folder == folder and job.is_live), None):
        raise CorralError(
            f"This run is still live as the job {live.job_id}. Stop it, or choose another --run-id."
        )
    home = node_with_results(cluster, jobs, folder)
    if home and not wanted:
        wanted = [f"node:{home}"]
    fitting = [node for node in nodes if all(name in node.resources for name in wanted)]
    if home and [node.address for node in fitting] != [home]:
        log.warning("This run was on %s. Another node has its results only by a shared disk.", home)

    device = submission.settings.torch_settings.device or ""
    has_gpu = any(node.resources.get("GPU", 0) >= 1 for node in fitting)
    uses_gpu = device.startswith("cuda") or (has_gpu and not device)
    # Ray cannot stop a job that has no node yet, so a typo must not get that far.
    if not (submission.waits_for_node or (has_gpu if uses_gpu else fitting)):
        known = sorted({name for node in nodes for name in node.resources} - _BUILT_IN_RESOURCES)
        raise CorralError(
            f"No node has {' and '.join(wanted + ['a GPU'] * uses_gpu)} for the learner. The nodes "
            f"have: {', '.join(known)}. If an autoscaler will add one, give --wait-for-node."
        )
    return dict.fromkeys(wanted, A_SLIVER), int(uses_gpu)


def _requirements(env_path: str) -> list[Requirement]:
    extra = {"extra": "gym" if env_path.startswith("gym:") else ""}
    listed = map(Requirement, requires("corral") or ())
    return [each for each in listed if each.marker is None or each.marker.evaluate(extra)]


def _runtime_env(survey: dict[str, Any], needed: Sequence[Requirement]) -> dict[str, Any]:
    """Have Ray install only what the head lacks, since torch alone takes minutes."""
    versions: dict[str, str] = survey["versions"]
    lacking = {
        each.name: f"{each.name}{each.specifier}"
        for each in needed
        if each.name not in versions or not each.specifier.contains(versions[each.name], True)
    }
    if survey["python"] < _OLDEST_PYTHON or "ray" in lacking:
        raise CorralError(
            f"On the cluster, `python` is {'.'.join(map(str, survey['python']))} with Ray "
            f"{versions.get('ray', 'missing')}. corral needs 3.11 or newer, with "
            f"{lacking.get('ray', 'Ray')}. Activate Ray's environment before `ray start`."
        )
    runtime_env: dict[str, Any] = {"env_vars": {"RAY_JOB_STOP_WAIT_TIME_S": str(_SAVE_PATIENCE_S)}}
    if lacking:
        log.info("Ray will install on each node: %s.", ", ".join(lacking))
        runtime_env["pip"] = list(lacking.values())
        runtime_env["config"] = {"setup_timeout_seconds": _INSTALL_PATIENCE_S}
    return runtime_env
