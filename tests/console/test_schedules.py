import io
import json
from argparse import Namespace
from datetime import timedelta

import msgspec
import pytest
from django.utils import timezone

from benchmarks.errors import BadInput, CannotMeasure
from benchmarks.files.options import ReadOptions
from benchmarks.slo import parse_slo
from benchmarks.workloads.spec import Load, Workload
from console.accounts.roles import Actor, Role, acting_as, command_line_actor
from console.accounts.services import add_user, change_user
from console.alerts.models import Alert
from console.alerts.services import firing
from console.audit.models import Entry
from console.cli import schedules as command
from console.factsheets.models import Version
from console.jobs.models import State
from console.jobs.services import execute, request_stop
from console.retention.services import forget_unused_files
from console.rollouts import proposals
from console.rollouts.models import Outcome, Proposal, Rollout
from console.rollouts.proposals import gains_only_noise
from console.rollouts.services import settle
from console.runs.models import Run
from console.schedules import results, turns
from console.schedules.job import ScheduledJob
from console.schedules.models import Schedule, Turn
from console.schedules.services import Policy, remove_schedule, save_schedule, set_baseline, set_paused
from console.schedules.summaries import trend_of
from console.schedules.turns import tick
from console.targets.models import Server, Target
from console.targets.requests import TargetRequest
from console.targets.services import apply_request
from console.workloads.services import store_file, with_data
from tests.support.clocks import Clock, all_at_once
from tests.support.emulators import EMULATOR
from tests.support.measuring import SHORT
from tuner.searches import SearchSpec
from tuner.space import Dimension

SLO = parse_slo(["e2e:p99<=5s"])
BRIEF = Load(concurrency=2, requests=6)
SEQS = SearchSpec(space=(Dimension(name="max_num_seqs", choices=(8, 32)),), budget_s=3600)


class FreeWorker:
    free_slots = 1


@pytest.fixture(autouse=True)
def workers(monkeypatch):
    alive = [FreeWorker]
    monkeypatch.setattr(turns, "live_workers", lambda queue: alive)
    return alive


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    clock = Clock(monkeypatch)
    clock.set("2027-01-04T12:00")
    with acting_as(command_line_actor()):
        yield clock


@pytest.fixture
def tick_at(clock):
    def at(text):
        clock.set(f"2027-01-{text}")
        tick()
        return Turn.objects.first()

    return at


def managed(name, *, serving=False):
    target = Target(name=name)
    apply_request(target, TargetRequest.of({"launch": EMULATOR, "knobs": {"max_num_seqs": 8}}))
    target.save()
    if serving:
        Server.objects.create(target=target)
    return target


def schedule_on(target, name="nightly", cron="0 3 * * *", load=BRIEF, workload=SHORT, request=None, **options):
    job = ScheduledJob.of(target=target, slo=SLO, workload=workload, load=load, request=request)
    return save_schedule(name, cron=cron, job=job, target=target, **options)


def kinds_firing():
    return sorted(firing().values_list("kind", flat=True))


def test_several_beats_start_one_run_and_deal_with_it_once(target, clock, tick_at):
    schedule = schedule_on(target, policy=Policy(publishes=True))
    assert tick_at("05T02:59") is None
    clock.set("2027-01-05T03:00:01")
    all_at_once(tick)
    assert execute(run := Run.objects.get())
    all_at_once(tick)
    turn = Turn.objects.get()
    schedule.refresh_from_db()
    assert (turn.stage, turn.run, schedule.baseline, run.created_by) == ("completed", run, run, "schedule nightly")
    assert (turn.factsheet, Alert.objects.count()) == (Version.objects.get(), 0)


def test_a_clock_that_steps_back_repeats_nothing_and_one_that_was_ahead_blocks_nothing(target, clock, tick_at):
    schedule_on(target)
    request_stop(tick_at("05T03:00:01").run)
    for moment in ("05T02:30", "05T03:00:01", "05T03:01", "25T12:00", "05T12:00"):
        tick_at(moment)
    assert Run.objects.count() == 1
    assert tick_at("07T03:00:01").stage == "running"


def test_after_downtime_only_the_latest_time_runs_and_the_rest_are_one_line(target, tick_at):
    schedule_on(target, cron="0 * * * *")
    tick_at("05T12:10")
    skipped, latest = Turn.objects.order_by("due_at")
    assert (skipped.stage, latest.stage, latest.due_at.hour, Run.objects.count()) == ("skipped", "running", 12, 1)
    assert "nor at 22 more of its times" in skipped.note


@pytest.mark.parametrize(("window", "stage"), [("", "skipped"), ("02:00-04:00", "skipped"), ("3h", "running")])
def test_a_late_job_starts_only_while_its_window_is_open(target, tick_at, window, stage):
    schedule_on(target, window=window)
    assert tick_at("05T04:30").stage == stage
    assert kinds_firing() == ["schedule_failed"] * (stage == "skipped")


def test_it_never_overlaps_itself(target, tick_at):
    schedule_on(target, cron="0 * * * *")
    tick_at("04T13:00:01")
    assert tick_at("04T14:00:01").note == "Its turn of Mon 2027-01-04 13:00 UTC was still running."
    with pytest.raises(BadInput, match="running already"):
        turns.run_now(Schedule.objects.get())
    assert Run.objects.count() == 1


def test_it_waits_for_the_target_and_a_worker_and_says_why_it_gave_up(target, tick_at, queue_run, workers):
    schedule_on(target)
    other = queue_run()
    assert tick_at("05T03:00:01").stage == "waiting"
    assert tick_at("05T04:00:01").note == f"It could not start by Tue 2027-01-05 04:00 UTC. {other} had the target."
    request_stop(other)
    workers.clear()
    assert "No worker" in tick_at("06T03:00:01").note
    workers.append(FreeWorker)
    assert kinds_firing() == ["schedule_failed"]
    execute(tick_at("06T03:20").run)
    assert (tick_at("06T03:21").stage, kinds_firing()) == ("completed", [])


def test_a_study_is_cut_to_its_window_and_stopped_in_time_to_restore_the_target(tick_at):
    prod = managed("prod", serving=True)
    with pytest.raises(BadInput, match="is serving"):
        schedule_on(prod, request=SEQS)
    prod.may_restart = True
    with pytest.raises(BadInput, match="Widen the window"):
        schedule_on(prod, request=SEQS, window="5m")
    schedule_on(prod, request=SEQS, window="03:00-04:00")
    study = tick_at("05T03:30").study
    assert (1700 < study.plan.budget_s < 1790, study.spec.may_restart) == (True, True)
    assert not Target.objects.get().may_restart
    assert not tick_at("05T03:59:40").was_cut_off
    tick_at("05T03:59:46")
    assert (tick_at("05T03:59:49").stage, kinds_firing()) == ("stopped", ["schedule_failed"])
    assert "window leaves 5 min" in tick_at("06T03:55").note


def test_a_target_that_began_to_serve_since_is_not_restarted(tick_at):
    schedule_on(staging := managed("staging"), request=SEQS)
    Server.objects.create(target=staging)
    turn = tick_at("05T03:00:01")
    assert (turn.stage, turn.study, "is serving" in turn.note) == ("skipped", None, True)


def test_a_pause_lets_times_pass_and_run_now_keeps_to_the_window_unless_told(target, tick_at):
    set_paused(schedule := schedule_on(target, window="02:00-05:00"), True)
    assert (tick_at("05T03:00:01"), tick_at("05T12:00")) == (None, None)
    set_paused(schedule, False)
    assert tick_at("05T12:01") is None
    with pytest.raises(BadInput, match="is closed"):
        turns.run_now(schedule)
    assert turns.run_now(schedule, ignore_window=True).stage == "running"


def test_a_schedule_has_no_more_than_its_authors_role(target, tick_at):
    olga = add_user("olga", role=Role.OPERATOR, password=None)
    own_server = Target()
    apply_request(own_server, TargetRequest.of({"launch": f"{EMULATOR} --api-key hunter2"}))
    privileged = schedule_on(own_server, name="own", cron="0 0 1 1 *")
    assert "hunter2" not in json.dumps([*Schedule.objects.values(), *Entry.objects.values()], default=str)
    with acting_as(Actor("olga", "page", Role.OPERATOR)):
        for attempt in (
            lambda: schedule_on(own_server),
            lambda: save_schedule("own", cron="* * * * *"),
            lambda: remove_schedule(privileged),
        ):
            with pytest.raises(BadInput, match="Only an admin"):
                attempt()
        schedule_on(target)
    change_user(olga, role=Role.VIEWER)
    assert "olga is not one" in tick_at("05T03:00:01").note
    olga.delete()
    assert (tick_at("06T03:00:01").stage, Run.objects.count()) == ("skipped", 0)
    assert "hunter2" in turns.run_now(privileged).run.secrets.command.values()


def test_it_follows_its_target_keeps_its_file_and_holds_no_key_for_a_stored_target(target, tick_at, clock):
    file, _, _ = store_file(io.BytesIO(b"Hello\nWorld\n"), name="p.txt", expect="prompts", options=ReadOptions())
    schedule_on(target, workload=Workload(file=file))
    apply_request(target, TargetRequest.of({"api_key": "k"}))
    with pytest.raises(BadInput, match="Store them on emulated"):
        schedule_on(target, name="other")
    target.save()
    clock.skip(hours=2)
    forget_unused_files()
    run = tick_at("05T03:00:01").run
    assert (run.secrets.api_key, len(with_data(run.workload).data)) == ("k", 2)
    request_stop(run)
    target.delete()
    assert "emulated was deleted" in tick_at("06T03:00:01").note


def test_it_plays_sessions_with_their_extra_body(target, tick_at):
    workload = Workload(prompt_tokens="8", output_tokens="2", turns="3", think_time="1ms", extra_body='{"seed": 1}')
    schedule_on(target, workload=workload)
    execute(run := tick_at("05T03:00:01").run)
    run.refresh_from_db()
    assert (run.workload, run.report["sessions"]["completed"]) == (workload, 2)


@pytest.fixture
def result_of(target):
    """Runs the schedule once for real, and gives later turns that report with its latencies scaled."""
    reports = []

    def result(slower, **changes):
        run = turns.run_now(Schedule.objects.get()).run
        if not reports:
            execute(run)
            reports.append(Run.objects.get().report)
        ms = 1000 * slower
        names = ("p50", "p95", "p99")
        e2e = dict.fromkeys(names, ms) | {"intervals": {name: [ms - 30, ms + 30] for name in names}}
        run.row().update(state=State.COMPLETED, report=reports[0] | {"e2e_ms": e2e, "warnings": []} | changes)
        tick()
        return Turn.objects.first().comparison

    return result


def test_a_slow_decline_is_one_alert_which_resolves_and_an_improvement_is_one_notice(target, result_of):
    schedule_on(target)
    assert [result_of(each) for each in (1, 1.1, 1.2, 1.3, 1.4)] == ["first", "same", "same", "worse", "worse"]
    assert "p99 e2e rose from 1,000 ms to 1,400 ms" in Alert.objects.get(resolved_at=None).detail
    assert result_of(1, warnings=[{"code": "client_limited", "message": ""}]) == "unknown"
    assert kinds_firing() == ["regression"]
    assert [result_of(each) for each in (1, 0.5, 0.5)] == ["same", "better", "same"]
    assert (kinds_firing(), [each.kind for each in Alert.objects.all()]) == ([], ["scheduled_result", "regression"])


@pytest.mark.parametrize("failed", [60, 600])
def test_more_failed_requests_are_a_regression_even_if_none_is_left_to_time(target, result_of, failed):
    schedule_on(target)
    result_of(1)
    counts = Run.objects.get().report["requests"] | {"sent": 600}
    Run.objects.update(report=Run.objects.get().report | {"requests": counts | {"ok": 600}})
    untimed = dict.fromkeys(("ttft_ms", "tpot_ms", "e2e_ms")) if failed == 600 else {}
    assert result_of(1, requests=counts | {"ok": 600 - failed, "failed": failed}, **untimed) == "worse"
    assert "Failed requests rose from 0" in Alert.objects.get(kind="regression").detail


def test_a_regression_can_be_accepted_and_a_new_job_starts_a_new_baseline(target, result_of, operator_client):
    schedule = schedule_on(target)
    result_of(1)
    missed = [each | {"verdict": "missed"} for each in Run.objects.get().report["objectives"]]
    result_of(2, verdict="missed", within_slo=False, objectives=missed)
    assert kinds_firing() == ["regression", "scheduled_slo_missed"]
    assert "Accept it as the baseline" in operator_client.get(schedule.get_absolute_url()).text
    operator_client.post(f"/schedules/{schedule.pk}/act/", {"accept": ""})
    assert (kinds_firing(), result_of(2)) == (["scheduled_slo_missed"], "same")
    assert schedule_on(target, load=Load(concurrency=2, requests=6, seed=5), cron="@weekly").baseline
    schedule = schedule_on(target, load=Load(concurrency=4, requests=6), policy=Policy(notify="always"))
    with pytest.raises(BadInput, match="another target, load"):
        set_baseline(schedule)
    assert (result_of(4), Alert.objects.first().kind) == ("first", "scheduled_result")
    trend = trend_of(schedule, timezone.now() - timedelta(days=900))
    assert [point["measured"]["e2e"][0] for point in trend["points"]] == [1000, 2000, 2000, 4000]
    assert [change["what"] for change in trend["changes"]] == ["The schedule's job was changed"]
    assert "trend-data" in operator_client.get(f"/schedules/{schedule.pk}/trend/?weeks=x").text


@pytest.fixture
def study_wins(queue_run):
    """Ends the running turn's study with max_num_seqs=32 as a winner that is safe to apply."""
    execute(best := queue_run())
    best.row().update(knobs={"max_num_seqs": 32})

    def win(verdict="met", **findings):
        findings = {"safe_to_automate": True, "gain": None, "gain_from_engine": None, "warnings": []} | findings
        Turn.objects.first().study.row().update(state=State.COMPLETED, verdict=verdict, best=best, findings=findings)
        tick()
        return Turn.objects.first()

    return win


@pytest.mark.parametrize(("outcome", "factsheets"), [(Outcome.PROMOTED, 1), (Outcome.ROLLED_BACK, 0)])
def test_a_twins_winner_goes_to_production_and_is_published_once_promoted(study_wins, tick_at, outcome, factsheets):
    prod = managed("prod", serving=True)
    schedule_on(managed("staging"), request=SEQS, policy=Policy(winner="apply", rollout_target=prod, publishes=True))
    tick_at("05T03:00:01")
    rollout = study_wins().rollout
    assert (rollout.target, rollout.after_knobs, Version.objects.count()) == (prod, {"max_num_seqs": 32}, 0)
    settle(rollout, prod, outcome, "")
    rollout.row().update(state=State.COMPLETED)
    assert (tick_at("05T03:10").stage, Version.objects.count()) == ("completed", factsheets)
    tick_at("06T03:00:01")
    assert ("would change nothing" if factsheets else "was rolled back") in study_wins().note
    assert Rollout.objects.count() == 1


@pytest.mark.parametrize(("own_rps", "is_noise"), [(4.0, False), (5.6, True), (None, True)])
def test_with_no_baseline_at_its_best_load_only_a_clear_estimate_shows_a_gain(own_rps, is_noise):
    capacity = {"value": 6.0, "interval": [5.5, 6.5], "baseline_value": own_rps}
    findings = {"gain": None, "best": 9, "baseline": 1, "capacity": capacity}
    assert gains_only_noise(Namespace(findings=findings, baseline=Namespace(report={"within_slo": True}))) is is_noise


def test_running_a_schedule_whose_rollout_fails_is_an_error_and_no_verdict(study_wins, tick_at):
    policy = Policy(winner="apply", rollout_target=managed("prod", serving=True))
    schedule_on(managed("staging"), request=SEQS, policy=policy)
    tick_at("05T03:00:01")
    study_wins().rollout.row().update(state=State.FAILED, error="prod is DOWN.")
    with pytest.raises(CannotMeasure, match="prod is DOWN"):
        command.report_run(Namespace(json=True), tick_at("05T03:10"))


@pytest.mark.parametrize("why", ["frozen", "is stopped", "window no longer had", "paused meanwhile"])
def test_a_winner_waits_for_a_person_when_it_should_not_be_applied(study_wins, tick_at, clock, monkeypatch, why):
    policy = Policy(winner="apply", rollout_target=managed("prod", serving=why != "is stopped"))
    schedule = schedule_on(managed("staging"), request=SEQS, window="2h", policy=policy)
    tick_at("05T03:00:01")
    monkeypatch.setattr(results, "why_frozen", lambda target: "Changes are frozen." * (why == "frozen"))
    set_paused(schedule, why == "paused meanwhile")
    clock.set("2027-01-05T04:59:50" if "window" in why else "2027-01-05T04:00")
    assert (study_wins().stage, Rollout.objects.count()) == ("completed", 0)
    assert why in Proposal.objects.get(decision="open").held_because


@pytest.mark.parametrize(
    ("peak_rps", "findings", "knobs", "held"),
    [
        (5, {}, {}, ""),
        (7, {}, {}, "It proved 6.00 req/s, and prod has had 7.00 req/s"),
        (None, {"safe_to_automate": True}, {}, "the peak of prod is not known"),  # Only the twin's was.
        (5, {"proved_rps": None}, {}, "proved no rate"),
        (5, {"needs_a_person": True, "warnings": [{"message": "It crashed."}]}, {}, "It crashed."),
        (5, {}, {"max_num_queued_reqs": 40}, "turns callers away"),
    ],
)
def test_an_inconclusive_winner_is_applied_if_its_proved_load_covers_the_peak(
    study_wins, tick_at, monkeypatch, peak_rps, findings, knobs, held
):
    monkeypatch.setattr(proposals, "measured_peak_rps", lambda target: peak_rps if target.name == "prod" else 0.1)
    policy = Policy(winner="apply", rollout_target=managed("prod", serving=True))
    schedule_on(managed("staging"), request=SEQS, policy=policy)
    study, best = tick_at("05T03:00:01").study, Run.objects.get()
    best.row().update(knobs=best.knobs | knobs, report=best.report | {"verdict": "inconclusive"})
    best.pk, best.study, best.number = None, study, 2
    best.report |= {"offered_rps": 7.5, "e2e_ms": best.report["e2e_ms"] | {"p95": 28_000}}
    best.load_snapshot = msgspec.to_builtins(Load(rate_rps=6, duration_s=200, warmup_s=0))
    best.save()
    advised = {"max_num_queued_reqs": 64, "missed_in": 3}
    found = {
        "safe_to_automate": False,
        "needs_a_person": False,
        "proved": 2,
        "proved_rps": 6.0,
        "admission": advised,
    } | findings
    turn = study_wins("inconclusive", **found)
    assert (bool(turn.rollout), held in turn.proposal.held_because) == (not held, True)
    if not held:
        rollout = turn.rollout
        assert (rollout.after_knobs, rollout.load.rate_rps, rollout.load.warmup_s) == ({"max_num_seqs": 32}, 6, 28)
        seen = proposals.propose_winner(
            rollout.study, target=rollout.target, watch="probe", admits=True, created_by="a"
        )
        assert seen.changes == {"max_num_seqs": 32, "max_num_queued_reqs": 64}


def test_the_same_winner_is_proposed_once(study_wins, tick_at):
    schedule_on(managed("staging"), request=SEQS, policy=Policy(winner="propose"))
    for day in ("05", "06"):
        tick_at(f"{day}T03:00:01")
        turn = study_wins()
    assert turn.note.endswith(f"{Proposal.objects.get()} has the same winner, and still waits.")


def test_a_policy_that_cannot_work_is_refused(target):
    staging, real = managed("staging"), Target(name="real")
    apply_request(real, TargetRequest.of({"launch": "vllm serve m"}))
    real.save()
    for request, policy, complaint in [
        (None, Policy(winner="apply"), "Only a study of engine knobs"),
        (SEQS, Policy(rollout_target=staging), "propose the winner or apply it"),
        (SEQS, Policy(winner="apply", rollout_target=real), "simulated study"),
        (SEQS, Policy(winner="apply", watch_s=0), "more than 0"),
    ]:
        with pytest.raises(BadInput, match=complaint):
            schedule_on(staging, request=request, policy=policy)
    assert not Schedule.objects.exists()


def test_the_forms_make_edit_and_delete_schedules(operator_client, chosen):
    when = {"name": "n", "cron": "0 3 * * *", "time_zone": "Asia/Tokyo", "notify": "changes"}
    bench = when | chosen | {"mode": "open", "rate_rps": "3"}
    assert "Bad hour" in operator_client.post("/schedules/new/benchmark/", bench | {"cron": "0 25 * * *"}).text
    assert "03:00 JST" in operator_client.post("/schedules/new/benchmark/", bench, follow=True).text
    assert "already" in operator_client.post("/schedules/new/benchmark/", bench).text
    path = Schedule.objects.get().get_absolute_url()
    operator_client.post(f"{path}edit/", when | {"cron": "0 4 * * *", "publishes": "on"})
    schedule = Schedule.objects.get()
    assert (schedule.next_due_at.hour, schedule.publishes, schedule.job.load.rate_rps) == (19, True, 3)

    search = {"strategy": "auto", "budget": "5m", "knob_max_num_seqs_values": "4..64", "knob_rate_start": "5"}
    study = (
        when
        | chosen
        | search
        | {"target": managed("staging").pk, "winner": "propose", "watch": "traffic", "watch_s": "90s"}
    )
    assert "real traffic for 90 s" in operator_client.post(f"{path}study/", study, follow=True).text
    assert 'value="90s"' in operator_client.get(f"{path}edit/").text
    assert "Study of max_num_seqs=4..64" in operator_client.get("/schedules/").text
    assert (Schedule.objects.get().author_user.username, Run.objects.count()) == ("operator", 0)
    operator_client.post(f"{path}delete/")
    assert not Schedule.objects.exists()


def test_beat_goes_on_when_the_clock_is_set_back(clock, monkeypatch):
    from django_celery_beat.schedulers import ModelEntry

    from console.celery import app
    from console.schedules.beat import SteadyScheduler

    monkeypatch.setattr(ModelEntry, "_default_now", lambda entry: timezone.now())
    monkeypatch.setattr(app, "now", lambda: timezone.now())
    monkeypatch.setattr("django_celery_beat.models.now", lambda: timezone.now())
    sent, beat = [], SteadyScheduler(app)
    monkeypatch.setattr(beat, "apply_entry", lambda entry, producer: sent.append(entry.name))
    monkeypatch.setattr(SteadyScheduler, "producer", None)
    for step_s in (0, 4, -3600, 4):
        sent.clear()
        clock.skip(seconds=step_s)
        for _ in range(20):
            beat.tick()
    beat._finalize.cancel()
    assert "advance schedules" in sent


def test_the_form_offers_every_time_zone_and_target_with_the_schedules_own_chosen(target, operator_client, chosen):
    Target.objects.create(name="<b>", url=target.url)
    page = operator_client.get(f"/schedules/{schedule_on(target, time_zone='Asia/Tokyo').pk}/benchmark/").text
    assert (f'<option value="{target.pk}" selected>emulated<' in page, ">&lt;b&gt;</option>" in page) == (True, True)
    assert '<select name="time_zone" id="id_time_zone">' in page
    assert ('<option value="Asia/Tokyo" selected>' in page, '<option value="UTC">UTC<' in page) == (True, True)
