"""Who owns a Deployment, and a change to it in the form that its owner takes."""

from itertools import takewhile

import msgspec

from benchmarks.engines.base import Engine
from benchmarks.engines.catalog import VLLM
from benchmarks.engines.command import Command, Flag
from benchmarks.engines.stacks import SWITCH_KEYS, as_yaml, production_stack
from benchmarks.errors import CannotMeasure
from benchmarks.launchers.kubernetes.cluster import Cluster, ClusterAway, Object, annotations_of, controller_of
from benchmarks.launchers.kubernetes.container import Launch, as_patch, gpu_limit

_GITOPS_KEYS = {"argocd.argoproj.io/": "Argo CD", "toolkit.fluxcd.io/name": "Flux"}
_GITOPS_MANAGERS = {"argocd-controller": "Argo CD", "kustomize-controller": "Flux", "helm-controller": "Flux"}
_AHEAD_OF_VLLM_CONFIG = ("--host", "--port", "--enable-lora", "--enable-auto-tool-choice", "--tool-call-parser")
_FILL_IN = "# First put each secret back where $NAME stands for it, or the server would be given that very text."


class Handover(msgspec.Struct, frozen=True):
    """A change that only its owner may make. It is shown, so it holds no secret."""

    owner: str
    form: str  # production_stack, kserve or deployment.
    text: str


def owner_of_deployment(deployment: Object, gitops: str) -> str:
    """Empty if no sign of one is seen."""
    if controller := controller_of(deployment):  # As KServe's is. It has no sync that could be paused.
        return f"The {controller['kind']} {controller['name']}"
    return "" if gitops == "no" else gitops_owner(deployment) or ("GitOps" if gitops == "yes" else "")


def gitops_owner(deployment: Object) -> str:
    metadata, annotations = deployment["metadata"], annotations_of(deployment)
    if annotations.get("kustomize.toolkit.fluxcd.io/reconcile") == "disabled":
        return ""
    keys = " ".join([*annotations, *metadata.get("labels", {})])
    managers = {each.get("manager") for each in metadata.get("managedFields", [])}
    owners = [owner for key, owner in _GITOPS_KEYS.items() if key in keys]
    return next(iter([*owners, *(owner for name, owner in _GITOPS_MANAGERS.items() if name in managers)]), "")


def deployment_patch(cluster: Cluster, launch: Launch, wanted: Command, image: str) -> str:
    """A strategic merge patch, as Kustomize and `kubectl patch` take it."""
    change = launch.change_to(wanted, image, reveals=False)
    metadata = {"name": cluster.settings.deployment, "namespace": cluster.settings.namespace}
    text = as_yaml({"apiVersion": "apps/v1", "kind": "Deployment", "metadata": metadata} | as_patch(change))
    return text if change == launch.change_to(wanted, image) else f"{_FILL_IN}\n{text}"


def owners_form(cluster: Cluster, deployment: Object, launch: Launch, wanted: Command, image: str) -> tuple[str, str]:
    """Its name and text. What a chart's values or an InferenceService cannot say is given as the Deployment's patch."""
    labels, controller, note = deployment["metadata"].get("labels", {}), controller_of(deployment), ""
    change = launch.change_to(wanted, image, reveals=False)
    is_charts = {"model", "helm-release-name"} <= labels.keys() and wanted.argv[1:2] == ("serve",)
    is_plain = not controller and not change.keys() & {"env", "args"}  # The chart's own command has no args.
    if is_charts and is_plain and (text := _values(labels["model"], launch, wanted, change)):
        return "production_stack", f"{_FILL_IN}\n{text}" if wanted.placeholders() else text
    if controller.get("kind") == "InferenceService" and "env" not in change:
        try:
            if text := _service_patch(cluster.inference_service(controller["name"]), launch, wanted, change):
                return "kserve", text
        except ClusterAway:
            raise
        except CannotMeasure as error:
            note = f"# The InferenceService could not be read, to give a patch for it. {' '.join(str(error).split())}\n"
    return "deployment", note + deployment_patch(cluster, launch, wanted, image)


def _values(name: str, launch: Launch, wanted: Command, change: Object) -> str:
    """Empty if the change is to a flag that other keys make, which extraArgs can neither drop nor always override."""
    made, full = _from_other_keys(launch), VLLM.in_full(Command(wanted.argv[2:]))
    if any(each not in full.flags() for each in made):
        return ""
    arguments = Command((*full.lead(), *(word for each in full.flags() if each not in made for word in each.words)))
    entry: Object = {"name": name, "requestGPU": gpu_limit(change)}
    if image := change.get("image"):
        has_tag = ":" in image.rpartition("/")[2]  # The chart joins the two with a colon, which suits a digest too.
        entry["repository"], entry["tag"] = image.rsplit(":", 1) if has_tag else (image, "latest")
    return production_stack(arguments, is_whole=True, entry=entry)


def _from_other_keys(launch: Launch) -> list[Flag]:
    """The flags that the chart did not take from vllmConfig. One in doubt is not among them: twice does no harm."""
    flags, container = launch.command.flags(), launch.container
    first = list(takewhile(lambda each: each.name in _AHEAD_OF_VLLM_CONFIG, flags))
    is_ahead = any(each.setting in SWITCH_KEYS for each in flags[len(first) :][:1])
    mounts = [each["name"] for each in container.get("volumeMounts", ()) if each["mountPath"] == "/templates"]
    variables = {each["name"] for each in container.get("env", ())}
    last = {
        "--kv-transfer-config": {"LMCACHE_USE_EXPERIMENTAL", "VLLM_RPC_TIMEOUT"} <= variables,
        "--chat-template": any(name.endswith(("-chat-templates", "vllm-templates")) for name in mounts),
    }
    return first * is_ahead + [each for each in flags if last.get(each.name)]


def _service_patch(service: Object, launch: Launch, wanted: Command, change: Object) -> str:
    """A JSON patch, since a merge would replace a list of containers whole. Empty if the change is its runtime's."""
    predictor = service["spec"]["predictor"]
    places = {f"containers/{at}": each for at, each in enumerate(predictor.get("containers", ()))}
    place = next((at for at, each in places.items() if each.get("name") == change["name"]), "model")
    if not (own := places.get(place) or predictor.get("model")) or service["spec"].get("canary"):  # It may be a canary.
        return ""
    fields: Object = {name: change[name] for name in ("image", "command", "args") if name in change}
    if place == "model":  # Its args follow the runtime's, and the last of a flag counts.
        theirs = Launch({"image": launch.image, "args": own.get("args", [])}, launch.engine).command
        if (args := _edited(launch.engine, theirs, launch.command, wanted)) is None:
            return ""
        fields = {name: fields[name] for name in fields.keys() & {"image"}} | {"args": args}
    if gpus := change.get("resources"):
        old = own.get("resources", {})
        fields["resources"] = old | {part: old.get(part, {}) | counts for part, counts in gpus.items()}
    steps = [{"op": "add", "path": f"/spec/predictor/{place}/{name}", "value": value} for name, value in fields.items()]
    if "image" in fields and "runtimeVersion" in own:  # It would replace the new image's tag.
        steps.append({"op": "remove", "path": "/spec/predictor/model/runtimeVersion"})
    name, namespace = (service["metadata"][key] for key in ("name", "namespace"))
    heading = f"# kubectl patch inferenceservice {name} --namespace {namespace} --type json --patch-file THIS_FILE"
    has_secrets = change != launch.change_to(wanted, change.get("image", ""))
    return "\n".join([*[_FILL_IN] * has_secrets, heading, as_yaml(steps)])


def _edited(engine: Engine, own: Command, old: Command, new: Command) -> list[str] | None:
    """`own` is the end of `old`. None if it would take a change to the beginning."""
    before, after = (engine.in_full(each).flags() for each in (old, new))
    changed = {each.setting for each in {*before} ^ {*after}}
    runtimes = engine.in_full(Command(old.argv[: len(old.argv) - len(own.argv) + 1])).flags()
    # Only of a knob's flag do we know that the last one counts.
    overriding = {flag for knob in engine.knobs for flag in knob.flags} & {each.setting for each in after}
    fixed = [each for each in runtimes if each.setting not in overriding]
    if old.lead()[1:] != new.lead()[1:] or any(each not in after for each in fixed):
        return None
    kept = [each for each in engine.in_full(own).flags() if each.setting not in changed]
    added = [each for each in after if each.setting in changed and each not in fixed]
    return [*own.lead()[1:], *(word for each in (*kept, *added) for word in each.words)]
