"""Optional libraries, and the command that installs each."""

from collections.abc import Iterator
from importlib.metadata import requires
from importlib.util import find_spec

from packaging.requirements import Requirement

from trainer_service.core.errors import CorralError


def require_extra(extra: str, *modules: str) -> None:
    """Raise `CorralError` unless these top-level modules, which an extra brings, are installed."""
    missing = [name for name in modules if find_spec(name) is None]
    if missing:
        arguments = " ".join(f'"{requirement}"' for requirement in _requirements_of(extra))
        raise CorralError(
            f"corral's {extra} extra needs {' and '.join(missing)}. Run: pip install {arguments}"
        )


def _requirements_of(extra: str) -> Iterator[Requirement]:
    for requirement in map(Requirement, requires("corral") or ()):
        if requirement.marker and requirement.marker.evaluate({"extra": extra}):
            requirement.marker = None  # pip would skip a requirement that is marked for an extra.
            yield requirement
