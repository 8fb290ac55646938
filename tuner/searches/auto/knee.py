"""What the trials of one engine setting say about the load that it can take, where no twin reproduces them."""

import math
from dataclasses import dataclass

import numpy as np
from scipy.optimize import isotonic_regression

from tuner.plan import Sessions
from tuner.space import Dimension
from tuner.trials import Trial

_PLATEAU = 0.99  # A closed loop takes the least load that gives this share of the most throughput: headroom for free.
_SATURATION_MARGIN = {False: 0.99, True: 0.95}  # Random arrivals need room for their bursts.
_OVERLOADED_SLO_RATIO = 1.25


@dataclass(frozen=True, slots=True, kw_only=True)
class _Point:
    load: float
    slo_ratio: float
    weight: float
    mean_s: float  # Of e2e, and in a closed loop of the think time too.
    decode_s: float
    output_tokens: float
    completed_rps: float  # In the load's own unit, which may be sessions.
    is_full: bool  # More load would only queue.


class Curve:
    """SLO ratio and throughput against load."""

    def __init__(self, dimension: Dimension, sessions: Sessions, trials: list[Trial]) -> None:
        self._sessions, self._margin = sessions, _SATURATION_MARGIN[trials[0].proposal.load.arrivals != "constant"]
        self._dimension, self.is_closed = dimension, dimension.name == "concurrency"
        self._points = [self._point(trial) for trial in trials]

    def _point(self, trial: Trial) -> _Point:
        report, load = trial.report, float(trial.knobs[self._dimension.name])
        ok = report["requests"]["ok"]
        mean_s, first_s = (report[f"{metric}_ms"]["mean"] / 1000 if ok else math.inf for metric in ("e2e", "ttft"))
        is_full = _holds_a_queue(trial) if self.is_closed else falls_behind(trial)
        return _Point(
            load=load,
            slo_ratio=max(trial.slo_ratio, _OVERLOADED_SLO_RATIO * (is_full and not self.is_closed)),
            weight=max(ok, 1),
            mean_s=mean_s + self._sessions.think_s * self.is_closed,
            decode_s=mean_s - first_s if ok else 0.0,
            output_tokens=report["output_tokens"] / ok if ok else 1.0,
            completed_rps=(report["throughput_rps"] or 0.0) / self._sessions.turns,
            is_full=is_full,
        )

    def load_at(self, slo_ratio: float) -> float:
        """The load at which the SLO ratio reaches this; beyond what was probed, a bounded guess."""
        loads, slo_ratios = self._rising_slo_ratio()
        wanted = math.log(slo_ratio)
        if slo_ratios[0] <= wanted <= slo_ratios[-1] and len(loads) > 1:
            above = max(int(np.searchsorted(slo_ratios, wanted)), 1)
            pair = slice(above - 1, above + 1)
            load = math.exp(np.interp(wanted, slo_ratios[pair], loads[pair]))
        else:
            end, inner = (-1, -2) if wanted > slo_ratios[-1] else (0, 1)
            least, usual, most = (0.4, 0.75, 1.2) if self.is_closed else (1.0, 1.5, 6.0) if end else (2.0, 3.0, 6.0)
            far_apart = len(loads) > 1 and abs(loads[end] - loads[inner]) > 0.15
            slope = (slo_ratios[end] - slo_ratios[inner]) / (loads[end] - loads[inner]) if far_apart else usual
            most_step = math.log(4 if self.is_closed else 2.5)
            load = math.exp(
                loads[end] + np.clip((wanted - slo_ratios[end]) / np.clip(slope, least, most), -most_step, most_step)
            )
        return min(load, self._saturation_rps() * self._margin)

    def slo_ratio_at(self, load: float) -> float:
        return math.exp(np.interp(math.log(load), *self._rising_slo_ratio()))

    def best_load(self, slo_ratio: float, reply_tokens: float) -> float:
        """The allowed load with the most throughput at no more than this SLO ratio, close to what was probed."""
        highest = min(self.load_at(slo_ratio), 1.2 * max(point.load for point in self._points))
        if self.is_closed:
            loads = np.geomspace(min(highest, *(point.load for point in self._points)), highest, 64)
            rates = np.array([self.rate_at(load, reply_tokens) for load in loads])
            if rates[:-4].max() >= _PLATEAU * rates[-1]:
                highest = min(highest, math.ceil(loads[np.argmax(rates >= _PLATEAU * rates.max())]))
        return self._dimension.at_most(highest)

    def rate_at(self, load: float, reply_tokens: float) -> float:
        """In a closed loop, by Little's law, with the luck of each probe's reply lengths taken out."""
        if not self.is_closed:
            return load
        totals: dict[int, list[float]] = {}
        for point in self._points:
            mean_s = point.mean_s + point.decode_s * (reply_tokens / point.output_tokens - 1)
            total = totals.setdefault(round(math.log(point.load) / 0.12), [0.0, 0.0, 0.0])
            for place, value in enumerate((1.0, math.log(point.load), math.log(max(point.load / mean_s, 1e-9)))):
                total[place] += point.weight * value
        loads, rates = np.array([[x / weight, y / weight] for _, (weight, x, y) in sorted(totals.items())]).T
        beyond = math.log(load) - np.clip(math.log(load), loads[0], loads[-1])
        growth = 0.0 if self._top().is_full and beyond > 0 else 0.25 if beyond > 0 else 0.3
        return math.exp(np.interp(math.log(load), loads, rates) + growth * beyond)

    def next_load(self, slo_ratio: float, reply_tokens: float) -> float | None:
        """Where a probe would teach the most; None once the knee is known well enough."""
        load, top = self.load_at(slo_ratio), self._top()
        if self.is_closed and load > top.load and (top.is_full or self._has_levelled(reply_tokens)):
            return None
        busy_s = top.mean_s * self._sessions.turns
        if not self.is_closed and top.slo_ratio < 0.6 and top.load * busy_s < 1:  # The server is mostly idle.
            load = max(load, 2 / busy_s)
        load = self._dimension.at_most(load)
        near = 0.10 if self.is_closed else 0.04
        if any(abs(math.log(load / point.load)) < near and point.slo_ratio < 1.3 for point in self._points):
            return None
        return None if any(point.load == load for point in self._points) else load

    def _top(self) -> _Point:
        return max(self._points, key=lambda point: point.load)

    def _has_levelled(self, reply_tokens: float) -> bool:
        top = self._top().load
        lower = [point.load for point in self._points if point.load < top / 1.4]
        return bool(lower) and self.rate_at(top, reply_tokens) < 1.03 * self.rate_at(max(lower), reply_tokens)

    def _saturation_rps(self) -> float:
        if self.is_closed or not any(point.is_full and point.completed_rps for point in self._points):
            return math.inf
        return max(point.completed_rps * (1 if point.is_full else 1.04) for point in self._points)

    def _rising_slo_ratio(self) -> tuple[np.ndarray, np.ndarray]:
        """Logarithms of load and SLO ratio, with neighbours pooled wherever noise made the ratio fall."""
        points = sorted(self._points, key=lambda point: (point.load, -point.slo_ratio))
        loads, weights = np.log([point.load for point in points]), np.array([point.weight for point in points])
        fit = isotonic_regression(np.log([point.slo_ratio for point in points]), weights=weights)
        starts = fit.blocks[:-1]
        return np.add.reduceat(loads * weights, starts) / fit.weights, fit.x[starts]


def falls_behind(trial: Trial) -> bool:
    """Open arrivals outran the server. A short run can hide that inside a loose limit, and a long one would not."""
    report = trial.report
    backlog = report["requests"]["sent"] - report["throughput_count"]
    sent = report["requests"]["sent"]
    by_chance = 2 if trial.proposal.load.arrivals == "constant" else math.sqrt(sent) / 2
    return backlog > 0.015 * sent + by_chance and (_holds_a_queue(trial) or trial.warns("latency_rising"))


def _holds_a_queue(trial: Trial) -> bool:
    metrics, tail = trial.report["server_metrics"] or {}, trial.report["tail"]
    if metrics.get("waiting_mean") is not None and metrics.get("running_mean"):
        return bool(metrics["waiting_mean"] > 0.2 * metrics["running_mean"])
    stages_ms = tail and tail["stage"] and tail["typical"]["stages_ms"]
    return bool(stages_ms and stages_ms["queue"] > 0.25 * sum(stages_ms.values()))
