"""`tailtuner up`: the web server, a worker and beat, which all end when this process does."""

import contextlib
import os
import signal
import socket
import threading
import time
from argparse import Namespace

import httpx
import psutil
from django.conf import settings

from benchmarks.errors import BadInput, CannotMeasure
from benchmarks.launchers.supervised import Supervised
from benchmarks.processes import python_module
from console.accounts.services import FIRST_ADMIN, create_first_admin, login_path
from console.jobs.services import end_vanished

_READY_TIMEOUT_S = 60.0
_LEFTOVER_TIMEOUT_S = 10.0
_EVERYWHERE = {"0.0.0.0": "127.0.0.1", "::": "::1"}


def login_link(options: Namespace) -> int:
    print(options.console.rstrip("/") + login_path(options.username))
    return 0


def up(options: Namespace) -> int:
    host, port = options.host, options.port
    _check_free(host, port)
    url = f"http://{_in_url(_EVERYWHERE.get(host, host))}:{port}"
    ending = threading.Event()
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda *_: ending.set())
    end_vanished()
    allowed = ",".join([os.environ.get("TAILTUNER_ALLOWED_HOSTS", ""), *_own_names(host)])
    env = os.environ | {"TAILTUNER_ALLOWED_HOSTS": allowed, "TAILTUNER_HOME": str(settings.HOME)}
    with settings.LOG_FILE.open("ab") as log:
        parts = {name: Supervised(argv, env=env, log=log) for name, argv in _commands(host, port).items()}
    try:
        _wait_until_ready(url, parts, ending)
        if not ending.is_set():
            _announce(url, exposed=host not in ("127.0.0.1", "localhost", "::1"))
        while not ending.wait(0.5):
            _check_alive(parts)
    finally:
        _end(parts)
    end_vanished()
    return 0


def _commands(host: str, port: int) -> dict[str, list[str]]:
    web = ["console.asgi:application", "--host", host, "--port", str(port), "--lifespan", "off"]
    web += ["--log-level", "warning", "--timeout-graceful-shutdown", "1"]
    ours = python_module("console.cli")
    return {"web server": [*python_module("uvicorn"), *web], "worker": [*ours, "worker"], "beat": [*ours, "beat"]}


def _check_free(host: str, port: int) -> None:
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
    if host not in _EVERYWHERE:
        return [_in_url(host)]
    addresses = (each for interface in psutil.net_if_addrs().values() for each in interface)
    return [socket.gethostname(), *(_in_url(each.address) for each in addresses if each.family != psutil.AF_LINK)]


def _in_url(host: str) -> str:
    return f"[{host}]" if ":" in host else host


def _wait_until_ready(url: str, parts: dict[str, Supervised], ending: threading.Event) -> None:
    give_up_at = time.monotonic() + _READY_TIMEOUT_S
    with httpx.Client(trust_env=False, verify=False) as client:
        while not ending.wait(0.1):
            _check_alive(parts)
            with contextlib.suppress(httpx.HTTPError):
                if client.get(f"{url}/healthz").status_code == 200:
                    return
            if time.monotonic() > give_up_at:
                raise CannotMeasure(f"The web server did not become ready. See {settings.LOG_FILE}.")


def _check_alive(parts: dict[str, Supervised]) -> None:
    for name, part in parts.items():
        if part.exit_status is not None:
            raise CannotMeasure(f"The {name} exited with status {part.exit_status}. See {settings.LOG_FILE}.")


def _announce(url: str, *, exposed: bool) -> None:
    password = create_first_admin()
    lines = [f"tailtuner is running at {url}", "", f"  Log in (once, within an hour):  {url}{login_path()}"]
    if password:
        lines.append(f"  Or as {FIRST_ADMIN}, with this password, which is not shown again:  {password}")
    else:
        lines.append(f"  Set a new password with:  tailtuner changepassword {FIRST_ADMIN}")
    if exposed:
        lines.append("  It listens beyond this machine over plain HTTP; put a TLS proxy in front of it.")
    print("\n".join([*lines, "", f"State and log: {settings.HOME}. Ctrl-C stops everything."]), flush=True)


def _end(parts: dict[str, Supervised]) -> None:
    descendants = psutil.Process().children(recursive=True)
    for part in parts.values():
        part.ask_to_end()
    for part in parts.values():
        part.end()
    # A trial's server goes once the worker has; waiting for it means that its GPU is free when we return.
    give_up_at = time.monotonic() + _LEFTOVER_TIMEOUT_S
    while any(map(_lives, descendants)) and time.monotonic() < give_up_at:
        time.sleep(0.05)


def _lives(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.Error):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False
