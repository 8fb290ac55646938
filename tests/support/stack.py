"""Real PostgreSQL and Redis servers, on loopback ports and in temporary folders of their own."""

import os
import pwd
import shutil
import signal
import subprocess
import tempfile
import uuid
from pathlib import Path
from urllib.parse import urlsplit

import psycopg
import pytest
import redis

from benchmarks.launchers.address import free_port
from tests.support.commands import wait_for

# For a test of the `tailtuner` fixture, which is on SQLite otherwise.
on_postgres = pytest.mark.parametrize("database", ["postgres"])
on_both_databases = pytest.mark.parametrize("database", ["sqlite", "postgres"])


class MissingProgram(Exception):
    pass


class _Server:
    """It keeps its port and its data from `stop` to the next `start`."""

    crash_signal: int

    def __init__(self, name):
        self.port = free_port()
        self.folder = Path(tempfile.mkdtemp(prefix=f"tailtuner-{name}-"))
        self._process = None
        self._identity = {}

    def __enter__(self):
        try:
            return self.start()
        except BaseException:
            self.close()
            raise

    def __exit__(self, *_):
        self.close()

    def start(self):
        """Returns once it answers. Does nothing if it runs already."""
        if self._process is None:
            with (self.folder / "log").open("ab") as log:
                self._process = subprocess.Popen(
                    self._command(),
                    cwd=self.folder,
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    **self._identity,
                )
            wait_for(self._is_ready, timeout_s=90)
        return self

    def stop(self):
        """At once, as in a crash."""
        if self._process is not None:
            self._process.send_signal(self.crash_signal)
            self._process.wait()
            self._process = None

    def close(self):
        self.stop()
        shutil.rmtree(self.folder, ignore_errors=True)

    def _is_ready(self):
        assert self._process.poll() is None, (self.folder / "log").read_text()
        return self._answers()


class Postgres(_Server):
    crash_signal = signal.SIGQUIT  # "Immediate" shutdown: no checkpoint, so the next start replays the log.

    def __init__(self):
        self.programs = _postgres_programs()
        super().__init__("postgres")
        self.url = f"postgresql://tailtuner@127.0.0.1:{self.port}/postgres"
        if os.geteuid() == 0:  # PostgreSQL refuses to run as root.
            account = pwd.getpwnam("postgres")
            self._identity = {"user": account.pw_uid, "group": account.pw_gid, "extra_groups": []}
            os.chown(self.folder, account.pw_uid, account.pw_gid)
        options = ["--username=tailtuner", "--auth=trust", "--encoding=UTF8", "--locale=C", "--no-sync"]
        made = subprocess.run(
            [self.programs / "initdb", *options, "data"],
            cwd=self.folder,
            capture_output=True,
            text=True,
            **self._identity,
        )
        assert made.returncode == 0, made.stderr

    def new_database(self, template_url=None):
        """The URL of a new database: empty, or a copy of one that nobody is connected to."""
        name, template = f"tailtuner_test_{uuid.uuid4().hex}", _name_in(template_url) if template_url else "template1"
        with psycopg.connect(self.url, autocommit=True) as server:
            server.execute(f"CREATE DATABASE {name} TEMPLATE {template}")
        return urlsplit(self.url)._replace(path=f"/{name}").geturl()

    def _command(self):
        # Without fsync, commits still survive the death of the server, though not that of the machine.
        values = ["listen_addresses=127.0.0.1", "unix_socket_directories=", "fsync=off", "max_connections=200"]
        return [self.programs / "postgres", "-D", "data", "-p", str(self.port), *(f"--{each}" for each in values)]

    def _answers(self):
        try:
            psycopg.connect(self.url).close()
        except psycopg.OperationalError:
            return False
        return True


class Redis(_Server):
    """It stores nothing, so a restart loses every message."""

    crash_signal = signal.SIGKILL

    def __init__(self):
        if not shutil.which("redis-server"):
            raise MissingProgram("redis-server is not installed (apt-get install redis-server)")
        super().__init__("redis")
        self.url = f"redis://127.0.0.1:{self.port}/0"

    def _command(self):
        return ["redis-server", "--bind", "127.0.0.1", "--port", str(self.port), "--save", ""]

    def _answers(self):
        try:
            with redis.Redis.from_url(self.url) as client:
                return client.ping()
        except redis.ConnectionError:
            return False


def _name_in(url):
    return urlsplit(url).path.lstrip("/")


def _postgres_programs():
    """Debian keeps them off the PATH."""
    debian = sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb"), key=lambda path: float(path.parts[-3]))
    if not (initdb := shutil.which("initdb") or (debian and debian[-1])):
        raise MissingProgram("PostgreSQL is not installed (apt-get install postgresql)")
    return Path(initdb).resolve().parent
