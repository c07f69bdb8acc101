"""Keeping two learners out of one run's folder, on one machine or on several."""

import json
import logging
import os
import re
import secrets
import socket
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock, Timeout

from trainer_service.core.errors import CorralError

log = logging.getLogger(__name__)

SILENCE_S = 15.0
_HEARTBEAT_S = 1.0
_LOCK_TIMEOUT_S = 0.25  # `is_taken` may be holding the lock for a moment.
_MAX_CLOCK_SKEW_S = 60.0


class LeaseHeldError(CorralError):
    """A live learner has the folder. The message is the name of that learner's machine."""


class _Owner(NamedTuple):
    host: str  # empty after a release
    secret: str


class _Reading(NamedTuple):
    owner: _Owner | None  # None if the file is missing or damaged
    heartbeat_s: float  # since 1970, by the disk's clock


class Lease:
    """A file lock for this machine, and a heartbeat file for other machines.

    The system frees a lock when its process dies, however that happens. But a shared disk may hide
    locks from other machines, or keep a dead machine's locks for ever.
    """

    def __init__(self, folder: Path) -> None:
        self._lock_file = folder / "lock"
        self._owner_file = folder / "owner"
        self._lock = FileLock(self._lock_file, timeout=_LOCK_TIMEOUT_S, thread_local=False)
        self._this_owner = _Owner(socket.gethostname(), secrets.token_hex(8))
        self._is_held = False
        self._is_released = threading.Event()

    @property
    def id(self) -> str:
        """A random string that tells this learner from any other, earlier or later."""
        return self._this_owner.secret

    def holder_id(self) -> str:
        """Return the `id` of the learner that last had the folder, or an id that no learner has."""
        owner, _ = self._read()
        if owner is None:
            return "unknown"
        hex_digits = re.sub("[^0-9a-f]", "", str(owner.secret))  # Anyone may have written the file.
        return hex_digits or "unknown"

    def acquire(self) -> None:
        """Take the folder. This takes `SILENCE_S` if a learner on another machine died in it.

        Raises:
            LeaseHeldError: A live learner has the folder.
            OSError: The folder cannot be written.
        """
        first = self._read()
        if host := self._other_host(first.owner):
            log.info("The run was last on %s. Making sure that it has ended there.", host)
            # Watch for a change of the file, since the two machines' clocks may disagree.
            for _ in range(round(SILENCE_S / _HEARTBEAT_S)):
                time.sleep(_HEARTBEAT_S)
                latest = self._read()
                if latest != first and latest.owner is not None and latest.owner.host:
                    raise LeaseHeldError(host)
            self._lock_file.unlink(missing_ok=True)
        self._become_owner()
        threading.Thread(target=self._send_heartbeats, name="lease", daemon=True).start()

    def renew_if_deleted(self) -> bool:
        """Take the folder again if the lease's files are gone, and return whether they were.

        Raises:
            LeaseHeldError: Another learner is just taking the folder.
            OSError: The folder cannot be written.
        """
        is_deleted = not (self._lock_file.exists() and self._owner_file.exists())
        if not (is_deleted and self._is_held and self.is_ours()):
            return False
        self._lock.release()
        self._lock_file.parent.mkdir(parents=True, exist_ok=True)
        self._become_owner()
        return True

    def release(self) -> None:
        self._is_held = False
        self._is_released.set()
        if self.is_ours():
            with suppress(OSError):
                # Not deleted, so that a learner that lost the lease still sees the takeover.
                self._owner_file.write_text(json.dumps(self._this_owner._replace(host="")))
        with suppress(OSError):
            self._lock.release()

    def is_ours(self) -> bool:
        """Whether no other learner has taken over, as one may while this process is suspended."""
        owner, _ = self._read()
        return owner is None or owner.secret == self._this_owner.secret

    def is_taken(self) -> bool:
        """Guess, without waiting, whether any learner has the folder."""
        owner, heartbeat_s = self._read()
        if self._other_host(owner):
            return time.time() - heartbeat_s < _MAX_CLOCK_SKEW_S
        try:
            with FileLock(self._lock_file, timeout=0):
                return False
        except OSError:  # The lock is held, or this user may not open its file.
            return True

    def _other_host(self, owner: _Owner | None) -> str:
        """Return the owner's machine, or "" if that is this machine or the lease was released."""
        if owner is None or owner.host == self._this_owner.host:
            return ""
        return owner.host

    def _become_owner(self) -> None:
        try:
            self._lock.acquire()
        except Timeout:
            raise LeaseHeldError(self._this_owner.host) from None
        try:
            self._owner_file.write_text(json.dumps(self._this_owner))
        except OSError:
            self._lock.release()
            raise
        self._is_held = True

    def _send_heartbeats(self) -> None:
        while not self._is_released.wait(_HEARTBEAT_S) and self.is_ours():
            with suppress(OSError):
                os.utime(self._owner_file)  # This needs no free space.

    def _read(self) -> _Reading:
        try:
            with self._owner_file.open("rb") as file:  # Opening is what refreshes NFS's cache.
                return _Reading(_Owner(*json.load(file)), os.fstat(file.fileno()).st_mtime)
        except (OSError, TypeError, ValueError):
            return _Reading(None, 0.0)
