"""Which policies are on, and how each is set. The defaults send every request at once to the least loaded replica."""

import re
from collections.abc import Iterable
from functools import partial
from typing import Any, Literal

import msgspec

from benchmarks.engines.base import split_assignment
from benchmarks.engines.knobs import Knob
from benchmarks.errors import BadInput
from benchmarks.options import Options, check_options, option, options_of
from benchmarks.slo import Slo
from benchmarks.units import DAY_S, parse_duration_s

_admission, _queueing = partial(option, group="routing and admission"), partial(option, group="queueing")
_tail, _bins = partial(option, group="hedging, retries and degrading"), partial(option, group="lengths and bins")
_MOST = 10**7


class Policies(Options, frozen=True, kw_only=True, forbid_unknown_fields=True):
    router: Literal["round-robin", "least-loaded", "latency", "prefix"] = _admission(
        "least-loaded", hint="How a replica is chosen. Prefix keeps a session where it is cached."
    )
    spill: bool = _admission(False, hint="To the fallback pool, when the main one is full or its breakers are open.")
    limit: int | None = _admission(range=(1, _MOST), hint="Requests in flight over all replicas. The rest queue.")
    # Up to `limit`, if there is one.
    adaptive_limit: bool = _admission(False, hint="The limit follows the SLO.")
    rate_limit_rps: float | None = _admission(range=(0.001, 10**6), hint="Requests above this rate are refused.")
    max_queue_s: float | None = _admission(range=(0, DAY_S), hint="A request that would queue for longer is shed.")

    queue: Literal["first-come", "priority", "shortest-first"] = _queueing(
        "first-come", hint="Who goes next when the limit has a free place."
    )
    # A cohort that is not named has 0.
    priorities: dict[str, int] = _queueing({}, hint="By a trace's cohorts, as in chat:0,batch:1. Lower goes first.")
    overtake_s: float = _queueing(
        10.0, range=(0, DAY_S), hint="Shortest-first never overtakes a request that came this much earlier."
    )
    deadline_s: float | None = _queueing(range=(0.001, DAY_S), hint="A request with no first token by then is dropped.")

    hedge: bool = _tail(False, hint="A slow request is also sent to a second replica.")
    hedge_after_s: float | None = _tail(range=(0, DAY_S), hint="Blank follows recent first tokens.")
    hedge_budget: float = _tail(0.05, range=(0, 1), hint="Hedges for each request, at most.")
    retries: int = _tail(0, range=(0, 10), hint="For a request whose attempt failed.")
    retry_after_s: float | None = _tail(range=(0.001, DAY_S), hint="An attempt with no first token by then has failed.")
    retry_backoff_s: float = _tail(0.05, range=(0, 60), hint="The wait before the first retry.")
    retry_budget: float | None = _tail(range=(0, 10), hint="Retries for each request, at most.")
    breaker_failures: int | None = _tail(range=(1, 10_000), hint="Failures in a row that take a replica out.")
    breaker_open_s: float = _tail(5.0, range=(0.001, 3600), hint="How long it stays out.")
    degrade_above: int | None = _tail(
        range=(1, _MOST), hint="Requests in flight or queued, from which on new ones are degraded."
    )
    degrade_to_tokens: int | None = _tail(
        range=(1, _MOST), hint="Their longest reply. Blank sends them to the fallback pool."
    )

    lengths: Literal["true", "predicted"] = _bins(
        "true", hint="What bins and shortest-first go by. No real server knows the true length."
    )
    prediction_error: float | None = _bins(
        range=(0, 5), hint="The spread of a predictor's log error. Blank predicts from the prompt."
    )
    bins: int = _bins(1, range=(1, 256), hint="Of equal mass, by output length.")
    # `bins` is then the most.
    adaptive_bins: bool = _bins(False, hint="The number of bins follows the load.")
    # Under continuous batching, that is all that bins do.
    reserve_replicas: bool = _bins(False, hint="Each bin has its own replicas.")
    adaptive_batch: bool = _bins(False, hint="Each bin's static batch size follows the SLO.")
    batch_wait_s: float = _bins(
        0.0, range=(0, DAY_S), hint="How long an idle replica waits for a static batch to fill."
    )
    straggler_factor: float | None = _bins(
        range=(1, 100), hint="A static batch is cut at this many times its expected length."
    )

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
