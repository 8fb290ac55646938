import json
from typing import Any

from django import forms

from benchmarks.errors import BadInput
from benchmarks.slo import PRESETS, parse_slo
from console.core.forms import SectionedForm, text_area
from console.core.start_forms import NewRowForm, StoredChoiceField
from console.slos.models import StoredSlo


class SloForm(SectionedForm, forms.ModelForm):
    preset = forms.ChoiceField(
        required=False,
        choices=[("", "None"), *((name, f"{name} ({', '.join(specs.split())})") for name, specs in PRESETS.items())],
        widget=forms.Select({"data-fills": json.dumps({name: {"objectives": each} for name, each in PRESETS.items()})}),
        help_text="Fills in the limits of MLPerf Inference.",
    )
    objectives = forms.CharField(
        widget=text_area(3),
        initial="e2e:p99<=2s",
        max_length=2000,
        help_text="One a line; all must hold. The metrics are ttft (first token), tpot (a reply's mean time per later "
        "token), itl (every gap between tokens), max_itl (a reply's longest gap), e2e (last token) and e2e_per_token. "
        "Examples: ttft:p95<=300ms, or e2e:p99<=5s@1..256 for replies of up to 256 tokens.",
    )

    class Meta:
        model = StoredSlo
        fields = ["name", "preset", "objectives"]

    def clean_objectives(self) -> str:
        try:
            slo = parse_slo([self.cleaned_data["objectives"]])
        except BadInput as error:
            raise forms.ValidationError(str(error)) from None
        if not slo:
            raise forms.ValidationError("Give at least one objective, such as e2e:p99<=2s.")
        return "\n".join(map(str, slo))


class NewSloForm(NewRowForm, SloForm):
    noun = "SLO"
    sections = (("", ["objectives", "preset", "name"]),)

    name = forms.CharField(label="Name of the SLO", max_length=100, required=False, help_text="Optional.")

    def __init__(self, data: Any, files: Any, *, prefix: str, initial: dict[str, Any]) -> None:
        """It starts with limits that hold for replies of any length."""
        super().__init__(data, prefix=prefix, initial={"objectives": PRESETS["mlperf-8b-server"]} | initial)


class SloField(StoredChoiceField):
    """Shows each SLO with its objectives."""

    def __init__(self, **options: Any) -> None:
        super().__init__(StoredSlo.objects.all(), new=NewSloForm, label="SLO", **options)

    def label_from_instance(self, obj: Any) -> str:
        return f"{obj.name} ({', '.join(obj.objectives.split())})"
