"""A twin's error at the load of one prediction, and what that leaves of the prediction's verdict."""

from collections.abc import Iterable
from itertools import product
from typing import Any

import numpy as np

from benchmarks.reports.objectives import INCONCLUSIVE, MET, MISSED, worst
from benchmarks.reports.summary import Report
from benchmarks.reports.warnings import warning
from benchmarks.slo import GAP_METRICS
from tuner.simulator.scenario import Scenario
from tuner.twin.twin import MARGIN, Check, Twin

_LEAST_IN_FLIGHT = 1.0  # Below this requests seldom meet, so all such loads are alike.
_POOR = {False: 0.15, True: 0.25}  # By whether the figure is a p99, which is noisier.


class TwinError:
    """From the twin's checks on the runs whose load was like that on each of the scenario's replicas.

    Load is the requests in flight as the twin predicts them. So a run that collapsed where the twin foresaw no
    trouble counts against just such a forecast.
    """

    def __init__(self, twin: Twin, scenario: Scenario, report: Report) -> None:
        self._twin, self._report = twin, report
        rate_rps = (report["throughput_rps"] or 0.0) * scenario.fan_out / scenario.fleet.replicas
        self._in_flight = _in_flight(rate_rps, report["e2e_ms"]["p50"] if report["e2e_ms"] else 0.0)
        judged = {name for each in report["objectives"] for name in _figures_of(each)}
        figures = (figure for check in twin.fitted for figure in check.figures)
        self._labels = {each.name: each.label for each in figures if each.name in judged or not each.is_of_gaps}
        self._unchecked = {name for name in judged - self._labels.keys() if name.startswith(GAP_METRICS)}

    @property
    def excess_throughput(self) -> float:
        """1.25 if the twin finishes a quarter more than the server did."""
        return 1 / self._ratios(["throughput"])[0]

    @property
    def beyond_checks(self) -> str:
        """Why the error is unknown, if the load is above every run's or they lack what is judged."""
        if self._unchecked:
            return "the twin's runs did not measure the gaps between tokens"
        most = max(map(_load_of, (*self._twin.fitted, *self._twin.held_out)))
        if self._in_flight <= MARGIN * most:
            return ""
        return f"a replica has {self._in_flight:,.1f} requests in flight, and the busiest run had about {most:,.1f}"

    def describe(self) -> str:
        """Its worst among the figures that the verdict rests on."""
        names = ["throughput", *(name for each in self._report["objectives"] for name in _figures_of(each))]
        name = max(names, key=self._size)
        return f"At this load the twin is off by up to {self._size(name):.0%} ({self._labels.get(name, name)})"

    def could_overturn(self, objective: dict[str, Any]) -> bool:
        (least, most), limit_ms = self._ratios(_figures_of(objective)), objective["limit_ms"]
        if objective["verdict"] == MISSED and not self._report["requests"]["failed"]:
            return bool(least * objective["value_ms"] <= limit_ms < objective["value_ms"])
        return bool(objective["verdict"] == MET and most * objective["value_ms"] > limit_ms)

    def allowed_for(self) -> Report:
        """The report, less any verdict that the error could overturn."""
        report = self._report
        doubted = [
            self.could_overturn(each) or _figures_of(each)[0] in self._unchecked for each in report["objectives"]
        ]
        if not any(doubted):
            return report
        objectives = [
            each | {"verdict": INCONCLUSIVE} if is_doubted else each
            for each, is_doubted in zip(report["objectives"], doubted, strict=True)
        ]
        error = "The twin's error on the gaps between tokens was not measured" if self._unchecked else self.describe()
        doubt = warning("twin_error", f"{error}, which could change the verdict. Measure this load.")
        verdict = worst([each["verdict"] for each in objectives])
        return report | {"objectives": objectives, "verdict": verdict, "warnings": [doubt, *report["warnings"]]}

    def warnings(self) -> list[dict[str, str]]:
        sizes = {label: self._size(name) for name, label in self._labels.items()}
        poor = [f"{label} by {size:.0%}" for label, size in sizes.items() if size > _POOR[label.startswith("p99")]]
        message = (
            f"On runs at about this load, the twin misses {', '.join(poor)}, so its predictions may be as far off. "
            "The server's speed may have drifted, or it may not batch as vLLM does. Fit to longer, recent runs."
        )
        return [warning("poor_fit", message)] if poor else []

    def _size(self, name: str) -> float:
        return max(abs(1 / ratio - 1) for ratio in self._ratios([name]))

    def _ratios(self, names: Iterable[str]) -> tuple[float, float]:
        """The least and the most of measured over predicted: in runs at about this load, and between its neighbours."""
        found = [1.0]
        for checks, name in product((self._twin.fitted, self._twin.held_out), names):
            figures = ((check, figure) for check in checks for figure in check.figures if figure.name == name)
            points = [(_load_of(check), each.measured / each.predicted) for check, each in figures if each.predicted]
            if points := sorted(point for point in points if np.isfinite(point).all()):
                found += [ratio for load, ratio in points if 1 / MARGIN <= load / self._in_flight <= MARGIN]
                found.append(float(np.exp(np.interp(np.log(self._in_flight), *np.log(points).T))))
        return min(found), max(found)


def _figures_of(objective: dict[str, Any]) -> list[str]:
    """The checked figures on either side of its percentile. A twin is given the tokens, so e2e's error is per token."""
    levels = [50] * (objective["percentile"] < 99) + [99] * (objective["percentile"] > 50)
    return [f"{objective['metric'].removesuffix('_per_token')}_p{level}" for level in levels]


def _load_of(check: Check) -> float:
    predicted = {figure.name: figure.predicted for figure in check.figures}
    return _in_flight(predicted.get("throughput", 0.0), predicted.get("e2e_p50", 0.0))


def _in_flight(rate_rps: float, e2e_ms: float) -> float:
    """By Little's law."""
    return max(rate_rps * e2e_ms / 1000, _LEAST_IN_FLIGHT)
