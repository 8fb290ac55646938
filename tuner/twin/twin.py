"""A fitted twin, with what is known about how far it can be trusted."""

from collections.abc import Iterator, Sequence
from statistics import median
from typing import Any

import msgspec
import numpy as np

from benchmarks.engines.knobs import Value, format_value
from benchmarks.records import Records
from benchmarks.reports.objectives import latency_sample
from benchmarks.reports.warnings import warning
from benchmarks.slo import GAP_METRICS, METRIC_LABELS
from tuner.engine.profiles import NO_KV_LIMIT, EngineSettings, Profile
from tuner.twin.stretch import Stretch, Timings, latencies_s

OUTSIDE_RANGE = "outside_measured_range"
MARGIN = 1.2  # Up to this much beyond the measured range passes without a word.
_SOME_HITS = 0.05
_SAMPLED_ROWS = 100_000

_PERCENTILES = (50, 99)


class CheckedFigure(msgspec.Struct, frozen=True, kw_only=True):
    name: str  # "throughput", or a metric and a percentile, as in "ttft_p99".
    label: str
    unit: str  # "req/s" or "ms".
    measured: float
    predicted: float
    error: float  # As a share of the measured value; above 0 where the twin says more.

    @property
    def is_of_gaps(self) -> bool:
        return self.name.startswith(GAP_METRICS)


class Check(msgspec.Struct, frozen=True, kw_only=True):
    """A run's requests played again on a twin. A figure that the run lacks is left out."""

    run: str
    requests: int
    figures: tuple[CheckedFigure, ...]


class MeasuredRange(msgspec.Struct, frozen=True, kw_only=True):
    fewest_sequences: float = 1.0  # In a batch, on average over a reply; the quietest 5% of replies aside.
    most_sequences: int
    prompt_tokens: tuple[int, int]  # The least and the most.
    output_tokens: tuple[int, int]
    most_kv_tokens: int
    reached_kv_limit: bool  # If not, the profile's kv_tokens is from the server's gauge, or else NO_KV_LIMIT.
    knobs: dict[str, tuple[Value, ...]]  # The values that each engine knob had.
    assumed: tuple[str, ...] = ()  # Given knobs that a run is taken to have had, though its records cannot tell.
    saw_prefix_hits: bool = False


class Twin(msgspec.Struct, frozen=True, kw_only=True):
    profile: Profile
    settings: EngineSettings  # Those of the last run: named by it, given, or inferred.
    inferred: tuple[str, ...]  # The fields of `settings` that were read from the records' timing.
    runs: tuple[str, ...]  # The names of those that it was fitted to.
    simulated: bool  # Some of them were not measurements.
    fitted: tuple[Check, ...]
    held_out: tuple[Check, ...]  # Each by a twin that was fitted without that run, or that stretch of the only run.
    summary: str
    measured: MeasuredRange


def check(stretch: Stretch, predicted: Timings) -> Check:
    """Compares a replay with what was measured."""
    real_rps, twin_rps = (_throughput_rps(stretch, timings) for timings in (stretch.measured, predicted))
    pairs = [("throughput", "req/s", real_rps, twin_rps)]
    real_ms, twin_ms = (_percentiles_ms(stretch, timings) for timings in (stretch.measured, predicted))
    for metric in (each for each in real_ms if each in twin_ms):
        for level, *both_ms in zip(_PERCENTILES, real_ms[metric], twin_ms[metric], strict=True):
            pairs.append((f"{metric}_p{level}", "ms", both_ms[0], both_ms[1]))
    figures = (
        CheckedFigure(
            name=name, label=figure_label(name), unit=unit, measured=real, predicted=twin, error=twin / real - 1
        )
        for name, unit, real, twin in pairs
        if real > 0
    )
    return Check(run=stretch.name, requests=stretch.count, figures=tuple(figures))


def figure_label(name: str) -> str:
    metric, _, level = name.rpartition("_")
    return f"{level} {METRIC_LABELS[metric]}" if metric else "Throughput"


def _percentiles_ms(stretch: Stretch, timings: Timings) -> dict[str, list[float]]:
    found_s = {name: np.percentile(s, _PERCENTILES) for name, s in latencies_s(stretch, timings).items() if len(s)}
    for metric in GAP_METRICS if timings.gaps else ():
        if sample := latency_sample(timings.as_records(stretch.traffic).where(np.flatnonzero(stretch.scored)), metric):
            found_s[metric] = sample.percentiles(_PERCENTILES)
    return {metric: (1000 * each_s).tolist() for metric, each_s in found_s.items()}


def _typical_errors(checks: Sequence[Check], *, of_gaps: bool = False) -> dict[str, float]:
    """By each figure's label: the median, over the runs, of the size of its error."""
    errors: dict[str, list[float]] = {}
    for figure in (figure for check in checks for figure in check.figures if figure.is_of_gaps == of_gaps):
        errors.setdefault(figure.label, []).append(abs(figure.error))
    return {label: median(each) for label, each in errors.items()}


def summary_of(fitted: Sequence[Check], held_out: Sequence[Check], *, is_one_run: bool) -> str:
    own, other = (max(_typical_errors(checks).items(), key=lambda each: each[1]) for checks in (fitted, held_out))
    runs, count = len(fitted), sum(check.requests for check in fitted)
    gaps = " Its runs did not measure the gaps between tokens, so its error on those is unknown."
    if errors := [*_typical_errors(fitted, of_gaps=True).items(), *_typical_errors(held_out, of_gaps=True).items()]:
        label, error = max(errors, key=lambda each: each[1])
        bound = "up to" if is_one_run else "a median of"
        gaps = f" On the gaps between tokens its worst figure is off by {bound} {error:.1%} ({label})."
    if is_one_run:
        return (
            f"Fitted to {count:,} requests of one run, the twin is off by at most {own[1]:.1%} ({own[0]}); "
            "with no other run to check on, a fit to that run's start is off by at most "
            f"{other[1]:.1%} ({other[0]}) on its end.{gaps}"
        )
    return (
        f"Fitted to {count:,} requests of {runs} runs, the twin's worst figure is off by a median of {own[1]:.1%} "
        f"({own[0]}) on those runs, and of {other[1]:.1%} ({other[0]}) on runs left out of the fit.{gaps}"
    )


def cautions(twin: Twin, *, settings: EngineSettings, records: Records, report: dict[str, Any]) -> list[dict[str, str]]:
    """Warnings for a prediction: `settings` are those simulated, and `records` and `report` what came of it."""
    batches = _beyond_batches(twin, settings, report.get("server_metrics") or {})
    beyond = "; ".join([*batches, *other_work(twin, settings=settings, records=records, report=report)])
    message = f"This goes beyond what the twin was fitted to: {beyond}. Measure a run like it, and fit again."
    return [warning(OUTSIDE_RANGE, message)] if beyond else []


def other_work(twin: Twin, *, settings: EngineSettings, records: Records, report: dict[str, Any]) -> list[str]:
    """How a prediction's requests and knobs differ from all that the twin was checked on."""
    metrics = report.get("server_metrics") or {}
    found = [*_beyond_lengths(twin.measured, records), *_beyond_knobs(twin.measured, settings, metrics)]
    if report.get("sessions") and settings.prefix_caching and twin.profile.kv_tokens == NO_KV_LIMIT:
        found.append("the runs do not show the size of the KV cache, so no session's history is evicted from it")
    return found


def _beyond_batches(twin: Twin, settings: EngineSettings, metrics: dict[str, Any]) -> Iterator[str]:
    measured = twin.measured
    most, mean = metrics.get("running_max"), metrics.get("running_mean")
    if most and most > MARGIN * measured.most_sequences:
        yield f"batches reach {most:,.0f} sequences, and the runs' reached {measured.most_sequences:,}"
    if mean is not None and 2 * max(mean, 1) < measured.fewest_sequences:
        yield f"batches average {mean:.1f} sequences, and the runs' seldom fell below {measured.fewest_sequences:g}"
    kv_tokens = (metrics.get("kv_usage_max") or 0) * settings.kv_tokens(twin.profile)
    if kv_tokens > MARGIN * measured.most_kv_tokens:
        held = f"the KV cache holds up to {kv_tokens:,.0f} tokens, and the runs' held {measured.most_kv_tokens:,}"
        if measured.reached_kv_limit:
            yield held
        elif twin.profile.kv_tokens < NO_KV_LIMIT:
            yield f"{held} and never filled it, so its size is an estimate from the server's gauge"
        else:
            yield f"{held} and never filled it, so its size is unknown and no limit is simulated"


def _beyond_lengths(measured: MeasuredRange, records: Records) -> Iterator[str]:
    sample = records.where(slice(None, None, len(records) // _SAMPLED_ROWS + 1))
    for noun, (least, most) in (("prompt", measured.prompt_tokens), ("output", measured.output_tokens)):
        if len(tokens := sample[f"{noun}_tokens"][sample.ok]):
            typical, long = np.percentile(tokens, [50, 99])
            if long > MARGIN * most or 2 * typical < least:
                had = f"{least:,}" if least == most else f"{least:,} to {most:,}"
                yield f"{noun}s have {typical:,.0f} tokens at p50 and {long:,.0f} at p99, and the runs' had {had}"


def _beyond_knobs(measured: MeasuredRange, settings: EngineSettings, metrics: dict[str, Any]) -> Iterator[str]:
    for name, values in measured.knobs.items():
        value = getattr(settings, name)
        asked = f"{name} is {format_value(value)}"
        if name in measured.assumed:
            yield f"{asked}, which the runs do not name, so they are taken to have had it and it shows no effect"
        elif name == "spec_width" and value and not any(values):
            yield f"{asked}, and no run speculated, so no draft is taken to be accepted"
        elif name != "max_num_seqs" and not float(values[0]) <= value <= float(values[-1]):  # That shows as a batch.
            yield f"{asked}, and the runs had only {', '.join(map(format_value, values))}"
    if (metrics.get("prefix_hit_rate") or 0) > _SOME_HITS and not measured.saw_prefix_hits:
        yield "prompts hit the prefix cache, and any hits in the runs are already in the twin's cost of a prompt"


def _throughput_rps(stretch: Stretch, timings: Timings) -> float:
    if stretch.window_s:
        start_s, end_s = stretch.window_s
        return int(((timings.ended_s >= start_s) & (timings.ended_s <= end_s)).sum()) / (end_s - start_s)
    rows = np.flatnonzero(stretch.scored)
    return len(rows) / float(timings.ended_s[rows].max() - timings.sent_s[rows].min())
