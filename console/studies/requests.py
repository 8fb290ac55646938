"""The options of a study and of a sweep."""

from typing import Any, Literal

from benchmarks.engines.base import Engine, split_assignment
from benchmarks.engines.knobs import LOAD_KNOBS, Knobs
from benchmarks.errors import BadInput, blaming
from benchmarks.options import Request, assignments, option
from benchmarks.workloads.spec import Workload
from console.runs.requests import ServerLoadRequest
from tuner.goals import GOALS
from tuner.plan import DEFAULT_BUDGET_S, ClimbSettings, StudyPlan
from tuner.searches import DEFAULT_STRATEGY, STRATEGIES, SearchSpec, usual_warmup_s
from tuner.space import parse_dimension, parse_space

_BENCHMARKS_ONLY = ("workers", "idle_s")


class SearchRequest(Request, frozen=True, kw_only=True):
    space: dict[str, str] = option(
        {},
        flag="--knob",
        group="search",
        metavar="NAME=LOW..HIGH|NAME=A,B,C",
        names_once=True,
        example={"concurrency": "2..64", "max_num_seqs": "8,16,32"},
        key="knobs",
        help="a knob to tune, with its range or values (default: the load and the engine's usual knobs)",
    )
    baseline: Knobs = option(
        {},
        flag="--start",
        group="search",
        help="a knob's value in the baseline, which the study starts from",
        description="The knobs to start from.",
        key="start",
    )
    strategy: str = option(
        DEFAULT_STRATEGY,
        choices=tuple(STRATEGIES),
        always_written=True,
        group="search",
        help=f"how to search (default {DEFAULT_STRATEGY})",
    )
    budget_s: float | None = option(
        always_written=True,
        group="search",
        help="time for the whole study (default: what auto needs, up to 1h; 15m for other strategies or a serving "
        "target)",
        label="Budget",
        hint="For the whole study, restarts included. Blank: what auto needs, up to 1h; 15m on a serving target.",
    )
    live: Literal["auto", "on", "off"] = option(
        "auto",
        choices={"auto": "Where the server can", "on": "Required", "off": "Never"},
        group="search",
        help="change knobs with no restart: auto does where the server can, on fails if it cannot (default auto)",
        label="Change knobs live",
        description="Change knobs with no restart: `auto` does where the server can, and `on` fails if it cannot.",
    )
    goal: str = option(
        SearchSpec.goal,
        choices={name: goal.choice for name, goal in GOALS.items()},
        group="search",
        help="what to optimise within the SLO; latency is the lowest p99 at a given load (default goodput)",
    )
    steps: dict[str, float] = option(
        {}, flag="--step", group="climb", metavar="NAME=SIZE", help="how far hill-climb moves a knob in one step"
    )
    rounds: int = option(
        ClimbSettings().rounds,
        group="climb",
        help=f"the most moves that hill-climb makes (default {ClimbSettings().rounds})",
        hint="The most moves that the climb makes.",
    )

    @classmethod
    def like(cls, spec: SearchSpec | StudyPlan) -> "SearchRequest":
        """The one that asks for a search's spec, or a study's plan, again."""
        own = {name: getattr(spec, name) for name in ("strategy", "goal", "live")}
        own["budget_s"] = None if spec.budget_is_free else spec.budget_s
        space = {each.name: each.values_text for each in spec.space}
        return cls(space=space, baseline=spec.start, steps=spec.climb.steps, rounds=spec.climb.rounds, **own)

    def spec(self, engine: Engine, *, length_is_free: bool) -> SearchSpec:
        start: Knobs = {}
        for name, value in self.baseline.items():
            with blaming(f"baseline.{name}"):
                start |= engine.parse_assignments(assignments({name: value}))
        return SearchSpec(
            space=parse_space(assignments(self.space), engine),
            start=start,
            strategy=self.strategy,
            goal=self.goal,
            budget_s=DEFAULT_BUDGET_S if self.budget_s is None else self.budget_s,
            budget_is_free=self.budget_s is None,
            live=self.live,
            climb=ClimbSettings(steps=dict(map(_step, assignments(self.steps))), rounds=self.rounds),
            length_is_free=length_is_free,
        )


class StudyRequest(ServerLoadRequest, frozen=True, kw_only=True):
    omits = _BENCHMARKS_ONLY

    search: SearchRequest

    def plan(self, engine: Engine, workload: Workload) -> dict[str, Any]:
        spec = self.search.spec(engine, length_is_free=self.load.duration_s is None)
        load = self.load_for(workload, warmup_s=usual_warmup_s(spec.strategy), is_varied=spec.has_load_knob)
        return {"request": spec, "load": load}


class SweepRequest(ServerLoadRequest, frozen=True, kw_only=True):
    omits = _BENCHMARKS_ONLY

    concurrencies: str | None = option(
        flag="--concurrency",
        group="series",
        metavar="A,B,C|LOW..HIGH",
        help="the concurrencies to measure",
        example="1,2,4,8",
    )
    rates: str | None = option(
        flag="--rate",
        group="series",
        metavar="A,B,C|LOW..HIGH",
        help="the arrival rates to measure, in req/s",
        example="5..40",
    )
    points: int = option(
        8,
        group="series",
        help="how many loads to take from a range (default 8)",
        hint="How many loads to take from a range.",
        initial=7,
        description="How many loads to take from a range.",
    )

    def plan(self, engine: Engine, workload: Workload) -> dict[str, Any]:
        if bool(self.concurrencies) == bool(self.rates):
            raise BadInput("Give the loads to measure, as either --concurrency 1,2,4,8 or --rate 5..40.")
        with blaming("rates" if self.rates else "concurrencies"):
            knob = LOAD_KNOBS["rate" if self.rates else "concurrency"]
            loads = parse_dimension(knob, self.rates or self.concurrencies or "")
        return {"load": self.load_for(workload, is_varied=True), "loads": loads, "points": self.points}


def _step(text: str) -> tuple[str, float]:
    name, size = split_assignment(text, example="max_num_seqs=8")
    try:
        return name, float(size)
    except ValueError:
        raise BadInput(f"{size!r} is not a step for {name}. Give a number above 0.") from None
