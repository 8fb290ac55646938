"""A sweep: one setting of the engine under a rising series of loads."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from benchmarks.engines.knobs import format_value
from benchmarks.reports.wording import is_doubtful, warns
from tuner.searches.base import Proposals, Search
from tuner.trials import Trial

_AS_GOOD = 0.97  # On a plateau, the knee is where it begins, not where noise peaks.


class Knee(NamedTuple):
    place: int
    passed: bool  # False when the next load was not judged, so the real knee may be higher.


def find_knee(reports: Sequence[dict[str, Any] | None]) -> Knee | None:
    """With an SLO, the least load that gives the most goodput within it. With none, the most throughput per p99."""
    judged = {place: report for place, report in enumerate(reports) if report and not is_doubtful(report)}
    merits = {
        place: report["goodput_rps"] if report["within_slo"] else report["throughput_rps"] / report["e2e_ms"]["p99"]
        for place, report in judged.items()
        if report["within_slo"] is not False and report["e2e_ms"] and report["e2e_ms"]["p99"] and report["goodput_rps"]
    }
    if not merits:
        return None
    place = min(place for place, merit in merits.items() if merit >= _AS_GOOD * max(merits.values()))
    return Knee(place, passed=place < max(judged) and not warns(reports[place + 1], "client_limited"))


class Sweep(Search):
    def propose(self) -> Proposals:
        (dimension,) = self.plan.space
        for number, value in enumerate(dimension.choices, 1):
            why = f"Load {number} of {len(dimension.choices)}: {dimension.name} {format_value(value)}."
            yield self.trial_of({dimension.name: value}, why)
        self.ending = "Every load was tried."

    @property
    def timeout_s(self) -> float:
        return self.plan.load.timeout_s  # The far side of the knee is what a sweep is for.

    def best(self) -> Trial | None:
        knee = find_knee([trial.outcome.report for trial in self.trials])
        return self.trials[knee.place] if knee else None

    def unjudged(self) -> list[Trial]:
        knee = find_knee([trial.outcome.report for trial in self.trials])
        return [] if knee and knee.passed else super().unjudged()

    def nearest(self) -> Trial | None:
        return super().nearest() if self.plan.slo else None

    def verdict(self) -> str | None:
        return super().verdict() if self.plan.slo else None
