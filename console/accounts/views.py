from typing import Any

from django.conf import settings
from django.contrib import messages
from django.contrib.auth import login, update_session_auth_hash
from django.contrib.auth import views as auth_views
from django.contrib.auth.models import User
from django.core.exceptions import NON_FIELD_ERRORS, PermissionDenied
from django.db.models import Q
from django.http import HttpRequest, HttpResponse
from django.shortcuts import get_object_or_404, redirect, render
from django.urls import reverse

from console.accounts import services
from console.accounts.forms import LoginForm, OwnPasswordForm, UserForm
from console.accounts.roles import Role, acting_as, current_actor, granted_role, role_of
from console.core.forms import reporting_bad_input
from console.core.pages import BY_AGE, Listing, flashing_bad_input, highest
from console.core.removal import removal_warnings

_LISTING = Listing(
    search=(
        "username",
        lambda user: (not user.is_active and "disabled", str(granted_role(user)), user.last_login or "never"),
        lambda user: "password" if user.has_usable_password() else "single sign-on or a link",
    ),
    filters={
        "role": {
            "viewer": Q(is_superuser=False, is_staff=False),
            "operator": Q(is_superuser=False, is_staff=True),
            "admin": Q(is_superuser=True),
        },
        "state": {"active": Q(is_active=True), "disabled": Q(is_active=False)},
    },
    sorts={"name": "username", "last login": highest("last_login"), **BY_AGE},
)


class LoginView(auth_views.LoginView):
    template_name = "accounts/login.html"
    form_class = LoginForm

    def get_context_data(self, **context: Any) -> dict[str, Any]:
        return super().get_context_data(**context, has_single_sign_on=bool(settings.SSO_HEADER))

    def form_invalid(self, form: Any) -> HttpResponse:
        response = super().form_invalid(form)
        if form.has_error(NON_FIELD_ERRORS, "throttled"):
            response.status_code = 429
        return response


def login_link(request: HttpRequest, user_id: int, token: str) -> HttpResponse:
    if user := services.user_for_link(user_id, token):
        with acting_as(current_actor()._replace(via="login link")):
            login(request, user)
    elif not request.user.is_authenticated:
        messages.error(request, "That link was used or has expired. Get a new one with: tailtuner login-link")
        return redirect("login")
    return redirect("home")


def account(request: HttpRequest) -> HttpResponse:
    user = request.user
    assert isinstance(user, User)
    form = OwnPasswordForm(user, request.POST if request.method == "POST" else None)
    if form.is_bound and not user.has_usable_password():  # One would outlast their leaving the identity provider.
        raise PermissionDenied("You have no password to change. An admin can give you one.")
    if form.is_valid():
        services.set_password(user, form.cleaned_data["new_password1"])
        update_session_auth_hash(request, user)
        messages.success(request, "Changed your password.")
        return redirect("account")
    return render(request, "accounts/account.html", {"form": form, "role": str(granted_role(user))})


def users(request: HttpRequest) -> HttpResponse:
    context = _LISTING.context(request, User.objects.all())
    people = [(user, str(granted_role(user))) for user in context["page"]]
    return render(request, "accounts/users.html", context | {"people": people})


def edit_user(request: HttpRequest, pk: int | None = None) -> HttpResponse:
    user = get_object_or_404(User, pk=pk) if pk is not None else None
    form = UserForm(request.POST if request.method == "POST" else None, user=user)
    if form.is_valid():
        with reporting_bad_input(form):
            saved = form.save()
            if saved == request.user:
                update_session_auth_hash(request, saved)
            messages.success(request, f"Saved the user {saved}.")
            for warning in removal_warnings(saved) if role_of(saved) < Role.OPERATOR else ():
                messages.warning(request, warning)
            return redirect("home" if saved == request.user and not saved.is_superuser else "users")
    title, delete_url = (f"Edit {user}", reverse("user-delete", args=[pk])) if user else ("New user", None)
    return render(request, "ui/edit.html", {"form": form, "title": title, "delete_url": delete_url})


def delete_user(request: HttpRequest, pk: int) -> HttpResponse:
    user = get_object_or_404(User, pk=pk)
    if request.method != "POST":
        return render(request, "accounts/confirm_delete.html", {"person": user, "warnings": removal_warnings(user)})
    with flashing_bad_input(request):
        services.remove_user(user)
        messages.success(request, f"Deleted the user {user}.")
    return redirect("users")
