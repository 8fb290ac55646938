"""Where a server listens."""

import random
import re
import socket
from typing import NamedTuple

from benchmarks.errors import BadInput

_EVERYWHERE = {"0.0.0.0": "127.0.0.1", "::": "::1"}
_STEADY_PORTS = range(20_000, 32_768)  # Below those of outgoing connections, which could take it during a restart.


class Address(NamedTuple):
    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    @property
    def url(self) -> str:
        return f"http://{self.as_reached}"

    @property
    def as_reached(self) -> "Address":
        """From its own machine."""
        return Address(_EVERYWHERE.get(self.host, self.host), self.port)

    @property
    def is_everywhere(self) -> bool:
        return self.host in _EVERYWHERE

    @property
    def is_loopback(self) -> bool:
        return self.host in ("localhost", "::1") or self.host.startswith("127.")

    def problem(self) -> str:
        """Why nothing can listen there, on this machine; empty if something can."""
        try:
            socket.create_server(self, family=socket.AF_INET6 if ":" in self.host else socket.AF_INET).close()
        except OSError as error:
            return (error.strerror or str(error)).partition(" (")[0]
        return ""


def parse_address(text: str, *, field: str) -> Address:
    match = re.fullmatch(r"(?:(?:\[([0-9A-Fa-f:]+)\]|([A-Za-z0-9][A-Za-z0-9.-]*)):)?([0-9]{1,5})", text.strip())
    if not match or not 0 < int(match[3]) < 2**16:
        raise BadInput(f"{text!r} is not an address to listen on. Write HOST:PORT, such as 0.0.0.0:8000.", field=field)
    return Address(match[1] or match[2] or "127.0.0.1", int(match[3]))


def steady_address() -> Address:
    drawn = (Address("127.0.0.1", random.choice(_STEADY_PORTS)) for _ in _STEADY_PORTS)
    return next(each for each in drawn if not each.problem())


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])
