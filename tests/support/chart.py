"""Real Helm on the chart, and a stand-in for the kubelet that runs its pods as plain processes."""

import contextlib
import os
import re
import subprocess
import sys
import threading
from base64 import b64decode
from pathlib import Path

import httpx
import yaml

from benchmarks.launchers.address import free_port
from tests.support.stand_in_process import kill, run_as_container

ROOT = Path(__file__).parents[2]
CHART = ROOT / "deploy/helm/tailtuner"


def values_in_manual():
    return re.search(r"```yaml\n(.*?)```", (ROOT / "docs/run-on-kubernetes.md").read_text(), re.DOTALL)[1]


def helm(folder, *arguments):
    """It reaches no cluster but that of the kubeconfig in `folder`."""
    env = {"PATH": os.environ["PATH"], "HOME": str(folder), "KUBECONFIG": str(folder / "kubeconfig")}
    return subprocess.run(["helm", *map(str, arguments)], env=env, capture_output=True, text=True)


def objects_in(manifests):
    return {(each["kind"], each["metadata"]["name"]): each for each in yaml.safe_load_all(manifests) if each}


class Pod:
    """Whatever its image, it runs this checkout. It listens on a free port of loopback, and has a home of its own."""

    def __init__(self, manifest, secrets, folder, beside):
        self.beside = beside  # Those that were running when it started.
        self.spec, [self.container] = manifest["spec"], manifest["spec"]["containers"]
        self.name, self.is_ready, self.is_ending = self.container["name"], False, False
        self._log, port = folder / f"{manifest['metadata']['name']}.log", free_port()
        self.url = f"http://127.0.0.1:{port}"
        self._env = {"TAILTUNER_HOME": str(folder / manifest["metadata"]["name"])}
        for each in self.container["env"]:
            at = each.get("valueFrom", {}).get("secretKeyRef")
            self._env[each["name"]] = (
                b64decode(secrets[at["name"]][at["key"]]).decode() if at else each.get("value", "")
            )
        local = {"0.0.0.0": "127.0.0.1", "8000": str(port)}
        self.process = run_as_container(
            [local.get(word, word) for word in self.container["command"]], self._env, self._log
        )

    @property
    def log(self):
        return self._log.read_text()

    def exec(self, argv, **options):
        env = self._env | {"PATH": f"{Path(sys.executable).parent}:{os.defpath}"}
        return subprocess.run(argv, env=env, capture_output=True, text=True, **options)

    def passes(self, kind):
        if not (probe := self.container.get(kind)):
            return True
        if "exec" in probe:
            return self.exec(probe["exec"]["command"], timeout=probe["timeoutSeconds"]).returncode == 0
        headers = {each["name"]: each["value"] for each in probe["httpGet"].get("httpHeaders", [])}
        with contextlib.suppress(httpx.TransportError):
            url = self.url + probe["httpGet"]["path"]
            return httpx.get(url, headers=headers, timeout=probe["timeoutSeconds"], trust_env=False).is_success
        return False


class Node:
    """Runs every pod that the API server admits to a namespace. `pods` keeps them all, in the order of their starts."""

    def __init__(self, plane, namespace, folder):
        self._plane, self._path, self._folder = plane, f"/api/v1/namespaces/{namespace}", folder
        self.pods, self._said, self._done = {}, {}, threading.Event()
        self._thread = threading.Thread(target=self._run, daemon=True)
        plane.send("POST", "/api/v1/nodes", {"metadata": {"name": namespace}})
        self._name = namespace

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *_):
        self._done.set()
        self._thread.join()
        for pod in self.pods.values():
            kill(pod.process)

    def running(self):
        return [pod for pod in list(self.pods.values()) if pod.process.poll() is None]

    def newest(self, name):
        return [pod for pod in list(self.pods.values()) if pod.name == name][-1]

    def _run(self):
        while not self._done.wait(0.2):
            with contextlib.suppress(httpx.HTTPError):
                for manifest in self._plane.send("GET", f"{self._path}/pods")["items"]:
                    self._tend(manifest, manifest["metadata"]["name"])

    def _tend(self, manifest, name):
        pod, path = self.pods.get(name), f"{self._path}/pods/{name}"
        has_ended = not pod or pod.process.poll() is not None
        if "deletionTimestamp" in manifest["metadata"]:
            if has_ended:
                self._plane.send("DELETE", path, gracePeriodSeconds=0)
            elif not pod.is_ending:
                pod.is_ending = True
                pod.process.terminate()
        elif not pod:
            self._plane.send("POST", f"{path}/binding", {"metadata": {"name": name}, "target": {"name": self._name}})
            secrets = {
                each["metadata"]["name"]: each["data"]
                for each in self._plane.send("GET", f"{self._path}/secrets")["items"]
            }
            self.pods[name] = pod = Pod(manifest, secrets, self._folder, self.running())
            if pod.spec["restartPolicy"] == "Always":
                threading.Thread(target=self._await_start, args=(pod,), daemon=True).start()
        else:
            is_over = has_ended and pod.spec["restartPolicy"] == "Never"
            phase = ("Failed" if pod.process.returncode else "Succeeded") if is_over else "Running"
            status = {"phase": phase, "conditions": [{"type": "Ready", "status": str(pod.is_ready and not has_ended)}]}
            if self._said.get(name) != status:
                self._plane.send("PATCH", f"{path}/status", {"status": status})
                self._said[name] = status

    def _await_start(self, pod):
        pause_s = 2.5 if "exec" in pod.container.get("startupProbe", {}) else 0.3  # A command takes a second of CPU.
        while not pod.is_ready and pod.process.poll() is None and not self._done.wait(pause_s):
            pod.is_ready = pod.passes("startupProbe") and pod.passes("readinessProbe")
