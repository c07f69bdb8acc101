"""A worker's stream to the learner."""

import threading
from collections.abc import Callable, Iterator
from queue import SimpleQueue

import grpc

from trainer_service.core.errors import CorralError
from trainer_service.core.protocol import Hello, LearnerMessage, Report
from trainer_service.messages.generated.learner_pb2 import RolloutResponse
from trainer_service.messages.generated.learner_pb2_grpc import LearnerStub
from trainer_service.messages.learner_messages import decode_response
from trainer_service.messages.worker_messages import encode_request
from trainer_service.transport.endpoints import LearnerEndpoint, open_channel

_CLOSE_TIMEOUT_S = 10.0
_REFUSALS = (
    grpc.StatusCode.FAILED_PRECONDITION,
    grpc.StatusCode.RESOURCE_EXHAUSTED,
    grpc.StatusCode.UNAUTHENTICATED,
    grpc.StatusCode.UNIMPLEMENTED,
)


class LinkLostError(CorralError):
    """The stream has broken, and another may fare better."""


class RefusedError(CorralError):
    """The learner will not have this worker."""


class LearnerLink:
    """Sends and receives in the background, so that the worker's loop never waits for either."""

    def __init__(self, learner: LearnerEndpoint, hello: Hello, wake: Callable[[], None]) -> None:
        """Open the stream, as soon as the learner listens.

        Args:
            learner: How to reach it.
            hello: The first message.
            wake: Called whenever `receive` has something new.
        """
        self._outbox: SimpleQueue[Hello | Report | None] = SimpleQueue()
        self._inbox: SimpleQueue[LearnerMessage] = SimpleQueue()
        self._end: CorralError | None = None
        self._learner, self._wake, self._has_heard = learner, wake, False
        self._outbox.put(hello)
        self._channel = open_channel(learner)
        requests = map(encode_request, iter(self._outbox.get, None))
        rollout = LearnerStub(self._channel).Rollout
        responses = rollout(requests, metadata=learner.metadata, wait_for_ready=True)
        self._reader = threading.Thread(target=self._read, args=[responses], daemon=True)
        self._reader.start()

    def send(self, report: Report) -> None:
        """Queue a report. The worker's window is what bounds the queue.

        Args:
            report: It must not change afterwards.
        """
        self._outbox.put(report)

    def receive(self) -> LearnerMessage | None:
        """Return all that the learner has said since the last call, if anything.

        Raises:
            LinkLostError: The stream has ended, and nothing is left to read.
            RefusedError: The same, because the learner ended it.
        """
        end, merged = self._end, None  # In this order, so that no last words are missed.
        while not self._inbox.empty():
            news = self._inbox.get()
            merged = news if merged is None else merged.merged_with(news)
        if end is not None and merged is None:
            raise end
        return merged

    def close(self) -> None:
        """End the stream, once the learner, if it has ever answered, has read all that was sent."""
        self._outbox.put(None)
        self._reader.join(_CLOSE_TIMEOUT_S if self._has_heard else 0.0)
        self._channel.close()

    def _read(self, responses: Iterator[RolloutResponse]) -> None:
        lost = f"Lost the learner at {self._learner.address}"
        end: CorralError = LinkLostError(f"{lost}: it closed the stream.")
        try:
            for response in responses:
                self._has_heard = True
                self._inbox.put(decode_response(response))
                self._wake()
        except grpc.RpcError as error:
            end = LinkLostError(f"{lost}: {error.details()}.")
            if error.code() in _REFUSALS:
                end = RefusedError(f"The learner refused this worker. {error.details()}")
        finally:
            self._end = end
            self._wake()
