"""The first admin, and links that log in once."""

import secrets

from django.contrib.auth.models import User
from django.contrib.auth.tokens import PasswordResetTokenGenerator
from django.urls import reverse

from benchmarks.errors import BadInput

FIRST_ADMIN = "admin"


class _LoginTokens(PasswordResetTokenGenerator):
    """A token dies with the next login, a new password, or PASSWORD_RESET_TIMEOUT."""

    key_salt = "tailtuner.login-link"

    def _make_hash_value(self, user: User, timestamp: int) -> str:
        # Django drops the microseconds, which would let a link be used twice within a second.
        return f"{user.pk}{user.password}{user.last_login}{timestamp}"


def create_first_admin() -> str | None:
    """The generated password, if this call made the admin."""
    if User.objects.filter(is_superuser=True).exists() or User.objects.filter(username=FIRST_ADMIN).exists():
        return None
    password = secrets.token_urlsafe(15)
    User.objects.create_superuser(FIRST_ADMIN, password=password)
    return password


def login_path(username: str | None = None) -> str:
    users = User.objects.filter(is_active=True).order_by("pk")
    user = (users.filter(username=username) if username else users.filter(is_superuser=True)).first()
    if user is None:
        raise BadInput(f"There is no user {username or FIRST_ADMIN!r}. Add one with: tailtuner createsuperuser")
    return reverse("login-link", args=[user.pk, _LoginTokens().make_token(user)])


def user_for_link(user_id: int, token: str) -> User | None:
    user = User.objects.filter(pk=user_id, is_active=True).first()
    return user if _LoginTokens().check_token(user, token) else None
