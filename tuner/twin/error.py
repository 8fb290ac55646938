"""A twin's error at the load of one prediction: its intervals, and what they leave of its verdict."""

import math
from collections.abc import Sequence
from itertools import product
from typing import Any

import numpy as np

from benchmarks.reports.objectives import INCONCLUSIVE, MET, MISSED, worst
from benchmarks.reports.summary import Report
from benchmarks.reports.warnings import warning
from benchmarks.slo import GAP_METRICS
from tuner.simulator.scenario import Scenario
from tuner.twin.twin import MARGIN, Check, Twin, figure_label

_LEAST_IN_FLIGHT = 1.0  # Below this requests seldom meet, so all such loads are alike.
_POOR = {False: 0.15, True: 0.25}  # By whether the figure is a p99, which is noisier.
COVERAGE = 0.9
# What a twin's checks do not show, as logarithms: within its runs' loads, at twice the busiest, and at four times.
# The last two are set on real GPUs' sweeps, by tests/perf/sweeps.py.
MARGINS = {
    **dict.fromkeys(("throughput", "tpot", "e2e"), (0.04, 0.16, 0.4)),
    **dict.fromkeys(("ttft", "max_itl"), (0.2, 1.35, 1.8)),
    "itl": (0.05, 0.2, 0.5),
    "energy": (0.08, 0.21, 0.43),
}
_SOMEWHAT_BEYOND = 1.5  # What a profile counts as, and at most a lighter load, which holds fewer surprises.
_BUSY = 0.9  # What an idle GPU draws is not modelled.
_POWER_GROWTH = 0.05  # Beyond the busiest metered run, power is taken to grow as this power of the load.


class TwinError:
    """From the twin's checks on the runs whose load was like that on each of the scenario's replicas.

    Load is the requests in flight as the twin predicts them. So a run that collapsed where the twin foresaw no
    trouble counts against just such a forecast. A measured profile has no twin and no checks, only the margins.
    """

    def __init__(self, twin: Twin | None, scenario: Scenario, report: Report) -> None:
        self._checks, self._scenario, self._report = (twin.fitted, twin.held_out) if twin else (), scenario, report
        self._in_flight = in_flight(report, share=scenario.fan_out / scenario.fleet.replicas)
        self._loads = [_load_of(check) for checks in self._checks for check in checks]
        self._checked = {figure.name for checks in self._checks for check in checks for figure in check.figures}
        judged = {name for each in report["objectives"] for name in _figures_of(each)}
        figures = (figure for check in twin.fitted for figure in check.figures) if twin else ()
        self._labels = {each.name: each.label for each in figures if each.name in judged or not each.is_of_gaps}
        self._unchecked = {name for name in judged - self._checked if twin and name.startswith(GAP_METRICS)}

    @classmethod
    def of(cls, twin: Twin | None, scenario: Scenario, report: Report) -> "TwinError | None":
        """None for an invented engine, which stands for nothing that it could miss."""
        return cls(twin, scenario, report) if twin or scenario.profile.source else None

    def prediction(self) -> dict[str, Any]:
        """The report's "prediction": see docs/reference/simulation.md."""
        report, found = self._report, {}

        def add(key: str, value: float | None, ratios: tuple[float, float]) -> None:
            if value:
                found[key] = {"value": value, "interval": [value * each for each in ratios]}

        rate_rps, (least, most) = report["throughput_rps"], self._ratios(["throughput"])
        if rate_rps and report["offered_rps"]:  # No server finishes more than comes.
            most = min(most, max(report["offered_rps"] / rate_rps, 1))
        add("throughput_rps", rate_rps, (least, most))
        for metric, level in product(("ttft", "tpot", "itl", "max_itl", "e2e"), ("p50", "p99")):
            name = f"{metric}_{level}"
            if name in self._checked or metric not in GAP_METRICS or name == "itl_p50":  # TPOT does not show stalls.
                add(f"{name}_ms", (report[f"{metric}_ms"] or {}).get(level), self._ratios([name]))
        points, tokens_per_s = self._scenario.profile.watts, report["output_tokens_per_s"]
        if points and tokens_per_s and (report["simulation"]["utilisation"] or 0) >= _BUSY:
            loads, watts = np.transpose(points)
            drawn = np.interp(np.log(self._in_flight), np.log(loads), watts)
            drawn *= max(self._in_flight / loads[-1], 1) ** _POWER_GROWTH * self._scenario.fleet.replicas
            slowest, fastest = self._ratios(["throughput"], is_widened=False)
            margin = self._margin("energy", loads.tolist() if self._checks else [])
            add("joules_per_output_token", float(drawn / tokens_per_s), (1 / fastest / margin, margin / slowest))
        return {"coverage": COVERAGE, "figures": found}

    @property
    def excess_throughput(self) -> float:
        """1.25 if the twin finishes a quarter more than the server did."""
        return 1 / self._ratios(["throughput"])[0]

    @property
    def beyond_checks(self) -> str:
        """Why the error is unknown, if the load is above every run's or they lack what is judged."""
        if self._unchecked:
            return "the twin's runs did not measure the gaps between tokens"
        if self._in_flight <= MARGIN * (most := max(self._loads, default=math.inf)):
            return ""
        return f"a replica has {self._in_flight:,.1f} requests in flight, and the busiest run had about {most:,.1f}"

    def describe(self) -> str:
        """Its worst among the figures that the verdict rests on."""
        names = ["throughput", *(name for each in self._report["objectives"] for name in _figures_of(each))]
        name = max(names, key=self._size)
        noun = "twin" if self._checks else "profile"
        return f"At this load the {noun} may be off by {self._size(name):.0%} ({figure_label(name)})"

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
        sizes = {label: self._size(name, is_widened=False) for name, label in self._labels.items()}
        poor = [f"{label} by {size:.0%}" for label, size in sizes.items() if size > _POOR[label.startswith("p99")]]
        message = (
            f"On runs at about this load, the twin misses {', '.join(poor)}, so its predictions may be as far off. "
            "The server's speed may have drifted, or it may not batch as vLLM does. Fit to longer, recent runs."
        )
        return [warning("poor_fit", message)] if poor else []

    def _size(self, name: str, *, is_widened: bool = True) -> float:
        return max(abs(1 / ratio - 1) for ratio in self._ratios([name], is_widened=is_widened))

    def _ratios(self, names: Sequence[str], *, is_widened: bool = True) -> tuple[float, float]:
        """The least and the most of measured over predicted: in runs at about this load, and between its neighbours."""
        found = [1.0]
        for checks, name in product(self._checks, names):
            figures = ((check, figure) for check in checks for figure in check.figures if figure.name == name)
            points = [(_load_of(check), each.measured / each.predicted) for check, each in figures if each.predicted]
            if points := sorted(point for point in points if np.isfinite(point).all()):
                found += [ratio for load, ratio in points if 1 / MARGIN <= load / self._in_flight <= MARGIN]
                found.append(float(np.exp(np.interp(np.log(self._in_flight), *np.log(points).T))))
        margin = self._margin(names[0].rsplit("_", 1)[0], self._loads) if is_widened else 1
        return min(found) / margin, max(found) * margin

    def _margin(self, metric: str, loads: Sequence[float]) -> float:
        (*_, twice, four_times), load = MARGINS[metric], self._in_flight
        times = max(load / max(loads), min(min(loads) / load, _SOMEWHAT_BEYOND), 1) if loads else _SOMEWHAT_BEYOND
        further = max(math.log2(times / 4), 0) * (four_times - twice)
        return math.exp(np.interp(math.log2(times), range(3), MARGINS[metric]) + further)


def in_flight(report: Report, *, share: float = 1.0) -> float:
    """The requests on a replica that has this share of the traffic."""
    return _in_flight(share * (report["throughput_rps"] or 0.0), report["e2e_ms"]["p50"] if report["e2e_ms"] else 0.0)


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
