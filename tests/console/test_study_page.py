"""What a study's page says and offers, on a made-up server whose goodput is 20 req/s for each place in its batch."""

import json
import re
from argparse import Namespace

import pytest

from console.cli.studies import report_tune
from console.studies import page
from console.studies.models import Study
from console.studies.summaries import comparison, gain_sentences, study_headline
from tests.console.test_study_faults import BATCHES, in_second_trial, managed, server, studied, swept

__all__ = ["server"]
pytestmark = pytest.mark.usefixtures("server")


def confirmed(study, **findings):
    study.findings |= {"confirmed": True} | findings
    study.save()
    return study


def test_a_confirmed_gain_is_one_sentence_and_a_rollout(operator_client):
    study = confirmed(studied(managed(), **BATCHES))
    assert study_headline(study) == (
        "✓ With max_num_seqs 4, goodput goes from 20.0 req/s to 79.8 req/s, and the SLO is proved at that load."
    )
    assert page.next_step(study).button == "Roll it out under guard"
    assert operator_client.get(study.get_absolute_url()).text.count("Roll it out under guard") == 1


def test_no_rollout_is_offered_for_no_change(operator_client):
    study = confirmed(studied(managed(), knobs="max_num_seqs=1,4", start="max_num_seqs=4"))
    shown = operator_client.get(study.get_absolute_url()).text
    assert "Nothing beat your settings" in shown
    assert "There is nothing to roll out" in shown
    assert "/rollouts/" not in shown.partition("<main")[2].replace('href="/rollouts/"', "")


def test_a_gain_within_the_noise_says_so_and_advises_a_benchmark():
    study = studied(managed(), **BATCHES)
    confirmed(study, gain=study.findings["gain"] | {"exceeds_noise": False})
    assert "may be noise" in study_headline(study)
    assert page.next_step(study).button == "Benchmark this load"


def test_a_winner_that_was_not_confirmed_is_to_be_checked_first():
    assert page.next_step(studied(managed(), **BATCHES)).button == "Benchmark this load"


def test_a_short_trial_with_better_figures_stands_apart_from_the_winner(operator_client):
    study = confirmed(studied(managed(), **BATCHES), best=1, proved=1)
    study.trials.filter(number=2).update(role="probe")
    study.row().update(best=study.baseline)
    deciding, _, short = operator_client.get(f"/studies/{study.pk}/trials/").text.partition('id="guiding"')
    assert "79.8 req/s" not in deciding
    assert re.search(r">within<.*only guides the search.*79.8 req/s", short, re.S)


@pytest.mark.parametrize(("fault", "result"), [("late", "✗ over the limit"), ("errors", "✗ too many errors")])
def test_a_trial_that_lost_says_how(server, fault, result):
    server.change(fault=in_second_trial(fault))
    study = studied(managed(), **BATCHES)
    assert [row.result for row in page.trial_rows(study, list(study.trials.order_by("pk")))] == ["✓ met", result]


def test_a_trial_that_was_not_judged_gives_the_chart_no_figure(server, operator_client):
    server.change(fault=in_second_trial(then="client_limited"))
    shown = operator_client.get(f"/studies/{studied(managed(), **BATCHES).pk}/trials/").text
    points = json.loads(re.search(r'id="trial-points"[^>]*>(.*?)</script>', shown)[1])
    assert [(each["result"], each["goodput_rps"]) for each in points[1:]] == [("set aside", None), ("not judged", None)]


def test_a_live_study_shows_the_best_so_far_against_the_baseline(operator_client):
    study = studied(managed(), **BATCHES)
    study.row().update(state="running")
    standing = operator_client.get(f"/studies/{study.pk}/trials/").text.partition('id="standing"')[2]
    assert re.search(r"79.8 req/s.*max_num_seqs 4.*Not confirmed.*20.0 req/s.*your settings", standing, re.S)


def capacity(**more):
    return studied(knobs="rate=20,40", start="rate=20", **more)


def test_a_live_search_for_a_capacity_shows_the_proved_load_in_place_of_a_baseline(operator_client):
    study = confirmed(capacity(), proved=1)
    study.row().update(state="running")
    standing = operator_client.get(f"/studies/{study.pk}/trials/").text.partition('id="standing"')[2]
    assert re.search(r"40.0 req/s.*Proved load so far.*20.0 req/s", standing, re.S)
    assert "Baseline" not in standing


def test_the_list_does_not_call_a_study_inconclusive_that_proved_a_lower_load(operator_client):
    study = confirmed(capacity(), proved=1, proved_rps=17.5)
    study.row().update(verdict="inconclusive")
    row = operator_client.get("/studies/", {"q": "lower load proved 17.5"}).text.partition("<tbody>")[2]
    assert re.search(r"\? lower load proved.*17.5 req/s", row, re.S)
    assert "<title>? lower load proved" in operator_client.get(study.get_absolute_url()).text


def test_the_next_step_after_a_capacity_names_the_proved_load_and_not_the_best():
    assert page.next_step(confirmed(capacity(), proved=1)).text == "Plan on 20.0 req/s."


def test_a_long_trial_that_looks_better_than_the_winner_is_explained(operator_client):
    study = confirmed(studied(managed(), **BATCHES), best=1, proved=1, gain=None)
    study.row().update(best=study.baseline)
    shown = operator_client.get(study.get_absolute_url()).text
    assert "With max_num_seqs 4, trial 2 met the SLO at 64 requests at once. It lost because" in shown
    assert "These settings were not shown to be clearly better" in shown


def test_the_way_from_an_arbitrary_first_load_is_no_gain():
    study = studied(managed(), **BATCHES)
    confirmed(study, baseline=2, baseline_at_best_load=2, gain=None, gain_from_load=study.findings["gain"])
    assert not re.search("gain|→", " ".join(gain_sentences(study)))


def test_a_winner_with_the_baselines_settings_is_a_repeat_and_no_gain():
    study = studied(managed(), **BATCHES)
    study.trials.update(knobs=study.baseline.knobs)
    assert gain_sentences(Study.objects.get(pk=study.pk))[0].startswith("The same settings and load, measured again")


def test_with_no_winner_the_evidence_shows_the_nearest_trial():
    study = confirmed(studied(managed(), **BATCHES), best=None, proved=None, nearest=2)
    study.best = None
    assert list(comparison(study)["runs"]) == ["Baseline", "Nearest"]


def test_a_sweep_has_the_same_words_in_the_terminal_and_on_its_page_in_the_order_of_its_loads(operator_client, capsys):
    study = swept(slo=["e2e:p99.99<=1s"])
    report_tune(Namespace(json=False), study)
    assert capsys.readouterr().out.count(" within ") == 2
    shown = operator_client.get(f"/studies/{study.pk}/trials/").text
    assert re.search(r">within<.*20.0 req/s.*★ best.*>within<.*79.8 req/s", shown, re.S)
    assert "baseline" not in operator_client.get("/studies/").text.partition("<tbody>")[2]


def test_a_live_page_learns_that_its_server_is_simulated(operator_client):
    study = studied(managed(), **BATCHES)
    study.row().update(state="running", simulated=True)
    assert "simulated" in operator_client.get(f"/studies/{study.pk}/trials/").text.partition('id="source"')[2]


def test_an_unfinished_study_offers_no_rollout_and_says_that_it_is_pausing(operator_client):
    study = confirmed(studied(managed(), **BATCHES))
    study.row().update(state="running", stop_requested=True, pause_requested=True)
    assert "Pausing…" in operator_client.get(study.get_absolute_url()).text
    study.row().update(state="paused")
    assert "Roll it out" not in operator_client.get(study.get_absolute_url()).text
