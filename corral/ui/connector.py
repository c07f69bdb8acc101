"""Choosing each run's credentials, since one page shows runs with different tokens and TLS."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

from corral.client import CallTimeoutError, Client, worker_endpoint
from trainer_service.core.errors import CorralError

_TIMEOUT_S = 6.0


class Connector:
    """Connects with what the user gave, or with what this machine keeps for the run."""

    def __init__(self, token: str | None, tls: Mapping[str, Any], *, plaintext: bool) -> None:
        """`tls` has `Client`'s arguments `tls_ca` and `tls_name`."""
        self._token = token
        self._tls = {key: value for key, value in tls.items() if value}
        self._plaintext = plaintext

    def check(self, address: str) -> None:
        """Raise `CorralError` for flags that do not go together. Nothing is sent."""
        Client(address, token=self._token, plaintext=self._plaintext, **self._tls)

    def connect(self, location: str | Path) -> Client:
        """Return a client that the run accepts, or else the likeliest, to show its error.

        Raises:
            CorralError: The folder has no live run, or its learner does not answer in time.
        """
        choices = self._choices(location)
        if len(choices) > 1:
            for make_client in choices:
                client = make_client()
                if _is_accepted(client):
                    return client
        return choices[0]()

    def _choices(self, location: str | Path) -> list[partial[Client]]:
        """List the ways to make a client, with the likeliest first."""
        # With no token and no TLS settings, a client finds those of this machine's runs.
        tokens = [self._token, None] if self._token else [None]
        settings = [self._tls, {}] if self._tls else [{}]
        new_client = partial(Client, location, timeout_s=_TIMEOUT_S)
        choices = [partial(new_client, token=token, **tls) for tls in settings for token in tokens]
        if isinstance(location, Path):  # The flags are mostly meant for the addresses.
            choices.reverse()
        elif self._plaintext:  # Any listener then gets the token, so the user must have asked.
            choices.insert(0, partial(new_client, token=self._token, plaintext=True))
        return choices


def _is_accepted(client: Client) -> bool:
    try:
        worker_endpoint(client)
    except CorralError as error:
        client.close()
        if isinstance(error, CallTimeoutError):  # Each further choice would take as long.
            raise
        return False
    return True
