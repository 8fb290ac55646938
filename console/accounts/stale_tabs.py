"""Where a person goes when a form cannot be taken: back to its page. The form is never sent again for them."""

from pathlib import PurePosixPath
from urllib.parse import urlsplit

from django.contrib import messages
from django.contrib.auth.views import redirect_to_login
from django.http import HttpRequest, HttpResponse, HttpResponseRedirect
from django.shortcuts import render
from django.urls import is_valid_path, reverse
from django.utils.http import url_has_allowed_host_and_scheme

_UNSENT = "unsent"  # With this class on a page, static/js/drafts.js brings back what was typed.


def to_login(request: HttpRequest) -> HttpResponse:
    """For a form sent after its session ended. Its own address may take only a POST, so login leads to its page."""
    if request.path != reverse("logout"):
        messages.warning(request, "Nothing was done, since you were logged out. Log in, and try again.", _UNSENT)
    return redirect_to_login(_page_of_form(request) or request.get_full_path())


def to_nearest_page(request: HttpRequest) -> HttpResponse:
    """For a GET of an address that only a button may call."""
    messages.info(request, "Nothing was done: that address belongs to a button, and is not a page.")
    above = (f"{parent}/" for parent in PurePosixPath(request.path).parents)
    return HttpResponseRedirect(next(filter(is_valid_path, above), "/"))


def csrf_failure(request: HttpRequest, reason: str = "") -> HttpResponse:
    """Each login changes the token, which outdates the forms in every other tab."""
    page, is_outdated = _page_of_form(request), reason.startswith("CSRF token from") and reason.endswith("incorrect.")
    if page and is_outdated and request.path == reverse("login") and request.user.is_authenticated:
        messages.info(request, f"You are logged in already, as {request.user}.")
        return HttpResponseRedirect(_ours(request, request.POST.get("next", "")) or "/")
    if page and is_outdated:
        text = "Nothing was done: that page was opened before your latest login. Try again here."
        messages.warning(request, text, _UNSENT)
        return HttpResponseRedirect(page)
    context = {"page": page or request.get_full_path(), "is_foreign": reason.startswith(("Origin", "Referer"))}
    return render(request, "403_csrf.html", context, status=403)


def _page_of_form(request: HttpRequest) -> str:
    return _ours(request, request.headers.get("referer", ""))


def _ours(request: HttpRequest, address: str) -> str:
    """Its path and query, or nothing if it is no route of this console."""
    if not url_has_allowed_host_and_scheme(address, request.get_host()):
        return ""
    parts = urlsplit(address)
    return parts._replace(scheme="", netloc="").geturl() if is_valid_path(parts.path) else ""
