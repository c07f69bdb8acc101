"""Asking a running learner how it is doing."""

from typing import Self

import grpc

from trainer_service.core.errors import CorralError
from trainer_service.core.run_stats import RunStats
from trainer_service.messages.control import decode_stats
from trainer_service.messages.generated.control_pb2 import GetStatsRequest
from trainer_service.transport.endpoints import Address, open_channel
from trainer_service.transport.methods import GET_STATS


class Client:
    """A connection to a run's Control service. It can be used in a `with` statement."""

    def __init__(self, address: str, *, timeout_s: float = 10.0) -> None:
        """Get ready to call; nothing is sent yet.

        Args:
            address: `HOST:PORT`, as `corral train` prints it and writes it to `run_logs/address`.
            timeout_s: How long each call may take.

        Raises:
            CorralError: The address is malformed.
        """
        self._address, self._timeout_s = Address.parse(address), timeout_s
        self._channel = open_channel(self._address, keepalive=False)
        self._get_stats = GET_STATS.stub(self._channel)

    def stats(self, cursor: int | None = None) -> RunStats:
        """Fetch the run as it stands.

        Args:
            cursor: Also fetch the summaries written since then: 0 for all, or the `cursor` of an
                earlier answer.

        Raises:
            CorralError: No learner answered.
        """
        try:
            response = self._get_stats(GetStatsRequest(cursor=cursor), timeout=self._timeout_s)
        except grpc.RpcError as error:
            raise CorralError(
                f"No corral run answers at {self._address} ({error.code().name}). "
                "A live run's address is in its run_logs/address."
            ) from error
        return decode_stats(response)

    def close(self) -> None:
        """Drop the connection."""
        self._channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_exception: object) -> None:
        self.close()
