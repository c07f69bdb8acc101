"""The user's request for a run, which the commands and `corral.train` fill in the same way."""

import json
import os
from collections.abc import Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self, Unpack

from corral.runtime.options.table import AllOptions
from corral.runtime.options.values import read_options
from trainer_service.config.parsing.assignments import Assignment
from trainer_service.config.parsing.document import read_document
from trainer_service.core.errors import CorralError

Config = str | os.PathLike[str] | Mapping[str, Any] | None
"""What Python may pass as CONFIG: a YAML file, or a dict of its content."""


@dataclass(frozen=True)
class RunRequest:
    """What the user has asked for now, before any file is read.

    Attributes:
        config: The ML-Agents YAML file, or its content.
        assignments: One for each `--set`.
        options: The other options that the user has given, and no defaults.
    """

    config: Path | dict[str, Any] | None
    assignments: tuple[Assignment, ...]
    options: AllOptions

    @classmethod
    def from_flags(
        cls,
        config: Path | dict[str, Any] | None,
        assignments: Sequence[Assignment],
        flags: Mapping[str, Any],
    ) -> Self:
        """Build a request from a command's values, or raise `CorralError` for an invalid value."""
        return cls(config, tuple(assignments), read_options(flags))

    @classmethod
    def from_keywords(cls, config: Config, keywords: Mapping[str, Any]) -> Self:
        """Build a request from the arguments of `corral.train`, or raise `CorralError`."""
        flags = dict(keywords)
        changes = flags.pop("set", None) or {}
        if not isinstance(changes, Mapping):
            raise CorralError("set is a dict from dotted keys to values.")
        assignments = [(str(key), _to_plain(value)) for key, value in changes.items()]
        if isinstance(config, Mapping):
            return cls.from_flags(_to_plain(dict(config)), assignments, flags)
        return cls.from_flags(None if config is None else Path(config), assignments, flags)

    def with_options(self, **options: Unpack[AllOptions]) -> Self:
        return replace(self, options=read_options({**self.options, **options}))

    @property
    def resumes_if_trained(self) -> bool:
        """Whether the same command starts the run the first time, and resumes it later."""
        return "auto_resume" in self.options or "stay_open" in self.options

    @property
    def may_resume(self) -> bool:
        """Whether a flag other than `--resume` continues the run if it exists."""
        return self.resumes_if_trained or "resume_from" in self.options

    def read_config(self) -> dict[str, Any]:
        """Return a copy of the YAML file's content, unvalidated. It is empty without a file."""
        if isinstance(self.config, Path):
            return read_document(self.config)
        return deepcopy(self.config or {})


def _to_plain(value: object) -> Any:
    """Convert a value to the dicts, lists and scalars that a YAML file could hold."""
    return json.loads(json.dumps(value, default=_to_json_value))


def _to_json_value(value: Any) -> Any:
    if hasattr(value, "tolist"):  # NumPy values, which sweeps often pass
        return value.tolist()
    return str(value)
