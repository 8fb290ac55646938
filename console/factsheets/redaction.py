"""What a shared link shows: no credential, launch command, address, host name or path, and no server's own words."""

import re
import socket
from collections.abc import Iterator
from typing import Any
from urllib.parse import parse_qsl, urlsplit

from django.db.models.signals import pre_delete, pre_save
from django.dispatch import receiver
from django.utils.crypto import salted_hmac
from msgspec.structs import replace

from console.choices.models import Choice
from console.choices.summaries import headline
from console.core.secrets import Secrets
from console.factsheets.document import Factsheet, Measurement
from console.factsheets.models import FormerSecret
from console.factsheets.summaries import choice_decision
from console.runs.models import Run
from console.targets.models import Target

WITHHELD = "[withheld]"

_PRIVATE_PLACES = (
    r"\b[a-z][a-z0-9+.-]{1,20}://\S*[^\s.,;)]",
    r"\b\d{1,3}(?:\.\d{1,3}){3}(?::\d+)?\b",
    r"\[[0-9a-f:]*:[0-9a-f:]*\](?::\d+)?",
    r"\b(?:[a-z][\w-]*\.){2,}[a-z]{2,}\b(?::\d+)?",
    r"\b[a-z][\w-]*\.(?:internal|local|localdomain|lan|corp|svc|com|org|(?-i:net|io))\b(?::\d+)?",  # Not ASP.NET.
    r"\bGPU-[0-9a-f-]{8,}",
)
# One that the console never held. After a usual prefix it has a digit or is long, unlike hf_transfer.
_LIKE_A_KEY = re.compile(
    r"\b(?:sk-|hf_|Bearer )(?=[\w.-]*\d|[\w.-]{20})[\w.-]{8,}(?<!\.)|(?<![^\W_])(?=[a-zA-Z]*\d)[a-zA-Z\d]{24,}"
)
_NAMES_A_KEY = re.compile(r"auth|key|token|secret|pass|sig|code|cookie", re.IGNORECASE)
_PLAIN_NAME = re.compile(r"(?:[\w-]+/)?[^/]+")  # Such as Qwen/Qwen3-8B, and no path or address.
_LIKE_A_FIGURE = re.compile(r"[\d.,]{0,5}")  # Such as a header's "1", which would be cut out of "1,000 ms".
_LIKE_A_HOST = re.compile(r"\S*[\d.-]\S*")
_FOLDERS = re.compile(r"(?<![\w/])~?(?:/[\w.@+-]+)+/(?=[\w.@+-])")  # A model's own folder name is kept.


def redacted(sheet: Factsheet, run: Run) -> Factsheet:
    subject, specs = sheet.subject, [run.spec, *([run.target.spec] if run.target else [])]
    names = [subject.model, subject.model_source, subject.engine, subject.engine_version]
    public = {part for name in names for part in (name, name.rstrip("/").rpartition("/")[2])} - {""}
    words = {socket.gethostname(), (run.study or run).worker.partition(" ")[0]}
    words |= {urlsplit(url).hostname or "" for spec in specs for url in (spec.url, spec.power_url)}
    words |= {spec.name for spec in specs if _LIKE_A_HOST.fullmatch(spec.name)}
    words |= _secrets_in(run.target.sealed_secrets if run.target else "")
    words = {word for word in words - public if not _LIKE_A_FIGURE.fullmatch(word)}
    kept = rf"(?P<public>(?<![\w.-])(?:{_any_of(set(filter(_PLAIN_NAME.fullmatch, public)))})(?![\w-]|\.\w|:[\d/]))"
    known = rf"(?<![\w-])(?:{_any_of(words)})(?![\w-])(?::\d+)?"
    private = re.compile("|".join([kept, *_PRIVATE_PLACES, known]), re.IGNORECASE)

    def without_keys(note: str) -> str:
        """Someone may have pasted any target's key here, and it may have been replaced since."""
        sealed = Target.objects.values_list("sealed_secrets", flat=True)
        keys = {*(key for each in sealed for key in _secrets_in(each)), *_former_secrets_in(note)} - public
        note = re.sub(rf"(?<![^\W_])(?:{_any_of(keys)})(?![^\W_])", WITHHELD, note)
        return _LIKE_A_KEY.sub(lambda found: found[0] if found[0] in (subject.revision, *public) else WITHHELD, note)

    notes = {name: without_keys(getattr(subject, name)) for name in ("intended_use", "limits", "revision")}
    sheet = replace(
        _without_targets(sheet),
        command=None,
        subject=replace(subject, target="", **notes),  # A target is often named after its host.
        result=_without_examples(sheet.result),
        before=sheet.before and _without_examples(sheet.before),
        proved=sheet.proved and _without_examples(sheet.proved),
    )
    return sheet.with_text_changed(
        lambda text: _FOLDERS.sub("…/", private.sub(lambda found: found["public"] or WITHHELD, text))
    )


@receiver([pre_save, pre_delete], sender=Target)
def _remember_secrets(instance: Target, **_: Any) -> None:
    stored = Target.objects.filter(pk=instance.pk).values_list("sealed_secrets", flat=True).first()
    rows = [FormerSecret(digest=_digest(each), length=len(each)) for each in _secrets_in(stored or "")]
    FormerSecret.objects.bulk_create(rows, ignore_conflicts=True)


def _secrets_in(sealed: str) -> set[str]:
    secrets = Secrets.unseal_or_empty(sealed)
    found = {secrets.api_key, secrets.live_token or "", *secrets.command.values()}
    parameters = [each for url in secrets.urls.values() for each in parse_qsl(urlsplit(url).query)]
    for name, value in [*secrets.headers.items(), *parameters]:
        if _NAMES_A_KEY.search(name) or not (value.isalpha() and value.islower()):  # Not X-Env: production.
            found |= {value, value.rpartition(" ")[2]}  # Also without a scheme such as "Bearer".
    return {each for each in found if not _LIKE_A_FIGURE.fullmatch(each)}


def _former_secrets_in(text: str) -> Iterator[str]:
    digests = dict(FormerSecret.objects.values_list("digest", "length"))
    starts = [found.start() for found in re.finditer(r"(?<![^\W_])\S", text)]
    parts = {text[start : start + length] for length in set(digests.values()) for start in starts}
    return (part for part in parts if _digest(part) in digests)


def _digest(secret: str) -> str:
    return salted_hmac("tailtuner.former-secrets", secret, algorithm="sha256").hexdigest()


def _any_of(words: set[str]) -> str:
    """A pattern that tries the longest first, and matches nothing if there are none."""
    return "|".join(map(re.escape, sorted(words, key=len, reverse=True))) or "(?!)"


def _without_targets(sheet: Factsheet) -> Factsheet:
    """A candidate is named after its target, and after an image or a drafter, which may name a registry."""
    if not sheet.choice:
        return sheet
    choice = Choice.objects.get(pk=sheet.choice.number)
    result, names = choice.result or {}, {}
    for number, row in enumerate(result["candidates"], 1):
        varied = ", ".join(f"{name}={value.rpartition('/')[2]}" for name, value in row["changes"].items())
        names[row["name"]] = f"candidate {number}" + f" ({varied})" * bool(varied)
    rows = [row | {"name": names[row["name"]]} for row in result["candidates"]]
    choice.result = result | {"candidates": rows, "choice": names.get(result["choice"])}
    candidates = [replace(each, name=names[each.name]) for each in sheet.choice.candidates]
    return replace(
        sheet,
        headline=headline(choice),
        summary=sheet.summary and replace(sheet.summary, decision=choice_decision(choice)),
        choice=replace(sheet.choice, candidates=candidates),
    )


def _without_examples(result: Measurement) -> Measurement:
    return replace(result, errors=[replace(each, example="") for each in result.errors])
