"""What every strategy owes its caller."""

import json
from dataclasses import replace

import pytest

from benchmarks.workloads.spec import Workload
from tests.support.engine_suite import SMALL
from tests.support.virtual_study import Case, run_study
from tuner.findings import find
from tuner.searches import STRATEGIES, new_search
from tuner.trials import longest_of_each

CASE = Case(
    name="quick",
    profile=replace(SMALL, step_s=0.03),
    workload=Workload(prompt_tokens="64", output_tokens="16"),
    slo="e2e:p99<=1.5s",
    knobs="concurrency=1..16 max_num_seqs=1..64 max_num_batched_tokens=16,512 prefix_caching=off,on",
    start="concurrency=4 max_num_seqs=2 max_num_batched_tokens=512 prefix_caching=on",
)


@pytest.fixture(scope="module", params=STRATEGIES)
def strategy(request):
    return request.param


@pytest.fixture(scope="module")
def study(strategy):
    """A finished search, and the outcomes that it was told."""
    stored = []

    class Storing(Case):
        def measure(self, knobs, load, **options):
            stored.append(super().measure(knobs, load, **options))
            return stored[-1]

    return run_study(Storing(**vars(CASE)), CASE.plan(1, strategy=strategy)), stored


def test_it_starts_at_the_baseline_and_keeps_to_the_space_the_constraints_and_the_budget(study):
    search, _ = study
    plan = search.plan
    assert search.trials[0].knobs == plan.start
    assert search.ask() is None  # It ended by itself, and was not cut off.
    assert 0 <= search.left_s < plan.budget_s / 2
    for before, trial in zip([None, *search.trials], search.trials, strict=False):
        assert all(trial.knobs[dimension.name] in dimension for dimension in plan.space)
        assert trial.knobs["max_num_seqs"] <= trial.knobs["max_num_batched_tokens"]
        assert trial.proposal.restart or trial.setting == before.setting
        assert trial.proposal.why.endswith(".")


def test_its_best_is_within_the_slo_and_beats_a_poor_baseline(strategy):
    search = run_study(CASE, CASE.plan(2, strategy=strategy))
    assert search.best().within_slo
    assert search.best().goodput_rps > 1.3 * search.baseline().goodput_rps


def test_giving_it_the_stored_trials_resumes_it(study):
    whole, stored = study
    resumed = new_search(whole.plan, CASE.workload)
    for trial, outcome in zip(whole.trials, stored, strict=True):
        report = json.loads(json.dumps(outcome.report))
        assert resumed.restore(trial.proposal, replace(trial.outcome, report=report, records=outcome.records))
    assert resumed.best().number == whole.best().number
    assert resumed.left_s == whole.left_s


def test_it_survives_an_engine_that_fails_everywhere_but_at_the_baseline(strategy):
    fragile = replace(CASE, crashes=lambda settings: settings.max_num_seqs != 2)
    search = run_study(fragile, fragile.plan(4, strategy=strategy))
    assert any(trial.failed for trial in search.trials)
    assert search.best().knobs["max_num_seqs"] == 2


def test_an_impossible_slo_has_no_best_but_a_nearest(strategy):
    hopeless = replace(CASE, slo="e2e:p99<=10ms")
    search = run_study(hopeless, hopeless.plan(5, strategy=strategy))
    findings = find(search, real_text=True, output_changing=set(), price_per_hour=None)
    assert (search.best(), search.verdict(), findings["safe_to_automate"]) == (None, "missed", False)
    assert search.trials[findings["nearest"] - 1].slo_ratio == min(
        each.slo_ratio for each in longest_of_each(search.trials)
    )
