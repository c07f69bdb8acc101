"""The rule for a resume: what the user gives now wins, and the rest is as it was.

A run's folder keeps the flags that it was given. A folder may come from someone else, and flags
name programs, folders and ports. So the record is signed, and only this user's own counts.
"""

import hmac
import logging
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from copy import deepcopy
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel, Field, ValidationError

from corral.credentials import expand_user, sign
from corral.runtime.request import RunRequest, flag_name
from corral.runtime.setting_flags import SETTING_FLAGS
from trainer_service.config.parsing.assignments import (
    Assignment,
    apply_assignment,
    has_key,
    key_of,
    read_assignment,
)
from trainer_service.config.parsing.auto_flag import apply_auto_flag
from trainer_service.config.parsing.document import read_document
from trainer_service.config.run import EnvSettings
from trainer_service.core.errors import CorralError
from trainer_service.core.output.logs import without_warnings
from trainer_service.runs.run_folder import RunFolder
from trainer_service.runs.stored_run import StoredRun
from workers.envs.registry import is_build

log = logging.getLogger(__name__)

# The dotted key of each flag that overrides one, except those that say how to start the run.
_SETTING_KEYS = {
    flag.keyword: f"{section}.{flag.yaml_key or flag.keyword}"
    for section, flags in SETTING_FLAGS.items()
    for flag in flags
    if section != "checkpoint_settings" or flag.keyword == "checkpoint_seconds"
}
_BEHAVIOR_KEYS = {
    "target_reward": "default_settings.target_reward",
    "deterministic": "default_settings.network_settings.deterministic",
}
_PATH_FLAGS = ("export_to", "token_file", "tls_cert", "tls_key")
_TLS_FLAGS = {"plaintext", "tls_cert", "tls_key"}
_CLUSTER_FLAGS = {"ray_address", "cpus_per_env", "gpus_per_env"}
_BUILD_FLAGS = {"env_args", "num_envs", "base_port", *_CLUSTER_FLAGS}
_RUN_FLAGS = {
    *("policy_lag", "listen", "metrics_port", "num_workers", "worker_device"),
    *(*_PATH_FLAGS, *_TLS_FLAGS, *_CLUSTER_FLAGS),
}


class Command(BaseModel, frozen=True):
    """What a run has been given on the command line, over all its resumes.

    Attributes:
        flags: By keyword.
        assignments: One for each `--set`.
        env_path: What the run last launched, with `env_args`, whether a flag or a file named it.
        reused: The flags that this resume takes from before, as text.
        given_keys: The keys that this resume sets anew with `--set`.
    """

    flags: dict[str, Any] = {}
    assignments: list[Assignment] = []
    env_path: str | None = None
    env_args: list[str] = []
    reused: str = Field(default="", exclude=True)
    given_keys: frozenset[str] = Field(default=frozenset(), exclude=True)

    @classmethod
    def read(cls, run: StoredRun) -> Self | None:
        """Return a run's record, unless it is missing, damaged or someone else's."""
        signature, _, content = (run.command() or b"").partition(b"\n")
        with suppress(CorralError, ValidationError):
            if content and hmac.compare_digest(signature.strip(), sign(content).encode()):
                return cls.model_validate_json(content)
        return None

    def updated(self, request: RunRequest, env: EnvSettings) -> "Command":
        """Add what a request gives. `env` must be one that the user has named."""
        assignments = {key_of(each): each for each in (*self.assignments, *request.assignments)}
        return Command(
            flags=self.flags | _given_flags(request),
            assignments=[a for key, a in assignments.items() if not key.startswith("checkpoint_")],
            env_path=launched_path(env.env_path),
            env_args=list(env.env_args),
        )

    def to_signed_json(self) -> bytes:
        """Return the signature on a line of its own, and then the record. Empty without a key."""
        with suppress(CorralError, ValueError):
            content = self.model_dump_json(indent=2).encode()
            return sign(content).encode() + b"\n" + content
        return b""


def launched_path(env_path: str | None) -> str | None:
    return str(expand_user(env_path).absolute()) if env_path and is_build(env_path) else env_path


def recall(request: RunRequest, folder: RunFolder) -> tuple[RunRequest, Command]:
    """Add a resumed run's earlier flags to a request. Also return those that are to be kept."""
    run = StoredRun(folder.path)
    given_keys = frozenset(map(key_of, request.assignments))
    earlier = None if request.fresh_flags else Command.read(run)
    if earlier is None:
        if run.command() and not request.fresh_flags:
            log.warning(
                "This run was started by another user or on another machine, so flags such as "
                "--export-to and --listen are not taken over. Give any that you need."
            )
        return request, Command(given_keys=given_keys)

    flags = {
        keyword: value
        for keyword, value in earlier.flags.items()
        if keyword not in _outdated_flags(request, earlier)
    }
    assignments = [
        each for each in earlier.assignments if not _is_covered(key_of(each), given_keys)
    ]
    if request.auto_resume or request.stay_open:  # The same command again gives nothing new.
        known = list(map(read_assignment, earlier.assignments))
        given_keys = frozenset(
            key_of(a) for a in request.assignments if read_assignment(a) not in known
        )
    if request.config is None:  # The run's own configuration has all of its settings.
        reused_flags = {keyword: flags[keyword] for keyword in flags.keys() & _RUN_FLAGS}
        reused_assignments = []
    else:
        document = _read_as_used(request, folder)
        flags = dict(_flags_beside_file(flags, request, document, earlier))
        assignments = [each for each in assignments if _is_left_open(each, document)]
        reused_flags = flags
        reused_assignments = assignments

    words = [flag_name(keyword) for keyword in sorted(reused_flags)]
    reused = ", ".join([*words, *(f"--set {key_of(each)}" for each in reused_assignments)])
    if reused:
        log.info("The run keeps these from before: %s.", reused)
    settings = {k: v for k, v in reused_flags.items() if k in _SETTING_KEYS}
    fields = request.model_dump() | {k: v for k, v in reused_flags.items() if k not in settings}
    fields["setting_flags"] = {**settings, **request.setting_flags}
    fields["assignments"] = (*reused_assignments, *request.assignments)
    kept = Command(flags=flags, assignments=assignments, reused=reused, given_keys=given_keys)
    return RunRequest.model_validate(fields), kept


def was_given_auto(stored_configuration: Path | None) -> bool:
    """Whether a run has `--auto` from the flag, or from having no file, and not from its file."""
    with suppress(CorralError, AttributeError), without_warnings():
        stored = read_document(stored_configuration) if stored_configuration else {}
        if (flag := stored.get("checkpoint_settings", {}).get("auto_flag")) is not None:
            return bool(flag)
        # Without the record, as in a downloaded run, `auto` is taken to be from the flag.
        sections = stored.get("default_settings"), *stored.get("behaviors", {}).values()
        return any(sections) and all(section.get("auto") for section in sections if section)
    return False


def _given_flags(request: RunRequest) -> dict[str, Any]:
    flags = request.model_dump(mode="json", include={*_RUN_FLAGS, *_BEHAVIOR_KEYS})
    flags = {
        name: value for name, value in flags.items() if value is not None and value is not False
    }
    for name in flags.keys() & set(_PATH_FLAGS):
        flags[name] = str(expand_user(flags[name]).absolute())
    return flags | {k: v for k, v in request.setting_flags.items() if k in _SETTING_KEYS}


def _outdated_flags(request: RunRequest, earlier: Command) -> set[str]:
    """List the flags that the request gives, sets by `--set`, or rules out."""
    given = _given_flags(request)
    keys = set(map(key_of, request.assignments))
    outdated = {*given, *(keyword for keyword, key in _SETTING_KEYS.items() if key in keys)}
    for keyword in _BEHAVIOR_KEYS:
        if any(key.endswith(f".{keyword}") for key in keys):
            outdated.add(keyword)
    if given.keys() & _TLS_FLAGS:
        outdated |= _TLS_FLAGS
    if request.stay_open or given.get("num_workers") == 0:
        outdated |= _CLUSTER_FLAGS
    num_envs = given.get("num_envs")
    if num_envs not in (None, earlier.flags.get("num_envs")) and earlier.flags.get("num_workers"):
        outdated.add("num_workers")
    if num_envs == "auto":
        outdated.add("policy_lag")
    return outdated


def _flags_beside_file(
    flags: Mapping[str, Any], request: RunRequest, document: dict[str, Any], earlier: Command
) -> Iterator[tuple[str, Any]]:
    """Yield the flags of which the file says nothing.

    As in `mlagents-learn`, a file without `--env` asks for the Editor.
    """
    env_key = _SETTING_KEYS["env"]
    has_env = "env" in request.setting_flags or env_key in map(key_of, request.assignments)
    is_editor = not (has_env or has_key(document, env_key))
    if is_editor and earlier.env_path and not request.stay_open:
        log.info("It was last trained in %s. To go on there, add --env.", earlier.env_path)
    keys = _SETTING_KEYS | _BEHAVIOR_KEYS
    for keyword, value in flags.items():
        is_for_build = keyword in _BUILD_FLAGS or (keyword == "num_workers" and value)
        is_written = keyword in keys and _is_written(keys[keyword], document)
        if not (keyword == "env" or is_written or (is_editor and is_for_build)):
            yield keyword, value


def _read_as_used(request: RunRequest, folder: RunFolder) -> dict[str, Any]:
    """Read the user's file, without the keys that `--auto` sets aside."""
    with without_warnings():
        document = request.read_config()
    if request.auto or (request.auto is None and was_given_auto(folder.stored_configuration)):
        apply_auto_flag(document, is_on=True, is_implied=request.auto is None)
    return document


def _is_left_open(assignment: Assignment, document: dict[str, Any]) -> bool:
    """Whether the file says nothing of an earlier `--set`, and still has its behaviour."""
    if key_of(assignment) == _SETTING_KEYS["env"] or _is_written(key_of(assignment), document):
        return False
    try:
        apply_assignment(deepcopy(document), assignment)
    except CorralError:
        return False
    return True


def _is_written(key: str, document: Mapping[str, Any]) -> bool:
    """A behaviour's key counts as written under `default_settings` too, and the other way round."""
    section, _, rest = key.partition(".")
    behaviors = document.get("behaviors")
    if section == "default_settings" and isinstance(behaviors, dict):
        return has_key(document, key) or any(has_key(each, rest) for each in behaviors.values())
    if section == "behaviors" and has_key(document.get("default_settings"), rest.partition(".")[2]):
        return True
    return has_key(document, key)


def _is_covered(key: str, given_keys: Collection[str]) -> bool:
    """Whether a new `--set` names this key, its section, or the default that it overrode."""
    section, _, rest = key.partition(".")
    forms = [key]
    if section == "behaviors":
        forms.append(f"default_settings.{rest.partition('.')[2]}")
    return any(f"{form}.".startswith(f"{given}.") for form in forms for given in given_keys)
