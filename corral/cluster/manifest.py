"""What a submitted job is told besides its settings and its flags."""

from pathlib import Path
from typing import Self

from pydantic import BaseModel

from trainer_service.transport.tls import TlsIdentity
from trainer_service.transport.tokens import TokenVerifier


class Manifest(BaseModel, frozen=True):
    """Lies in the job's package, where anyone on a node can read it.

    Attributes:
        verifier: Recognises the run's token, which stays on the submitting machine.
        identity: The certificate made from that token, if the run needs one.
        executables: The package's files that must be made executable again.
    """

    verifier: TokenVerifier
    identity: TlsIdentity | None
    executables: tuple[str, ...]

    @classmethod
    def read(cls, path: Path) -> Self:
        """Load one.

        Args:
            path: As `corral submit` wrote it.
        """
        return cls.model_validate_json(path.read_bytes())
