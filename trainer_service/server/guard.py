"""Turning away calls that lack the token."""

from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import grpc
from typing_extensions import override

from trainer_service.transport.tokens import AUTHORIZATION, TOKEN_NAME, Lock

# Watch is not open, since anyone could then hold streams for ever.
_OPEN_TO_ALL = "/grpc.health.v1.Health/Check"


class Guard(grpc.ServerInterceptor):
    """Stands before every method, so that a new one cannot be forgotten."""

    def __init__(self, lock: Lock) -> None:
        """Get ready.

        Args:
            lock: Knows the run's tokens.
        """
        self._lock = lock

    @override
    def intercept_service(
        self,
        continuation: Callable[[grpc.HandlerCallDetails], Any],
        handler_call_details: grpc.HandlerCallDetails,
    ) -> Any:
        authorization = str(dict(handler_call_details.invocation_metadata).get(AUTHORIZATION, ""))
        if handler_call_details.method == _OPEN_TO_ALL or self._lock.admits(authorization):
            return continuation(handler_call_details)
        # As a stream, it fits any method and reads no message.
        return grpc.stream_stream_rpc_method_handler(self._refuse)

    def _refuse(self, _requests: Iterator[bytes], context: grpc.ServicerContext) -> NoReturn:
        context.set_trailing_metadata(((TOKEN_NAME, self._lock.token_name),))
        context.abort(grpc.StatusCode.UNAUTHENTICATED, "This run needs its token.")
