"""corral's own flags for the commands that start a run."""

import logging
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import click

from corral.cli import mlagents_flags
from corral.cluster.manifest import Manifest
from corral.credentials import user_path
from corral.runtime.listeners import DEFAULT_PORT
from corral.runtime.preflight import refuse_if_nothing_can_train
from corral.runtime.spec import NetworkOptions, RunSpec, WorkerOptions
from trainer_service.config.loading import load_configuration
from trainer_service.config.parsing.document import Key, read_document
from trainer_service.config.parsing.merging import overlay
from trainer_service.config.run import CheckpointSettings, RunSettings
from trainer_service.core.errors import CorralError
from trainer_service.storage.run_folder import RunFolder
from trainer_service.transport.address import Address
from trainer_service.transport.tls import TlsIdentity
from trainer_service.transport.tokens import TOKEN_VARIABLE, without_token
from workers.envs.registry import kind_of
from workers.envs.unity.environment import EDITOR_PORT
from workers.plan import ClusterPlan

log = logging.getLogger(__name__)

Values = Mapping[str, Any]
"""What click parsed, by the parameters' names."""

FILE = click.Path(path_type=Path, readable=False)


def _option(*names: str, **settings: Any) -> click.Option:
    return click.Option(names, **settings)


CONFIG = click.Argument(["config"], required=False, type=FILE)
DEBUG = _option("--debug", is_flag=True, help="Log more.")
WORKER_DEVICE = _option(
    "--worker-device", metavar="DEVICE", help="Where workers run the policy.  [default: cpu]"
)
SET = _option(
    "--set",
    "assignments",
    multiple=True,
    metavar="KEY=VALUE",
    help="Change any setting, as in behaviors.Ball.hyperparameters.learning_rate=1e-3.",
)
READ_HERE = (
    SET,
    _option(
        "--target-reward",
        metavar="REWARD",
        help="Finish each behavior once its last 100 episodes average this.",
    ),
    _option("--deterministic", is_flag=True, help="Take the likeliest action, never sampling."),
    _option("--torch", "--tensorflow", "framework", is_flag=True, hidden=True),
    _option(
        "--token-file",
        type=FILE,
        metavar="PATH",
        help=f"Require this token on every call. So does {TOKEN_VARIABLE}.",
    ),
)
"""What `corral submit` acts on itself. It passes the two groups below on to the cluster."""

LEARNER = (
    DEBUG,
    _option("--auto-resume", is_flag=True, help="Resume the run if it exists, or else start it."),
    _option(
        "--listen",
        metavar="HOST:PORT",
        help=f"The learner's address.  [default: port {DEFAULT_PORT}, or else a free one, on "
        "127.0.0.1; on a cluster, on 0.0.0.0]",
    ),
    _option("--plaintext", is_flag=True, help="Do not encrypt, even beyond loopback."),
    _option("--tls-cert", metavar="PATH", help="Use this PEM certificate, not a generated one."),
    _option("--tls-key", metavar="PATH", help="That certificate's key."),
    _option(
        "--metrics-port", type=click.IntRange(1, 65535), metavar="PORT", help="Serve Prometheus."
    ),
    _option(
        "--policy-lag",
        type=click.Choice(["0", "1"]),
        help="1 lets players run on during an update; 0 holds them still.  [default: 1]",
    ),
)
WORKERS = (
    _option(
        "--num-workers",
        type=click.IntRange(min=0),
        metavar="N",
        help="Ray actors to share the players; 0 is one worker without Ray.  "
        "[default: by the cores or the nodes]",
    ),
    _option(
        "--cpus-per-env",
        type=click.FloatRange(min=0),
        metavar="N",
        help="A cluster's CPUs to reserve for each player.  [default: 1]",
    ),
    _option(
        "--gpus-per-env",
        type=click.FloatRange(min=0),
        metavar="N",
        help="A cluster's GPUs to reserve for each player.  [default: 0]",
    ),
    WORKER_DEVICE,
)


def _stored_here(options: CheckpointSettings) -> Path | None:
    return RunFolder(options.results_dir, options.run_id).stored_configuration


def read_settings(
    values: Values, find_stored: Callable[[CheckpointSettings], Path | None] = _stored_here
) -> RunSettings:
    """Lay the flags over the YAML file, and check the result.

    Args:
        values: Of a command that starts a run.
        find_stored: Gives the configuration of a run to resume, for when the user names none.

    Raises:
        CorralError: No behaviour could train with them.
    """
    env_path, everywhere = values.get("env_path"), dict[str, Any]()
    if values["deterministic"]:
        everywhere["network_settings"] = {"deterministic": True}
    if values["target_reward"] is not None:
        everywhere[Key("target_reward", "--target-reward")] = values["target_reward"]
    path, flags = values["config"], mlagents_flags.overrides(values)
    if path is None and (stored := _find_configuration(values, find_stored)):
        path, run = stored
        log.info("Using the run's own configuration, %s.", path)
        flags = overlay({"checkpoint_settings": run}, flags)
    configuration = load_configuration(
        path or kind_of(env_path).find_config(env_path or ""),
        flags,
        assignments=values["assignments"],
        everywhere=everywhere,
    )
    refuse_if_nothing_can_train(configuration)
    if values["auto_resume"] and configuration.settings.checkpoint_settings.force:
        raise CorralError("--auto-resume continues a run and --force replaces it. Give only one.")
    if (values["tls_cert"] is None) != (values["tls_key"] is None):
        raise CorralError("--tls-cert and --tls-key go together.")
    if values["plaintext"] and values["tls_cert"]:
        raise CorralError("--plaintext switches TLS off and --tls-cert on. Give only one.")
    if values["framework"] or values["train_model"]:
        log.warning("--torch, --tensorflow and --train are obsolete, and have no effect.")
    return configuration.settings


def read_run_spec(values: Values, environ: Mapping[str, str] | None) -> RunSpec:
    """Say what is to run on this machine.

    Args:
        values: Of `corral train` or `corral learner`.
        environ: The user's environment variables, or None to start no workers.

    Raises:
        CorralError: They hold a mistake.
    """
    settings = read_settings(values).with_seed()
    settings = _settle_start(settings, auto_resume=values["auto_resume"])
    manifest = Manifest.read(values["manifest"]) if values.get("manifest") else None
    identity = manifest.identity if manifest else None
    if values["tls_cert"]:
        identity = TlsIdentity.read(user_path(values["tls_cert"]), user_path(values["tls_key"]))
    access = NetworkOptions(
        listen=None if values["listen"] is None else Address.parse(values["listen"]),
        token_file=values["token_file"],
        verifier=manifest.verifier if manifest else None,
        identity=identity,
        metrics_port=values["metrics_port"],
        plaintext=values["plaintext"],
    )
    options = None if environ is None else _read_crew(values, settings, environ, manifest)
    if options and options.cluster and access.listen and access.listen.is_loopback:
        log.warning("Workers on other machines cannot reach --listen %s.", access.listen)
    return RunSpec(settings, access, options, lockstep=values["policy_lag"] == "0")


def check_worker_flags(values: Values, settings: RunSettings, *, on_cluster: bool) -> None:
    """Look for flags about the workers that are at odds with each other.

    Args:
        values: Of a command that has the `WORKERS` flags.
        settings: From `read_settings`.
        on_cluster: Whether the workers run there.

    Raises:
        CorralError: Some are.
    """
    env, workers = settings.env_settings, values["num_workers"]
    amounts = [n for n in (values["cpus_per_env"], values["gpus_per_env"]) if n is not None]
    wants_gpu = values["worker_device"] not in (None, "cpu")
    mistakes = {
        "num_envs above 1 needs a build (--env); the Editor is one player.": (
            env.env_path is None and env.num_envs > 1 and not on_cluster
        ),
        f"--num-workers {workers} is more than --num-envs {env.num_envs}, and each worker needs a "
        "player.": (workers or 0) > env.num_envs,
        "--cpus-per-env and --gpus-per-env need --ray-address.": amounts and not on_cluster,
        "--cpus-per-env and --gpus-per-env must be 0, or from 0.001 to 10,000.": not all(
            n == 0 or 1e-3 <= n <= 1e4 for n in amounts
        ),
        "A cluster needs --env. An Editor can join later, with corral worker.": (
            on_cluster and env.env_path is None
        ),
        "--num-workers 0 means no Ray, so it cannot use a cluster.": on_cluster and workers == 0,
        "On a cluster, --worker-device needs --gpus-per-env.": (
            on_cluster and wants_gpu and not values["gpus_per_env"]
        ),
    }
    for message, is_made in mistakes.items():
        if is_made:
            raise CorralError(message)


def _find_configuration(
    values: Values, find_stored: Callable[[CheckpointSettings], Path | None]
) -> tuple[Path, dict[str, Any]] | None:
    """Return the stored file of a run to resume, and the keys that only this command decides."""
    flags = {"checkpoint_settings": mlagents_flags.overrides(values).get("checkpoint_settings", {})}
    assignments = [
        each for each in values["assignments"] if each.startswith("checkpoint_settings.")
    ]
    options = load_configuration(None, flags, assignments=assignments).settings.checkpoint_settings
    if not ((options.resume or values["auto_resume"]) and (stored := find_stored(options))):
        return None
    return stored, options.model_dump(include={"results_dir", "run_id", "resume", "inference"})


def _settle_start(settings: RunSettings, *, auto_resume: bool) -> RunSettings:
    """Decide whether to resume, and if so recall which run this one was initialised from."""
    options = settings.checkpoint_settings
    folder, source = RunFolder(options.results_dir, options.run_id), options.initialize_from
    resume = folder.has_trained if auto_resume else options.resume
    if resume and (stored := folder.stored_configuration):
        with suppress(CorralError, LookupError, TypeError):
            source = read_document(stored)["checkpoint_settings"]["initialize_from"]
        if options.initialize_from not in (None, source):
            log.warning("initialize_from is ignored, since the run is resumed.")
    changes = {"resume": resume, "initialize_from": source and str(source)}
    return settings.model_copy(update={"checkpoint_settings": options.model_copy(update=changes)})


def _read_crew(
    values: Values, settings: RunSettings, environ: Mapping[str, str], manifest: Manifest | None
) -> WorkerOptions:
    address, workers, device = values["ray_address"], values["num_workers"], values["worker_device"]
    check_worker_flags(values, settings, on_cluster=address is not None)
    if values["base_port"] is not None and settings.env_settings.env_path is None:
        log.warning("--base-port is for builds. The Editor calls port %d.", EDITOR_PORT)
    if address is None:
        return WorkerOptions(without_token(environ), workers, device or "cpu")
    if "://" in address or address in ("", "local"):
        raise CorralError(
            "--ray-address is the head's HOST:6379, or auto, as seen from one of the cluster's "
            "nodes. From elsewhere, use corral submit --address http://HOST:8265."
        )
    amounts = {
        key: values[key] for key in ("cpus_per_env", "gpus_per_env") if values[key] is not None
    }
    shipment: Values = {"is_shipped": True, "executables": manifest.executables} if manifest else {}
    cluster = ClusterPlan(address=address, **amounts, **shipment)
    return WorkerOptions({}, workers, device or "cpu", cluster)
