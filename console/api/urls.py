from django.urls import URLResolver, path
from django.urls.resolvers import RoutePattern

from console.accounts.access import for_viewers
from console.api import views


class _LoadedByFirstCall(URLResolver):
    """To build one URL, Django loads every route. The API's take over half a second, which no command should pay."""

    def _populate(self) -> None:
        """Nothing: a name in a namespace is reversed by a resolver that Django makes for it."""


urlpatterns = [
    path("docs", for_viewers(views.browse), name="api-docs"),
    _LoadedByFirstCall(RoutePattern(""), "console.api.routes", app_name="api", namespace="api"),
]
