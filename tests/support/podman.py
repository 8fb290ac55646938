"""Real containers with no Docker engine: podman, in a store of its own, behind its Docker-compatible socket."""

import contextlib
import json
import os
import shutil
import ssl
import subprocess
import tempfile
import threading
from pathlib import Path

from tests.support.commands import wait_for
from tests.support.stack import MissingProgram

ROOT = Path(__file__).parents[2]
STAND_INS = ROOT / "tests/containers/stand_ins"
IMAGE, BASE, POSTGRES, REDIS = "tailtuner:test", "python:3.11-slim", "postgres:17", "redis:7"
# The tests ask no registry for anything unless this is set. Without it they make stand-ins from Debian's packages.
PULLS = os.environ.get("TAILTUNER_TEST_PULL") == "1"
_CONFIG = """
[containers]
default_ulimits = ["nofile=4096:4096", "nproc=4096:4096"]  # Podman's own can be over the machine's hard limits.
log_driver = "k8s-file"
[engine]
runtime = "runc"  # crun refuses kernels with hybrid cgroups.
cgroup_manager = "cgroupfs"
events_logger = "file"
lock_type = "file"
exit_command_delay = 3  # Or a process would outlast each `exec` by five minutes.
tmp_dir = "{folder}/tmp"
compat_api_enforce_docker_hub = {pulls}
helper_binaries_dir = ["{prefix}/lib/podman", "{prefix}/bin", "/usr/libexec/podman", "/usr/lib/podman"]
[network]
network_backend = "netavark"
network_config_dir = "{folder}/networks"
"""
_NO_APT_CACHES = """
Dir::Cache { pkgcache ""; srcpkgcache ""; };
DPkg::Post-Invoke { "rm -f /var/cache/apt/archives/*.deb"; };
"""
_STORAGE = '[storage]\ndriver = "overlay"\ngraphroot = "{folder}/store"\nrunroot = "{folder}/run"\n'


class Podman:
    """Its store is deleted at the end, unless TAILTUNER_TEST_IMAGE_STORE names a folder to keep images in."""

    def __init__(self):
        for program in ("podman", "runc", "docker", "docker-compose", *(() if PULLS else ("debootstrap",))):
            if not shutil.which(program):
                raise MissingProgram(f"{program} is not on PATH")
        if os.geteuid():
            raise MissingProgram("the tests of containers need root")
        self._kept = os.environ.get("TAILTUNER_TEST_IMAGE_STORE")
        self.folder = Path(self._kept or tempfile.mkdtemp(prefix="tailtuner-podman-")).absolute()
        # With this file in its home, podman reads none of the machine's own registries.
        (registries := self.folder / ".config/containers/registries.conf").parent.mkdir(parents=True, exist_ok=True)
        registries.touch()
        (registries.parent / "policy.json").write_text(
            '{"default": [{"type": "insecureAcceptAnything"}]}'
        )  # Its usual.
        (self.folder / "config.json").write_text("{}")  # Docker's.
        prefix = Path(shutil.which("podman")).parents[1]
        for name, text in (("containers.conf", _CONFIG), ("storage.conf", _STORAGE)):
            (self.folder / name).write_text(text.format(folder=self.folder, prefix=prefix, pulls=json.dumps(PULLS)))
        self.variables = {
            "DOCKER_HOST": f"unix://{self.folder}/socket",
            "DOCKER_CONFIG": str(self.folder),
            "XDG_STATE_HOME": str(self.folder),
        }
        self._env = os.environ | self.variables
        self._env |= {
            "HOME": str(self.folder),
            "CONTAINERS_CONF": str(self.folder / "containers.conf"),
            "CONTAINERS_STORAGE_CONF": str(self.folder / "storage.conf"),
            "PODMAN_IGNORE_CGROUPSV1_WARNING": "1",
        }

    def __enter__(self):
        with (self.folder / "log").open("w") as log:
            command = ["podman", "system", "service", "--time=0", self.variables["DOCKER_HOST"]]
            self._service = subprocess.Popen(command, env=self._env, stdout=log, stderr=log)
        try:
            wait_for(lambda: self.run("docker", "version", check=False).returncode == 0)
        except BaseException:
            self._service.kill()
            raise
        return self

    def __exit__(self, *_):
        try:
            self.remove_containers()
            self("image", "prune", "--force", *(["--filter", "until=2h"] if self._kept else ["--all"]))
        finally:
            self._service.terminate()
            self._service.wait()
        if not self._kept:
            subprocess.run(["umount", self.folder / "store/overlay"], capture_output=True)
            shutil.rmtree(self.folder)

    def __call__(self, *words, **options):
        return self.run("podman", *words, **options).stdout.strip()

    def run(self, *command, check=True, text=True, env=None, **options):
        """A program that talks to this podman, such as Docker's client."""
        done = subprocess.run(command, env=self._env | (env or {}), capture_output=True, text=text, **options)
        assert not (check and done.returncode), f"{command} failed:\n{done.stdout[-4000:]}\n{done.stderr[-4000:]}"
        return done

    def containers(self):
        return self("ps", "--all", "--format", "{{.Names}}").split()

    def log(self, container):
        done = self.run("podman", "logs", container)
        return done.stdout + done.stderr

    def size_bytes(self, image):
        """Of its layers, not compressed."""
        return int(self("image", "inspect", "--format", "{{.Size}}", image))

    def remove_containers(self):
        self("pod", "rm", "--all", "--force", "--time", "0")
        self("rm", "--all", "--force", "--time", "0")
        for kind in ("volume", "network"):
            self(kind, "prune", "--force")

    def build(self, name, dockerfile=ROOT / "Dockerfile", context=ROOT):
        self.fetch(BASE)
        self("build", "--pull=never", "--network", "host", "--tag", name, "--file", dockerfile, context)
        return name

    def fetch(self, image):
        """One of the three that we take from others."""
        if self.run("podman", "image", "exists", image, check=False).returncode == 0:
            return
        if PULLS:
            self.run("docker", "pull", image)
        elif image == BASE:
            self._make_base()
        else:
            self.build(image, STAND_INS / f"{image.partition(':')[0]}.Dockerfile", STAND_INS)

    @contextlib.contextmanager
    def checking_health(self):
        """Podman leaves the timing of health checks to systemd, which a test machine may lack. This plays its part."""

        def check():
            while not ended.wait(1):
                for container in self("ps", "--quiet", "--filter", "health=starting", check=False).split():
                    self("healthcheck", "run", container, check=False)

        ended, timer = threading.Event(), threading.Thread(target=check)
        timer.start()
        try:
            yield
        finally:
            ended.set()
            timer.join()

    def _make_base(self):
        with tempfile.TemporaryDirectory(dir=self.folder) as scratch:
            root, packages = Path(scratch, "root"), "python3,python3-venv,python-is-python3,ca-certificates"
            self.run("debootstrap", "--variant=minbase", f"--include={packages}", "bookworm", root)
            self.run("chroot", root, "sh", "-c", "apt-get clean && rm -r /var/lib/apt/lists/*")
            # As in Debian's own images. Otherwise apt's caches would count as something that we add.
            (root / "etc/apt/apt.conf.d/no-caches").write_text(_NO_APT_CACHES)
            # So that pip trusts what this machine trusts.
            shutil.copy(ssl.get_default_verify_paths().cafile, root / "etc/ssl/machine.pem")
            self.run("tar", "--create", "--file", f"{root}.tar", "--directory", root, ".")
            variables = ("PATH=/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin", "PIP_CERT=/etc/ssl/machine.pem")
            self("import", *(f"--change=ENV={each}" for each in variables), f"{root}.tar", BASE)
