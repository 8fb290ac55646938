"""Requests to a cluster's API, through lightkube. That is imported on first use, which spares other jobs its cost."""

import contextlib
from collections.abc import Iterator
from functools import cached_property
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any

import httpx
import msgspec

from benchmarks.addresses import check_host
from benchmarks.errors import BadInput, CannotMeasure
from benchmarks.launchers.health import TAIL_BYTES
from benchmarks.launchers.settings import Kubernetes

if TYPE_CHECKING:
    from lightkube import ApiError, Client

Object = dict[str, Any]

_DEPLOYMENT = "apps_v1:Deployment"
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

    def deployment(self) -> Object:
        with self._asking() as client:
            return client.get(_resource(_DEPLOYMENT), self.settings.deployment).to_dict()

    def inference_service(self, name: str) -> Object:
        from lightkube.generic_resource import create_namespaced_resource

        kind = create_namespaced_resource("serving.kserve.io", "v1beta1", "InferenceService", "inferenceservices")
        with self._asking(f"The InferenceService {name}") as client:
            return dict(client.get(kind, name))

    def patch(self, deployment: Object, patch: Object) -> Object:
        """A strategic merge, which goes through only if the Deployment is still as it was read."""
        metadata = patch.get("metadata", {}) | {"resourceVersion": deployment["metadata"]["resourceVersion"]}
        with self._asking() as client:
            answer = client.patch(_resource(_DEPLOYMENT), self.settings.deployment, patch | {"metadata": metadata})
        return answer.to_dict()

    def hand_back(self, before: Object, patched: Object, now: Object) -> None:
        """A patch makes its fields ours, and a server-side apply, such as Helm's, then refuses to change them.

        Each manager gets what it had `before`, unless its entry has changed between our patch and `now`.
        """
        old, ours, present = (_managers(each) for each in (before, patched, now))
        kept = {key: each for key, each in old.items() if key in present or key not in ours}
        if managers := kept | {key: each for key, each in present.items() if each != ours.get(key)}:
            self.patch(now, {"metadata": {"managedFields": list(managers.values())}})

    def replica_sets(self, deployment: Object) -> list[Object]:
        uid = deployment["metadata"]["uid"]
        return [each for each in self._list("apps_v1:ReplicaSet", deployment) if owner_of(each) == uid]

    def pods(self, deployment: Object) -> list[Object]:
        return self._list("core_v1:Pod", deployment)

    def log(self, pod: str, container: str, *, previous: bool) -> bytes:
        """Empty when there is none to be had."""
        query = {"container": container, "tailLines": _LOG_LINES, "previous": previous}
        with contextlib.suppress(CannotMeasure):
            if (answer := self._get("core_v1:PodLog", name=pod, params=query)).is_success:
                return bytes(answer.content[-TAIL_BYTES:])
        return b""

    def page(self, pod: str, port: str, path: str) -> bytes:
        """One pod's own answer, through the API server's proxy."""
        if not (answer := self._get("core_v1:Pod", name=f"{pod}:{port}/proxy{path}")).is_success:
            raise CannotMeasure(f"The pod {pod} gave no {path} on port {port} (HTTP {answer.status_code}).")
        return bytes(answer.content)

    def lacking_permissions(self) -> list[str]:
        def may(verb: str, group: str, resource: str, subresource: str) -> bool:
            what = {"verb": verb, "group": group, "resource": resource, "subresource": subresource}
            name = self.settings.deployment if resource == "deployments" else ""
            body = {"spec": {"resourceAttributes": what | {"namespace": self.settings.namespace, "name": name}}}
            review = _resource("authorization_v1:SelfSubjectAccessReview").from_dict(body)
            with self._asking() as client:
                return bool(client.create(review).status.allowed)

        return [f"{each[0]} {'/'.join(filter(None, each[2:]))}" for each in _NEEDED if not may(*each)]

    def _get(self, kind: str, **where: Any) -> Any:
        """lightkube has no method for a pod's proxy, nor for the log of a container before its restart."""
        with self._asking() as client:
            requests = client._client
            request = requests.prepare_request("get", _resource(kind), **where)
            answer = requests.send(requests.build_adapter_request(request))
            if answer.status_code in (httpx.codes.UNAUTHORIZED, httpx.codes.FORBIDDEN):
                requests.raise_for_status(answer)
        return answer

    def _list(self, kind: str, deployment: Object) -> list[Object]:
        """The labels only shorten the list: what belongs to the Deployment is told by its owner."""
        labels = deployment["spec"]["selector"].get("matchLabels")
        with self._asking() as client:
            return [each.to_dict() for each in client.list(_resource(kind), labels=labels)]

    @contextlib.contextmanager
    def _asking(self, subject: str = "") -> Iterator["Client"]:
        from lightkube import ApiError, ConfigError

        host = self._client.config.cluster.server.rstrip("/")
        try:
            yield self._client
        except ApiError as error:
            raise self._refusal(error, subject or f"The Deployment {self.settings}") from None
        except UnicodeError:
            raise CannotMeasure("The kubeconfig's token or address is not plain ASCII. Export it again.") from None
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            said = str(error) if isinstance(error, httpx.ConnectError) else type(error).__name__
            remedy = "certificate authority" if "CERTIFICATE" in said else "address, and the network"
            raise ClusterAway(f"The cluster's API at {host} cannot be reached ({said}). Check its {remedy}.") from None
        except msgspec.DecodeError:
            raise CannotMeasure(f"{host} does not answer as Kubernetes does. Check the kubeconfig.") from None
        except (ConfigError, OSError) as error:  # A plug-in is run, and a token's file read, with a request.
            raise _unloadable(str(error)) from None
        except (ValueError, LookupError, TypeError):
            raise _unloadable("its exec plug-in gave no token") from None

    def _refusal(self, error: "ApiError", subject: str) -> Exception:
        status, said = error.response.status_code, (error.status.message or error.response.text)[:500]
        if status == httpx.codes.CONFLICT:
            return Outdated()
        if status == httpx.codes.UNAUTHORIZED:
            return CannotMeasure("The cluster did not accept the credentials. Give a kubeconfig with a valid token.")
        if status == httpx.codes.FORBIDDEN:
            return CannotMeasure(f"A permission is missing: {said}. Grant the role in deploy/kubernetes-role.yaml.")
        if status == httpx.codes.NOT_FOUND:
            return CannotMeasure(f"{subject} was not found. Check its namespace and name.")
        may_pass = error.response.is_server_error or status == httpx.codes.TOO_MANY_REQUESTS
        return (ClusterAway if may_pass else CannotMeasure)(f"The cluster answered {status}: {said}")

    @cached_property
    def _client(self) -> "Client":
        import httpx2
        import yaml
        from lightkube import ConfigError

        from benchmarks.launchers.kubernetes.credentials import new_client

        try:
            return new_client(self.kubeconfig, self.settings.context, namespace=self.settings.namespace)
        except (ConfigError, BadInput) as error:
            raise _unloadable(str(error)) from None
        except (yaml.YAMLError, httpx2.InvalidURL, OSError, ValueError, TypeError, LookupError) as error:
            raise _unloadable(type(error).__name__) from None  # Its message could quote the file.


def controller_of(item: Object) -> Object:
    return next((each for each in item["metadata"].get("ownerReferences", []) if each.get("controller")), {})


def owner_of(item: Object) -> str | None:
    return controller_of(item).get("uid")


def annotations_of(item: Object) -> dict[str, str]:
    return dict(item["metadata"].get("annotations", {}))


def _managers(item: Object) -> dict[tuple[str, ...], Object]:
    others = (each for each in item["metadata"].get("managedFields", []) if each.get("manager") != "tailtuner")
    return {tuple(each.get(name, "") for name in ("manager", "operation", "subresource")): each for each in others}


def _resource(kind: str) -> Any:
    return resolve_name(f"lightkube.resources.{kind}")


def _unloadable(cause: str) -> CannotMeasure:
    return CannotMeasure(
        f"The cluster's credentials cannot be loaded ({cause[:200]}). Give a kubeconfig (--kubeconfig), as this "
        "prints it: kubectl config view --minify --flatten"
    )
