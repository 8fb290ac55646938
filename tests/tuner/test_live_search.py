"""`auto` on an engine with long replies, a slow start and live knobs."""

from dataclasses import replace

import pytest
from msgspec import structs

from benchmarks.workloads.spec import Workload
from tests.perf.optimum import measured_long
from tests.support.virtual_study import Case, run_study
from tuner.engine.profiles import EngineSettings, Profile
from tuner.findings import find
from tuner.searches import new_search
from tuner.searches.auto.results import Results
from tuner.steps.sight import sight_of

CASE = Case(
    name="long prompts stall the streams",
    profile=Profile(step_s=0.012, sequence_s=0.00012, prefill_token_s=0.00004, acceptance=0.7, draft_token_s=0.00008),
    workload=Workload(prompt_tokens="lognormal:800,6000", output_tokens="300..700"),
    slo="ttft:p99<=1.5s,itl:p99<=50ms",
    knobs="rate=0.1..30 max_num_seqs=1..1024 max_num_batched_tokens=64..16384",
    start="rate=2",
    defaults=EngineSettings(max_num_seqs=1024, max_num_batched_tokens=8192),
    noise=0.0,
    is_live=True,
    restart_s=200,
)
pytestmark = pytest.mark.slow


def findings_of(search, **options):
    return find(search, real_text=True, output_changing=set(), price_per_hour=None, **options)


@pytest.fixture(scope="module")
def study():
    return run_study(CASE, CASE.plan(1))


def test_one_start_tries_many_settings_under_traffic_that_goes_on(study):
    findings = findings_of(study)
    assert [trial.proposal.restart for trial in study.trials].count(True) == 1
    assert findings["settings_tried"] >= 6
    assert sum(trial.proposal.traffic == "continues" for trial in study.trials) > len(study.trials) / 2
    glimpse = next(trial for trial in study.trials if trial.is_glimpse)
    assert findings["outcomes"][str(glimpse.number)].startswith("Not judged")
    assert "max_num_batched_tokens 8192 → " in "".join(trial.proposal.why for trial in study.trials)
    assert (findings["flags_measured"], study.left_s >= 0) == (False, True)


def test_the_winner_holds_in_the_long_run_near_a_capacity_that_its_interval_holds(study):
    best, capacity = study.best(), study.capacity()
    low, high = capacity["interval"]
    assert best.knobs["max_num_batched_tokens"] <= 1024
    assert best.knobs["max_num_seqs"] <= best.knobs["max_num_batched_tokens"]  # As stock flags must be.
    assert 0.88 * capacity["value"] < best.load <= capacity["value"]
    held = [measured_long(CASE, study.plan, best.knobs | {"rate": rate}, 10_000) > 0 for rate in (low, best.load, high)]
    assert held == [True, True, False]
    assert capacity["baseline_value"] < 0.7 * capacity["value"]


def test_a_confirmation_that_ended_before_the_server_had_filled_is_not_the_answer(study, monkeypatch):
    best = study.best()
    assert best.proposal.role == "confirmation"
    monkeypatch.setitem(best.report, "throughput_rps", best.load / 4)
    assert Results(study._standing).best.load < best.load


def test_a_proved_load_that_covers_the_peak_is_safe_to_apply_unseen(study):
    findings = findings_of(study)
    proved = study.trials[findings["proved"] - 1]
    assert (proved.report["verdict"], proved.setting) == ("met", study.best().setting)
    assert proved.load > 0.6 * study.capacity()["value"]
    assert study.best().report["verdict"] == "inconclusive"
    peaks_rps = (None, proved.load - 0.01, proved.load + 0.01)
    assert [findings_of(study, peak_rps=each)["safe_to_automate"] for each in peaks_rps] == [False, True, False]


def test_no_admission_limit_is_advised_unless_a_higher_load_was_seen_to_miss(study):
    assert findings_of(study)["admission"] is None
    best = study.best()
    knobs = best.knobs | {"rate": 1.5 * best.load}
    load = structs.replace(best.proposal.load, rate_rps=knobs["rate"])
    again = new_search(study.plan, CASE.workload)
    for trial in study.trials:
        again.restore(trial.proposal, trial.outcome)
    again.restore(replace(best.proposal, knobs=knobs, load=load), CASE.measure(knobs, load))
    admission, in_flight = findings_of(again)["admission"], best.load * best.report["e2e_ms"]["mean"] / 1000
    assert admission["missed_in"] == len(again.trials)
    assert 1.2 * in_flight < admission["max_num_queued_reqs"] < 2.5 * in_flight


def test_a_study_that_ran_out_of_time_says_so_and_more_buys_the_proof():
    stored = []

    class Storing(Case):
        def measure(self, knobs, load, **options):
            stored.append(super().measure(knobs, load, **options))
            return stored[-1]

    plan = CASE.plan(2, budget_s=400)
    assert "needs a larger budget" in run_study(CASE, plan, stop_after=1).outlook
    short = run_study(Storing(**vars(CASE)), plan)
    assert (short.ran_out_of_time, findings_of(short)["proved"]) == (True, None)
    assert "prove a load" in short.ending
    more = new_search(plan := structs.replace(plan, added_s=900), CASE.workload)
    for trial, outcome in zip(short.trials, stored, strict=False):
        more.restore(trial.proposal, replace(trial.outcome, records=outcome.records))
    assert more.ask().restart
    assert findings_of(run_study(CASE, plan, search=more))["proved"]


def test_with_no_budget_it_takes_what_it_needs_and_measures_the_stock_flags():
    search = run_study(CASE, CASE.plan(3, budget_is_free=True))
    assert (search.ending, search.left_s > 600) == ("The search is complete.", True)
    assert [trial.proposal.restart for trial in search.trials].count(True) == 2
    assert findings_of(search)["flags_measured"]


def test_where_nothing_beats_the_defaults_they_stand():
    easy = replace(
        CASE,
        workload=Workload(prompt_tokens="100..300", output_tokens="300..700"),
        slo="ttft:p99<=300ms,tpot:p99<=25ms",
    )
    search = run_study(easy, easy.plan(4))
    assert (search.best().setting, search.baseline()) == ({}, search.best())
    assert findings_of(search)["gain"] is None


def test_a_drafter_that_is_too_wide_for_the_load_is_narrowed_live():
    wide = replace(
        CASE, slo="ttft:p99<=1.5s,tpot:p99<=25ms", knobs=f"{CASE.knobs} spec_width=0..8", start="rate=2 spec_width=8"
    )
    search = run_study(wide, wide.plan(5))
    assert 1 <= search.best().knobs["spec_width"] <= 4
    assert [trial.proposal.restart for trial in search.trials].count(True) == 1


def test_a_full_cache_is_found_on_a_server_that_shows_no_metrics():
    small = replace(CASE, profile=replace(CASE.profile, kv_tokens=70_000), shows_metrics=False)
    search = run_study(small, small.plan(6))
    assert search._standing.forecast.twin.guessed["cache_tokens"] == pytest.approx(70_000, rel=0.1)
    assert measured_long(small, search.plan, search.best().knobs, 10_000) > 0


@pytest.mark.parametrize("has_twin", [True, False])
def test_a_live_knob_that_is_too_low_gets_one_start_with_room_before_anything_is_proved(has_twin):
    cramped = replace(CASE, start="rate=1 max_num_seqs=8", restart_s=100)
    search = run_study(cramped, cramped.plan(8), stop_after=3, shows_records=has_twin)
    [_, wide] = [trial for trial in search.trials if trial.proposal.restart]
    assert (wide.number <= 3, wide.proposal.role, wide.knobs["max_num_seqs"]) == (True, "probe", 256)


def test_after_a_wider_start_the_servers_own_value_is_still_reached_live():
    cramped = replace(CASE, defaults=EngineSettings(max_num_seqs=8, max_num_batched_tokens=8192), restart_s=100)
    search = run_study(cramped, cramped.plan(8), stop_after=3)
    assert search.started_with(search.trials[-1])["max_num_seqs"] == 256
    back = search._standing.changed({}, {"max_num_batched_tokens": 512})
    assert (back["max_num_seqs"], search.needs_restart(back)) == (8, False)


def test_probes_of_the_token_budget_are_round_and_small_enough_to_split_prompts():
    easy = replace(CASE, slo="ttft:p99<=3s,tpot:p99<=30ms")
    budgets = {trial.knobs.get("max_num_batched_tokens", 8192) for trial in run_study(easy, easy.plan(4)).trials}
    assert min(budgets) <= 256
    assert all(each % (64 if each > 160 else 16) == 0 for each in budgets)


def test_a_server_that_may_not_be_restarted_is_tuned_only_within_its_limits():
    case = replace(CASE, knobs=f"{CASE.knobs} prefix_caching=off,on")
    search = run_study(case, structs.replace(case.plan(7, budget_s=400), restarts_engine=False))
    assert not any(trial.proposal.restart or "prefix_caching" in trial.knobs for trial in search.trials)
    assert search.best().knobs["max_num_batched_tokens"] < 8192


def test_a_glimpse_that_saw_only_first_turns_end_does_not_take_the_others_for_cache_misses():
    case = replace(CASE, workload=Workload(prompt_tokens="1000", output_tokens="300", turns="3", think_time="1s"))
    search = run_study(case, case.plan(1), stop_after=1)
    load = structs.replace(search.trials[0].proposal.load, warmup_s=0, duration_s=9)
    outcome = case.measure(search.plan.start, load, traffic="begins", is_glimpse=True)
    sight = sight_of(replace(search.trials[0], outcome=outcome), outcome.records, {}, at_s=0)
    later = sight.reusable > 0
    assert (later.sum() >= 3, sight.is_done[later].any()) == (True, False)
    assert (sight.prompt - sight.fresh).sum() > 0.9 * sight.reusable.sum()
