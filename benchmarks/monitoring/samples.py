"""Reads the samples that matter from a /metrics page or from Prometheus's answer, and groups them into series."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from itertools import pairwise

import msgspec
from prometheus_client.samples import Sample

from benchmarks.engines.base import MetricNames, Names
from benchmarks.errors import CannotMeasure
from benchmarks.prometheus import check_sample_count, per_engine, samples_named
from benchmarks.units import parse_number

_STARTED = "process_start_time_seconds"
_PARTS = ("_bucket", "_sum", "_created")
ENGINE_COUNTERS = ("preemptions", "prefix_hits", "prefix_queries")
_MATCHER = re.compile(r'(\w+)=~"([^"]*)"')
_LARGEST_COUNT = 2**53


class Series(msgspec.Struct, frozen=True, array_like=True):
    """One histogram of one process, as its counters stand."""

    key: str
    instance: str
    born_s: float | None
    bounds: tuple[float, ...]
    cumulative: tuple[int, ...]
    total: float


class _Point(msgspec.Struct):
    metric: dict[str, str]
    value: tuple[float, str]

    def sample(self) -> Sample:
        return Sample(self.metric.pop("__name__", ""), self.metric, parse_number(self.value[1]))


class _Vector(msgspec.Struct):
    result: list[_Point]


class _Reply(msgspec.Struct):
    status: str
    data: _Vector | None = None
    error: str = ""


def query_for(names: MetricNames, selector: str) -> str:
    """Raw counters, and not their increase, which Prometheus extrapolates."""
    return "{" + ",".join(filter(None, [f'__name__=~"{"|".join(_sample_names(names))}"', selector])) + "}"


def samples_on_page(text: str, names: MetricNames) -> list[Sample]:
    return _finite(samples_named(text, _sample_names(names)))


def samples_in_reply(body: bytes) -> list[Sample]:
    try:
        reply = msgspec.json.decode(body, type=_Reply)
    except ValueError:
        raise CannotMeasure("Its answer is not Prometheus's. Give the URL that /api/v1/query is under.") from None
    if reply.status != "success" or reply.data is None:
        raise CannotMeasure(f"It refused the query: {reply.error[:200]}")
    check_sample_count(len(reply.data.result))
    return _finite([point.sample() for point in reply.data.result])


def find_series(samples: Sequence[Sample], names: MetricNames, model: str = "") -> dict[str, Series]:
    """By an identity that a restart changes. A histogram that contradicts itself is left out."""
    by_name, found = _by_name(samples, model), {}
    started = {_instance(each.labels): each.value for each in by_name[_STARTED]}
    for key, candidates in names.histograms.items():
        name = next((each for each in candidates if by_name[f"{each}_bucket"]), "")
        buckets, sums, births = (_by_identity(by_name[name + part]) for part in _PARTS)
        for identity, lines in buckets.items():
            pairs = sorted((parse_number(each.labels.get("le", "")), int(each.value)) for each in lines)
            bounds, cumulative = zip(*pairs, strict=True)
            is_sound = all(a[0] < b[0] and a[1] <= b[1] for a, b in pairwise(pairs)) and bounds[-1] == math.inf
            if is_sound and identity in sums:
                instance = _instance(lines[0].labels)
                born_s = births[identity][0].value if identity in births else started.get(instance)
                series = Series(key, instance, born_s, bounds, cumulative, sums[identity][0].value)
                found[f"{key} {identity} {born_s}"] = series
    return found


def find_counts(samples: Sequence[Sample], names: MetricNames, model: str = "") -> dict[str, dict[str, float]]:
    """Each instance's gauges and counters."""
    counts: dict[str, dict[str, float]] = {}
    for key, lines in _selected(_by_name(samples, model), _counted(names)).items():
        for each in lines:
            own = counts.setdefault(_instance(each.labels), {})
            own[key] = own.get(key, 0) + each.value
    return counts


def find_kv_usage(samples: Sequence[Sample], names: MetricNames, model: str = "") -> dict[str, float]:
    """The mean of every engine's share. Empty if none reports it."""
    found = _selected(_by_name(samples, model), _details(names, "kv_usage"))
    return {key: sum(each.value for each in lines) / len(lines) for key, lines in found.items() if lines}


def _details(names: MetricNames, *keys: str) -> Names:
    return {key: names.details[key] for key in keys if key in names.details}


def _counted(names: MetricNames) -> Names:
    return {**names.gauges, **names.outcomes, **_details(names, *ENGINE_COUNTERS)}


def _selected(by_name: Mapping[str, list[Sample]], table: Names) -> dict[str, list[Sample]]:
    """By the first of each quantity's selectors that finds any."""

    def select(selector: str) -> list[Sample]:
        named, matchers = by_name[selector.partition("{")[0]], _MATCHER.findall(selector)
        return per_engine([each for each in named if all(re.fullmatch(v, each.labels.get(k, "")) for k, v in matchers)])

    return {key: next(filter(None, map(select, selectors)), []) for key, selectors in table.items()}


def _sample_names(names: MetricNames) -> list[str]:
    histograms = (name + part for each in names.histograms.values() for name in each for part in _PARTS)
    selectors = {**_counted(names), **_details(names, "kv_usage")}.values()
    others = (name.partition("{")[0] for each in selectors for name in each)
    return [*histograms, *dict.fromkeys(others), _STARTED]


def _finite(samples: Sequence[Sample]) -> list[Sample]:
    return [sample for sample in samples if 0 <= sample.value < _LARGEST_COUNT]


def _by_name(samples: Sequence[Sample], model: str) -> defaultdict[str, list[Sample]]:
    """Of several models, only the target's."""
    is_named = any(each.labels.get("model_name") == model for each in samples)
    grouped = defaultdict(list)
    for sample in samples:
        if not is_named or sample.labels.get("model_name", model) == model:
            grouped[sample.name].append(sample)
    return grouped


def _by_identity(samples: Iterable[Sample]) -> dict[str, list[Sample]]:
    grouped = defaultdict(list)
    for sample in samples:
        grouped[",".join(sorted(f"{k}={v}" for k, v in sample.labels.items() if k != "le"))].append(sample)
    return grouped


def _instance(labels: Mapping[str, str]) -> str:
    return f"{labels.get('job', '')} {labels.get('instance', '')}"
