from typing import Any

import msgspec
from django import forms

from benchmarks.workloads.spec import Load
from console.choices.models import Choice
from console.choices.requests import ChoiceRequest, Terms
from console.choices.services import resolve_choice, start_choice
from console.core.forms import as_duration
from console.runs.forms import LoadJobForm
from console.runs.prefills import Values, like_load
from console.targets.models import Target

_VARIED = {
    "image": ("Images", "Of a target in Docker, such as vllm/vllm-openai:TAG. Admins only."),
    "precision": ("Precisions", "A dtype or a quantisation, such as float16 or fp8."),
    "kv_cache_dtype": ("KV cache dtypes", "Such as fp8."),
    "tensor_parallel_size": ("Tensor parallel sizes", "Such as 1,2."),
    "data_parallel_size": ("Data parallel sizes", ""),
    "pipeline_parallel_size": ("Pipeline parallel sizes", ""),
    "drafter": ("Drafters", "none, ngram, mtp, or METHOD:MODEL such as eagle3:ORG/MODEL."),
}


class ChoiceForm(LoadJobForm):
    request_class = ChoiceRequest
    omits = (*(name for name in LoadJobForm.omits if name != "may_restart"), "targets", "vary")
    sections = (
        ("", ["target", "workload", "slo", "rate_rps", "spare", "budget"]),
        ("Candidates: other targets", ["others"]),
        ("Candidates: the reference with each mix of these", [*_VARIED, "may_restart"]),
    )
    field_names = {"budget_s": "budget"}
    flag_labels = {"--vary": "Candidates"}
    field_aliases = {"targets": "others", "vary": ""} | {f"vary.{name}": name for name in _VARIED}
    field_changes = {
        "rate_rps": {"label": "Traffic to plan for (req/s)", "initial": None, "help_text": "Blank: by cost per token."},
        "concurrency": {"initial": None, "help_text": "Compares them in a closed loop, from this many users."},
        "speed": {"help_text": "Of the think times of sessions."},
        "duration_s": {"label": "Duration of a trial", "initial": None, "help_text": "Blank: the search chooses."},
        "warmup_s": {"initial": None, "help_text": "Blank: the search chooses."},
    }

    others = forms.ModelMultipleChoiceField(
        Target.objects.all(), label="Compare it with", required=False, widget=forms.CheckboxSelectMultiple
    )

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.fields["target"].label, self.fields["target"].help_text = "Reference target", "What you serve with today."
        earlier = vary if type(vary := self.initial.get("vary")) is dict else {}  # It may have varied any knob.
        self._varied = {name: (name, "") for name in earlier} | _VARIED
        self.advanced = [*(name for name in earlier if name not in _VARIED), *self.advanced]
        for name, (label, hint) in self._varied.items():
            self.fields[name] = forms.CharField(label=label, help_text=hint, required=False, max_length=2000)

    @staticmethod
    def like(terms: Terms, load: Load) -> Values:
        """The initial values that ask for an earlier choice again."""
        values = like_load(load) | msgspec.structs.asdict(terms) | terms.vary | {"budget": as_duration(terms.budget_s)}
        others = Target.objects.filter(name__in=terms.targets[1:]).values_list("pk", flat=True)
        return values | {"others": list(others), "warmup_s": as_duration(load.warmup_s or None)}

    def job_values(self) -> dict[str, Any]:
        targets = dict.fromkeys(each.name for each in [self.cleaned_data["target"], *self.cleaned_data["others"]])
        candidates = {"targets": tuple(targets), "vary": self.given(*self._varied)}
        return resolve_choice(ChoiceRequest.of(self.option_values() | candidates))

    def submit(self, created_by: str) -> Choice:
        return start_choice(**self.job_values(), created_by=created_by)


ChoiceForm.lend_names()
