"""What is logged by itself, whichever page, command or job does it: every change of some models, and each sign-in."""

from collections.abc import Callable
from functools import partial
from typing import Any, ClassVar, TypeVar

from django.apps import apps
from django.contrib.auth.models import User
from django.contrib.auth.signals import user_logged_in, user_logged_out, user_login_failed
from django.db import models, transaction
from django.db.models.signals import post_save, pre_delete, pre_save
from django.urls import reverse

from console.accounts.roles import VISITOR, acting_as, current_actor, granted_role
from console.audit.services import Secret, Values, changes_between, record
from console.core.database.fields import CharField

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


class Named(Audited):
    """A row that people know by its name."""

    name = CharField(max_length=100, unique=True)

    class Meta:
        abstract = True
        ordering = ["name"]

    def __str__(self) -> str:
        return self.name

    def get_absolute_url(self) -> str:
        return reverse(str(self._meta.model_name), args=[self.pk])


def connect_signals() -> None:
    for model in apps.get_models():
        if issubclass(model, Audited):
            _track(model, lambda row: row.audit_values())
    _track(User, _user_values)
    user_logged_in.connect(partial(_record_own, "logged in"), weak=False, dispatch_uid="audit")
    user_logged_out.connect(partial(_record_own, "logged out"), weak=False, dispatch_uid="audit")
    user_login_failed.connect(_login_failed)


def _track(model: type[models.Model], values_of: Callable[[Any], Values]) -> None:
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


def _user_values(user: User) -> Values:
    password = user.password if user.has_usable_password() else None
    return {"name": user.username, "role": str(granted_role(user)), "active": user.is_active, "password": password}


def _login_failed(credentials: dict[str, Any], **_: Any) -> None:
    """A name that is nobody's is not kept, because it is often a password."""
    user = User.objects.filter(username=credentials.get("username")).first() or User(username="(unknown)")
    with acting_as(current_actor()._replace(name=VISITOR)):
        record("failed to log in as", user)


def _record_own(action: str, user: User | None, **_: Any) -> None:
    if user:
        with acting_as(current_actor()._replace(name=user.username)):
            record(action, user)
