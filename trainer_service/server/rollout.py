"""The Learner service."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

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
        """Wrap a learner.

        Args:
            learner: The one that the workers report to.
        """
        self._learner = learner
        self._places = threading.Semaphore(MAX_STREAMS)

    def Rollout(
        self, requests: Iterator[RolloutRequest], context: grpc.ServicerContext
    ) -> Iterator[RolloutResponse]:
        """Serve one worker's stream.

        Args:
            requests: A hello, then reports.
            context: Ends the stream with a reason if the worker is refused.
        """
        if not self._places.acquire(blocking=False):
            context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, f"Over {MAX_STREAMS} workers.")
        try:
            hello = RequestDecoder.hello(next(requests, RolloutRequest()))
            connection = self._learner.roster.join(hello)
            refusals: list[ProtocolError] = []
            threading.Thread(
                target=self._read, args=[requests, connection, refusals], name="read", daemon=True
            ).start()
            yield from map(encode_response, iter(connection.next_message, None))
            if refusals:
                raise refusals[0]
        except ProtocolError:
            with reporting_errors(context):
                raise
        except grpc.RpcError:
            raise  # The worker has vanished before its hello.
        except Exception as error:
            self._learner.fail(error)
            raise
        finally:
            self._places.release()

    def _read(
        self,
        requests: Iterator[RolloutRequest],
        connection: Connection,
        refusals: list[ProtocolError],
    ) -> None:
        decoder = RequestDecoder()
        try:
            with suppress(grpc.RpcError):  # The worker has vanished.
                for request in requests:
                    with self._failing_the_run():
                        self._learner.receive(connection, decoder.report(request))
        except ProtocolError as error:
            refusals.append(error)
            self._learner.lose(connection, str(error))
        finally:
            connection.close()
            with self._failing_the_run():
                self._learner.leave(connection)

    @contextmanager
    def _failing_the_run(self) -> Iterator[None]:
        """If the run is at fault, the worker stays, to be dismissed once the run is saved."""
        try:
            yield
        except ProtocolError:
            raise
        except Exception as error:
            self._learner.fail(error)
