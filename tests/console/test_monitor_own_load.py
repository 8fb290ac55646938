"""tailtuner's own jobs page nobody, and hide nothing for good."""

import numpy as np
import pytest

from benchmarks.records import Records
from benchmarks.units import HOUR_S
from console.alerts.models import Alert
from console.monitoring.incident import moment
from console.runs.records import store_records
from console.studies.models import Study
from console.targets.models import Server, Target
from tests.support.watching import Watch

RULE = "e2e:p95>2s over 5m for 2m"


@pytest.fixture
def benchmark(queue_run):
    def run_one(watch, *, readings=3, count=20, queue_s=0.01, unstored=0, **users):
        """`count` of our own in each reading, of which `unstored` have their records only after it."""
        run = queue_run(watch.monitor.target)
        run.row().update(state="running", started_at=moment(watch.now_s))

        def store(n):
            columns = {"ttft_s": queue_s + 0.06, "e2e_s": queue_s + 0.36, "prompt_tokens": 100, "output_tokens": 31}
            store_records(
                run, Records.from_columns(due_s=np.zeros(n), **{k: np.full(n, v) for k, v in columns.items()})
            )

        for _ in range(readings):
            watch.server.serve(count, queue_s=queue_s)
            store(count - unstored)
            watch.traffic(15, **users)
            store(unstored)
        run.row().update(state="completed", ended_at=moment(watch.now_s + 1))
        watch.traffic(15, **users)

    return run_one


def test_a_server_that_dies_under_our_load_pages(target, queue_run):
    watch = Watch(target, ago_s=HOUR_S)
    queue_run(target).row().update(state="running", started_at=moment(watch.now_s))
    watch.outage(150)
    assert (watch.assessment["state"], watch.alerts) == ("no_data", [("no_data", "page", True)])


def test_only_one_job_can_excuse_an_outage():
    target = Target.objects.create(name="prod", command={"argv": ["vllm", "serve", "m"]}, may_restart=True)
    Server.objects.create(target=target, url="http://127.0.0.1:9")  # Only stored, and never called.
    watch = Watch(target, ago_s=HOUR_S)

    def silent_study():
        fields = {"workload_snapshot": {}, "plan_snapshot": {"strategy": "tpe"}, "state": "running"}
        study = Study.objects.create(**target.job_fields(), **fields)
        watch.outage(150)
        study.row().update(state="failed")
        return watch.alerts

    assert silent_study() == []
    watch.read()
    assert (silent_study(), silent_study()) == ([], [("no_data", "page", True)])


def test_a_benchmark_each_minute_hides_no_late_user_even_among_many_quick_requests_of_ours(target, benchmark):
    watch = Watch(target, ago_s=HOUR_S, rules=[RULE])
    for _ in range(7):
        benchmark(watch, count=150, slow=6)
    assert ("latency", "page", True) in watch.alerts
    assert watch.assessment["now"]["objectives"][0]["late_share"] == [1, 1]


def test_the_gaps_of_our_own_requests_neither_pass_nor_page(target, benchmark):
    watch = Watch(target, ago_s=HOUR_S, slo=["itl:p90<=100ms"])
    for _ in range(6):
        watch.server.stream(1000, 0.25)
        benchmark(watch, fast=20)
    now = watch.assessment["now"]
    assert (now["verdict"], now["objectives"][0]["late_share"], watch.alerts) == ("inconclusive", None, [])


def test_a_benchmark_each_minute_pages_nobody_for_its_own_late_requests(target, benchmark):
    watch = Watch(target, ago_s=HOUR_S, rules=[RULE])
    for _ in range(7):
        benchmark(watch, count=40, unstored=5, queue_s=3, fast=4)
    watch.traffic(45)
    period = watch.assessment["period"]
    assert (watch.alerts, period["budget_left"], period["own_load_s"], period["requests"]) == ([], [1, 1], 180, 16 * 4)


def test_one_long_benchmark_pages_nobody_though_it_slows_users_and_hangs_up_at_its_end(target, queue_run):
    watch, run = Watch(target, ago_s=HOUR_S, rules=["p95>2s over 5m for 0s"]), queue_run(target)
    run.row().update(state="running", started_at=moment(watch.now_s))
    watch.traffic(900, slow=20, step_s=60)
    watch.server.respond(64)
    run.row().update(state="completed", ended_at=moment(watch.now_s + 1))
    watch.traffic(45, fast=5)
    assert (watch.alerts, watch.assessment["period"]["requests"]) == ([], 10)


def test_a_rules_wait_outlasts_the_gaps_between_benchmarks(target, benchmark):
    watch = Watch(target, ago_s=HOUR_S, slo=["e2e:p99<=60s"], rules=["p95>2s over 5m for 20m"])
    for _ in range(2):
        watch.traffic(720, slow=5, step_s=60)
        benchmark(watch, readings=1)
        assert watch.assessment["state"] == "own_load"
    assert Alert.objects.get().kind == "latency"
