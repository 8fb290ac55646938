from typing import Any

from django import forms
from django.http import QueryDict

from console.core.forms import SectionedForm, secret_input, text_area
from console.monitoring import services
from console.monitoring.models import Monitor, Source
from console.slos.forms import SloField
from console.targets.models import Target

_USUAL_SLO = "e2e:p99<=2s"


def _optional(label: str, help_text: str, widget: forms.Widget | None = None) -> forms.CharField:
    return forms.CharField(label=label, help_text=help_text, widget=widget, required=False)


class MonitorForm(SectionedForm):
    sections = (("", ["stored_slo", "source", "slo", "rules", "probe"]),)
    optional_sections = (
        ("Prometheus", ["prometheus_url", "selector", "prometheus_token"]),
        ("Stages", ["stages", "composite"]),
    )
    shown_when = {"stored_slo=": ["slo"]}

    stored_slo = SloField(required=False, empty_label="Objectives of its own")
    source = forms.ChoiceField(label="Read the traffic from", choices=Source.choices)
    slo = _optional(
        "Objectives",
        "One a line, on e2e, ttft, tpot or itl, or with a gateway max_itl. "
        "Each gets an error budget and burn-rate alerts.",
        text_area(2),
    )
    rules = _optional(
        "Plain rules", "One a line, such as: e2e:p95>2s over 5m for 2m page (or ticket, or info).", text_area(2)
    )
    probe = forms.BooleanField(
        label="Send a probe",
        required=False,
        help_text="One request for one token each minute. It notices a server that fails while nobody uses it.",
    )
    prometheus_url = _optional("URL", "As the source, or for outside stages.")
    selector = _optional("The server's labels", 'Such as job="chat".')
    prometheus_token = _optional("Bearer token", "Blank keeps the stored one, unless the URL changes.", secret_input())
    stages = _optional(
        "Budgets",
        "One a line. The server's are queue, prefill and decode: queue<=300ms. An outside one names its "
        'histogram, and perhaps a fan-out: retrieval<=200ms from search_seconds{job="rag"} x4',
        text_area(4),
    )
    composite = _optional("Composite SLO", "For the server and its outside stages: e2e:p99<=3s")

    is_edit = True  # Even with no monitor yet: someone else may make one while the page is open.

    def __init__(self, data: QueryDict | None, *, target: Target) -> None:
        initial: dict[str, Any] = {"slo": _USUAL_SLO}
        if monitor := Monitor.objects.filter(target=target).first():
            texts = {"slo": monitor.objectives, "rules": monitor.rules, "stages": monitor.stages}
            initial = services.settings_of(monitor) | texts | {"stored_slo": monitor.stored_slo_id}
        super().__init__(data, initial=initial)
        self.target, self.monitor = target, monitor

    def add_error(self, field: str | None, error: Any) -> None:
        """The objectives are hidden while a stored SLO is chosen."""
        super().add_error("stored_slo" if field == "slo" and self.data.get("stored_slo") else field, error)

    def save(self) -> Monitor:
        data = self.cleaned_data
        given = {name: data[name] for name in ("source", "probe", "prometheus_url", "selector", "composite")}
        given |= {name: data[name].splitlines() for name in ("rules", "stages")}
        slo, token = data["stored_slo"] or data["slo"].splitlines(), data["prometheus_token"] or None
        return services.save_monitor(self.target, slo=slo, prometheus_token=token, **given)
