"""A tally of requests that each have a record, failures included."""

import math
from collections.abc import Iterable

import numpy as np

from benchmarks.monitoring.histograms import LATENCIES
from benchmarks.monitoring.names import LENGTHS
from benchmarks.monitoring.spreads import FAILED, Spread
from benchmarks.monitoring.standing import spread_key
from benchmarks.monitoring.tallies import Tally
from benchmarks.records import Floats, Records
from benchmarks.reports.objectives import good_requests, judged_latencies_s
from benchmarks.slo import Objective, Slo

_STEPS = (1, 1.25, 1.6, 2, 2.5, 3.2, 4, 5, 6.4, 8)
_BOUNDS = [round(step * 10.0**power, 9) for power in range(-3, 7) for step in _STEPS]


def tally_records(records: Records, slo: Slo, watched: Iterable[Objective] = ()) -> Tally:
    """Each limit becomes a bound, so that no request is in doubt."""
    plain = (Objective(metric=metric, percentile=99, limit_s=1) for metric in LATENCIES)
    objectives = [*slo, *watched, *plain]
    spreads = {key: _spread(records[key][records.ok].astype(float), []) for key in LENGTHS}
    for key, objective in {spread_key(each): each for each in objectives}.items():
        limits_s = [each.limit_s for each in objectives if spread_key(each) == key]
        spreads[key] = _spread(judged_latencies_s(records, objective), limits_s)
    return Tally(spreads=spreads, exact=len(records), good=int(good_requests(records, slo).sum()))


def _spread(values: Floats, limits: list[float]) -> Spread:
    finite, bounds = values[np.isfinite(values)], sorted({0.0, *_BOUNDS, *limits, math.inf})
    places, counts = np.unique(np.maximum(np.searchsorted(bounds, finite), 1), return_counts=True)
    spread = {(bounds[place - 1], bounds[place]): int(count) for place, count in zip(places, counts, strict=True)}
    failed = len(values) - len(finite)
    return Spread(spread | ({FAILED: failed} if failed else {}), float(finite.sum()))
