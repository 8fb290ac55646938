"""Publishing and sharing factsheets."""

import socket

from django.db import IntegrityError, transaction
from django.db.models import Max
from django.utils import timezone
from msgspec.structs import replace

from benchmarks.errors import BadInput
from console.core.secrets import Secrets
from console.factsheets.document import Factsheet, write_factsheet
from console.factsheets.models import Link, Version
from console.factsheets.redacting import redacted
from console.runs.models import Run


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
    try:
        secrets = Secrets.unseal(run.target.sealed_secrets if run.target else "")
    except BadInput:
        return []
    tokens = [value.rpartition(" ")[2] for value in secrets.headers.values()]  # Without a scheme such as "Bearer".
    return [secrets.api_key, *secrets.headers.values(), *tokens, *secrets.command.values()]
