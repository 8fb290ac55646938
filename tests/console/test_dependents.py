"""Deleting or stopping something says what depends on it."""

import pytest

from benchmarks.errors import BadInput
from console.accounts.roles import Actor, Role, acting_as, command_line_actor
from console.accounts.services import add_user
from console.alerts.receivers import save_receiver
from console.cli import main
from console.gateways.models import Gateway, Shift
from console.gateways.services import set_members
from console.monitoring.services import save_monitor
from console.schedules.models import Schedule
from console.settings_file.services import load_yaml
from console.slos.models import StoredSlo
from console.targets.models import Server, Target
from console.targets.services import check_removal
from tests.console.test_schedules import managed, schedule_on
from tests.support.api import Api


@pytest.fixture(autouse=True)
def _as_admin():
    with acting_as(command_line_actor()):
        yield


def warnings_on(client, path):
    return client.get(path).context["warnings"]


def test_deleting_a_target_names_all_that_depend_on_it(admin_client, target):
    page = f"/targets/{target.pk}/delete/"
    other = Target.objects.create(name="other", url="http://127.0.0.1:9")
    schedule_on(other, name="feeder")
    assert warnings_on(admin_client, page) == []
    schedule_on(target)
    Schedule.objects.filter(name="feeder").update(rollout_target=target)
    save_monitor(target, slo=["e2e:p99<=2s"])
    Gateway.objects.create(name="chat", staging=target)
    save_receiver("pager", url="http://127.0.0.1:9/hook", format="webhook", target_names=[target.name])
    text = admin_client.get(page).text
    expected = ("schedule nightly runs on", "schedule feeder rolls", "monitor of emulated", "gateway chat", "pager")
    assert [words for words in expected if words not in text] == []


def test_a_deployment_is_not_deleted_under_a_run_but_an_attached_target_is(queue_run, target):
    queue_run()
    check_removal(target)
    target.launcher = {"kubernetes": {"namespace": "serving", "deployment": "llama", "url": "http://127.0.0.1:9"}}
    with pytest.raises(BadInput, match="is under way"):
        check_removal(target)


def test_the_api_and_a_settings_file_say_it_too(target, tmp_path, capsys):
    schedule_on(target, name="nächtlich")
    (file := tmp_path / "settings.yaml").write_text("format: 1\ntargets: {}\n")
    assert main.run(["settings", "load", str(file), "--prune", "--dry-run"]) == 0
    assert "The schedule nächtlich runs on emulated" in capsys.readouterr().out
    assert load_yaml(file.read_text() + "schedules: {}\n", secrets={}, prune=True, dry_run=True)[-1].warnings == []
    answer = Api().send("DELETE /targets/emulated")
    assert (answer.status_code, "chtlich runs on emulated" in answer["Tailtuner-Warning"]) == (204, True)


def test_a_target_that_a_shift_is_moving_traffic_to_is_not_deleted(admin_client, target):
    other = Target.objects.create(name="other", url="http://127.0.0.1:9")
    steps = {"slo_specs": ["e2e:p99<=2s"], "percents": [100], "step_s": 1}
    shift = Shift.objects.create(**other.job_fields(), gateway=Gateway.objects.create(name="chat"), **steps)
    shift.new_targets.add(other, target)
    assert "is under way on emulated" in admin_client.post(f"/targets/{target.pk}/delete/", follow=True).text
    Shift.objects.update(state="completed")
    admin_client.post(f"/targets/{target.pk}/delete/")
    assert list(Target.objects.all()) == [other]


def test_deleting_an_slo_leaves_its_latest_objectives_to_those_that_followed_it(admin_client, target):
    slo = StoredSlo.objects.create(name="usual", objectives="e2e:p99<=2s")
    monitor = save_monitor(target, slo=slo)
    gateway = Gateway.objects.create(name="chat", stored_slo=slo, objectives=slo.objectives)
    admin_client.post(f"/slos/{slo.pk}/edit/", {"name": "usual", "objectives": "e2e:p99<=5s"})
    said = " ".join(warnings_on(admin_client, f"/slos/{slo.pk}/delete/"))
    assert ("gateway chat" in said, "monitor of emulated" in said) == (True, True)
    admin_client.post(f"/slos/{slo.pk}/delete/")
    for row in (monitor, gateway):
        assert list(map(str, type(row).objects.get().slo)) == ["e2e:p99<=5s"]


def test_stopping_a_gateways_only_replica_says_so(admin_client):
    page = f"/targets/{(target := managed('prod')).pk}/stop/"
    Server.objects.create(target=target, url="http://127.0.0.1:9")
    assert warnings_on(admin_client, page) == []
    set_members(Gateway.objects.create(name="chat"), [target])
    assert "gateway chat" in admin_client.get(page).text
    assert "gateway chat" in Api()("POST /targets/prod/stop")["warnings"][0]


def test_a_gateways_replica_takes_no_query_that_the_gateway_would_drop(target):
    set_members(Gateway.objects.create(name="chat"), [target])
    assert Api().refusal("PATCH /targets/emulated", {"url": f"{target.url}?api-version=1"}) == (400, "url")


def test_shutting_out_a_schedules_author_says_that_it_will_fail(admin_client, target, capsys):
    author, said = add_user("ann", role=Role.OPERATOR, password=None), "The schedule nightly acts as ann"
    with acting_as(Actor("ann", "page", Role.OPERATOR)):
        schedule_on(target)
    assert said in admin_client.get(f"/users/{author.pk}/delete/").text
    for form, is_said in [({"role": "admin"}, False), ({"role": "admin", "is_disabled": "on"}, True)]:
        assert (said in admin_client.post(f"/users/{author.pk}/edit/", form, follow=True).text) == is_said
    assert said in Api().send("PATCH /users/ann", {"active": False})["Tailtuner-Warning"]
    for command in ("role ann viewer", "disable ann", "remove ann"):
        assert main.run(["user", *command.split()]) == 0
        assert said in "".join(capsys.readouterr())
