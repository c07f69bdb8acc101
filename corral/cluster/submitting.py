"""Packaging a run and starting it as a Ray job."""

import logging
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from corral.cluster import results, shipping
from corral.cluster.dependencies import list_requirements, prepare_runtime_env
from corral.cluster.jobs import Cluster
from corral.cluster.package import (
    Certificate,
    Manifest,
    Package,
    PackageTooLargeError,
    temporary_package,
)
from corral.cluster.placement import Placement, place_learner
from trainer_service.config.run import RunSettings
from trainer_service.core.errors import CorralError
from trainer_service.transport.tls import ca_certificate, certify
from trainer_service.transport.tokens import TokenVerifier
from workers.envs.registry import is_build

log = logging.getLogger(__name__)

_MANIFEST = "manifest.json"


class Submission(NamedTuple):
    """Everything needed to start a run on a cluster.

    Attributes:
        settings: The run's settings, which this machine has validated.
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
    env_path = str(settings.env_settings.env_path)
    build = shipping.find_local_build(env_path)
    if build is not None:
        env_path = str(build)
    placement = place_learner(
        cluster,
        results.remote_run_folder(settings.checkpoint_settings),
        resources=submission.learner_resources,
        device=settings.torch_settings.device,
        wait_for_node=submission.wait_for_node,
    )
    needed = list_requirements(env_path)
    names = [requirement.name for requirement in needed]
    (probe,) = cluster.run_node_task("probe", env_path, *names)
    if build is None and is_build(env_path) and not probe["has_file"]:
        log.warning(
            "The build %s is neither here nor on the head. Workers fail on any node that lacks it.",
            env_path,
        )
    job = _Job(cluster, submission, placement, prepare_runtime_env(cluster, probe, needed))

    if build is not None:
        with temporary_package() as package:
            if shipped := _try_to_ship(package, build, submission.secrets, probe["has_file"]):
                return job.start(package, shipped)
    with temporary_package() as package:
        return job.start(package, env_path)


@dataclass(frozen=True)
class _Job:
    """A submission that has a place on a cluster."""

    cluster: Cluster
    submission: Submission
    placement: Placement
    runtime_env: dict[str, Any]

    def start(self, package: Package, env_path: str) -> str:
        """Complete the package and upload it, and return the job's id."""
        submission = self.submission
        shipping.ship_modules(package, submission.settings)
        shipping.ship_settings(package, submission.settings, env_path)
        if submission.has_own_certificate or not submission.has_tls:
            self._add_manifest(package, certificate=None)
            return self._upload(package, self.placement)
        resources, gpus = self.placement
        with self.cluster.making_key(resources, gpus, self.runtime_env) as key:
            certificate = Certificate(
                chain=certify(key.public_key, submission.token),
                authority=ca_certificate(submission.token),
                key_file=key.key_file,
            )
            self._add_manifest(package, certificate)
            return self._upload(package, self.placement.on_node(key.node))

    def _add_manifest(self, package: Package, certificate: Certificate | None) -> None:
        verifier = TokenVerifier.for_token(self.submission.token)
        if self.submission.has_tls:
            verifier = replace(verifier, proof_key="")
        manifest = Manifest(
            verifier=verifier,
            certificate=certificate,
            executables=tuple(package.executables),
            has_gpu=self.placement.gpus > 0,
        )
        package.add_text(_MANIFEST, manifest.model_dump_json())

    def _upload(self, package: Package, placement: Placement) -> str:
        options = self.submission.settings.checkpoint_settings
        command = [
            "corral",
            "train",
            shipping.CONFIG,
            "--ray-address=auto",
            f"--manifest={_MANIFEST}",
            f"--results-dir={results.remote_results_dir(options)}",
            *self.submission.flags,
        ]
        if options.force:
            command.append("--force")
        job_name = re.sub("[^A-Za-z0-9]+", "-", options.run_id)[:40].strip("-")
        log.info("Uploading %.1f MiB.", package.nbytes / 2**20)
        return self.cluster.submit(
            job_name,
            command,
            package.finish(),
            resources=placement.resources,
            gpus=placement.gpus,
            runtime_env=self.runtime_env,
            metadata={
                results.RUN_ID_KEY: options.run_id,
                results.FOLDER_KEY: results.remote_run_folder(options),
            },
        )


def _try_to_ship(
    package: Package, build: Path, secrets: Collection[Path], exists_on_cluster: bool
) -> str | None:
    """Return the job's `--env`, or None if the build is too large and the nodes have their own."""
    try:
        return shipping.ship_build(package, build, secrets)
    except PackageTooLargeError as error:
        if not exists_on_cluster:
            raise CorralError(
                f"{error} Put the folder {build.parent} at one path on every node, by a shared "
                "disk, the nodes' image or rsync, and give --env that absolute path."
            ) from None
    log.info("The build is too large to ship, so the job uses the nodes' own %s.", build)
    return None
