"""How a learner without TLS proves that it knows the token, before a caller gives it anything.

The caller sends a random challenge with a call that has no token. The refusal carries an HMAC of
the challenge, the learner's address and a random id of its process, with a key from the token. The
address keeps another port from passing the challenge on.

The caller then sends the token masked for that process. So a program that takes over the port
between two calls gets nothing that it can read, or use with a later learner.
"""

import hashlib
import hmac
import secrets
from collections.abc import Mapping

import grpc

from trainer_service.core.errors import CorralError
from trainer_service.transport.address import Address
from trainer_service.transport.endpoints import LearnerEndpoint, Metadata, empty_call
from trainer_service.transport.tokens import AUTHORIZATION, LEARNER_ID, proof_key

CHALLENGE = "corral-challenge"
_PROOF = "corral-proof"
_PROCESS = "corral-process"
_ADDRESS = "corral-address"
_MASKED = "Masked"
_AUTHENTICATE = "/corral.v1.Control/Authenticate"


class NoProofError(CorralError):
    """The program at the address is not the learner, or only forwards calls to the learner."""


class WrongTokenError(CorralError):
    """A learner has answered the challenge for another token."""


class Prover:
    """The learner's side of the proof: it answers challenges and unmasks tokens.

    Attributes:
        address: The bound address, which must be set before the server starts.
    """

    def __init__(self, key: str) -> None:
        self.address: Address | None = None
        self._key = key
        self._process = secrets.token_hex(16)

    def answer(self, challenge: str) -> Metadata:
        proof = _sign(self._key, challenge, self._process, str(self.address))
        return (_PROOF, proof), (_PROCESS, self._process), (_ADDRESS, str(self.address))

    def unmask(self, authorization: str) -> str:
        """Turn a masked token into a bearer token. Any other header is returned as it is."""
        scheme, _, masked = authorization.partition(" ")
        if scheme != _MASKED:
            return authorization
        try:
            return f"Bearer {_mask(bytes.fromhex(masked), self._key, self._process).decode()}"
        except ValueError:  # The token was masked for an earlier process.
            return ""


def call_metadata(channel: grpc.Channel, learner: LearnerEndpoint, timeout_s: float) -> Metadata:
    """Return the metadata for one call, after any proof that the endpoint asks for.

    Raises:
        grpc.RpcError: Nothing answers, or the learner belongs to another run folder.
        NoProofError: The listener has given no proof, or has passed the challenge on.
        WrongTokenError: The listener has another token.
    """
    if not (learner.asks_for_proof and learner.token):
        return learner.metadata
    public = tuple(item for item in learner.metadata if item[0] == LEARNER_ID)
    challenge = secrets.token_hex(16)
    key = proof_key(learner.token)
    answer = _send_challenge(channel, (*public, (CHALLENGE, challenge)), timeout_s)
    proof = answer.get(_PROOF, "")
    process = answer.get(_PROCESS, "")
    address = answer.get(_ADDRESS, "")
    if not proof:
        raise _no_proof(learner.address)
    expected = _sign(key, challenge, process, address)
    if not hmac.compare_digest(proof.encode(), expected.encode()):
        raise WrongTokenError(f"The run at {learner.address} refuses this token.")
    if not _reaches(learner.address, Address.parse(address)):
        raise NoProofError(
            f"{learner.address} only passes calls on to the run at {address}, so it is sent no "
            "token. If you forward that port yourself, keep its number or give --plaintext."
        )
    masked = _mask(learner.token.encode(), key, process)
    return (*public, (AUTHORIZATION, f"{_MASKED} {masked.hex()}"))


def expect_refusal(channel: grpc.Channel, learner: LearnerEndpoint, timeout_s: float) -> None:
    """Check that the listener refuses a caller without a token, as a real learner always does.

    A listener could otherwise avoid the proof by asking for no token.

    Raises:
        grpc.RpcError: The learner's refusal, which names its token.
        NoProofError: The listener lets anyone in.
    """
    if learner.asks_for_proof and not learner.token:
        empty_call(channel, _AUTHENTICATE, timeout_s, learner.metadata)
        raise _no_proof(learner.address)


def _no_proof(address: Address) -> NoProofError:
    return NoProofError(
        f"The program at {address} does not prove that it knows the token, so it is sent nothing. "
        "That program is not a corral run, or is a run of an earlier release."
    )


def _send_challenge(
    channel: grpc.Channel, metadata: Metadata, timeout_s: float
) -> Mapping[str, str]:
    try:
        empty_call(channel, _AUTHENTICATE, timeout_s, metadata)
    except grpc.RpcError as error:
        if error.code() not in (grpc.StatusCode.UNAUTHENTICATED, grpc.StatusCode.UNIMPLEMENTED):
            raise
        return {item.key: str(item.value) for item in error.trailing_metadata() or ()}
    return {}


def _reaches(called: Address, bound: Address) -> bool:
    return called == bound or (bound.is_wildcard and called.port == bound.port)


def _sign(key: str, *parts: str) -> str:
    return hmac.new(key.encode(), "\n".join(parts).encode(), hashlib.sha256).hexdigest()


def _mask(data: bytes, key: str, process: str) -> bytes:
    """XOR data with a stream derived from the key and the process. Masking twice undoes it."""
    mask = hashlib.shake_256(f"{key} {process}".encode()).digest(len(data))
    return bytes(a ^ b for a, b in zip(data, mask, strict=True))
