"""Reaches another machine through OpenSSH's own client, so that the worker's SSH configuration applies."""

import contextlib
import re
import shlex
import shutil
import socket
import subprocess
import tempfile
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from pathlib import Path

from benchmarks.addresses import ForbiddenAddress, allowed_addresses
from benchmarks.deadlines import polling
from benchmarks.errors import BadInput, CannotMeasure, Disturbed
from benchmarks.launchers.address import Address, steady_address
from benchmarks.launchers.agent_client import AGENT_ARGUMENTS, Machine
from benchmarks.launchers.health import file_end, telling_end
from benchmarks.launchers.local import LocalDaemon
from benchmarks.launchers.settings import SSH_PORT, Ssh
from benchmarks.processes import environment_without_secrets

_OPTIONS = {
    "BatchMode": "yes",
    "StrictHostKeyChecking": "yes",
    "NoHostAuthenticationForLocalhost": "no",
    "UpdateHostKeys": "no",
    "ConnectTimeout": "15",
    "ServerAliveInterval": "5",
    "ServerAliveCountMax": "4",
    "ExitOnForwardFailure": "yes",
    "ControlPath": "none",  # A shared connection would outlive us, and our tunnel with it.
    "RemoteCommand": "none",
    "RequestTTY": "no",
    "ForwardAgent": "no",
    "ForwardX11": "no",
    "Compression": "no",
    "LogLevel": "INFO",
}
_KEY_ALIAS = "tailtuner-target"
_TUNNEL_TIMEOUT_S = 45.0
# sshd sends small packets at once only on a connection that has a session, and tokens are small.
_IDLE_SESSION = "sh -c 'while echo; do sleep 60; done'"
_CAUSES = {
    r"IDENTIFICATION HAS CHANGED|[Hh]ost key for .* has changed": "The host key of {machine} is not the one that is "
    "trusted. If the machine was reinstalled, give its new key (--ssh-host-key).",
    r"host key is known|Host key verification failed": "The host key of {machine} is not known. Give the line in its "
    "/etc/ssh/ssh_host_ed25519_key.pub (--ssh-host-key), or add it to the worker's known_hosts.",
    r"Permission denied \(|Too many authentication": "{machine} did not accept the key. Check the user's name, and "
    "that the public key is in that user's ~/.ssh/authorized_keys.",
    r"administratively prohibited": "{machine} does not allow tunnels. Set AllowTcpForwarding in its sshd_config, or "
    "reach the server directly (--ssh-direct).",
    r"Could not resolve": "The name of {machine} cannot be resolved. Check its spelling.",
    r"connect to host .* port": "{machine} cannot be reached. Check its address, its port and the firewall.",
    r"python3.*(not found|No such file|too old)|not found: python3": "{machine} needs python3, of 3.9 or later, on the "
    "PATH of its SSH sessions. Install it there.",
}


class SshMachine(Machine):
    def __init__(self, settings: Ssh, private_key: str = "") -> None:
        self.settings, self._private_key = settings, private_key

    def __str__(self) -> str:
        return str(self.settings)

    @cached_property
    def hostname(self) -> str:
        """What the name stands for in the worker's SSH configuration."""
        shown = subprocess.run([*self._client([]), "-G", "--", self.settings.host], capture_output=True, text=True)
        if not (match := re.search(r"^hostname (.+)$", shown.stdout, re.MULTILINE)):
            raise self.explain(shown.stderr)
        return match[1]

    def agent(self, forward: str = "") -> contextlib.AbstractContextManager[Sequence[str]]:
        return self.command(shlex.join(["python3", *AGENT_ARGUMENTS]), *(["-L", forward] if forward else []))

    @contextlib.contextmanager
    def command(self, remote: str, *flags: str) -> Iterator[list[str]]:
        """The private key is in a file only for the length of the block."""
        try:
            allowed_addresses(self.hostname, 0)
        except ForbiddenAddress as refusal:
            raise CannotMeasure(f"{refusal} Give the machine's own address.") from None
        except OSError:  # A jump host may know the name.
            pass
        with tempfile.TemporaryDirectory(prefix="tailtuner-ssh-") as folder:
            options = []
            if self._private_key:
                (key := Path(folder, "key")).touch(0o600)
                key.write_text(self._private_key)
                options += [f'IdentityFile="{key}"', "IdentitiesOnly=yes", "IdentityAgent=none"]
            if self.settings.host_key:
                known = Path(folder, "known_hosts")
                known.write_text("".join(f"{_KEY_ALIAS} {line}\n" for line in self.settings.host_key.splitlines()))
                options += [f'UserKnownHostsFile="{known}"', "GlobalKnownHostsFile=/dev/null", "CheckHostIP=no"]
                options += [f"HostKeyAlias={_KEY_ALIAS}"]
            yield [*self._client(options), *flags, "--", self.settings.host, remote]

    def explain(self, said: str) -> CannotMeasure:
        lost = "The SSH connection to {machine} was lost. Check that machine and the network."
        cause = next((text for pattern, text in _CAUSES.items() if re.search(pattern, said)), lost)
        lines = [line for line in telling_end(said.encode(), []).splitlines() if "open failed: connect" not in line]
        return Disturbed(cause.format(machine=self) + (f" ssh said: {lines[-1]}" if lines else ""))

    def require_tunnels(self) -> None:
        """Asks for one to sshd's own port, since a refusal shows only when a tunnel is used."""
        with self.command("", "-W", f"127.0.0.1:{self.settings.port or SSH_PORT}") as argv:
            try:
                tried = subprocess.run(argv[:-1], stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=30)
            except subprocess.TimeoutExpired:
                raise self.explain("") from None
        if "administratively prohibited" in tried.stderr:
            raise self.explain(tried.stderr)

    def _client(self, options: list[str]) -> list[str]:
        if not (program := shutil.which("ssh")):
            raise CannotMeasure(f"ssh was not found on {socket.gethostname()}. Install OpenSSH's client there.")
        settings = self.settings
        options = [*options, *(f"{name}={value}" for name, value in _OPTIONS.items())]
        options += [f"User={settings.user}"] * bool(settings.user) + [f"Port={settings.port}"] * bool(settings.port)
        return [program, *(word for option in options for word in ("-o", option))]


class PersistentTunnel:
    """Leads from a steady port of this machine to a persistent server, and outlives us as that does."""

    def __init__(self, machine: SshMachine, to: Address, folder: Path) -> None:
        self._machine, self._to, self._process = machine, to, LocalDaemon(folder)
        self._fingerprint = f"tunnel {machine} {to}"

    @property
    def is_open(self) -> bool:
        return self._process.fingerprint == self._fingerprint

    @property
    def said(self) -> str:
        with self._process.log_path.open("rb") as log:
            return file_end(log).decode(errors="replace")

    def open(self, should_stop: Callable[[], bool]) -> Address:
        note = self._process.folder / "port"
        entrance = Address("127.0.0.1", int(note.read_text())) if note.exists() else None
        if entrance and self.is_open:
            return entrance
        self.close()
        if not entrance or entrance.problem():
            entrance = steady_address()
            note.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            note.write_text(str(entrance.port))
        with self._machine.command(_IDLE_SESSION, "-L", f"{entrance}:{self._to}") as argv:
            self._process.start(argv, env=environment_without_secrets(), fingerprint=self._fingerprint)
            for _ in polling(should_stop, pause_s=0.05, timeout_s=_TUNNEL_TIMEOUT_S):
                with contextlib.suppress(OSError), socket.create_connection(entrance, timeout=1):
                    return entrance  # It listens once it has logged in.
                if self._process.exit_status is not None:
                    break
        raise self.failure()

    def failure(self) -> CannotMeasure:
        return self._machine.explain(self.said)

    def close(self) -> None:
        self._process.end()


def check_private_key(text: str) -> str:
    from cryptography.exceptions import UnsupportedAlgorithm
    from cryptography.hazmat.primitives.serialization import load_pem_private_key, load_ssh_private_key

    key = "".join(f"{line.strip()}\n" for line in text.lstrip("\ufeff").strip().splitlines())
    try:
        if key:
            (load_ssh_private_key if "BEGIN OPENSSH" in key else load_pem_private_key)(key.encode(), None)
    except (ValueError, TypeError, UnsupportedAlgorithm):
        raise BadInput(
            "The SSH key cannot be read. Give a private key with no passphrase, which starts with -----BEGIN. "
            "For one with a passphrase, give none here, and add it to the worker's ssh-agent.",
            field="ssh_key",
        ) from None
    return key
