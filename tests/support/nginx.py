"""A real nginx with one worker, around a piece of configuration."""

import contextlib
import os
import shutil
import socket
import subprocess

from tests.support.commands import wait_for

NGINX = shutil.which("nginx", path=f"{os.environ['PATH']}:/usr/sbin")


def listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@contextlib.contextmanager
def running_nginx(folder, configuration, port, prefix=()):
    paths = "".join(f"{kind}_temp_path {kind};" for kind in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi"))
    (folder / "nginx.conf").write_text(
        "daemon off; master_process off; pid nginx.pid; worker_rlimit_nofile 8192;\n"
        "events { worker_connections 4096; }\n"
        f"http {{ access_log off; {paths}\n{configuration}}}"
    )
    with subprocess.Popen([*prefix, NGINX, "-p", folder, "-c", "nginx.conf", "-e", "error.log"]) as process:
        try:
            wait_for(lambda: process.poll() is not None or listens(port))
            assert process.poll() is None, (folder / "error.log").read_text()
            yield process
        finally:
            process.kill()
