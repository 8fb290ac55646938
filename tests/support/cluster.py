"""A real etcd, API server and Deployment controller on loopback. `cluster_node.py` plays the rest."""

import contextlib
import json
import secrets
import shutil
import signal
import ssl
from base64 import b64encode
from pathlib import Path

import httpx
import trustme
import yaml

from benchmarks.launchers.address import free_port
from tests.support.stack import MissingProgram, _Server

ROLE = Path(__file__).parents[2] / "deploy/kubernetes-role.yaml"


class _Program(_Server):
    crash_signal = signal.SIGKILL

    def __init__(self, name, flags=None, answers=lambda: True):
        if not shutil.which(name):
            raise MissingProgram(f"{name} is not on PATH")
        super().__init__(name)
        self.name, self.flags, self._answers = name, flags, answers

    def _command(self):
        return [self.name, *(f"--{name}={value}" for name, value in self.flags.items())]


class ControlPlane(contextlib.ExitStack):
    def __init__(self, controllers="deployment,replicaset"):
        super().__init__()
        self._controller_names = controllers
        self._etcd, self.api = _Program("etcd"), _Program("kube-apiserver", answers=self._is_ready)
        self._controllers = _Program("kube-controller-manager")
        self.url, self.authority, self._token = f"https://127.0.0.1:{self.api.port}", trustme.CA(), secrets.token_hex()
        self.certificate = self.authority.issue_cert("127.0.0.1")
        self.authority.configure_trust(trust := ssl.create_default_context())
        headers = {"authorization": f"Bearer {self._token}"}
        self._admin = httpx.Client(base_url=self.url, headers=headers, verify=trust, trust_env=False, timeout=30)

    def __enter__(self):
        folder, store, peers = self.api.folder, f"http://127.0.0.1:{self._etcd.port}", f"http://127.0.0.1:{free_port()}"
        self.certificate.private_key_and_cert_chain_pem.write_to_path(pem := folder / "server.pem")
        self.certificate.private_key_pem.write_to_path(key := folder / "signing.pem")
        (folder / "tokens").write_text(f"{self._token},admin,admin,system:masters\n")
        (folder / "kubeconfig").write_text(self.kubeconfig())
        self._etcd.flags = {
            "listen-client-urls": store,
            "advertise-client-urls": store,
            "listen-peer-urls": peers,
            "initial-advertise-peer-urls": peers,
            "initial-cluster": f"default={peers}",
            "unsafe-no-fsync": "true",
        }
        self.api.flags = {
            "etcd-servers": store,
            "bind-address": "127.0.0.1",
            "advertise-address": "127.0.0.1",
            "endpoint-reconciler-type": "none",
            "secure-port": self.api.port,
            "tls-cert-file": pem,
            "tls-private-key-file": pem,
            "token-auth-file": folder / "tokens",
            "authorization-mode": "RBAC",
            "service-account-issuer": self.url,
            "service-account-key-file": key,
            "service-account-signing-key-file": key,
            "service-cluster-ip-range": "10.96.0.0/24",
            "disable-admission-plugins": "ServiceAccount",
            "kubelet-preferred-address-types": "InternalIP",
        }
        self._controllers.flags = {
            "kubeconfig": folder / "kubeconfig",
            "controllers": self._controller_names,
            "leader-elect": "false",
            "secure-port": 0,
        }
        with contextlib.ExitStack() as started:
            for part in (self._admin, self._etcd, self.api, self._controllers):
                started.enter_context(part)
            self.push(started.pop_all())
        return self

    def send(self, method, path, body=None, **query):
        patch = "json-patch" if isinstance(body, list) else "merge-patch"
        kind = f"application/{patch}+json" if method == "PATCH" else "application/json"
        return (
            self._admin.request(method, path, json=body, params=query, headers={"content-type": kind})
            .raise_for_status()
            .json()
        )

    def apply(self, path, body, *, manager):
        """On the server's side, as Helm 4 does."""
        headers = {"content-type": "application/apply-patch+yaml"}
        return self._admin.patch(path, content=json.dumps(body), params={"fieldManager": manager}, headers=headers)

    def kubeconfig(self, token=None):
        """With no token, an admin's."""
        authority = b64encode(self.authority.cert_pem.bytes()).decode()
        return json.dumps(
            {
                "clusters": [
                    {"name": "test", "cluster": {"server": self.url, "certificate-authority-data": authority}}
                ],
                "users": [{"name": "test", "user": {"token": token or self._token}}],
                "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
                "current-context": "test",
            }
        )

    def new_namespace(self):
        """Its name, and a token that has the shipped role there and no more."""
        name = self.send("POST", "/api/v1/namespaces", {"metadata": {"generateName": "test-"}})["metadata"]["name"]
        for each in yaml.safe_load_all(ROLE.read_text()):
            api = "/api/v1" if each["apiVersion"] == "v1" else f"/apis/{each['apiVersion']}"
            self.send("POST", f"{api}/namespaces/{name}/{each['kind'].lower()}s", each)
        request = self.send("POST", f"/api/v1/namespaces/{name}/serviceaccounts/tailtuner/token", {"spec": {}})
        return name, request["status"]["token"]

    def _is_ready(self):
        with contextlib.suppress(httpx.TransportError):
            return self._admin.get("/readyz").is_success
