import re
import time
from datetime import timedelta
from random import Random
from types import SimpleNamespace

import msgspec
import pytest
from django.test import Client
from django.utils import timezone

from benchmarks.errors import BadInput
from benchmarks.monitoring.histograms import Tally
from benchmarks.record_layout import gap_bin, pack_gaps
from benchmarks.slo import parse_slo
from console.audit.models import Entry
from console.core.secrets import Secrets
from console.gateways import services
from console.gateways.expiry import RULES
from console.gateways.jobs import judge_step
from console.gateways.models import Batch, CallerKey, Drain, Gateway, Instance, Shift
from console.gateways.summaries import gateway_context
from console.gateways.traffic import store_batch, traffic_of
from console.gateways.upstreams import drain
from console.jobs.models import State
from console.jobs.services import request_stop
from console.monitoring.models import Monitor, Source, Status
from console.runs.models import Run
from console.slos.models import StoredSlo
from console.studies.models import Study
from console.targets.models import Target, Upkeep
from console.targets.selectors import outage_warnings
from console.targets.services import check_removal
from console.workloads.services import with_data
from gateway.records import SYNC_PATH, InstanceReport, Record
from gateway.settings import Settings
from tests.support.api import Api

SLO = "e2e:p99<=2s"


@pytest.fixture
def blue():
    return Target.objects.create(
        name="blue", url="http://127.0.0.1:1", sealed_secrets=Secrets(api_key="sk-blue").seal()
    )


@pytest.fixture
def green():
    return Target.objects.create(name="green", url="http://127.0.0.1:2")


@pytest.fixture
def gateway(blue):
    gateway = Gateway.objects.create(name="chat", stored_slo=StoredSlo.objects.create(name="2 s", objectives=SLO))
    services.set_members(gateway, [blue])
    return gateway


@pytest.fixture
def sync(gateway):
    token = services.new_token(gateway)

    def post(token=token, **fields):
        body = msgspec.json.encode(InstanceReport(**{"instance": "a", "clock_s": time.time()} | fields))
        return Client(enforce_csrf_checks=True).post(
            SYNC_PATH, body, "application/json", headers={"authorization": f"Bearer {token}"}
        )

    return post


def settings_in(response):
    return msgspec.convert(response.json()["settings"], Settings).checked()


def records(count, *, ago_s=60, typical_s=0.5, **fields):
    rng, start_s = Random(count), time.time() - ago_s
    usual = {"ttft_s": 0.05, "prompt_tokens": 100, "output_tokens": 20, "estimated": False, "set": "main"}
    return [
        Record(start_s=start_s + number / 100, e2e_s=typical_s * rng.uniform(0.9, 1.1), **usual | fields)
        for number in range(count)
    ]


def test_a_gateway_is_made_in_a_form_that_refuses_what_the_gateway_would(operator_client, blue, green):
    form = {"name": "chat", "replicas": [blue.pk], "instance_count": 2, "chosen": "limit=48\r\nmax_queue_s=off"}
    for change, complaint in (
        ({"chosen": "limit=4\nspill=on"}, "need a fallback"),
        ({"chosen": "limt=4"}, "no policy setting"),
        ({"staging": blue.pk}, "no live traffic"),
        ({"instance_count": 0}, "instances is 0"),
    ):
        assert complaint in operator_client.post("/gateways/new/", form | change).text
    page = operator_client.post("/gateways/new/", form, follow=True)
    assert ("limit=24" in page.text, Gateway.objects.get().policies) == (True, {"limit": 48, "max_queue_s": False})
    assert "max_queue_s=off" in operator_client.get(f"{page.redirect_chain[0][0]}edit/").text
    assert {"gateway", "gateway replica"} <= set(Entry.objects.values_list("kind", flat=True))
    with pytest.raises(BadInput, match="gateway chat"):
        check_removal(blue)


def test_the_form_keeps_a_gateways_own_objectives_and_drops_those_of_an_slo_that_is_unchosen(
    operator_client, gateway, blue
):
    path, form = f"/gateways/{gateway.pk}/edit/", {"name": "chat", "replicas": [blue.pk], "instance_count": 2}
    operator_client.post(path, form)
    assert Gateway.objects.values_list("instance_count", "stored_slo", "objectives").get() == (2, None, "")
    Gateway.objects.update(objectives=SLO)
    assert "Blank keeps its own" in operator_client.get(path).text
    operator_client.post(path, form | {"instance_count": 3})
    assert Gateway.objects.values_list("instance_count", "objectives").get() == (3, SLO)


def test_a_token_is_shown_once_and_replaces_the_last(admin_client, gateway, sync):
    token = re.search(r"ttg_[\w-]+", admin_client.post(f"/gateways/{gateway.pk}/token/").text)[0]
    assert [sync(each).status_code for each in (token, "", "x")] + [sync().status_code] == [200, 401, 401, 401]
    seen = admin_client.get(gateway.get_absolute_url()).text + str([*Entry.objects.values(), *Gateway.objects.values()])
    assert token not in seen


def test_a_reload_neither_voids_the_new_token_nor_makes_a_second_key(admin_client, gateway, sync):
    path, form = f"/gateways/{gateway.pk}/", {"name": "app", "csrfmiddlewaretoken": "first page"}
    token = re.search(r"ttg_[\w-]+", admin_client.post(f"{path}token/", form).text)[0]
    admin_client.post(f"{path}keys/", form)
    for secret in ("token", "keys"):
        assert "nothing new was made" in admin_client.post(f"{path}{secret}/", form, follow=True).text
    assert (sync(token).status_code, CallerKey.objects.count()) == (200, 1)
    for secret in ("token", "keys"):
        admin_client.post(f"{path}{secret}/", form | {"csrfmiddlewaretoken": "second page"})
    assert (sync(token).status_code, CallerKey.objects.count()) == (401, 2)


@pytest.mark.parametrize("action", ["token", "delete"])
def test_replacing_a_token_or_deleting_a_gateway_first_says_what_breaks(admin_client, gateway, blue, sync, action):
    path = f"/gateways/{gateway.pk}/{action}/"
    Monitor.objects.create(target=blue, objectives=SLO, source=Source.GATEWAY)
    assert "is running on" not in admin_client.get(path).text
    sync(host="edge-1")
    page = admin_client.get(path).text
    assert ("chat is running on edge-1" in page, "The monitor of blue will get no requests" in page) == (True, True)
    assert sync().status_code == 200


def test_the_first_key_and_the_last_say_whom_they_lock_out_or_let_in(admin_client, gateway, sync):
    sync()
    assert "refuses with 401" in admin_client.get(gateway.get_absolute_url()).text
    for name in ("app", "batch"):
        services.new_caller_key(gateway, name=name, cohort="")
    assert "refuses with 401" not in admin_client.get(gateway.get_absolute_url()).text
    app, batch = (admin_client.post(f"/gateways/keys/{key.pk}/remove/", follow=True) for key in CallerKey.objects.all())
    assert ("refuses the requests of app" in app.text, "now takes requests from anyone" in batch.text) == (True, True)


def test_the_api_says_what_a_deletion_breaks_and_which_replica_is_down(gateway, blue, sync):
    sync(host="edge-1", states={blue.url: "down"})
    services.new_caller_key(gateway, name="app", cohort="")
    api = Api()
    assert api("GET /gateways/chat")["members"][0]["state"] == "down"
    key = CallerKey.objects.get().pk
    assert "from anyone" in api.send(f"DELETE /caller-keys/{key}")["Tailtuner-Warning"]
    assert "running on edge-1" in api.send("DELETE /gateways/chat")["Tailtuner-Warning"]


def test_a_gateway_is_not_deleted_under_a_shift(admin_client, gateway, green, sync):
    sync()
    services.start_shift(gateway, [green], percents=[100], step_s=60, created_by="test")
    assert "is moving the traffic" in admin_client.post(f"/gateways/{gateway.pk}/delete/", follow=True).text
    assert Gateway.objects.exists()


def test_stopping_a_replica_warns_unless_another_one_works(gateway, blue, green, sync, queue_run):
    assert "blue is the only replica of the gateway chat" in outage_warnings(blue)[0]
    assert outage_warnings(green) == []
    services.set_members(gateway, [green], fallback=True)
    assert ("only replica" in outage_warnings(blue)[0], "only fallback" in outage_warnings(green)[0]) == (True, True)
    services.set_members(gateway, [blue, green])
    sync(states={green.url: "down"})
    assert "the only working replica" in outage_warnings(blue)[0]
    sync(states={green.url: "serving"})
    assert outage_warnings(blue) == []
    Drain.objects.create(target=green, holder=queue_run().stream)
    assert "the only working replica" in outage_warnings(blue)[0]


@pytest.mark.parametrize("stops", [False, True])
def test_a_job_tells_of_the_outage_unless_it_is_a_stop_which_has_told_already(gateway, blue, stops):
    said = []
    claim = SimpleNamespace(job=Upkeep(stops=stops), phase=said.append, write=lambda _: None)
    drain(blue, claim, should_stop=lambda: True)
    assert said == ([] if stops else outage_warnings(blue))


def test_a_replica_is_serving_only_while_a_running_instance_says_so(gateway, blue, sync, operator_client):
    def shown():
        (member,) = gateway_context(gateway)["replicas"]
        assert re.search(rf">(✗ )?{member['state']}<", operator_client.get(gateway.get_absolute_url()).text)
        return member["state"], member["busy"]

    assert shown() == ("unknown", None)
    sync()
    assert shown() == ("unknown", 0)
    sync(states={blue.url: "serving"}, busy={blue.url: 3})
    assert shown() == ("serving", 3)
    for state in ("failing", "down"):
        sync(instance="b", states={blue.url: state})
        assert shown() == (state, 3)
        assert f"blue</a> is {state} now" in operator_client.get(gateway.get_absolute_url()).text
    Instance.objects.update(seen_s=time.time() - 60)
    assert shown() == ("unknown", None)


def test_a_target_whose_url_has_a_query_cannot_be_a_replica(gateway, green, sync):
    green.url += "?api-version=1"
    sync()
    with pytest.raises(BadInput, match="has a query"):
        services.check_gateway(gateway, [green], [])
    with pytest.raises(BadInput, match="has a query"):
        services.start_shift(gateway, [green], percents=[100], step_s=60, created_by="test")


def test_a_targets_key_leaves_the_console_only_once_callers_have_keys(admin_client, gateway, sync):
    before = sync()
    assert ("sk-blue" in before.text, sync(revision=before.json()["revision"]).json()["settings"]) == (False, None)
    admin_client.post(f"/gateways/{gateway.pk}/keys/", {"name": "app", "cohort": "paid"})
    settings = settings_in(sync(revision=before.json()["revision"]))
    assert (settings.upstreams[0].api_key, settings.callers[0].cohort, settings.slo) == ("sk-blue", "paid", (SLO,))


def test_records_count_once_and_reach_the_monitor_with_those_that_were_shed(gateway, blue, sync, operator_client):
    Status.objects.create(monitor=Monitor.objects.create(target=blue, objectives=SLO, source=Source.GATEWAY))
    batch = [*records(7, upstream=blue.url), *records(2, status="shed"), *records(5, status="http_400", cohort="<b>")]
    for _ in range(2):
        assert sync(batch=1, records=batch).status_code == 200
    totals = Tally.decode(Status.objects.get().totals)
    assert (totals.exact, totals.good, len(traffic_of(gateway, 0))) == (9, 7, 14)
    page = operator_client.get(gateway.get_absolute_url()).text
    assert ("77.77%" in page, "<b>" in page) == (True, False)


def streams(count, gap_s):
    gaps = {"max_itl_s": gap_s, "stall_ended_s": 0.3, "itl_histogram": pack_gaps({gap_bin(gap_s): 19})}
    return records(count, cached_tokens=64, **gaps)


def test_the_page_shows_gaps_and_says_so_where_an_instance_measured_none(gateway, sync, operator_client):
    sync(batch=1, records=records(5))
    assert "not measured" in operator_client.get(gateway.get_absolute_url()).text
    gateway.batches.all().delete()
    sync(batch=2, records=streams(5, 0.023))
    page = operator_client.get(gateway.get_absolute_url()).text
    assert ("not measured" in page, "23.0 ms" in page, "64%" in page or "64.0" in page) == (False, True, True)


@pytest.mark.parametrize("metric", ["itl", "max_itl"])
def test_a_step_of_a_shift_is_judged_on_its_gaps(metric):
    slo, options = parse_slo([f"{metric}:p90<=20ms"]), {"look": 0, "is_last": False, "is_comparable": False}
    results = [
        judge_step([], new, slo, **options)["result"] for new in (streams(400, 0.01), streams(400, 0.03), records(400))
    ]
    assert results == ["passed", "missed", "inconclusive"]


def test_the_times_of_an_instance_whose_clock_is_wrong_are_put_right(gateway, sync):
    sync(batch=1, records=records(1, ago_s=3601), clock_s=time.time() - 3600)
    assert len(traffic_of(gateway, time.time() - 60)) == 1


def test_a_read_that_is_cut_short_does_not_favour_slow_requests(gateway):
    for ago_s in range(100, 0, -10):
        store_batch(gateway, [*records(9, ago_s=ago_s), *records(1, ago_s=ago_s + 50, typical_s=50)])
    assert {round(each.e2e_s) for each in traffic_of(gateway, 0, most=30)} <= {0, 1}


def test_real_traffic_becomes_a_run_whose_factsheet_compares_cohorts(gateway, operator_client):
    store_batch(gateway, [*records(400, cohort="paid"), *records(400, cohort="free", typical_s=1.5, ttft_s=None)])
    operator_client.post(f"/gateways/{gateway.pk}/run/", {"hours": "1"})
    run = Run.objects.get()
    assert (run.report["verdict"], run.report["requests"]["ok"], run.simulated) == ("met", 800, False)
    assert operator_client.get(run.get_absolute_url()).status_code == 200
    sheet = operator_client.get(f"/factsheets/runs/{run.pk}/").text
    assert all(word in sheet for word in ("paid", "free", "real traffic of the gateway chat"))


def test_one_click_tunes_staging_for_the_busiest_hour_of_yesterday(gateway, green, operator_client):
    url, midnight_ago_s = f"/gateways/{gateway.pk}/tune/", time.time() % 86_400
    assert "no record of a reply" in operator_client.post(url, follow=True).text
    store_batch(gateway, records(500, ago_s=0, output_tokens=1))
    store_batch(gateway, records(10, ago_s=midnight_ago_s + 9000, output_tokens=2))
    store_batch(
        gateway,
        [
            *records(30, ago_s=midnight_ago_s + 900),
            *records(9, ago_s=midnight_ago_s + 900, status="shed", output_tokens=0),
        ],
    )
    assert operator_client.post(url)["location"].startswith("/studies/new/?workload=")
    Gateway.objects.update(staging=green)
    operator_client.post(url)
    study = Study.objects.get()
    assert (study.target, study.slo_specs, study.plan.load_dimension.name) == (green, [SLO], "concurrency")
    assert list(with_data(study.workload).data.outputs) == [20] * 39


def test_recent_traffic_becomes_a_workload_that_can_be_benchmarked(gateway, operator_client):
    def save(hours):
        return operator_client.post(f"/gateways/{gateway.pk}/run/", {"workload": "", "hours": hours}, follow=True)

    store_batch(gateway, records(10, ago_s=7200, output_tokens=2))
    assert "no record of a reply from that time" in save(1).text
    store_batch(gateway, records(30, ago_s=60))
    recent, longer = (save(hours).context["stored"] for hours in (1, 6))
    assert list(with_data(recent.workload).data.outputs) == [20] * 30
    assert list(with_data(longer.workload).data.outputs) == [2] * 10 + [20] * 30
    assert f"/runs/new/?workload={recent.pk}&amp;mode=trace" in save(1).text


def test_old_records_expire(gateway):
    for ago_s in (8 * 86_400, 6 * 86_400):
        store_batch(gateway, records(1, ago_s=ago_s))
    for rows in RULES[0].due(timezone.now() - RULES[0].kept_for):
        list(RULES[0].expire(rows))
    assert Batch.objects.count() == 1


@pytest.mark.parametrize(
    ("new", "options", "result"),
    [
        (records(40), {}, "passed"),
        (records(9), {}, "inconclusive"),
        ([], {}, "inconclusive"),
        (records(40), {"is_last": True}, "inconclusive"),
        (records(400), {"is_last": True}, "passed"),
        (records(400, typical_s=1), {}, "worse"),
        (records(400, typical_s=1), {"is_comparable": False}, "passed"),
        (records(400) + records(400, status="http_500")[::10], {}, "missed"),
        (records(40, status="overdue"), {}, "missed"),
    ],
)
def test_the_guard_judges_a_step(gateway, new, options, result):
    options = {"look": 0, "is_last": False, "is_comparable": True} | options
    assert judge_step(records(900), new, gateway.slo, **options)["result"] == result


def test_a_shifts_share_lasts_only_while_it_is_watched(gateway, blue, green, sync):
    def start(targets):
        return services.start_shift(gateway, targets, percents=[5, 100], step_s=60, created_by="test")

    with pytest.raises(BadInput, match="No instance"):
        start([green])
    sync()
    with pytest.raises(BadInput, match="already"):
        start([blue])
    shift = start([green])
    with pytest.raises(BadInput, match="is moving"):
        start([green])
    assert not settings_in(sync()).shares
    shift.row().update(state=State.RUNNING, step_began_s=time.time())
    assert settings_in(sync()).shares == {"main": 95, shift.set_name: 5}
    shift.row().update(heartbeat_at=timezone.now() - timedelta(minutes=5))
    assert [each.url for each in settings_in(sync()).upstreams] == [blue.url]
    shift.row().update(heartbeat_at=timezone.now())
    request_stop(Shift.objects.get())
    assert [each.url for each in settings_in(sync()).upstreams] == [blue.url]


def test_a_drain_ends_with_its_job(blue, sync, queue_run):
    run = queue_run()
    Drain.objects.create(target=blue, holder=run.stream)
    assert not settings_in(sync()).upstreams
    request_stop(run)
    assert settings_in(sync()).upstreams


def test_one_of_two_replicas_can_be_drained_under_a_retry_budget(gateway, blue, green, sync, queue_run):
    services.set_members(gateway, [blue, green])
    Gateway.objects.update(policies={"retry_budget": 0.5})
    Drain.objects.create(target=blue, holder=queue_run().stream)
    assert [each.url for each in settings_in(sync()).upstreams] == [green.url]


def test_a_step_that_only_stayed_within_the_slo_does_not_claim_to_have_met_it(gateway):
    few, many = (
        judge_step([], records(count), gateway.slo, look=0, is_last=False, is_comparable=False) for count in (40, 400)
    )
    assert ("were within the SLO as measured" in few["why"], "met the SLO" in many["why"]) == (True, True)
