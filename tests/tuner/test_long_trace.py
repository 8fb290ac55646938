import numpy as np
import pytest

from benchmarks.errors import BadInput
from benchmarks.slo import parse_slo
from benchmarks.workloads.spec import Load
from tests.support.simulating import trace_of
from tuner.findings import find
from tuner.planning import plan_study
from tuner.searches import SearchSpec, new_search

RUSH_S = 40_000


def day_with_a_rush(rush_rps):
    """A request every 100 s, and ten minutes that are busiest at their start."""
    rush_s = RUSH_S + np.linspace(0, 1, 600 * rush_rps) ** 1.1 * 600
    return trace_of(np.sort(np.concatenate([np.arange(0.0, 86_400, 100), rush_s])), 8)


def planned(load, rush_rps=10, **request):
    slo, workload = parse_slo(["e2e:p99<=1s"]), day_with_a_rush(rush_rps)
    return plan_study(SearchSpec(**request), slo=slo, workload=workload, load=load, own_knobs={})


def planned_load(*arguments, **request):
    return planned(*arguments, **request).load


@pytest.mark.parametrize(("load", "codes"), [(Load(), ["part_of_trace"]), (Load(trace_to_s=5000), [])])
def test_a_study_warns_only_of_a_cut_that_was_not_asked_for(load, codes):
    findings = find(new_search(planned(load)), real_text=True, output_changing=set(), price_per_hour=None)
    assert [each["code"] for each in findings["warnings"]] == codes


@pytest.mark.parametrize(
    ("load", "rush_rps", "window_s"),
    [
        (Load(), 10, (RUSH_S, RUSH_S + 60)),
        (Load(speed=3), 10, (RUSH_S, RUSH_S + 180)),
        (Load(warmup_s=20), 10, (RUSH_S - 20, RUSH_S + 80)),  # Nothing comes before the rush.
        (Load(trace_from_s=RUSH_S + 300), 10, (RUSH_S + 300, RUSH_S + 360)),
        (Load(), 3, (RUSH_S, RUSH_S + 90)),  # A minute holds too few requests for a p99.
        (Load(), 1, (RUSH_S, RUSH_S + 150)),
    ],
)
def test_a_trace_that_outlasts_the_budget_is_tuned_on_its_busiest_stretch(load, rush_rps, window_s):
    played = planned_load(load, rush_rps)
    assert (played.trace_from_s, played.trace_to_s) == window_s


@pytest.mark.parametrize("load", [Load(speed=200), Load(trace_to_s=5000), Load(duration_s=30), Load(requests=50)])
def test_a_replay_that_fits_twice_or_has_its_own_end_is_left_alone(load):
    assert planned_load(load) == load


def test_a_trace_that_gives_only_the_lengths_is_not_cut():
    assert planned_load(Load(duration_s=30), start={"rate": 5.0}).trace_to_s is None


@pytest.mark.parametrize("load", [Load(speed=0), Load(speed=float("nan")), Load(warmup_s=float("inf"))])
def test_a_bad_replay_is_still_refused(load):
    with pytest.raises(BadInput):
        planned_load(load)
