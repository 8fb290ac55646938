from dataclasses import replace

import pytest
from msgspec import structs

from benchmarks.errors import BadInput
from benchmarks.workloads.spec import Load, Workload
from tests.perf.optimum import measured_long
from tests.support.engine_suite import LARGE, SMALL
from tests.support.other_engines import Padded, Roofline, Thrashing
from tests.support.virtual_study import Case, run_study
from tuner.findings import find
from tuner.plan import Lessons
from tuner.trials import Outcome

CASE = Case(
    name="speculation hurts",
    profile=replace(SMALL, step_s=0.012, sequence_s=0.0005, draft_token_s=0.0005),
    workload=Workload(prompt_tokens="64", output_tokens="32"),
    slo="e2e:p99<=1.2s",
    knobs="concurrency=1..128 max_num_seqs=1..128 spec_width=0..8",
    start="concurrency=2 max_num_seqs=4 spec_width=8",
    noise=0.0,
)


def studied(case=CASE, shows_records=True, **options):
    search = run_study(case, case.plan(1, **options), shows_records=shows_records)
    return search, find(search, real_text=False, output_changing={"spec_width"}, price_per_hour=2.0)


@pytest.fixture(scope="module")
def usual_study():
    return studied()


def codes(findings):
    return {warning["code"] for warning in findings["warnings"]}


@pytest.mark.slow
def test_it_confirms_the_winner_on_fresh_requests_and_measures_the_baseline_at_its_best_load(usual_study):
    search, findings = usual_study
    best, baseline = search.best(), search.baseline()
    assert (best.knobs["spec_width"], best.proposal.role, findings["confirmed"]) == (0, "confirmation", True)
    assert 0.8 < best.slo_ratio <= 1
    assert [trial.proposal.load.seed for trial in search.trials].count(best.proposal.load.seed) == 1
    assert (baseline.setting, baseline.within_slo) == (search.trials[0].setting, True)
    assert baseline.load > search.trials[0].load
    assert all(trial.outcome.records is None for trial in search.trials)


@pytest.mark.slow
def test_the_gain_is_over_the_baseline_at_its_best_load_and_carries_its_caveats(usual_study):
    _, findings = usual_study
    gain, load = findings["gain"], findings["gain_from_load"]
    assert gain["before"] == load["after"] > load["before"]
    assert 0 < gain["interval"][0] < gain["change"] < gain["interval"][1]
    assert (codes(findings), findings["safe_to_automate"]) == ({"synthetic_text", "changes_output"}, False)


def test_when_the_knobs_do_nothing_the_baseline_stands():
    flat = replace(
        CASE, knobs="prefix_caching=off,on max_num_batched_tokens=1024..8192", start="concurrency=8", noise=0.003
    )
    search, findings = studied(flat)
    assert (search.best().knobs, findings["gain"]) == ({"concurrency": 8}, None)


def test_a_machine_that_speeds_up_does_not_pass_for_a_better_setting():
    search, findings = studied(
        replace(CASE, knobs="max_num_batched_tokens=1024..8192", start="concurrency=2", drift=-0.4)
    )
    assert search.best().knobs == {"concurrency": 2}
    assert findings["drift"]["share"] < -0.15


def test_a_gain_no_larger_than_the_drift_says_so():
    small_gain = replace(
        CASE,
        profile=replace(CASE.profile, draft_token_s=0.0004),
        knobs="spec_width=0,1",
        start="concurrency=32 spec_width=1",
        slo="e2e:p99<=9s",
    )
    (_, steady), (_, drifting) = (studied(replace(small_gain, drift=drift)) for drift in (0, 1.0))
    assert steady["gain"]["exceeds_noise"]
    assert "drift" not in codes(steady)
    assert "could explain the gain" in drifting["warnings"][-1]["message"]


@pytest.mark.slow
def test_a_study_says_when_its_load_generator_was_the_bottleneck(usual_study, monkeypatch):
    search, findings = usual_study
    assert "client_limited" not in [each["code"] for each in findings["warnings"]]
    report = search.trials[1].report
    monkeypatch.setitem(report, "warnings", [*report["warnings"], {"code": "client_limited", "message": ""}])
    warnings = find(search, real_text=True, output_changing=set(), price_per_hour=None)["warnings"]
    assert [each["code"] for each in warnings if "bottleneck in trial 2," in each["message"]] == ["client_limited"]


@pytest.mark.slow
def test_it_does_not_go_back_into_a_region_that_crashed():
    search, _ = studied(replace(CASE, crashes=lambda settings: settings.max_num_seqs > 30))
    failures = [trial.knobs["max_num_seqs"] for trial in search.trials if trial.failed]
    assert failures == sorted(set(failures), reverse=True)
    assert 12 < search.best().knobs["max_num_seqs"] <= 30


@pytest.mark.slow
def test_it_starts_from_an_earlier_winner_and_skips_earlier_failures():
    winner, failure = {"concurrency": 33, "max_num_seqs": 40, "spec_width": 0}, {"max_num_seqs": 40, "spec_width": 3}
    search, _ = studied(lessons=Lessons(winners=(winner,), failures=(failure,)))
    assert [trial.knobs for trial in search.trials if trial.proposal.restart][1] == winner
    assert failure not in [trial.setting for trial in search.trials]


@pytest.mark.slow
def test_an_overloaded_probe_is_ended_early_and_open_arrivals_are_confirmed_as_asked():
    search, _ = studied(
        replace(CASE, knobs="rate=1..200 max_num_seqs=1..16", start="rate=2 max_num_seqs=4"), shows_records=False
    )
    lost = [trial for trial in search.trials if trial.warns("stopped_early")]
    assert lost
    assert all(trial.report["window"]["span_s"] < trial.proposal.load.duration_s for trial in lost)
    assert search.best().proposal.load.arrivals == "poisson"


@pytest.mark.slow
def test_a_loose_limit_does_not_pass_a_rate_that_the_server_cannot_keep_up():
    textbook = replace(SMALL, step_s=0.01, sequence_s=0, prefill_token_s=0, cached_token_s=0)  # 25 req/s at most.
    search, _ = studied(
        replace(CASE, profile=textbook, slo="e2e:p99<=20s", knobs="rate=1..200", start="rate=5 max_num_seqs=8")
    )
    assert 21 < search.best().knobs["rate"] < 25


def test_the_latency_goal_keeps_the_load_and_lowers_the_p99():
    helps = replace(LARGE, acceptance=0.8, draft_token_s=0.00002)
    search, findings = studied(
        replace(CASE, profile=helps, knobs="spec_width=0..8", start="rate=10 spec_width=0"), goal="latency"
    )
    assert {trial.knobs["rate"] for trial in search.trials} == {10}
    assert findings["gain"]["share"] < -0.3


@pytest.mark.slow
def test_the_cost_goal_is_in_money_per_million_tokens():
    search, findings = studied(goal="cost")
    assert findings["gain"]["after"] == pytest.approx(2 / 3600 / (search.best().goodput_rps * 32) * 1e6)
    assert findings["gain"]["share"] < -0.5


@pytest.mark.slow
@pytest.mark.parametrize("start", ["rate=0.3 max_num_seqs=4", "concurrency=128 max_num_seqs=1"])
def test_a_sparse_or_swamped_baseline_on_a_small_budget_still_leads_somewhere(start):
    knobs = f"{start.partition('=')[0]}=1..128 max_num_seqs=1..128"
    case = replace(CASE, knobs=knobs, start=start, restart_s=1, slo="e2e:p99<=1s")
    for seed in range(2):
        assert run_study(case, case.plan(seed, budget_s=150)).best().goodput_rps > 10


def test_at_a_given_load_an_overloaded_baseline_loses_to_a_setting_that_keeps_up():
    given = replace(CASE, knobs="max_num_seqs=4..128", start="rate=12 max_num_seqs=4", restart_s=1, slo="e2e:p99<=2s")
    search, findings = studied(given, budget_s=60)
    assert (search.best().knobs["max_num_seqs"] > 4, findings["confirmed"]) == (True, True)


def test_a_server_that_dies_under_load_is_recommended_below_it_with_a_warning():
    class Fragile(Case):
        def measure(self, knobs, load, **options):
            died = Outcome(report=None, start_s=0.0, took_s=2.0)
            return died if knobs["concurrency"] > 14 else super().measure(knobs, load, **options)

    for start in (8, 20):
        search, findings = studied(
            Fragile(**vars(CASE) | {"knobs": "concurrency=1..64", "start": f"concurrency={start}"})
        )
        assert 8 <= search.best().knobs["concurrency"] <= 14
        assert (findings["confirmed"], "crashed" in codes(findings)) == (True, True)


@pytest.mark.slow
def test_a_baseline_too_big_to_start_is_followed_by_a_smaller_one():
    too_big = replace(CASE, start="concurrency=8 max_num_seqs=256", crashes=lambda settings: settings.max_num_seqs > 40)
    search, _ = studied(too_big)
    assert search.best().knobs["max_num_seqs"] <= 40


@pytest.mark.slow
def test_the_luck_of_random_arrivals_is_not_called_drift():
    steady = replace(CASE, knobs="rate=1..200 max_num_seqs=1..128", start="rate=5 max_num_seqs=4", restart_s=1)
    for seed in range(2):
        search = run_study(steady, steady.plan(seed, budget_s=80))
        assert "drift" not in codes(find(search, real_text=True, output_changing=set(), price_per_hour=None))


@pytest.mark.slow
def test_on_a_server_that_keeps_slowing_the_winner_still_holds_when_the_budget_ends():
    slowing = replace(CASE, workload=Workload(prompt_tokens="64", output_tokens="16..48"), drift=0.12)
    search, _ = studied(slowing)
    assert measured_long(slowing, search.plan, search.best().knobs, 6000)


OPEN = replace(CASE, knobs="rate=1..200", start="rate=10 max_num_seqs=32", slo="e2e:p99<=2s")


@pytest.mark.slow
def test_a_twin_places_an_open_rate_that_holds_on_a_long_run_and_no_records_are_kept():
    search, _ = studied(OPEN, budget_s=300)
    best = search.best()
    assert "found on the search's model" in best.proposal.why
    held, too_much = (
        measured_long(OPEN, search.plan, best.knobs | {"rate": share * best.knobs["rate"]}, 6000) for share in (1, 1.1)
    )
    assert (held > 0, too_much) == (True, 0)


@pytest.mark.slow
def test_a_study_whose_reasons_an_earlier_release_wrote_keeps_its_confirmation():
    search, _ = studied(OPEN, budget_s=300)
    best = search.best()
    near_the_limit = [each | {"value_ms": 0.99 * each["limit_ms"], "count": 400} for each in best.report["objectives"]]
    requests = best.report["requests"] | {"sent": 400, "ok": 400}
    short_run = best.report | {"verdict": "inconclusive", "objectives": near_the_limit, "requests": requests}

    def holds(why):
        trial = replace(best, proposal=replace(best.proposal, why=why), outcome=replace(best.outcome, report=short_run))
        return search._standing.setting(best.setting).holds(trial)

    assert holds("Confirming the best setting. Its load was found on a twin that reproduces the trials.")
    assert not holds("Confirming the best setting.")


@pytest.mark.parametrize("scheduler", [Padded, Roofline, Thrashing])
def test_the_other_engines_are_not_the_linear_one(scheduler):
    load, knobs = Load(concurrency=40, requests=200), {"max_num_seqs": 64}
    linear, other = (
        each.measure(knobs, load).report["e2e_ms"]["mean"] for each in (CASE, replace(CASE, scheduler=scheduler))
    )
    assert abs(other / linear - 1) > 0.03


def test_a_twin_that_does_not_reproduce_the_trials_is_not_asked():
    class Stalling(Case):
        def measure(self, knobs, load, **options):
            outcome = super().measure(knobs, load, **options)
            outcome.records.rows["ttft_s"] *= 1 + 30 * (outcome.records["due_s"] % 1)
            return replace(outcome, records=outcome.records.where(slice(None)))

    search, _ = studied(Stalling(**vars(OPEN)), budget_s=300)
    assert search.is_confirmed(search.best())
    assert "model" not in search.best().proposal.why


def restarts_of(search):
    return [trial for trial in search.trials if trial.proposal.restart]


@pytest.mark.slow
def test_a_twin_moves_several_knobs_in_one_restart_and_so_gets_further_in_few():
    poor = replace(
        CASE, start="concurrency=4 max_num_seqs=4 spec_width=8", profile=replace(CASE.profile, acceptance=0.5)
    )
    guided, unguided = (run_study(poor, poor.plan(1, budget_s=480), shows_records=shown) for shown in (True, False))
    assert any(
        "search's model" in each.proposal.why and each.proposal.why.count("→") > 1 for each in restarts_of(guided)
    )
    assert guided.best().goodput_rps > 1.1 * unguided.best().goodput_rps


@pytest.mark.slow
def test_a_knob_that_no_twin_models_is_still_tried_and_kept_when_it_pays():
    shared = replace(
        CASE,
        profile=replace(CASE.profile, prefill_token_s=0.0001),
        workload=Workload(prompt_tokens="600", output_tokens="32", shared_prefix_tokens=560),
        slo="e2e:p99<=3s",
        knobs="rate=1..200 max_num_seqs=1..128 prefix_caching=off,on",
        start="rate=4 max_num_seqs=4 prefix_caching=off",
    )
    search, _ = studied(shared)
    assert (search.best().knobs["prefix_caching"], search.is_confirmed(search.best())) == (True, True)


def test_with_no_twin_a_batch_that_bursts_make_too_slow_is_cut_back():
    roomy = replace(CASE, knobs="rate=1..200 max_num_seqs=1..256", start="rate=20 max_num_seqs=256")
    search = run_study(roomy, roomy.plan(1), shows_records=False)
    first_move = restarts_of(search)[1]
    assert "a burst can fill a batch" in first_move.proposal.why
    assert first_move.knobs["max_num_seqs"] <= 64


@pytest.mark.slow
@pytest.mark.parametrize(("knobs", "start"), [("concurrency=1..512", "concurrency=4"), ("rate=0.1..64", "rate=0.5")])
def test_sessions_are_tuned_in_their_own_unit_and_at_their_steady_load(knobs, start):
    workload = Workload(prompt_tokens="64", output_tokens="32", turns="4", think_time="2s")
    case = replace(CASE, workload=workload, knobs=knobs, start=start, restart_s=0)
    search, _ = studied(case, budget_s=400)
    best = search.best()
    assert search.is_confirmed(best)
    assert not best.warns("sessions_unsteady")
    # A minute of random arrivals is mostly luck, and users as regular as these take minutes to fall into step.
    again = structs.replace(best.proposal.load, warmup_s=20, duration_s=700, seed=7)
    assert case.measure(best.knobs, again).report["within_slo"]
    doubled = search.plan.load_for({search.plan.load_dimension.name: 2 * best.load})
    assert not case.measure(best.knobs, doubled).report["within_slo"]


def test_a_budget_that_the_sessions_think_times_would_use_up_is_refused():
    case = replace(CASE, workload=Workload(turns="4", think_time="70s"))
    with pytest.raises(BadInput, match="build up for over 210 s"):
        case.plan(1)


@pytest.mark.slow
def test_stalls_are_cured_by_a_smaller_token_budget():
    case = replace(
        CASE,
        workload=Workload(prompt_tokens="1000..4000", output_tokens="32"),
        slo="max_itl:p90<=80ms",
        knobs="max_num_batched_tokens=128..8192",
        start="concurrency=8 max_num_batched_tokens=8192",
        restart_s=10,
    )
    search, _ = studied(case, budget_s=200)
    assert search.trials[0].slo_ratio > 1
    assert search.best().knobs["max_num_batched_tokens"] < 2000
