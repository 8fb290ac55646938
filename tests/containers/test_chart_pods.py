"""The Helm chart's pods, each as a container of our image. The test plays the kubelet; there is no cluster."""

import json
import secrets
import shutil

import httpx
import pytest
import yaml

from tests.support.commands import wait_for
from tests.support.compose import UNFORCED_ENDS
from tests.support.emulators import EMULATOR
from tests.support.podman import POSTGRES, REDIS, ROOT
from tests.support.visitors import live_events, start_benchmark, submit

pytestmark = [
    pytest.mark.slow,
    pytest.mark.containers,
    pytest.mark.skipif(not shutil.which("helm"), reason="helm is not on PATH"),
]

NETWORK = "pods"


class Pod:
    def __init__(self, podman, spec, secret, folder):
        self._podman, self._spec, (self._container,) = podman, spec, spec["containers"]
        self.name, security = self._container["name"], self._container["securityContext"]
        flags = ["--name", self.name, "--network", NETWORK, "--hostname", spec.get("hostname", self.name)]
        flags += ["--init"] * spec["shareProcessNamespace"]
        flags += ["--read-only", "--read-only-tmpfs=false", "--tmpfs", "/dev/shm"] * security["readOnlyRootFilesystem"]
        flags += ["--security-opt=no-new-privileges"] * (not security["allowPrivilegeEscalation"])
        flags += [f"--cap-drop={each}" for each in security["capabilities"]["drop"]]
        for each in self._container["env"]:
            value = each["value"] if "value" in each else secret[each["valueFrom"]["secretKeyRef"]["key"]]
            flags.append(f"--env={each['name']}={value}")
        for mount in self._container["volumeMounts"]:
            assert {"name": mount["name"], "emptyDir": {}} in spec["volumes"]
            (empty := folder / self.name / mount["name"]).mkdir(parents=True)
            empty.chmod(0o777)  # And root's, as in Kubernetes.
            flags.append(f"--volume={empty}:{mount['mountPath']}")
        podman(
            "run",
            "--detach",
            *flags,
            f"--entrypoint={json.dumps(self._container['command'])}",
            self._container["image"],
        )

    @property
    def url(self):
        address = self._podman("inspect", f"--format={{{{.NetworkSettings.Networks.{NETWORK}.IPAddress}}}}", self.name)
        return f"http://{address}:{self._container['ports'][0]['containerPort']}"

    def passes(self, kind):
        probe = self._container[f"{kind}Probe"]
        if "exec" in probe:
            return not self.run(*probe["exec"]["command"], check=False, timeout=probe["timeoutSeconds"]).returncode
        headers = {each["name"]: each["value"] for each in probe["httpGet"].get("httpHeaders", [])}
        try:
            url = self.url + probe["httpGet"]["path"]
            return httpx.get(url, headers=headers, timeout=probe["timeoutSeconds"], trust_env=False).is_success
        except httpx.TransportError:
            return False

    def run(self, *command, **options):
        return self._podman.run("podman", "exec", "--interactive", self.name, *command, **options)

    def end(self):
        """Its exit status."""
        if hook := self._container.get("lifecycle", {}).get("preStop"):
            self.run(*hook["exec"]["command"])
        self._podman("stop", f"--time={self._spec.get('terminationGracePeriodSeconds', 30)}", self.name)
        return int(self._podman("wait", self.name))


def start_stores(podman, password):
    """What the chart's Secret must hold for them."""
    podman("network", "create", "--internal", NETWORK)
    for store in (POSTGRES, REDIS):
        podman.fetch(store)
    start = ["run", "--detach", "--network", NETWORK, "--name"]
    variables = [f"--env=POSTGRES_{each}" for each in ("DB=tailtuner", "USER=tailtuner", f"PASSWORD={password}")]
    podman(*start, "postgres", *variables, POSTGRES)
    podman(*start, "redis", REDIS, "redis-server", "--requirepass", password)
    wait_for(lambda: "accepting" in podman("exec", "postgres", "pg_isready", "--host", "127.0.0.1", check=False), 90)
    return {
        "DATABASE_URL": f"postgresql://tailtuner:{password}@postgres/tailtuner",
        "REDIS_URL": f"redis://:{password}@redis",
        "TAILTUNER_SECRET_KEY": secrets.token_hex(),
    }


def test_restricted_pods_migrate_pass_their_probes_run_a_job_and_end_in_time(containers, image, tmp_path):
    password, (repository, tag) = secrets.token_hex(), image.split(":")
    secret = start_stores(containers, password)
    values = f"image.repository={repository},image.tag={tag},secretName=tailtuner"
    rendered = containers.run("helm", "template", "tailtuner", ROOT / "deploy/helm/tailtuner", "--set", values).stdout
    objects = list(filter(None, yaml.safe_load_all(rendered)))

    def start(kind):
        specs = [each["spec"]["template"]["spec"] for each in objects if each["kind"] == kind]
        return {pod.name: pod for pod in (Pod(containers, spec, secret, tmp_path) for spec in specs)}

    (migration,) = start("Job")
    assert containers("wait", migration) == "0", containers.log(migration)
    pods = start("Deployment")
    assert set(pods) == {"web", "worker", "beat"}
    for pod in pods.values():
        wait_for(lambda pod=pod: pod.passes("startup"), 180)
        assert (pod.passes("liveness"), pod.run("id", "-u").stdout) == (True, "10001\n")
    web = pods["web"]
    assert web.passes("readiness")

    web.run("tailtuner", "user", "add", "admin", "--role", "admin", input=password)
    web.run("tailtuner", "target", "add", "demo", "--launch", EMULATOR)
    with httpx.Client(base_url=web.url, trust_env=False, timeout=60) as browser:
        submit(browser, "/login/", username="admin", password=password)
        start_benchmark(browser)
        assert any(event["kind"] == "end" for event in live_events(browser, "run-1"))
        assert browser.get("/factsheets/runs/1/?format=pdf").content.startswith(b"%PDF")
    [run] = json.loads(web.run("tailtuner", "runs", "--json").stdout)["runs"]
    assert (run["state"], run["requests"]["ok"] > 0) == ("completed", True), run["error"]
    assert [name for name in pods if "Traceback" in containers.log(name)] == []

    containers("stop", "postgres")  # An outage takes the console out of its Service, and restarts nothing.
    assert (web.passes("readiness"), [name for name, pod in pods.items() if not pod.passes("liveness")]) == (False, [])
    assert {name: pod.end() for name, pod in pods.items()} == UNFORCED_ENDS
