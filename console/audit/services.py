"""Writes entries, in the name of whoever is acting, and keeps secrets out of them."""

import json
import re
from dataclasses import dataclass, field
from typing import Any

from django.db import models

from console.accounts.roles import current_actor
from console.audit.models import Entry

Values = dict[str, Any]

_SECRET_NAME = re.compile(r"^sealed_|(^|_)(secrets?|token|password|key|hash|digest|headers)$")
_URL_LOGIN = re.compile(r"(?<=://)[^/\s]+@")
_URL_QUERY = re.compile(r"(://[^\s?]*\?)\S+")


@dataclass(frozen=True)
class Secret:
    """A value of which the log tells only that it changed."""

    value: Any = field(repr=False)


def record(action: str, subject: models.Model, *, before: Values | None = None, after: Values | None = None) -> None:
    kind = getattr(subject, "audit_kind", "") or str(subject._meta.verbose_name)
    record_named(action, kind, str(subject), changes_between(before or {}, after or {}), str(subject.pk or ""))


def record_named(action: str, kind: str, name: str, changes: Values, subject_id: str = "") -> None:
    """For a subject that is not a row."""
    actor = current_actor()
    who = {"actor": actor.name[:200], "via": actor.via[:100], "address": actor.address}
    what = {"action": action, "kind": kind, "subject_id": subject_id, "subject": _plain(name)[:300]}
    Entry.objects.create(**who, **what, changes=changes)


def changes_between(before: Values, after: Values) -> dict[str, list[Any]]:
    changes = {}
    for name in before | after:
        old, new = before.get(name), after.get(name)
        is_secret = _SECRET_NAME.search(name) or isinstance(old, Secret) or isinstance(new, Secret)
        old, new = (_unless_empty(each.value if isinstance(each, Secret) else each) for each in (old, new))
        if old != new and is_secret:
            changes[name] = [None if old is None else "(secret)", None if new is None else "(new secret)"]
        elif old != new:
            changes[name] = [_plain(old), _plain(new)]
    return changes


def _unless_empty(value: Any) -> Any:
    return None if value in ("", [], {}, ()) else value


def _plain(value: Any) -> Any:
    """As JSON holds it, less the parts of a URL that can carry a token."""
    if isinstance(value, dict):
        return {str(name): _plain(each) for name, each in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(each) for each in value]
    if value is None or isinstance(value, int | float):
        return json.loads(json.dumps(value), parse_constant=str)
    return _URL_QUERY.sub(r"\1…", _URL_LOGIN.sub("…@", str(value)))
