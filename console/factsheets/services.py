"""Publishing factsheets, and sharing them redacted."""

import re
import socket
from collections.abc import Iterable
from urllib.parse import urlsplit

from django.db import IntegrityError, transaction
from django.db.models import Max
from django.utils import timezone
from msgspec.structs import replace

from benchmarks.errors import BadInput
from console.core.secrets import Secrets
from console.factsheets.document import Factsheet, Measurement, with_text_changed, write_factsheet
from console.factsheets.models import Link, Version
from console.jobs.target_spec import TargetSpec
from console.runs.models import Run

WITHHELD = "[withheld]"

_PRIVATE_PLACES = (
    r"\b[a-z][a-z0-9+.-]{1,20}://\S*[^\s.,;)]",
    r"\b\d{1,3}(?:\.\d{1,3}){3}(?::\d+)?\b",
    r"\[[0-9a-f:]*:[0-9a-f:]*\](?::\d+)?",
    r"\b(?:[a-z][\w-]*\.){2,}[a-z]{2,}\b(?::\d+)?",
    r"\b[a-z][\w-]*\.(?:internal|local|localdomain|lan|corp|svc|com|net|org|io)\b(?::\d+)?",
    r"\bGPU-[0-9a-f-]{8,}",
)
_LIKE_A_FIGURE = re.compile(r"[\d.,]{0,5}")  # Such as a header's "1", which would be cut out of "1,000 ms".
_LIKE_A_HOST = re.compile(r"\S*[\d.-]\S*")
_FOLDERS = re.compile(r"(?<![\w/])~?(?:/[\w.@+-]+)+/(?=[\w.@+-])")  # A model's own folder name is kept.


def publish(sheet: Factsheet, *, published_by: str) -> Version:
    run = Run.objects.for_listing().get(pk=sheet.result.run)
    specs = [run.spec, *([run.target.spec] if run.target else [])]
    hosts = [socket.gethostname(), (run.study or run).worker.partition(" ")[0]]
    series = f"target {run.target_id}" if run.target_id else f"server {run.spec.label}"[:600]
    while True:
        number = (Version.objects.filter(series=series).aggregate(last=Max("number"))["last"] or 0) + 1
        sheet = replace(sheet, version=number)
        try:
            with transaction.atomic():
                return Version.objects.create(
                    series=series,
                    number=number,
                    title=(run.spec.label or sheet.subject.model)[:600],
                    about=sheet.about,
                    verdict=sheet.verdict or "",
                    simulated=sheet.source == "simulated",
                    document=write_factsheet(sheet),
                    shared_document=write_factsheet(redacted(sheet, specs, private_words=[*hosts, *_secrets_of(run)])),
                    published_by=published_by,
                )
        except IntegrityError:
            if not Version.objects.filter(series=series, number=number).exists():
                raise


def version_numbered(pk: int) -> Version:
    if version := Version.objects.filter(pk=pk).first():
        return version
    raise BadInput(f"There is no published factsheet {pk}. The console lists them under Factsheets.")


def share(version: Version, *, created_by: str) -> Link:
    return Link.objects.create(version=version, created_by=created_by)


def revoke(link: Link) -> None:
    link.revoked_at = link.revoked_at or timezone.now()
    link.save(update_fields=["revoked_at"])


def _secrets_of(run: Run) -> list[str]:
    """None is ever put in a factsheet, but someone may have typed one into a note."""
    secrets = Secrets.unseal_or_empty(run.target.sealed_secrets if run.target else "")
    tokens = [value.rpartition(" ")[2] for value in secrets.headers.values()]  # Without a scheme such as "Bearer".
    return [secrets.api_key, *secrets.headers.values(), *tokens, *secrets.command.values()]


def redacted(sheet: Factsheet, specs: list[TargetSpec], *, private_words: Iterable[str]) -> Factsheet:
    """What a shared link shows: no launch command, address, host name or path, and no server's own words."""
    words = {*private_words, *(urlsplit(url).hostname for spec in specs for url in (spec.url, spec.power_url))}
    words |= {spec.name for spec in specs if _LIKE_A_HOST.fullmatch(spec.name) and spec.name != sheet.subject.model}
    longest_first = sorted((word for word in words if word and not _LIKE_A_FIGURE.fullmatch(word)), key=len)[::-1]
    known = [rf"(?<![\w-]){re.escape(word)}(?![\w-])(?::\d+)?" for word in longest_first]
    private = re.compile("|".join([*_PRIVATE_PLACES, *known]), re.IGNORECASE)
    sheet = with_text_changed(sheet, lambda text: _FOLDERS.sub("…/", private.sub(WITHHELD, text)))
    return replace(
        sheet,
        command=None,
        subject=replace(sheet.subject, target=""),  # A target is often named after its host.
        result=_without_examples(sheet.result),
        before=sheet.before and _without_examples(sheet.before),
    )


def _without_examples(result: Measurement) -> Measurement:
    return replace(result, errors=[replace(each, example="") for each in result.errors])
