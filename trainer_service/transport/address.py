"""Where a server is."""

from contextlib import suppress
from ipaddress import ip_address
from typing import NamedTuple, Self

from trainer_service.core.errors import CorralError

LOOPBACK = "127.0.0.1"
EVERYWHERE = "0.0.0.0"


class Address(NamedTuple):
    """A host and a port."""

    host: str
    port: int

    @classmethod
    def parse(cls, text: str) -> Self:
        """Read an address.

        Args:
            text: `HOST:PORT`, with an IPv6 host in brackets.

        Raises:
            CorralError: It is not of that form.
        """
        host, _, port = text.strip().rpartition(":")
        is_port = port.isdecimal() and len(port) <= 5 and int(port) <= 65535
        if not (host and host.isprintable() and is_port) or "/" in host:
            raise CorralError(f"{text!r} is not an address like 127.0.0.1:7600.")
        return cls(host, int(port))

    def __str__(self) -> str:
        return f"{self.host}:{self.port}"

    def on(self, host: str) -> "Address":
        """Name the same port of another host.

        Args:
            host: An IPv6 address needs no brackets.
        """
        return self._replace(host=f"[{host}]" if ":" in host else host)

    @property
    def bare_host(self) -> str:
        """The host without brackets."""
        return self.host.strip("[]")

    @property
    def is_loopback(self) -> bool:
        """Whether only this machine can reach it."""
        with suppress(ValueError):
            return ip_address(self.bare_host).is_loopback
        return self.host == "localhost"

    @property
    def is_wildcard(self) -> bool:
        """Whether it stands for all of this machine's addresses."""
        return self.host in (EVERYWHERE, "[::]")

    @property
    def dialable(self) -> "Address":
        """The address at which this machine reaches a server that listens here."""
        return self.on(LOOPBACK) if self.is_wildcard else self
