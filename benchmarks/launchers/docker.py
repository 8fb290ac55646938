"""A launch command as a container. Docker's own client runs it, wherever the agent is."""

from benchmarks.engines.command import Command
from benchmarks.launchers.address import Address
from benchmarks.launchers.settings import Docker

LABEL = "tailtuner.slot"

_CACHE_INSIDE = "/root/.cache/huggingface"
_REMOVE_LABELLED = 'ids=$(docker ps --all --quiet --filter "label=$1") && { [ -z "$ids" ] || docker rm --force $ids; }'


def in_container(docker: Docker, command: Command, *, address: Address, slot: str, secret: set[str]) -> Command:
    """The variables named in `secret` go through the client's environment, and not its arguments."""
    argv = ["docker", "run", "--init", "--name", f"tailtuner-{slot}", "--label", f"{LABEL}={slot}"]
    argv += ["--publish", f"{address}:{address.port}"]
    if docker.gpus != "none":
        argv += ["--gpus", "all" if docker.gpus == "all" else f'"device={docker.gpus}"']  # It is read as CSV.
    argv += ["--shm-size", docker.shm_size] if docker.shm_size else ["--ipc", "host"]
    if docker.cache:
        argv += ["--volume", f"{docker.cache}:{_CACHE_INSIDE}"]
    for name, value in command.env.items():
        argv += ["--env", name if name in secret else f"{name}={value}"]
    argv += ["--entrypoint", command.argv[0], docker.image, *command.argv[1:]]
    return Command(tuple(argv), {name: command.env[name] for name in secret})


def removal(slot: str) -> list[str]:
    """A container is the engine's child, so it survives its client. It is found by its label."""
    return ["sh", "-c", _REMOVE_LABELLED, "sh", f"{LABEL}={slot}"]


def engine_problem(said: str, machine: object) -> str:
    if "permission denied" in said.lower():
        return f"The user on {machine} may not use Docker. Add it to the docker group. Docker said: {said[-300:]}"
    return f"Docker does not answer on {machine}. Start its engine. Docker said: {said[-300:]}"
