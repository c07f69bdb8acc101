"""Refusing calls that lack the token, or that are meant for another learner."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NoReturn

import grpc
from typing_extensions import override

from trainer_service.transport.proof import CHALLENGE, Prover
from trainer_service.transport.tokens import AUTHORIZATION, LEARNER_ID, TOKEN_NAME, TokenVerifier

# Watch is not open, since anyone could then hold streams for ever.
_PUBLIC_METHOD = "/grpc.health.v1.Health/Check"
_READ_ONLY_METHODS = (
    "/corral.v1.Control/GetStats",
    "/corral.v1.Control/ListWorkers",
    "/grpc.health.v1.Health/Watch",
    "/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo",
)


class AuthInterceptor(grpc.ServerInterceptor):
    """Checks every method, so that a new method cannot be left open by mistake."""

    def __init__(self, verifier: TokenVerifier, learner_id: str, prover: Prover | None) -> None:
        """`prover` is None under TLS, where the certificate is the proof."""
        self._verifier = verifier
        self._learner_id = learner_id
        self._prover = prover

    @override
    def intercept_service(
        self,
        continuation: Callable[[grpc.HandlerCallDetails], Any],
        handler_call_details: grpc.HandlerCallDetails,
    ) -> Any:
        method = handler_call_details.method
        metadata = dict(handler_call_details.invocation_metadata)
        is_open_to_read = self._verifier.allows_anonymous_stats and method in _READ_ONLY_METHODS
        is_open = method == _PUBLIC_METHOD or is_open_to_read
        authorization = str(metadata.get(AUTHORIZATION, ""))
        if self._prover is not None:
            authorization = self._prover.unmask(authorization)
        refuse: Callable[[Iterator[bytes], grpc.ServicerContext], NoReturn]
        if metadata.get(LEARNER_ID, self._learner_id) != self._learner_id:
            refuse = self._refuse_as_another_run
        elif is_open or self._verifier.verify(authorization):
            return continuation(handler_call_details)
        else:
            refuse = partial(self._refuse, str(metadata.get(CHALLENGE, "")))
        # A stream handler fits any kind of method, and reads no message.
        return grpc.stream_stream_rpc_method_handler(refuse)

    def _refuse_as_another_run(
        self, _requests: Iterator[bytes], context: grpc.ServicerContext
    ) -> NoReturn:
        context.abort(grpc.StatusCode.NOT_FOUND, "Another run has this port.")

    def _refuse(
        self, challenge: str, _requests: Iterator[bytes], context: grpc.ServicerContext
    ) -> NoReturn:
        proof = self._prover.answer(challenge) if self._prover and challenge else ()
        context.set_trailing_metadata(((TOKEN_NAME, self._verifier.token_name), *proof))
        context.abort(grpc.StatusCode.UNAUTHENTICATED, "This run needs its token.")
