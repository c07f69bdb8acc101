"""Reading and writing YAML files as plain data, with the file and line of each key."""

import logging
import unicodedata
from collections.abc import Iterator, Sequence
from enum import Enum, auto
from pathlib import Path
from typing import Any, Self

import yaml
from typing_extensions import override
from yaml.emitter import ScalarAnalysis

from trainer_service.core.errors import CorralError

log = logging.getLogger(__name__)

KeyPath = Sequence[str | int]
MAX_BYTES = 1 << 20
MAX_VALUES = 100_000
MAX_DIGITS = 300  # Python takes quadratic time over a long integer, and refuses to print it.

_TAG = "tag:yaml.org,2002:"


class Source(Enum):
    """Where the user has chosen a setting. A setting that nobody has chosen has no key at all."""

    FILE = auto()
    SET = auto()  # `--set`
    FLAG = auto()


class Key(str):
    """A mapping key that carries its origin, so that errors can cite it after any merge.

    Attributes:
        origin: Such as `config.yaml:4: behaviors.Ball.max_steps`, or `--seed`. It is only shown.
        source: The kind of origin, for the rules that treat a file and a command differently.
    """

    origin: str
    source: Source

    def __new__(cls, text: str, origin: str, source: Source = Source.FILE) -> Self:
        key = super().__new__(cls, text)
        key.origin = origin
        key.source = source
        return key

    def __deepcopy__(self, _memo: object) -> "Key":
        return self


def origin_of(data: Any, keys: KeyPath) -> str:
    """Return the origin of the setting at the path `keys`, or else of its nearest section."""
    return _nearest_key(data, keys).origin


def source_of(data: Any, keys: KeyPath) -> Source:
    """Return the source of the setting at the path `keys`, or else of its nearest section."""
    return _nearest_key(data, keys).source


def _nearest_key(data: Any, keys: KeyPath) -> Key:
    found = [key for _, key in walk_path(data, keys) if isinstance(key, Key)]
    return found[-1] if found else Key("", origin="")


def walk_path(data: Any, keys: KeyPath) -> Iterator[tuple[Any, str | int]]:
    """Yield each mapping or list along the path `keys`, with the stored key that leads onwards.

    Missing keys are skipped, because short forms omit levels: a bare sampler has no `curriculum`.
    """
    for key in keys:
        if isinstance(data, dict) and key in data:
            yield data, next(each for each in data if each == key)
        elif isinstance(data, list) and isinstance(key, int) and key < len(data):
            yield data, key
        else:
            continue
        data = data[key]


def read_document(path: Path) -> dict[str, Any]:
    """Parse a YAML file in UTF-8 or UTF-16, warning of duplicate keys.

    Raises:
        CorralError: The file cannot be read, or does not hold a mapping.
    """
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise CorralError(f"Cannot read the configuration {path}: {error.strerror}.") from None
    if len(content) > MAX_BYTES:
        raise CorralError(f"{path} is larger than 1 MiB. Is it really a configuration file?")
    try:
        # Not CSafeLoader: its errors omit the character and source text that `_syntax_hint` needs.
        root = yaml.compose(content, yaml.SafeLoader)
        data = None if root is None else _NodeReader(path).read(root, ())
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        problem = ", ".join(filter(None, (error.context, error.problem)))
        hint = _syntax_hint(problem, error.problem_mark)
        raise CorralError(f"{path}:{line}: invalid YAML: {problem}.{hint}") from None
    except yaml.reader.ReaderError as error:
        raise CorralError(
            f"{path}: {error.reason} at position {error.position}. Save it as UTF-8."
        ) from None
    except RecursionError:
        raise CorralError(
            f"{path} is nested too deeply, or has an alias that contains itself."
        ) from None
    if not isinstance(data, dict):
        raise CorralError(f"{path} holds no settings. It should start with `behaviors:`.")
    return data


def unicode_space_hint(text: str) -> str:
    """Return advice if the text has a non-ASCII space, and otherwise an empty string.

    Text copied from web pages has such spaces, and YAML reads them as letters.
    """
    for character in text:
        if character != " " and unicodedata.category(character) == "Zs":
            name = unicodedata.name(character).lower()
            return f" Replace each {name} (U+{ord(character):04X}) with an ordinary space."
    return ""


def _syntax_hint(problem: str, mark: Any) -> str:
    if "'\\t'" in problem:
        return " Indent with spaces, not tabs."
    if "escape" in problem:
        return " Write a path with backslashes in single quotes."
    # A non-ASCII space joins its line to the next one, so the parser stops after the faulty line.
    lines = mark.buffer.splitlines()[: mark.line + 1] if mark else []
    for number, line in reversed(list(enumerate(lines, start=1))):
        without_comment = line.partition("#")[0]
        if hint := unicode_space_hint(without_comment):
            return f" See line {number}.{hint}"
    return ""


def write_document(data: dict[str, Any]) -> str:
    """Dump dicts, lists and scalars as YAML that reads back the same."""
    return yaml.dump(data, Dumper=_Dumper, sort_keys=False, allow_unicode=True)


class _Dumper(yaml.SafeDumper):
    """Keeps accents readable, but escapes text with invisible characters, which YAML allows raw."""

    @override
    def analyze_scalar(self, scalar: str) -> ScalarAnalysis:
        self.allow_unicode = scalar.isprintable()  # Each scalar is analysed and then written.
        return super().analyze_scalar(scalar)


class _NodeReader:
    """Converts YAML nodes into dicts, lists and scalars. No tag can construct another object."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._value_count = 0
        self._scalars = yaml.constructor.SafeConstructor()

    def read(self, node: yaml.Node, keys: KeyPath) -> Any:
        self._value_count += 1  # Aliases count each time, since a few can multiply into billions.
        if self._value_count > MAX_VALUES:
            raise CorralError(f"{self._path} has over {MAX_VALUES:,} values.")
        is_mapping = isinstance(node, yaml.MappingNode)
        if node.tag.startswith(f"{_TAG}python/object") and (is_mapping or keys == ("behaviors",)):
            # ML-Agents once wrote `behaviors` as a dict subclass, whose entries are `dictitems`.
            # With no entries, it wrote only the list of the constructor's arguments.
            fields = node.value if is_mapping else []
            entries = [value for name, value in fields if name.value == "dictitems"]
            return self.read(entries[0], keys) if entries else {}
        if isinstance(node, yaml.SequenceNode):
            return [self.read(item, (*keys, index)) for index, item in enumerate(node.value)]
        if not isinstance(node, yaml.MappingNode):
            return self._scalar(node, keys)
        return self._mapping(node, keys)

    def _mapping(self, node: yaml.MappingNode, keys: KeyPath) -> dict[str, Any]:
        explicit: dict[str, Any] = {}
        inherited: dict[str, Any] = {}
        lines: dict[str, int] = {}
        for name, value in node.value:
            if name.tag == f"{_TAG}merge":
                parents = value.value if isinstance(value, yaml.SequenceNode) else [value]
                for parent in parents:
                    if not isinstance(parent, yaml.MappingNode):
                        raise CorralError(f"{self._origin(name, keys)}: `<<` needs a mapping.")
                    inherited = self.read(parent, keys) | inherited
                continue
            if not isinstance(name, yaml.ScalarNode):
                raise CorralError(f"{self._origin(name, keys)}: a key must be plain text.")
            # Keys stay text, so that a behaviour may be called `2048` or `On`.
            key = Key(name.value, self._origin(name, (*keys, name.value)))
            if key in explicit:
                log.warning("%s: repeats line %d, which is ignored.", key.origin, lines[key])
                del explicit[key]
            explicit[key] = self.read(value, (*keys, key))
            lines[key] = name.start_mark.line + 1
        only_inherited = {key: value for key, value in inherited.items() if key not in explicit}
        return only_inherited | explicit

    def _scalar(self, node: yaml.Node, keys: KeyPath) -> Any:
        # No setting is a date, and a run id may well look like one.
        if node.tag.startswith((f"{_TAG}python/", f"{_TAG}timestamp")):
            return node.value
        if node.tag == f"{_TAG}int" and len(node.value) > MAX_DIGITS:
            raise CorralError(f"{self._origin(node, keys)}: a number has over {MAX_DIGITS} digits.")
        try:
            return self._scalars.construct_object(node, deep=True)
        except (ValueError, LookupError, OverflowError):
            tag = node.tag.removeprefix(_TAG)
            raise CorralError(f"{self._origin(node, keys)}: not a valid {tag}.") from None

    def _origin(self, node: yaml.Node, keys: KeyPath) -> str:
        dotted_key = ".".join(map(str, keys))
        return f"{self._path}:{node.start_mark.line + 1}: {dotted_key}"
