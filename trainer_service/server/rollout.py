"""The Learner service: one two-way stream for each worker."""

import threading
from collections.abc import Iterator

import grpc

from trainer_service.core.errors import ProtocolError
from trainer_service.learner.ingest.connection import Connection
from trainer_service.learner.learner import Learner
from trainer_service.messages.generated.learner_pb2 import RolloutRequest, RolloutResponse
from trainer_service.messages.learner_messages import encode_response
from trainer_service.messages.worker_messages import RequestDecoder
from trainer_service.server.control import reporting_errors
from trainer_service.server.port import MAX_STREAMS


class RolloutServicer:
    """Gives each stream a thread that reads and one that writes, so neither waits for the other."""

    def __init__(self, learner: Learner) -> None:
        self._learner = learner
        self._free_streams = threading.Semaphore(MAX_STREAMS)

    def Rollout(
        self, requests: Iterator[RolloutRequest], context: grpc.ServicerContext
    ) -> Iterator[RolloutResponse]:
        if not self._free_streams.acquire(blocking=False):
            reason = f"The run already has {MAX_STREAMS} workers, which is its limit."
            context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, reason)
        try:
            with reporting_errors(context):
                yield from self._write(requests)
        finally:
            self._free_streams.release()

    def _write(self, requests: Iterator[RolloutRequest]) -> Iterator[RolloutResponse]:
        try:
            hello = RequestDecoder.hello(next(requests, RolloutRequest()))
            connection = self._learner.join(hello)
            threading.Thread(
                target=self._read, args=(requests, connection), name="read", daemon=True
            ).start()
            for message in iter(connection.next_message, None):
                yield encode_response(message)
        except (ProtocolError, grpc.RpcError):
            raise  # The worker is refused, or has vanished before its hello.
        except Exception as error:
            self._learner.outcome.fail(error)
            raise
        if connection.refusal:
            raise connection.refusal

    def _read(self, requests: Iterator[RolloutRequest], connection: Connection) -> None:
        decoder = RequestDecoder()
        refusal = None
        try:
            for request in requests:
                self._learner.receive(connection, decoder.report(request))
        except grpc.RpcError:
            pass  # The worker has vanished.
        except ProtocolError as error:
            refusal = error
        except Exception as error:
            self._learner.outcome.fail(error)
        self._learner.leave(connection, refusal)
