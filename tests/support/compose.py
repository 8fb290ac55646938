"""Runs docker-compose.yml's services as plain processes. tests/containers runs them as containers."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tomllib
from pathlib import Path

import psycopg

from benchmarks.launchers.address import free_port
from tests.support.commands import wait_for
from tests.support.stack import Postgres

ROOT = Path(__file__).parents[2]
OURS = ("web", "worker", "beat")
UNFORCED_ENDS = {
    "web": 128 + signal.SIGTERM,
    "worker": 0,
    "beat": 0,
}  # uvicorn shuts down, then raises the signal again.


def resolve(folder, *flags):
    """What Compose makes of the file, given the .env in `folder`."""
    shutil.copy(ROOT / "docker-compose.yml", folder)
    command = ["docker-compose", *flags, "config", "--format", "json"]
    env = {"PATH": os.environ["PATH"], "HOME": str(folder)}
    return subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True)


def instructions(name):
    lines = (ROOT / "Dockerfile").read_text().replace("\\\n", " ").splitlines()
    return [line.removeprefix(f"{name} ") for line in lines if line.startswith(f"{name} ")]


def install_as_the_image_does(folder):
    """The environment of its processes. The dependencies are ours, since test_installed.py covers installing those."""
    source, prefix = folder / "source", folder / "opt"
    source.mkdir()
    for name in re.findall(r"^!(.+)", (ROOT / ".dockerignore").read_text(), re.MULTILINE):
        (source / name).parent.mkdir(exist_ok=True)
        (shutil.copytree if (ROOT / name).is_dir() else shutil.copy)(ROOT / name, source / name)
    wheel = tomllib.loads((source / "pyproject.toml").read_text())["tool"]["hatch"]["build"]["targets"]["wheel"]
    assert all((source / name).is_dir() for name in wheel["packages"]), ".dockerignore leaves a package out"
    (install,) = (each for each in instructions("RUN") if "pip install" in each)
    install = install.replace("/opt/tailtuner", str(prefix)).replace("pip install", "pip install --no-deps")
    env = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    subprocess.run(install, shell=True, cwd=source, env=env, check=True)
    shutil.rmtree(source)
    (next(prefix.glob("lib/*/site-packages")) / "dependencies.pth").write_text(str(Path(psycopg.__file__).parents[1]))
    settings = instructions("ENV")[0].replace("$PATH", os.environ["PATH"]).replace("/opt/tailtuner", str(prefix))
    return dict(each.split("=", 1) for each in settings.replace("/var/lib/tailtuner", str(folder / "home")).split())


class _ComposedPostgres(Postgres):
    flags = ()

    def _command(self):
        return [*super()._command(), *self.flags]


class Composed:
    """Every host is loopback and every port a free one. The rest is as the file says."""

    def __init__(self, services, image_env, folder):
        self._folder, self._postgres, self.processes = folder, _ComposedPostgres(), {}
        ports = {"8000": free_port(), "5432": self._postgres.port, "6379": free_port()}
        text = re.sub(r"@(postgres|redis):", "@127.0.0.1:", json.dumps(services)).replace("0.0.0.0", "127.0.0.1")
        self._services = json.loads(re.sub(r"\b(8000|5432|6379)\b", lambda port: str(ports[port[0]]), text))
        self._services["redis"]["command"] += ["--bind", "127.0.0.1", "--port", str(ports["6379"])]
        self._postgres.flags = self._services["postgres"]["command"][1:]
        self._image_env = image_env | {"PATH": f"{image_env['PATH']}:{self._postgres.programs}"}
        self.url = f"http://127.0.0.1:{ports['8000']}"

    def up(self):
        """Ours start at once, on an empty database, so they race to migrate it."""
        self._postgres.start()
        with psycopg.connect(self._postgres.url, autocommit=True) as server:  # As its image does.
            server.execute(f"CREATE DATABASE {self._services['postgres']['environment']['POSTGRES_DB']}")
        self._start("redis")
        self._wait_until_healthy("postgres", "redis")
        for name in OURS:
            self._start(name)
        self._wait_until_healthy(*OURS)

    def run(self, service, command, *, env=None, **options):
        env = self._env(service) | (env or {})
        return subprocess.run(command, env=env, cwd=self._folder, capture_output=True, text=True, **options)

    def is_healthy(self, service):
        kind, *command = self._services[service]["healthcheck"]["test"]
        return self.run(service, command, shell=kind == "CMD-SHELL").returncode == 0

    def log(self, service):
        return (self._folder / f"{service}.log").read_text()

    def stop(self, service):
        if service == "postgres":
            return self._postgres.stop()
        process = self.processes.pop(service)
        process.send_signal(signal.SIGTERM)
        try:
            process.wait(60)
        finally:
            process.kill()

    def down(self):
        try:
            for service in reversed(list(self.processes)):
                self.stop(service)
        finally:
            for process in self.processes.values():
                process.kill()
            self._postgres.close()

    def _env(self, service):
        return self._image_env | self._services[service]["environment"]

    def _start(self, service):
        with (self._folder / f"{service}.log").open("ab") as log:
            self.processes[service] = subprocess.Popen(
                self._services[service]["command"], env=self._env(service), cwd=self._folder, stdout=log, stderr=log
            )

    def _wait_until_healthy(self, *services):
        def is_up(service):
            for name, process in self.processes.items():
                assert process.poll() is None, self.log(name)
            return self.is_healthy(service)

        for service in services:
            wait_for(lambda service=service: is_up(service), 180)
