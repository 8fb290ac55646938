"""A lightkube client from a kubeconfig's text, the worker's own files or its pod's service account."""

import json
import os
import ssl
from pathlib import Path
from typing import Any

import httpx2
import yaml
from lightkube import Client, KubeConfig, SingleConfig
from lightkube.config.client_adapter import verify_cluster
from lightkube.config.kubeconfig import DEFAULT_KUBECONFIG
from lightkube.config.models import NameValue, User

from benchmarks.errors import CannotMeasure
from benchmarks.files.document import read_text
from benchmarks.http_client import guarded_client

_TIMEOUT_S = 10.0
_KNOWN_EXEC_VERSION = "client.authentication.k8s.io/v1beta1"


def new_client(kubeconfig: str, context: str, *, namespace: str) -> Client:
    if "KUBERNETES_SERVICE_HOST" in os.environ and not (kubeconfig or context or "KUBECONFIG" in os.environ):
        config, server_name = KubeConfig.from_service_account().get(), None
    else:
        texts = {Path.cwd() / "kubeconfig": kubeconfig} if kubeconfig else _workers_files()
        config, server_name = _chosen(context, texts)
    assert config
    config = config._replace(user=_adapted_user(config))
    transport = _GuardedTransport(config, server_name)
    return Client(config, namespace, field_manager="tailtuner", trust_env=False, transport=transport)


class _GuardedTransport(httpx2.BaseTransport):
    """Sends through our own client, which checks the address of each connection and ignores proxies."""

    def __init__(self, config: SingleConfig, server_name: str | None) -> None:
        assert config.user
        self._extensions = {"sni_hostname": server_name} if server_name else {}
        try:
            self._tls = verify_cluster(config.cluster, config.user, config.abs_file)
        except OSError as error:
            raise CannotMeasure(f"The kubeconfig's certificates cannot be read ({error}). Export it again.") from None
        if config.cluster.insecure:
            self._tls.check_hostname, self._tls.verify_mode = False, ssl.CERT_NONE

    def handle_request(self, request: httpx2.Request) -> httpx2.Response:
        with guarded_client(verify=self._tls, timeout=_TIMEOUT_S, headers=dict(request.headers)) as client:
            answer = client.request(
                request.method, str(request.url), content=request.read(), extensions=self._extensions
            )
        return httpx2.Response(answer.status_code, content=answer.content)


def _workers_files() -> dict[Path, str]:
    names = os.environ.get("KUBECONFIG") or DEFAULT_KUBECONFIG
    paths = (Path(name).expanduser().absolute() for name in names.split(os.pathsep))
    return {path: read_text(path) for path in paths if path.is_file()}


def _chosen(context: str, texts: dict[Path, str]) -> tuple[SingleConfig | None, str | None]:
    """With its tls-server-name. lightkube reads neither that, nor a KUBECONFIG of several files."""
    files = {path: dict(yaml.safe_load(text)) for path, text in texts.items()}
    merged: dict[str, Any] = {  # Of two entries with one name, the earlier file's holds.
        part: [entry | {"file": path} for path in reversed(files) for entry in files[path].get(part) or []]
        for part in ("clusters", "contexts", "users")
    }
    for file in files.values():
        merged["current-context"] = file.get("current-context") or merged.get("current-context")
    config = KubeConfig.from_dict(merged).get(context or None)
    assert config
    cluster = {entry["name"]: entry for entry in merged["clusters"]}[config.context.cluster]
    return config._replace(fname=cluster["file"]), cluster["cluster"].get("tls-server-name")


def _adapted_user(config: SingleConfig) -> User:
    """lightkube takes no OIDC token, tells a plug-in nothing, and refuses version v1, whose answer is the same."""
    user = config.user or User()
    user.token_file = user.token_file and str(config.abs_file(user.token_file))
    if user.auth_provider:
        user.token = user.auth_provider.get("config", {}).get("id-token") or user.token
    if plugin := user.exec:
        asked = {"apiVersion": plugin.apiVersion, "kind": "ExecCredential", "spec": {"interactive": False}}
        plugin.env = [*(plugin.env or []), NameValue("KUBERNETES_EXEC_INFO", json.dumps(asked))]
        plugin.apiVersion = _KNOWN_EXEC_VERSION
        plugin.command = str(config.abs_file(plugin.command)) if os.sep in plugin.command else plugin.command
    return user
