"""Refuses link-local and cloud-metadata addresses, where a machine hands out its own credentials."""

import contextlib
import socket
import threading
from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network
from typing import Any
from urllib.parse import urlsplit

from benchmarks.errors import BadInput

_FORBIDDEN_NETWORKS = [
    ip_network(each)
    for each in (
        "169.254.0.0/16",  # Link-local, which holds most clouds' metadata service.
        "fe80::/10",
        "100.100.100.200",  # Alibaba Cloud.
        "168.63.129.16",  # Azure.
        "192.0.0.192",  # Oracle Cloud.
        "fd00:c1::a9fe:a9fe",
        "fd00:ec2::/64",  # AWS.
        "fd20:ce::254",  # Google Cloud.
        "fd00:42::42",  # Scaleway.
        "fd00:a9fe:a9fe::1",  # Akamai.
    )
]
_FORBIDDEN_NAMES = {"metadata.google.internal", "metadata.goog"}
# Their last 32 bits are an IPv4 address: compatible, mapped, translated, and NAT64's two prefixes.
_CARRYING_IPV4 = [
    ip_network(each) for each in ("::/96", "::ffff:0:0/96", "::ffff:0:0:0/96", "64:ff9b::/96", "64:ff9b:1::/48")
]
_LOOKUP_PATIENCE_S = 2.0


class ForbiddenAddress(OSError):
    """An OSError, so that whatever handles a failed connection reports it."""


def check_host(url: str, *, field: str | None = None) -> None:
    """For a URL as it is entered. A name that does not resolve here passes, since a worker may know it."""
    host, refusals = urlsplit(url).hostname or "", []

    def look_up() -> None:
        try:
            allowed_addresses(host, 0)
        except ForbiddenAddress as refusal:
            refusals.append(refusal)
        except OSError:
            pass

    lookup = threading.Thread(target=look_up, daemon=True)
    lookup.start()
    lookup.join(_LOOKUP_PATIENCE_S)
    if refusals:
        raise BadInput(f"{refusals[0]} Give the server's own address.", field=field)


def allowed_addresses(host: str, port: int) -> list[tuple[Any, ...]]:
    """As `getaddrinfo` gives them. Connect to these and not to the name, which could resolve differently next time."""
    try:
        name = host.encode("idna").decode().lower().rstrip(".")  # Which also folds other scripts' digits and dots.
    except UnicodeError:
        raise socket.gaierror(socket.EAI_NONAME, "That is not a host's name") from None
    if name in _FORBIDDEN_NAMES or is_forbidden(name):
        raise ForbiddenAddress(f"{host} is a link-local or cloud-metadata address, which tailtuner never calls.")
    found = _resolve(host, port)
    if address := next((each[4][0] for each in found if is_forbidden(each[4][0])), None):
        raise ForbiddenAddress(
            f"{host} resolves to {address}, a link-local or cloud-metadata address, which tailtuner never calls."
        )
    return found


def is_forbidden(text: str) -> bool:
    return any(address in network for address in _meanings(text) for network in _FORBIDDEN_NETWORKS)


def _meanings(text: str) -> list[IPv4Address | IPv6Address]:
    with contextlib.suppress(OSError, ValueError):
        return [IPv4Address(socket.inet_aton(text))]  # It reads octal, hexadecimal and short forms, as a resolver does.
    try:
        address = ip_address(text.partition("%")[0])
    except ValueError:
        return []
    if isinstance(address, IPv4Address):
        return [address]
    carried = [IPv4Address(address.packed[-4:])] if any(address in each for each in _CARRYING_IPV4) else []
    return [address, *carried, *filter(None, [address.sixtofour]), *(address.teredo or ())]


def _resolve(host: str, port: int) -> list[tuple[Any, ...]]:
    return list(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM))
