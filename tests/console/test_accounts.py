import io
import json
import re
from datetime import timedelta
from ipaddress import ip_network

import pytest
from django.conf import settings
from django.contrib.auth.models import User
from django.core.management import call_command
from django.db.models import F
from django.test import Client

from benchmarks.errors import BadInput
from benchmarks.processes import environment_without_secrets
from console.accounts import throttling
from console.accounts.configuration import sign_in_settings
from console.accounts.models import LoginAttempt
from console.accounts.roles import Role, role_of
from console.accounts.services import add_user, change_user, create_first_admin, login_path, remove_user
from console.audit.models import Entry
from console.cli import main
from tests.support.api import Api

PASSWORD = "a long password"
PROXY = "10.1.0.2"  # Only ever the test client's REMOTE_ADDR.


def log_in(name, password, address="10.0.0.1", **headers):
    form = {"username": name, "password": password}
    return Client(REMOTE_ADDR=address).post("/login/", form, headers=headers).status_code


def role_now(name):
    return role_of(User.objects.get(username=name))


@pytest.fixture
def viewer():
    return add_user("viewer", role=Role.VIEWER, password=PASSWORD)


@pytest.fixture
def behind_proxy(settings):
    settings.SSO_HEADER, settings.TRUSTED_PROXIES = "X-Forwarded-User", [ip_network("10.1.0.0/30")]
    return Client(REMOTE_ADDR=PROXY)


def status_as(client, name, **more):
    return client.get("/runs/", headers={"X-Forwarded-User": name}, **more).status_code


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


def test_an_admin_adds_changes_and_deletes_a_user(admin_client):
    form = {"name": "new", "role": "operator", "password": PASSWORD}
    for bad, field in (({"password": "short"}, "password"), ({"name": "a b"}, "name"), ({"name": "ADMIN"}, "name")):
        assert list(admin_client.post("/users/new/", form | bad).context["form"].errors) == [field]
    admin_client.post("/users/new/", form)
    assert (role_now("new"), log_in("new", PASSWORD)) == (Role.OPERATOR, 302)
    page = f"/users/{User.objects.get(username='new').pk}"
    assert admin_client.post(f"{page}/edit/", {"role": "admin", "password": "short"}).status_code == 200
    assert role_now("new") is Role.OPERATOR
    admin_client.post(f"{page}/edit/", {"role": "viewer"})
    assert (role_now("new"), log_in("new", PASSWORD)) == (Role.VIEWER, 302)
    admin_client.post(f"{page}/edit/", {"role": "viewer", "is_disabled": "on"})
    assert log_in("new", PASSWORD) == 200
    admin_client.post(f"{page}/delete/")
    assert User.objects.count() == 1


def test_the_last_admin_stays(admin_client, admin_user):
    other, page = add_user("other", role=Role.ADMIN, password=None), f"/users/{admin_user.pk}"
    change_user(other, is_active=False)
    for action, form in (
        ("edit", {"role": "operator"}),
        ("edit", {"role": "admin", "is_disabled": "on"}),
        ("delete", {}),
    ):
        assert "is the last admin" in admin_client.post(f"{page}/{action}/", form, follow=True).text
    assert role_now("admin") is Role.ADMIN
    change_user(other, is_active=True)
    remove_user(admin_user)
    with pytest.raises(BadInput, match="last admin"):
        remove_user(other)


def test_changing_ones_password_needs_the_old_one_and_ends_other_sessions(viewer):
    here, elsewhere = Client(), Client()
    for client in (here, elsewhere):
        client.force_login(viewer)
    form = {"old_password": "wrong", "new_password1": "another password", "new_password2": "another password"}
    assert list(here.post("/account/", form).context["form"].errors) == ["old_password"]
    here.post("/account/", form | {"old_password": PASSWORD})
    assert (here.get("/runs/").status_code, elsewhere.get("/runs/").status_code) == (200, 302)
    assert (log_in("viewer", PASSWORD), log_in("viewer", "another password")) == (200, 302)


def test_wrong_passwords_shut_one_address_out_for_a_while(viewer):
    assert [log_in("viewer", "wrong") for _ in range(6)] == [200] * 5 + [429]
    assert log_in("viewer", "") == 200  # An empty form is no success, which would clear the count.
    assert log_in("viewer", PASSWORD) == 429
    assert log_in("viewer", PASSWORD, x_forwarded_for="10.9.9.9") == 429
    assert log_in("viewer", PASSWORD, "10.0.0.2") == 302
    LoginAttempt.objects.update(at=F("at") - throttling.WINDOW - timedelta(seconds=1))
    assert log_in("viewer", PASSWORD) == 302
    assert not LoginAttempt.objects.exists()


def test_guesses_are_limited_for_a_name_for_an_address_and_for_a_network(viewer, monkeypatch):
    monkeypatch.setattr(throttling, "MOST_FOR_NAME", 3)
    monkeypatch.setattr(throttling, "MOST_FOR_ADDRESS", 2)
    assert [log_in("viewer", "wrong", f"10.0.1.{number}") for number in range(4)] == [200, 200, 200, 429]
    assert [log_in(f"name{number}", "wrong") for number in range(3)] == [200, 200, 429]
    assert [log_in(f"name{number}", "wrong", f"2001:db8::{number}") for number in range(3)] == [200, 200, 429]


def test_a_guess_counts_while_it_is_being_checked(monkeypatch):
    monkeypatch.setattr(throttling, "MOST_FOR_NAME_AT_ADDRESS", 1)
    with throttling.counting_failure("viewer", "10.0.0.1"):
        assert log_in("viewer", "wrong") == 429


def test_behind_a_proxy_the_client_is_the_address_that_the_proxy_saw(viewer, behind_proxy):
    log_in("viewer", "wrong", PROXY, x_forwarded_for="10.6.6.6, 10.0.0.7")
    assert LoginAttempt.objects.get().address == "10.0.0.7"


def test_only_the_proxy_signs_in_by_header(behind_proxy):
    assert status_as(Client(REMOTE_ADDR="10.1.0.9"), "new", HTTP_X_FORWARDED_FOR=PROXY) == 302
    assert not User.objects.exists()
    assert status_as(behind_proxy, "new") == 200
    assert role_now("new") is Role.VIEWER
    assert {(entry.actor, entry.via) for entry in Entry.objects.all()} == {("new", "single sign-on")}
    assert status_as(behind_proxy, "new", REMOTE_ADDR="10.1.0.9") == 302


def test_the_header_is_ignored_unless_it_is_configured(settings):
    settings.TRUSTED_PROXIES = [ip_network(PROXY)]
    assert status_as(Client(REMOTE_ADDR=PROXY), "new") == 302


def test_a_session_from_the_proxy_follows_its_header(behind_proxy):
    status_as(behind_proxy, "first")
    assert behind_proxy.get("/account/", headers={"X-Forwarded-User": "second"}).context["user"].username == "second"
    assert behind_proxy.post("/account/", headers={"X-Forwarded-User": "second"}).status_code == 403
    assert behind_proxy.get("/runs/").status_code == 302


def test_the_proxy_cannot_name_just_anyone(behind_proxy, admin_user, settings):
    change_user(add_user("left", role=Role.OPERATOR, password=None), is_active=False)
    assert {status_as(behind_proxy, name) for name in ("admin", "Admin", "left", "one,two", "x" * 151)} == {302}
    settings.SSO_ROLE = Role.NONE
    add_user("known", role=Role.OPERATOR, password=None)
    assert (status_as(behind_proxy, "unknown"), status_as(behind_proxy, "known")) == (302, 200)


@pytest.mark.parametrize(
    "variables",
    [
        {"SSO_HEADER": "X-User"},
        {"SSO_HEADER": "X_User", "TRUSTED_PROXIES": PROXY},
        {"TRUSTED_PROXIES": "0.0.0.0/0"},
        {"TRUSTED_PROXIES": "proxy"},
        {"SSO_ROLE": "admin"},
    ],
)
def test_unsafe_sign_in_settings_are_refused(monkeypatch, variables):
    for name, value in variables.items():
        monkeypatch.setenv(f"TAILTUNER_{name}", value)
    with pytest.raises(BadInput, match=f"TAILTUNER_{next(iter(variables))}"):
        sign_in_settings()


def test_the_user_command(monkeypatch, capsys):
    def tailtuner(line, piped=b""):
        monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(piped)))
        capsys.readouterr()
        return main.run(["user", *line.split()])

    monkeypatch.setattr(main, "_get_ready", lambda handler: None)
    assert tailtuner("add first --role admin") == 2
    assert tailtuner("add first --role admin", b"\xff\xfe") == 2
    assert tailtuner("add first --role admin", f"{PASSWORD}\r\n".encode()) == 0
    monkeypatch.setenv("TAILTUNER_PASSWORD", "from a variable")
    assert "TAILTUNER_PASSWORD" not in environment_without_secrets()
    assert [tailtuner(line) for line in ("add first", "add first --if-missing", "add second")] == [2, 0, 0]
    assert (log_in("first", PASSWORD), log_in("second", "from a variable")) == (302, 302)
    assert {tailtuner(line) for line in ("remove first", "disable first", "role first viewer", "enable nobody")} == {2}
    assert {tailtuner(line) for line in ("role second admin", "remove first", "password second --no-password")} == {0}
    tailtuner("list --json")
    (user,) = json.loads(capsys.readouterr().out)["users"]
    assert (user["name"], user["role"], user["has_password"]) == ("second", "admin", False)
    assert Entry.objects.get(action="deleted").via == "command line"


def test_users_are_searched_filtered_and_sorted(admin_client):
    def names(**query):
        return [user.username for user in admin_client.get("/users/", query).context["page"]]

    add_user("zoe", role=Role.OPERATOR, password=None)
    change_user(add_user("bo", role=Role.VIEWER, password=None), is_active=False)
    assert (names(), names(sort="oldest")) == (["admin", "bo", "zoe"], ["admin", "zoe", "bo"])
    assert [names(role=role) for role in ("viewer", "operator", "admin")] == [["bo"], ["zoe"], ["admin"]]
    assert (names(state="disabled"), names(q="ZO"), names(sort="last login")[0]) == (["bo"], ["zoe"], "admin")
    assert "Nothing matches" in admin_client.get("/users/?q=nobody").text


def test_a_link_for_a_disabled_user_says_so():
    change_user(add_user("away", role=Role.VIEWER, password=None), is_active=False)
    with pytest.raises(BadInput, match="tailtuner user enable away"):
        login_path("away")


def test_enabling_a_user_revives_no_session_link_or_token(viewer, admin_client):
    (session := Client()).force_login(viewer)
    link, api = login_path("viewer"), Api(Role.VIEWER, user=viewer)
    change_user(viewer, is_active=False)
    change_user(viewer, is_active=True)
    assert (session.get("/runs/").status_code, Client().get(link).url) == (302, "/login/")
    assert api.send("GET /runs").status_code == 401
    assert admin_client.get("/runs/").status_code == 200
    assert (Client().get(login_path("viewer")).url, log_in("viewer", PASSWORD)) == ("/", 302)


def test_saving_an_active_user_ends_nothing(viewer):
    (session := Client()).force_login(viewer)
    link, api = login_path("viewer"), Api(Role.VIEWER, user=viewer)
    change_user(viewer, role=Role.OPERATOR, is_active=True)
    assert (session.get("/runs/").status_code, api.send("GET /runs").status_code) == (200, 200)
    assert Client().get(link).url == "/"


@pytest.mark.parametrize("password", ["password", "Password1", "qwertyuiop", "83749201756", "margaret.h"])
def test_a_password_that_is_easy_to_guess_is_refused_every_way_in(admin_client, monkeypatch, password):
    user = add_user("margaret.h", role=Role.VIEWER, password=PASSWORD)
    page = admin_client.post(f"/users/{user.pk}/edit/", {"role": "viewer", "password": password})
    assert list(page.context["form"].errors) == ["password"]
    assert Api().refusal("PATCH /users/margaret.h", {"password": password})[1] == "password"
    monkeypatch.setenv("TAILTUNER_PASSWORD", password)
    assert main.run(["user", "password", "margaret.h"]) == 2
    (own := Client()).force_login(user)
    own.post("/account/", {"old_password": PASSWORD, "new_password1": password, "new_password2": password})
    assert log_in("margaret.h", PASSWORD) == 302


def test_a_users_activity_is_theirs_alone(admin_client):
    for name in ("ann", "joanna", "an"):
        user = add_user(name, role=Role.VIEWER, password=None)
        if name != "an":
            Client().force_login(user)
    links = re.findall(r'href="(/audit/\?actor=(an+))"', admin_client.get("/users/").text)
    seen = {name: {entry.actor for entry in admin_client.get(link).context["page"]} for link, name in links}
    assert seen == {"an": set(), "ann": {"ann"}}
