"""Where the web server listens, and the command that starts it."""

import os
import socket

import psutil

from benchmarks.errors import BadInput
from benchmarks.launchers.address import Address
from benchmarks.processes import python_module


def server_command(host: str, port: int) -> list[str]:
    argv = [*python_module("uvicorn"), "console.asgi:application", "--host", host, "--port", str(port)]
    argv += ["--lifespan", "off", "--log-level", "warning", "--timeout-graceful-shutdown", "1"]
    return [*argv, "--no-proxy-headers"]  # uvicorn would believe any client on loopback; the settings decide.


def server_environment(host: str) -> dict[str, str]:
    allowed = [os.environ.get("TAILTUNER_ALLOWED_HOSTS", ""), *_own_names(host)]
    return os.environ | {"TAILTUNER_ALLOWED_HOSTS": ",".join(allowed)}


def local_url(host: str, port: int) -> str:
    return Address(host, port).url


def check_free(host: str, port: int) -> None:
    if not 0 < port < 2**16:
        raise BadInput(f"{port} is not a port. Give one from 1 to 65535.")
    try:
        socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET).close()
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno and error.errno > 0 else "no such address on this machine"
        raise BadInput(
            f"Cannot listen on {host}:{port}: {cause}. Choose another --port (make run PORT=8001)."
        ) from None


def _own_names(host: str) -> list[str]:
    if not Address(host, 0).is_everywhere:
        return [_in_url(host)]
    addresses = (each for interface in psutil.net_if_addrs().values() for each in interface)
    return [socket.gethostname(), *(_in_url(each.address) for each in addresses if each.family != psutil.AF_LINK)]


def _in_url(host: str) -> str:
    return f"[{host}]" if ":" in host else host
