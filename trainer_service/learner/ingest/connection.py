"""The learner's end of one worker's stream."""

import threading
from itertools import count

from trainer_service.core.protocol import Hello, LearnerMessage

_numbers = count()


class Connection:
    """Holds the orders that a worker has yet to read. They merge, so they never pile up."""

    def __init__(self, hello: Hello) -> None:
        """Take a number that no other connection has.

        Args:
            hello: What the worker said of itself.
        """
        self.hello, self.number = hello, next(_numbers)
        self._changed = threading.Condition()
        self._unread: LearnerMessage | None = None
        self._is_closed = False

    def post(self, message: LearnerMessage) -> None:
        """Leave orders for the worker. This never blocks.

        Args:
            message: What is new.
        """
        with self._changed:
            self._unread = message if self._unread is None else self._unread.merged_with(message)
            self._changed.notify()

    def next_message(self) -> LearnerMessage | None:
        """Wait for orders, or return None once the connection is closed."""
        with self._changed:
            self._changed.wait_for(lambda: self._unread or self._is_closed)
            message, self._unread = self._unread, None
            return None if self._is_closed else message

    def close(self) -> None:
        """End the wait of `next_message`."""
        with self._changed:
            self._is_closed = True
            self._changed.notify()
