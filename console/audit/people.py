"""What the log holds of users and their sign-ins."""

from typing import Any

from django.contrib.auth.models import User

from console.accounts.actors import VISITOR, acting_as, current_actor
from console.accounts.roles import granted_role
from console.audit.recording import Values, record


def user_values(user: User) -> Values:
    password = user.password if user.has_usable_password() else None
    return {"name": user.username, "role": str(granted_role(user)), "active": user.is_active, "password": password}


def logged_in(user: User, **_: Any) -> None:
    _record_own("logged in", user)


def logged_out(user: User | None, **_: Any) -> None:
    if user:
        _record_own("logged out", user)


def login_failed(credentials: dict[str, Any], **_: Any) -> None:
    """A name that is nobody's is not kept, because it is often a password."""
    user = User.objects.filter(username=credentials.get("username")).first() or User(username="(unknown)")
    with acting_as(current_actor()._replace(name=VISITOR)):
        record("failed to log in as", user)


def _record_own(action: str, user: User) -> None:
    with acting_as(current_actor()._replace(name=user.username)):
        record(action, user)
