from django.contrib import messages
from django.contrib.auth.models import User
from django.http import HttpRequest, HttpResponse
from django.shortcuts import get_object_or_404, redirect, render
from django.views.decorators.cache import never_cache
from django.views.decorators.http import require_POST

from console.accounts.actors import current_actor
from console.accounts.roles import role_named
from console.tokens import services
from console.tokens.forms import TokenForm
from console.ui.forms import reporting_bad_input
from console.ui.pages import page_of


@never_cache
def index(request: HttpRequest) -> HttpResponse:
    """A new token is shown in the answer itself, since a message would leave it in a cookie or a session."""
    assert isinstance(request.user, User)
    form, secret = TokenForm(request.POST if request.method == "POST" else None, highest=current_actor().role), ""
    if form.is_valid():
        with reporting_bad_input(form):
            data = form.cleaned_data
            _, secret = services.make_token(
                request.user, data["name"], role=role_named(data["role"]), days=data["days"]
            )
    exports = f"export TAILTUNER_URL={request.build_absolute_uri('/').rstrip('/')}\nexport TAILTUNER_TOKEN={secret}"
    context = {"form": form, "exports": secret and exports, "page": page_of(request, services.visible_tokens())}
    return render(request, "tokens/index.html", context)


@require_POST
def revoke(request: HttpRequest, pk: int) -> HttpResponse:
    services.revoke(token := get_object_or_404(services.visible_tokens(), pk=pk))
    messages.success(request, f"Revoked the token {token}.")
    return redirect("tokens")
