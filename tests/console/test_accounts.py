import re

from django.conf import settings
from django.core.management import call_command
from django.urls import URLResolver, get_resolver

from console.accounts.services import create_first_admin, login_path


def all_routes(patterns, prefix="/"):
    for pattern in patterns:
        route = prefix + str(pattern.pattern)
        yield from all_routes(pattern.url_patterns, route) if isinstance(pattern, URLResolver) else [route]


def test_every_page_needs_a_login(client):
    routes = (
        re.sub(r"\^\(\?P<stream>.*\)", "run-1", route).rstrip("$") for route in all_routes(get_resolver().url_patterns)
    )
    paths = [re.sub(r"<[^>]+>", "1", route) for route in routes]
    open_paths = {
        path
        for path in paths
        for ask in (client.get, client.post)
        if not ask(path).get("location", "").startswith("/login/")
    }
    assert len(paths) > 20
    assert open_paths == {"/healthz", "/login/"}


def test_the_first_admin_gets_a_generated_password_once(client):
    password = create_first_admin()
    assert create_first_admin() is None
    assert client.login(username="admin", password=password)
    assert not settings.DEBUG


def test_a_login_link_works_once(client):
    create_first_admin()
    link = login_path()
    assert client.get(link).url == "/"
    client.logout()
    assert client.get(link).url == "/login/"


def test_the_migrations_match_the_models():
    call_command("makemigrations", "--check", "--dry-run", verbosity=0)
