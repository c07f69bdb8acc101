"""A worker's stream to the learner."""

import threading
from collections.abc import Callable
from queue import SimpleQueue

import grpc

from trainer_service.core.conversation import Hello, Orders, Report
from trainer_service.core.errors import CorralError
from trainer_service.messages.rollout import decode_orders, encode_request
from trainer_service.transport.endpoints import Remote, open_channel
from trainer_service.transport.methods import ROLLOUT

_CLOSE_TIMEOUT_S = 10.0
_REFUSALS = (grpc.StatusCode.FAILED_PRECONDITION, grpc.StatusCode.UNAUTHENTICATED)


class LinkLostError(CorralError):
    """The learner has refused the worker or gone away."""


class LearnerLink:
    """Sends and receives in the background, so that the worker's loop never waits for either."""

    def __init__(self, learner: Remote, hello: Hello, wake: Callable[[], None]) -> None:
        """Open the stream, as soon as the learner listens.

        Args:
            learner: How to reach it.
            hello: The first message.
            wake: Called whenever `receive` has something new.
        """
        self._outbox: SimpleQueue[Hello | Report | None] = SimpleQueue()
        self._inbox: SimpleQueue[Orders | LinkLostError] = SimpleQueue()
        self._learner, self._wake = learner, wake
        self._outbox.put(hello)
        self._channel = open_channel(learner)
        self._reader = threading.Thread(target=self._read, name="link", daemon=True)
        self._reader.start()

    def send(self, report: Report) -> None:
        """Queue a report. The worker's window is what bounds the queue.

        Args:
            report: It must not change afterwards.
        """
        self._outbox.put(report)

    def receive(self) -> Orders | None:
        """Return all that the learner has said since the last call, if anything.

        Raises:
            LinkLostError: The stream has ended.
        """
        merged = None
        while not self._inbox.empty():
            news = self._inbox.get()
            if isinstance(news, LinkLostError):
                raise news
            merged = news if merged is None else merged.followed_by(news)
        return merged

    def close(self) -> None:
        """End the stream, once the learner has read all that was sent."""
        self._outbox.put(None)
        self._reader.join(_CLOSE_TIMEOUT_S)
        self._channel.close()

    def _read(self) -> None:
        requests = map(encode_request, iter(self._outbox.get, None))
        rollout = ROLLOUT.stub(self._channel)
        end = f"Lost the learner at {self._learner.address}: it closed the stream."
        try:
            for response in rollout(requests, metadata=self._learner.metadata, wait_for_ready=True):
                self._inbox.put(decode_orders(response))
                self._wake()
        except grpc.RpcError as error:
            end = f"Lost the learner at {self._learner.address}: {error.details()}"
            if error.code() in _REFUSALS:
                end = f"The learner refused this worker. {error.details()}"
        finally:
            self._inbox.put(LinkLostError(end))
            self._wake()
