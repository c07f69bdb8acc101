"""Resolving a `RunRequest` to the `RunSpec` that this machine is to start."""

import logging
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from corral.cluster.package import Manifest
from corral.credentials import expand_user
from corral.runtime.launch_check import check_launch, named_by_user
from corral.runtime.preflight import check_preflight
from corral.runtime.remembered import Command, recall, was_given_auto
from corral.runtime.request import RunRequest
from corral.runtime.series import Series
from corral.runtime.setting_flags import overrides
from corral.runtime.spec import NetworkOptions, RunSpec, WorkerOptions
from trainer_service.config.loading import load_configuration
from trainer_service.config.named_plugins import find_local_plugins
from trainer_service.config.parsing.assignments import apply_assignment, key_of
from trainer_service.config.parsing.document import Key
from trainer_service.config.parsing.merging import overlay
from trainer_service.config.run import CheckpointSettings, RunSettings
from trainer_service.core import plugins
from trainer_service.core.errors import CorralError
from trainer_service.core.output.logs import without_warnings
from trainer_service.runs.run_folder import RunFolder
from trainer_service.transport.address import Address
from trainer_service.transport.endpoints import check_handshake
from trainer_service.transport.tls import TlsIdentity
from trainer_service.transport.tokens import without_token
from workers.envs.registry import kind_of
from workers.envs.unity.environment import EDITOR_PORT
from workers.plan import ClusterPlan

log = logging.getLogger(__name__)

_ConfigFinder = Callable[[CheckpointSettings], Path | None]
_LOCATING_KEYS = ("results_dir", "run_id", "resume", "load_model", "inference")


def resolve_run_spec(request: RunRequest, environ: Mapping[str, str] | None) -> RunSpec:
    """Resolve a request to the run that this machine is to start.

    Args:
        environ: The user's environment variables, for the players. None starts no workers.

    Raises:
        CorralError: The request or a file that it names is invalid.
    """
    options = _locate(request)
    series = None
    if request.stay_open:
        series = Series(options.results_dir, options.run_id)
        request = _for_newest_run(request, series)
        options = _locate(request)
    earlier = Command()
    if (options.resume or request.may_resume) and not (options.inference or request.manifest):
        request, earlier = recall(request, RunFolder(options.results_dir, options.run_id))
    try:
        return _resolve_spec(request, environ, earlier, series)
    except CorralError as error:
        if not earlier.reused:
            raise
        raise CorralError(
            f"{error}\nThe run keeps these from before: {earlier.reused}. --fresh-flags drops them."
        ) from None


def _resolve_spec(
    request: RunRequest, environ: Mapping[str, str] | None, earlier: Command, series: Series | None
) -> RunSpec:
    settings = resolve_settings(request).with_seed()
    settings = _resolve_resume(settings, request)
    named_env = named_by_user(request, settings)
    if environ is not None:
        check_launch(settings.env_settings, named_env)
    manifest = Manifest.read(request.manifest) if request.manifest else None
    identity = manifest.certificate.take_identity() if manifest and manifest.certificate else None
    if request.tls_cert and request.tls_key is not None:
        identity = TlsIdentity.read(expand_user(request.tls_cert), expand_user(request.tls_key))
        check_handshake(identity)
    network = NetworkOptions(
        listen=None if request.listen is None else Address.parse(request.listen),
        token_file=request.token_file,
        verifier=manifest.verifier if manifest else None,
        identity=identity,
        metrics_port=request.metrics_port,
        plaintext=request.plaintext,
    )
    workers = None if environ is None else _resolve_workers(request, settings, environ, manifest)
    if workers and workers.cluster and network.listen and network.listen.is_loopback:
        log.warning("Workers on other machines cannot reach --listen %s.", network.listen)
    device = "cuda" if manifest and manifest.has_gpu else None
    step = request.resume_from
    return RunSpec(
        settings,
        network,
        workers,
        lockstep=request.policy_lag == 0,
        default_device=device,
        resume_from="best" if step == "best" else None if step is None else int(step),
        export_to=request.export_to and expand_user(request.export_to).absolute(),
        series=series,
        given_keys=earlier.given_keys,
        command=earlier.updated(request, named_env).to_signed_json(),
    )


def _local_stored_config(options: CheckpointSettings) -> Path | None:
    return RunFolder(options.results_dir, options.run_id).stored_configuration


def resolve_settings(
    request: RunRequest, find_stored: _ConfigFinder = _local_stored_config
) -> RunSettings:
    """Load the YAML file, apply the flags to it, and validate the result.

    Args:
        find_stored: Returns the stored configuration of a resumed run, if the user names no file.

    Raises:
        CorralError: The settings are invalid, flags conflict, or no behaviour could train.
    """
    behavior_overrides = dict[str, Any]()
    if request.deterministic:
        behavior_overrides["network_settings"] = {"deterministic": True}
    if request.target_reward is not None:
        behavior_overrides[Key("target_reward", "--target-reward")] = request.target_reward
    path = request.config
    flags = overrides(request.setting_flags)
    env_path = flags.get("env_settings", {}).get("env_path")
    options = _locate(request)
    stored = find_stored(options) if options.resume or request.may_resume else None
    uses_stored = stored is not None and path is None
    implies_auto = not uses_stored and (path is None or was_given_auto(stored))
    if uses_stored:
        for assignment in request.assignments:  # Only these are the user's own.
            with suppress(CorralError):
                apply_assignment(own := dict[str, Any](), assignment)
                plugins.trust(find_local_plugins(own))
        path = stored
        checkpoint_keys = options.model_dump(include=set(_LOCATING_KEYS))
        log.info("Using the run's own configuration, %s.", path)
        flags = overlay({"checkpoint_settings": checkpoint_keys}, flags)
    configuration = load_configuration(
        kind_of(env_path).find_config(env_path or "") if path is None else path,
        flags,
        assignments=request.assignments,
        behavior_overrides=behavior_overrides,
        auto=request.auto,
        implies_auto=implies_auto,
        is_users_own=not uses_stored,
    )
    if path and configuration.set_aside:
        source = path if isinstance(path, Path) else "the configuration"
        log.info(
            "--auto sets aside these keys of %s: %s.", source, ", ".join(configuration.set_aside)
        )
    check_preflight(configuration)
    _check_run_flags(request, configuration.settings)
    if request.torch or request.tensorflow or "train" in request.setting_flags:
        log.warning("--torch, --tensorflow and --train are obsolete, and have no effect.")
    settings = configuration.settings
    auto_flag = request.auto
    if auto_flag is None:
        auto_flag = implies_auto or bool(uses_stored and was_given_auto(stored))
    if request.manifest:  # The command that submitted the job has decided.
        return settings
    return _with_options(settings, auto_flag=auto_flag)


def _check_run_flags(request: RunRequest, settings: RunSettings) -> None:
    options = settings.checkpoint_settings
    env = settings.env_settings
    continuing = "--resume-from"
    if request.auto_resume or request.stay_open:
        continuing = "--auto-resume" if request.auto_resume else "--stay-open"
    saving = request.resume_from, request.stay_open, request.export_to
    _raise_first(
        {
            f"{continuing} continues a run and --force replaces it. Give only one.": (
                request.may_resume and options.force
            ),
            "--resume-from would take the run back at every restart of --auto-resume.": (
                request.auto_resume and request.resume_from
            ),
            "--inference saves nothing, so leave out --resume-from, --stay-open and --export-to.": (
                options.inference and any(saving)
            ),
            "--stay-open is for the Editor, so leave out --env.": request.stay_open
            and env.env_path,
            "--stay-open is for this machine's Editor, so leave out --ray-address.": (
                request.stay_open and request.ray_address
            ),
            "--keep-lesson and --changed-at need --initialize-from.": (
                request.setting_flags.keys() & {"keep_lesson", "changed_at"}
                and not (options.initialize_from or _has_init_path(settings))
            ),
            "--tls-cert and --tls-key go together.": (
                (request.tls_cert is None) != (request.tls_key is None)
            ),
            "--plaintext switches TLS off and --tls-cert on. Give only one.": (
                request.plaintext and request.tls_cert
            ),
        }
    )


def _has_init_path(settings: RunSettings) -> bool:
    return any(b and b.init_path for b in (settings.default_settings, *settings.behaviors.values()))


def _raise_first(conflicts: Mapping[str, object]) -> None:
    for message, applies in conflicts.items():
        if applies:
            raise CorralError(message)


def check_worker_flags(request: RunRequest, settings: RunSettings, *, on_cluster: bool) -> None:
    """Raise `CorralError` if the worker flags conflict with each other or with the settings."""
    env = settings.env_settings
    workers = request.num_workers
    resources = [n for n in (request.cpus_per_env, request.gpus_per_env) if n is not None]
    wants_gpu = request.worker_device not in (None, "cpu")
    is_auto = env.num_envs == "auto"
    conflicts = {
        "num_envs above 1 needs a build (--env); the Editor is one player.": (
            env.env_path is None and env.num_envs != 1 and not on_cluster
        ),
        "--num-envs auto chooses the workers too, so leave out --num-workers.": is_auto and workers,
        "--num-envs auto goes by the clock, so it cannot be used with --policy-lag 0.": (
            is_auto and request.policy_lag == 0
        ),
        f"--num-workers {workers} is more than --num-envs {env.num_envs}, and each worker needs a "
        "player.": (workers or 0) > len(env.player_numbers),
        "--cpus-per-env and --gpus-per-env need --ray-address.": resources and not on_cluster,
        "--cpus-per-env and --gpus-per-env must be 0, or from 0.001 to 10,000.": not all(
            n == 0 or 1e-3 <= n <= 1e4 for n in resources
        ),
        "A cluster needs --env. An Editor can join later, with corral worker.": (
            on_cluster and env.env_path is None
        ),
        "--num-workers 0 means no Ray, so it cannot use a cluster.": on_cluster and workers == 0,
        "On a cluster, --worker-device needs --gpus-per-env.": (
            on_cluster and wants_gpu and not request.gpus_per_env
        ),
    }
    _raise_first(conflicts)


def _locate(request: RunRequest) -> CheckpointSettings:
    """Read only the settings that say which run is meant, since the others may depend on it."""
    section = "checkpoint_settings"
    with without_warnings():
        written = request.read_config().get(section)
        if not isinstance(written, dict):
            written = {}
        data = {section: {key: written[key] for key in written if key in _LOCATING_KEYS}}
        flags = {section: overrides(request.setting_flags).get(section, {})}
        assignments = [
            each for each in request.assignments if key_of(each).startswith(f"{section}.")
        ]
        try:
            return load_configuration(
                data, flags, assignments=assignments
            ).settings.checkpoint_settings
        except CorralError:
            load_configuration(request.config, flags, assignments=assignments)  # cites the line
            raise


def _for_newest_run(request: RunRequest, series: Series) -> RunRequest:
    if (run_id := series.newest()) is None:
        return request
    return request.model_copy(update={"setting_flags": {**request.setting_flags, "run_id": run_id}})


def _resolve_resume(settings: RunSettings, request: RunRequest) -> RunSettings:
    """Decide whether to resume. A resumed run keeps the `initialize_from` that it started with."""
    options = settings.checkpoint_settings
    folder = RunFolder(options.results_dir, options.run_id)
    initial_run = options.initialize_from
    resume = folder.has_trained if request.auto_resume or request.stay_open else options.resume
    resume |= request.resume_from is not None
    if resume and folder.stored_configuration:
        initial_run = folder.stored_initialize_from(default=initial_run)
        if options.initialize_from not in (None, initial_run) and not request.stay_open:
            log.warning("initialize_from is ignored, since the run is resumed.")
    return _with_options(settings, resume=resume, initialize_from=initial_run)


def _with_options(settings: RunSettings, **changes: Any) -> RunSettings:
    options = settings.checkpoint_settings.model_copy(update=changes)
    return settings.model_copy(update={"checkpoint_settings": options})


def _resolve_workers(
    request: RunRequest,
    settings: RunSettings,
    environ: Mapping[str, str],
    manifest: Manifest | None,
) -> WorkerOptions:
    address = request.ray_address
    device = request.worker_device or "cpu"
    check_worker_flags(request, settings, on_cluster=address is not None)
    if "base_port" in request.setting_flags and settings.env_settings.env_path is None:
        log.warning("--base-port is for builds. The Editor calls port %d.", EDITOR_PORT)
    if address is None:
        # Added players get workers of their own, as does the Editor, so Ray would only be slow.
        is_local = settings.env_settings.num_envs == "auto" or request.stay_open
        workers = 0 if is_local else request.num_workers
        return WorkerOptions(without_token(environ), workers, device)
    if "://" in address or address in ("", "local"):
        raise CorralError(
            "--ray-address is the head's HOST:6379, or auto, as seen from one of the cluster's "
            "nodes. From elsewhere, use corral submit --address http://HOST:8265."
        )
    fields = request.model_dump(include={"cpus_per_env", "gpus_per_env"}, exclude_none=True)
    if manifest:
        fields |= {"is_shipped": True, "executables": manifest.executables}
    return WorkerOptions({}, request.num_workers, device, ClusterPlan(address=address, **fields))
