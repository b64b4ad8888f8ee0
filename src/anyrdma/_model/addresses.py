"""Resolved IP addresses."""

import ipaddress
import socket
from typing import NamedTuple


class Address(NamedTuple):
    """A numeric host and a port. A link-local IPv6 host ends in ``%interface``."""

    host: str
    port: int

    @property
    def family(self) -> socket.AddressFamily:
        return socket.AF_INET6 if ":" in self.host else socket.AF_INET

    @property
    def is_wildcard(self) -> bool:
        return ipaddress.ip_address(self.host).is_unspecified

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"
