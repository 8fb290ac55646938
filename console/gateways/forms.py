from typing import Any

from django import forms
from django.db import transaction

from benchmarks.options import options_of
from console.core.forms import DurationField, OptionsForm, ParsedField, reporting_bad_input, text_area
from console.core.start_forms import StartForm
from console.gateways import services
from console.gateways.models import Gateway, Preview, Shift
from console.gateways.previews import start_preview
from console.gateways.requests import PreviewRequest
from console.runs.forms import LoadJobForm
from console.slos.forms import SloField
from console.targets.models import Target
from gateway.cache_settings import CacheSettings
from tuner.policies.settings import format_setting, parse_gateway_policies


def _targets(**options: Any) -> forms.ModelMultipleChoiceField:
    return forms.ModelMultipleChoiceField(Target.objects.all(), widget=forms.CheckboxSelectMultiple, **options)


class GatewayForm(StartForm, forms.ModelForm):
    sections = (("", ["name", "replicas", "stored_slo", "chosen", "staging"]),)
    optional_sections = (("Fallback", ["fallbacks"]),)
    advanced = ["instance_count"]
    field_aliases = {"instances": "instance_count"}
    flag_labels = {"--caller-key": "Make a key", "--limit": "Policies"}

    stored_slo = SloField(required=False, empty_label="---------", initial=None)
    replicas = _targets(help_text="Targets that serve the same model.")
    fallbacks = _targets(required=False, help_text="For the policies spill and degrade_above.")
    chosen = ParsedField(
        lambda text: parse_gateway_policies(filter(str.strip, text.splitlines())),
        label="Policies",
        required=False,
        widget=text_area(4),
        help_text="One NAME=VALUE a line, as in a what-if; limit=48 holds a tuned concurrency. With an SLO alone, it "
        "finds the limit by itself. With several replicas it hedges and retries, which hedge=off and retries=0 end.",
    )

    class Meta:
        model = Gateway
        fields = ["name", "stored_slo", "staging", "instance_count"]
        labels = {"staging": "Staging target", "instance_count": "Instances"}
        help_texts = {
            "staging": 'Where "Tune for yesterday\'s traffic" runs its study.',
            "instance_count": "Behind your load balancer. Each takes its part of a fixed limit.",
        }

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if (gateway := self.instance).pk:
            self.initial.update(replicas=gateway.targets(), fallbacks=gateway.targets(fallback=True))
            self.initial["chosen"] = "\n".join(
                f"{name}={format_setting(value)}" for name, value in gateway.policies.items()
            )
            if gateway.objectives and not gateway.stored_slo:
                self.fields["stored_slo"].help_text = f"Blank keeps its own: {', '.join(map(str, gateway.slo))}."

    def save(self, commit: bool = True) -> Gateway:
        with self.saving_new_rows(), transaction.atomic():
            gateway = super().save()
            services.set_members(gateway, self.cleaned_data["replicas"])
            services.set_members(gateway, self.cleaned_data["fallbacks"], fallback=True)
        return gateway

    def _post_clean(self) -> None:
        super()._post_clean()  # type: ignore[misc]
        if not self.errors:
            gateway, data = self.instance, self.cleaned_data
            gateway.policies = data["chosen"] or {}
            if gateway.stored_slo or self.initial.get("stored_slo"):  # Otherwise any objectives are its own.
                gateway.objectives = gateway.stored_slo.objectives if gateway.stored_slo else ""
            with reporting_bad_input(self):
                services.check_gateway(gateway, data["replicas"], data["fallbacks"])


class CacheForm(OptionsForm):
    request_class, is_edit = CacheSettings, True
    sections = (("", list(options_of(CacheSettings))),)
    shown_when = {"match=semantic": list(options_of(CacheSettings))[3:]}
    field_changes = {"embeddings_key": {"help_text": "Blank keeps the stored key, unless the URL changes."}}

    def __init__(self, gateway: Gateway, *args: Any, initial: dict[str, Any]) -> None:
        shown = {name: f"{value}s" if name.endswith("_s") else value for name, value in gateway.cache.items()}
        super().__init__(*args, initial=shown)
        self._gateway = gateway

    def start(self, created_by: str) -> Gateway:
        return services.save_cache(self._gateway, self.option_values())


class PreviewForm(LoadJobForm):
    request_class, slo = PreviewRequest, None  # type: ignore[assignment]
    sections = (("", ["target", "workload", "rate_rps", "requests"]), ("Cache", list(options_of(CacheSettings))))
    shown_when = CacheForm.shown_when
    new_initial = {"workload": {"source": "prompts", "output_tokens": "256"}}
    field_changes = {"match": {"initial": "exact"}, "requests": {"help_text": "Blank sends all its prompts."}}

    def submit(self, created_by: str) -> Preview:
        request = PreviewRequest.of(OptionsForm.option_values(self))
        return start_preview(request, target=self.cleaned_data["target"], created_by=created_by)


class CallerKeyForm(forms.Form):
    name = forms.CharField(max_length=100)
    cohort = forms.CharField(max_length=100, required=False)


class ShiftForm(StartForm):
    gateway = forms.ModelChoiceField(Gateway.objects.all())
    targets = _targets(label="New replicas", help_text="They must be serving, and able to carry all of the traffic.")
    percents = ParsedField(
        services.parse_percents,
        label="Steps",
        initial=services.DEFAULT_PERCENTS,
        help_text="The new replicas' share of the traffic, in percent. A last step at 100 must prove the SLO.",
    )
    step_s = DurationField(
        label="Duration of a step",
        initial=f"{services.DEFAULT_STEP_S / 60:g}m",
        help_text="Up to four times as long, while the evidence is too little.",
    )

    def submit(self, created_by: str) -> Shift:
        data = self.cleaned_data
        steps = {"percents": data["percents"], "step_s": data["step_s"]}
        return services.start_shift(data["gateway"], list(data["targets"]), **steps, created_by=created_by)
