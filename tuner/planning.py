"""Turns what a user asked for into a complete plan, or says what is wrong with it."""

import math

import msgspec

from benchmarks.engines.knobs import LOAD_KNOBS, Knobs, engine_part
from benchmarks.errors import BadInput
from benchmarks.slo import Slo
from benchmarks.workloads.spec import MAX_DURATION_S, Load, Workload
from tuner.plan import DEFAULT_BUDGET_S, ClimbSettings, StudyPlan
from tuner.searches import DEFAULT_STRATEGY, STRATEGIES, SWEEP
from tuner.searches.hill_climb import PAPER_SPACE, PAPER_START
from tuner.space import Dimension, Space

_MAX_ROUNDS = 1000
_MAX_SWEEP_POINTS = 50


def plan_study(
    *,
    slo: Slo,
    workload: Workload,
    load: Load,
    space: Space,
    start: Knobs,
    own_knobs: Knobs | None,
    strategy: str = DEFAULT_STRATEGY,
    budget_s: float = DEFAULT_BUDGET_S,
    climb: ClimbSettings | None = None,
) -> StudyPlan:
    """`own_knobs` are those that the target's command sets; None for an attached target."""
    if not slo:
        raise BadInput("A study needs an SLO to tune for. Give one, such as e2e:p99<=2s.", field="slo")
    if strategy not in STRATEGIES:
        raise BadInput(f"There is no strategy {strategy!r}. Use one of: {', '.join(STRATEGIES)}.", field="strategy")
    managed = own_knobs is not None
    start = _load_knobs(load) | start
    space = space or _default_space(start, load, workload, managed=managed)
    _check_knobs([*start, *(dimension.name for dimension in space)], managed=managed)
    for dimension in space:
        if (value := _starting_value(dimension, own_knobs or {})) is not None:
            start.setdefault(dimension.name, value)
    plan = StudyPlan(
        strategy=strategy,
        space=space,
        start=dict(sorted(start.items(), key=lambda item: item[0] not in LOAD_KNOBS)),
        slo=slo,
        load=load,
        restarts_engine=managed,
        budget_s=budget_s,
        climb=climb or ClimbSettings(),
    )
    _check_loads(plan, workload)
    _check_climb(plan)
    return plan


def plan_sweep(*, slo: Slo, workload: Workload, load: Load, loads: Dimension, points: int, managed: bool) -> StudyPlan:
    """Concurrency is spread by ratio, and a rate evenly, since a queue's knee is sharp."""
    values = loads.spread(min(points, _MAX_SWEEP_POINTS + 1), geometric=loads.name == "concurrency")
    if not 2 <= len(values) <= _MAX_SWEEP_POINTS:
        raise BadInput(f"A sweep takes 2 to {_MAX_SWEEP_POINTS} loads, such as 1,2,4,8 or 1..32.", field="loads")
    plan = StudyPlan(
        strategy=SWEEP,
        space=(Dimension(name=loads.name, choices=tuple(values)),),
        start={loads.name: values[0]},
        slo=slo,
        load=load,
        restarts_engine=managed,
        budget_s=MAX_DURATION_S,
    )
    _check_loads(plan, workload)
    return plan


def _load_knobs(load: Load) -> Knobs:
    given = {"concurrency": load.concurrency, "rate": load.rate_rps}
    return {name: value for name, value in given.items() if value is not None}


def _default_space(start: Knobs, load: Load, workload: Workload, *, managed: bool) -> Space:
    concurrency, *engine = PAPER_SPACE
    if "rate" in start:
        rate_rps = float(start["rate"])
        loads = [Dimension(name="rate", low=rate_rps / 4, high=rate_rps * 4)]
    elif workload.is_trace and "concurrency" not in start:
        loads = []  # A trace brings its own load.
    else:
        loads = [msgspec.structs.replace(concurrency, high=max(16, 2 * int(start.get("concurrency", 0))))]
    if not loads and not managed:
        raise BadInput("An attached target under a trace leaves nothing to tune. Benchmark it, or tune the rate.")
    return (*loads, *(engine if managed else ()))


def _check_knobs(names: list[str], *, managed: bool) -> None:
    if LOAD_KNOBS.keys() <= set(names):
        raise BadInput("A study is closed loop or open: use concurrency or rate, not both.")
    if not managed and (needs_restart := engine_part(dict.fromkeys(names, 0))):
        raise BadInput(
            f"Changing {next(iter(needs_restart))} takes a restart, and an attached target cannot be restarted. "
            "Tune concurrency or rate, or give a launch command."
        )


def _starting_value(dimension: Dimension, own_knobs: Knobs) -> int | float | str | None:
    if dimension.name in own_knobs:
        return own_knobs[dimension.name]
    if dimension.name in PAPER_START:
        return dimension.nearest(float(PAPER_START[dimension.name]))
    if dimension.is_load:
        return (
            dimension.choices[0] if dimension.choices else dimension.nearest(math.sqrt(dimension.low * dimension.high))
        )
    return None


def _check_loads(plan: StudyPlan, workload: Workload) -> None:
    first = plan.load_for(plan.start)
    first.check(workload)
    for dimension in plan.space:
        if dimension.is_load:
            plan.load_for({dimension.name: max(dimension.choices or [dimension.high])}).check(workload)
    if not first.warmup_s + (first.duration_s or 0) < plan.budget_s <= MAX_DURATION_S:
        raise BadInput(
            f"The budget of {plan.budget_s:g} s must be longer than one trial, and at most 7 days. "
            "Change it, or shorten the trials.",
            field="budget",
        )


def _check_climb(plan: StudyPlan) -> None:
    if not 1 <= plan.climb.rounds <= _MAX_ROUNDS:
        raise BadInput(f"The climb takes 1 to {_MAX_ROUNDS:,} rounds.", field="rounds")
    for name, step in plan.climb.steps.items():
        if name not in {dimension.name for dimension in plan.space}:
            raise BadInput(f"A step is given for {name}, which is not being tuned. Add the knob, or drop the step.")
        if not 0 < step < math.inf:
            raise BadInput(f"The step of {name} is {step:g}. Give one above 0.")
