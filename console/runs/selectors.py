"""Finding runs, and comparing them."""

from typing import Any, NamedTuple

from benchmarks.errors import BadInput
from benchmarks.reports.comparison import compare_reports, work_difference
from benchmarks.reports.wording import comparison_caveats
from console.core.database.models import finder
from console.runs.models import Run
from console.runs.summaries import work_of

_MOST_COMPARED = 8
_DRIFT = "The noise is that within each run. A machine that drifted between runs can differ by more; repeat one to see."

run_numbered = finder(Run, "pk", "There is no run {}. List them with: tailtuner runs")


class Comparison(NamedTuple):
    runs: list[Run]
    rows: list[dict[str, Any]]
    cautions: list[str]

    def as_json(self) -> dict[str, Any]:
        return {"runs": [run.pk for run in self.runs], "figures": self.rows, "cautions": self.cautions}


def compare_runs(numbers: list[int]) -> Comparison:
    numbers = list(dict.fromkeys(numbers))
    if not 2 <= len(numbers) <= _MOST_COMPARED:
        raise BadInput(f"Choose 2 to {_MOST_COMPARED} different runs to compare.")
    runs = [run_numbered(number) for number in numbers]
    if empty := next((run for run in runs if not run.report), None):
        raise BadInput(f"{empty} is {empty.state} and has no figures. Choose another.")
    return Comparison(runs=runs, rows=compare_reports([run.report or {} for run in runs]), cautions=_cautions(runs))


def _cautions(runs: list[Run]) -> list[str]:
    differences: dict[str, set[object]] = {
        "Simulated and measured runs are mixed here.": {run.simulated for run in runs},
        "The SLOs differ, so goodput is left out.": {frozenset(run.slo_specs) for run in runs},
    }
    first, *others = runs
    unlike = [
        f"{first} and {run}: {difference}"
        for run in others
        for part, work in work_of(run).items()
        if (difference := work_difference(part, work_of(first)[part], work))
    ]
    doubts = [f"{run}: {caveat}" for run in runs for caveat in comparison_caveats(run.report or {})]
    return [*(caution for caution, kinds in differences.items() if len(kinds) > 1), *unlike, *doubts, _DRIFT]
