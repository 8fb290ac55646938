"""One Deployment, and the scheduler, kubelet and Service that its pods need. They run as plain processes."""

import contextlib
import select
import socket
import socketserver
import ssl
import threading
import time
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx

from benchmarks.launchers.address import free_port
from benchmarks.launchers.settings import Kubernetes
from tests.support.commands import wait_for
from tests.support.stand_in_process import kill, run_as_container

ENTRY_POINT = ["tailtuner-emulator", "serve"]  # Of every image.
ABSENT_IMAGE = "absent:1"


@dataclass
class _Pod:
    process: object
    port: int
    is_ready: bool = False
    ends_at: float | None = None


class DeploymentOnNode:
    def __init__(
        self, plane, folder, container, *, gpus=1, strategy="Recreate", grace_s=0.0, metadata=None, manager=None
    ):
        self._plane, self._folder, self._gpus, self._grace_s = plane, folder, gpus, grace_s
        self.namespace, token = plane.new_namespace()
        self.kubeconfig, self.pods = plane.kubeconfig(token), {}
        self._done, self._said = threading.Event(), {}
        self._servers = [self._kubelet(), self._service()]
        self.url = f"http://127.0.0.1:{self._servers[1].server_address[1]}"
        self.settings = Kubernetes(namespace=self.namespace, deployment="vllm", url=self.url)
        (folder / "kubeconfig").write_text(self.kubeconfig)
        self.flags = f"--kubernetes {self.settings} --kubernetes-url {self.url} --kubeconfig {folder}/kubeconfig"
        self._path = f"/apis/apps/v1/namespaces/{self.namespace}/deployments"
        self._pods_path, labels = f"/api/v1/namespaces/{self.namespace}/pods", {"app": "vllm"}
        pod = {"containers": [{"name": "engine", "image": "engine:1"} | container]}
        spec = {"selector": {"matchLabels": labels}, "template": {"metadata": {"labels": labels}, "spec": pod}}
        spec["strategy"] = {"type": strategy}
        self._manifest = {
            "apiVersion": "apps/v1",
            "kind": "Deployment",
            "metadata": {"name": "vllm"} | (metadata or {}),
            "spec": spec,
        }
        self.apply(manager).raise_for_status() if manager else plane.send("POST", self._path, self._manifest)
        self._node = threading.Thread(target=self._run, daemon=True)
        self._node.start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._done.set()
        self._node.join()
        for pod in self.pods.values():
            kill(pod.process)
        for server in self._servers:
            server.shutdown()
            server.server_close()

    def read(self):
        return self._plane.send("GET", f"{self._path}/vllm")

    @property
    def container(self):
        return self.read()["spec"]["template"]["spec"]["containers"][0]

    def change(self, patch):
        self._plane.send("PATCH", f"{self._path}/vllm", patch)

    def apply(self, manager, **changes):
        self._manifest["spec"]["template"]["spec"]["containers"][0] |= changes
        return self._plane.apply(f"{self._path}/vllm", self._manifest, manager=manager)

    def evict(self):
        for name in list(self.pods):
            self._plane.send("DELETE", f"{self._pods_path}/{name}")

    def set_args(self, *args):
        self.change({"spec": {"template": {"spec": {"containers": [self.container | {"args": args}]}}}})

    def once_serving(self):
        wait_for(lambda: self.read().get("status", {}).get("readyReplicas"), 60)
        return self

    def _run(self):
        while not self._done.wait(0.1):
            with contextlib.suppress(httpx.HTTPError):
                for pod in self._plane.send("GET", self._pods_path)["items"]:
                    self._tend(pod, pod["metadata"]["name"])

    def _tend(self, pod, name):
        running = self.pods.get(name)
        if "deletionTimestamp" in pod["metadata"]:
            if running:
                running.ends_at = running.ends_at or time.monotonic() + self._grace_s
                if time.monotonic() < running.ends_at:
                    return
                kill(self.pods.pop(name).process)
            self._plane.send("DELETE", f"{self._pods_path}/{name}", gracePeriodSeconds=0)
        elif running:
            self._report(name, self._status_of(running))
        elif pod["spec"]["containers"][0]["image"] == ABSENT_IMAGE:
            status = {"name": "engine", "image": ABSENT_IMAGE, "imageID": "", "restartCount": 0, "ready": False}
            self._report(name, {"containerStatuses": [status | {"state": {"waiting": {"reason": "ImagePullBackOff"}}}]})
        elif len(self.pods) >= self._gpus:
            said = "0/1 nodes are available: 1 Insufficient nvidia.com/gpu."
            unschedulable = {"type": "PodScheduled", "status": "False", "reason": "Unschedulable", "message": said}
            self._report(name, {"conditions": [unschedulable]})
        else:
            binding = {"metadata": {"name": name}, "target": {"name": self.namespace}}
            self._plane.send("POST", f"{self._pods_path}/{name}/binding", binding)
            container, port = pod["spec"]["containers"][0], free_port()
            argv = [*container.get("command", ENTRY_POINT), *container.get("args", [])]
            env = {each["name"]: each.get("value", "") for each in container.get("env", [])}
            for mount in container.get("volumeMounts", []):
                folder = _downward_volume(pod, mount["name"], self._folder / f"{name}-{mount['name']}")
                env = {key: value.replace(mount["mountPath"], str(folder)) for key, value in env.items()}
            argv = [*argv[:-1], f"{argv[-1]} --port {port}"] if argv[0] == "sh" else [*argv, "--port", str(port)]
            self.pods[name] = _Pod(run_as_container(argv, env, self._folder / name), port)

    def _status_of(self, pod):
        status = {"name": "engine", "image": "engine:1", "imageID": "", "restartCount": 0, "state": {"running": {}}}
        if (code := pod.process.poll()) is not None:
            ended = {"exitCode": 137, "reason": "OOMKilled"} if code == -9 else {"exitCode": code, "reason": "Error"}
            looping = {"waiting": {"reason": "CrashLoopBackOff"}}
            status |= {"restartCount": 1, "state": looping, "lastState": {"terminated": ended}}
            pod.is_ready = False
        elif not pod.is_ready:
            with socket.socket() as probe:
                pod.is_ready = probe.connect_ex(("127.0.0.1", pod.port)) == 0
        return {
            "phase": "Running",
            "conditions": [{"type": "Ready", "status": str(pod.is_ready)}],
            "containerStatuses": [status | {"ready": pod.is_ready}],
        }

    def _report(self, name, status):
        if self._said.get(name) != status:
            self._plane.send("PATCH", f"{self._pods_path}/{name}/status", {"status": status})
            self._said[name] = status

    def _kubelet(self):
        folder = self._folder

        class Logs(BaseHTTPRequestHandler):
            def do_GET(self):
                self.send_response(200)
                self.end_headers()
                self.wfile.write((folder / self.path.split("/")[3]).read_bytes())

            def log_message(self, *_):
                pass

        server = ThreadingHTTPServer(("127.0.0.1", 0), Logs)
        self._plane.certificate.configure_cert(tls := ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER))
        server.socket = tls.wrap_socket(server.socket, server_side=True)
        status = {
            "addresses": [{"type": "InternalIP", "address": "127.0.0.1"}],
            "daemonEndpoints": {"kubeletEndpoint": {"Port": server.server_port}},
        }
        self._plane.send("POST", "/api/v1/nodes", {"metadata": {"name": self.namespace}, "status": status})
        return _serving(server)

    def _service(self):
        pods = self.pods

        class Relay(socketserver.BaseRequestHandler):
            """To the oldest ready pod, also while that is being ended."""

            def handle(self):
                ports = [pod.port for pod in list(pods.values()) if pod.is_ready]
                with contextlib.suppress(OSError, IndexError), socket.create_connection(("127.0.0.1", ports[0])) as pod:
                    other = {pod: self.request, self.request: pod}
                    for end in other:
                        end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    while data := (source := select.select(other, [], [])[0][0]).recv(2**16):
                        other[source].sendall(data)

        server = socketserver.ThreadingTCPServer(("127.0.0.1", 0), Relay)
        server.daemon_threads = True
        return _serving(server)


def _downward_volume(pod, name, folder):
    volume = next(each for each in pod["spec"]["volumes"] if each["name"] == name)
    for item in volume.get("downwardAPI", {}).get("items", []):
        (file := folder / item["path"]).parent.mkdir(parents=True, exist_ok=True)
        file.write_text(pod["metadata"]["annotations"][item["fieldRef"]["fieldPath"].split("'")[1]])
    return folder


def _serving(server):
    threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
    return server
