"""The fields of the target's form that say where a managed server runs."""

from typing import Any

from django import forms

from benchmarks.launchers.settings import DEFAULT_CACHE, DEFAULT_IMAGE, LauncherSettings
from console.core.forms import text_area
from console.targets.launcher_fields import NAMES_BY_PART
from console.targets.requests import launcher_from

CREDENTIALS = ("ssh_key", "kubeconfig")

_PARTS_BY_KIND = {"ssh": ["ssh"], "docker": ["ssh", "docker"], "kubernetes": ["kubernetes"]}


class Textarea(forms.Textarea):
    """It never shows its value. Pages style a widget by the name of its class."""

    def format_value(self, value: Any) -> None:
        return None


def _text(label: str, help_text: str, **options: Any) -> forms.CharField:
    return forms.CharField(label=label, required=False, help_text=help_text, **options)


def _credential(label: str, help_text: str) -> forms.CharField:
    widget = Textarea(attrs={"rows": 2, "spellcheck": "false", "autocomplete": "off"})
    return _text(label, f"{help_text} Stored encrypted and never shown.", widget=widget)


class LauncherFields(forms.Form):
    ssh = _text("Machine", "USER@HOST or USER@HOST:PORT, with python3. For Docker, blank is the worker's own machine.")
    ssh_key = _credential("Private key", "With no passphrase. Blank keeps the stored one, or uses the worker's own.")
    ssh_host_key = _text(
        "Host key",
        "The line in its /etc/ssh/ssh_host_ed25519_key.pub. Blank: the worker's known_hosts.",
        widget=text_area(2),
    )
    ssh_direct = forms.BooleanField(
        label="No tunnel", required=False, help_text="The server listens on every interface of that machine."
    )
    docker = _text("Image", "Name a release, so that results stay comparable.", initial=DEFAULT_IMAGE)
    docker_gpus = _text("GPUs", "all, none, or indexes such as 0,1.", initial="all")
    docker_shm_size = _text("Shared memory", "Such as 16g. Blank shares the host's.")
    docker_cache = _text("Model cache", "A folder or a volume. Blank: none.", initial=DEFAULT_CACHE)
    kubernetes = _text("Deployment", "NAMESPACE/NAME. Its command and settings are read from the cluster.")
    kubernetes_url = _text("URL of its Service", "As workers reach it: http://llama.serving.svc:8000")
    kubeconfig = _credential("Kubeconfig", "Blank keeps the stored one, or uses the worker's own or its pod's account.")
    kubernetes_container = _text("Container", "Needed when its pods have several.")
    kubernetes_context = _text("Context", "Blank: the kubeconfig's current one.")
    gitops = forms.ChoiceField(
        label="Does GitOps own it?",
        required=False,
        choices=[("auto", "Look for Argo CD and Flux"), ("yes", "Yes"), ("no", "No, or its sync is paused")],
        help_text="If so, nothing is changed, and a rollout gives the patch to commit.",
    )


def kind_of(launcher: LauncherSettings) -> str:
    return next((kind for kind in ("kubernetes", "docker", "ssh") if getattr(launcher, kind)), "managed")


def launcher_access(data: dict[str, Any]) -> dict[str, Any]:
    """The arguments of `set_access`. A field that the chosen kind hides is ignored."""
    parts = [part for part in _PARTS_BY_KIND.get(data["access"], []) if data[part]]
    values = {name: data[name] for part in parts for name in NAMES_BY_PART[part]}
    values |= {name: None for name in ("docker_gpus", "gitops") if not values.get(name)}
    blank = "" if data.get("forget_secrets") else None
    return {
        "launcher": launcher_from(values),
        "ssh_key": ("ssh" in parts and data["ssh_key"]) or blank,
        "kubeconfig": ("kubernetes" in parts and data["kubeconfig"]) or blank,
    }
