"""The learner's end of one worker's stream."""

import asyncio
import threading
from itertools import count

from trainer_service.core.errors import ProtocolError
from trainer_service.core.protocol import Hello, LearnerMessage, Report

_numbers = count()


class Connection:
    """The queues between a worker's stream threads and the coordinator.

    Attributes:
        number: A unique number, which is higher for a later connection.
        inbox: The worker's reports. None or an error ends them.
        refusal: Why the learner closed the connection, if it did.
        awaited_logs: By player, the answer that a caller waits for.
    """

    def __init__(self, hello: Hello) -> None:
        self.hello = hello
        self.number = next(_numbers)
        self.inbox: asyncio.Queue[Report | ProtocolError | None] = asyncio.Queue()
        self.refusal: ProtocolError | None = None
        self.awaited_logs: dict[int, asyncio.Future[str]] = {}
        self._changed = threading.Condition()
        self._unsent: LearnerMessage | None = None
        self.is_closed = False
        self.has_said_farewell = False

    def send(self, message: LearnerMessage) -> None:
        """Merge into the unsent message, so that a slow worker skips to the newest weights."""
        with self._changed:
            self._unsent = message if self._unsent is None else self._unsent.merged_with(message)
            self._changed.notify()

    def next_message(self) -> LearnerMessage | None:
        """Wait for a message to send, or return None once the connection is closed."""
        with self._changed:
            self._changed.wait_for(lambda: self._unsent or self.is_closed)
            message = self._unsent
            self._unsent = None
            return None if self.is_closed else message

    def close(self, refusal: ProtocolError | None = None) -> None:
        with self._changed:
            self.is_closed = True
            self.refusal = refusal
            self._changed.notify()
