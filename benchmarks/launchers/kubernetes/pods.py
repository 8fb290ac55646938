"""How a Deployment's pods are doing."""

from dataclasses import dataclass
from typing import Self

from benchmarks.launchers.kubernetes.cluster import Cluster, Object, annotations_of, owner_of

_HOPELESS = ("ImagePullBackOff", "InvalidImageName", "ErrImageNeverPull", "CreateContainerConfigError")


@dataclass(frozen=True)
class Pods:
    deployment: Object
    container: str
    new: list[Object]  # Those of its present template.
    old: list[Object]  # Also those that are being ended: they may still answer, and they hold their GPUs.
    is_settled: bool  # The controllers are not about to add or end a new pod.

    @classmethod
    def read(cls, cluster: Cluster, container: str) -> Self:
        deployment = cluster.deployment()
        sets = cluster.replica_sets(deployment)
        # Its revision would not do: under Recreate, that stays the old one's until the old pods are gone.
        is_new = {each["metadata"]["uid"]: _template(each) == _template(deployment) for each in sets}
        wanted = sum(each["spec"]["replicas"] for each in sets if is_new[each["metadata"]["uid"]])
        is_observed = deployment.get("status", {}).get("observedGeneration", 0) >= deployment["metadata"]["generation"]
        pods = [
            each
            for each in cluster.pods(deployment)
            if owner_of(each) in is_new and each["status"].get("phase") not in ("Failed", "Succeeded")
        ]
        new = [each for each in pods if is_new[owner_of(each)] and not _is_ending(each)]
        old = [each for each in pods if each not in new]
        return cls(deployment, container, new, old, is_observed and wanted == len(new))

    @property
    def only_new_serve(self) -> bool:
        ready = [each for each in self.new if _condition(each, "Ready").get("status") == "True"]
        wanted = self.deployment["spec"]["replicas"]
        return self.is_settled and not self.old and len(ready) == len(self.new) == wanted > 0

    @property
    def names(self) -> set[str]:
        return {_name(each) for each in (*self.new, *self.old) if not _is_ending(each)}

    @property
    def restarts(self) -> dict[str, int]:
        return {_name(each): self._status(each).get("restartCount", 0) for each in (*self.new, *self.old)}

    def failure(self, restarts_before: dict[str, int]) -> str:
        """How the engine in a new pod ended. One that the cluster is taking away has not failed."""
        for pod in (each for each in self.new if _condition(each, "DisruptionTarget").get("status") != "True"):
            status, name = self._status(pod), _name(pod)
            waiting, ended = (status.get("state", {}).get(state, {}) for state in ("waiting", "terminated"))
            is_looping = waiting.get("reason") == "CrashLoopBackOff"
            if ended or is_looping or status.get("restartCount", 0) > restarts_before.get(name, 0):
                ended = ended or status.get("lastState", {}).get("terminated", {})
                if ended.get("reason") == "OOMKilled":
                    return f"The pod {name} ran out of memory (OOMKilled)"
                crashed = "is in a crash loop" if is_looping else "crashed"
                return f"The pod {name} {crashed} (exit status {ended.get('exitCode', 'unknown')})"
        return ""

    @property
    def have_begun(self) -> bool:
        """Until its container runs, nothing has read the engine's settings."""
        return bool(self.new) and all("running" in self._status(pod).get("state", {}) for pod in self.new)

    @property
    def refusal(self) -> str:
        """Why a new pod's node cannot begin its container."""
        for pod in self.new:
            statuses = (*pod["status"].get("initContainerStatuses", []), *pod["status"].get("containerStatuses", []))
            for waiting in (each.get("state", {}).get("waiting", {}) for each in statuses):
                if (reason := waiting.get("reason")) in _HOPELESS:
                    return f"The pod {_name(pod)} cannot start ({reason}: {waiting.get('message', '')[:300]})"
        return ""

    @property
    def obstacle(self) -> str:
        """Why a new pod has no place to run. An autoscaler may yet make one."""
        if (refusal := _condition(self.deployment, "ReplicaFailure")).get("status") == "True":
            return f"The Deployment cannot create a pod: {refusal.get('message', '')[:300]}"
        for pod in self.new:
            scheduling = _condition(pod, "PodScheduled")
            if scheduling.get("reason") == "Unschedulable" and not any(map(_is_ending, self.old)):
                remedy = "With no spare GPU, give the Deployment the strategy Recreate, or maxSurge 0."
                said = scheduling.get("message", "")[:300]
                return f"The pod {_name(pod)} is unschedulable: {said} {remedy if self.old else ''}".strip()
        return ""

    def log(self, cluster: Cluster) -> bytes:
        """Of the new pod that is worst off, from before its restart if it has just had one."""
        if not self.new:
            return b""
        pod = min(self.new, key=lambda each: self._status(each).get("ready", False))
        status = self._status(pod)
        has_restarted = status.get("lastState") and not status.get("ready") and "terminated" not in status["state"]
        return cluster.log(_name(pod), self.container, previous=bool(has_restarted))

    def _status(self, pod: Object) -> Object:
        statuses = pod["status"].get("containerStatuses", [])
        return next((each for each in statuses if each["name"] == self.container), {})


def _template(owner: Object) -> tuple[Object, ...]:
    template = owner["spec"]["template"]
    labels = template["metadata"].get("labels", {}) | {"pod-template-hash": ""}
    return template["spec"], annotations_of(template), labels


def _name(pod: Object) -> str:
    return str(pod["metadata"]["name"])


def _is_ending(pod: Object) -> bool:
    return "deletionTimestamp" in pod["metadata"]


def _condition(item: Object, kind: str) -> Object:
    return next((each for each in item.get("status", {}).get("conditions", []) if each["type"] == kind), {})
