"""Keeping a resumed run's own configuration from naming a program that the user has not named.

A run's folder may come from someone else, and its `env_path` is launched or imported.
"""

import re
import socket

from corral.credentials import token_file
from corral.runtime.options.values import overrides
from corral.runtime.request import RunRequest
from corral.runtime.settings.remembered import Command, launched_path
from trainer_service.config.loading import load_configuration
from trainer_service.config.parsing.assignments import key_of
from trainer_service.config.run import EnvSettings, RunSettings
from trainer_service.core.errors import CorralError
from trainer_service.core.output.commands import command_line
from trainer_service.core.output.logs import printable, without_warnings
from trainer_service.runs.stored_run import EVENTS, StoredRun
from workers.envs.registry import is_build, runs_users_code


def named_by_user(request: RunRequest, settings: RunSettings) -> EnvSettings:
    """Return the environment without any path or arguments that only the run's folder names."""
    env = settings.env_settings
    checkpoints = settings.checkpoint_settings
    if request.config is not None:
        return env
    run = StoredRun.named(checkpoints.results_dir, checkpoints.run_id)
    now = given_now(request)
    before = Command.read(run) or Command()
    is_path_named = env.env_path in (now.env_path, before.flags.get("env"))
    is_path_named |= launched_path(env.env_path) == before.env_path
    are_args_named = env.env_args in (now.env_args, tuple(before.env_args))
    if (is_path_named and are_args_named) or _was_trained_here_without_record(run):
        return env
    return EnvSettings(
        env_path=env.env_path if is_path_named else None,
        env_args=env.env_args if are_args_named else (),
    )


def check_launch(env: EnvSettings, named: EnvSettings) -> None:
    """Raise `CorralError` if `env` would run code, and is not as the user has `named` it."""
    is_named = env.env_path == named.env_path and env.env_args == named.env_args
    if is_named or not runs_users_code(env.env_path):
        return
    flags = ["--env", env.env_path]
    if env.env_args:
        flags += ["--env-args", *env.env_args]
    verb = "launch" if is_build(env.env_path) else "import"
    raise CorralError(
        f"This run's configuration would {verb} something that you have not named for it on "
        f"this machine. If you trust it, add: {printable(command_line(flags))}\n"
        "Or give --env, and any --env-args, of your own."
    )


def given_now(request: RunRequest) -> EnvSettings:
    """Return the environment that the request's own flags name."""
    keys = ("env_settings", "env_settings.env_path", "env_settings.env_args")
    flags = {"env_settings": overrides(request.options).get("env_settings", {})}
    assignments = [each for each in request.assignments if key_of(each) in keys]
    with without_warnings():
        given = load_configuration(None, flags, assignments=assignments)
    return given.settings.env_settings


def _was_trained_here_without_record(run: StoredRun) -> bool:
    """A run of format 2 has no signed record, but has left its token and this host's name."""
    if run.command() or not token_file(str(run.path.resolve())).exists():
        return False
    events = [file.name for file in run.result_files() if file.name.startswith(EVENTS)]
    host = re.escape(socket.gethostname())
    own_events = re.compile(rf"{EVENTS}\d+\.\d+\.{host}\.\d+")
    return bool(events) and all(own_events.fullmatch(name) for name in events)
