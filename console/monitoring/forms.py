from typing import Any

from django import forms
from django.http import QueryDict

from benchmarks.errors import BadInput
from benchmarks.monitoring.histograms import can_show
from benchmarks.units import MINUTE_S, format_span
from benchmarks.workloads.spec import Workload
from console.core.forms import SectionedForm, secret_input, text_area
from console.monitoring import services
from console.monitoring.models import Monitor, Source
from console.rollouts import proposals
from console.rollouts.knob_panel import live_knobs
from console.rollouts.models import Watch
from console.rollouts.services import DEFAULT_WATCH_S
from console.slos.forms import SloField
from console.slos.models import slo_named, stored_slo_alone
from console.targets.live_changes import last_state, why_restart
from console.targets.models import Target

_USUAL_SLO = "e2e:p99<=2s"


def _optional(label: str, help_text: str, widget: forms.Widget | None = None) -> forms.CharField:
    return forms.CharField(label=label, help_text=help_text, widget=widget, required=False)


class PrometheusRuleForm(SectionedForm):
    label = _optional("Labels", "Those that your Prometheus's ruleSelector asks for, such as release=monitoring.")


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


class WatchForm(SectionedForm):
    """The least that a monitor needs."""

    slo = forms.CharField(label="SLO", help_text="Such as ttft:p99<=500ms, e2e:p99<=10s, or a stored SLO's name.")

    def __init__(self, data: QueryDict | None, *, target: Target) -> None:
        latest = target.run_set.values_list("slo_specs", flat=True).first()
        super().__init__(data, initial={"slo": ", ".join(latest or [_USUAL_SLO])})
        self.target = target

    def save(self, *, by: str) -> None:
        given = [self.cleaned_data["slo"]]
        services.save_monitor(self.target, slo=stored_slo_alone(given) or list(map(str, slo_named(given))))


class KnobForm(SectionedForm):
    """Proposes one live change, guarded by the monitor's SLO on real traffic."""

    field_aliases = {"changes": "value"}

    knob = forms.ChoiceField()
    value = forms.IntegerField(label="New value")
    duration_s = forms.TypedChoiceField(
        label="Watch for",
        coerce=float,
        initial=round(DEFAULT_WATCH_S),
        choices=[(minutes * MINUTE_S, format_span(minutes * MINUTE_S)) for minutes in (1, 2, 10, 30)],
    )

    def __init__(self, data: QueryDict | None, *, monitor: Monitor) -> None:
        super().__init__(data)
        self.target, self.guard = monitor.target, tuple(filter(can_show, monitor.slo))
        self.fields["knob"] = forms.ChoiceField(choices=[(each.name, each.name) for each in live_knobs(self.target)])

    def save(self, *, by: str) -> None:
        target, knob, value = self.target, self.cleaned_data["knob"], self.cleaned_data["value"]
        if not self.guard:
            raise BadInput(
                "The server's metrics cannot judge this SLO. Use “Roll out other settings”, with synthetic load."
            )
        if why := why_restart(target, target.server, target.knobs | {knob: value}):  # A rollout would restart it.
            raise BadInput(why, field="value")
        if value == last_state(target.server).lasting.get(knob):
            raise BadInput(f"{knob} is {value:,} already. Give another value.", field="value")
        load = proposals.traffic_watch(self.cleaned_data["duration_s"])
        proposals.propose(
            target=target,
            changes={knob: value},
            slo=self.guard,
            workload=Workload(),
            load=load,
            watch=Watch.TRAFFIC,
            created_by=by,
        )
