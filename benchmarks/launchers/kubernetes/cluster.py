"""Requests to a cluster's API. The official client reads the credentials, and our guarded client sends."""

import contextlib
import os
import ssl
from functools import cached_property
from typing import Any

import httpx

from benchmarks.addresses import check_host
from benchmarks.errors import BadInput, CannotMeasure
from benchmarks.http_client import guarded_client
from benchmarks.launchers.health import TAIL_BYTES
from benchmarks.launchers.settings import Kubernetes

Object = dict[str, Any]

_TIMEOUT_S = 10.0
_LOG_LINES = 300
# What deploy/kubernetes-role.yaml grants: verb, group, resource and subresource.
_NEEDED = (
    ("get", "apps", "deployments", ""),
    ("patch", "apps", "deployments", ""),
    ("list", "apps", "replicasets", ""),
    ("list", "", "pods", ""),
    ("get", "", "pods", "log"),
)


class Outdated(Exception):
    """The object changed between our reading it and our patch."""


class ClusterAway(CannotMeasure):
    """It may pass."""


def check_kubeconfig(text: str) -> str:
    import yaml

    if not (text := text.lstrip("\ufeff").strip()):
        return ""
    try:
        servers = [str(each["cluster"]["server"]) for each in yaml.safe_load(text)["clusters"]]
    except (yaml.YAMLError, KeyError, TypeError):  # Its message would quote the file.
        raise BadInput(
            "The kubeconfig cannot be read. Give what this prints: kubectl config view --minify --flatten",
            field="kubeconfig",
        ) from None
    for server in servers:
        with contextlib.suppress(ValueError):  # It is reported when it is used.
            check_host(server, field="kubeconfig")
    return text


class Cluster:
    def __init__(self, settings: Kubernetes, kubeconfig: str = "") -> None:
        self.settings, self.kubeconfig = settings, kubeconfig
        self._apps = f"/apis/apps/v1/namespaces/{settings.namespace}"
        self._pods = f"/api/v1/namespaces/{settings.namespace}/pods"

    def deployment(self) -> Object:
        return dict(self._send("GET", f"{self._apps}/deployments/{self.settings.deployment}").json())

    def patch(self, deployment: Object, patch: Object) -> Object:
        """Goes through only if the Deployment is still as it was read."""
        metadata = patch.get("metadata", {}) | {"resourceVersion": deployment["metadata"]["resourceVersion"]}
        answer = self._send(
            "PATCH",
            f"{self._apps}/deployments/{self.settings.deployment}",
            params={"fieldManager": "tailtuner"},
            json=patch | {"metadata": metadata},
            content_type="application/strategic-merge-patch+json",
        )
        return dict(answer.json())

    def replica_sets(self, deployment: Object) -> list[Object]:
        listed = self._send("GET", f"{self._apps}/replicasets", params=_selector(deployment)).json()["items"]
        return [each for each in listed if owner_of(each) == deployment["metadata"]["uid"]]

    def pods(self, deployment: Object) -> list[Object]:
        return list(self._send("GET", self._pods, params=_selector(deployment)).json()["items"])

    def log(self, pod: str, container: str, *, previous: bool) -> bytes:
        """Empty when there is none to be had."""
        query = {"container": container, "tailLines": _LOG_LINES, "previous": previous}
        try:
            return self._send("GET", f"{self._pods}/{pod}/log", params=query).content[-TAIL_BYTES:]
        except CannotMeasure:
            return b""

    def lacking_permissions(self) -> list[str]:
        def may(verb: str, group: str, resource: str, subresource: str) -> bool:
            what = {"verb": verb, "group": group, "resource": resource, "subresource": subresource}
            name = self.settings.deployment if resource == "deployments" else ""
            body = {"spec": {"resourceAttributes": what | {"namespace": self.settings.namespace, "name": name}}}
            review = self._send("POST", "/apis/authorization.k8s.io/v1/selfsubjectaccessreviews", json=body)
            return bool(review.json()["status"]["allowed"])

        return [f"{each[0]} {'/'.join(filter(None, each[2:]))}" for each in _NEEDED if not may(*each)]

    def _send(self, method: str, path: str, content_type: str = "application/json", **options: Any) -> httpx.Response:
        configuration = self._configuration
        headers = {each["key"]: each["value"] for each in configuration.auth_settings().values() if each["value"]}
        name = {"sni_hostname": configuration.tls_server_name} if configuration.tls_server_name else {}
        try:
            with guarded_client(base_url=configuration.host, verify=self._tls, timeout=_TIMEOUT_S) as client:
                headers["content-type"] = content_type
                answer = client.request(method, path, headers=headers, extensions=name, **options)
        except UnicodeError:
            raise CannotMeasure("The kubeconfig's token or address is not plain ASCII. Export it again.") from None
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            said = str(error) if isinstance(error, httpx.ConnectError) else type(error).__name__
            remedy = "certificate authority" if "CERTIFICATE" in said else "address, and the network"
            raise ClusterAway(
                f"The cluster's API at {configuration.host} cannot be reached ({said}). Check its {remedy}."
            ) from None
        if answer.status_code == httpx.codes.CONFLICT:
            raise Outdated
        if not answer.is_success:
            raise self._refusal(answer)
        if not path.endswith("/log") and "json" not in answer.headers.get("content-type", ""):
            raise CannotMeasure(f"{configuration.host} does not answer as Kubernetes does. Check the kubeconfig.")
        return answer

    def _refusal(self, answer: httpx.Response) -> CannotMeasure:
        said = answer.text[:300]
        with contextlib.suppress(ValueError, KeyError, TypeError):
            said = str(answer.json()["message"])[:500]
        if answer.status_code == httpx.codes.UNAUTHORIZED:
            return CannotMeasure("The cluster did not accept the credentials. Give a kubeconfig with a valid token.")
        if answer.status_code == httpx.codes.FORBIDDEN:
            return CannotMeasure(f"A permission is missing: {said}. Grant the role in deploy/kubernetes-role.yaml.")
        if answer.status_code == httpx.codes.NOT_FOUND:
            return CannotMeasure(f"The Deployment {self.settings} was not found. Check its namespace and name.")
        may_pass = answer.is_server_error or answer.status_code == httpx.codes.TOO_MANY_REQUESTS
        return (ClusterAway if may_pass else CannotMeasure)(f"The cluster answered {answer.status_code}: {said}")

    @cached_property
    def _configuration(self) -> Any:
        import yaml
        from kubernetes import client, config  # Other jobs are spared half a second.

        configuration, context = client.Configuration(), self.settings.context or None
        try:
            if self.kubeconfig:
                config.load_kube_config_from_dict(yaml.safe_load(self.kubeconfig), context, configuration, False)
            elif "KUBERNETES_SERVICE_HOST" in os.environ and not (context or "KUBECONFIG" in os.environ):
                config.load_incluster_config(configuration)
            else:
                config.load_kube_config(os.environ.get("KUBECONFIG"), context, configuration, False)
        except (config.ConfigException, yaml.YAMLError, OSError, ValueError, TypeError, LookupError) as error:
            said = str(error)[:200] if isinstance(error, config.ConfigException) else type(error).__name__
            raise CannotMeasure(
                f"The cluster's credentials cannot be loaded ({said}). Give a kubeconfig (--kubeconfig), as this "
                "prints it: kubectl config view --minify --flatten"
            ) from None
        return configuration

    @cached_property
    def _tls(self) -> ssl.SSLContext:
        configuration = self._configuration
        try:
            context = ssl.create_default_context(cafile=configuration.ssl_ca_cert)
            if configuration.cert_file:
                context.load_cert_chain(configuration.cert_file, configuration.key_file)
        except OSError as error:
            raise CannotMeasure(f"The kubeconfig's certificates cannot be read ({error}). Export it again.") from None
        if not configuration.verify_ssl:
            context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
        return context


def owner_of(item: Object) -> str | None:
    return next((each["uid"] for each in item["metadata"].get("ownerReferences", []) if each.get("controller")), None)


def _selector(deployment: Object) -> dict[str, str]:
    """It only shortens the list: what belongs to the Deployment is told by its owner."""
    labels = deployment["spec"]["selector"].get("matchLabels", {})
    return {"labelSelector": ",".join(f"{name}={value}" for name, value in labels.items())}
