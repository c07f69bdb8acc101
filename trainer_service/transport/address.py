"""Parsing and classifying `HOST:PORT` addresses."""

from contextlib import suppress
from ipaddress import ip_address
from typing import NamedTuple, Self

from trainer_service.core.errors import CorralError

LOOPBACK = "127.0.0.1"
ALL_INTERFACES = "0.0.0.0"


class Address(NamedTuple):
    """A host and a port."""

    host: str
    port: int

    @classmethod
    def parse(cls, text: str) -> Self:
        """Parse `HOST:PORT`, with an IPv6 host in brackets.

        Raises:
            CorralError: The text is not of that form.
        """
        host, _, port = text.strip().rpartition(":")
        is_port = port.isdecimal() and len(port) <= 5 and int(port) <= 65535
        is_host = host != "" and host.isprintable() and "/" not in host
        if not is_host or not is_port:
            raise CorralError(f"{text!r} is not an address like 127.0.0.1:7600.")
        return cls(host, int(port))

    def __str__(self) -> str:
        return f"{self.host}:{self.port}"

    def with_host(self, host: str) -> "Address":
        """Return the same port on another host. Pass an IPv6 `host` without brackets."""
        return self._replace(host=f"[{host}]" if ":" in host else host)

    @property
    def bare_host(self) -> str:
        """The host without brackets."""
        return self.host.strip("[]")

    @property
    def is_loopback(self) -> bool:
        with suppress(ValueError):
            return ip_address(self.bare_host).is_loopback
        return self.host == "localhost"

    @property
    def is_wildcard(self) -> bool:
        """Whether the host means all of this machine's interfaces."""
        return self.host in (ALL_INTERFACES, "[::]")

    @property
    def dialable(self) -> "Address":
        """The address for a local client to connect to: a wildcard host becomes loopback."""
        return self.with_host(LOOPBACK) if self.is_wildcard else self
