from typing import Any

from django import forms
from django.db.models import Q

from benchmarks.errors import BadInput
from console.alerts.models import KINDS, Alert, Format, Receiver, Severity, Silence
from console.alerts.receivers import save_receiver
from console.alerts.services import add_silence
from console.core.forms import DurationField, SectionedForm, secret_input
from console.targets.models import Target


class ReceiverForm(SectionedForm):
    sections = (
        ("", ["name", "format", "url", "to", "sender"]),
        ("What it hears", ["least_severity", "is_enabled", "targets"]),
    )
    shown_when = {"format=email": ["to", "sender"]}

    name = forms.CharField(max_length=100)
    format = forms.ChoiceField(choices=Format)
    url = forms.CharField(
        label="URL",
        widget=secret_input(),
        help_text="Stored encrypted, and never shown. For email, the mail server: smtps://USER:PASS@HOST",
    )
    to = forms.CharField(required=False, help_text="Addresses, separated by commas.")
    sender = forms.CharField(label="From", required=False)
    least_severity = forms.ChoiceField(
        label="Severities",
        initial=Severity.INFO,
        choices=[(Severity.INFO, "All"), (Severity.TICKET, "Pages and tickets"), (Severity.PAGE, "Pages only")],
    )
    is_enabled = forms.BooleanField(label="Switched on", required=False, initial=True)
    targets = forms.MultipleChoiceField(
        required=False, widget=forms.CheckboxSelectMultiple, help_text="With none ticked, it hears of all."
    )

    class Meta:
        model = Receiver

    def __init__(self, *args: Any, instance: Receiver | None) -> None:
        super().__init__(*args)
        self.instance = receiver = instance
        choices = {name: f"{name} (no such target now)" for name in (receiver.target_names if receiver else ())}
        choices |= {name: name for name in Target.objects.values_list("name", flat=True)}
        self.fields["targets"].choices = sorted(choices.items())  # type: ignore[attr-defined]
        if receiver:
            self.fields["name"].disabled, self.fields["url"].required = True, False
            self.fields["url"].widget.attrs["placeholder"] = "Blank keeps the stored one"
            same = ("name", "format", "sender", "least_severity", "is_enabled")
            self.initial = {name: getattr(receiver, name) for name in same} | {"targets": receiver.target_names}
            self.initial["to"] = receiver.shown_address if receiver.format == Format.EMAIL else ""

    def save(self) -> Receiver:
        data = self.cleaned_data
        if not self.instance and Receiver.objects.filter(name=data["name"]).exists():
            raise BadInput("A receiver has that name already. Choose another, or edit it.", field="name")
        same = {name: data[name] for name in ("name", "format", "sender", "least_severity", "is_enabled")}
        return save_receiver(**same, url=data["url"] or None, to=[data["to"]], target_names=data["targets"])


class SilenceForm(SectionedForm):
    alert = forms.ModelChoiceField(Alert.objects.none(), required=False, empty_label="Any")
    target = forms.ModelChoiceField(Target.objects.all(), required=False, empty_label="Any")
    kind = forms.ChoiceField(choices=[("", "Any"), *((kind, kind) for kind in sorted(KINDS))], required=False)
    everything = forms.BooleanField(label="Silence every alert on every target", required=False)
    duration_s = DurationField(label="For", initial="2h")
    reason = forms.CharField(required=False, max_length=300)

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        asked = str(self["alert"].value())[:18]  # It may have resolved since its button was drawn, and may come back.
        field: Any = self.fields["alert"]
        field.queryset = Alert.objects.filter(Q(resolved_at=None) | Q(pk=asked if asked.isdecimal() else 0))
        field.label_from_instance = lambda alert: "Resolved: " * (not alert.is_firing) + alert.title[:80]

    def start(self, created_by: str) -> Silence:
        if self.cleaned_data.pop("everything") == bool(self.given("alert", "target", "kind")):
            raise BadInput("Choose an alert, a target or a kind, or else tick this.", field="everything")
        return add_silence(**self.cleaned_data)
