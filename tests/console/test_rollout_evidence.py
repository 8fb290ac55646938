"""What a rollout may conclude from what it saw, and what it records of it."""

import contextlib
import io
import sys
from datetime import timedelta
from itertools import cycle

import pytest
from django.urls import reverse
from django.utils import timezone

from benchmarks.errors import BadInput, Disturbed, ServerDisturbed, ServerFailed
from benchmarks.workloads.spec import Load
from console.cli.main import run_locally
from console.cli.parsers import parser
from console.cli.terminal import Terminal
from console.jobs.launch import Launch
from console.jobs.models import State
from console.monitoring.models import Monitor
from console.retention.services import expire
from console.rollouts import services
from console.rollouts.models import Proposal, Rollout, Step
from console.runs.expiry import RECORDS, expiry_of
from console.runs.models import Run
from console.slos.models import StoredSlo
from console.targets.history import last_good, note_setting
from console.targets.services import start_upkeep
from tests.support.crowding import finished_study
from tests.support.scripted_server import steady, whole_reply
from tests.support.staged_rollouts import NEW, OLD, Seen, Stage

SOUND, SLOWER, LATE = Seen(), Seen(typical_s=0.22), Seen(typical_s=5, count=30, is_lost=True)
PAUSED, LIMITED, FEW = Seen(pause_s=0.6), Seen(is_short_of_sockets=True), Seen(count=40)
KILLED = Disturbed("A load process was killed.")
RESCALED = ServerDisturbed("The pods were replaced or scaled.")


@pytest.fixture
def stage(serve, monkeypatch):
    return Stage(serve(), monkeypatch)


def run_command(line):
    return run_locally(parser().parse_args(line.split()))


@pytest.mark.parametrize(
    ("spoilt", "after", "outcome"),
    [
        *((each, SLOWER, "rolled_back") for each in (PAUSED, LIMITED, KILLED, RESCALED, LATE)),
        (PAUSED, SOUND, "promoted"),
    ],
)
def test_a_spoilt_watch_of_the_old_settings_is_repeated_and_then_compared(stage, spoilt, after, outcome):
    rollout = stage.roll_out(spoilt, SOUND, after)
    assert (rollout.outcome, stage.watches, "not compared" in rollout.reason) == (outcome, [], False)


@pytest.mark.parametrize("spoilt", [PAUSED, KILLED, RESCALED, Seen(count=0)])
def test_with_no_usable_watch_of_a_serving_target_nothing_is_changed(stage, spoilt):
    rollout = stage.roll_out(*[spoilt] * 3)
    assert (rollout.state, rollout.outcome, stage.starts, stage.watches) == ("failed", "", [], [])
    assert "Nothing was changed" in rollout.error


def test_one_crash_under_the_old_settings_excuses_no_comparison(stage):
    rollout = stage.roll_out(stage.crash, SOUND, SLOWER)
    assert (rollout.outcome, stage.starts) == ("rolled_back", [OLD, NEW, OLD])


@pytest.mark.parametrize("failure", ["late", "crash"])
def test_old_settings_that_keep_failing_give_way_to_new_ones_that_meet_the_slo(stage, failure):
    rollout = stage.roll_out(*[LATE if failure == "late" else stage.crash] * 2, SOUND)
    assert (rollout.outcome, "not compared" in rollout.reason) == ("promoted", True)


@pytest.mark.parametrize(
    ("spoilt", "after", "outcome"),
    [
        *((each, SLOWER, "rolled_back") for each in (LIMITED, KILLED, RESCALED)),
        *((each, SOUND, "promoted") for each in (KILLED, Seen(typical_s=0.22, pause_s=0.6))),
    ],
)
def test_a_spoilt_look_is_repeated_and_the_repeat_is_compared(stage, spoilt, after, outcome):
    rollout = stage.roll_out(SOUND, spoilt, after)
    assert (rollout.outcome, rollout.looks, stage.watches) == (outcome, 1, [])


@pytest.mark.parametrize("spoilt", [LIMITED, KILLED])
def test_looks_that_stay_spoilt_never_promote_and_are_compared_when_watched_again(stage, spoilt):
    rollout = stage.roll_out(SOUND, *[spoilt] * 3)
    assert (rollout.outcome, "could not be watched" in rollout.reason) == ("paused", True)
    stage.watches = [SLOWER]
    services.watch_again(rollout)
    assert stage.finish(rollout).outcome == "rolled_back"


def test_a_crash_of_the_new_settings_gets_no_second_look_although_our_load_failed_too(stage):
    def crash_both():
        with contextlib.suppress(ServerFailed):
            stage.crash()
        raise KILLED

    rollout = stage.roll_out(SOUND, crash_both)
    assert (rollout.outcome, "exited with status 9" in rollout.reason) == ("rolled_back", True)


def test_worse_but_inconclusive_rolls_back(stage):
    rollout = stage.roll_out(FEW, Seen(typical_s=0.22, count=40))
    assert (rollout.outcome, stage.knobs, "met the SLO" in rollout.reason) == ("rolled_back", OLD, False)


def test_a_before_with_too_few_requests_to_compare_never_promotes(stage):
    rollout = stage.roll_out(Seen(count=2), *[SOUND] * 3)
    assert (rollout.outcome, "could not be compared" in rollout.reason) == ("paused", True)


def test_one_that_an_earlier_release_paused_with_no_comparison_is_not_promoted_by_more_looks(stage):
    rollout = stage.roll_out(*[FEW] * 4)
    rollout.runs.filter(role="before").delete()
    stage.watches = [Seen(count=900)]
    services.watch_again(rollout)
    assert (stage.finish(rollout).outcome, "could not be compared" in rollout.reason) == ("paused", True)


@pytest.mark.parametrize(
    "refusal",
    [
        whole_reply(503, {"error": {"message": "The engine is currently busy and cannot accept new requests."}}),
        whole_reply(503, {"error": {"message": "The engine has reached its prefill token backlog limit."}}),
        whole_reply(500, {"error": {"message": "A stray fault."}}),
    ],
    ids=["busy", "backlog", "stray"],
)
def test_a_server_that_refuses_a_request_now_and_then_fails_no_rollout_and_no_restore(stage, refusal):
    replies = cycle([lambda _: [refusal], steady(0)])
    stage.server.script = lambda request: next(replies)(request)
    assert stage.roll_out(SOUND, SOUND).outcome == "promoted"
    assert stage.finish(start_upkeep(stage.target, created_by="test")).state == "completed"
    assert stage.starts == [NEW]


@pytest.fixture
def long_paused(stage, monkeypatch):
    monkeypatch.setenv("TAILTUNER_KEEP_RECORDS_DAYS", "1")
    rollout = stage.roll_out(Seen(count=110), *[Seen(count=110)] * 3)
    Run.objects.update(ended_at=timezone.now() - timedelta(days=2))
    return rollout


def test_a_paused_rollout_keeps_its_records_until_it_is_decided(stage, long_paused):
    assert (expire(RECORDS), expiry_of(long_paused.runs.first())) == (0, None)
    stage.watches = [Seen(count=200)]
    services.watch_again(long_paused)
    assert expire(RECORDS) == 0
    assert (stage.finish(long_paused).outcome, expire(RECORDS)) == ("promoted", 4)


def test_a_paused_rollout_that_a_later_one_replaced_keeps_nothing(stage, long_paused):
    stage.return_to(OLD)
    assert expire(RECORDS) == 4


def test_records_that_have_expired_already_roll_nothing_back(stage, long_paused):
    Run.objects.update(records_expired_at=timezone.now())
    stage.watches = [Seen(count=200)]
    services.watch_again(long_paused)
    assert (stage.finish(long_paused).outcome, stage.knobs) == ("paused", NEW)


def fail_for_good(stage):
    stage.broken = [OLD, NEW]
    rollout = stage.roll_out(SOUND)
    stage.broken = []
    assert (rollout.state, rollout.outcome) == ("failed", "")
    return rollout


def restore_after_a_crash(stage):
    stage.knobs = None
    assert stage.finish(start_upkeep(stage.target, created_by="test")).state == "completed"


def test_a_failed_rollout_is_rolled_back_by_the_restore_that_undoes_it(stage):
    failed = fail_for_good(stage)
    restore_after_a_crash(stage)
    assert (failed.row().get().outcome, stage.target.alerts.filter(kind="rollout_rolled_back").count()) == (
        "rolled_back",
        1,
    )


@pytest.mark.parametrize("mend", ["rollout", "stop"])
def test_a_crash_long_after_a_failed_rollout_announces_no_rollback(stage, mend):
    failed = fail_for_good(stage)
    if mend == "stop":
        stage.finish(start_upkeep(stage.target, stops=True, created_by="test"))
        assert stage.roll_out(*[KILLED] * 3).step == Step.BEFORE  # It starts the target, and changes nothing.
    else:
        stage.return_to(OLD)
    restore_after_a_crash(stage)
    assert (failed.row().get().outcome, stage.target.alerts.filter(kind="rollout_rolled_back").count()) == ("", 0)


def test_a_return_to_settings_that_were_rolled_back_does_not_make_them_good(stage):
    stage.roll_out(SOUND, SLOWER)
    assert stage.return_to(NEW).outcome == "promoted"
    assert (stage.standings[-1], last_good(stage.target).knobs) == ((32, "unwatched"), OLD)
    note_setting(stage.target, Launch({"max_num_seqs": 9}), why="A rollout that was killed", standing="on_trial")
    restore_after_a_crash(stage)
    assert stage.standings[-2:] == [(9, "rolled_back"), (32, "unwatched")]
    stage.roll_out(SOUND, changes={})
    assert stage.standings[-1] == (32, "good")


def test_a_return_to_good_settings_keeps_them_good_and_one_to_those_on_trial_does_not(stage):
    stage.roll_out(*[FEW] * 4)
    stage.return_to(NEW)
    stage.return_to(OLD)
    assert stage.standings == [(4, "good"), (32, "unwatched"), (4, "good")]


def test_the_pages_ask_before_a_restart_and_say_what_it_does(stage, operator_client):
    stage.roll_out(SOUND, SLOWER)
    url = reverse("setting-return", args=[stage.target.history.get(standing="rolled_back").pk])
    assert f'href="{url}"' in operator_client.get(reverse("serving", args=[stage.target.pk])).text
    page = operator_client.get(url).text
    assert all(words in page for words in ("were rolled back", "max_num_seqs", "Outage", "not watched"))
    assert Rollout.objects.count() == 1
    operator_client.post(url)
    assert Rollout.objects.first().after_knobs == NEW


@pytest.mark.parametrize(("choice", "words"), [("roll_back", "Outage"), ("promote", "last good settings")])
def test_the_pages_ask_before_a_paused_rollout_is_decided(stage, operator_client, choice, words):
    rollout = stage.roll_out(*[FEW] * 4)
    url = f"{reverse('rollout-decide', args=[rollout.pk])}?{choice}"
    assert f'href="{url}"' in operator_client.get(rollout.get_absolute_url()).text
    page = operator_client.get(url).text
    assert (words in page, f'name="{choice}"' in page, rollout.row().get().outcome) == (True, True, "paused")


@pytest.mark.parametrize(("answer", "knobs"), [("n\n", OLD), ("", OLD), ("y\n", NEW), (None, NEW)])
def test_a_person_at_a_terminal_is_asked_before_rolled_back_settings_return(stage, monkeypatch, capsys, answer, knobs):
    stage.roll_out(SOUND, SLOWER)
    monkeypatch.setattr(sys, "stdin", typed := io.StringIO(answer))
    typed.isatty = lambda: answer is not None
    monkeypatch.setattr(Terminal, "is_screen", lambda _: True)
    line = f"rollout --target prod --return-to {stage.target.history.get(standing='rolled_back').pk}"
    if knobs == OLD:
        with pytest.raises(BadInput, match="Nothing was changed"):
            run_command(line)
    else:
        assert run_command(line) == 0
    assert (stage.knobs, "were rolled back" in capsys.readouterr().err) == (knobs, True)


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("--promote {paused} --rate 5 --prompt-tokens 9", "Leave out --prompt-tokens, --rate"),
        ("--watch-again {paused} --duration 10m", "Leave out --duration"),
        ("--roll-back {paused} --set max_num_seqs=2", "Leave out --set"),
        ("--promote {paused} --target emulated", "is on prod"),
        ("--target prod --return-to 1 --slo e2e:p99<=1s", "Leave out --slo"),
        ("--target prod --real-traffic --slo e2e:p99<=1s --preset chat", "Leave out --preset"),
        ("--target prod --real-traffic --slo e2e:p99<=1s --requests 9 --seed 0", "Leave out --requests, --seed"),
        ("--target prod --real-traffic --slo e2e:p99<=1s --rate 5", "Leave out --rate"),
    ],
)
def test_a_flag_that_would_be_ignored_is_refused(stage, target, line, words):
    paused = stage.roll_out(*[FEW] * 4)
    with pytest.raises(BadInput, match=words):
        run_command(f"rollout {line.format(paused=paused.pk)}")
    assert list(Rollout.objects.values_list("outcome", "state")) == [("paused", State.COMPLETED)]
    assert run_command(f"rollout --promote {paused.pk} --target prod") == 0


@pytest.mark.slow
def test_a_winners_probe_refuses_a_workload_that_it_would_not_send(stage, target):
    study = finished_study(target)
    Run.objects.filter(pk=study.best_id).update(knobs=NEW)
    with pytest.raises(BadInput, match="Leave out --output-tokens, --warmup, or give a load"):
        run_command(f"rollout --target prod --study {study.pk} --output-tokens 500 --warmup 0")
    stage.watches = [SOUND, SOUND]
    assert run_command(f"rollout --target prod --study {study.pk} --duration 20") == 0


def test_the_form_for_real_traffic_leaves_out_what_it_hides(stage, operator_client, chosen):
    hidden = {"rate_rps": 5, "concurrency": 8, "timeout_s": "600s", "burstiness": 0.25, "arrivals": "poisson"}
    operator_client.post(reverse("rollout-new"), chosen | hidden | {"target": stage.target.pk, "mode": "traffic"})
    assert Proposal.objects.get().load == Load(duration_s=0.5, warmup_s=0)


def test_the_form_opens_on_the_slo_that_the_target_is_watched_by(stage, operator_client):
    own, _ = (StoredSlo.objects.create(name=name, objectives=f"e2e:p99<={name}") for name in ("2s", "9s"))
    Monitor.objects.create(target=stage.target, objectives=own.objectives)
    assert operator_client.get(reverse("rollout-new")).context["form"]["slo"].value() == own.pk
