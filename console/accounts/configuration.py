"""The settings for single sign-on, and for knowing a client's address behind a proxy."""

import ipaddress
import os
import re

from benchmarks.errors import BadInput
from console.accounts.roles import Role

Network = ipaddress.IPv4Network | ipaddress.IPv6Network


def sign_in_settings() -> tuple[list[Network], str, Role]:
    """The trusted proxies, the header that names a user, and the role of a user who is new."""
    proxies = [_network(each) for each in os.environ.get("TAILTUNER_TRUSTED_PROXIES", "").replace(",", " ").split()]
    header = os.environ.get("TAILTUNER_SSO_HEADER", "").strip()
    role = os.environ.get("TAILTUNER_SSO_ROLE", "").strip() or "viewer"
    if not re.fullmatch(r"[A-Za-z0-9-]*", header):
        raise BadInput(f"TAILTUNER_SSO_HEADER is {header!r}. Give a header's name, such as X-Forwarded-User.")
    if header and not proxies:
        raise BadInput(
            "TAILTUNER_SSO_HEADER is set, but anyone could send that header. "
            "Set TAILTUNER_TRUSTED_PROXIES to the proxy's address."
        )
    if role not in ("none", "viewer", "operator"):
        raise BadInput(f"TAILTUNER_SSO_ROLE is {role!r}. Give viewer or operator, or none to admit only known users.")
    return proxies, header, Role[role.upper()]


def _network(text: str) -> Network:
    try:
        if (network := ipaddress.ip_network(text)).prefixlen:
            return network
    except ValueError:
        pass
    raise BadInput(
        f"{text!r} in TAILTUNER_TRUSTED_PROXIES is not the address of a proxy. Write it like 10.0.0.5 or 10.0.0.0/29."
    )
