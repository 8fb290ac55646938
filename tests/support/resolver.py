"""A stand-in for the resolver behind the address check."""

import socket
from ipaddress import ip_address

from benchmarks import addresses


def stand_in_resolver(monkeypatch):
    """Returns its table, from a name to addresses, for a test to fill in."""
    names = {"localhost": ["127.0.0.1"]}

    def resolve(host, port):
        try:
            found = [ip_address(each) for each in names.get(host, [host])]
        except ValueError:
            raise socket.gaierror(socket.EAI_NONAME, "Name or service not known") from None
        families = {4: socket.AF_INET, 6: socket.AF_INET6}
        return [(families[each.version], socket.SOCK_STREAM, 0, "", (str(each), port)) for each in found]

    monkeypatch.setattr(addresses, "_resolve", resolve)
    return names
