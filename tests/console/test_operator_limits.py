"""An operator can neither have a command of their own run, nor get at a credential."""

import pytest
import trustme

from console.accounts.roles import Role
from console.accounts.services import add_user
from console.audit.models import Entry
from console.core.secrets import Secrets
from console.jobs.services import execute
from console.studies.models import Study
from console.targets.models import Target
from tests.support.api import Api

ATTACHED = {"name": "keyed", "start_timeout_s": 30, "access": "attached", "address": "127.0.0.1:1"}
MANAGED = {
    "name": "managed",
    "start_timeout_s": 30,
    "access": "managed",
    "launch": "vllm serve m --plugin own",
    "declarations": "plugin=--plugin\nblock_size=--block-size\npreload=env:LD_PRELOAD",
}


@pytest.fixture
def stored(admin_client):
    admin_client.post("/targets/new/", ATTACHED | {"api_key": "sk-stored"})
    admin_client.post("/targets/new/", MANAGED)
    return {target.name: target for target in Target.objects.filter(name__in=["keyed", "managed"])}


@pytest.mark.parametrize(
    ("form", "change"),
    [
        (ATTACHED, {"address": "127.0.0.1:2"}),
        (ATTACHED, {"address": "127.0.0.1:1/other"}),
        (ATTACHED, {"queue": "mine"}),
        (ATTACHED, {"ca_pem": trustme.CA().cert_pem.bytes().decode()}),
        (ATTACHED, {"access": "managed", "launch": "program"}),
        (MANAGED, {"launch": "X=1 vllm serve m --plugin own"}),
        (MANAGED, {"access": "attached", "address": "127.0.0.1:2"}),
        (MANAGED, {"queue": "mine"}),
        (MANAGED, {"declarations": "path=env:PATH"}),
        (MANAGED, {"settings": "preload=mine.so"}),
        (MANAGED, {"settings": "plugin=mine"}),
        (MANAGED, {"settings": "quantization=a;b"}),
    ],
    ids=lambda value: value.get("name") or "+".join(value),
)
def test_an_edit_that_takes_an_admin(stored, admin_client, operator_client, form, change):
    edit, before = f"/targets/{stored[form['name']].pk}/edit/", list(Target.objects.values())
    assert "Only an admin" in str(operator_client.post(edit, form | change).context["form"].errors)
    assert list(Target.objects.values()) == before
    assert admin_client.post(edit, form | change).status_code == 302


def test_only_an_admin_allows_live_changes_and_an_attached_server_needs_its_token(
    stored, admin_client, operator_client
):
    def opt_ins():
        return list(Target.objects.values_list("live_rollouts", "live_studies"))

    keyed, managed = (f"/targets/{each.pk}/edit/" for each in stored.values())
    operator, both = Api(Role.OPERATOR), {"live_rollouts": True, "live_studies": True}
    assert operator_client.post(managed, MANAGED | both).status_code == 302
    for change in ({"live_rollouts": True}, {"live_studies": True}, {"live_token": "mine"}):
        assert "Only an admin" in operator.send("PATCH /targets/managed", change).text
    assert "need its token" in admin_client.post(keyed, ATTACHED | both).text
    assert opt_ins() == [(False, False)] * 2

    admin_client.post(keyed, ATTACHED | {"live_studies": True, "live_token": "live-hunter2"})
    admin_client.post(managed, MANAGED | both)
    assert operator_client.post(managed, MANAGED).status_code == 302
    assert opt_ins() == [(False, True), (True, True)]
    changes = str(list(Entry.objects.values_list("changes")))
    assert all(name in changes for name in ("live_studies", "live_token"))
    assert "hunter2" not in f"{changes}{admin_client.get(keyed).text}{operator('GET /targets')}"

    moved = Api(Role.ADMIN)("PATCH /targets/keyed", {"url": "127.0.0.1:2"})
    assert (moved["live_studies"], moved["has_credentials"]) == (False, False)


def test_an_operator_changes_the_rest_and_leaves_credentials_as_they_are(stored, operator_client):
    keyed, managed = stored["keyed"], stored["managed"]
    ignored = {"api_key": "sk-other", "headers": "Host: other", "forget_secrets": "on"}
    operator_client.post(f"/targets/{keyed.pk}/edit/", ATTACHED | ignored | {"gpu_model": "L4"})
    operator_client.post("/targets/new/", ATTACHED | ignored | {"name": "own", "queue": "mine"})
    settings = {"settings": "block_size=32 quantization=fp8 plugin=own", "model": "$(x) --plugin mine"}
    operator_client.post(f"/targets/{managed.pk}/edit/", MANAGED | settings)
    keyed, managed, own = Target.objects.all()
    assert (keyed.gpu_model, Secrets.unseal(keyed.sealed_secrets)) == ("L4", Secrets(api_key="sk-stored"))
    assert (own.queue, own.sealed_secrets) == ("mine", "")
    assert str(managed.spec.command_with({})) == "vllm serve m --quantization fp8 --plugin own --block-size 32"
    assert [operator_client.post(f"/targets/{each.pk}/delete/").status_code for each in (keyed, own)] == [403, 302]
    page = operator_client.get(f"/targets/{keyed.pk}/edit/").text
    assert not any(text in page for text in ("/delete/", 'name="api_key"', "sk-stored"))


@pytest.mark.parametrize(
    "knobs",
    [
        {"knob_preload_values": "1,mine.so"},
        {"knob_plugin_start": "mine"},
        {"knob_kv_cache_dtype_values": "auto,`x`"},
    ],
)
def test_a_study_cannot_carry_an_operators_text_into_the_command(stored, chosen, admin_client, operator_client, knobs):
    form = chosen | {"target": stored["managed"].pk, "strategy": "random", "budget": "10m"}
    form |= {"knob_concurrency_values": "1,8", "knob_block_size_values": "16,32"}
    assert "Only an admin may give" in operator_client.post("/studies/new/", form | knobs).text
    assert not Study.objects.exists()
    assert operator_client.post("/studies/new/", form).status_code == 302
    assert admin_client.post("/studies/new/", form | knobs).status_code == 302


def test_a_viewer_is_not_shown_a_factsheets_link(client, admin_client, queue_run):
    execute(run := queue_run())
    page = admin_client.post(f"/factsheets/runs/{run.pk}/").url
    admin_client.post(f"{page}share/")
    client.force_login(add_user("viewer", role=Role.VIEWER, password=None))
    assert ["/shared/" in each.get(page).text for each in (admin_client, client)] == [True, False]
