import re
from typing import Any

from django import forms

from benchmarks.engines.base import split_assignment
from benchmarks.engines.knobs import Knobs, format_value
from benchmarks.launchers.settings import LauncherSettings
from benchmarks.options import options_of
from console.accounts.roles import current_actor
from console.core.forms import OptionsForm, field_for, reporting_bad_input, text_area
from console.core.start_forms import NewRowForm
from console.targets import services
from console.targets.models import Target
from console.targets.requests import (
    PLAIN_OPTIONS,
    SIZE_OPTIONS,
    LauncherRequest,
    TargetRequest,
    launcher_from,
    launcher_values,
)

_NOTES = forms.Textarea(attrs={"rows": 3})
_LAUNCHER = options_of(LauncherRequest)
_FIELDS_BY_PART = {
    part: [name for name, option in _LAUNCHER.items() if option.group == part]
    for part in ("ssh", "docker", "kubernetes")
}
_PARTS_BY_KIND = {"ssh": ["ssh"], "docker": ["ssh", "docker"], "kubernetes": ["kubernetes"]}


class TargetForm(OptionsForm, forms.ModelForm):
    request_class = TargetRequest
    omits = ("launcher",)
    sections = (
        ("", ["name", "access"]),
        ("Server", ["address", *_LAUNCHER, "launch", "engine", "settings", "api_key", "forget_secrets", "model"]),
        ("Hardware", ["gpu_model", "gpu_count", "price_per_hour", "currency"]),
        ("Energy", ["power_url", "power_gpus", "idle_s", "grid_g_per_kwh", "pue"]),
    )
    optional_sections = (
        ("Live knobs", ["live_rollouts", "live_studies", "live_token"]),
        ("For factsheets", ["model_revision", "intended_use", "limits"]),
    )
    advanced = ["serve_at", "may_restart", "declarations", "headers", "ca_pem", "start_timeout_s", "queue", "gpu_set"]
    field_names = {"url": "address", "knobs": "settings", "declared_knobs": "declarations"}
    field_aliases = {"command": "launch"}
    field_changes = {"url": {"max_length": 500}}
    shown_when = {
        "access=attached": ["address"],
        "access=attached|kubernetes": ["headers", "ca_pem", "live_token"],
        "access=managed|ssh|docker": ["launch", "settings", "serve_at"],
        "access=managed|ssh|docker|kubernetes": ["declarations", "start_timeout_s", "may_restart"],
        "access=ssh|docker": _FIELDS_BY_PART["ssh"],
        "access=docker": _FIELDS_BY_PART["docker"],
        "access=kubernetes": _FIELDS_BY_PART["kubernetes"],
    }

    access = forms.ChoiceField(
        label="Kind",
        widget=forms.RadioSelect,
        choices=[
            ("attached", "Attached: a running server. Only the load can be tuned, and live knobs if allowed."),
            ("managed", "Managed: tailtuner launches it on the worker's machine, and can restart it with new knobs."),
            ("ssh", "Managed over SSH: the same, on another machine."),
            ("docker", "Managed in Docker: the same, in a container, on the worker's machine or over SSH."),
            ("kubernetes", "Managed on Kubernetes: tailtuner changes the arguments of a Deployment."),
        ],
    )
    engine = field_for(PLAIN_OPTIONS["engine"])
    forget_secrets = forms.BooleanField(label="Remove the stored keys and headers", required=False)

    class Meta:
        model = Target
        fields = ["name", *PLAIN_OPTIONS]
        widgets = {"ca_pem": text_area(3), "intended_use": _NOTES, "limits": _NOTES}
        help_texts = {name: option.hint for name, option in PLAIN_OPTIONS.items()}
        help_texts["queue"] = "Its jobs run on the workers that serve this queue. Blank: the default ones."

    def clean_engine(self) -> str:
        return self.cleaned_data["engine"] or PLAIN_OPTIONS["engine"].default

    def __init__(self, *args: Any, is_admin: bool, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._is_admin, target = is_admin, self.instance
        self.initial = {
            **self.initial,
            **launcher_values(target.spec.launcher),
            **{name: getattr(target.spec, name) for name in SIZE_OPTIONS},
            "access": _kind_of(target.spec.launcher) if target.command else "attached",
            "address": target.url,
            "declarations": "\n".join(target.declared_knobs),
            "launch": str(target.spec.command or ""),
            "settings": settings_as_typed(target.knobs),
        }
        if not is_admin:
            self.fields["launch"].widget.attrs["readonly"] = True
            self.fields["launch"].help_text = "Only an admin may set a launch command."
            self.fields["address"].help_text += ". Only an admin may give it a key."
            for name in ("declarations", *(("address", "queue", "ca_pem") if target.is_privileged else ())):
                self.fields[name].widget.attrs["readonly"] = True
            self.fields["live_rollouts"].disabled = self.fields["live_studies"].disabled = True
            for name in ("api_key", "headers", "live_token", *_LAUNCHER):
                del self.fields[name]
        if not (is_admin and target.has_credentials):
            del self.fields["forget_secrets"]

    def _post_clean(self) -> None:
        super()._post_clean()  # type: ignore[misc]
        if self.errors:
            return
        data = self.cleaned_data
        kind = data["access"]
        managed, has_command = kind != "attached", kind not in ("attached", "kubernetes")
        if not self._is_admin and managed and kind != _kind_of(self.instance.spec.launcher):
            return self.add_error("access", "Only an admin may set or remove a launcher. Ask one.")
        needed = {"address": not managed, "launch": has_command, kind: kind in self.fields}
        if lacking := next((name for name, is_needed in needed.items() if is_needed and not data[name]), None):
            return self.add_error(lacking, "This field is required.")
        with reporting_bad_input(self, default_field="settings" if has_command else ""):
            services.apply_request(self.instance, TargetRequest.of(self.option_values()))
            services.check_edit(self.instance)

    def option_values(self) -> dict[str, Any]:
        """A blank clears its option, except that a stored secret stays until it is removed."""
        data, kind = self.cleaned_data, self.cleaned_data["access"]
        has_command = self.is_shown("launch")
        following = set(SIZE_OPTIONS) - set(self.changed_data)  # Left as they were, they follow the parallelism.
        values: dict[str, Any] = {name: data[name] for name in PLAIN_OPTIONS if name not in following} | {
            "url": data["address"] if kind == "attached" else "",
            "launch": data["launch"] if has_command else "",
            "declared_knobs": data["declarations"].splitlines() if kind != "attached" else [],
        }
        if kind == "kubernetes":
            values["serve_at"] = ""
        else:
            values["knobs"] = parse_settings(data["settings"]) if has_command else {}
        return values | (self._admins_values() if self._is_admin else {})

    def _admins_values(self) -> dict[str, Any]:
        data = self.cleaned_data
        parts = [part for part in _PARTS_BY_KIND.get(data["access"], []) if data[part]]
        place = {name: data[name] for part in parts for name in _FIELDS_BY_PART[part]}
        place |= {name: None for name in ("docker_gpus", "gitops") if not place.get(name)}
        secrets = {name: place.get(name, "") for name in ("ssh_key", "kubeconfig")}
        secrets |= {
            "api_key": data["api_key"],
            "headers": data["headers"].splitlines(),
            "live_token": data["live_token"],
        }
        changed = {name: value for name, value in secrets.items() if value or data.get("forget_secrets")}
        return changed | {"launcher": launcher_from(place)}


TargetForm.lend_names("the target's ")


class NewTargetForm(NewRowForm):
    """A running server. If a target has its URL already, that one is used."""

    noun = "target"
    sections = (("", ["url", "api_key", "targets/_other_kinds.html"]),)
    flag_labels = {"--url": "URL", "--api-key": "API key"}

    url = forms.CharField(label="URL", max_length=500, help_text="Of a running server, such as http://gpu-host:8000")
    api_key = field_for(options_of(TargetRequest)["api_key"], help_text="If it needs one. Stored encrypted.")

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if not current_actor().is_admin:
            del self.fields["api_key"]

    def clean(self) -> None:
        if not self.errors:
            with reporting_bad_input(self, default_field="url"):
                self.instance = services.target_at(**self.cleaned_data)


def _kind_of(launcher: LauncherSettings) -> str:
    return next((kind for kind in ("kubernetes", "docker", "ssh") if getattr(launcher, kind)), "managed")


def settings_as_typed(knobs: Knobs) -> str:
    """Numbers are not rounded, or saving the form would change them."""
    texts = {name: repr(value) if isinstance(value, float) else format_value(value) for name, value in knobs.items()}
    return " ".join(f"{name}={text}" for name, text in texts.items())


def parse_settings(text: str) -> dict[str, str]:
    """They are separated by spaces or commas, which a declared knob's value may hold too."""
    words = filter(None, re.split(r"[,\s]+(?=[\w-]+=|$)", text))
    return dict(split_assignment(each, example="max_num_seqs=64") for each in words)
