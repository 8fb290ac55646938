"""Finds the console's pages by itself, so that later ones are covered too."""

import re
from html import unescape

from django.urls import Resolver404, URLResolver, get_resolver, resolve


def plain_paths(patterns=None, prefix="/"):
    """Of every route that takes no argument."""
    for each in get_resolver().url_patterns if patterns is None else patterns:
        if each.pattern.regex.groups:
            continue
        path = prefix + str(each.pattern).strip("^$")
        yield from plain_paths(each.url_patterns, path) if isinstance(each, URLResolver) else [path]


def find_pages(get):
    """The plain pages, and for each other route the first page of it that they link to."""
    answers = {path: get(path) for path in plain_paths()}
    plain = [path for path, answer in answers.items() if _is_page(answer)]
    linked = {}
    for path in plain:
        for link in map(unescape, re.findall(r'<a [^>]*href="(/[^"?#]*)"', answers[path].text)):
            if link not in answers and (route := _route_of(link)):
                linked.setdefault(route, link)
    return plain, [link for link in linked.values() if _is_page(get(link))]


def _is_page(answer):
    assert answer.status_code < 500
    return answer.status_code == 200 and answer.headers.get("content-type", "").startswith("text/html")


def _route_of(path):
    try:
        return resolve(path).route
    except Resolver404:
        return None
