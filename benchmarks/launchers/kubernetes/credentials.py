"""A lightkube client from a kubeconfig's text, the worker's own files or its pod's service account."""

import json
import math
import os
import ssl
import subprocess
import time
from base64 import b64encode
from datetime import datetime
from pathlib import Path
from typing import Any

import httpx2
import yaml
from lightkube import Client, ConfigError, KubeConfig, SingleConfig
from lightkube.config.client_adapter import verify_cluster
from lightkube.config.kubeconfig import DEFAULT_KUBECONFIG
from lightkube.config.models import User, UserExec

from benchmarks.errors import CannotMeasure
from benchmarks.files.document import read_text
from benchmarks.http_client import guarded_client

_TIMEOUT_S = 10.0
_CERTIFICATE_KEYS = ("certificate-authority", "client-certificate", "client-key")
_INLINE_FORMS = {"tokenFile": "token"} | {key: f"{key}-data" for key in _CERTIFICATE_KEYS}


def new_client(kubeconfig: str, context: str, *, namespace: str) -> Client:
    if "KUBERNETES_SERVICE_HOST" in os.environ and not (kubeconfig or context or "KUBECONFIG" in os.environ):
        config, server_name = KubeConfig.from_service_account().get(), None
    else:
        texts = {Path.cwd() / "kubeconfig": kubeconfig} if kubeconfig else _workers_files()
        config, server_name = _chosen(context, texts)
    assert config
    user = config.user or User()
    if user.auth_provider:  # lightkube takes no OIDC token.
        user.token = user.auth_provider.get("config", {}).get("id-token") or user.token
    plugin, user.exec = None if user.token or user.token_file else user.exec, None
    config = config._replace(user=user)
    transport = _GuardedTransport(config, server_name, plugin)
    return Client(config, namespace, field_manager="tailtuner", trust_env=False, transport=transport)


class _GuardedTransport(httpx2.BaseTransport):
    """Sends through our own client, which checks the address of each connection and ignores proxies.

    It also runs the exec plug-in, since lightkube takes neither version v1 nor a certificate from one.
    """

    def __init__(self, config: SingleConfig, server_name: str | None, plugin: UserExec | None) -> None:
        self._config, self._plugin = config, plugin
        self._extensions = {"sni_hostname": server_name} if server_name else {}
        self._tls, self._login = _tls_for(config, config.user or User()), dict[str, str]()
        self._login_ends_at = 0.0 if plugin else math.inf

    def handle_request(self, request: httpx2.Request) -> httpx2.Response:
        if is_fresh := time.time() >= self._login_ends_at:
            self._log_in()
        if (answer := self._send(request)).status_code == httpx2.codes.UNAUTHORIZED and self._plugin and not is_fresh:
            self._log_in()
            answer = self._send(request)
        return answer

    def _send(self, request: httpx2.Request) -> httpx2.Response:
        url, headers = str(request.url), dict(request.headers) | self._login
        with guarded_client(verify=self._tls, timeout=_TIMEOUT_S, headers=headers) as client:
            answer = client.request(request.method, url, content=request.read(), extensions=self._extensions)
        return httpx2.Response(answer.status_code, content=answer.content)

    def _log_in(self) -> None:
        plugin = self._plugin
        assert plugin
        asked = {"apiVersion": plugin.apiVersion, "kind": "ExecCredential", "spec": {"interactive": False}}
        variables = {each.name: each.value for each in plugin.env or []} | {"KUBERNETES_EXEC_INFO": json.dumps(asked)}
        folder = Path(self._config.fname or "").parent  # A plug-in's relative paths start from its kubeconfig.
        command = [plugin.command, *(plugin.args or [])]
        done = subprocess.run(command, cwd=folder, env=os.environ | variables, capture_output=True, text=True)
        if done.returncode:
            raise ConfigError(f"its exec plug-in ended with status {done.returncode}: {done.stderr.strip()}")
        given = json.loads(done.stdout)["status"]
        if "token" in given:
            self._login = {"authorization": f"Bearer {given['token']}"}
        else:
            cert, key = (b64encode(given[f"client{part}Data"].encode()).decode() for part in ("Certificate", "Key"))
            self._tls = _tls_for(self._config, User(client_cert_data=cert, client_key_data=key))
        ends_at = given.get("expirationTimestamp")
        self._login_ends_at = datetime.fromisoformat(ends_at).timestamp() - _TIMEOUT_S if ends_at else math.inf


def _tls_for(config: SingleConfig, user: User) -> ssl.SSLContext:
    try:
        tls = verify_cluster(config.cluster, user, config.abs_file)
    except OSError as error:
        raise CannotMeasure(f"The kubeconfig's certificates cannot be read ({error}). Export it again.") from None
    if config.cluster.insecure:
        tls.check_hostname, tls.verify_mode = False, ssl.CERT_NONE
    return tls


def _workers_files() -> dict[Path, str]:
    names = os.environ.get("KUBECONFIG") or DEFAULT_KUBECONFIG
    paths = (Path(name).expanduser().absolute() for name in names.split(os.pathsep))
    return {path: read_text(path) for path in paths if path.is_file()}


def _chosen(context_name: str, texts: dict[Path, str]) -> tuple[SingleConfig | None, str | None]:
    """With its tls-server-name. lightkube reads neither that nor several files, and fails on unused entries."""
    files = {path: dict(yaml.safe_load(text)) for path, text in texts.items()}
    for file in () if context_name else files.values():
        context_name = file.get("current-context") or context_name
    context, _ = _entry(files, "context", context_name)
    cluster, _ = _entry(files, "cluster", context.get("cluster"))
    user, users_file = _entry(files, "user", context.get("user"))
    if not cluster:
        raise ConfigError(f"it has no cluster for the context {context_name!r}")
    chosen = {"context": {"cluster": "used", "user": "used"}, "cluster": cluster, "user": user}
    config = KubeConfig.from_dict({f"{kind}s": [{"name": "used", kind: chosen[kind]}] for kind in chosen}).get("used")
    return config and config._replace(fname=users_file), cluster.get("tls-server-name")


def _entry(files: dict[Path, dict[str, Any]], kind: str, name: str | None) -> tuple[dict[str, Any], Path | None]:
    """The first of that name, and its file. Its paths are made absolute, and give way to what it holds itself."""
    for path, file in files.items():
        for each in file.get(f"{kind}s") or []:
            if each["name"] == name:
                entry = dict(each.get(kind) or {})
                for key, inline in _INLINE_FORMS.items():
                    if (relative := entry.pop(key, None)) and not entry.get(inline):
                        entry[key] = str(path.parent / relative)
                return entry, path
    return {}, None
