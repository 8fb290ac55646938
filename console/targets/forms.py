import re
from typing import Any

from django import forms

from benchmarks.engines.catalog import ENGINES
from benchmarks.engines.knobs import Knobs, format_value
from benchmarks.power.spec import shown_power_url
from console.core.forms import SectionedForm, reporting_bad_input, text_area
from console.targets import services
from console.targets.launcher_fields import LAUNCHER_NAMES, NAMES_BY_PART, flat_values
from console.targets.launcher_form import CREDENTIALS, LauncherFields, kind_of, launcher_access
from console.targets.models import Target
from console.targets.services import check_edit

_NOTES = forms.Textarea(attrs={"rows": 3})


class TargetForm(SectionedForm, LauncherFields, forms.ModelForm):
    sections = (
        ("", ["name", "access"]),
        (
            "Server",
            [
                "address",
                *LauncherFields.base_fields,
                "launch",
                "engine",
                "settings",
                "api_key",
                "forget_secrets",
                "model",
            ],
        ),
        ("Hardware", ["gpu_model", "gpu_count", "price_per_hour"]),
        ("Energy", ["power_url", "power_gpus", "idle_s", "grid_g_per_kwh", "pue"]),
    )
    optional_sections = (("For factsheets", ["model_revision", "intended_use", "limits"]),)
    advanced = ["serve_at", "may_restart", "declarations", "headers", "ca_pem", "start_timeout_s", "queue", "gpu_set"]
    field_aliases = {"url": "address", "command": "launch", "declared_knobs": "declarations"}
    shown_when = {
        "access=attached": ["address"],
        "access=attached|kubernetes": ["headers", "ca_pem"],
        "access=managed|ssh|docker": ["launch", "settings", "serve_at"],
        "access=managed|ssh|docker|kubernetes": ["declarations", "start_timeout_s", "may_restart"],
        "access=ssh|docker": [*NAMES_BY_PART["ssh"], "ssh_key"],
        "access=docker": NAMES_BY_PART["docker"],
        "access=kubernetes": [*NAMES_BY_PART["kubernetes"], "kubeconfig"],
    }

    access = forms.ChoiceField(
        label="Kind",
        widget=forms.RadioSelect,
        choices=[
            ("attached", "Attached: a running server. Only the load can be tuned."),
            ("managed", "Managed: tailtuner launches it on the worker's machine, and can restart it with new knobs."),
            ("ssh", "Managed over SSH: the same, on another machine."),
            ("docker", "Managed in Docker: the same, in a container, on the worker's machine or over SSH."),
            ("kubernetes", "Managed on Kubernetes: tailtuner changes the arguments of a Deployment."),
        ],
    )
    address = forms.CharField(label="URL", required=False, max_length=500, help_text="Such as http://gpu-host:8000")
    launch = forms.CharField(
        label="Launch command",
        required=False,
        widget=text_area(3),
        help_text="Such as: vllm serve meta-llama/Llama-3.1-8B-Instruct --max-model-len 8192. No shell runs it. "
        "NAME=value before the program sets a variable. Keys and tokens in it are stored encrypted.",
    )
    engine = forms.TypedChoiceField(
        choices=[(name, name) for name in ENGINES],
        required=False,
        empty_value="vllm",
        help_text="Decides its knobs' flags, and the metrics that monitoring reads. Any other server works as vllm.",
    )
    settings = forms.CharField(
        label="Settings in force", required=False, help_text="Optional knobs on top of the command: max_num_seqs=64"
    )
    api_key = forms.CharField(
        label="API key",
        required=False,
        widget=forms.PasswordInput(attrs={"autocomplete": "new-password"}),
        help_text="Stored encrypted and never shown. Blank keeps the stored key, unless the URL changes.",
    )
    declarations = forms.CharField(
        label="Declared knobs",
        required=False,
        widget=text_area(2),
        help_text="More things to tune, one a line: block_size=--block-size, backend=env:VLLM_ATTENTION_BACKEND, or "
        "eager=--enforce-eager switch. Add changes-output to one that can change what the model says. Admins only.",
    )
    forget_secrets = forms.BooleanField(label="Remove the stored keys and headers", required=False)
    headers = forms.CharField(
        label="Extra headers",
        required=False,
        widget=text_area(2),
        help_text="One 'Name: value' a line. Stored like the key.",
    )

    class Meta:
        model = Target
        fields = [
            "name",
            "model",
            "engine",
            "gpu_model",
            "gpu_count",
            "price_per_hour",
            "power_url",
            "power_gpus",
            "idle_s",
            "ca_pem",
            "start_timeout_s",
            "queue",
            "gpu_set",
            "serve_at",
            "may_restart",
            "grid_g_per_kwh",
            "pue",
            "model_revision",
            "intended_use",
            "limits",
        ]
        widgets = {"ca_pem": text_area(3), "intended_use": _NOTES, "limits": _NOTES}
        help_texts = {
            "model": "Blank takes the first model that the server lists.",
            "price_per_hour": "For all of its GPUs together, in your currency.",
            "power_url": "A dcgm-exporter (http://gpu-host:9400), Triton's metrics, or nvml for the worker's own GPUs. "
            "Blank tries nvml for a server that the worker runs itself, and meters no other.",
            "idle_s": "A pause after each benchmark, such as 10. Blank: idle power is not measured.",
            "power_gpus": "UUIDs or indexes, separated by commas. Blank counts all that the meter shows.",
            "ca_pem": "PEM text, for HTTPS with a private CA.",
            "queue": "Its jobs run on workers started with this --queue. Blank: the default ones.",
            "serve_at": "After a rollout, such as 0.0.0.0:8000. Blank: a free port on loopback, which it then keeps.",
            "may_restart": "For a staging target. Each restart is an outage.",
            "gpu_set": "Targets that give the same name share GPUs, so their runs take turns.",
            "grid_g_per_kwh": "Of the grid where it runs, without offsets. Without it, there is no carbon figure.",
            "pue": "The building's power over its computers', such as 1.2. Blank adds nothing for cooling.",
            "model_revision": "Such as the commit of the weights.",
            "intended_use": "What this deployment is for. Up to 4,000 characters.",
            "limits": "What it should not be relied on for. Up to 4,000 characters.",
        }

    def __init__(self, *args: Any, is_admin: bool, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._is_admin, target = is_admin, self.instance
        self.initial = {
            **self.initial,
            **flat_values(target.spec.launcher),
            "access": kind_of(target.spec.launcher) if target.command else "attached",
            "address": target.url,
            "declarations": "\n".join(target.declared_knobs),
            "launch": str(target.spec.command or ""),
            "power_url": shown_power_url(target.power_url),
            "settings": _as_typed(target.knobs),
        }
        if not is_admin:
            self.fields["launch"].widget.attrs["readonly"] = True
            self.fields["launch"].help_text = "Only an admin may set a launch command."
            self.fields["address"].help_text += ". Only an admin may give it a key."
            for name in ("declarations", *(("address", "queue", "ca_pem") if target.is_privileged else ())):
                self.fields[name].widget.attrs["readonly"] = True
            for name in ("api_key", "headers", *LAUNCHER_NAMES, *CREDENTIALS):
                del self.fields[name]
        if not (is_admin and target.sealed_secrets):
            del self.fields["forget_secrets"]

    def _post_clean(self) -> None:
        super()._post_clean()  # type: ignore[misc]
        if self.errors:
            return
        data = self.cleaned_data
        kind, forget = data["access"], data.get("forget_secrets")
        managed, has_command = kind != "attached", kind not in ("attached", "kubernetes")
        if not self._is_admin and managed and kind != kind_of(self.instance.spec.launcher):
            return self.add_error("access", "Only an admin may set or remove a launcher. Ask one.")
        needed = {"address": not managed, "launch": has_command, kind: kind in self.fields}
        if lacking := next((name for name, is_needed in needed.items() if is_needed and not data[name]), None):
            return self.add_error(lacking, "This field is required.")
        typed_settings = _assignments(data["settings"]) if has_command else []
        if kind == "kubernetes":
            self.instance.serve_at = ""
        with reporting_bad_input(self, default_field="settings" if has_command else ""):
            services.set_access(
                self.instance,
                url="" if managed else data["address"],
                command=data["launch"] if has_command else "",
                api_key=data.get("api_key") or ("" if forget else None),
                headers=data.get("headers", "").splitlines() or ([] if forget else None),
                settings=None if kind == "kubernetes" else typed_settings,
                declarations=data["declarations"].splitlines() if managed else [],
                may_set_command=self._is_admin,
                **(launcher_access(data) if self._is_admin else {}),
            )
            services.check_figures(self.instance)
            check_edit(self.instance)


def _as_typed(knobs: Knobs) -> str:
    """Numbers are not rounded, or saving the form would change them."""
    texts = {name: repr(value) if isinstance(value, float) else format_value(value) for name, value in knobs.items()}
    return " ".join(f"{name}={text}" for name, text in texts.items())


def _assignments(text: str) -> list[str]:
    """They are separated by spaces or commas, which a declared knob's value may hold too."""
    return list(filter(None, re.split(r"[,\s]+(?=[\w-]+=|$)", text)))
