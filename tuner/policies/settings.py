"""Which policies are on, and how each is set. The defaults send every request at once to the least loaded replica."""

from typing import Literal

import msgspec

from benchmarks.errors import BadInput
from benchmarks.ranges import check_ranges
from benchmarks.slo import Slo
from benchmarks.units import DAY_S

LENGTHS = ("true", "predicted")

_RANGES = {
    "limit": (1, 10**7),
    "rate_limit_rps": (0.001, 10**6),
    "max_queue_s": (0, DAY_S),
    "deadline_s": (0.001, DAY_S),
    "overtake_s": (0, DAY_S),
    "hedge_after_s": (0, DAY_S),
    "hedge_budget": (0, 1),
    "retries": (0, 10),
    "retry_after_s": (0.001, DAY_S),
    "retry_backoff_s": (0, 60),
    "retry_budget": (0, 10),
    "breaker_failures": (1, 10_000),
    "breaker_open_s": (0.001, 3600),
    "degrade_above": (1, 10**7),
    "degrade_to_tokens": (1, 10**7),
    "prediction_error": (0, 5),
    "bins": (1, 256),
    "batch_wait_s": (0, DAY_S),
    "straggler_factor": (1, 100),
}


class Policies(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    router: Literal["round-robin", "least-loaded", "latency"] = "least-loaded"
    spill: bool = False  # To the fallback pool, when the main one is at its limit or its breakers are open.

    limit: int | None = None  # Requests in flight over the whole main pool. The rest queue.
    adaptive_limit: bool = False  # The limit follows the SLO, up to `limit` if there is one.
    rate_limit_rps: float | None = None
    max_queue_s: float | None = None  # A request that would wait longer for a place is shed.

    queue: Literal["first-come", "priority", "shortest-first"] = "first-come"
    priorities: dict[str, int] = {}  # By cohort. Lower goes first, and the default is 0.
    overtake_s: float = 10.0  # Shortest-first lets no request overtake one that came this much earlier.
    deadline_s: float | None = None  # A request with no first token by then is dropped.

    hedge: bool = False
    hedge_after_s: float | None = None  # None: when few enough recent first tokens took longer.
    hedge_budget: float = 0.05  # Hedges for each request.
    retries: int = 0
    retry_after_s: float | None = None  # An attempt with no first token by then has failed.
    retry_backoff_s: float = 0.05
    retry_budget: float | None = None  # Retries for each request; None for no bound.
    breaker_failures: int | None = None  # In a row, which take a replica out.
    breaker_open_s: float = 5.0

    degrade_above: int | None = None  # Requests in flight or queued, from which on new ones are degraded...
    degrade_to_tokens: int | None = None  # ...to this many output tokens, or without it to the fallback pool's model.

    lengths: Literal["true", "predicted"] = "true"  # What shortest-first and the bins go by.
    prediction_error: float | None = None  # The spread of a predictor's log error. None: predict from the prompt.
    bins: int = 1
    adaptive_bins: bool = False  # `bins` is then the most.
    reserve_replicas: bool = False  # For each bin. Under continuous batching, that is all that bins do.
    adaptive_batch: bool = False
    batch_wait_s: float = 0.0  # How long an idle replica waits for a static batch to fill.
    straggler_factor: float | None = None  # A static batch is cut at this many times its expected length.

    @property
    def uses_lengths(self) -> bool:
        return self.bins > 1 or self.queue == "shortest-first" or self.straggler_factor is not None

    @property
    def uses_fallback(self) -> bool:
        return bool(self.spill or (self.degrade_above and not self.degrade_to_tokens))

    def check(self, slo: Slo) -> None:
        check_ranges(self, _RANGES, prefix="policies.")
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
