"""A target's page and the first page."""

import threading

import pytest
from django.test import Client

from benchmarks import live_knobs
from console.accounts.roles import Role, acting_as, command_line_actor
from console.accounts.services import add_user
from console.audit.models import Entry
from console.monitoring.incident import describe_change, moment
from console.monitoring.models import Monitor
from console.monitoring.services import save_monitor
from console.monitoring.summaries import monitor_json
from console.rollouts.models import Proposal, Rollout
from console.slos.models import StoredSlo
from console.targets import live_changes
from console.targets.jobs import reconcile
from console.targets.models import Server, Setting, Target
from console.targets.requests import TargetRequest
from console.targets.services import apply_request, save_target
from tests.support.crowding import finished_study
from tests.support.staged_rollouts import LiveStage, Seen
from tests.support.watching import Watch

LOWER = {"knob": "max_num_seqs", "value": 2, "duration_s": 120}


@pytest.fixture
def stage(serve, monkeypatch):
    stage = LiveStage(serve(), monkeypatch)
    save_monitor(stage.target, slo=["e2e:p99<=2s"])
    reconcile(stage.target.pk)
    return stage


def values_on(client, target):
    return {name: value for name, value, _ in client.get(target.get_absolute_url()).context["panel"]["knobs"]}


def test_one_field_starts_watching_a_target(operator_client, target):
    url = target.get_absolute_url()
    assert "Start watching" in operator_client.get(url).text
    assert "cannot show" in operator_client.post(url, {"slo": "max_itl:p99<=1s"}).context["form"].errors["slo"][0]
    stored = StoredSlo.objects.create(name="chat", objectives="ttft:p99<=500ms")
    assert "Waiting for the first reading" in operator_client.post(url, {"slo": "chat"}, follow=True).text
    operator_client.post(url, {"slo": "e2e:p99<=9s"})  # From a tab that was opened before.
    assert Monitor.objects.get().stored_slo == stored


def test_the_engines_lanes_go_on_under_our_own_load_and_latency_does_not(operator_client, target, queue_run):
    watch = Watch(target, ago_s=60)
    watch.server.waiting.set(7)
    watch.traffic(30, fast=10)
    run = queue_run()
    run.row().update(state="running", started_at=moment(watch.now_s))
    watch.server.waiting.set(40)
    watch.traffic(30, slow=10)
    charts = operator_client.get(target.get_absolute_url()).context["charts"]
    assert (charts["requests"], len(charts["own_load"])) == ([10, 10], 2)
    assert (charts["vitals"]["waiting"], charts["vitals"]["kv_usage"]) == (pytest.approx([7, 7, 40, 40]), [None] * 4)


def test_one_failed_reading_takes_the_tick_away_and_heads_the_first_page(operator_client, target):
    watch = Watch(target, ago_s=315)
    watch.traffic(300, fast=500, step_s=100)
    assert operator_client.get("/").context["outages"] == []
    watch.outage(15)
    assert (watch.assessment["now"]["verdict"], watch.alerts) == ("met", [])
    for path in ("/", target.get_absolute_url()):
        text = operator_client.get(path).text
        assert ("It did not answer." in text, "✓" in text) == (True, False)
    shown, metrics = monitor_json(Monitor.objects.get()), operator_client.get("/metrics").text
    assert (shown["state"], shown["verdict"], "tailtuner_target_verdict{" in metrics) == (
        "no_data",
        "inconclusive",
        False,
    )


def test_no_search_hides_a_target_that_pages(operator_client, target):
    Watch(target, ago_s=300).traffic(300, slow=500, step_s=100)
    Target.objects.create(name="other", url="http://127.0.0.1:9")
    page = operator_client.get("/targets/", {"q": "other"})
    assert [each.name for each in page.context["page"]] == ["other"]
    assert page.text.index("✗ emulated misses its SLO") < page.text.index('id="targets"')


def test_a_sparkline_shows_the_objective_that_is_missed_and_leaves_a_gap(operator_client, target):
    watch = Watch(target, ago_s=900, slo=["e2e:p99<=10s", "ttft:p99<=1s"])
    watch.traffic(300, fast=100, step_s=60)
    watch.outage(360)
    watch.traffic(240, slow=100, step_s=60)
    [(_, sparkline)] = operator_client.get("/").context["rows"]
    assert sparkline.objective.metric == "ttft"
    assert [bar.is_late for bar in sparkline.bars] == [False] * 5 + [True] * 3
    assert all((bar.low > sparkline.limit) == bar.is_late for bar in sparkline.bars)
    assert sum(bar.width for bar in sparkline.bars) == pytest.approx(100 * 8 / 30, abs=0.5)


def test_the_first_page_sorts_and_filters_as_the_list_of_targets_did(operator_client):
    Target.objects.create(name="b", command={"argv": ["vllm", "serve", "m"]}, price_per_hour=9, currency="USD")
    Target.objects.create(name="a", url="http://127.0.0.1:9", price_per_hour=2, currency="USD")
    for query, names in {"": "ab", "sort=price": "ba", "kind=managed": "b", "q=2.00+usd": "a"}.items():
        assert "".join(each.name for each in operator_client.get(f"/targets/?{query}").context["page"]) == names


def test_the_demo_stays_after_the_first_study(operator_client, target):
    finished_study(target)
    assert "Run the demo" in operator_client.get("/").text


def test_a_knob_is_changed_by_a_proposal_and_a_rollout_that_the_page_follows(stage, operator_client):
    url = stage.target.get_absolute_url()
    page = operator_client.post(url, LOWER, follow=True)
    proposal = Proposal.objects.get()
    assert (proposal.changes, proposal.slo_specs, proposal.watch) == ({"max_num_seqs": 2}, ["e2e:p99<=2s"], "traffic")
    assert ("no request is dropped" in page.text, stage.puts) == (True, [])
    page = operator_client.post(f"{proposal.get_absolute_url()}?from_target", {"approve": ""}, follow=True)
    assert (page.redirect_chain[-1][0], "Stop and roll back" in page.text) == (f"{url}#knobs-panel", True)
    assert "Review the change" not in page.text
    rollout = Rollout.objects.get()
    page = operator_client.post(f"/rollouts/{rollout.pk}/decide/?from_target", {"stop": ""}, follow=True)
    assert "No setting was changed" in page.text
    assert Entry.objects.filter(action="stopped").exists()


def test_an_undo_brings_the_old_value_back_and_is_not_offered_again(stage, operator_client):
    url = stage.target.get_absolute_url()
    stage.roll_out(*[Seen()] * 5, changes={"max_num_seqs": 2})
    assert values_on(operator_client, stage.target)["max_num_seqs"] == "2"
    undo = operator_client.get(url).context["panel"]["undo"]
    assert operator_client.post(f"/rollouts/return/{undo.pk}/?from_target").url == f"{url}#knobs-panel"
    stage.finish(Rollout.objects.first())
    assert (values_on(operator_client, stage.target)["max_num_seqs"], stage.has(), stage.starts) == ("4", (4, 4), [])
    assert "Undo…" not in operator_client.get(url).text
    pages = [operator_client.get(each.get_absolute_url()).text for each in Rollout.objects.order_by("pk")]
    assert ["changed or stopped since" in page for page in pages] == [True, False]
    listed = operator_client.get("/rollouts/").text
    assert (listed.count("✓ promoted"), listed.count("<td>returned")) == (1, 1)


def test_a_rollouts_page_says_which_turns_had_the_new_settings(stage, operator_client):
    page = operator_client.get(stage.roll_out(*[Seen()] * 5, changes={"max_num_seqs": 2}).get_absolute_url()).text
    assert (page.count("<td>old</td>"), page.count("<b>new</b>")) == (3, 2)


def test_a_change_names_the_value_that_an_attached_server_had(stage, operator_client):
    stage.target = Target(name="attached")
    with acting_as(command_line_actor()):
        apply_request(
            stage.target, TargetRequest.of({"url": stage.server.url, "live_rollouts": True, "live_token": "t0"})
        )
        save_target(stage.target)
    stage.roll_out(*[Seen()] * 5, changes={"max_num_seqs": 2})
    rollout, (setting, earlier) = Rollout.objects.get(), stage.target.history.all()
    assert operator_client.get(f"/rollouts/return/{earlier.pk}/").context["changes"] == [("max_num_seqs", "2", "4")]
    Server.objects.all().delete()
    assert operator_client.get(rollout.get_absolute_url()).context["changes"] == [("max_num_seqs", "4", "2")]
    assert describe_change(setting, earlier) == "max_num_seqs 4 → 2"


def test_a_rollouts_outcome_goes_once_other_settings_follow(stage, operator_client):
    stage.roll_out(*[Seen()] * 5, changes={"max_num_seqs": 2})
    assert "are in force" in operator_client.get(stage.target.get_absolute_url()).text
    Setting.objects.create(target=stage.target, knobs={}, why="Its owner restarted it")
    assert "are in force" not in operator_client.get(stage.target.get_absolute_url()).text


@pytest.mark.parametrize(("value", "words"), [(5, "from 1 to 4, and not 5"), (4, "4 already"), ("x", "whole number")])
def test_a_value_that_is_no_live_change_is_refused_beside_its_field(stage, operator_client, value, words):
    form = operator_client.post(stage.target.get_absolute_url(), LOWER | {"value": value}).context["form"]
    assert (words in form.errors["value"][0], Proposal.objects.exists()) == (True, False)


def test_a_tab_from_before_the_permission_was_withdrawn_is_told_that_nothing_was_proposed(stage, operator_client):
    Target.objects.update(live_rollouts=False)
    assert "Nothing was proposed" in operator_client.post(stage.target.get_absolute_url(), LOWER).text


def test_a_viewer_sees_the_knobs_and_cannot_change_them(stage):
    (viewer := Client()).force_login(add_user("viewer", role=Role.VIEWER, password=None))
    assert values_on(viewer, stage.target) == {"max_num_seqs": "4", "max_num_batched_tokens": "2,048"}
    assert "Review the change" not in viewer.get(url := stage.target.get_absolute_url()).text
    assert viewer.post(url, LOWER).status_code == 403


def test_the_knobs_of_a_frozen_server_stay_and_are_marked_as_old(stage, operator_client, monkeypatch):
    thawed, asked = threading.Event(), []
    monkeypatch.setattr(live_changes, "_PATIENCE_S", 0.01)
    monkeypatch.setattr(live_knobs, "_exchange", lambda _: asked.append(1) or thawed.wait(5))
    reconcile(stage.target.pk)
    text = operator_client.get(stage.target.get_absolute_url()).text
    assert ("may be out of date. The server did not give its knobs" in text, asked) == (True, [1])
    assert values_on(operator_client, stage.target)["max_num_seqs"] == "4"
    thawed.set()


def test_an_incident_never_offers_to_undo_the_cure(operator_client):
    target = Target.objects.create(name="chat", command={"argv": ["vllm", "serve", "m"]}, knobs={"max_num_seqs": 64})
    Server.objects.create(target=target, url="http://127.0.0.1:9")
    watch = Watch(target, ago_s=600)
    target.history.update(since=moment(watch.now_s - 9000))
    watch.traffic(300, fast=100, step_s=60)
    for value, after_s in ((2, -10), (64, 280)):
        Setting.objects.create(target=target, knobs={"max_num_seqs": value}, since=moment(watch.now_s + after_s))
    watch.traffic(300, slow=100, step_s=60)
    text = operator_client.get(target.get_absolute_url()).text
    assert ("in force again" in text, "/rollouts/return/" in text) == (True, False)
