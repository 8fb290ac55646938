"""The console's sections, and the lists that are the tabs of each."""

from typing import Any, NamedTuple

from django.urls import reverse

# Each tab is a label and the name of a route. A section opens on its first.
_SECTIONS = {
    "Targets": {"Targets": "home", "Rollouts": "rollouts", "Gateways": "gateways"},
    "Studies": {"Studies": "studies", "Choices": "choices", "What if": "whatifs"},
    "Runs": {"Runs": "runs", "Schedules": "schedules"},
    "Library": {"Workloads": "workloads", "SLOs": "slos", "Factsheets": "factsheets"},
    "Alerts": {"Alerts": "alerts", "Receivers": "receivers", "Deliveries": "deliveries"},
}
_FOR_ADMINS = ("receivers", "deliveries")


class Link(NamedTuple):
    label: str
    url: str
    is_current: bool


def navigation(path: str, is_admin: bool) -> dict[str, Any]:
    """Only the lists show tabs, so that the page of one thing has a single row above it."""
    path = reverse("targets") if path == "/" else path
    sections, shown_tabs = [], []
    for section, routes in _SECTIONS.items():
        urls = {label: reverse(route) for label, route in routes.items() if is_admin or route not in _FOR_ADMINS}
        roots = [reverse("targets") if url == "/" else url for url in urls.values()]
        tabs = [Link(label, url, root == path) for (label, url), root in zip(urls.items(), roots, strict=True)]
        sections.append(Link(section, tabs[0].url, path.startswith(tuple(roots))))
        if path in roots and len(tabs) > 1:
            shown_tabs = tabs
    return {"sections": sections, "tabs": shown_tabs}
