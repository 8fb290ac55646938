"""The stages that a request passes through, and the time that each may take."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from benchmarks.engines.base import MetricNames
from benchmarks.errors import BadInput
from benchmarks.monitoring.histograms import SERVER_STAGES
from benchmarks.monitoring.wording import format_seconds
from benchmarks.slo import Objective
from benchmarks.units import parse_duration_s

_METRIC_NAME = r"[A-Za-z_:][A-Za-z0-9_:]*"
_MATCHER = r'\s*(?!__)[A-Za-z_][A-Za-z0-9_]*\s*(?:=~|!~|!=|=)\s*"(?:[^"\\\x00-\x1f]|\\["\\])*"\s*'
_STAGE = re.compile(
    r"(?P<name>[A-Za-z][A-Za-z0-9_-]{0,39})(?:\s*(?:<=|≤)\s*(?P<budget>[\d.]+(?:\s?(?:ms|s|min|m|h))?))?"
    rf"(?:\s+from\s+(?P<metric>{_METRIC_NAME})(?P<selector>\{{.*\}})?"
    r"(?:\s+[x×](?P<calls>[1-9][0-9]{0,3}))?(?:\s+beside\s+(?P<beside>\S+))?)?"
)
_EXAMPLES = 'queue<=300ms, or for an outside stage: retrieval<=200ms from search_seconds{job="rag"} x4'


@dataclass(frozen=True, kw_only=True)
class Stage:
    name: str
    budget_s: float | None = None
    metric: str = ""  # The histogram of an outside stage, in seconds.
    selector: str = ""
    calls: int = 1  # Made at once; the request waits for the slowest.
    beside: str = ""  # The outside stage that it runs at the same time as.

    @property
    def key(self) -> str:
        return f"stage {self.name}" if self.metric else self.name

    @property
    def names(self) -> MetricNames:
        return MetricNames(histograms={self.key: [self.metric]})

    def objective(self, percentile: float) -> Objective | None:
        """With several calls, each may be late that much more rarely."""
        each_call = 100 - (100 - percentile) / self.calls
        return Objective(metric=self.key, percentile=each_call, limit_s=self.budget_s) if self.budget_s else None

    def __str__(self) -> str:
        parts = [self.name + (f"<={self.budget_s * 1000:.9g}ms" if self.budget_s else "")]
        parts += [f"from {self.metric}" + (f"{{{self.selector}}}" if self.selector else "")] if self.metric else []
        parts += [f"x{self.calls}"] if self.calls > 1 else []
        return " ".join(parts + ([f"beside {self.beside}"] if self.beside else []))


def parse_stages(lines: Iterable[str]) -> tuple[Stage, ...]:
    stages: dict[str, Stage] = {}
    for text in filter(None, map(str.strip, lines)):
        stage = _parse_stage(text)
        if stage.name in stages:
            raise BadInput(f"The stage {stage.name} is given twice. Keep one.")
        if stage.beside and not any(each.metric and each.name == stage.beside for each in stages.values()):
            raise BadInput(f"{stage.name} is beside {stage.beside}, which is not an outside stage above it. Add that.")
        stages[stage.name] = stage
    return tuple(stages.values())


def parse_selector(text: str, *, field: str) -> str:
    """Label matchers, without their braces."""
    inner = text.strip().removeprefix("{").removesuffix("}").strip().removesuffix(",")
    if inner and not re.fullmatch(rf"{_MATCHER}(?:,{_MATCHER})*", inner):
        raise BadInput(f'{text!r} is not a set of labels. Write them like job="vllm",pod=~"chat-.*".', field=field)
    return inner


def serial_steps(stages: Iterable[Stage]) -> list[list[Stage]]:
    """The stages of one step run at the same time."""
    steps: list[list[Stage]] = []
    for stage in stages:
        if stage.beside:
            next(step for step in steps if any(each.name == stage.beside for each in step)).append(stage)
        else:
            steps.append([stage])
    return steps


def check_budgets(stages: Sequence[Stage], whole: Objective) -> None:
    counted = [each for each in stages if whole.metric == "e2e" or each.name != "decode"]
    total_s = sum(max(each.budget_s or 0 for each in step) for step in serial_steps(counted))
    if total_s > whole.limit_s + 1e-9:
        raise BadInput(f"The budgets add up to {format_seconds(total_s)}, which is more than {whole}. Lower some.")


def _parse_stage(text: str) -> Stage:
    if not (match := _STAGE.fullmatch(text)):
        raise BadInput(f"{text!r} is not a stage. Write one like {_EXAMPLES}")
    name, budget_s = match["name"].lower(), parse_duration_s(match["budget"]) if match["budget"] else None
    if (name in SERVER_STAGES) == bool(match["metric"]):
        raise BadInput(
            f"{text!r}: {', '.join(SERVER_STAGES)} come from the server, and any other stage names its histogram. "
            f"Write {_EXAMPLES}"
        )
    if budget_s is not None and budget_s < 0.0001:
        raise BadInput(f"{text!r} has a budget that nothing can meet. Give one of 0.1ms or more.")
    return Stage(
        name=name,
        budget_s=budget_s,
        metric=(match["metric"] or "").removesuffix("_bucket"),
        selector=parse_selector(match["selector"] or "", field="stages"),
        calls=int(match["calls"] or 1),
        beside=(match["beside"] or "").lower(),
    )
