"""Service-level objectives, and the text that names them."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

from benchmarks.errors import BadInput
from benchmarks.units import parse_duration_s, parse_number

METRIC_LABELS = {"ttft": "TTFT", "tpot": "TPOT", "e2e": "e2e", "e2e_per_token": "e2e per token"}
METRIC_LABELS |= {"itl": "ITL", "max_itl": "longest gap"}
POOLED = "itl"  # It counts gaps. Every other metric has one value for each request.
GAP_METRICS = ("itl", "max_itl")

# The latency limits of MLPerf Inference, for Llama 3.1 8B and Llama 2 70B.
PRESETS = {
    "mlperf-8b-interactive": "ttft:p99<=500ms\ntpot:p99<=30ms",
    "mlperf-8b-server": "ttft:p99<=2s\ntpot:p99<=100ms",
    "mlperf-70b-interactive": "ttft:p99<=450ms\ntpot:p99<=40ms",
    "mlperf-70b-server": "ttft:p99<=2s\ntpot:p99<=200ms",
}

_SPEC = re.compile(
    r"(?P<metric>\w+):p(?P<percentile>\d+(\.\d+)?)(<=|≤|<)(?P<limit>[^@]+)(@(?P<fewest>\d*)\.\.(?P<most>\d*))?"
)
_NO_UNIT = re.compile(r"(<=?|≤|>|above)\s*[\d.]+(?![ \t]*[\d.smh])", re.IGNORECASE)
# Above these, a limit with no unit may well be meant as milliseconds, and as seconds it would always be met.
_MOST_WITH_NO_UNIT_S = {"tpot": 2, "itl": 2, "e2e_per_token": 2, "ttft": 10, "max_itl": 10, "e2e": 60}
_EXAMPLE = "Write METRIC:pNN<=LIMIT, such as e2e:p99<=1.2s, or ttft:p95<=300ms@1..256 for replies of 1 to 256 tokens."


@dataclass(frozen=True, slots=True, kw_only=True)
class Objective:
    metric: str
    percentile: float
    limit_s: float
    min_output_tokens: int | None = None
    max_output_tokens: int | None = None

    @property
    def unit(self) -> str:
        """What it counts."""
        return "gaps" if self.metric == POOLED else "requests"

    @property
    def allowed_share(self) -> float:
        """The share of requests, or of gaps, that may be late or fail."""
        return round(1 - self.percentile / 100, 9)

    @property
    def output_range(self) -> str:
        if self.min_output_tokens is None and self.max_output_tokens is None:
            return ""
        return f"{self.min_output_tokens or ''}..{self.max_output_tokens or ''}"

    @property
    def label(self) -> str:
        scope = f" ({self.output_range} output tokens)" if self.output_range else ""
        return f"p{self.percentile:g} {METRIC_LABELS[self.metric]}{scope}"

    def __str__(self) -> str:
        limit = f"{self.limit_s:.9g}s" if self.limit_s >= 1 else f"{self.limit_s * 1000:.9g}ms"
        scope = f"@{self.output_range}" if self.output_range else ""
        return f"{self.metric}:p{self.percentile:g}<={limit}{scope}"


Slo = tuple[Objective, ...]


def parse_slo(specs: Iterable[str]) -> Slo:
    """Each spec holds one objective or preset, or several separated by commas or lines."""
    parts = (part.strip() for spec in specs for part in re.split(r"[,;\n]", spec))
    texts = (text for part in parts for text in PRESETS.get(part.lower(), part).splitlines())
    return tuple(dict.fromkeys(map(_parse_objective, texts)))


def with_units(text: str) -> str:
    """Of objectives or an alert rule in a user's file, where format 1 reads any limit with no unit as seconds."""
    return _NO_UNIT.sub(r"\g<0>s", text)


def _parse_objective(text: str) -> Objective:
    match = _SPEC.fullmatch("".join(text.lower().split()))
    if not match:
        raise BadInput(f"{text!r} is not an objective. {_EXAMPLE} Or name a preset: {', '.join(PRESETS)}.")
    if match["metric"] not in METRIC_LABELS:
        raise BadInput(f"{text!r} names no metric that is measured. Use one of: {', '.join(METRIC_LABELS)}.")
    objective = Objective(
        metric=match["metric"],
        percentile=float(match["percentile"]),
        limit_s=parse_duration_s(match["limit"]),
        min_output_tokens=int(match["fewest"]) if match["fewest"] else None,
        max_output_tokens=int(match["most"]) if match["most"] else None,
    )
    if parse_number(limit := match["limit"]) > _MOST_WITH_NO_UNIT_S[objective.metric]:
        raise BadInput(f"The limit of {objective.label} has no unit. Write {limit}ms or {limit}s.")
    if not 1 <= objective.percentile <= 99.999:
        raise BadInput(f"{text!r} asks for a percentile that no sample can show. Use one from p1 to p99.999.")
    if objective.limit_s < 0.0001:
        raise BadInput(f"{text!r} has a limit that nothing can meet. Give one of 0.1ms or more.")
    if objective.max_output_tokens is not None and objective.max_output_tokens < (objective.min_output_tokens or 1):
        raise BadInput(f"{text!r} has an empty range of output lengths. Put the smaller number first.")
    return objective
