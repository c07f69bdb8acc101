"""Refusing options that are each valid, but contradict each other or the settings."""

from corral.runtime.options.declaration import flag_name
from corral.runtime.options.table import AllOptions
from trainer_service.config.run import EnvSettings, RunSettings
from trainer_service.core.errors import CorralError


def check_run_options(options: AllOptions, settings: RunSettings) -> None:
    """Raise `CorralError` if the options conflict in how the run starts, saves or listens."""
    checkpoints = settings.checkpoint_settings
    for keyword in ("auto_resume", "stay_open", "resume_from"):
        if keyword in options and checkpoints.force:
            raise CorralError(
                f"{flag_name(keyword)} continues a run and --force replaces it. Give only one."
            )
    if "opponent" in options and any(each.versus for each in settings.behavior_sections):
        raise CorralError("--opponent is for self-play, which versus replaces. Give only one.")
    if "auto_resume" in options and "resume_from" in options:
        raise CorralError(
            "--resume-from would take the run back at every restart of --auto-resume."
        )
    if checkpoints.inference and options.keys() & {"resume_from", "stay_open", "export_to"}:
        raise CorralError(
            "--inference saves nothing, so leave out --resume-from, --stay-open and --export-to."
        )
    if "stay_open" in options and settings.env_settings.env_path:
        raise CorralError("--stay-open is for the Editor, so leave out --env.")
    if "stay_open" in options and options.get("ray_address"):
        raise CorralError("--stay-open is for this machine's Editor, so leave out --ray-address.")

    has_init_path = any(behavior.init_path for behavior in settings.behavior_sections)
    has_source = checkpoints.initialize_from or has_init_path
    if options.keys() & {"keep_lesson", "changed_at"} and not has_source:
        raise CorralError("--keep-lesson and --changed-at need --initialize-from.")

    if ("tls_cert" in options) != ("tls_key" in options):
        raise CorralError("--tls-cert and --tls-key go together.")
    if "plaintext" in options and options.get("tls_cert"):
        raise CorralError("--plaintext switches TLS off and --tls-cert on. Give only one.")


def check_worker_options(options: AllOptions, env: EnvSettings, *, on_cluster: bool) -> None:
    """Raise `CorralError` if the options for workers conflict with each other or the players."""
    workers = options.get("num_workers") or 0
    if env.env_path is None and env.num_envs != 1 and not on_cluster:
        raise CorralError("num_envs above 1 needs a build (--env); the Editor is one player.")
    if env.num_envs == "auto" and workers:
        raise CorralError("--num-envs auto chooses the workers too, so leave out --num-workers.")
    if env.num_envs == "auto" and options.get("policy_lag") == 0:
        raise CorralError(
            "--num-envs auto goes by the clock, so it cannot be used with --policy-lag 0."
        )
    if workers > len(env.player_numbers):
        raise CorralError(
            f"--num-workers {workers} is more than --num-envs {env.num_envs}, and each worker "
            "needs a player."
        )
    if on_cluster:
        _check_cluster_options(options, env)
    elif options.keys() & {"cpus_per_env", "gpus_per_env"}:
        raise CorralError("--cpus-per-env and --gpus-per-env need --ray-address.")


def _check_cluster_options(options: AllOptions, env: EnvSettings) -> None:
    gpus = options.get("gpus_per_env")
    for amount in (options.get("cpus_per_env"), gpus):
        if amount and not 1e-3 <= amount <= 1e4:
            raise CorralError(
                "--cpus-per-env and --gpus-per-env must be 0, or from 0.001 to 10,000."
            )
    if env.env_path is None:
        raise CorralError("A cluster needs --env. An Editor can join later, with corral worker.")
    if options.get("num_workers") == 0:
        raise CorralError("--num-workers 0 means no Ray, so it cannot use a cluster.")
    if options.get("worker_device", "cpu") != "cpu" and not gpus:
        raise CorralError("On a cluster, --worker-device needs --gpus-per-env.")
