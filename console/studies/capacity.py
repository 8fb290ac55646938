"""One form for "how much traffic can this server take?": an ordinary study of the rate of open arrivals."""

from typing import Any
from urllib.parse import urlsplit

from django import forms
from django.db import transaction

from benchmarks.endpoint import normalise_url
from benchmarks.slo import parse_slo
from benchmarks.workloads.spec import DEFAULT_DURATION_S, Load, Workload
from console.accounts.roles import current_actor
from console.core.forms import DurationField, ParsedField, SectionedForm
from console.runs.requests import fresh_seed
from console.studies.models import Study
from console.studies.services import start_study
from console.targets.models import Target
from console.targets.services import set_access
from tuner.planning import SearchSpec
from tuner.space import Dimension

_RATES = Dimension(name="rate", low=0.05, high=2000.0)
_FIRST_RATE_RPS = 2.0


class CapacityForm(SectionedForm):
    sections = (("", ["url", "api_key", "slo"]), ("Its requests", ["prompt_tokens", "output_tokens", "budget"]))

    url = ParsedField(
        normalise_url,
        label="URL",
        max_length=500,
        help_text="Such as http://gpu-host:8000. It is loaded past its limit, so its users will notice.",
    )
    api_key = forms.CharField(
        label="API key", required=False, widget=forms.PasswordInput(attrs={"autocomplete": "new-password"})
    )
    slo = ParsedField(
        lambda text: parse_slo([text]), label="SLO", initial="e2e:p99<=2s", help_text="Or several, with commas."
    )
    prompt_tokens = forms.CharField(
        initial=Workload().prompt_tokens, help_text="256, 64..512 or lognormal:MEDIAN,LONGEST"
    )
    output_tokens = forms.CharField(
        initial=Workload().output_tokens, help_text="The answer holds for these lengths only."
    )
    budget = DurationField(initial="10m", help_text="The most time that the search takes.")

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if not current_actor().is_admin:
            del self.fields["api_key"]

    @transaction.atomic
    def start(self, created_by: str) -> Study:
        data = self.cleaned_data
        return start_study(
            SearchSpec(space=(_RATES,), start={"rate": _FIRST_RATE_RPS}, budget_s=data["budget"], length_is_free=True),
            target=_target_at(data["url"], data.get("api_key")),
            slo=data["slo"],
            workload=Workload(**self.given("prompt_tokens", "output_tokens")),
            load=Load(duration_s=DEFAULT_DURATION_S, seed=fresh_seed()),
            created_by=created_by,
        )


def _target_at(url: str, api_key: str | None) -> Target:
    """The stored one, or a new one that is named after its host."""
    if not (target := Target.objects.filter(url=url).first()):
        host = urlsplit(url).netloc[:90]
        names = (host if number == 1 else f"{host} ({number})" for number in range(1, 10**6))
        target = Target(name=next(name for name in names if not Target.objects.filter(name=name).exists()))
    if api_key or not target.pk:
        set_access(target, url=url, api_key=api_key or None, may_set_command=current_actor().is_admin)
        target.save()
    return target
