"""Whether a run has `--auto`, and what the flag does to the configuration.

The flag only writes `auto: true` and removes the file's tuning. The learner chooses the missing
settings later, with the recipe in `trainer_service/config/auto.py`.
"""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from corral.runtime.request import RunRequest
from trainer_service.config.parsing.document import read_document
from trainer_service.config.parsing.merging import remove_auto_keys
from trainer_service.core.errors import CorralError
from trainer_service.core.output.logs import without_warnings


@dataclass(frozen=True)
class AutoFlag:
    """`--auto` or `--no-auto`, as the user gave it or as the rest of the request implies it."""

    is_on: bool
    is_given: bool

    @classmethod
    def of(cls, request: RunRequest, stored_configuration: Path | None = None) -> Self:
        """Without the flag, a resumed run keeps its choice, and a new run without a file has it."""
        given = request.options.get("auto")
        if given is not None:
            return cls(is_on=given, is_given=True)
        if stored_configuration is not None:
            return cls(is_on=_had_auto_flag(stored_configuration), is_given=False)
        return cls(is_on=request.config is None, is_given=False)

    def apply(self, document: dict[str, Any]) -> list[str]:
        """Set `auto` for every behaviour, in place, and return the dotted keys that are set aside.

        A behaviour for which the file itself says `auto: true` keeps its keys. A behaviour that
        says `auto: false` yields only to a flag that the user has given.
        """
        if not (self.is_on or self.is_given):
            return []
        defaults = document.get("default_settings")
        inherited = defaults.get("auto") if isinstance(defaults, dict) else None
        set_aside = set()
        for section in _behavior_sections(document):
            written = section.get("auto", inherited)
            if written is False and not self.is_given:
                continue
            if self.is_on and written is not True:
                set_aside.update(remove_auto_keys(section, defaults))
            section["auto"] = self.is_on
        return sorted(set_aside)


def _had_auto_flag(stored_configuration: Path) -> bool:
    """Whether a stored run has `auto` from the flag or from having no file, not from its file."""
    with suppress(CorralError, AttributeError), without_warnings():
        stored = read_document(stored_configuration)
        recorded = stored.get("checkpoint_settings", {}).get("auto_flag")
        if recorded is not None:
            return bool(recorded)
        # Without the record, as in a downloaded run, `auto` is taken to be from the flag.
        sections = [stored.get("default_settings"), *stored.get("behaviors", {}).values()]
        return any(sections) and all(section.get("auto") for section in sections if section)
    return False


def _behavior_sections(document: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Yield the defaults and each behaviour. Skip malformed sections, which validation reports."""
    defaults = document.get("default_settings")
    if isinstance(defaults, dict):
        yield defaults
    behaviors = document.get("behaviors")
    if not isinstance(behaviors, dict):
        return
    for name in behaviors:
        if behaviors[name] is None:
            behaviors[name] = {}
        if isinstance(behaviors[name], dict):
            yield behaviors[name]
