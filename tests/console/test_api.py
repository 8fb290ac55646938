import csv
import io
import threading
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
from asgiref.sync import async_to_sync
from django.core.files.uploadedfile import SimpleUploadedFile
from django.db import connection
from django.utils import timezone

from console.accounts.roles import Role
from console.alerts.services import fire
from console.api import limits, middleware
from console.api.models import KeyedCall
from console.core.secrets import Secrets
from console.jobs.services import execute, find_job
from console.runs import services as runs
from console.runs.models import Run
from console.targets.models import Target
from tests.support.api import Api
from tests.support.commands import end_lasting_servers
from tests.support.emulators import EMULATOR

SHORT = {"prompt_tokens": "8", "output_tokens": "4", "warmup_s": 0}
BENCH = {"target": "emulated", "concurrency": 2, "requests": 6, "slo": ["e2e:p99<=5s"], **SHORT}
TRACE = b"start_s,prompt_tokens,output_tokens\n" + b"".join(b"%g,8,4\n" % (n / 100) for n in range(9))


@pytest.fixture
def admin():
    return Api(Role.ADMIN)


@pytest.fixture
def operator():
    return Api(Role.OPERATOR)


@async_to_sync
async def content_of(response):
    return b"".join([piece async for piece in response.streaming_content])


def test_a_run_is_started_followed_read_exported_imported_and_compared(operator, target, queued):
    started = operator.finished("POST /runs", BENCH)
    assert (started["state"], started["report"], queued[0]) == ("queued", None, started["job"])
    news = operator(f"GET /jobs/{started['job']}/events")
    assert (news["ended"], news["events"][-1]["kind"]) == (True, "end")
    assert operator(f"GET /jobs/{started['job']}/events?after=1")["events"] == news["events"][1:]
    run = operator(f"GET /runs/{started['run']}")
    assert (run["created_by"], run["report"]["requests"]["ok"], run["source"]) == ("operator-user", 6, "simulated")

    records = content_of(operator.send(f"GET /runs/{run['run']}/records"))
    assert len(list(csv.DictReader(io.StringIO(records.decode())))) == 6
    form = lambda: {"file": SimpleUploadedFile("again.csv", records), "slo": ["e2e:p99<=5s"]}  # noqa: E731
    (imported,) = operator("POST /runs/import", form=form(), key="once")["runs"]
    assert operator("POST /runs/import", form=form(), key="once")["runs"][0]["run"] == imported["run"]
    assert imported["report"]["e2e_ms"]["p50"] == pytest.approx(run["report"]["e2e_ms"]["p50"], abs=0.01)
    assert operator(f"GET /runs/compare?run={run['run']}&run={imported['run']}")["figures"]
    Run.objects.update(records_expired_at=timezone.now())
    assert operator.refusal(f"GET /runs/{run['run']}/records") == (410, None)


def test_lists_are_filtered_and_paged(operator, target):
    first, second, third = (operator("POST /runs", BENCH) for _ in range(3))
    execute(find_job(first["job"]))
    operator(f"POST /jobs/{second['job']}/stop")

    def runs(query):
        return [each["run"] for each in operator(f"GET /runs?{query}")["items"]]

    assert [operator(f"GET /runs?limit=2&offset={n}")["next_offset"] for n in (0, 1)] == [2, None]
    assert runs("limit=2") + runs("limit=2&offset=2") == [third["run"], second["run"], first["run"]]
    assert (runs("state=stopped"), runs("verdict=inconclusive")) == ([second["run"]], [first["run"]])
    assert runs("target=other") == runs("trials=true") == runs("since=2999-01-01T00:00Z") == []
    assert len(runs("target=emulated&trials=false&created_by=operator-user")) == 3


@pytest.mark.parametrize(
    ("line", "body", "expected"),
    [
        ("POST /runs", BENCH | {"concurrency": 0}, (400, "concurrency")),
        ("POST /runs", BENCH | {"concurrency": "2"}, (400, "concurrency")),
        ("POST /runs", BENCH | {"concurency": 2}, (400, "concurency")),
        ("POST /runs", BENCH | {"rate_rps": float("nan")}, (400, "rate_rps")),
        ("POST /runs", BENCH | {"slo": ["fast"]}, (400, "slo")),
        ("POST /runs", BENCH | {"slo": [""]}, (400, "slo")),
        ("POST /runs", BENCH | {"target": "other"}, (400, "target")),
        ("POST /runs", BENCH | {"workload": "other"}, (400, "workload")),
        ("POST /runs", BENCH | {"url": "http://127.0.0.1:1"}, (400, "target")),
        ("POST /runs", BENCH | {"knobs": {"max_num_seqs": 4}}, (400, "knobs")),
        ("POST /runs", BENCH | {"knobs": {"max_num_seqs": None}}, (400, "knobs.max_num_seqs")),
        ("POST /simulations", {"records": "\ud800"}, (400, "records")),
        ("POST /runs", [], (400, None)),
        ("POST /runs", None, (400, None)),
        ("POST /slos", {"name": "x"}, (400, "objectives")),
        ("POST /targets", {"name": "emulated", "url": "http://127.0.0.1:1"}, (400, "name")),
        ("POST /targets", {"name": "x", "launch": EMULATOR}, (400, "launch")),
        ("PUT /schedules/x", {"cron": "often", "bench": BENCH}, (400, "cron")),
        ("GET /runs?limit=201", None, (400, "limit")),
        ("GET /runs?since=yesterday", None, (400, "since")),
        ("GET /runs/12345", None, (404, None)),
        ("GET /jobs/run-12345", None, (404, None)),
        ("GET /nothing", None, (404, None)),
        ("DELETE /runs/1", None, (405, None)),
        ("GET /audit", None, (403, None)),
    ],
)
def test_every_error_has_one_format_and_names_its_field(operator, target, line, body, expected):
    assert operator.refusal(line, body) == expected
    assert not Run.objects.exists()


def test_a_crash_tells_the_caller_nothing_of_itself(operator, target, monkeypatch):
    monkeypatch.setattr(runs, "start_run", lambda **_: {}["hunter2"])
    response = operator.send("POST /runs", BENCH)
    assert (response.status_code, response.json()["error"]["code"]) == (500, "bug")
    assert "hunter2" not in response.text


def test_size_and_rate_are_limited(operator, admin, settings, monkeypatch):
    assert operator.refusal("POST /slos", {"name": "x" * limits.MOST_BODY_BYTES}) == (413, None)
    settings.API_CALLS_PER_MINUTE = 2
    monkeypatch.setattr(middleware.time, "time", lambda: 6000.5)
    responses = [operator.send("GET /slos") for _ in range(3)]
    assert [each.status_code for each in responses] == [200, 200, 429]
    assert responses[-1]["Retry-After"] == "60"
    assert admin.send("GET /slos").status_code == 200
    monkeypatch.setattr(middleware.time, "time", lambda: 6060.5)
    assert operator.send("GET /slos").status_code == 200


def test_a_repeated_key_gives_the_first_job(operator, admin, target):
    first = operator("POST /runs", BENCH, key="deploy 7")
    assert operator("POST /runs", BENCH, key="deploy 7")["run"] == first["run"]
    assert operator.refusal("POST /runs", BENCH | {"requests": 7}, key="deploy 7") == (409, "Idempotency-Key")
    assert admin("POST /runs", BENCH, key="deploy 7")["run"] != first["run"]
    assert operator.refusal("POST /runs", BENCH | {"requests": 0}, key="deploy 8")[0] == 400
    operator("POST /runs", BENCH, key="deploy 8")
    assert Run.objects.count() == 3


def test_a_key_whose_job_was_deleted_says_so_and_starts_no_other(operator, target):
    operator("POST /runs", BENCH, key="once")
    Run.objects.all().delete()
    assert operator.refusal("POST /runs", BENCH, key="once") == (410, "Idempotency-Key")
    assert not Run.objects.exists()


def test_calls_that_race_with_one_key_start_one_job(operator, target, monkeypatch, queued):
    together, start_run = threading.Barrier(3, timeout=60), runs.start_run
    twins = [Api(Role.OPERATOR, operator.user) for _ in range(3)]

    def start_together(**values):
        together.wait()
        return start_run(**values)

    def call(twin):
        try:
            return twin("POST /runs", BENCH, key="same")["job"]
        finally:
            connection.close()

    monkeypatch.setattr(runs, "start_run", start_together)
    with ThreadPoolExecutor(3) as pool:
        assert set(pool.map(call, twins)) == set(queued) == {Run.objects.get().stream}


def test_a_crash_after_the_job_was_queued_does_not_start_another(operator, target, monkeypatch):
    start_run = runs.start_run
    with monkeypatch.context() as patch:
        patch.setattr(runs, "start_run", lambda **values: start_run(**values) and 1 / 0)
        assert operator.send("POST /runs", BENCH, key="k").status_code == 500
    assert operator("POST /runs", BENCH, key="k")["run"] == Run.objects.get().pk


def test_work_that_was_cut_off_is_not_done_again(operator, target):
    run = operator.finished("POST /runs", BENCH)["run"]
    operator("POST /factsheets", {"run": run}, key="k")
    KeyedCall.objects.update(answer=None)
    assert operator.send("POST /factsheets", {"run": run}, key="k").json()["error"]["code"] == "unknown_outcome"
    assert operator("GET /factsheets")["count"] == 1


def test_a_target_is_changed_in_part_and_its_key_never_follows_a_new_url(admin, operator, emulator_url):
    admin("POST /targets", {"name": "team/chat", "url": emulator_url, "api_key": "k-123", "gpu_count": 2})
    changed = operator("PATCH /targets/team/chat", {"gpu_model": "H100"})
    assert (changed["gpu_model"], changed["gpu_count"], changed["has_credentials"]) == ("H100", 2, True)
    assert Secrets.unseal(Target.objects.get().sealed_secrets).api_key == "k-123"
    check = operator.finished("POST /targets/team/chat/check")
    assert operator(f"GET /jobs/{check['job']}")["server"]["model"] == "demo"
    assert operator.refusal("PATCH /targets/team/chat", {"url": "http://127.0.0.1:1"}) == (400, "url")
    assert operator.refusal("PATCH /targets/team/chat", {"api_key": ""}) == (400, "api_key")
    assert operator.refusal("PATCH /targets/team/chat", {"launcher": {"docker": {}}}) == (400, "launcher")
    assert operator.refusal("DELETE /targets/team/chat") == (403, None)
    assert not admin("PATCH /targets/team/chat", {"url": "http://127.0.0.1:1"})["has_credentials"]
    assert [admin(f"GET /targets?kind={kind}")["count"] for kind in ("attached", "managed")] == [1, 0]
    operator("DELETE /targets/team/chat")
    entry = admin("GET /audit?kind=target&action=deleted")["items"][0]
    assert (entry["actor"], entry["via"]) == ("operator-user", "token tests")


def test_no_answer_holds_a_secret(admin, emulator_url):
    answers = [
        admin("POST /targets", {"name": "a", "url": emulator_url, "api_key": "hush1", "headers": {"X-Org": "hush2"}}),
        admin("POST /targets", {"name": "b", "launch": f"HF_TOKEN=hush3 {EMULATOR} --api-key hush4"}),
        admin("PUT /receivers/a", {"format": "slack", "url": "http://127.0.0.1:1/hooks/hush5"}),
        admin(
            "PATCH /monitors/a", {"slo": ["e2e:p99<=1s"], "prometheus_url": emulator_url, "prometheus_token": "hush6"}
        ),
        admin("POST /users", {"name": "a", "password": "hush7 and more"}),
        admin("PUT /schedules/a", {"cron": "0 3 * * *", "bench": BENCH | {"target": "b"}}),
        admin("PUT /gateways/a", {"replicas": ["a"]}),
        admin.finished("POST /runs", BENCH | {"target": "a"}),
        admin("POST /studies", {"target": "b", "slo": ["e2e:p99<=1s"]}),
        admin.send("POST /targets", {"name": "c", "url": emulator_url, "api_key": ["hush8"]}).text,
    ]
    run, description = answers[7]["run"], admin("GET /openapi.json")
    paths = [path.removeprefix("/api/v1") for path, methods in description["paths"].items() if "get" in methods]
    for name in "ab":
        named = {"name": name, "target": name, "run": run, "study": answers[8]["study"], "job": f"run-{run}"}
        for path in (each for each in paths if "records" not in each):
            filled = path.format_map(defaultdict(lambda: 1, named))
            response = admin.send(f"GET {filled}?run={run}")
            assert response.status_code < 500, path
            answers.append(response.text)
    assert "HF_TOKEN" in str(answers)
    assert [each for each in ("hush", admin.secret, admin.token.digest, "md5$") if each in str(answers)] == []


def test_slos_and_workloads_with_a_trace_are_stored_and_used(operator, target):
    operator("POST /slos", {"name": "quick", "objectives": ["e2e:p99<=1s"]})
    assert len(operator("PATCH /slos/quick", {"objectives": ["e2e:p99<=5s", "ttft:p95<=4s"]})["objectives"]) == 2
    operator("POST /workloads", {"name": "day"})
    assert operator.refusal(
        "POST /workloads/day/file", form={"kind": "trace", "file": SimpleUploadedFile("x", b"%PDF")}
    ) == (400, "file")
    stored = operator("POST /workloads/day/file", form={"kind": "trace", "file": SimpleUploadedFile("day.csv", TRACE)})
    assert (stored["file"]["count"], stored["about"]["requests"]) == (9, 9)
    run = operator.finished("POST /runs", {"target": "emulated", "workload": "day", "slo": ["quick"]})["run"]
    report = operator(f"GET /runs/{run}")["report"]
    assert (report["requests"]["ok"], len(report["objectives"])) == (9, 2)
    assert operator("PATCH /workloads/day", {"file": None})["file"] is None
    for path in ("/slos/quick", "/workloads/day"):
        operator(f"DELETE {path}")
        assert operator.refusal(f"GET {path}") == (404, None)


def test_a_sweep_is_paused_and_resumed_and_a_study_takes_its_space(operator, target):
    sweep = operator("POST /studies/sweep", {"target": "emulated", "concurrencies": "1,2", "duration_s": 0.3, **SHORT})
    assert operator(f"POST /jobs/{sweep['job']}/pause")["state"] == "paused"
    operator.finished(f"POST /studies/{sweep['study']}/resume")
    assert [each["load"] for each in operator(f"GET /studies/{sweep['study']}")["points"]] == [1, 2]
    asked = {"space": {"concurrency": "2,4"}, "baseline": {"concurrency": 4}, "strategy": "grid", "budget_s": 90}
    plan = find_job(operator("POST /studies", asked | {"target": "emulated", "slo": ["e2e:p99<=5s"]})["job"]).plan
    assert (plan.space[0].choices, plan.start["concurrency"], plan.strategy, plan.budget_s) == ((2, 4), 4, "grid", 90)
    assert operator("GET /studies?state=completed")["count"] == 1
    assert operator.refusal(f"POST /studies/{sweep['study']}/resume", {"budget_s": 60}) == (400, "budget_s")


def test_simulations_take_a_textbook_server_records_or_a_scenario(operator):
    asked = {"token_ms": 10, "concurrency": 1, "requests": 5, "replicas": 2, "policies": {"limit": 3}, **SHORT}
    answer = operator(f"GET /simulations/{operator.finished('POST /simulations', asked)['what_if']}")
    assert (answer["source"], answer["e2e_ms"]["p50"]) == ("simulated", pytest.approx(40))
    assert answer["scenario"]["changed"] == {"limit": "3"}
    records = content_of(operator.send(f"GET /runs/{answer['run']}/records")).decode()
    assert "twin" in operator("POST /simulations", {"records": records, "concurrency": 1})["target"]
    scenario = operator("GET /scenarios")["items"][0]
    for given in ({"scenario": scenario["name"]}, {"scenario_text": scenario["text"]}):
        assert operator("POST /simulations", given)["title"] == scenario["title"]
    assert operator.refusal("POST /simulations", asked | {"profile": "demo"}) == (400, "token_ms")
    assert operator("GET /simulations")["count"] == 4


def test_a_proposal_is_approved_and_its_paused_rollout_promoted_and_undone(admin, operator, settings):
    admin("POST /targets", {"name": "prod", "launch": EMULATOR, "knobs": {"max_num_seqs": 8}})
    change = BENCH | {"target": "prod", "knobs": {"max_num_seqs": 16}}
    try:
        rejected = operator("POST /proposals", change)["proposal"]
        assert operator(f"POST /proposals/{rejected}/reject")["decision"] == "rejected"
        proposal = operator("POST /proposals", change)["proposal"]
        assert "stopped" in operator(f"GET /proposals/{proposal}")["outage"]
        number = operator.finished(f"POST /proposals/{proposal}/approve")["rollout"]
        assert operator("GET /rollouts?outcome=paused")["items"][0]["rollout"] == number
        for _ in range(2):
            promoted = operator(f"POST /rollouts/{number}/promote", key="k")
            assert (promoted["outcome"], promoted["knobs"]) == ("promoted", {"max_num_seqs": 16})
        assert admin.refusal("PATCH /targets/prod", {"knobs": {}})[0] == admin.refusal("DELETE /targets/prod")[0] == 400
        first = operator("GET /targets/prod/history")["items"][-1]["setting"]
        assert operator(f"POST /rollouts/return/{first}")["tried_knobs"] == {"max_num_seqs": 8}
        operator.finished("POST /targets/prod/stop")
        assert operator("GET /targets/prod")["serving"] is False
    finally:
        end_lasting_servers(settings.HOME)


def test_a_factsheet_is_drafted_published_compared_and_shared(operator, target, client):
    run = operator.finished("POST /runs", BENCH)["run"]
    assert operator.send(f"GET /factsheets/draft?run={run}&format=pdf").content.startswith(b"%PDF")
    assert "Only for chat" in operator.send("GET /factsheets/draft?target=emulated&limits=Only for chat&format=md").text
    assert operator.refusal(f"GET /factsheets/draft?run={run}&study=1") == (400, "study")
    today = str(timezone.now().date() + timedelta(days=1))
    first, second = (
        operator("POST /factsheets", each) for each in ({"run": run}, {"target": "emulated", "end": today})
    )
    assert operator(f"GET /factsheets/{second['factsheet']}")["version"] == 2
    assert operator(f"GET /factsheets/compare?first={first['factsheet']}&second={second['factsheet']}")["tables"]
    link = operator(f"POST /factsheets/{first['factsheet']}/links")
    assert client.get(link["url"]).status_code == 200
    assert "url" not in operator(f"GET /factsheets/{first['factsheet']}/links")["items"][0]
    operator(f"DELETE /factsheets/{first['factsheet']}/links/{link['link']}")
    assert client.get(link["url"]).status_code == 404


def test_a_schedule_is_stored_changed_paused_and_run(operator, target):
    operator("PUT /schedules/nightly", {"cron": "0 3 * * *", "bench": BENCH})
    changed = operator("PUT /schedules/nightly", {"cron": "0 4 * * *", "time_zone": "Asia/Tokyo"})
    assert (changed["kind"], changed["next"][0][10:]) == ("bench", "T04:00:00+09:00")
    assert operator("PATCH /schedules/nightly", {"paused": True})["next"] == []
    assert [operator(f"GET /schedules?paused={each}")["count"] for each in ("true", "false")] == [1, 0]
    turns = [operator("POST /schedules/nightly/run", key="k") for _ in range(2)]
    assert turns[:1] == turns[1:] == operator("GET /schedules/nightly/history")["items"]
    assert operator("GET /schedules/nightly/trend")["points"] == []
    assert operator.refusal("POST /schedules/nightly/baseline", {}) == (400, "run")
    operator("DELETE /schedules/nightly")
    assert operator("GET /schedules")["count"] == 0


def test_alerts_are_listed_silenced_and_sent(admin, target, serve):
    alert = fire("slow", target=target, kind="burn", severity="page", title="Slow")
    assert [admin(f"GET /alerts?{each}")["count"] for each in ("firing=true", "firing=false", "severity=info")] == [
        1,
        0,
        0,
    ]
    silence = admin("POST /silences", {"alert": alert.pk, "duration_s": 60})
    assert admin(f"GET /alerts/{alert.pk}")["silenced_until"] == silence["ends_at"]
    admin(f"DELETE /silences/{silence['silence']}")
    assert admin("GET /silences")["count"] == 0
    admin("PUT /receivers/hook", {"format": "webhook", "url": f"{target.url}/no-hook"})
    assert admin("PUT /receivers/hook", {"format": "webhook", "severity": "page"})["address"] == "127.0.0.1"
    assert admin.refusal("POST /receivers/hook/test") == (424, None)
    admin("DELETE /receivers/hook")


def test_monitors_gateways_users_and_the_settings_file(admin, target):
    admin("POST /slos", {"name": "chat", "objectives": ["e2e:p99<=2s"]})
    assert admin("PATCH /monitors/emulated", {"slo": ["chat"]})["verdict"] == "inconclusive"
    assert admin("PATCH /monitors/emulated", {"probe": True})["settings"]["slo"] == ["e2e:p99<=2s"]
    gateway = admin("PUT /gateways/chat", {"replicas": ["emulated"], "slo": "chat", "policies": {"limit": 8}})
    assert admin("GET /gateways/chat").items() >= gateway.items()
    assert admin.refusal("PUT /gateways/chat", {"replicas": ["emulated"], "policies": {"limt": 8}}) == (400, "policies")
    assert "No instance" in admin.send("POST /shifts", {"gateway": "chat", "to": ["emulated"]}).text

    text = admin.send("GET /settings").text
    assert admin("POST /settings", {"yaml": text})["changes"] == []
    admin("DELETE /monitors/emulated")
    assert [len(admin("POST /settings", {"yaml": text, "dry_run": n < 1})["changes"]) for n in range(3)] == [1, 1, 0]
    assert admin.refusal("POST /settings", {"yaml": "slos: {chat: soon}"}) == (400, "slos.chat")

    admin("POST /users", {"name": "ci", "role": "operator"})
    assert admin.refusal("PATCH /users/ci", {"role": "admin", "password": "short"}) == (400, "password")
    assert admin("PATCH /users/ci", {"active": False}).items() >= {"role": "operator", "active": False}.items()
    assert admin.refusal("DELETE /users/admin-user") == (400, "role")
