"""HOST:PORT, as users type it."""

import ipaddress
from typing import NamedTuple, Self

from cnnreg.errors import UsageError

DEFAULT_ADDRESS = "127.0.0.1:50051"


class Address(NamedTuple):
    host: str
    port: int

    @classmethod
    def parse(cls, text: str) -> Self:
        """A port alone means loopback."""
        host, _, port = text.strip().rpartition(":")
        if not (port.isascii() and port.isdigit() and int(port) < 2**16) or "/" in host:
            raise UsageError(f"{text!r} is not an address; write HOST:PORT, such as {DEFAULT_ADDRESS}")
        return cls(host.strip("[]") or "127.0.0.1", int(port))

    @property
    def is_loopback(self) -> bool:
        try:
            return ipaddress.ip_address(self.host).is_loopback
        except ValueError:
            return self.host == "localhost"

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"
