"""`tailtuner up`: the web server, a worker and beat, which all end when this process does."""

import contextlib
import signal
import threading
import time
from argparse import Namespace

import httpx
import psutil
from django.conf import settings

from benchmarks.errors import CannotMeasure
from benchmarks.launchers.supervisor import Supervised
from benchmarks.processes import python_module
from console.accounts.services import create_first_admin, first_admin, login_path
from console.alerts import messages as links
from console.cli.listening import check_free, local_url, server_command, server_environment
from console.jobs.services import end_vanished
from console.retention.services import check_settings

_READY_TIMEOUT_S = 60.0
_LEFTOVER_TIMEOUT_S = 10.0


def up(options: Namespace) -> int:
    host, port = options.host, options.port
    check_free(host, port)
    check_settings()
    url = local_url(host, port)
    ending = threading.Event()
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda *_: ending.set())
    end_vanished()
    env = server_environment(host) | {"TAILTUNER_HOME": str(settings.HOME), links.VARIABLE: links.console_url(url)}
    with settings.LOG_FILE.open("ab") as log:
        parts = {name: Supervised(argv, env=env, log=log) for name, argv in _commands(host, port).items()}
    try:
        _wait_until_ready(url, parts, ending)
        if not ending.is_set():
            _announce(url, exposed=host not in ("127.0.0.1", "localhost", "::1"))
        while not ending.wait(0.5):
            _check_parts(parts)
    finally:
        _end(parts)
    end_vanished()
    return 0


def _commands(host: str, port: int) -> dict[str, list[str]]:
    ours = python_module("console.cli")
    return {"web server": server_command(host, port), "worker": [*ours, "worker"], "beat": [*ours, "beat"]}


def _wait_until_ready(url: str, parts: dict[str, Supervised], ending: threading.Event) -> None:
    give_up_at = time.monotonic() + _READY_TIMEOUT_S
    with httpx.Client(trust_env=False, verify=False) as client:
        while not ending.wait(0.1):
            _check_parts(parts)
            with contextlib.suppress(httpx.HTTPError):
                if client.get(f"{url}/healthz").status_code == 200:
                    return
            if time.monotonic() > give_up_at:
                raise CannotMeasure(f"The web server did not become ready. See {settings.LOG_FILE}.")


def _check_parts(parts: dict[str, Supervised]) -> None:
    for name, part in parts.items():
        if part.exit_status is not None:
            raise CannotMeasure(f"The {name} exited with status {part.exit_status}. See {settings.LOG_FILE}.")


def _announce(url: str, *, exposed: bool) -> None:
    password, admin = create_first_admin(), first_admin()
    lines = [f"tailtuner is running at {url}", "", f"  Log in (once, within an hour):  {url}{login_path()}"]
    if password:
        lines.append(f"  Or as {admin}, with this password, which is not shown again:  {password}")
    else:
        lines.append(f"  Set a new password with:  tailtuner user password {admin}")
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
