"""Optional libraries, and the command that installs each."""

from importlib.metadata import requires
from importlib.util import find_spec

from packaging.requirements import Requirement

from trainer_service.core.errors import CorralError


def require_extra(extra: str, *modules: str) -> None:
    """Raise `CorralError` unless these top-level modules, which an extra brings, are installed."""
    if missing := [name for name in modules if find_spec(name) is None]:
        listed = map(Requirement, requires("corral") or ())
        wanted = [each for each in listed if each.marker and each.marker.evaluate({"extra": extra})]
        for each in wanted:
            each.marker = None
        arguments = " ".join(f'"{each}"' for each in wanted)
        raise CorralError(f"This needs {' and '.join(missing)}. Run: pip install {arguments}")
