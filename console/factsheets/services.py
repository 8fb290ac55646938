"""Publishing factsheets, and sharing them."""

from django.db import IntegrityError, transaction
from django.db.models import Max
from django.utils import timezone
from msgspec.structs import replace

from console.core.database.models import finder
from console.factsheets.document import Factsheet, write_factsheet
from console.factsheets.models import Link, Version
from console.factsheets.redaction import redacted
from console.runs.models import Run

listed_versions = Version.objects.defer("document", "shared_document").all
version_numbered = finder(Version, "pk", "There is no published factsheet {}. The Factsheets page lists them.")


def publish(sheet: Factsheet, *, published_by: str) -> Version:
    run = Run.objects.for_listing().get(pk=sheet.result.run)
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
                    shared_document=write_factsheet(redacted(sheet, run)),
                    published_by=published_by,
                )
        except IntegrityError:
            if not Version.objects.filter(series=series, number=number).exists():
                raise


def share(version: Version, *, created_by: str) -> Link:
    return Link.objects.create(version=version, created_by=created_by)


def revoke(link: Link) -> None:
    link.revoked_at = link.revoked_at or timezone.now()
    link.save(update_fields=["revoked_at"])
