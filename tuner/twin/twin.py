"""A fitted twin, with what is known about how far it can be trusted."""

from typing import Any

import msgspec

from benchmarks.engines.knobs import Value
from benchmarks.records import Records
from tuner.engine.profiles import EngineSettings, Profile


class Figure(msgspec.Struct, frozen=True, kw_only=True):
    name: str  # "throughput", or a metric and a percentile, as in "ttft_p99".
    label: str
    unit: str  # "req/s" or "ms".
    measured: float
    predicted: float
    error: float  # As a share of the measured value; above 0 where the twin says more.


class Check(msgspec.Struct, frozen=True, kw_only=True):
    """A run's requests played again on a twin. A figure that the run lacks is left out."""

    run: str
    requests: int
    figures: tuple[Figure, ...]


class MeasuredRange(msgspec.Struct, frozen=True, kw_only=True):
    most_sequences: int  # In one batch.
    prompt_tokens: tuple[int, int]  # The least and the most.
    output_tokens: tuple[int, int]
    most_kv_tokens: int
    reached_kv_limit: bool  # If not, the profile's kv_tokens is no limit, since the real one is unknown.
    knobs: dict[str, tuple[Value, ...]]  # The values that each engine knob had.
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


def cautions(twin: Twin, *, settings: EngineSettings, records: Records, report: dict[str, Any]) -> list[dict[str, str]]:
    """Warnings for a prediction: `settings` are those simulated, and `records` and `report` what came of it."""
    return []
