"""Turns what a user asked for into a complete plan, or says what is wrong with it."""

import math
from itertools import accumulate

from msgspec.structs import replace

from benchmarks.engines.base import Engine
from benchmarks.engines.catalog import VLLM
from benchmarks.engines.knobs import LOAD_KNOBS, Knobs, Value, engine_part
from benchmarks.errors import BadInput
from benchmarks.slo import Slo
from benchmarks.stats.quantiles import samples_needed
from benchmarks.workloads.data import Trace
from benchmarks.workloads.peak import at_its_busiest, count_after_warmup, plays_longer_than
from benchmarks.workloads.schedule import STEADY_SHARE, sampled_sessions
from benchmarks.workloads.spec import MAX_CONCURRENCY, MAX_DURATION_S, MAX_RATE_RPS, Load, Workload
from tuner.goals import GOALS
from tuner.plan import FREE_BUDGET_S, Lessons, Sessions, StudyPlan
from tuner.searches import AUTO, DEFAULT_STRATEGY, HILL_CLIMB, STRATEGIES, SWEEP, SearchSpec
from tuner.space import Dimension, Space, parse_dimension

ANY_RATE, FIRST_RATE_RPS = Dimension(name="rate", low=0.05, high=2000.0), 2.0  # For a server of unknown capacity.
_USUAL_CONCURRENCY = Dimension(name="concurrency", low=1, high=1024)
HILL_CLIMB_SPACE = (  # This and its start are as in the SLO-Tuner paper (arXiv 2603.11340).
    Dimension(name="concurrency", low=2, high=16),
    Dimension(name="max_num_seqs", low=4, high=16),
    Dimension(name="spec_width", low=0, high=16),
)
HILL_CLIMB_START: Knobs = {"concurrency": 8, "max_num_seqs": 8, "spec_width": 8}
_MAX_ROUNDS = 1000
_MAX_SWEEP_POINTS = 50
_SHORTEST_BUDGET_S = 5.0
_FEWEST_TRIALS = 5  # The baseline, a knee, and its confirmation.
_PLAYS_IN_BUDGET = (15, 10, 6)  # The first whose stretch of a trace holds enough requests for a verdict.


def usual_space(engine: Engine, strategy: str = DEFAULT_STRATEGY) -> Space:
    """The concurrency first."""
    if strategy == HILL_CLIMB:
        return tuple(each for each in HILL_CLIMB_SPACE if each.is_load or each.name in engine.usual_values)
    engine_space = (parse_dimension(engine.knob(name), text) for name, text in engine.usual_values.items())
    return (_USUAL_CONCURRENCY, *engine_space)


def plan_study(
    request: SearchSpec,
    *,
    slo: Slo,
    workload: Workload,
    load: Load,
    own_knobs: Knobs | None,
    lessons: Lessons | None = None,
    engine: Engine = VLLM,
    may_restart: bool = True,
    may_change_live: bool = False,
) -> StudyPlan:
    """`own_knobs` are those that the target's command sets; None for an attached target.

    `may_change_live` is an admin's permission, for a server that the study does not start.
    """
    if not slo:
        raise BadInput("A study needs an SLO to tune for. Give one, such as e2e:p99<=2s.", field="slo")
    for kind, name, known in (("strategy", request.strategy, STRATEGIES), ("goal", request.goal, GOALS)):
        if name not in known:
            raise BadInput(f"There is no {kind} {name!r}. Use one of: {', '.join(known)}.", field=kind)
    restarts = own_knobs is not None and may_restart
    is_tunable = own_knobs is not None or (may_change_live and request.live != "off")
    is_free = request.budget_is_free and request.strategy == AUTO
    budget_s = FREE_BUDGET_S if is_free else request.budget_s
    given = {"concurrency": load.concurrency, "rate": load.rate_rps}
    start: Knobs = {name: value for name, value in given.items() if value is not None} | request.start
    space = request.space or default_space(request, (own_knobs or {}) | start, workload, engine, is_tunable=is_tunable)
    _check_knobs(request, space, start, is_tunable=is_tunable)
    for dimension in space:
        if (value := _starting_value(dimension, own_knobs or {}, request.strategy)) is not None:
            start.setdefault(dimension.name, value)
    played = load if start.keys() & LOAD_KNOBS.keys() else _replay_within_budget(load, workload, slo, budget_s)
    plan = StudyPlan(
        strategy=request.strategy,
        goal=request.goal,
        space=space,
        start=dict(sorted(start.items(), key=lambda item: item[0] not in LOAD_KNOBS)),
        slo=slo,
        load=played,
        is_trace_cut=played is not load,
        restarts_engine=restarts,
        live="off" if request.strategy == HILL_CLIMB and restarts else request.live,
        own_knobs=own_knobs or {},
        batch_must_fit_budget=engine.batch_must_fit_budget,
        budget_s=budget_s,
        budget_is_free=is_free,
        is_scheduled=request.is_scheduled,
        climb=request.climb,
        length_is_free=request.length_is_free,
        lessons=lessons or Lessons(),
        sessions=_sessions_of(workload, load) if workload.has_sessions else Sessions(),
    )
    if refusal := plan.refusal(plan.start):
        raise BadInput(f"The engine would refuse the baseline: {refusal} Change one of them.")
    if request.live == "on" and (plan.live == "off" or not plan.engine_space):
        cause = "hill-climb restarts for every trial" if plan.engine_space else "no engine knob is tuned"
        raise BadInput(f"Live changes were required, but {cause}. Give --live auto instead.", field="live")
    _check_loads(plan, workload)
    _check_climb(plan)
    return plan


def from_any_rate(plan: StudyPlan) -> StudyPlan:
    """For a server whose capacity is not known. A session brings several requests, so fewer of them begin."""
    start = plan.start | {"rate": max(round(FIRST_RATE_RPS / plan.sessions.turns, 2), ANY_RATE.low)}
    return replace(plan, start=start, space=(ANY_RATE, *plan.engine_space))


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


def _replay_within_budget(load: Load, workload: Workload, slo: Slo, budget_s: float) -> Load:
    """A trace that the budget cannot play twice could compare nothing, so each trial plays its busiest stretch."""
    trace = workload.data
    if not isinstance(trace, Trace) or not plays_longer_than(load, trace, budget_s / 2):
        return load
    needed = max(samples_needed(objective.allowed_share) for objective in slo)
    for plays in _PLAYS_IN_BUDGET:
        stretch = at_its_busiest(load, trace, budget_s / plays)
        if count_after_warmup(stretch, trace) >= needed:
            break
    return stretch


def _sessions_of(workload: Workload, load: Load) -> Sessions:
    sampled = sampled_sessions(workload, load.speed)
    thought_s = [list(accumulate(turn.think_s for turn in turns)) for turns in sampled]
    count = sum(map(len, sampled))
    return Sessions(
        turns=count / len(sampled),
        think_s=sum(each[-1] for each in thought_s) / count,
        earlier_replies=sorted(turn.turn - 1 for turns in sampled for turn in turns)[int(STEADY_SHARE * count)],
        earlier_think_s=sorted(so_far_s for each in thought_s for so_far_s in each)[int(STEADY_SHARE * count)],
    )


def default_space(request: SearchSpec, start: Knobs, workload: Workload, engine: Engine, *, is_tunable: bool) -> Space:
    concurrency, *engine_space = usual_space(engine, request.strategy)
    if request.goal == "latency" or (workload.is_trace and not start.keys() & LOAD_KNOBS.keys()):
        loads = []  # The load is given.
    elif "rate" in start:
        rate_rps = float(start["rate"])
        loads = [Dimension(name="rate", low=max(rate_rps / 16, 0.001), high=float(min(rate_rps * 16, MAX_RATE_RPS)))]
    else:
        high = min(max(concurrency.high, 2 * int(start.get("concurrency", 0))), MAX_CONCURRENCY)
        loads = [Dimension(name="concurrency", low=concurrency.low, high=high)]
    if not loads and not is_tunable:
        raise BadInput("An attached target under a given load leaves nothing to tune. Benchmark it, or tune the rate.")
    if request.strategy != HILL_CLIMB:
        engine_space = [_reaching(each, start.get(each.name)) for each in engine_space]
    return (*loads, *(engine_space if is_tunable else ()))


def _reaching(usual: Dimension, own: Value | None) -> Dimension:
    return replace(usual, high=own) if isinstance(own, int) and not usual.choices and own > usual.high else usual


def _check_knobs(request: SearchSpec, space: Space, start: Knobs, *, is_tunable: bool) -> None:
    names = [*start, *(dimension.name for dimension in space)]
    if LOAD_KNOBS.keys() <= set(names):
        raise BadInput("A study is closed loop or open: use concurrency or rate, not both.")
    if not is_tunable and (needs_restart := engine_part(dict.fromkeys(names, 0))):
        raise BadInput(
            f"Changing {next(iter(needs_restart))} takes a restart, and an attached target cannot be restarted. "
            "Tune concurrency or rate, give a launch command, or have an admin allow live changes (--live-studies)."
        )
    if request.goal == "latency" and any(each.is_load and each.lowest < each.highest for each in space):
        raise BadInput(
            "The lowest p99 is sought at a given load. Give one concurrency or rate, not a range.", field="goal"
        )
    if request.goal != "goodput" and request.strategy == HILL_CLIMB:
        raise BadInput("hill-climb's score is goodput. Choose another strategy for this goal.", field="goal")


def _starting_value(dimension: Dimension, own_knobs: Knobs, strategy: str) -> Value | None:
    """None leaves the engine's own default, which is the honest baseline; only the paper's climb starts elsewhere."""
    if dimension.name == "spec_width" and not own_knobs.get("spec_width") and strategy != HILL_CLIMB:
        return None  # A wrapper script may hold a drafter that the command does not show.
    if dimension.name in own_knobs:
        return own_knobs[dimension.name]
    if dimension.name in HILL_CLIMB_START and (dimension.is_load or strategy == HILL_CLIMB):
        return dimension.nearest(float(HILL_CLIMB_START[dimension.name]))
    return dimension.at(0.3) if dimension.is_load else None


def _check_loads(plan: StudyPlan, workload: Workload) -> None:
    first = plan.load_for(plan.start)
    first.check(workload)
    if loads := plan.load_dimension:
        plan.load_for({loads.name: loads.highest}).check(workload)
    if plan.strategy == AUTO and loads and plan.budget_s < _FEWEST_TRIALS * (think_s := plan.sessions.earlier_think_s):
        raise BadInput(
            f"Each trial must first let sessions build up for over {think_s:,.0f} s, and a search takes at least "
            f"{_FEWEST_TRIALS}. Raise the budget, or shorten the sessions (--turns, --think-time, --speed).",
            field="budget_s",
        )
    one_trial_s = _SHORTEST_BUDGET_S if plan.strategy == AUTO else first.warmup_s + (first.duration_s or 0)
    if not one_trial_s < plan.budget_s <= MAX_DURATION_S:
        raise BadInput(
            f"The budget of {plan.budget_s:g} s must be longer than one trial ({one_trial_s:g} s), and at most 7 days.",
            field="budget_s",
        )


def _check_climb(plan: StudyPlan) -> None:
    if not 1 <= plan.climb.rounds <= _MAX_ROUNDS:
        raise BadInput(f"The climb takes 1 to {_MAX_ROUNDS:,} rounds.", field="rounds")
    for name, step in plan.climb.steps.items():
        if name not in {dimension.name for dimension in plan.space}:
            raise BadInput(f"A step is given for {name}, which is not being tuned. Add the knob, or drop the step.")
        if not 0 < step < math.inf:
            raise BadInput(f"The step of {name} is {step:g}. Give one above 0.")
