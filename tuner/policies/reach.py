"""Tells the lateness that shedding can cure from the lateness that it cannot.

An objective is out of reach if requests miss it even on a nearly idle server. To hold its percentile, a limit would
then refuse far more requests than it brought in time, so it aims at goodput instead.
"""

import math
from collections import deque
from statistics import fmean, median

from benchmarks.slo import Objective

_OWN_SLO_RATIO = 0.7  # A first token that takes so much of the limit by itself is late behind any other work.
_REMEMBERED_MISSES = 10  # One such is remembered for as many requests as the objective allows this many misses in...
_MOST_REMEMBERED = 4  # ...and several add up, so a single stall is soon forgotten.
_WAITS_KEPT, _BORNE_WAIT_SLO_RATIO = 128, 0.3
_LOADS_KEPT, _GROWTHS_KEPT, _RATIOS_KEPT, _BETWEEN_UPDATES = 16, 64, 500, 16
_SLOWDOWN_PER_REQUEST = 0.05  # For each that is in flight at a replica. Most engines have less.
_WORTH_HOLDING = 0.6  # The percentile is held while that keeps this share of the best goodput.
_AS_GOOD = 0.95  # Of loads whose goodput is so near the best, the lightest leaves the fewest late.
_LEAST_GOODPUT, _RATIO_IF_ALL_MISS = 0.1, 0.2  # With next to none to be had, it sheds from five times the idle latency.


class FirstTokenReach:
    """A long prompt is late by itself, and makes those behind it late. Only a wait that most requests have is load."""

    def __init__(self, objective: Objective) -> None:
        self._limit_s, self._remembered = objective.limit_s, _REMEMBERED_MISSES / objective.allowed_share
        self._waits_s = deque[float](maxlen=_WAITS_KEPT)
        self._requests_left = 0.0

    @property
    def is_beyond(self) -> bool:
        return self._requests_left > 0

    def observe(self, wait_s: float, own_s: float, fastest_s: float) -> None:
        self._waits_s.append(wait_s)
        # Its own time may hold a wait for the step under way, which takes about as long as the fastest first token.
        is_too_long = own_s > self._limit_s or max(own_s - fastest_s, fastest_s) > _OWN_SLO_RATIO * self._limit_s
        left = max(self._requests_left - 1, 0) + self._remembered * is_too_long
        self._requests_left = min(left, _MOST_REMEMBERED * self._remembered)

    def curable(self, slo_ratio: float) -> float:
        """As much of a request's SLO ratio as the limit should answer for."""
        if not self.is_beyond:
            return slo_ratio
        return min(slo_ratio, median(self._waits_s) / self._limit_s / _BORNE_WAIT_SLO_RATIO)


class ReplyReach:
    """Load slows all replies alike, so their times without it show which of them are worth bringing in time."""

    def __init__(self, objective: Objective) -> None:
        self._allowed_share, self._count = objective.allowed_share, 0
        self._growths, self._idle_ratios = deque[float](maxlen=_GROWTHS_KEPT), deque[float](maxlen=_RATIOS_KEPT)
        self._loads, self._lightest_load = deque[float](maxlen=_LOADS_KEPT), math.inf
        self._usual_slowdown, self._last_worthwhile = 1.0, math.inf

    @property
    def is_beyond(self) -> bool:
        return self._last_worthwhile < math.inf

    def observe(self, slo_ratio: float, slowdown: float, load: float) -> None:
        """`slowdown` is against the fastest pace seen, and `load` is the requests in flight for each replica."""
        self._loads.append(load)
        if len(self._loads) < _LOADS_KEPT:
            return
        # A server that has never been seen idle may be much faster then, and the objective within reach after all.
        self._lightest_load = min(self._lightest_load, fmean(self._loads))
        slowdown *= 1 + _SLOWDOWN_PER_REQUEST * self._lightest_load
        self._growths.append(max(slowdown - 1, 0) / load)
        self._usual_slowdown = 1 + median(self._growths) * load
        self._idle_ratios.append(slo_ratio / self._usual_slowdown)
        self._count += 1
        if self._count % _BETWEEN_UPDATES == 0:
            self._last_worthwhile = self._best_ratio()

    def curable(self, slo_ratio: float) -> float:
        return min(slo_ratio, self._last_worthwhile * self._usual_slowdown)

    def _best_ratio(self) -> float:
        # A reply that needs r of the limit when idle bears a slowdown of 1/r, which gives 1 - r of the most throughput.
        ratios = sorted(self._idle_ratios)
        goodputs = [(1 - ratio) * in_time for in_time, ratio in enumerate(ratios, 1)]
        best, held = max(goodputs), goodputs[-1 - int(self._allowed_share / 2 * len(ratios))]
        if held > _WORTH_HOLDING * abs(best):
            return math.inf
        if best < _LEAST_GOODPUT * len(ratios):
            return _RATIO_IF_ALL_MISS
        return max(ratio for ratio, goodput in zip(ratios, goodputs, strict=True) if goodput >= _AS_GOOD * best)
