"""Models whose every change is logged, whichever page, command or job makes it."""

from collections.abc import Callable
from typing import Any, ClassVar, TypeVar

from django.db import models, transaction
from django.db.models.signals import post_save, pre_delete, pre_save

from console.audit.recording import Secret, Values, changes_between, record

Row = TypeVar("Row", bound="Audited")


class AuditedQuerySet(models.QuerySet[Row]):
    """Covers the writes for which Django sends no signal."""

    @transaction.atomic
    def update(self, **values: Any) -> int:
        rows = self.model._base_manager
        before = {row.pk: row.audit_values() for row in rows.select_for_update().filter(pk__in=self.values("pk"))}
        count = super().update(**values)
        for row in rows.filter(pk__in=before):
            _record_change(row, before[row.pk], row.audit_values())
        return count

    @transaction.atomic
    def bulk_create(self, *arguments: Any, **options: Any) -> list[Row]:
        rows = super().bulk_create(*arguments, **options)
        for row in rows:
            _record_change(row, None, row.audit_values())
        return rows


class Audited(models.Model):
    audit_ignores: ClassVar[tuple[str, ...]] = ()  # Fields that are bulky, or that no person sets.
    audit_secrets: ClassVar[tuple[str, ...]] = ()  # Besides those named like *_key, *_token or sealed_*.
    audit_kind: ClassVar[str] = ""  # In place of its verbose name.
    audit_verbs: ClassVar[dict[str, str]] = {}  # Other words for "created", "changed" and "deleted".

    objects = AuditedQuerySet.as_manager()

    class Meta:
        abstract = True

    def save(self, **options: Any) -> None:
        with transaction.atomic():  # So that a change and its entry stand or fall together.
            super().save(**options)

    def audit_values(self) -> Values:
        fields = (each for each in self._meta.fields if not each.primary_key and each.name not in self.audit_ignores)
        values = {field.name: field.value_from_object(self) for field in fields}
        return values | {name: Secret(values[name]) for name in self.audit_secrets}


def track(model: type[models.Model], values_of: Callable[[Any], Values]) -> None:
    def stored(row: models.Model) -> Values | None:
        """From the database, since an instance may be stale or only partly saved."""
        found = model._base_manager.filter(pk=row.pk).first() if row.pk else None
        return values_of(found) if found else None

    def before_save(instance: Any, **_: Any) -> None:
        instance._before_save = stored(instance)

    def after_save(instance: Any, **_: Any) -> None:
        _record_change(instance, instance.__dict__.pop("_before_save"), stored(instance))

    def before_delete(instance: Any, **_: Any) -> None:
        _record_change(instance, stored(instance), None)

    for signal, receiver in ((pre_save, before_save), (post_save, after_save), (pre_delete, before_delete)):
        signal.connect(receiver, sender=model, weak=False, dispatch_uid="audit")


def _record_change(row: models.Model, before: Values | None, after: Values | None) -> None:
    if (before is None) != (after is None) or changes_between(before or {}, after or {}):
        action = "created" if before is None else "deleted" if after is None else "changed"
        record(getattr(row, "audit_verbs", {}).get(action, action), row, before=before, after=after)
