import json
import re
from datetime import timedelta
from ipaddress import ip_network

import pytest
from django.core import serializers
from django.test import Client
from django.utils import timezone

from console.accounts import services as users
from console.accounts.roles import Role
from console.audit.models import Entry
from console.cli import main
from console.tokens.models import Token
from console.tokens.services import make_token
from tests.support.api import Api


def status_with(secret):
    return Client().get("/api/v1/runs", headers={"Authorization": f"Bearer {secret}"}).status_code


def test_the_page_shows_a_token_once_stores_only_its_hash_and_revokes_it(operator_client):
    made = operator_client.post("/tokens/", {"name": "ci", "role": "operator", "days": 30})
    secret = re.search(r"tailtuner_[0-9a-f]{64}", made.text)[0]
    assert "no-store" in made["Cache-Control"]
    assert status_with(secret) == 200
    assert Token.objects.get().last_used_at
    kept = serializers.serialize("json", [*Token.objects.all(), *Entry.objects.all()])
    assert secret[10:-4] not in kept + operator_client.get("/tokens/").text
    revoke = f"/tokens/{Token.objects.get().pk}/revoke/"
    assert ("cannot be undone" in operator_client.get(revoke).text, status_with(secret)) == (True, 200)
    operator_client.post(revoke)
    assert status_with(secret) == 401
    assert list(Entry.objects.filter(kind="token").values_list("action", flat=True)) == ["revoked", "created"]


def test_reloading_makes_no_second_token_but_the_form_opened_anew_does(operator_client):
    def filled_in():
        csrf = re.search(r'name="csrfmiddlewaretoken" value="(\w+)"', operator_client.get("/tokens/").text)[1]
        return {"name": "ci", "role": "operator", "days": 30, "csrfmiddlewaretoken": csrf}

    secret = re.search(r"tailtuner_[0-9a-f]{64}", operator_client.post("/tokens/", form := filled_in()).text)[0]
    again = operator_client.post("/tokens/", form, follow=True).text
    assert ("nothing new was made" in again, secret in again, Token.objects.count()) == (True, False, 1)
    assert status_with(secret) == 200
    operator_client.post("/tokens/", filled_in())
    assert Token.objects.count() == 2


@pytest.mark.parametrize("wrong", [{"role": "admin"}, {"days": 0}, {"days": 367}, {"name": " "}])
def test_the_page_refuses_a_higher_role_or_no_expiry(operator_client, wrong):
    response = operator_client.post("/tokens/", {"name": "ci", "role": "viewer", "days": 30} | wrong)
    assert list(response.context["form"].errors) == list(wrong)
    assert not Token.objects.exists()


@pytest.mark.parametrize(
    ("change", "statuses"),
    [
        (lambda api: None, (200, 201)),
        (lambda api: users.change_user(api.user, role=Role.VIEWER), (200, 403)),
        (lambda api: users.change_user(api.user, is_active=False), (401, 401)),
        (lambda api: users.remove_user(api.user), (401, 401)),
        (lambda api: Token.objects.update(expires_at=timezone.now() - timedelta(seconds=1)), (401, 401)),
        (lambda api: api(f"DELETE /tokens/{api.token.pk}"), (401, 401)),
    ],
    ids=["untouched", "demoted", "disabled", "removed", "expired", "revoked"],
)
def test_a_token_loses_what_its_user_loses(change, statuses):
    change(api := Api(Role.OPERATOR))
    assert (api.send("GET /runs").status_code, api.send("POST /workloads", {"name": "x"}).status_code) == statuses


def test_only_an_admin_sees_or_revokes_the_tokens_of_others(operator_client):
    admin, viewer = Api(Role.ADMIN), Api(Role.VIEWER)
    weak = Api(Role.VIEWER, admin.user)
    assert [each("GET /tokens")["count"] for each in (admin, viewer, weak)] == [3, 1, 2]
    assert viewer.refusal(f"DELETE /tokens/{admin.token.pk}") == (404, None)
    assert weak.refusal(f"DELETE /tokens/{admin.token.pk}") == (400, None)
    assert operator_client.post(f"/tokens/{admin.token.pk}/revoke/").status_code == 404
    admin(f"DELETE /tokens/{viewer.token.pk}")
    assert "revoked" in viewer.send("GET /tokens/current").json()["error"]["message"]


def test_the_header_of_single_sign_on_opens_no_operation(client, settings):
    settings.SSO_HEADER, settings.TRUSTED_PROXIES = "X-User", [ip_network("127.0.0.1")]
    assert [client.get(url, headers={"X-User": "new"}).status_code for url in ("/api/v1/runs", "/")] == [401, 200]


def test_the_command_prints_the_secret_alone_and_lists_without_it(capsys):
    users.add_user("deploy", role=Role.OPERATOR, password=None)
    for wrong in ("", "--user deploy --role admin", "--user deploy --days nan", "--user nobody"):
        assert main.run(f"token add ci {wrong}".split()) == 2
    assert main.run(["token", "add", "ci", "--user", "deploy"]) == 0
    secret = capsys.readouterr().out.strip()
    assert status_with(secret) == 200
    assert main.run(["token", "list", "--json"]) == 0
    listed = capsys.readouterr().out
    assert secret not in listed
    (token,) = json.loads(listed)["tokens"]
    assert (token["role"], token["ends_with"]) == ("operator", secret[-4:])
    assert main.run(["token", "revoke", str(token["token"])]) == 0
    assert status_with(secret) == 401


def test_tokens_are_searched_filtered_and_sorted(admin_client):
    def names(**query):
        return [token.name for token in admin_client.get("/tokens/", query).context["page"]]

    states = ["active", "expired", "revoked", "disabled"]
    for days, state in enumerate(states, start=1):
        make_token(users.add_user(f"{state}-user", role=Role.VIEWER, password=None), state, role=Role.VIEWER, days=days)
    Token.objects.filter(name="expired").update(expires_at=timezone.now() - timedelta(minutes=1))
    Token.objects.filter(name="revoked").update(revoked_at=timezone.now())
    users.change_user(users.user_named("disabled-user"), is_active=False)
    assert [names(state=state) for state in states] == [[token.state] for token in Token.objects.reverse()]
    assert (names(), names(sort="expiry")[:2]) == (states[::-1], ["expired", "active"])
    assert names(q="revoked-user") == ["revoked"]
    assert "No tokens yet" not in admin_client.get("/tokens/?q=nothing").text
