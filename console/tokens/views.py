from django.contrib import messages
from django.contrib.auth.models import User
from django.db.models import Q
from django.db.models.functions import Now
from django.http import HttpRequest, HttpResponse
from django.shortcuts import get_object_or_404, redirect, render
from django.views.decorators.cache import never_cache

from console.accounts.roles import role_named
from console.core.forms import reporting_bad_input
from console.core.pages import BY_AGE, Listing, highest, made_once
from console.tokens import services
from console.tokens.forms import TokenForm

_IN_DATE = Q(revoked_at__isnull=True, expires_at__gt=Now())
_LISTING = Listing(
    search=(
        *("name", "user__username", "hint", "expires_at"),
        lambda token: (token.state, str(token.role_now or token.role), token.last_used_at or "never"),
    ),
    filters={
        "state": {
            "active": _IN_DATE & Q(user__is_active=True),
            "expired": Q(revoked_at__isnull=True, expires_at__lte=Now()),
            "revoked": Q(revoked_at__isnull=False),
            "disabled": _IN_DATE & Q(user__is_active=False),
        }
    },
    sorts={**BY_AGE, "name": "name", "expiry": "expires_at", "last used": highest("last_used_at")},
)


@never_cache
def index(request: HttpRequest) -> HttpResponse:
    """A new token is shown in the answer itself, since a message would leave it in a cookie or a session."""
    assert isinstance(request.user, User)
    form, secret = TokenForm(request.POST if request.method == "POST" else None), ""
    if form.is_valid():
        with reporting_bad_input(form):
            user, data = request.user, form.cleaned_data
            terms = {"role": role_named(data["role"]), "days": data["days"]}
            if not (secret := made_once(request, lambda: services.make_token(user, data["name"], **terms)[1]) or ""):
                return redirect("tokens")
    exports = f"export TAILTUNER_URL={request.build_absolute_uri('/').rstrip('/')}\nexport TAILTUNER_TOKEN={secret}"
    context = {"form": form, "exports": secret and exports} | _LISTING.context(request, services.visible_tokens())
    return render(request, "tokens/index.html", context)


def revoke(request: HttpRequest, pk: int) -> HttpResponse:
    token = get_object_or_404(services.visible_tokens(), pk=pk)
    if request.method != "POST":
        return render(request, "tokens/confirm_revoke.html", {"token": token})
    services.revoke(token)
    messages.success(request, f"Revoked the token {token}.")
    return redirect("tokens")
