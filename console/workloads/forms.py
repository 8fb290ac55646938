import json
from contextlib import suppress
from functools import partial
from typing import Any, ClassVar

import msgspec
from django import forms
from django.core import signing
from django.utils.text import capfirst

from benchmarks.errors import BadInput, blaming
from benchmarks.files.options import ReadOptions
from benchmarks.options import options_of
from benchmarks.workloads.presets import PRESETS
from benchmarks.workloads.spec import Workload
from console.core.forms import OptionsForm, reporting_bad_input, text_area
from console.core.start_forms import NewRowForm, StoredChoiceField
from console.workloads.models import StoredFile, StoredWorkload
from console.workloads.services import check_already_read, reading_notes, store_file, with_data

LENGTH_FIELDS = ("prompt_tokens", "output_tokens", "shared_prefix_tokens", "turns", "think_time")
_LENGTHS = ("prompt_tokens", "output_tokens")
_EVERY_OPTION = options_of(Workload) | options_of(ReadOptions)
_SHORT_HINTS = {
    "upload": "OpenAI requests, ShareGPT or text for prompts; for a trace, a table of times and token counts.",
    "prompt_tokens": "256, 64..512 or lognormal:MEDIAN,LONGEST",
    "output_tokens": "The result holds for these lengths only.",
}
_KEPT_SALT = "tailtuner.workloads.kept"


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
    flag_labels = {"--prompts": "Requests: Your own prompts", "--trace": "Requests: A trace"} | {
        str(option.flag): str(capfirst(StoredWorkload._meta.get_field(name).verbose_name))  # type: ignore[union-attr]
        for name, option in options_of(Workload).items()
    }
    sections: ClassVar[Any] = (("", ["name", "source", "upload", "preset", *options_of(Workload)]),)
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
    upload = forms.FileField(label="File", required=False, help_text="JSON, CSV, Parquet or text; it may be gzipped.")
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
        self._kind = self.instance.file and self.instance.file["kind"]
        self.initial["source"] = self._kind or self.initial.get("source", "synthetic")
        self.fields["upload"].help_text += " Blank keeps the stored file." * bool(self._kind)
        fills = {name: {field: getattr(each, field) for field in LENGTH_FIELDS} for name, each in PRESETS.items()}
        self.fields["preset"].widget.attrs["data-fills"] = json.dumps(fills)

    def _post_clean(self) -> None:
        super()._post_clean()  # type: ignore[misc]
        with reporting_bad_input(self):
            if not self.errors.keys() & {"source", "upload", *options_of(ReadOptions)}:
                with blaming("upload"):
                    self._set_file()
            if not self.errors:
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
        elif source != self._kind:
            raise BadInput("Choose the file to read.")
        else:
            check_already_read(self.instance.workload.file, self.read_options(), remedy="Choose the file again.")


WorkloadForm.lend_names("the workload's ")


class NewWorkloadForm(NewRowForm, WorkloadForm):
    """A page cannot fill a file in, so one that has been read comes back as `kept`."""

    noun = "workload"
    sections = (("", ["source", "preset", "upload", *_LENGTHS]),)
    optional_sections = (
        ("Name, sessions and more", ["name", *(each for each in _EVERY_OPTION if each not in _LENGTHS)]),
    )

    name = forms.CharField(label="Name of the workload", max_length=100, required=False, help_text="Optional.")
    source = forms.ChoiceField(
        label="Requests", choices=[("synthetic", "Synthetic"), ("prompts", "Your own prompts"), ("trace", "A trace")]
    )

    def __init__(self, data: Any, files: Any, *, prefix: str, initial: dict[str, Any]) -> None:
        file = initial.get("file") if data is None else None
        with suppress(signing.BadSignature):
            file = signing.loads((data or {}).get(f"{prefix}-kept", ""), salt=_KEPT_SALT)
        usual = {name: getattr(PRESETS["chat"], name) for name in _LENGTHS}
        super().__init__(data, files, initial=usual | initial, prefix=prefix, instance=StoredWorkload(file=file))
        for name, hint in _SHORT_HINTS.items():
            self.fields[name].help_text = hint

    def kept(self) -> str:
        return signing.dumps(self.instance.file, salt=_KEPT_SALT) if self.instance.file else ""

    def to_give_again(self) -> list[str]:
        return [] if self.instance.file else super().to_give_again()

    def remarks(self) -> list[str]:
        file = self.instance.file or {}
        read = StoredFile.objects.filter(digest=file.get("digest")).values_list("description", flat=True)
        return [f"{file['name']}: {note}" for about in read for note in reading_notes(about)]

    def usual_name(self) -> str:
        row, preset = self.instance, PRESETS.get(self.cleaned_data["preset"])
        if row.file:
            return str(row.file["name"])
        is_preset = preset and all(getattr(row, name) == getattr(preset, name) for name in LENGTH_FIELDS)
        return preset.name if preset and is_preset else f"{row.prompt_tokens} in, {row.output_tokens} out"


WorkloadField = partial(StoredChoiceField, rows=StoredWorkload.objects.all(), new=NewWorkloadForm, label="Traffic")
