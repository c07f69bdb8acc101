"""Refusing calls that lack the token, or that are meant for another learner."""

from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import grpc
from typing_extensions import override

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
    """Checks every method, so that a new one cannot be left open by mistake."""

    def __init__(self, verifier: TokenVerifier, learner_id: str) -> None:
        self._verifier, self._learner_id = verifier, learner_id

    @override
    def intercept_service(
        self,
        continuation: Callable[[grpc.HandlerCallDetails], Any],
        handler_call_details: grpc.HandlerCallDetails,
    ) -> Any:
        method = handler_call_details.method
        metadata = dict(handler_call_details.invocation_metadata)
        is_open = method == _PUBLIC_METHOD or (
            self._verifier.allows_anonymous_stats and method in _READ_ONLY_METHODS
        )
        if metadata.get(LEARNER_ID, self._learner_id) != self._learner_id:
            refuse = self._refuse_as_another_run
        elif is_open or self._verifier.verify(str(metadata.get(AUTHORIZATION, ""))):
            return continuation(handler_call_details)
        else:
            refuse = self._refuse
        # A stream handler fits any kind of method, and reads no message.
        return grpc.stream_stream_rpc_method_handler(refuse)

    def _refuse_as_another_run(
        self, _requests: Iterator[bytes], context: grpc.ServicerContext
    ) -> NoReturn:
        context.abort(grpc.StatusCode.NOT_FOUND, "Another run has this port.")

    def _refuse(self, _requests: Iterator[bytes], context: grpc.ServicerContext) -> NoReturn:
        context.set_trailing_metadata(((TOKEN_NAME, self._verifier.token_name),))
        context.abort(grpc.StatusCode.UNAUTHENTICATED, "This run needs its token.")
