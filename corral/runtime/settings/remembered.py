"""The rule for a resume: what the user gives now wins, and the rest is as it was.

A run's folder keeps the flags that it was given. A folder may come from someone else, and flags
name programs, folders and ports. So the record is signed, and only this user's own record counts.
"""

import hmac
import logging
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass, field
from typing import Any, Self

from pydantic import BaseModel, ValidationError

from corral.credentials import expand_user, sign
from corral.runtime.options.declaration import Kind, flag_name
from corral.runtime.options.table import OPTIONS, AllOptions
from corral.runtime.options.values import read_options
from corral.runtime.request import RunRequest
from corral.runtime.settings.auto_flag import AutoFlag
from trainer_service.config.parsing.assignments import (
    Assignment,
    apply_assignment,
    has_key,
    key_of,
    read_assignment,
)
from trainer_service.config.run import EnvSettings
from trainer_service.core.errors import CorralError
from trainer_service.core.output.logs import without_warnings
from trainer_service.runs.stored_run import StoredRun
from workers.envs.registry import is_build

log = logging.getLogger(__name__)

_ENV_KEY = "env_settings.env_path"
_TLS_OPTIONS = {"plaintext", "tls_cert", "tls_key"}
_CLUSTER_OPTIONS = {"ray_address", "cpus_per_env", "gpus_per_env"}
_BUILD_OPTIONS = {"env_args", "num_envs", "base_port", *_CLUSTER_OPTIONS}


class Command(BaseModel, frozen=True):
    """The record of what a run has been given on the command line, over all its resumes.

    Attributes:
        flags: By keyword.
        assignments: One for each `--set`.
        env_path: What the run last launched, with `env_args`, whether a flag or a file named it.
    """

    flags: dict[str, Any] = {}
    assignments: list[Assignment] = []
    env_path: str | None = None
    env_args: list[str] = []

    @classmethod
    def read(cls, run: StoredRun) -> Self | None:
        """Return a run's record, unless it is missing, damaged or someone else's."""
        signature, _, content = (run.command() or b"").partition(b"\n")
        with suppress(CorralError, ValidationError):
            if content and hmac.compare_digest(signature.strip(), sign(content).encode()):
                return cls.model_validate_json(content)
        return None

    def updated(self, request: RunRequest, env: EnvSettings) -> "Command":
        """Add what a request gives. `env` must be an environment that the user has named."""
        by_key = {key_of(each): each for each in (*self.assignments, *request.assignments)}
        assignments = [each for key, each in by_key.items() if not key.startswith("checkpoint_")]
        return Command(
            flags=self.flags | _options_to_remember(request.options),
            assignments=assignments,
            env_path=launched_path(env.env_path),
            env_args=list(env.env_args),
        )

    def to_signed_json(self) -> bytes:
        """Return the signature on a line of its own, and then the record. Empty without a key."""
        with suppress(CorralError, ValueError):
            content = self.model_dump_json(indent=2).encode()
            return sign(content).encode() + b"\n" + content
        return b""


@dataclass(frozen=True)
class Remembered:
    """What a resume takes from the run's earlier commands.

    Attributes:
        options: The earlier options that this resume applies.
        assignments: The earlier values of `--set` that this resume applies.
        record: What is kept for later resumes. It also has what the stored configuration holds.
        newly_set_keys: The keys to which this resume gives a new value with `--set`.
    """

    options: AllOptions
    assignments: Sequence[Assignment] = ()
    record: Command = field(default_factory=Command)
    newly_set_keys: frozenset[str] = frozenset()

    def describe(self) -> str:
        """List the flags that this resume applies. The text is empty if there are none."""
        flags = [flag_name(keyword) for keyword in sorted(self.options)]
        flags += [f"--set {key_of(each)}" for each in self.assignments]
        return ", ".join(flags)


NOTHING_REMEMBERED = Remembered(options={})


def launched_path(env_path: str | None) -> str | None:
    """Make a build's path absolute, so that it names the same build from any folder."""
    if env_path and is_build(env_path):
        return str(expand_user(env_path).absolute())
    return env_path


def recall(request: RunRequest, run: StoredRun, auto: AutoFlag) -> Remembered:
    """Choose the earlier flags of a resumed run that still hold beside the request."""
    set_keys = _keys_of(request.assignments)
    earlier = None if "fresh_flags" in request.options else _read_own_record(run)
    if earlier is None:
        return Remembered(options={}, newly_set_keys=set_keys)

    flags = _without_outdated(earlier.flags, request)
    assignments = [each for each in earlier.assignments if not _is_covered(key_of(each), set_keys)]
    if request.config is None:  # The stored configuration already has every YAML key.
        applied_flags = {name: flags[name] for name in flags if OPTIONS[name].key is None}
        applied_assignments = []
    else:
        document = _read_as_used(request, auto)
        is_editor = _asks_for_editor(request, document)
        if is_editor and earlier.env_path and "stay_open" not in request.options:
            log.info("The run was last trained in %s. To go on there, add --env.", earlier.env_path)
        flags = _flags_beside_file(flags, document, is_editor=is_editor)
        assignments = [each for each in assignments if _is_left_open(each, document)]
        applied_flags = flags
        applied_assignments = assignments

    remembered = Remembered(
        options=read_options(applied_flags),
        assignments=applied_assignments,
        record=Command(flags=flags, assignments=assignments),
        newly_set_keys=_newly_set_keys(request, earlier),
    )
    if description := remembered.describe():
        log.info("The run keeps these from before: %s.", description)
    return remembered


def _read_own_record(run: StoredRun) -> Command | None:
    record = Command.read(run)
    if record is None and run.command():
        log.warning(
            "This run was started by another user or on another machine, so flags such as "
            "--export-to and --listen are not taken over. Give any that you need."
        )
    return record


def _keys_of(assignments: Iterable[Assignment]) -> frozenset[str]:
    return frozenset(key_of(each) for each in assignments)


def _newly_set_keys(request: RunRequest, earlier: Command) -> frozenset[str]:
    if not request.resumes_if_trained:
        return _keys_of(request.assignments)
    # A scheduler repeats the same command at each restart, and that gives nothing new.
    known = [read_assignment(each) for each in earlier.assignments]
    return _keys_of(each for each in request.assignments if read_assignment(each) not in known)


def _options_to_remember(options: Mapping[str, Any]) -> dict[str, Any]:
    remembered = {}
    for keyword, value in options.items():
        option = OPTIONS[keyword]
        if not option.is_remembered:
            continue
        remembered[keyword] = value
        if option.kind is Kind.PATH and option.key is None:  # A resume may run in another folder.
            remembered[keyword] = str(expand_user(value).absolute())
    return remembered


def _without_outdated(recorded: Mapping[str, Any], request: RunRequest) -> dict[str, Any]:
    """Drop the earlier options that the request gives again, sets by `--set`, or rules out."""
    earlier = read_options({name: recorded[name] for name in recorded if name in OPTIONS})
    given = request.options
    set_keys = _keys_of(request.assignments)
    outdated = set(given)
    outdated |= {keyword for keyword in earlier if _is_set(keyword, set_keys)}
    if given.keys() & _TLS_OPTIONS:
        outdated |= _TLS_OPTIONS
    if "stay_open" in given or given.get("num_workers") == 0:
        outdated |= _CLUSTER_OPTIONS
    has_other_players = "num_envs" in given and given["num_envs"] != earlier.get("num_envs")
    if has_other_players and earlier.get("num_workers"):
        outdated.add("num_workers")
    if given.get("num_envs") == "auto":
        outdated.add("policy_lag")
    return {keyword: value for keyword, value in earlier.items() if keyword not in outdated}


def _is_set(keyword: str, set_keys: Collection[str]) -> bool:
    """Whether `--set` names an option's YAML key, in any behaviour if it is a behaviour's key."""
    option = OPTIONS[keyword]
    if option.key and option.section == "default_settings":
        name = option.key.rpartition(".")[2]
        return any(key.endswith(f".{name}") for key in set_keys)
    return option.key in set_keys


def _read_as_used(request: RunRequest, auto: AutoFlag) -> dict[str, Any]:
    """Read the user's file, without the keys that `--auto` sets aside."""
    with without_warnings():
        document = request.read_config()
    if auto.is_on:
        auto.apply(document)
    return document


def _asks_for_editor(request: RunRequest, document: Mapping[str, Any]) -> bool:
    """As in `mlagents-learn`, a file without `--env` asks for the Editor."""
    is_given = "env" in request.options or _ENV_KEY in _keys_of(request.assignments)
    return not (is_given or has_key(document, _ENV_KEY))


def _flags_beside_file(
    flags: Mapping[str, Any], document: Mapping[str, Any], *, is_editor: bool
) -> dict[str, Any]:
    """Keep the flags of which the file says nothing, and that suit its kind of player."""
    kept = {}
    for keyword, value in flags.items():
        key = OPTIONS[keyword].key
        if key == _ENV_KEY or (key is not None and _is_written(key, document)):
            continue
        is_for_build = keyword in _BUILD_OPTIONS or (keyword == "num_workers" and value > 0)
        if not (is_editor and is_for_build):
            kept[keyword] = value
    return kept


def _is_left_open(assignment: Assignment, document: dict[str, Any]) -> bool:
    """Whether the file says nothing of an earlier `--set`, and still has its behaviour."""
    key = key_of(assignment)
    if key == _ENV_KEY or _is_written(key, document):
        return False
    try:
        apply_assignment(deepcopy(document), assignment)
    except CorralError:
        return False
    return True


def _is_written(key: str, document: Mapping[str, Any]) -> bool:
    """A behaviour's key counts as written under `default_settings` too, and the other way round."""
    if has_key(document, key):
        return True
    section, _, rest = key.partition(".")
    behaviors = document.get("behaviors")
    if section == "default_settings" and isinstance(behaviors, dict):
        return any(has_key(behavior, rest) for behavior in behaviors.values())
    if section == "behaviors":
        _, _, key_in_behavior = rest.partition(".")
        return has_key(document.get("default_settings"), key_in_behavior)
    return False


def _is_covered(key: str, set_keys: Collection[str]) -> bool:
    """Whether a new `--set` names this key, its section, or the default that it overrode."""
    section, _, rest = key.partition(".")
    forms = [key]
    if section == "behaviors":
        _, _, key_in_behavior = rest.partition(".")
        forms.append(f"default_settings.{key_in_behavior}")
    return any(f"{form}.".startswith(f"{given}.") for form in forms for given in set_keys)
