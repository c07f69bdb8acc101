"""Field types for paths. A path that was written on Windows works on any system."""

import os
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field

_MAX_NAME_BYTES = 255
_MAX_PATH_BYTES = 4095
_MAX_LISTED_PATHS = 16


def with_native_separators(text: str, start: Path = Path()) -> str:
    """Turn backslashes into slashes, unless the literal path exists relative to `start`."""
    is_literal = os.name == "nt" or os.path.lexists(start / text)
    return text if is_literal else text.replace("\\", "/")


def _check_file_name(text: str) -> str:
    """Reject a path on which even `Path.exists` would raise an error."""
    encoded = os.fsencode(text)
    if b"\0" in encoded:
        raise ValueError("a path cannot hold `\\0`. Write one with backslashes in single quotes")
    names = encoded.replace(b"\\", b"/").split(b"/")
    longest = max(len(name) for name in names)
    if longest > _MAX_NAME_BYTES or len(encoded) > _MAX_PATH_BYTES:
        raise ValueError(
            f"too long: a name may have {_MAX_NAME_BYTES} bytes, and a path {_MAX_PATH_BYTES}"
        )
    return text


def _read_number_as_name(value: Any) -> Any:
    return str(value) if type(value) in (int, float) else value


def _resolve(path: Path) -> Path:
    path = Path(with_native_separators(_check_file_name(str(path))))
    try:
        return path.expanduser()
    except RuntimeError:
        raise ValueError(
            f"{path.parts[0]} is nobody's home folder. Start with `~/`, or give the full path"
        ) from None


def _match_case(path: Path) -> Path:
    """Find a file ignoring letter case, as Windows does. Without a single match, keep the path."""
    matched = Path()
    with suppress(OSError, ValueError):
        for part in path.parts:
            if (matched / part).exists():
                matched /= part
            else:
                similar = [
                    each for each in matched.iterdir() if each.name.casefold() == part.casefold()
                ]
                if len(similar) != 1:
                    return path
                matched = similar[0]
        return matched
    return path


PathText = Annotated[str, AfterValidator(_check_file_name)]
"""Text that is, or becomes part of, a path."""
UserPath = Annotated[Path, BeforeValidator(_read_number_as_name), AfterValidator(_resolve)]
InputPath = Annotated[UserPath, AfterValidator(_match_case)]
"""A file or folder that is only read."""
InputPaths = Annotated[
    tuple[InputPath, ...],
    BeforeValidator(lambda value: value if isinstance(value, list | tuple) else [value]),
    Field(max_length=_MAX_LISTED_PATHS),
    AfterValidator(lambda paths: tuple(dict.fromkeys(paths))),
]
"""A list of paths, or one path."""
