"""Which policies are on, and how each is set. The defaults send every request at once to the least loaded replica."""

import re
from collections.abc import Iterable
from typing import Annotated, Any, Literal

import msgspec

from benchmarks.engines.base import split_assignment
from benchmarks.engines.knobs import Knob
from benchmarks.errors import BadInput
from benchmarks.options import Option, check_options, options_of
from benchmarks.slo import Slo
from benchmarks.units import DAY_S, parse_duration_s

_ADMISSION, _QUEUEING = "routing and admission", "queueing"
_TAIL, _BINS = "hedging, retries and degrading", "lengths and bins"
_MOST = 10**7


class Policies(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    router: Annotated[
        Literal["round-robin", "least-loaded", "latency", "prefix"],
        Option(group=_ADMISSION, hint="How a replica is chosen. Prefix keeps a session where it is cached."),
    ] = "least-loaded"
    spill: Annotated[
        bool, Option(group=_ADMISSION, hint="To the fallback pool, when the main one is full or its breakers are open.")
    ] = False
    limit: Annotated[
        int | None,
        Option(range=(1, _MOST), group=_ADMISSION, hint="Requests in flight over all replicas. The rest queue."),
    ] = None
    adaptive_limit: Annotated[  # Up to `limit`, if there is one.
        bool, Option(group=_ADMISSION, hint="The limit follows the SLO.")
    ] = False
    rate_limit_rps: Annotated[
        float | None, Option(range=(0.001, 10**6), group=_ADMISSION, hint="Requests above this rate are refused.")
    ] = None
    max_queue_s: Annotated[
        float | None, Option(range=(0, DAY_S), group=_ADMISSION, hint="A request that would queue for longer is shed.")
    ] = None

    queue: Annotated[
        Literal["first-come", "priority", "shortest-first"],
        Option(group=_QUEUEING, hint="Who goes next when the limit has a free place."),
    ] = "first-come"
    priorities: Annotated[  # A cohort that is not named has 0.
        dict[str, int], Option(group=_QUEUEING, hint="By a trace's cohorts, as in chat:0,batch:1. Lower goes first.")
    ] = {}
    overtake_s: Annotated[
        float,
        Option(
            range=(0, DAY_S),
            group=_QUEUEING,
            hint="Shortest-first never overtakes a request that came this much earlier.",
        ),
    ] = 10.0
    deadline_s: Annotated[
        float | None,
        Option(range=(0.001, DAY_S), group=_QUEUEING, hint="A request with no first token by then is dropped."),
    ] = None

    hedge: Annotated[bool, Option(group=_TAIL, hint="A slow request is also sent to a second replica.")] = False
    hedge_after_s: Annotated[
        float | None, Option(range=(0, DAY_S), group=_TAIL, hint="Blank follows recent first tokens.")
    ] = None
    hedge_budget: Annotated[float, Option(range=(0, 1), group=_TAIL, hint="Hedges for each request, at most.")] = 0.05
    retries: Annotated[int, Option(range=(0, 10), group=_TAIL, hint="For a request whose attempt failed.")] = 0
    retry_after_s: Annotated[
        float | None,
        Option(range=(0.001, DAY_S), group=_TAIL, hint="An attempt with no first token by then has failed."),
    ] = None
    retry_backoff_s: Annotated[float, Option(range=(0, 60), group=_TAIL, hint="The wait before the first retry.")] = (
        0.05
    )
    retry_budget: Annotated[
        float | None, Option(range=(0, 10), group=_TAIL, hint="Retries for each request, at most.")
    ] = None
    breaker_failures: Annotated[
        int | None, Option(range=(1, 10_000), group=_TAIL, hint="Failures in a row that take a replica out.")
    ] = None
    breaker_open_s: Annotated[float, Option(range=(0.001, 3600), group=_TAIL, hint="How long it stays out.")] = 5.0
    degrade_above: Annotated[
        int | None,
        Option(
            range=(1, _MOST), group=_TAIL, hint="Requests in flight or queued, from which on new ones are degraded."
        ),
    ] = None
    degrade_to_tokens: Annotated[
        int | None,
        Option(range=(1, _MOST), group=_TAIL, hint="Their longest reply. Blank sends them to the fallback pool."),
    ] = None

    lengths: Annotated[
        Literal["true", "predicted"],
        Option(group=_BINS, hint="What bins and shortest-first go by. No real server knows the true length."),
    ] = "true"
    prediction_error: Annotated[
        float | None,
        Option(
            range=(0, 5), group=_BINS, hint="The spread of a predictor's log error. Blank predicts from the prompt."
        ),
    ] = None
    bins: Annotated[int, Option(range=(1, 256), group=_BINS, hint="Of equal mass, by output length.")] = 1
    adaptive_bins: Annotated[  # `bins` is then the most.
        bool, Option(group=_BINS, hint="The number of bins follows the load.")
    ] = False
    reserve_replicas: Annotated[  # Under continuous batching, that is all that bins do.
        bool, Option(group=_BINS, hint="Each bin has its own replicas.")
    ] = False
    adaptive_batch: Annotated[bool, Option(group=_BINS, hint="Each bin's static batch size follows the SLO.")] = False
    batch_wait_s: Annotated[
        float, Option(range=(0, DAY_S), group=_BINS, hint="How long an idle replica waits for a static batch to fill.")
    ] = 0.0
    straggler_factor: Annotated[
        float | None,
        Option(range=(1, 100), group=_BINS, hint="A static batch is cut at this many times its expected length."),
    ] = None

    @property
    def uses_lengths(self) -> bool:
        return self.bins > 1 or self.queue == "shortest-first" or self.straggler_factor is not None

    @property
    def uses_fallback(self) -> bool:
        return bool(self.spill or (self.degrade_above and not self.degrade_to_tokens))

    def check(self, slo: Slo) -> None:
        check_options(self, prefix="policies.")
        has_limit = self.limit is not None or self.adaptive_limit
        needs = (
            ("queue", self.queue != "first-come", has_limit, "a limit, or nothing ever queues"),
            ("max_queue_s", self.max_queue_s is not None, has_limit, "a limit, or nothing ever queues"),
            ("spill", self.spill, has_limit or self.breaker_failures, "a limit or a breaker, or nothing ever spills"),
            ("queue", self.queue == "priority", self.priorities, "priorities by cohort"),
            ("priorities", self.priorities, self.queue == "priority", 'queue = "priority"'),
            ("adaptive_limit", self.adaptive_limit, slo, "an SLO to hold"),
            ("adaptive_batch", self.adaptive_batch, slo, "an SLO to hold"),
            ("hedge_after_s", self.hedge_after_s is not None, self.hedge, "hedge = true"),
            ("retry_budget", self.retry_budget is not None, self.retries, "retries"),
            ("degrade_to_tokens", self.degrade_to_tokens, self.degrade_above, "degrade_above"),
            ("prediction_error", self.prediction_error is not None, self.lengths != "true", 'lengths = "predicted"'),
            ("adaptive_bins", self.adaptive_bins, self.bins > 1, "more than one bin"),
            ("reserve_replicas", self.reserve_replicas, self.bins > 1, "more than one bin"),
            ("adaptive_bins", self.adaptive_bins, not self.reserve_replicas, "replicas that are not reserved"),
        )
        for name, is_set, is_met, need in needs:
            if is_set and not is_met:
                raise BadInput(f"policies.{name} needs {need}. Set that, or leave it out.", field=f"policies.{name}")


def parse_policy(name: str, text: str) -> Any:
    """Reads a value as people type it; `Policies.check` judges it."""
    if not (option := options_of(Policies).get(name)):
        raise BadInput(f"There is no policy setting called {name!r}. Use one of {', '.join(options_of(Policies))}.")
    if option.choices:
        if (word := text.lower().replace("_", "-")) not in option.choices:
            raise BadInput(f"{text!r} is not a value for {name}. Give one of {', '.join(sorted(option.choices))}.")
        return word
    if option.container is dict:
        return _parse_priorities(text)
    if option.type is bool:
        return Knob(name=name, kind="switch").parse(text)
    if option.is_duration:
        return parse_duration_s(text)
    return Knob(name=name, kind="int" if option.type is int else "float", low=0).parse(text)


def parse_policies(assignments: Iterable[str]) -> Policies:
    pairs = (split_assignment(text, example="limit=64") for text in assignments)
    return msgspec.convert({name: parse_policy(name, text) for name, text in pairs}, Policies)


def parse_gateway_policies(assignments: Iterable[str]) -> dict[str, Any]:
    """Unlike a simulation, a gateway has some policies on by default, so any can be set to off."""
    pairs = (split_assignment(text, example="limit=64") for text in assignments)
    return {
        name: False if text.lower() == "off" and name in options_of(Policies) else parse_policy(name, text)
        for name, text in pairs
    }


def format_setting(value: object) -> str:
    """As `parse_policy` and a knob read it."""
    if isinstance(value, dict):
        return ",".join(f"{cohort}:{rank}" for cohort, rank in value.items())
    if isinstance(value, bool):
        return "on" if value else "off"
    return f"{value:.12g}" if isinstance(value, float) else str(value)


def _parse_priorities(text: str) -> dict[str, int]:
    matches = [re.fullmatch(r"\s*(.+?)\s*[:=]\s*(-?\d{1,9})\s*", part) for part in text.split(",")]
    if not all(matches):
        raise BadInput(f"{text!r} is not a value for priorities. Write it like chat:0,batch:1; lower goes first.")
    return {match[1]: int(match[2]) for match in matches if match}
