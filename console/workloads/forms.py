import json
from typing import Any, ClassVar

import msgspec
from django import forms

from benchmarks.errors import BadInput, blaming
from benchmarks.files.options import ReadOptions
from benchmarks.options import options_of
from benchmarks.workloads.presets import PRESETS
from benchmarks.workloads.spec import Workload
from console.core.forms import OptionsForm, reporting_bad_input, text_area
from console.workloads.models import StoredWorkload
from console.workloads.services import check_already_read, store_file, with_data

LENGTH_FIELDS = ("prompt_tokens", "output_tokens", "shared_prefix_tokens", "turns", "think_time")


class ReadingForm(OptionsForm):
    """Settles what an uploaded file leaves ambiguous."""

    request_class: ClassVar[Any] = ReadOptions
    field_changes = {
        name: {"blank": [("", "Work it out from the file")]}
        for name, option in options_of(ReadOptions).items()
        if option.choices
    }

    def read_options(self) -> ReadOptions:
        return ReadOptions(**self.given(*options_of(ReadOptions)))


class WorkloadForm(ReadingForm, forms.ModelForm):
    sections = (("", ["name", "source", "upload", "preset", *options_of(Workload)]),)
    shown_when = {
        "source=synthetic": ["preset", "prompt_tokens", "shared_prefix_tokens"],
        "source=synthetic|prompts": ["output_tokens"],
        "source=trace|prompts": ["upload", *options_of(ReadOptions)],
        "source=trace": ["scale_to_tokens"],
    }

    source = forms.ChoiceField(
        label="Requests",
        widget=forms.RadioSelect,
        choices=[
            ("synthetic", "Synthetic: random words, with the lengths that you give."),
            (
                "prompts",
                "Your own prompts: OpenAI requests or batches, ShareGPT, Alpaca, a table, Langfuse or LiteLLM logs, "
                "or text with one a line.",
            ),
            (
                "trace",
                "A trace: Azure, BurstGPT, Mooncake, Weka, AIPerf, Langfuse, LiteLLM, "
                "or any table with a time and two token counts.",
            ),
        ],
    )
    upload = forms.FileField(
        label="File",
        required=False,
        help_text="JSON, CSV, Parquet or text; it may be gzipped. Blank keeps the stored file.",
    )
    preset = forms.ChoiceField(
        required=False, choices=[("", "None"), *((name, name) for name in PRESETS)], help_text="Fills in the lengths."
    )

    class Meta:
        model = StoredWorkload
        fields = ["name", *options_of(Workload)]
        widgets = {"extra_body": text_area(2)}
        help_texts = {name: option.hint for name, option in options_of(Workload).items()} | {
            "prompt_tokens": "A count (256), a range (64..512), or lognormal:MEDIAN,LONGEST. "
            "The chat template counts towards it. A later turn adds this many, less the shared prefix.",
            "output_tokens": "Written the same way. Synthetic replies have exactly this many; replies to your own "
            "prompts, at most.",
            "shared_prefix_tokens": "The start that all of a run's prompts share, such as a system prompt. "
            "At 0, no prompt hits the prefix cache.",
        }

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.initial["source"] = self.instance.file["kind"] if self.instance.file else "synthetic"
        fills = {name: {field: getattr(each, field) for field in LENGTH_FIELDS} for name, each in PRESETS.items()}
        self.fields["preset"].widget.attrs["data-fills"] = json.dumps(fills)

    def _post_clean(self) -> None:
        super()._post_clean()  # type: ignore[misc]
        if not self.errors:
            with reporting_bad_input(self):
                with blaming("upload"):
                    self._set_file()
                with_data(self.instance.workload).check()

    def _set_file(self) -> None:
        source, upload = self.cleaned_data["source"], self.cleaned_data["upload"]
        if source != "trace":
            self.instance.scale_to_tokens = None
        if source == "synthetic":
            self.instance.file = None
            return
        self.instance.shared_prefix_tokens = 0
        if upload:
            file, _, _ = store_file(upload.file, name=upload.name, expect=source, options=self.read_options())
            self.instance.file = msgspec.to_builtins(file)
        elif source != self.initial["source"]:
            raise BadInput("Choose the file to read.")
        else:
            check_already_read(self.instance.workload.file, self.read_options(), remedy="Choose the file again.")
