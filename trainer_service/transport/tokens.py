"""Generating bearer tokens, and verifying them by their hashes."""

import hashlib
import hmac
import re
import secrets
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Self

TOKEN_VARIABLE = "CORRAL_TOKEN"
AUTHORIZATION = "authorization"
TOKEN_NAME = "corral-token-name"
"""The metadata key in which a refusal names the token that the caller should try."""
LEARNER_ID = "corral-learner-id"
"""The metadata key in which a caller that was given a run folder names that folder's learner."""

_GENERATED = re.compile(r"(corral-[0-9a-f]{16})\.[\w-]{43}")


def without_token(environ: Mapping[str, str]) -> dict[str, str]:
    """Copy an environment without the run's token, for a child process that does not need it."""
    return {name: value for name, value in environ.items() if name != TOKEN_VARIABLE}


def new_token() -> str:
    """Generate a token: a public name, a dot, and 256 secret bits."""
    return f"corral-{secrets.token_hex(8)}.{secrets.token_urlsafe(32)}"


def public_token_name(token: str) -> str:
    """Return the public part of a token, which is empty unless `new_token` made the token."""
    match = _GENERATED.fullmatch(token)
    return match[1] if match else ""


@dataclass(frozen=True)
class TokenVerifier:
    """Verifies tokens by their hashes, so it is safe to send where a token should not go.

    Attributes:
        digests: The SHA-256 of each accepted token.
        token_name: The public name of the first token.
        allows_anonymous_stats: Whether statistics may be read without a token.
        proof_key: The first token's key for `proof.py`. Whoever has the key can pose as the
            learner, so it is left out of a verifier that is sent elsewhere and does not need it.
    """

    digests: tuple[str, ...]
    token_name: str = ""
    allows_anonymous_stats: bool = False
    proof_key: str = field(default="", repr=False)

    @classmethod
    def for_token(cls, token: str) -> Self:
        return cls((_digest(token),), public_token_name(token), proof_key=proof_key(token))

    def with_token(self, token: str) -> Self:
        """Return a verifier that also accepts `token`."""
        return replace(self, digests=(*self.digests, _digest(token)))

    def verify(self, authorization: str) -> bool:
        """Check the value of an authorization header, which may be empty, in constant time."""
        scheme, _, token = authorization.partition(" ")
        matches = [hmac.compare_digest(_digest(token), digest) for digest in self.digests]
        return scheme.lower() == "bearer" and any(matches)


def proof_key(token: str) -> str:
    """Derive the key that `proof.py` uses. The token's hash does not reveal this key."""
    return hmac.new(token.encode(), b"corral proof", hashlib.sha256).hexdigest()


def _digest(token: str) -> str:
    return hashlib.sha256(token.encode()).hexdigest()
