"""A worker's gRPC stream to the learner."""

import threading
from collections.abc import Callable
from queue import SimpleQueue

import grpc

from trainer_service.core.errors import CorralError
from trainer_service.core.protocol import Hello, LearnerMessage, Report
from trainer_service.messages.generated.learner_pb2_grpc import LearnerStub
from trainer_service.messages.learner_messages import decode_response
from trainer_service.messages.worker_messages import encode_request
from trainer_service.transport.endpoints import LearnerEndpoint, error_details, open_channel
from trainer_service.transport.proof import NoProofError, WrongTokenError, call_metadata

_CLOSE_TIMEOUT_S = 10.0
_PROOF_TIMEOUT_S = 30.0
_REFUSAL_CODES = (
    grpc.StatusCode.FAILED_PRECONDITION,
    grpc.StatusCode.RESOURCE_EXHAUSTED,
    grpc.StatusCode.UNAUTHENTICATED,
    grpc.StatusCode.UNIMPLEMENTED,
)


class LinkLostError(CorralError):
    """The stream has broken, or did not open, for the reason given. Reconnecting may succeed."""


class RefusedError(CorralError):
    """The learner has refused this worker. Reconnecting will not help."""


class LearnerLink:
    """Sends and receives on background threads, so that the worker's loop never blocks.

    A gRPC thread encodes and sends `_outbox`. The reader thread decodes responses into `_inbox`,
    and alone writes `_error` and `_has_received`.
    """

    def __init__(self, learner: LearnerEndpoint, hello: Hello, wake: Callable[[], None]) -> None:
        """Open the stream and send `hello`.

        The reader thread calls `wake` whenever `receive` has something new.
        """
        self._outbox: SimpleQueue[Hello | Report | None] = SimpleQueue()
        self._inbox: SimpleQueue[LearnerMessage] = SimpleQueue()
        self._error: CorralError | None = None
        self._learner = learner
        self._wake = wake
        self._has_received = False
        self._is_closed = False
        self._outbox.put(hello)
        self._channel = open_channel(learner)
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    def send(self, report: Report) -> None:
        """Queue a report, which must not be changed afterwards. `SendWindow` bounds the queue."""
        self._outbox.put(report)

    def receive(self) -> LearnerMessage | None:
        """Return the learner's messages since the last call, merged into one, or None.

        Raises:
            LinkLostError: The stream has broken, and no message is left to read.
            RefusedError: The learner ended the stream, and no message is left to read.
        """
        # Read the error before the inbox, so that the last messages are not missed.
        final_error = self._error
        merged = None
        while not self._inbox.empty():
            message = self._inbox.get()
            merged = message if merged is None else merged.merged_with(message)
        if final_error is not None and merged is None:
            raise final_error
        return merged

    def close(self) -> None:
        """End the stream. If the learner ever answered, first wait for it to read every report."""
        self._outbox.put(None)
        self._reader.join(_CLOSE_TIMEOUT_S if self._has_received else 0.0)
        self._is_closed = True
        self._channel.close()

    def _read(self) -> None:
        final_error: CorralError = LinkLostError("The learner closed the stream.")
        refused = "The learner refused this worker."
        try:
            metadata = call_metadata(self._channel, self._learner, _PROOF_TIMEOUT_S)
            requests = map(encode_request, iter(self._outbox.get, None))
            for response in LearnerStub(self._channel).Rollout(requests, metadata=metadata):
                self._has_received = True
                self._inbox.put(decode_response(response))
                self._wake()
        except NoProofError as error:
            final_error = LinkLostError(str(error))
        except WrongTokenError as error:
            final_error = RefusedError(f"{refused} {error}")
        except grpc.RpcError as error:
            final_error = LinkLostError(f"gRPC says: {error_details(error)}.")
            if error.code() in _REFUSAL_CODES:
                final_error = RefusedError(f"{refused} {error.details()}")
        except ValueError:
            if not self._is_closed:  # gRPC raises this for a call on a closed channel.
                raise
        finally:
            self._error = final_error
            self._wake()
