"""An edit page that stood open while someone else changed its row."""

import pytest
from django.contrib.auth.models import User
from django.urls import reverse

from benchmarks.slo import parse_slo
from benchmarks.workloads.spec import Load
from console.accounts.roles import Role, acting_as, command_line_actor, role_of
from console.accounts.services import add_user, change_user
from console.alerts.receivers import save_receiver
from console.gateways.models import Gateway
from console.gateways.services import set_members
from console.monitoring.services import save_monitor
from console.schedules.job import ScheduledJob
from console.schedules.services import save_schedule
from console.slos.models import StoredSlo
from console.targets.models import Target
from console.workloads.models import StoredWorkload
from tests.support.forms import Sent
from tests.support.measuring import SHORT


def schedule(target):
    job = ScheduledJob.of(
        target=target, slo=parse_slo(["e2e:p99<=5s"]), workload=SHORT, load=Load(concurrency=2, requests=6)
    )
    with acting_as(command_line_actor()):
        return save_schedule("nightly", cron="0 3 * * *", job=job, target=target)


def gateway(target):
    set_members(row := Gateway.objects.create(name="chat"), [target])
    return row


# What makes the row, one person's change, and another's.
EDITS = {
    "target": (lambda target: target, {"limits": ["One\r\nTwo"], "price_per_hour": ["2.5"]}, {"gpu_model": ["L4"]}),
    "slo": (
        lambda _: StoredSlo.objects.create(name="a", objectives="e2e:p99<=2s\nttft:p99<=1s"),
        {"objectives": ["e2e:p99<=3s"]},
        {"name": ["b"]},
    ),
    "workload": (lambda _: StoredWorkload.objects.create(name="a"), {"prompt_tokens": ["9"]}, {"name": ["b"]}),
    "user": (lambda _: add_user("a", role=Role.VIEWER, password=None), {"is_disabled": ["on"]}, {"role": ["operator"]}),
    "gateway": (gateway, {"chosen": ["limit=48"]}, {"name": ["b"]}),
    "schedule": (schedule, {"publishes": ["on"], "time_zone": ["Europe/Paris"]}, {"cron": ["0 4 * * *"]}),
    "monitor": (
        lambda target: save_monitor(target, slo=["e2e:p99<=2s"]).target,
        {"probe": ["on"]},
        {"slo": ["e2e:p99<=5s"]},
    ),
    "receiver": (
        lambda _: save_receiver("team", url="http://127.0.0.1:9/hook", format="webhook"),
        {"targets": ["emulated"]},
        {"least_severity": ["page"]},
    ),
}


@pytest.mark.parametrize("kind", EDITS)
def test_a_stale_form_undoes_nothing_and_keeps_what_was_typed(admin_client, target, kind):
    make, theirs, mine = EDITS[kind]
    with acting_as(command_line_actor()):
        page = reverse(f"{kind}-edit", args=[make(target).pk])

    def shown(names):
        now = Sent(admin_client.get(page)).values
        return {name: now.get(name) for name in names}

    opened = Sent(admin_client.get(page)).values
    assert admin_client.post(page, opened | theirs).status_code == 302
    refused = admin_client.post(page, opened | mine)
    assert ("nothing was saved" in refused.text, shown(theirs)) == (True, theirs)
    assert shown(mine) != mine
    assert admin_client.post(page, Sent(refused).values).status_code == 302
    assert shown(theirs | mine) == theirs | mine


def test_a_stale_form_does_not_enable_a_user_who_was_disabled_elsewhere(admin_client):
    user = add_user("ann", role=Role.ADMIN, password=None)
    opened = Sent(admin_client.get(page := f"/users/{user.pk}/edit/")).values
    change_user(user, is_active=False)
    admin_client.post(page, opened)
    assert role_of(User.objects.get(pk=user.pk)) is Role.NONE


def test_two_changes_of_one_field_are_shown_together_and_the_same_change_twice_is_no_conflict(admin_client, target):
    opened = Sent(admin_client.get(page := f"/targets/{target.pk}/edit/")).values
    Target.objects.update(gpu_model="<i>A100</i>")
    refused = admin_client.post(page, opened | {"gpu_model": ["L4"]})
    assert "replaces their value: &lt;i&gt;A100" in refused.text
    for form in (Sent(refused).values, opened | {"gpu_model": ["L4"]}):
        assert admin_client.post(page, form).status_code == 302
    assert Target.objects.get().gpu_model == "L4"


def test_a_refused_form_asks_again_for_a_key_that_it_cannot_show(admin_client, target):
    opened = Sent(admin_client.get(page := f"/targets/{target.pk}/edit/")).values
    Target.objects.update(gpu_model="A100")
    refused = admin_client.post(page, opened | {"api_key": ["sk-new"]}).text
    assert ("Give these again: API key." in refused, "sk-new" in refused) == (True, False)
    assert "Give these again" not in admin_client.post(page, opened).text


def test_a_form_that_starts_a_job_is_never_stale(operator_client, chosen):
    opened = Sent(operator_client.get("/runs/new/")).values
    Target.objects.create(name="newer", url="http://127.0.0.1:9")
    assert operator_client.post("/runs/new/", opened).status_code == 302


@pytest.mark.parametrize("garbled", ["", "{", "3", '{"name": 3}', "[1]"])
def test_a_garbled_record_of_the_opened_form_is_no_crash(admin_client, garbled):
    slo = StoredSlo.objects.create(name="a", objectives="e2e:p99<=2s")
    form = {"name": "b", "objectives": slo.objectives, "as_opened": garbled}
    assert admin_client.post(f"/slos/{slo.pk}/edit/", form).status_code in (200, 302)
