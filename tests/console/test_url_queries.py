"""A URL's query can hold a token: it is sent as given, stored encrypted, and shown nowhere."""

import pytest

from console.accounts.roles import Role, acting_as, command_line_actor
from console.cli import main
from console.core.secrets import Secrets
from console.jobs.services import execute
from console.schedules.models import Schedule
from console.settings_file.services import export_yaml, load_yaml
from console.studies.models import Study
from console.targets.models import Target
from console.targets.selectors import endpoint_of
from tests.console.test_targets import FORM, everything_stored, page_after_check
from tests.support.api import Api
from tests.support.meters import exporter

METER = "http://127.0.0.1:2/metrics"


def whole_meter(target):
    return Secrets.unseal(target.sealed_secrets).whole_url(target.power_url)


def test_a_meter_hears_its_query_from_a_test_and_a_run_and_nothing_keeps_it(admin_client, serve, queue_run):
    with exporter() as meter:
        admin_client.post("/targets/new/", FORM | {"address": serve().url, "power_url": f"{meter.url}?token=hush"})
        target = Target.objects.get(name="gpu")
        shown = page_after_check(admin_client, target)
        assert meter.paths_seen.pop() == "/metrics?token=hush"
        run = queue_run(on=target)
        shown += everything_stored()
        execute(run)
    assert meter.paths_seen == {"/metrics?token=hush"}
    assert "hush" not in shown + everything_stored() + admin_client.get(run.get_absolute_url()).text


@pytest.mark.slow
def test_a_sweeps_runs_send_the_meters_query_too(serve):
    with exporter() as meter:
        load = "--concurrency 1,2 --duration 0.3 --warmup 0 --prompt-tokens 8 --output-tokens 4"
        Api().command(*f"sweep --url {serve().url} --power-url {meter.url}?token=hush {load}".split())
        assert execute(Study.objects.get())
    assert (meter.paths_seen, "hush" in everything_stored()) == ({"/metrics?token=hush"}, False)


def test_a_base_urls_query_is_withheld_unless_it_is_only_a_version(admin_client):
    api = Api()
    for name, query, shown in [("a", "code=hush&x=1", "…"), ("b", "api-version=2024-10-21", "api-version=2024-10-21")]:
        made = api("POST /targets", {"name": name, "url": f"http://127.0.0.1:2/v1?{query}", "api_key": "sk-kept"})
        assert made["url"] == f"http://127.0.0.1:2?{shown}"
        edit = f"/targets/{Target.objects.get(name=name).pk}/edit/"
        assert admin_client.post(edit, FORM | {"name": name, "address": made["url"]}).status_code == 302
        endpoint = endpoint_of(Target.objects.get(name=name))
        assert (endpoint.query, endpoint.api_key) == (query, "sk-kept")
    assert api.refusal("PATCH /targets/a", {"url": "http://127.0.0.1:3?…"})[1] == "url"
    assert "hush" not in everything_stored()


def test_a_query_takes_no_admin_unless_a_key_would_follow_it():
    operator = Api(Role.OPERATOR)
    assert not operator("POST /targets", {"name": "a", "url": "127.0.0.1:2?code=one"})["has_credentials"]
    operator("PATCH /targets/a", {"url": "127.0.0.1:3?code=two", "power_url": f"{METER}?token=hush"})
    Api()("PATCH /targets/a", {"api_key": "sk-admins"})
    operator("PATCH /targets/a", {"power_url": f"{METER}?token=new"})
    assert operator.refusal("PATCH /targets/a", {"url": "127.0.0.1:3?code=three"})[1] == "url"
    endpoint = endpoint_of(target := Target.objects.get())
    assert (endpoint.query, endpoint.api_key, whole_meter(target)) == ("code=two", "sk-admins", f"{METER}?token=new")


def test_a_schedules_own_meter_keeps_its_query_through_a_settings_file():
    for line in (
        f"target add gpu --url 127.0.0.1:2?code=hush-1 --power-url {METER}?token=hush-2",
        f"schedule add own --cron @daily -- bench --rate 1 --target gpu --power-url {METER}?token=hush-3",
        "schedule add plain --cron @daily -- bench --rate 1 --target gpu",
    ):
        assert main.run(line.split()) == 0

    def meters():
        return [whole_meter(each.target_to_load()) for each in Schedule.objects.all()]

    assert meters() == [f"{METER}?token=hush-3", f"{METER}?token=hush-2"]
    exported = export_yaml()
    assert "hush" not in exported + everything_stored()
    with acting_as(command_line_actor()):
        assert load_yaml(exported, secrets={}) == []
        load_yaml(exported, secrets={"TAILTUNER_SECRET_TARGET_GPU_URL": "127.0.0.1:2?code=new"})
    assert meters() == [f"{METER}?token=hush-3", f"{METER}?token=hush-2"]
    assert endpoint_of(Target.objects.get()).query == "code=new"
