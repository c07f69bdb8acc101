"""A YAML file as plain data that remembers its line numbers."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import yaml

from trainer_service.core.errors import CorralError, NotSupportedError

KeyPath = Sequence[str | int]
MAX_BYTES = 1 << 20
MAX_VALUES = 100_000


@dataclass(frozen=True)
class Document:
    """A configuration file, or the lack of one."""

    path: Path | None = None
    data: dict[str, Any] = field(default_factory=dict)
    root: yaml.Node | None = None

    @classmethod
    def read(cls, path: Path) -> Self:
        """Parse a file.

        Args:
            path: A YAML file in UTF-8 or UTF-16.

        Raises:
            CorralError: It cannot be read, or does not hold a mapping.
        """
        try:
            with path.open("rb") as file:
                content = file.read(MAX_BYTES + 1)
        except OSError as error:
            raise CorralError(f"Cannot read the configuration {path}: {error.strerror}.") from None
        if len(content) > MAX_BYTES:
            raise CorralError(f"{path} is larger than 1 MiB. Is it really a configuration file?")
        try:
            loader = _Loader(content)
            root = loader.get_single_node()
            if root is not None and _is_endless(root):
                raise CorralError(
                    f"{path} has an alias that contains itself, or over {MAX_VALUES:,} values."
                )
            data = None if root is None else loader.construct_document(root)
        except yaml.MarkedYAMLError as error:
            line = error.problem_mark.line + 1 if error.problem_mark else 1
            problem = ", ".join(filter(None, (error.context, error.problem)))
            if "python/" in problem:
                raise NotSupportedError(f"{path}:{line}: a Python tag in the YAML") from None
            hint = " Indent with spaces, not tabs." if "'\\t'" in problem else ""
            raise CorralError(f"{path}:{line}: invalid YAML: {problem}.{hint}") from None
        except yaml.reader.ReaderError as error:
            raise CorralError(
                f"{path}: {error.reason} at position {error.position}. Save it as UTF-8."
            ) from None
        except RecursionError:
            raise CorralError(f"{path} is nested too deeply.") from None
        except (ValueError, LookupError) as error:  # A tag that its value belies, like `!!int a`.
            raise CorralError(f"{path}: invalid YAML: {error}.") from None
        if not isinstance(data, dict):
            raise CorralError(f"{path} holds no settings. It should start with `behaviors:`.")
        return cls(path, data, root)

    def find(self, keys: KeyPath) -> tuple[int, int]:
        """Follow keys into the file as far as they go.

        Args:
            keys: Mapping keys and list indices, from the top.

        Returns:
            How many of the keys the file has, and the line of the last of these.
        """
        node, line = self.root, 1
        for depth, key in enumerate(keys):
            children: dict[str | int, tuple[yaml.Node, yaml.Node]] = {}
            if isinstance(node, yaml.MappingNode):
                children = {name.value: (name, value) for name, value in node.value}
            elif isinstance(node, yaml.SequenceNode):
                children = {index: (item, item) for index, item in enumerate(node.value)}
            if key not in children:
                return depth, line
            start, node = children[key]
            line = start.start_mark.line + 1
        return len(keys), line


def _is_endless(root: yaml.Node) -> bool:
    """Count the values with every alias expanded, giving up at the limit."""
    unvisited, values = [root], 0
    while unvisited and values + len(unvisited) <= MAX_VALUES:
        node, values = unvisited.pop(), values + 1
        if isinstance(node, yaml.MappingNode):
            unvisited += (value for _, value in node.value)
        elif isinstance(node, yaml.SequenceNode):
            unvisited += node.value
    return bool(unvisited)


class _Loader(yaml.SafeLoader):
    """Keeps every key as text, so that a behaviour may be called `2048` or `On`."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        self.flatten_mapping(node)
        for key, _ in node.value:
            key.tag = self.DEFAULT_SCALAR_TAG
        return super().construct_mapping(node, deep)


# No setting is a date, and a run id may well look like one.
yaml.add_constructor("tag:yaml.org,2002:timestamp", _Loader.construct_scalar, _Loader)
