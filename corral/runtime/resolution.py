"""Resolving a `RunRequest` to the `RunSpec` that this machine is to start."""

import logging
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from corral.cluster.package import Manifest
from corral.credentials import expand_user
from corral.runtime.editor.series import Series
from corral.runtime.options.table import AllOptions
from corral.runtime.preflight import check_preflight
from corral.runtime.request import RunRequest
from corral.runtime.settings.auto_flag import AutoFlag
from corral.runtime.settings.conflicts import check_run_options, check_worker_options
from corral.runtime.settings.launch_check import check_launch, named_by_user
from corral.runtime.settings.overlay import locate_run, overlay_settings
from corral.runtime.settings.remembered import NOTHING_REMEMBERED, Remembered, recall
from corral.runtime.spec import NetworkOptions, RunSpec, WorkerOptions
from trainer_service.config.run import CheckpointSettings, EnvSettings, RunSettings
from trainer_service.core.errors import CorralError
from trainer_service.runs.run_folder import RunFolder
from trainer_service.runs.stored_run import StoredRun
from trainer_service.transport.address import Address
from trainer_service.transport.endpoints import check_handshake
from trainer_service.transport.tls import TlsIdentity
from trainer_service.transport.tokens import without_token
from workers.envs.unity.environment import EDITOR_PORT
from workers.plan import ClusterPlan

log = logging.getLogger(__name__)


def resolve_run_spec(request: RunRequest, environ: Mapping[str, str] | None) -> RunSpec:
    """Resolve a request to the run that this machine is to start.

    Args:
        environ: The user's environment variables, for the players. None starts no workers.

    Raises:
        CorralError: The request or a file that it names is invalid.
    """
    series = None
    if "stay_open" in request.options:
        first = locate_run(request)
        series = Series(first.results_dir, first.run_id)
        if newest_id := series.newest():
            request = request.with_options(run_id=newest_id)
    remembered = _recall_if_resumed(request)
    try:
        return _resolve_spec(request, environ, remembered, series)
    except CorralError as error:
        kept = remembered.describe()
        if not kept:
            raise
        raise CorralError(
            f"{error}\nThe run keeps these from before: {kept}. --fresh-flags drops them."
        ) from None


def _find_local_configuration(location: CheckpointSettings) -> Path | None:
    return RunFolder(location.results_dir, location.run_id).stored_configuration


def resolve_settings(
    request: RunRequest,
    find_stored: Callable[[CheckpointSettings], Path | None] = _find_local_configuration,
    remembered: Remembered = NOTHING_REMEMBERED,
) -> RunSettings:
    """Overlay the settings, and check that a run can start with them.

    Args:
        find_stored: Returns the stored configuration of a resumed run.

    Raises:
        CorralError: The settings are invalid, flags conflict, or no behaviour could train.
    """
    location = locate_run(request)
    stored = find_stored(location) if location.resume or request.may_resume else None
    auto = AutoFlag.of(request, stored)
    configuration = overlay_settings(request, auto, stored, remembered)
    settings = configuration.settings
    check_preflight(configuration)
    check_run_options(remembered.options | request.options, settings)
    if request.options.keys() & {"torch", "tensorflow", "train"}:
        log.warning("--torch, --tensorflow and --train are obsolete, and have no effect.")
    if "manifest" in request.options:  # `corral submit` has recorded `auto_flag` already.
        return settings
    return settings.with_checkpoint_settings(auto_flag=auto.is_on)


def _recall_if_resumed(request: RunRequest) -> Remembered:
    location = locate_run(request)
    may_resume = location.resume or request.may_resume
    if not may_resume or location.inference or "manifest" in request.options:
        return NOTHING_REMEMBERED
    folder = RunFolder(location.results_dir, location.run_id)
    auto = AutoFlag.of(request, folder.stored_configuration)
    return recall(request, StoredRun(folder.path), auto)


def _resolve_spec(
    request: RunRequest,
    environ: Mapping[str, str] | None,
    remembered: Remembered,
    series: Series | None,
) -> RunSpec:
    options = remembered.options | request.options
    settings = resolve_settings(request, remembered=remembered).with_seed()
    settings = _resolve_resume(settings, request)
    named_env = named_by_user(request, settings)
    if environ is not None:
        check_launch(settings.env_settings, named_env)

    manifest_path = options.get("manifest")
    manifest = None if manifest_path is None else Manifest.read(Path(manifest_path))
    network = _resolve_network(options, manifest)
    workers = None
    if environ is not None:
        workers = _resolve_workers(options, settings.env_settings, environ, manifest)
    if workers and workers.cluster and network.listen and network.listen.is_loopback:
        log.warning("Workers on other machines cannot reach --listen %s.", network.listen)

    export_to = options.get("export_to")
    return RunSpec(
        settings,
        network,
        workers,
        lockstep=options.get("policy_lag") == 0,
        default_device="cuda" if manifest and manifest.has_gpu else None,
        resume_from=options.get("resume_from"),
        export_to=None if export_to is None else expand_user(export_to).absolute(),
        series=series,
        given_keys=remembered.newly_set_keys,
        command=remembered.record.updated(request, named_env).to_signed_json(),
    )


def _resolve_resume(settings: RunSettings, request: RunRequest) -> RunSettings:
    """Decide whether to resume. A resumed run keeps the `initialize_from` that it started with."""
    checkpoints = settings.checkpoint_settings
    folder = RunFolder(checkpoints.results_dir, checkpoints.run_id)
    if "resume_from" in request.options:
        resume = True
    elif request.resumes_if_trained:
        resume = folder.has_trained
    else:
        resume = checkpoints.resume

    initial_run = checkpoints.initialize_from
    if resume and folder.stored_configuration:
        initial_run = folder.stored_initialize_from(default=initial_run)
        is_ignored = checkpoints.initialize_from not in (None, initial_run)
        if is_ignored and "stay_open" not in request.options:
            log.warning("initialize_from is ignored, since the run is resumed.")
    return settings.with_checkpoint_settings(resume=resume, initialize_from=initial_run)


def _resolve_network(options: AllOptions, manifest: Manifest | None) -> NetworkOptions:
    identity = None
    if manifest and manifest.certificate:
        identity = manifest.certificate.take_identity()
    certificate = options.get("tls_cert")
    private_key = options.get("tls_key")
    if certificate and private_key is not None:
        identity = TlsIdentity.read(expand_user(certificate), expand_user(private_key))
        check_handshake(identity)
    listen = options.get("listen")
    token_file = options.get("token_file")
    return NetworkOptions(
        listen=None if listen is None else Address.parse(listen),
        token_file=None if token_file is None else Path(token_file),
        verifier=manifest.verifier if manifest else None,
        identity=identity,
        metrics_port=options.get("metrics_port"),
        plaintext=options.get("plaintext", False),
    )


def _resolve_workers(
    options: AllOptions, env: EnvSettings, environ: Mapping[str, str], manifest: Manifest | None
) -> WorkerOptions:
    address = options.get("ray_address")
    num_workers = options.get("num_workers")
    device = options.get("worker_device") or "cpu"
    check_worker_options(options, env, on_cluster=address is not None)
    if "base_port" in options and env.env_path is None:
        log.warning("--base-port is for builds. The Editor calls port %d.", EDITOR_PORT)
    if address is None:
        # Added players get workers of their own, as does the Editor, so Ray would only be slow.
        if env.num_envs == "auto" or "stay_open" in options:
            num_workers = 0
        return WorkerOptions(without_token(environ), num_workers, device)
    if "://" in address or address in ("", "local"):
        raise CorralError(
            "--ray-address is the head's HOST:6379, or auto, as seen from one of the cluster's "
            "nodes. From elsewhere, use corral submit --address http://HOST:8265."
        )
    resources = ("cpus_per_env", "gpus_per_env")
    fields: dict[str, Any] = {name: value for name, value in options.items() if name in resources}
    if manifest:
        fields |= {"is_shipped": True, "executables": manifest.executables}
    return WorkerOptions({}, num_workers, device, ClusterPlan(address=address, **fields))
