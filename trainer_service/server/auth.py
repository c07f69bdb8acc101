"""Turning away calls that lack the token, or that are meant for another learner."""

from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import grpc
from typing_extensions import override

from trainer_service.transport.tokens import AUTHORIZATION, LEARNER_ID, TOKEN_NAME, TokenVerifier

# Watch is not open, since anyone could then hold streams for ever.
_OPEN_TO_ALL = "/grpc.health.v1.Health/Check"
_READING = (
    "/corral.v1.Control/GetStats",
    "/corral.v1.Control/ListWorkers",
    "/grpc.health.v1.Health/Watch",
    "/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo",
)


class AuthInterceptor(grpc.ServerInterceptor):
    """Stands before every method, so that a new one cannot be forgotten."""

    def __init__(self, verifier: TokenVerifier, learner_id: str) -> None:
        """Get ready.

        Args:
            verifier: Knows the run's tokens.
            learner_id: As the run's folder gives it.
        """
        self._verifier, self._learner_id = verifier, learner_id

    @override
    def intercept_service(
        self,
        continuation: Callable[[grpc.HandlerCallDetails], Any],
        handler_call_details: grpc.HandlerCallDetails,
    ) -> Any:
        method, metadata = (
            handler_call_details.method,
            dict(handler_call_details.invocation_metadata),
        )
        is_open = method == _OPEN_TO_ALL or (self._verifier.allows_reading and method in _READING)
        if metadata.get(LEARNER_ID, self._learner_id) != self._learner_id:
            refuse = self._refuse_as_another_run
        elif is_open or self._verifier.verify(str(metadata.get(AUTHORIZATION, ""))):
            return continuation(handler_call_details)
        else:
            refuse = self._refuse
        # As a stream, it fits any method and reads no message.
        return grpc.stream_stream_rpc_method_handler(refuse)

    def _refuse_as_another_run(
        self, _requests: Iterator[bytes], context: grpc.ServicerContext
    ) -> NoReturn:
        context.abort(grpc.StatusCode.NOT_FOUND, "Another run has this port.")

    def _refuse(self, _requests: Iterator[bytes], context: grpc.ServicerContext) -> NoReturn:
        context.set_trailing_metadata(((TOKEN_NAME, self._verifier.token_name),))
        context.abort(grpc.StatusCode.UNAUTHENTICATED, "This run needs its token.")
