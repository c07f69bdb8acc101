"""Bearer tokens: making them, and checking them without keeping them."""

import hashlib
import hmac
import re
import secrets
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Self

TOKEN_VARIABLE = "CORRAL_TOKEN"
AUTHORIZATION = "authorization"
TOKEN_NAME = "corral-token-name"
"""The metadata in which a refusal says which of its tokens the caller should try."""
LEARNER_ID = "corral-learner-id"
"""The metadata in which a caller that was given a folder names the learner that holds it."""

_GENERATED = re.compile(r"(corral-[0-9a-f]{16})\.[\w-]{43}")


def without_token(environ: Mapping[str, str]) -> dict[str, str]:
    """Return the environment variables for a process that has no use for the run's token.

    Args:
        environ: Those of this one.
    """
    return {name: value for name, value in environ.items() if name != TOKEN_VARIABLE}


def new_token() -> str:
    """Make a token: a name that anyone may know, a dot, and 256 secret bits."""
    return f"corral-{secrets.token_hex(8)}.{secrets.token_urlsafe(32)}"


def public_token_name(token: str) -> str:
    """Return the public part of a token, which is empty unless `new_token` made it.

    Args:
        token: Any.
    """
    return match[1] if (match := _GENERATED.fullmatch(token)) else ""


@dataclass(frozen=True)
class TokenVerifier:
    """Recognises tokens by their hashes, so it can be sent where a token should not go.

    Attributes:
        digests: The SHA-256 of each token that opens it.
        token_name: Of the first.
        allows_reading: Whether statistics may be read without a token.
    """

    digests: tuple[str, ...]
    token_name: str = ""
    allows_reading: bool = False

    @classmethod
    def for_token(cls, token: str) -> Self:
        """Make a lock.

        Args:
            token: The one that opens it.
        """
        return cls((_digest(token),), public_token_name(token))

    def with_token(self, token: str) -> Self:
        """Make a lock that takes one more token.

        Args:
            token: That one.
        """
        return replace(self, digests=(*self.digests, _digest(token)))

    def verify(self, authorization: str) -> bool:
        """Check a call, in a time that says nothing of how near it came.

        Args:
            authorization: The value of its header, or nothing.
        """
        scheme, _, token = authorization.partition(" ")
        matches = [hmac.compare_digest(_digest(token), digest) for digest in self.digests]
        return scheme.lower() == "bearer" and any(matches)


def _digest(token: str) -> str:
    return hashlib.sha256(token.encode()).hexdigest()
