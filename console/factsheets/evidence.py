"""How a factsheet's figures came about, and what they do not cover."""

from collections.abc import Iterator

from console.factsheets.document import BreakingPoint, Measurement
from console.runs.models import Run

_DEFINITIONS = (
    "TTFT and e2e run from when a request was due to its first and its last token, so a late send cannot hide a delay. "
    "TPOT is the time between those two for each further token.",
    "Latencies describe the successful requests that were due in the window, after any warm-up. Attainment and "
    "verdicts count them all, and a failed request is late. Goodput is the good requests a second.",
    "Verdicts and intervals hold at 95% confidence, and allow for neighbouring requests being alike. They cover the "
    "noise within a run, and not a machine whose speed drifts between runs.",
)


def method_of(run: Run) -> list[str]:
    """The first sentence says where the figures come from."""
    if run.scenario:
        origin = "Simulated in virtual time. The figures are predictions, and no server was measured."
    elif run.imported_from:
        origin = f"Imported from {run.imported_from}. Another client timed the requests, and the date is the import's."
    elif run.simulated:
        origin = "Timed against a simulated server. No figure describes a real model or GPU."
    else:
        origin = "Every request was streamed and timed by tailtuner's load generator."
    closed = ["The load is a closed loop. Its goodput holds only behind that admission limit, and is not capacity."]
    return [origin, *closed * bool(run.load.concurrency), *_DEFINITIONS]


def not_measured(run: Run, result: Measurement, breaking_point: BreakingPoint | None) -> list[str]:
    return list(_gaps(run, result, breaking_point))


def _gaps(run: Run, result: Measurement, breaking_point: BreakingPoint | None) -> Iterator[str]:
    yield "the quality and safety of the answers"
    if not run.workload.has_real_text and not run.imported_from:
        yield "real prompts (the text was synthetic)"
    if not result.objectives:
        yield "compliance (no SLO was set)"
    elif not (breaking_point and breaking_point.broke):
        yield "the load at which the SLO breaks"
    if not any(group.by == "cohort" for group in result.fairness.groups):
        yield "cohorts of users"
    for name, figure in (("energy", result.energy), ("carbon", result.carbon), ("cost", result.cost)):
        if figure is None:
            yield name
    if result.energy and result.energy.idle_watts is None:
        yield "idle power"
