import pytest

from benchmarks.engines.catalog import VLLM
from benchmarks.errors import BadInput
from benchmarks.slo import parse_slo
from benchmarks.workloads.spec import Load, Workload
from tuner.plan import ClimbSettings
from tuner.planning import plan_study
from tuner.searches import SearchSpec, new_search
from tuner.space import parse_space
from tuner.trials import Outcome

NOTHING_SET = {}


def plan_of(*knobs, own_knobs=NOTHING_SET, budget_s=10**5, **options):
    request = SearchSpec(space=parse_space(knobs, VLLM), strategy="hill-climb", budget_s=budget_s, **options)
    load = Load(duration_s=30, warmup_s=10)
    return plan_study(request, slo=parse_slo(["e2e:p99<=1s"]), workload=Workload(), load=load, own_knobs=own_knobs)


def climbed(plan, engine):
    """`engine(knobs)` gives goodput and p99 in seconds, or None for a crash."""
    search = new_search(plan)
    while proposal := search.ask():
        report = None
        if result := engine(proposal.knobs):
            goodput_rps, p99_s = result
            report = {
                "goodput_rps": goodput_rps,
                "goodput_interval_rps": [goodput_rps, goodput_rps],
                "within_slo": p99_s <= 1,
                "verdict": "met" if p99_s <= 1 else "missed",
                "requests": {"sent": 1, "ok": 1, "failed": 0, "unfinished": 0},
                "e2e_ms": {"p99": p99_s * 1000},
                "objectives": [{"value_ms": p99_s * 1000, "limit_ms": 1000, "percentile": 99}],
            }
        search.tell(Outcome(report=report, start_s=60, took_s=100))
    return search


def test_the_first_round_is_the_papers():
    search = climbed(plan_of(), lambda knobs: (5, 0.5) if set(knobs.values()) == {8} else (1, 0.5))
    assert [tuple(trial.knobs.values()) for trial in search.trials] == [
        *[(8, 8, 8), (10, 8, 8), (6, 8, 8), (8, 11, 8), (8, 5, 8)],
        *[(8, 8, 12), (8, 8, 4), (8, 8, 0)],
    ]
    assert all(trial.proposal.restart for trial in search.trials)


def test_the_score_is_the_papers():
    search = climbed(plan_of(), lambda _: (10, 1.5))
    assert search.score(search.trials[0]) == pytest.approx(10 - 5 * 0.5 - (0.08 + 0.08 + 0.16))


def test_it_climbs_by_the_steps_given_and_never_measures_a_setting_twice():
    plan = plan_of("concurrency=1..100", climb=ClimbSettings(steps={"concurrency": 10}, rounds=3))
    search = climbed(plan, lambda knobs: (knobs["concurrency"], 0.5))
    assert [trial.knobs["concurrency"] for trial in search.trials] == [8, 18, 1, 28, 38]


def test_a_setting_that_misses_the_slo_is_never_best():
    search = climbed(plan_of("concurrency=2..16"), lambda knobs: (knobs["concurrency"], knobs["concurrency"] / 10))
    assert search.best().knobs == {"concurrency": 10}
    hopeless = climbed(plan_of("concurrency=2..16"), lambda _: (0, 9))
    assert (hopeless.best(), hopeless.verdict()) == (None, "missed")


def test_a_crash_costs_one_trial():
    search = climbed(
        plan_of("max_num_seqs=4..16", "concurrency=8"), lambda k: k["max_num_seqs"] < 12 and (k["max_num_seqs"], 0.5)
    )
    assert search.best().knobs["max_num_seqs"] == 11


def test_it_begins_no_trial_that_the_budget_cannot_hold():
    assert len(climbed(plan_of(budget_s=390), lambda _: (1, 0.5)).trials) == 3


def test_the_baseline_is_the_start_then_the_command_then_the_paper():
    plan = plan_of(start={"spec_width": 0}, own_knobs={"max_num_seqs": 1, "spec_width": 4})
    assert plan.start == {"concurrency": 8, "max_num_seqs": 1, "spec_width": 0}


@pytest.mark.parametrize(
    ("knobs", "options", "said"),
    [
        (["max_num_seqs=1..4", "concurrency=2"], {"own_knobs": None}, "attached target cannot be restarted"),
        (["concurrency=1..4", "rate=1..4"], {}, "not both"),
        (["concurrency=9..4"], {}, "smaller value first"),
        (["max_num_seqs=1..4"], {}, "No load was given"),
        ([], {"budget_s": 20}, "longer than one trial"),
    ],
)
def test_a_study_that_cannot_work_is_refused_before_it_starts(knobs, options, said):
    with pytest.raises(BadInput, match=said):
        plan_of(*knobs, **options)


def test_among_numbers_and_words_a_number_neighbours_the_next_ones_and_every_word():
    space = parse_space(["block=64,auto,8,32,16"], VLLM.with_declared(["block=--block-size"]))
    request = SearchSpec(space=space, start={"block": 16}, strategy="hill-climb", budget_s=10**5)
    load = Load(concurrency=4, duration_s=30, warmup_s=10)
    plan = plan_study(request, slo=parse_slo(["e2e:p99<=1s"]), workload=Workload(), load=load, own_knobs=NOTHING_SET)
    assert [trial.knobs["block"] for trial in climbed(plan, lambda _: (1, 0.5)).trials] == [16, 32, 8, "auto"]
