"""What the server's own metrics said during a run. They cover all its traffic, not only ours."""

from bisect import bisect_left, bisect_right
from itertools import pairwise
from operator import itemgetter
from statistics import fmean

Samples = list[dict[str, float]]


def summarise_samples(samples: Samples, start_s: float, end_s: float) -> dict[str, float | None] | None:
    if not samples:
        return None
    inside = [sample for sample in samples if start_s < sample["time_s"] < end_s]
    spanning = _spanning(samples, start_s, end_s)
    summary: dict[str, float | None] = {"samples": len(inside)}
    for gauge in ("running", "waiting", "kv_usage"):
        values = _values(inside, gauge)
        summary |= {f"{gauge}_mean": fmean(values) if values else None, f"{gauge}_max": max(values, default=None)}
    for gauge in ("engine_running", "engine_kv_usage"):  # Of the busiest engine, where each has its own limits.
        if values := _values(inside, gauge):
            summary |= {f"{gauge}_mean": fmean(values), f"{gauge}_max": max(values)}
    means = {f"{stage}_mean_ms": _mean_ms(spanning, stage) for stage in ("queue", "prefill")}
    means["spec_accepted_per_s"] = _share(spanning, "accepted_tokens", "time_s")
    return summary | _counted(spanning) | means


def sample_series(samples: Samples) -> list[dict[str, float | None]]:
    """For charts: the gauges as they stood, and the counters as what happened since the sample before."""
    gauges = ("time_s", "running", "waiting", "kv_usage")
    return [{name: now.get(name) for name in gauges} | _counted([then, now]) for then, now in pairwise(samples)]


def preempted_between(samples: Samples, start_s: float, end_s: float) -> bool:
    return bool(_increase(_spanning(samples, start_s, end_s), "preemptions"))


def _counted(samples: Samples) -> dict[str, float | None]:
    return {
        "preemptions": _increase(samples, "preemptions"),
        "prefix_hit_rate": _share(samples, "prefix_hits", "prefix_queries", gauge="prefix_hit_rate"),
        "spec_acceptance": _share(samples, "accepted_tokens", "draft_tokens", gauge="acceptance_rate"),
    }


def _spanning(samples: Samples, start_s: float, end_s: float) -> Samples:
    time_s = itemgetter("time_s")
    return samples[max(bisect_right(samples, start_s, key=time_s) - 1, 0) : bisect_left(samples, end_s, key=time_s) + 1]


def _values(samples: Samples, name: str) -> list[float]:
    return [sample[name] for sample in samples if name in sample]


def _increase(samples: Samples, counter: str) -> float | None:
    """A counter that fell was reset, and counts on from 0."""
    steps = [later - earlier if later >= earlier else later for earlier, later in pairwise(_values(samples, counter))]
    return sum(steps) if steps else None


def _share(samples: Samples, part: str, whole: str, *, gauge: str = "") -> float | None:
    some, total = _increase(samples, part), _increase(samples, whole)
    if some is not None and total:
        return some / total
    readings = [value for value in _values(samples, gauge) if value >= 0]  # Old releases write -1 for "off".
    return readings[-1] if readings else None


def _mean_ms(samples: Samples, stage: str) -> float | None:
    mean_s = _share(samples, f"{stage}_s", f"{stage}_count")
    return None if mean_s is None else mean_s * 1000
