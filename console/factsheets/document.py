"""A factsheet's content, apart from any format. It is what JSON exports and what publishing freezes.

The docstrings become the descriptions in the published schema. Fields may be added, with a default; anything else takes
a new `format`.
"""

from collections.abc import Callable
from datetime import datetime
from typing import Any, Final, Literal

import msgspec

from benchmarks.engines.knobs import Knobs
from benchmarks.errors import BadInput
from benchmarks.reports.footprint import Carbon, Cost

FACTSHEET_FORMAT: Final = 1
_OUR_OWN_WORDS = {"source", "verdict", "by", "knob", "metric", "code", "hit_rate_source"}

Source = Literal["measured", "simulated"]
Verdict = Literal["met", "missed", "inconclusive"] | None


class Estimate(msgspec.Struct, frozen=True):
    """A value with its 95% interval. `high` is null where the requests are too few, or too alike, to bound it."""

    value: float
    low: float | None
    high: float | None


class Latency(msgspec.Struct, frozen=True, kw_only=True):
    """Of the successful requests. The curve gives the latency at each of `curve_nines`: 1 is p90, and 2 is p99."""

    metric: str
    count: int
    p50_ms: Estimate
    p95_ms: Estimate
    p99_ms: Estimate
    p99_over_p50: float | None
    curve_nines: list[float]
    curve_ms: list[float]


class Objective(msgspec.Struct, frozen=True, kw_only=True):
    """`misses` are the requests that were late or failed. For `itl`, they and `count` are gaps."""

    spec: str
    label: str
    metric: str
    limit_ms: float
    value_ms: float | None
    count: int
    misses: int
    verdict: Verdict


class Group(msgspec.Struct, frozen=True, kw_only=True):
    """Requests of like length, or of one cohort."""

    by: Literal["prompt_tokens", "output_tokens", "cohort"]
    label: str
    count: int
    attainment: float
    ttft_p99_ms: float | None
    e2e_p50_ms: float | None
    e2e_p99_ms: float | None


class Fairness(msgspec.Struct, frozen=True, kw_only=True):
    """`worst` has the lowest attainment, and among equals the highest p99."""

    groups: list[Group]
    worst: Group | None
    gap_exceeds_noise: bool

    def worst_by(self, by: str) -> Group | None:
        return worst_of([group for group in self.groups if group.by == by])


def worst_of(groups: list[Group]) -> Group | None:
    return min(groups, key=lambda group: (group.attainment, -(group.e2e_p99_ms or 0)), default=None)


class Energy(msgspec.Struct, frozen=True, kw_only=True):
    """Of the GPUs alone, idling included. `uncertainty` is a share of `mean_watts`."""

    source: Source
    mean_watts: float
    uncertainty: float
    joules_per_request: float | None
    joules_per_output_token: float | None
    joules_per_good_request: float | None
    wh_per_1000_requests: float | None = None
    idle_watts: float | None = None


class Turn(msgspec.Struct, frozen=True, kw_only=True):
    """The TTFT and the mean prompt of the turns from `turn` to `last_turn`."""

    turn: int
    last_turn: int
    count: int
    prompt_tokens: float
    p50_ms: float
    p99_ms: float


class Sessions(msgspec.Struct, frozen=True, kw_only=True):
    """The counts are of those that began in the window."""

    started: int
    completed: int
    failed: int
    ttft_by_turn: list[Turn]


class PrefixCache(msgspec.Struct, frozen=True, kw_only=True):
    """Shares of the prompt tokens. `reachable_share` is the reusable part that fills whole blocks of the cache."""

    hit_rate: float | None
    hit_rate_source: Literal["usage", "server_metrics"] | None
    reusable_share: float | None
    reachable_share: float | None
    block_tokens: int | None
    least_reusable_share: float | None = None  # Of the user's own prompts, whose whole reuse is not known.


class Failure(msgspec.Struct, frozen=True, kw_only=True):
    kind: str
    count: int
    example: str = ""


class Caveat(msgspec.Struct, frozen=True, kw_only=True):
    code: str
    message: str


class Measurement(msgspec.Struct, frozen=True, kw_only=True):
    """One run. A figure that was not measured is null. The hash is of the CSV that `tailtuner export RUN` writes."""

    run: int
    source: Source
    date: datetime
    settings: Knobs
    workload: str
    load: str
    verdict: Verdict
    window_s: float
    requests: int
    failed: int
    error_rate: float | None
    errors: list[Failure]
    latencies: list[Latency]
    objectives: list[Objective]
    attainment: float | None
    throughput_rps: Estimate | None
    goodput_rps: Estimate | None
    fairness: Fairness
    energy: Energy | None
    carbon: Carbon | None
    cost: Cost | None
    warnings: list[Caveat]
    records_sha256: str | None
    stalls: str = ""
    sessions: Sessions | None = None
    prefix_cache: PrefixCache | None = None
    trial_result: str = ""  # As its study's page has it, such as "within".

    def latency(self, metric: str) -> Latency | None:
        return next((each for each in self.latencies if each.metric == metric), None)


class Subject(msgspec.Struct, frozen=True, kw_only=True):
    """Text that is empty was not stated."""

    target: str
    model: str
    model_source: str
    revision: str
    engine: str
    engine_version: str
    context_tokens: int | None
    hardware: str
    simulation: list[tuple[str, str]]
    intended_use: str
    limits: str


class LoadMark(msgspec.Struct, frozen=True, kw_only=True):
    load: float
    run: int


class BreakingPoint(msgspec.Struct, frozen=True, kw_only=True):
    """With the same settings and workload: the lowest load that missed the SLO, and the highest below it that held."""

    knob: Literal["concurrency", "rate"]
    found_by: str
    held: LoadMark | None
    broke: LoadMark | None


class PastRun(msgspec.Struct, frozen=True, kw_only=True):
    run: int
    date: datetime
    load: str
    settings: Knobs
    verdict: Verdict
    e2e_p99_ms: float | None
    goodput_rps: float | None
    joules_per_request: float | None


class Period(msgspec.Struct, frozen=True, kw_only=True):
    start: datetime
    end: datetime
    runs: list[PastRun]


class Quality(msgspec.Struct, frozen=True, kw_only=True):
    """Agreement with a reference's answers. `tolerance` is a mean KL divergence per token, in nats."""

    verdict: Literal["same", "differs", "inconclusive"]
    tolerance: float
    summary: str
    scope: str


class Candidate(msgspec.Struct, frozen=True, kw_only=True):
    """At its own capacity. The interval of `start_s` is the range of its recent starts."""

    name: str
    outcome: str
    version: str | None
    gpus: int | None
    gpu_model: str | None
    quality: Quality | None
    goodput_rps_per_gpu: Estimate | None
    cost_per_million_tokens: Estimate | None
    joules_per_request: Estimate | None
    start_s: Estimate | None


class Decision(msgspec.Struct, frozen=True, kw_only=True):
    """Of a choice between deployments. The first candidate is the reference."""

    number: int
    currency: str | None
    candidates: list[Candidate]


class KeyFigure(msgspec.Struct, frozen=True, kw_only=True):
    """`text` is as printed. Where `value` is null, `basis` says why."""

    value: float | None
    unit: str
    text: str
    basis: str


class Summary(msgspec.Struct, frozen=True, kw_only=True):
    """For whoever decides. A month has 730 hours, and the cost's unit is its currency, if one was stated."""

    decision: str
    change: str = ""
    proved_load: KeyFigure
    monthly_cost: KeyFigure
    energy_per_request: KeyFigure
    not_tried: list[str]


class Factsheet(msgspec.Struct, frozen=True, kw_only=True):
    """How a model behaves in a deployment. `result` is the run, a study's winner, or a period's latest run.

    That of a choice is its winner's study's, with `choice`. `proved` is a study's trial at the proved load, where that
    is below the winner's. A factsheet that was published without `summary` is never given one.
    """

    format: Literal[1]
    kind: Literal["run", "study", "period"]
    about: str
    made_at: datetime
    made_with: str
    version: int | None = None
    source: Source
    verdict: Verdict
    headline: str
    remarks: list[str]
    subject: Subject
    result: Measurement
    before: Measurement | None = None
    period: Period | None = None
    breaking_point: BreakingPoint | None
    method: list[str]
    not_measured: list[str]
    command: str | None
    quality: Quality | None = None
    choice: Decision | None = None
    summary: Summary | None = None
    proved: Measurement | None = None

    @property
    def on_front(self) -> Measurement:
        """What the first page describes: the load to plan on."""
        return self.proved or self.result

    def with_text_changed(self, change: Callable[[str], str]) -> "Factsheet":
        """Applies `change` to all that a person or a server may have written."""

        def changed(value: Any) -> Any:
            if isinstance(value, dict):
                return {name: each if name in _OUR_OWN_WORDS else changed(each) for name, each in value.items()}
            if isinstance(value, list | tuple):
                return [changed(each) for each in value]
            return change(value) if isinstance(value, str) else value

        content = msgspec.to_builtins(self, builtin_types=[datetime])
        return msgspec.convert(changed(content) | {"kind": self.kind}, Factsheet)


def write_factsheet(sheet: Factsheet) -> str:
    return msgspec.json.format(msgspec.json.encode(sheet)).decode() + "\n"


def read_factsheet(text: str) -> Factsheet:
    if (found := msgspec.json.decode(text)["format"]) > FACTSHEET_FORMAT:
        raise BadInput(f"This factsheet is in format {found}, from a newer tailtuner. Upgrade to read it.")
    return msgspec.json.decode(text, type=Factsheet)


def json_schema() -> dict[str, Any]:
    dialect = {"$schema": "https://json-schema.org/draft/2020-12/schema"}
    return dialect | {"title": f"tailtuner AI factsheet, format {FACTSHEET_FORMAT}"} | msgspec.json.schema(Factsheet)
