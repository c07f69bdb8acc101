"""The user's request for a run.

`corral train`, `corral learner`, `corral submit` and `corral.train` all fill a `RunRequest`.
"""

from collections.abc import Iterable, Mapping, Sequence
from copy import deepcopy
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel, Field, ValidationError

from corral.runtime.setting_flags import SETTING_FLAGS
from trainer_service.config.base import nearest_name
from trainer_service.config.parsing.assignments import Assignment
from trainer_service.config.parsing.document import read_document
from trainer_service.core.errors import CorralError


def flag_name(keyword: str) -> str:
    """Turn `num_envs` into `--num-envs`."""
    return f"--{keyword.replace('_', '-')}"


class RunRequest(BaseModel, frozen=True, extra="forbid"):
    """What the user asked for, before any file is read.

    Each field after the first three is the flag of the same name.

    Attributes:
        config: The ML-Agents YAML file, or its content.
        assignments: One for each `--set`.
        setting_flags: The given `SETTING_FLAGS`, by keyword. `RunSettings` checks their values.
    """

    config: Path | dict[str, Any] | None = None
    assignments: tuple[Assignment, ...] = ()
    setting_flags: Mapping[str, str | bool | list[str]] = {}

    target_reward: str | None = None  # checked by `RunSettings`, like the setting flags
    auto: bool | None = None  # False is `--no-auto`.
    deterministic: bool = False
    auto_resume: bool = False
    resume_from: str | None = Field(default=None, pattern=r"^(best|[0-9]{1,18})$")
    fresh_flags: bool = False
    stay_open: bool = False
    export_to: Path | None = None
    policy_lag: int | None = Field(default=None, ge=0, le=1)
    debug: bool = False
    torch: bool = False  # obsolete, like `tensorflow`
    tensorflow: bool = False

    listen: str | None = None
    token_file: Path | None = None
    plaintext: bool = False
    tls_cert: str | None = None
    tls_key: str | None = None
    metrics_port: int | None = Field(default=None, ge=1, le=65535)

    num_workers: int | None = Field(default=None, ge=0)
    worker_device: str | None = None
    ray_address: str | None = None
    cpus_per_env: float | None = None
    gpus_per_env: float | None = None
    manifest: Path | None = None  # Only the job that `corral submit` starts has one.

    @property
    def may_resume(self) -> bool:
        """Whether a flag other than `--resume` continues the run if it exists."""
        return self.auto_resume or self.stay_open or self.resume_from is not None

    def read_config(self) -> dict[str, Any]:
        """Return a copy of the YAML file's content, unvalidated. It is empty without a file."""
        if isinstance(self.config, Path):
            return read_document(self.config)
        return deepcopy(self.config or {})

    @classmethod
    def from_flags(
        cls,
        config: Path | dict[str, Any] | None,
        assignments: Sequence[Assignment],
        flags: Mapping[str, Any],
    ) -> Self:
        """Build a request from flag values by keyword.

        None leaves a flag out, and so does False for every flag but `auto`.

        Raises:
            CorralError: A keyword is unknown, or a value has the wrong type or is out of range.
        """
        fields = dict[str, Any](config=config, assignments=assignments, setting_flags={})
        is_switch = {
            flag.keyword: flag.metavar is None for group in SETTING_FLAGS.values() for flag in group
        } | {
            keyword: field.annotation in (bool, bool | None)
            for keyword, field in cls.model_fields.items()
            if keyword not in fields
        }
        for keyword, value in flags.items():
            name = flag_name(keyword)
            if keyword not in is_switch:
                nearest = nearest_name(name, map(flag_name, [*is_switch, "set"]))
                hint = f" Did you mean {nearest}?" if nearest else ""
                raise CorralError(f"No such option: {name}.{hint}")
            if value is None or (value is False and keyword != "auto"):
                continue
            if is_switch[keyword] != isinstance(value, bool):
                expected = "True or False" if is_switch[keyword] else "a value"
                raise CorralError(f"{name} takes {expected}, not {value!r}.")
            # As text, paths and NumPy numbers are validated like values from a command line.
            if keyword == "env_args":
                if isinstance(value, str) or not isinstance(value, Iterable):
                    raise CorralError("env_args is a list of words, not one string.")
                value = list(map(str, value))
            elif not is_switch[keyword]:
                value = str(value)
            (fields if keyword in cls.model_fields else fields["setting_flags"])[keyword] = value
        try:
            return cls(**fields)
        except ValidationError as failure:
            error = failure.errors()[0]
            name = flag_name(str(error["loc"][0]))
            raise CorralError(f"{name}: {error['msg']}, not {error['input']!r}.") from None
