from django.http import HttpRequest, HttpResponse
from django.shortcuts import render
from django.urls import URLResolver, path
from django.urls.resolvers import RoutePattern

from console.accounts.access import for_viewers
from console.core.security import POLICY


def browse(request: HttpRequest) -> HttpResponse:
    response = render(request, "api/docs.html")
    response["Content-Security-Policy"] = POLICY.replace("img-src 'self'", "img-src 'self' data:")  # Swagger's icons.
    return response


class _LoadedByFirstCall(URLResolver):
    """To build one URL, Django loads every route. The API's take over half a second, which no command should pay."""

    def _populate(self) -> None:
        """Nothing: a name in a namespace is reversed by a resolver that Django makes for it."""


urlpatterns = [
    path("docs", for_viewers(browse), name="api-docs"),
    _LoadedByFirstCall(RoutePattern(""), "console.api.routes", app_name="api", namespace="api"),
]
