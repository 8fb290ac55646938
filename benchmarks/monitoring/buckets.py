"""Where limits fall among a server's buckets, and the flag that has vLLM put a bound on each."""

import json
import math
from collections.abc import Iterable, Mapping, Sequence

from benchmarks.engines.catalog import VLLM
from benchmarks.monitoring.histograms import SERVER_STAGES, can_show
from benchmarks.monitoring.samples import Series
from benchmarks.slo import Objective

# vLLM gives all the histograms of a family the same bounds.
FAMILIES = dict.fromkeys(("e2e", *SERVER_STAGES), "request_latency") | {"ttft": "time_to_first_token"}
FAMILIES |= dict.fromkeys(("itl", "tpot"), "inter_token_latency")
FLAG = "--custom-histogram-buckets"
FLAG_ADVICE = "To make every limit exact, start vLLM 0.32 or later with:"

Buckets = Mapping[str, Sequence[float]]  # The upper bounds, by metric or by family.


def shared_bounds(series: Iterable[Series]) -> dict[str, tuple[float, ...]]:
    """Of each latency, those that every replica has. They differ during a rolling update."""
    shared: dict[str, tuple[float, ...]] = {}
    for each in (each for each in series if each.key in FAMILIES):
        shared[each.key] = tuple(bound for bound in shared.get(each.key, each.bounds[:-1]) if bound in each.bounds)
    return shared


def next_bound(bounds: Sequence[float], limit_s: float) -> float:
    """Only requests beyond it are surely late."""
    return min((bound for bound in bounds if bound >= limit_s - 1e-9), default=math.inf)


def inside_buckets(objectives: Iterable[Objective], bounds: Buckets) -> list[Objective]:
    """One for each limit that is on no bound."""
    shown = {(each.metric, each.limit_s): each for each in objectives if can_show(each, bounds)}
    return [each for each in shown.values() if next_bound(bounds[each.metric], each.limit_s) > each.limit_s + 1e-9]


def exact_flag(engine: str, objectives: Iterable[Objective], bounds: Buckets) -> str:
    """For a shell. Empty if every limit is on a bound, or the engine has no such flag.

    A family's list replaces its bounds, and the flag an earlier one, so it repeats all that the server has now.
    """
    if engine != VLLM.name or not (inside := inside_buckets(objectives, bounds)):
        return ""
    families: dict[str, set[float]] = {}
    for metric, present in bounds.items():
        limits_s = [round(each.limit_s, 9) for each in inside if each.metric == metric]
        if limits_s or tuple(present) != VLLM.metrics.usual_bounds[metric]:
            families.setdefault(FAMILIES[metric], set()).update(present, limits_s)
    lists = {name: [each if each % 1 else int(each) for each in sorted(own)] for name, own in families.items()}
    return f"{FLAG} '{json.dumps(lists, separators=(',', ':'), sort_keys=True)}'"
