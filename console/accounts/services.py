"""Adding, changing and removing users, and links that log in once."""

import secrets
from typing import Any

from django.contrib.auth import SESSION_KEY
from django.contrib.auth.models import User
from django.contrib.auth.password_validation import validate_password
from django.contrib.auth.tokens import PasswordResetTokenGenerator
from django.contrib.sessions.models import Session
from django.core.exceptions import ValidationError
from django.db import IntegrityError, transaction
from django.db.models import QuerySet
from django.urls import reverse
from django.utils import timezone

from benchmarks.errors import BadInput
from console.accounts import throttling
from console.accounts.roles import Role, flags_of, granted_role
from console.core.database.models import finder

_USUAL_ADMIN = "admin"

user_named = finder(User, "username", "There is no user {!r}. List them with: tailtuner user list")


class _LoginTokens(PasswordResetTokenGenerator):
    """A token dies with the next login, a new password, the user's being enabled again, or PASSWORD_RESET_TIMEOUT."""

    key_salt = "tailtuner.login-link"

    def _make_hash_value(self, user: User, timestamp: int) -> str:
        # Django drops the microseconds, which would let a link be used twice within a second.
        return f"{user.pk}{user.password}{user.last_login}{user.date_joined}{timestamp}"


def create_first_admin() -> str | None:
    """The generated password, if this call made the admin."""
    if User.objects.filter(is_superuser=True).exists() or User.objects.filter(username=_USUAL_ADMIN).exists():
        return None
    password = secrets.token_urlsafe(15)
    User.objects.create_superuser(_USUAL_ADMIN, password=password)
    return password


def add_user(name: str, *, role: Role, password: str | None) -> User:
    """With no password, only the proxy or a login link signs the user in."""
    user = User(username=User.normalize_username(name), **flags_of(role))
    try:
        user.clean_fields(exclude=["password"])
    except ValidationError:
        raise BadInput("A name has 1 to 150 letters, digits and @ . + - _, and nothing else.", field="name") from None
    _give_password(user, password)
    taken = BadInput(f"There is a user {name!r} already. Choose another name, or change that user.", field="name")
    if User.objects.filter(username__iexact=user.username).exists():
        raise taken
    try:
        with transaction.atomic():
            user.save()
    except IntegrityError:
        raise taken from None
    return user


@transaction.atomic
def change_user(user: User, *, role: Role | None = None, is_active: bool | None = None) -> None:
    """None keeps what is stored."""
    admins = _lock_admins()
    user.refresh_from_db()
    for name, value in flags_of(role or granted_role(user)).items():
        setattr(user, name, value)
    if is_active and not user.is_active:
        _end_old_logins(user)
    user.is_active = user.is_active if is_active is None else is_active
    if not (user.is_superuser and user.is_active):
        _check_not_last(user, admins)
    user.save(update_fields=["is_superuser", "is_staff", "is_active", "date_joined"])


def set_password(user: User, password: str | None) -> None:
    """It ends the user's sessions."""
    _give_password(user, password)
    user.save(update_fields=["password"])
    throttling.forgive(user.username)


@transaction.atomic
def remove_user(user: User) -> None:
    _check_not_last(user, _lock_admins())
    user.delete()


def first_admin() -> User:
    if admin := _admins().first():
        return admin
    raise BadInput("There is no admin yet. Add one with: tailtuner user add NAME --role admin")


def login_path(username: str | None = None) -> str:
    if not (user := user_named(username) if username else first_admin()).is_active:
        raise BadInput(f"{user} is disabled. Let them in again with: tailtuner user enable {user}")
    return reverse("login-link", args=[user.pk, _LoginTokens().make_token(user)])


def user_for_link(user_id: int, token: str) -> User | None:
    user = User.objects.filter(pk=user_id, is_active=True).first()
    return user if _LoginTokens().check_token(user, token) else None


def user_json(user: User) -> dict[str, Any]:
    return {
        "name": user.username,
        "role": str(granted_role(user)),
        "active": user.is_active,
        "has_password": user.has_usable_password(),
        "last_login": user.last_login and user.last_login.isoformat(timespec="seconds"),
    }


def _give_password(user: User, password: str | None) -> None:
    try:
        if password is not None:
            validate_password(password, user)
    except ValidationError as error:
        raise BadInput(" ".join(error.messages), field="password") from None
    user.set_password(password)


def _end_old_logins(user: User) -> None:
    """They were only refused while the user was disabled, perhaps because someone else had got hold of one."""
    user.date_joined = now = timezone.now()  # Login links are signed with it.
    sessions = Session.objects.filter(expire_date__gt=now)
    own = [each.pk for each in sessions.iterator() if each.get_decoded().get(SESSION_KEY) == str(user.pk)]
    sessions.filter(pk__in=own).delete()
    user.tokens.filter(revoked_at=None, expires_at__gt=now).update(revoked_at=now)


def _admins() -> QuerySet[User]:
    return User.objects.filter(is_superuser=True, is_active=True).order_by("pk")


def _lock_admins() -> list[int]:
    """So that two admins cannot remove each other at once."""
    return list(_admins().select_for_update().values_list("pk", flat=True))


def _check_not_last(user: User, admins: list[int]) -> None:
    if admins == [user.pk]:
        raise BadInput(f"{user.username} is the last admin. Make someone else an admin first.", field="role")
