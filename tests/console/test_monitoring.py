from datetime import timedelta

import numpy as np
import pytest
from django.utils import timezone

from benchmarks.errors import BadInput, CannotMeasure
from benchmarks.monitoring.compliance import PERIOD_S
from benchmarks.records import Records
from benchmarks.units import DAY_S, HOUR_S
from benchmarks.workloads.spec import Load
from console.monitoring import expiry
from console.monitoring.alarms import judge_unread
from console.monitoring.history import windows_of
from console.monitoring.incident import explain
from console.monitoring.ingest import record_requests
from console.monitoring.models import Monitor, Status, Total
from console.monitoring.services import monitor_named, save_monitor, settings_of
from console.monitoring.summaries import caveats, headline
from console.retention.services import expire
from console.rollouts.selectors import why_frozen
from console.rollouts.services import start_rollout
from console.runs.models import Run
from console.slos.models import StoredSlo
from console.studies.models import Study
from console.targets.models import Server, Target
from console.targets.selectors import measured_peak_rps
from tests.support.crowding import finished_study
from tests.support.measuring import SHORT
from tests.support.watching import Watch

RULE = "e2e:p95>2s over 5m for 2m"
LOOPBACK = "http://127.0.0.1:9"  # Only stored, and never called.


@pytest.mark.slow
def test_a_fast_burn_pages_once_and_resolves_once(target):
    watch = Watch(target, ago_s=3 * HOUR_S)
    watch.traffic(HOUR_S, fast=100, step_s=60)
    assert (watch.assessment["now"]["verdict"], watch.assessment["period"]["budget_left"]) == ("met", [1, 1])
    watch.traffic(180, slow=25)
    assert (watch.assessment["now"]["verdict"], watch.alerts) == ("missed", [])
    watch.traffic(420, slow=25)
    assert watch.alerts == [("burn_rate", "page", True)]
    watch.traffic(35 * 60, fast=100, step_s=60)
    assert watch.alerts == [("burn_rate", "page", False)]
    spent = 1000 / 10_500 / 0.01 * (HOUR_S + 600 + 35 * 60) / PERIOD_S
    assert watch.assessment["period"]["budget_left"] == pytest.approx([1 - spent] * 2)


def test_the_peak_is_of_five_minutes_and_known_once_every_time_of_day_was_seen(target):
    watch = Watch(target, ago_s=25 * HOUR_S)
    for hour in range(23):
        assert measured_peak_rps(target) is None or hour >= 11
        watch.traffic(300, fast=1200 if hour == 3 else 100, step_s=100)
        watch.read(after_s=HOUR_S - 300)
    assert measured_peak_rps(target) == pytest.approx(12)
    assert Status.objects.get().remembered.peak_rps(watch.now_s + 7 * DAY_S) is None


@pytest.mark.parametrize(
    ("percentile", "fast", "slow", "pages"),
    [
        (90, 4, 86, True),
        (50, 4, 86, True),
        (95, 45, 45, True),
        (90, 75, 15, False),
        (50, 42, 48, False),
        (50, 0, 1, False),
    ],
)
def test_a_low_percentile_pages_when_it_is_far_from_met(target, percentile, fast, slow, pages):
    watch = Watch(target, ago_s=HOUR_S, slo=[f"e2e:p{percentile}<=2s"])
    watch.traffic(360, fast=fast, slow=slow, step_s=60)
    assert watch.alerts == [("burn_rate", "page", True)] * pages


@pytest.mark.parametrize("status", ["2xx", "5xx"])
def test_callers_who_give_up_or_get_errors_spend_the_budget_and_page(target, status):
    watch = Watch(target, ago_s=375, rules=[RULE])
    for _ in range(6):
        watch.server.respond(30, status)
        watch.server.respond(2, "4xx")
        watch.traffic(60, fast=70, step_s=60)
    watch.read()
    now = watch.assessment["now"]
    assert (now["verdict"], watch.alerts) == ("missed", [("latency", "page", True), ("burn_rate", "page", True)])
    assert watch.assessment["period"]["objectives"][0]["attainment"] == pytest.approx([0.7, 0.7])
    assert f"{now['failed']} failed or lost their caller" in headline(watch.assessment)
    assert "The server rejected 8 more" in " ".join(caveats(watch.monitor, watch.assessment))


@pytest.mark.parametrize(
    ("left", "verdict", "late_share", "pages"),
    [
        (8, "inconclusive", [0, 0.04], []),
        (16, "inconclusive", [0, 0.08], ["latency"]),
        (60, "missed", [0.3, 0.3], ["latency", "burn_rate"]),
    ],
)
def test_callers_who_leave_during_the_reply_never_pass_and_miss_only_if_many(target, left, verdict, late_share, pages):
    watch = Watch(target, ago_s=420, rules=[RULE])
    for _ in range(7):
        watch.server.begin(left)
        watch.server.respond(left)
        watch.traffic(60, fast=200 - left, step_s=60)
    now = watch.assessment["now"]
    assert (now["verdict"], now["objectives"][0]["late_share"]) == (verdict, pytest.approx(late_share))
    assert [kind for kind, _, _ in watch.alerts] == pages
    assert f"{now['left']} lost their caller during the reply" in " ".join(caveats(watch.monitor, watch.assessment))


def test_stalls_spend_the_budget_of_gaps_and_page(target):
    watch = Watch(target, ago_s=720, slo=["itl:p99<=100ms"], rules=["itl:p99>100ms over 1m for 1m ticket"], probe=True)
    for stalls in [0] * 6 + [1000] * 6:
        watch.server.stream(2000 - stalls)
        watch.server.stream(stalls, 0.25)
        watch.traffic(60, fast=100, step_s=60)
    assert watch.alerts[0] == ("latency", "ticket", True)
    assert ("burn_rate", "page", True) in watch.alerts
    now, incident = watch.assessment["now"], explain(watch.monitor, list(watch.monitor.slo), watch.now_s)
    assert (now["verdict"], now["p99_s"], now["attainment"]) == ("missed", [0.2, 0.3], [1, 1])
    assert incident.lateness == "Since then, 50% of gaps were over the limit of itl:p99<=100ms, against 0% before."
    assert incident.since.timestamp() == pytest.approx(watch.now_s - 360)


def test_the_longest_gap_takes_a_gateway_and_never_passes_without_one(target):
    with pytest.raises(BadInput, match="as a gateway keeps"):
        save_monitor(target, slo=["max_itl:p99<=1s"])
    watch = Watch(target, ago_s=60)
    Monitor.objects.update(objectives="max_itl:p99<=1s")  # As when its stored SLO is edited.
    watch.traffic(60, fast=400, step_s=60)
    assert watch.assessment["now"]["verdict"] == "inconclusive"
    assert Status.objects.get().problem == "The server's metrics cannot show max_itl:p99<=1s."


def test_a_failed_probe_spends_no_budget(target):
    watch = Watch(target, ago_s=60, probe=True)
    watch.server.serve(9)
    watch.server.respond(1, "5xx")
    watch.read(probe_problem="It answered 503.")
    assert (watch.assessment["period"]["requests"], watch.assessment["period"]["budget_left"]) == (9, [1, 1])


def test_a_plain_rule_waits_and_does_not_flap(target):
    watch = Watch(target, ago_s=HOUR_S, slo=["e2e:p99<=60s"], rules=["e2e:p95>2s over 30s for 2m"])
    watch.traffic(60, slow=10)
    watch.traffic(60, fast=10)
    assert watch.alerts == []
    watch.traffic(150, slow=10)
    for _ in range(3):
        watch.traffic(90, fast=10)
        watch.traffic(15, slow=10)
    assert watch.alerts == [("latency", "page", True)]
    watch.traffic(180, fast=10)
    assert watch.alerts == [("latency", "page", False)]


def test_missing_data_pages_passes_nothing_and_resolves_nothing(target):
    watch = Watch(target, ago_s=HOUR_S, slo=["e2e:p99<=60s"], rules=[RULE])
    watch.traffic(180, slow=50)
    watch.outage(600)
    assert (watch.assessment["state"], watch.assessment["now"]) == ("no_data", None)
    assert watch.alerts == [("latency", "page", True), ("no_data", "page", True)]
    watch.traffic(75, fast=500)
    assert watch.assessment["now"]["verdict"] == "inconclusive"
    assert watch.alerts == [("latency", "page", True), ("no_data", "page", False)]


def test_a_server_that_finishes_nothing_pages_but_an_idle_one_does_not(target):
    watch = Watch(target, ago_s=HOUR_S)
    watch.traffic(360, step_s=60)
    assert (watch.alerts, watch.assessment["now"]["verdict"]) == ([], "inconclusive")
    watch.server.waiting.set(40)
    watch.traffic(60)
    assert watch.alerts == []
    watch.traffic(300, step_s=30)
    assert watch.alerts == [("stalled", "page", True)]


def test_a_target_that_no_worker_reads_has_no_data_and_a_stopped_one_pages_nobody(target):
    target.queue = "rack-4"
    target.save()
    stopped = Target.objects.create(name="stopped", command={"argv": ["vllm", "serve", "m"]})
    watches = [Watch(each, ago_s=600) for each in (target, stopped)]
    for after_s in range(60, 300, 60):
        judge_unread(watches[1].now_s + after_s)
    assert [each.alerts for each in watches] == [[("no_data", "page", True)], []]
    assert "on the queue rack-4" in Status.objects.get(monitor__target=target).problem
    monitor_named(target.name).delete()
    assert (watches[0].alerts, Total.objects.filter(monitor=watches[0].monitor.pk).count()) == (
        [("no_data", "page", False)],
        0,
    )


@pytest.mark.parametrize("by_url", [False, True])
def test_our_own_load_is_left_out_even_if_it_fits_between_two_readings(target, queue_run, by_url):
    watch = Watch(target, ago_s=45)
    run = queue_run(Target(url=target.url.replace("127.0.0.1", "localhost")) if by_url else target)
    watch.traffic(15, fast=7)  # It is only queued.
    run.row().update(state="completed", started_at=timezone.now(), ended_at=timezone.now() - timedelta(seconds=20))
    watch.traffic(15, slow=1000)
    assert watch.assessment["state"] == "own_load"
    watch.traffic(15, fast=7)
    period = watch.assessment["period"]
    assert (period["requests"], period["own_load_s"], period["budget_left"]) == (14, 15, [1, 1])


def test_load_on_another_target_hides_nothing(target, queue_run):
    watch = Watch(target, ago_s=15)
    queue_run(Target.objects.create(name="other", url=LOOPBACK)).row().update(
        state="running", started_at=timezone.now()
    )
    watch.traffic(15, slow=9)
    assert watch.assessment["period"]["requests"] == 9


def test_three_failed_probes_page(target):
    watch = Watch(target, ago_s=600, probe=True)
    for failures in range(1, 4):
        watch.read(probe_problem="It answered 503.")
        assert watch.alerts == [("probe", "page", True)] * (failures == 3)


@pytest.fixture
def serving():
    target = Target.objects.create(name="prod", command={"argv": ["vllm", "serve", "m"]}, may_restart=True)
    Server.objects.create(target=target, url=LOOPBACK)
    return target


def rollout_at(step, watch):
    change = {"changes": {"max_num_seqs": 8}, "slo": watch.monitor.slo, "workload": SHORT, "created_by": "test"}
    rollout = start_rollout(target=watch.monitor.target, load=Load(duration_s=600), watch="traffic", **change)
    rollout.row().update(state="running", step=step)
    return rollout


@pytest.mark.parametrize(("step", "url"), [("applying", LOOPBACK), ("rolling_back", LOOPBACK), ("before", "")])
def test_a_rollouts_own_restart_pages_nobody_but_a_server_that_stays_down_does(serving, step, url):
    watch = Watch(serving, ago_s=HOUR_S, probe=True)
    Server.objects.update(url=url)
    rollout = rollout_at(step, watch)
    watch.outage(600, probe_problem="It did not answer.")
    assert (watch.alerts, Status.objects.get().problem) == ([], f"{rollout} is restarting it.")
    assert Status.objects.get().assessment["restarting"]
    rollout.row().update(state="failed")
    watch.outage(90)
    assert watch.alerts == [("no_data", "page", True)]
    assert not Status.objects.get().assessment["restarting"]


@pytest.mark.parametrize("step", ["before", "watching"])
def test_a_server_that_falls_silent_while_a_rollout_only_watches_it_pages(serving, step):
    watch = Watch(serving, ago_s=HOUR_S)
    rollout_at(step, watch)
    watch.outage(150)
    assert watch.alerts == [("no_data", "page", True)]


@pytest.mark.parametrize("source", ["scrape", "gateway"])
def test_a_studys_restarts_page_nobody(serving, source):
    watch = Watch(serving, ago_s=HOUR_S, probe=True, source=source)
    Study.objects.create(
        **serving.job_fields(), workload_snapshot={}, plan_snapshot={"strategy": "tpe"}, state="running"
    )
    for _ in range(10):
        record_requests(serving, Records.empty(), now_s=watch.now_s)
        (watch.read if source == "gateway" else watch.outage)(30, probe_problem="It did not answer.")
    assert watch.alerts == []


def test_a_memory_with_no_version_is_taken_up_and_a_later_one_is_refused(target):
    watch = Watch(target, ago_s=HOUR_S)
    watch.outage(150)
    Status.objects.update(memory={key: each for key, each in Status.objects.get().memory.items() if key != "format"})
    watch.traffic(60, fast=1)
    assert (watch.alerts, Status.objects.get().memory["format"]) == ([("no_data", "page", False)], 1)
    Status.objects.update(memory={"format": 2, "alarms": []})
    with pytest.raises(CannotMeasure, match="later release"):
        watch.read()


def test_an_exhausted_budget_freezes_changes(target):
    assert why_frozen(target) == ""
    watch = Watch(target, ago_s=29 * DAY_S)
    watch.traffic(30, fast=990, slow=9)
    assert why_frozen(target) == ""
    watch.traffic(15, slow=5)
    assert "e2e:p99<=2s is exhausted (23 of 2,003 requests were late)" in why_frozen(target)


@pytest.mark.slow
def test_old_rows_are_thinned_and_expire_while_windows_stay_exact(target, settings):
    settings.MONITOR_INTERVAL_S = 120
    watch = Watch(target, ago_s=33 * DAY_S)
    watch.traffic(27 * HOUR_S, fast=1, step_s=1200)
    watch.traffic(3 * HOUR_S, fast=1, step_s=120)
    rows, status = Total.objects.all(), Status.objects.get()
    assert rows.filter(at_s__lt=watch.now_s - 26 * HOUR_S).count() <= 5
    assert rows.filter(step_s=0).count() <= 33
    windows = windows_of(status, [HOUR_S, PERIOD_S], watch.now_s)
    assert (windows[HOUR_S].tally.requests, windows[PERIOD_S].tally.requests) == (30, 81 + 90)
    assert windows_of(status, [HOUR_S], watch.now_s + DAY_S)[HOUR_S].tally.requests == 0
    count = rows.count()
    assert (expire(*expiry.RULES), rows.count()) == (count, 0)


def test_a_gateways_records_are_exact_and_its_failures_are_late(target):
    e2e_s = np.array([1.19] * 90 + [1.21] * 6 + [np.nan] * 4)
    columns = {"ttft_s": np.full(100, 0.1), "e2e_s": e2e_s, "status": np.isnan(e2e_s), "output_tokens": np.full(100, 8)}
    records = Records.from_columns(labels=["", "http_503"], due_s=np.zeros(100), **columns)
    assert not record_requests(target, records)
    watch = Watch(target, ago_s=15, source="gateway", slo=["e2e:p99<=1.2s", "e2e_per_token:p99<=1s@1..16"])
    for after_s, each in ((0, Records.empty()), (10, records), (10, Records.empty())):
        assert record_requests(target, each, now_s=watch.now_s + after_s)
    watch.server.page = lambda: ""
    watch.read()
    now = watch.assessment["now"]
    assert [each["late_share"] for each in now["objectives"]] == [[0.1, 0.1], [0.04, 0.04]]
    assert (now["verdict"], now["failed"], now["goodput_rps"]) == ("missed", 4, [9, 9])


def test_a_caller_who_leaves_a_gateway_is_late_by_the_monitors_own_limits(target):
    watch = Watch(target, ago_s=15, source="gateway", slo=["e2e:p99<=2s", "ttft:p99<=1s"])
    record_requests(
        target, Records.empty(), left_s=[(0.1, 1.9), (None, 0.9), (0.1, 2.1), (None, 1.1)], now_s=watch.now_s
    )
    watch.server.page = lambda: ""
    watch.read()
    assert (watch.assessment["now"]["requests"], watch.assessment["now"]["failed"]) == (2, 2)


@pytest.mark.parametrize("is_overdue", [False, True])
def test_requests_that_hang_behind_a_gateway_page(target, is_overdue):
    watch = Watch(target, ago_s=400, source="gateway")
    watch.server.page = lambda: ""
    for _ in range(12):
        record_requests(target, Records.empty(), is_overdue=is_overdue, now_s=watch.now_s + 30)
        watch.read(30)
    assert watch.alerts == [("stalled", "page", True)] * is_overdue


def test_a_tpot_that_a_gateway_could_not_see_never_passes(target):
    columns = {"ttft_s": 1.0, "e2e_s": 1.0, "output_tokens": 50}
    records = Records.from_columns(due_s=np.zeros(500), **{key: np.full(500, each) for key, each in columns.items()})
    watch = Watch(target, ago_s=15, source="gateway", slo=["tpot:p99<=50ms"])
    for after_s, each in ((0, Records.empty()), (15, records)):
        record_requests(target, each, now_s=watch.now_s + after_s)
    watch.server.page = lambda: ""
    watch.read()
    now = watch.assessment["now"]
    assert (now["verdict"], now["objectives"][0]["late_share"], now["attainment"]) == ("inconclusive", [0, 1], [0, 1])


def test_drift_raises_a_ticket_and_the_knee_gives_the_replicas(target, operator_client):
    best = finished_study(target).best
    Run.objects.filter(pk=best.pk).update(report=best.report | {"goodput_rps": 5, "throughput_rps": 5})
    watch = Watch(target, ago_s=HOUR_S, slo=["e2e:p99<=5s"])
    tuned = {key: round(watch.assessment["tuning"][key]) for key in ("prompt_tokens", "output_tokens")}
    watch.traffic(300, fast=180, step_s=60, **tuned)
    assert (watch.assessment["now"]["drifts"], watch.assessment["now"]["replicas_needed"]) == ([], 1)
    watch.traffic(780, fast=600, step_s=60, **tuned | {"prompt_tokens": 900})
    assert (len(watch.assessment["now"]["drifts"]), watch.assessment["now"]["replicas_needed"]) == (2, 3)
    assert watch.alerts == [("drift", "ticket", True)]
    form = operator_client.post(f"/targets/{target.pk}/monitor/study/", follow=True).context["form"]
    assert form.fields["workload"].queryset.get(pk=form["workload"].value()).prompt_tokens == "808"
    assert StoredSlo.objects.get(pk=form["slo"].value()).objectives == "e2e:p99<=5s"
    save_monitor(target, slo=["e2e:p99<=1s"])
    watch.read()
    assert (watch.assessment["now"]["replicas_needed"], Study.objects.count()) == (None, 1)


def test_a_change_keeps_the_rest_and_follows_its_stored_slo(target):
    stored = StoredSlo.objects.create(name="chat", objectives="e2e:p99<=2s")
    save_monitor(target, slo=stored, rules=[RULE], prometheus_url=LOOPBACK + "/api/v1/", prometheus_token="secret")
    assert save_monitor(target, probe=True).sealed_secrets
    stored.objectives = "ttft:p95<=1s"
    stored.save()
    stored.delete()
    kept = settings_of(Monitor.objects.get())
    assert (kept["slo"], kept["rules"], kept["prometheus_url"]) == (["ttft:p95<=1s"], [RULE + " page"], LOOPBACK)
    assert save_monitor(target, **kept).sealed_secrets
    assert not save_monitor(target, prometheus_url=LOOPBACK + "0").sealed_secrets


@pytest.mark.parametrize(
    ("settings", "field"),
    [
        ({"slo": []}, "slo"),
        ({"slo": ["e2e_per_token:p99<=1s"]}, "slo"),
        ({"source": "statsd"}, "source"),
        ({"source": "prometheus"}, "prometheus_url"),
        ({"source": "prometheus", "prometheus_url": LOOPBACK}, "selector"),
        ({"prometheus_url": "ftp://127.0.0.1"}, "prometheus_url"),
        ({"selector": 'a="b"} or {c="d"'}, "selector"),
        ({"rules": ["p95>2s over 10s"]}, "rules"),
        ({"rules": [f"p95>{n}s" for n in range(1, 30)]}, "rules"),
        ({"stages": ["queue<=1s", "decode<=1.5s"]}, "stages"),
        ({"stages": ["search from search_seconds"]}, "prometheus_url"),
        ({"composite": "e2e:p99<=3s"}, "stages"),
        ({"composite": "tpot:p99<=3s"}, "composite"),
    ],
)
def test_bad_settings_name_their_field_and_change_nothing(target, settings, field):
    before = settings_of(save_monitor(target, slo=["e2e:p99<=2s"]))
    with pytest.raises(BadInput) as refusal:
        save_monitor(target, **settings)
    assert (refusal.value.field, settings_of(Monitor.objects.get())) == (field, before)


def test_a_reading_that_another_reader_overtook_is_dropped(target):
    watch = Watch(target, ago_s=60)
    stale = watch.server.reading()
    watch.traffic(15, fast=10)
    fresh, watch.server.reading = watch.server.reading, lambda: stale
    watch.read(after_s=-5)
    watch.server.reading = fresh
    watch.read(after_s=20)
    assert watch.assessment["period"]["requests"] == 10
