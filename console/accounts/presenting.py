"""Users as JSON."""

from typing import Any

from django.contrib.auth.models import User

from console.accounts.roles import granted_role


def user_json(user: User) -> dict[str, Any]:
    return {
        "name": user.username,
        "role": str(granted_role(user)),
        "active": user.is_active,
        "has_password": user.has_usable_password(),
        "last_login": user.last_login and user.last_login.isoformat(timespec="seconds"),
    }
