"""A real OpenSSH server on loopback, with keys and a home folder of its own."""

import getpass
import os
import shutil
import signal
import socket
import subprocess
from pathlib import Path

from benchmarks.launchers.daemon import Daemon
from benchmarks.launchers.settings import Ssh
from tests.support.stack import MissingProgram, _Server


def new_key(path):
    subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", path], check=True)
    return path


class Sshd(_Server):
    crash_signal = signal.SIGKILL

    def __init__(self, *settings, **variables):
        self._program = shutil.which("sshd", path=f"{os.environ['PATH']}:/usr/sbin")
        if not (self._program and shutil.which("ssh")):
            raise MissingProgram("OpenSSH's server or client is not on PATH")
        super().__init__("sshd")
        self.key_file, host_key = new_key(self.folder / "key"), new_key(self.folder / "host")
        self.host_key_file, self.key = host_key.with_suffix(".pub"), self.key_file.read_text()
        self.settings = Ssh(
            host="127.0.0.1",
            port=self.port,
            user=getpass.getuser(),
            host_key=" ".join(self.host_key_file.read_text().split()[:2]),
        )
        self.flags = f"--ssh {self.settings} --ssh-key {self.key_file} --ssh-host-key {self.host_key_file}"
        variables = " ".join(f'"{name}={value}"' for name, value in ({"HOME": self.folder} | variables).items())
        lines = [f"ListenAddress 127.0.0.1:{self.port}", f"HostKey {host_key}", f"SetEnv {variables}", *settings]
        lines += [f"AuthorizedKeysFile {self.key_file}.pub", "AuthenticationMethods publickey", "StrictModes no"]
        (self.folder / "config").write_text("\n".join([*lines, "PidFile none", "KexAlgorithms curve25519-sha256", ""]))
        if os.geteuid() == 0:
            Path("/run/sshd").mkdir(mode=0o755, exist_ok=True)  # Its service would make it.

    def close(self):
        end_kept_servers(self.folder / ".local/state")
        super().close()

    def _command(self):
        return [self._program, "-D", "-e", "-f", self.folder / "config"]

    def _answers(self):
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0


def end_kept_servers(state):
    for folder in state.glob("tailtuner/*/*"):
        Daemon(folder).end_group()
