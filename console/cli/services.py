"""`tailtuner up`, and the `web`, `worker` and `beat` of a team installation."""

import contextlib
import os
import signal
import socket
import sys
import threading
import time
from argparse import Namespace

import httpx
import psutil
from django.conf import settings
from django.contrib.auth.models import User

from benchmarks.errors import BadInput, CannotMeasure
from benchmarks.launchers.address import Address
from benchmarks.launchers.supervisor import Supervised
from benchmarks.processes import python_module
from console.accounts.services import create_first_admin, first_admin, login_path
from console.alerts import messages
from console.jobs.queues import DEFAULT_QUEUE, HOUSEKEEPING_QUEUE, check_queue
from console.jobs.services import end_vanished
from console.jobs.workers import live_workers, own_queue, this_worker
from console.retention.services import check_settings

_READY_TIMEOUT_S = 60.0
_LEFTOVER_TIMEOUT_S = 10.0
_LONGEST_PAUSE_S = 30.0  # Between the starts of a part that keeps dying.
_HOUSEKEEPING_THREADS = 4
_MOST_THREADS = 256


class _Part:
    """One of `up`'s processes. Its death ends no other's work: it is started again."""

    def __init__(self, name: str, argv: list[str], env: dict[str, str]) -> None:
        self._name, self._argv, self._env, self._pause_s = name, argv, env, 0.0
        self._start()

    @property
    def death(self) -> str:
        status = self.process.exit_status
        return "" if status is None else f"The {self._name} exited with status {status}. See {settings.LOG_FILE}."

    def keep_running(self) -> None:
        lived_s = time.monotonic() - self._started_at
        if self.death and lived_s >= self._pause_s:
            with contextlib.suppress(OSError):  # As on a full disk.
                print(f"tailtuner: {self.death} Starting it again.", file=sys.stderr, flush=True)
            self._pause_s = min(2 * self._pause_s + 1, _LONGEST_PAUSE_S) if lived_s < 2 * _LONGEST_PAUSE_S else 0.0
            self.process.end()
            self._start()

    def _start(self) -> None:
        with settings.LOG_FILE.open("ab") as log:
            self.process, self._started_at = Supervised(self._argv, env=self._env, log=log), time.monotonic()


def up(options: Namespace) -> None:
    host, port = options.host, options.port
    _check_free(host, port)
    check_settings()
    url = _noted_address(host, port)
    ending = threading.Event()
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda *_: ending.set())
    end_vanished()
    env = _server_environment(host) | {
        "TAILTUNER_HOME": str(settings.HOME),
        messages.CONSOLE_URL_VARIABLE: messages.console_url(url),
    }
    parts = [_Part(name, argv, env) for name, argv in _commands(host, port).items()]
    try:
        _wait_until_ready(url, parts, ending)
        if not ending.is_set():
            _announce(url, exposed=host not in ("127.0.0.1", "localhost", "::1"))
        while not ending.wait(0.5):
            for part in parts:
                part.keep_running()
    finally:
        _end(parts)
    end_vanished()


def web(options: Namespace) -> None:
    host, port = options.host, options.port
    _check_free(host, port)
    url = messages.console_url(_noted_address(host, port))
    print(f"Serving {url}", flush=True)
    if not User.objects.exists():  # Unlike `up`, it makes none: a password printed here would end up in logs.
        print("Nobody can log in yet. Add the first admin with: tailtuner user add NAME --role admin", flush=True)
    os.execve(sys.executable, _server_command(host, port), _server_environment(host))


def worker(options: Namespace) -> None:
    if options.check:
        return _check_heard_from("worker", None)
    if not 1 <= options.concurrency <= _MOST_THREADS:
        raise BadInput(f"--concurrency is {options.concurrency}. Give a number of jobs from 1 to {_MOST_THREADS}.")
    queues = [check_queue(name) for name in options.queue or [DEFAULT_QUEUE]]
    print(f"Worker for {', '.join(queues)}, with {options.concurrency} jobs at a time.", file=sys.stderr, flush=True)
    os.execv(sys.executable, _celery_command([*queues, own_queue(this_worker())], options.concurrency))  # The same pid.


def beat(options: Namespace) -> None:
    if options.check:
        return _check_heard_from("beat", HOUSEKEEPING_QUEUE)
    check_settings()
    os.execv(sys.executable, _celery_command([HOUSEKEEPING_QUEUE], _HOUSEKEEPING_THREADS, "--beat"))


def _noted_address(host: str, port: int) -> str:
    url = Address(host, port).url
    with contextlib.suppress(OSError):  # A full disk must not keep the console down.
        settings.ADDRESS_FILE.write_text(url)
    return url


def _server_command(host: str, port: int) -> list[str]:
    argv = [*python_module("uvicorn"), "console.asgi:application", "--host", host, "--port", str(port)]
    argv += ["--lifespan", "off", "--log-level", "warning", "--timeout-graceful-shutdown", "1"]
    return [*argv, "--no-proxy-headers"]  # uvicorn would believe any client on loopback; the settings decide.


def _server_environment(host: str) -> dict[str, str]:
    allowed = [os.environ.get("TAILTUNER_ALLOWED_HOSTS", ""), *_own_names(host)]
    return os.environ | {"TAILTUNER_ALLOWED_HOSTS": ",".join(allowed)}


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
    if not Address(host, 0).is_everywhere:
        return [_in_url(host)]
    addresses = (each for interface in psutil.net_if_addrs().values() for each in interface)
    return [socket.gethostname(), *(_in_url(each.address) for each in addresses if each.family != psutil.AF_LINK)]


def _in_url(host: str) -> str:
    return f"[{host}]" if ":" in host else host


def _commands(host: str, port: int) -> dict[str, list[str]]:
    ours, beat = python_module("console.cli"), _celery_command([HOUSEKEEPING_QUEUE], _HOUSEKEEPING_THREADS, "--beat")
    return {"web server": _server_command(host, port), "worker": [*ours, "worker"], "beat": beat}


def _wait_until_ready(url: str, parts: list[_Part], ending: threading.Event) -> None:
    give_up_at = time.monotonic() + _READY_TIMEOUT_S
    with httpx.Client(trust_env=False, verify=False) as client:
        while not ending.wait(0.1):
            if death := next((part.death for part in parts if part.death), ""):
                raise CannotMeasure(death)
            with contextlib.suppress(httpx.HTTPError):
                if client.get(f"{url}/healthz").status_code == 200:
                    return
            if time.monotonic() > give_up_at:
                raise CannotMeasure(f"The web server did not become ready. See {settings.LOG_FILE}.")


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


def _end(parts: list[_Part]) -> None:
    descendants = psutil.Process().children(recursive=True)
    for part in parts:
        part.process.ask_to_end()
    for part in parts:
        part.process.end()
    # A trial's server goes once the worker has; waiting for it means that its GPU is free when we return.
    give_up_at = time.monotonic() + _LEFTOVER_TIMEOUT_S
    while any(map(_lives, descendants)) and time.monotonic() < give_up_at:
        time.sleep(0.05)


def _lives(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.Error):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def _celery_command(queues: list[str], threads: int, *more: str) -> list[str]:
    """Threads suffice, since a job mostly waits on its load processes and its server."""
    argv = [*python_module("celery"), "--quiet", "--skip-checks", "--app", "console.celery", "worker"]
    argv += ["--queues", ",".join(queues), "--pool", "threads", "--concurrency", str(threads), *more]
    return [*argv, "--without-gossip", "--without-mingle", "--without-heartbeat"]


def _check_heard_from(what: str, queue: str | None) -> None:
    if not any(each.host == socket.gethostname() for each in live_workers(queue)):
        raise CannotMeasure(f"No {what} on this host has been heard from lately. Start one with: tailtuner {what}")
