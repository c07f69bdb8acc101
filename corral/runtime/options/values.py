"""Reading the values of options, and sorting them into the sections of the YAML file.

A user has chosen an option exactly if its keyword is in the dict that `read_options` returns. No
value stands for "not given".
"""

from collections.abc import Iterable, Mapping
from typing import Annotated, Any, cast

from pydantic import Field, TypeAdapter, ValidationError

from corral.runtime.options.declaration import Kind, Option, flag_name
from corral.runtime.options.table import OPTIONS, AllOptions
from trainer_service.config.base import Integer, nearest_name
from trainer_service.config.loading import Flags
from trainer_service.config.parsing.document import Key, Source
from trainer_service.config.parsing.merging import overlay
from trainer_service.core.errors import CorralError

_EVERY_BEHAVIOR = "default_settings"


def read_options(values: Mapping[str, Any]) -> AllOptions:
    """Convert values from click or from Python to the options' types. Paths become text.

    None leaves an option out, and so does False unless the option has a `--no-` flag.

    Args:
        values: By keyword, without `set`.

    Raises:
        CorralError: A keyword is unknown, or a value has the wrong type or is out of range.
    """
    given = {}
    for keyword, value in values.items():
        option = _find_option(keyword)
        if value is None:
            continue
        typed = _read_switch(option, value) if option.is_switch else _read_value(option, value)
        if typed is not False or option.kind is Kind.SWITCH_PAIR:
            given[keyword] = typed
    return cast(AllOptions, given)


def overrides(values: Mapping[str, Any]) -> Flags:
    """Return the settings that options override, by section and key, but not those of behaviours.

    Args:
        values: By keyword. They may include a command's own values, which are skipped.
    """
    sections = _as_document(values)
    sections.pop(_EVERY_BEHAVIOR, None)
    return sections


def behavior_overrides(values: Mapping[str, Any]) -> dict[str, Any]:
    """Return the settings that options override in every behaviour."""
    settings: dict[str, Any] = _as_document(values).get(_EVERY_BEHAVIOR, {})
    return settings


def _as_document(values: Mapping[str, Any]) -> dict[str, Any]:
    keys = {keyword: option.key for keyword, option in OPTIONS.items() if option.key}
    given = read_options({keyword: values[keyword] for keyword in values if keyword in keys})
    document: dict[str, Any] = {}
    for keyword, value in given.items():
        *sections, name = keys[keyword].split(".")
        nested: dict[str, Any] = {Key(name, flag_name(keyword), Source.FLAG): value}
        for section in reversed(sections):
            nested = {section: nested}
        document = overlay(document, nested)
    return document


def _find_option(keyword: str) -> Option:
    if keyword in OPTIONS:
        return OPTIONS[keyword]
    flag = flag_name(keyword)
    nearest = nearest_name(flag, (option.flag for option in OPTIONS.values()))
    hint = f" Did you mean {nearest}?" if nearest else ""
    raise CorralError(f"No such option: {flag}.{hint}")


def _read_switch(option: Option, value: object) -> bool:
    if value not in (True, False):  # By equality, so that NumPy's booleans pass.
        raise CorralError(f"{option.flag} takes True or False, not {value!r}.")
    return bool(value)


def _read_value(option: Option, value: object) -> object:
    if value is False:
        return False
    if value is True:
        raise CorralError(f"{option.flag} takes a value, not True.")
    if option.kind is Kind.WORDS:
        if isinstance(value, str) or not isinstance(value, Iterable):
            raise CorralError(f"{option.keyword} is a list of words, not one string.")
        return [str(word) for word in value]
    # By way of text, a path or a NumPy number is read like a word from the command line.
    text = str(value)
    if text.lower() in option.choices:
        return text.lower()
    if option.kind is Kind.INTEGER:
        limits = Field(ge=option.minimum, le=option.maximum)
        return _read_number(option, text, Annotated[Integer, limits])
    if option.kind is Kind.NUMBER:
        return _read_number(option, text, float)
    return text


def _read_number(option: Option, text: str, number_type: Any) -> object:
    try:
        return TypeAdapter(number_type).validate_python(text)
    except ValidationError as failure:
        problem = failure.errors()[0]["msg"]
    alternatives = "".join(f" It may also be {choice}." for choice in option.choices)
    raise CorralError(f"{option.flag}: {problem}, not {text!r:.100}.{alternatives}")
