"""The machines that launchers reach. conftest.py loads these."""

import contextlib
import os

import pytest

from tests.support.cluster import ControlPlane
from tests.support.cluster_node import DeploymentOnNode
from tests.support.docker_engine import DockerEngine
from tests.support.podman import IMAGE, Podman
from tests.support.sshd import Sshd, end_kept_servers
from tests.support.stack import MissingProgram


def _made(kind, *arguments, **options):
    try:
        return kind(*arguments, **options)
    except MissingProgram as missing:
        pytest.skip(str(missing))


@pytest.fixture
def new_sshd():
    with contextlib.ExitStack() as servers:
        yield lambda *settings, **variables: servers.enter_context(_made(Sshd, *settings, **variables))


@pytest.fixture
def sshd(new_sshd):
    return new_sshd()


@pytest.fixture
def docker_engine(monkeypatch):
    with _made(DockerEngine) as engine:
        for name, value in engine.variables.items():
            monkeypatch.setenv(name, value)
        yield engine
        end_kept_servers(engine.folder)


@pytest.fixture
def docker_sshd(docker_engine, new_sshd):
    return new_sshd(**docker_engine.variables, PATH=f"/usr/bin:/bin:{docker_engine.client_folder}:{os.defpath}")


@pytest.fixture(scope="session")
def podman():
    with _made(Podman) as engine:
        yield engine


@pytest.fixture(scope="session")
def image(podman):
    """What the Dockerfile builds."""
    return podman.build(IMAGE)


@pytest.fixture
def containers(podman, image, monkeypatch):
    """Podman, with our image and no container, as the engine that Docker's client finds."""
    for name, value in podman.variables.items():
        monkeypatch.setenv(name, value)
    yield podman
    end_kept_servers(podman.folder)
    podman.remove_containers()


@pytest.fixture(scope="module")
def control_plane():
    """Not for the whole run, since it would take CPU from the tests that measure latency."""
    with _made(ControlPlane) as plane:
        yield plane


@pytest.fixture
def deploy(control_plane, tmp_path_factory):
    def make(container, **options):
        folder = tmp_path_factory.mktemp("node")
        return made.enter_context(DeploymentOnNode(control_plane, folder, container, **options))

    with contextlib.ExitStack() as made:
        yield make
