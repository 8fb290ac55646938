"""Finds every URL and WebSocket by itself, and tries each with each role and with none."""

import itertools
import re
from html import unescape
from ipaddress import ip_network

import pytest
from asgiref.sync import async_to_sync, sync_to_async
from asgiref.testing import ApplicationCommunicator
from django.http import HttpResponse
from django.test import Client
from django.urls import URLResolver, get_resolver, path, resolve
from django.utils.regex_helper import normalize

from console.accounts import services, sockets
from console.accounts.access import access_of, for_admins, for_operators, for_viewers
from console.accounts.roles import Role
from console.asgi import application
from console.jobs.consumers import JobConsumer
from console.jobs.services import execute, request_stop
from console.runs.models import Run
from console.studies.services import start_demo
from console.tokens.services import make_token

# What is expected, apart from what the routes declare. To open a route wider than usual, name it here too.
OPEN_TO_ANYONE = {"healthz", "gateway-sync", "login", "login-link", "shared-factsheet", "factsheet-schema"}
VIEWERS_MAY_POST = {"logout", "account", "tokens", "token-revoke"}
ADMINS_ONLY = ("/alerts/receivers/", "/users/", "/audit/")
VIEWERS_MAY_CALL = {"run_command", "revoke_token"}  # Each command has a role of its own; see test_remote_commands.
ADMINS_CALL = {"delete_gateway", "delete_caller_key", "save_cache"}
ADMINS_PATHS = tuple(f"/api/v1/{each}" for each in ("audit", "receivers", "settings", "users"))

ABSENT_ROW = ["987654", "run-987654", "00000000-0000-0000-0000-000000000000", "word"]


def routes_in(urlconf, samples):
    """Each route's pattern, with a path that leads to it."""

    def walk(patterns, prefix):
        for each in patterns:
            regex = prefix + each.pattern.regex.pattern.removeprefix("^")
            yield from walk(each.url_patterns, regex) if isinstance(each, URLResolver) else [(each, regex)]

    def paths_for(regex):
        for template, names in normalize(regex):
            for values in itertools.product(samples, repeat=len(names)):
                if re.match(regex, text := template % dict(zip(names, values, strict=True))):
                    yield f"/{text}"

    for route, regex in walk(get_resolver(urlconf).url_patterns, ""):
        found = next((each for each in paths_for(regex) if resolve(each, urlconf).func is route.callback), None)
        assert found, f"No sample leads to {regex}. Add one that does."
        yield route, found


@pytest.fixture
def client_of():
    users = {role: services.add_user(str(role), role=role, password=None) for role in Role if role}

    def logged_in(role):
        client = Client()
        if role:
            client.force_login(users[role])
        return client

    return logged_in


def is_refusal(response):
    return response.status_code in (401, 403) or response.get("location", "").startswith("/login/?next=")


async def opened(url, client, app=application, peer="127.0.0.1", **headers):
    """The socket, and whether it was accepted. It is driven in this process, with no network."""
    cookies = "; ".join(f"{name}={cookie.value}" for name, cookie in client.cookies.items())
    headers = {"host": "localhost", "origin": "http://localhost", "cookie": cookies} | headers
    scope = {"type": "websocket", "path": url, "query_string": b"", "client": (peer, 1)}
    socket = ApplicationCommunicator(app, scope | {"headers": [(k.encode(), v.encode()) for k, v in headers.items()]})
    await socket.send_input({"type": "websocket.connect"})
    return socket, (await socket.receive_output(20))["type"] == "websocket.accept"


@async_to_sync
async def is_accepted(url, client, **options):
    socket, accepted = await opened(url, client, **options)
    await socket.send_input({"type": "websocket.disconnect", "code": 1000})
    await socket.wait(20)
    return accepted


def test_every_url_and_socket_admits_just_the_roles_that_it_should(client_of, queue_run):
    pages = [each for each in routes_in("console.urls", ABSENT_ROW) if resolve(each[1]).namespace != "api"]
    clients = {role: client_of(role) for role in Role}
    for route, url in pages:
        access, name = access_of(route.callback), route.name or url.strip("/")
        assert access, f"{url} declares no role. Wrap its view in for_viewers, for_operators or for_admins."
        for method in ("GET", "POST"):
            needed, is_reading = access.needed_for(method), method == "GET" or name in VIEWERS_MAY_POST
            least = Role.VIEWER if is_reading else Role.OPERATOR
            assert needed >= (Role.ADMIN if url.startswith(ADMINS_ONLY) else least) or name in OPEN_TO_ANYONE, url
            for role in Role:
                client = client_of(role) if name == "logout" else clients[role]
                response = client.get(url) if method == "GET" else client.post(url)
                if (name, method) != ("account", "POST") or not role:  # These users have no password to change.
                    assert is_refusal(response) == (role < needed), (method, url, role)
                assert "script-src 'self';" in response["Content-Security-Policy"]
    run = queue_run()
    live = list(routes_in("console.socket_urls", [run.stream, str(run.target_id), run.target.name]))
    for route, url in live:
        access = access_of(route.callback)
        assert access, f"{url} declares no role."
        for role in Role:
            assert is_accepted(url, client_of(role)) == (role >= max(access.to_read, Role.VIEWER)), (url, role)
        for origin in ("http://localhost:8080", "http://elsewhere.example", "null", ""):
            assert not is_accepted(url, client_of(Role.ADMIN), origin=origin), (url, origin)
    assert len(pages) > 50
    assert live


def test_every_operation_admits_just_the_tokens_that_it_should_and_no_session(client_of, settings):
    settings.API_CALLS_PER_MINUTE = 10_000
    description, owner = Client().get("/api/v1/openapi.json").json(), services.user_named("admin")
    bearers = {role: make_token(owner, "test", role=role, days=1)[1] if role else "wrong" for role in Role}
    session, visitor, reached = client_of(Role.ADMIN), Client(), {"openapi-json"}
    for template, operations in description["paths"].items():
        url = re.sub(r"\{\w+\}", "987654", template)
        reached.add(resolve(url).url_name)
        for method, operation in operations.items():
            name = operation["operationId"]
            needed = Role.VIEWER if method == "get" or name in VIEWERS_MAY_CALL else Role.OPERATOR
            needed = Role.OPERATOR if name == "list_links" else needed
            needed = Role.ADMIN if name in ADMINS_CALL or url.startswith(ADMINS_PATHS) else needed
            assert operation["x-role"] == str(needed), name
            assert session.generic(method.upper(), url).status_code == 401, name
            for role, bearer in bearers.items():
                response = visitor.generic(method.upper(), url, headers={"Authorization": f"Bearer {bearer}"})
                assert is_refusal(response) == (role < needed), (name, role)
                assert response.status_code < 400 or response.json()["error"]["code"] != "bug", name
    routed = (route.name for route, url in routes_in("console.urls", ABSENT_ROW) if resolve(url).namespace == "api")
    assert reached == set(routed)
    assert len(reached) > 60
    for page in ("/", "/tokens/", "/api/v1/docs"):
        assert is_refusal(Client().get(page, headers={"Authorization": f"Bearer {bearers[Role.ADMIN]}"}))


def says_ok(request):
    return HttpResponse("ok")


urlpatterns = [
    path("undeclared/", says_ok),
    path("viewers/", for_viewers(says_ok)),
    path("operators/", for_operators(says_ok)),
    *get_resolver("console.urls").url_patterns,
]


def limiting_to_viewer(get_response):
    def limited(request):
        request.role_limit = Role.VIEWER
        return get_response(request)

    return limited


@pytest.mark.urls(__name__)
def test_a_route_that_declares_no_role_is_refused_to_everybody(admin_client, queue_run):
    assert [admin_client.get(url).status_code for url in ("/undeclared/", "/viewers/")] == [403, 200]
    consumer, stream = JobConsumer.as_asgi(), queue_run().stream
    router = sockets.guarded_router([path("a/<stream>", consumer), path("b/<stream>", for_admins(consumer))])
    assert [is_accepted(f"/{each}/{stream}", admin_client, app=router) for each in "abc"] == [False, True, False]


@pytest.mark.urls(__name__)
def test_a_way_of_signing_in_can_grant_less_than_its_user_has(admin_client, settings):
    settings.MIDDLEWARE = [f"{__name__}.limiting_to_viewer", *settings.MIDDLEWARE]
    assert [admin_client.get(url).status_code for url in ("/viewers/", "/operators/")] == [200, 403]


@pytest.mark.parametrize(
    "lose_access",
    [
        lambda user, client: client.post("/logout/"),
        lambda user, client: services.change_user(user, is_active=False),
        lambda user, client: services.change_user(user, role=Role.VIEWER),
        lambda user, client: services.set_password(user, "a new password"),
        lambda user, client: services.remove_user(user),
    ],
    ids=["logout", "disabled", "demoted", "new password", "removed"],
)
def test_a_socket_ends_when_its_user_loses_access(lose_access, operator_client, queue_run, monkeypatch):
    monkeypatch.setattr(sockets, "RECHECK_S", 0.02)
    router, stream = (
        sockets.guarded_router([path("<stream>", for_operators(JobConsumer.as_asgi()))]),
        queue_run().stream,
    )

    @async_to_sync
    async def last_message(user):
        socket, accepted = await opened(f"/{stream}", operator_client, app=router)
        assert accepted
        assert await socket.receive_nothing(0.15)
        await sync_to_async(lose_access)(user, operator_client)
        return await socket.receive_output(20)

    assert last_message(services.user_named("operator")) == {"type": "websocket.close", "code": sockets.LOST_ACCESS}


def test_a_socket_of_a_session_from_the_proxy_must_come_through_it(client, settings, queue_run):
    settings.SSO_HEADER, settings.TRUSTED_PROXIES = "X-User", [ip_network("127.0.0.1")]
    client.get("/", headers={"X-User": "new"})
    url, header = f"/ws/jobs/{queue_run().stream}/", {"x-user": "new"}
    assert is_accepted(url, client, **header)
    assert not is_accepted(url, client)
    assert not is_accepted(url, client, peer="10.0.0.9", **header)


def offers_on(page, url):
    """The method and address of each link and form."""
    for link in re.findall(r'<a [^>]*href="(/[^"?#]*)', page):
        yield "GET", unescape(link)
    for form in re.findall(r"<form[^>]*>(?=(?:(?!</form>).)*<button)", page, re.DOTALL):
        action = re.search(r'action="([^"]+)', form)
        yield "POST" if 'method="post"' in form else "GET", action[1] if action else url
    for action in re.findall(r'formaction="([^"]+)', page):
        yield "POST", action


@pytest.mark.slow
def test_no_page_offers_what_a_role_cannot_use_or_has_an_inline_script(client_of, chosen, queue_run):
    execute(queue_run())
    admin = client_of(Role.ADMIN)
    admin.post(admin.post(f"/factsheets/runs/{Run.objects.get().pk}/").url + "share/")
    admin.post(
        "/what-if/new-experiment/",
        {"text": admin.get("/what-if/new-experiment/?scenario=bins").context["form"].initial["text"]},
    )
    start_demo(created_by="test")
    request_stop(start_demo(created_by="test"), pause=True)
    for role in (Role.VIEWER, Role.OPERATOR, Role.ADMIN):
        client, waiting, seen = client_of(role), ["/"], {"/"}
        while waiting:
            response = client.get(url := waiting.pop())
            assert not is_refusal(response), (role, url)
            if not response["Content-Type"].startswith("text/html"):
                continue
            assert not re.search(r'<script(?![^>]*( src=|type="application/json"))|<[^>]+ on[a-z]+=', response.text), (
                url
            )
            for method, offered in offers_on(response.text, url):
                assert role >= access_of(resolve(offered).func).needed_for(method), (role, url, offered)
                if method == "GET" and offered not in seen:
                    seen.add(offered)
                    waiting.append(offered)
        assert len(seen) > 15
