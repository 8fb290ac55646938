"""What a probe's report suggests about each engine knob. It uses only what a real server shows."""

import math
from dataclasses import asdict
from typing import Any, NamedTuple

from benchmarks.engines.knobs import Knobs
from benchmarks.engines.parallelism import PARALLEL_KNOBS
from benchmarks.slo import GAP_METRICS
from tuner.engine.profiles import EngineSettings
from tuner.trials import Trial

# Where neither the command nor the server says, vLLM's defaults are the best guess.
_DEFAULTS: Knobs = asdict(EngineSettings())
_SLOW_BATCH = 0.8  # The share of a limit that decoding alone takes.
_LONG_REPLY = 1.4  # Times the mean.
_USES_MEMORY = {"max_num_seqs": 1.0, "max_num_batched_tokens": 0.9, "spec_width": 0.8}


class Hint(NamedTuple):
    priority: float  # From 0 to about 1: how likely a move this way is to pay.
    aim: float | None  # Where to move to; None for the end of the range.
    reason: str


class Evidence:
    def __init__(self, trial: Trial, knobs: Knobs) -> None:
        """`knobs` are those in force, as far as they are known."""
        report = trial.report  # Empty when the server died, which leaves only the knobs to go by.
        self.knobs = _DEFAULTS | knobs
        self.has_died, self.remedy = trial.failed, trial.outcome.remedy
        metrics = report.get("server_metrics") or {}
        # The knobs limit each of a server's engines, so the busiest one's figures replace the server's.
        self._metrics = metrics | {
            key.removeprefix("engine_"): metrics[key] for key in metrics if key.startswith("engine_")
        }
        prompts, outputs = report.get("prompt_tokens", 0), report.get("output_tokens", 0)
        self._prompt_tokens = prompts / report["requests"]["ok"] if outputs else 0.0
        self._prefill_share = prompts / max(prompts + 20 * outputs, 1)
        slo_ratios: list[tuple[float, str]] = [
            ((each["value_ms"] or 0) / each["limit_ms"], each["metric"]) for each in report.get("objectives", ())
        ]
        self._tightest_ratio, self._tightest = max(slo_ratios or [(0.0, "e2e")])
        mean_s = (report.get("e2e_ms") or {"mean": 0})["mean"] / 1000
        self._in_flight = trial.proposal.load.concurrency or 1.5 * (report.get("throughput_rps") or 0) * mean_s
        self._is_open = trial.proposal.load.rate_rps is not None
        self._decoding_slo_ratio = _decoding_slo_ratio(report)

    @property
    def is_short_of_cache(self) -> bool:
        return bool(self._metrics.get("preemptions")) or (self._metrics.get("kv_usage_max") or 0) > 0.93

    @property
    def batch_is_capped(self) -> bool:
        batch = self._metrics.get("running_max") or self._in_flight
        return bool(batch >= 0.85 * self._number("max_num_seqs"))

    def hint(self, name: str, direction: int) -> Hint:
        up = direction > 0
        if self.remedy and name in (*_USES_MEMORY, "gpu_memory_utilization", "prefix_caching"):
            return self._for_memory(name, direction)
        if self.has_died and name in _USES_MEMORY:
            return Hint(
                0.06 if up else _USES_MEMORY[name],
                self._number(name) / 4,
                "the server failed, perhaps for lack of memory",
            )
        if name == "max_num_seqs":
            return self._more_sequences() if up else self._fewer_sequences()
        if name == "max_num_batched_tokens":
            return self._token_budget(up)
        if name == "spec_width":
            return self._speculation(up)
        if name == "prefix_caching":
            return (
                Hint(0.7, None, "prompts may share a prefix")
                if up
                else Hint(0.06, None, "the prefix cache may cost more than it saves")
            )
        if name == "gpu_memory_utilization":
            if up and self.is_short_of_cache:
                return Hint(0.95, None, "the KV cache was full")
            return Hint(0.3 if up and not self._metrics else 0.06 * up, None, "the size of the KV cache may matter")
        if name in PARALLEL_KNOBS:
            return Hint(0.9, None, "the number of GPUs changes both speed and price")
        if name == "spec_method" and not self._number("spec_width"):
            return Hint(0.0, None, "")
        return Hint(0.55, None, "only a trial can show its effect")

    def _number(self, name: str) -> float:
        return float(self.knobs[name])

    def _for_memory(self, name: str, direction: int) -> Hint:
        if self.remedy.get(name) != direction:
            return Hint(0.0, None, "")
        factor = 0.25 if name in _USES_MEMORY else 1.05 if direction > 0 else 0.8
        priority = 1 - 0.1 * list(self.remedy).index(name)
        return Hint(priority, factor * self._number(name), "the server's log shows a lack of memory")

    def _more_sequences(self) -> Hint:
        if self._is_open and self._decoding_slo_ratio > _SLOW_BATCH:
            return Hint(0.06, 1.5 * self._number("max_num_seqs"), "a larger batch may help, though this one was slow")
        if self.batch_is_capped:
            return Hint(1.0, max(64.0, 4 * self._number("max_num_seqs")), "the batch was at its limit")
        return Hint(
            0.06, 2 * self._number("max_num_seqs"), "the batch was not at its limit, but a larger one may still help"
        )

    def _fewer_sequences(self) -> Hint:
        batch = self._metrics.get("running_max") or min(self._in_flight, self._number("max_num_seqs"))
        if self._metrics.get("preemptions"):
            return Hint(0.4, 0.9 * (self._metrics.get("running_mean") or batch), "requests were preempted")
        if self._is_open and self._decoding_slo_ratio > 1:
            aim = 2 ** math.floor(math.log2(max(0.9 * batch, 1)))  # Engines pad batches to round sizes.
            return Hint(0.65, aim, "a burst can fill a batch so large that all its requests are late")
        if self._tightest in ("tpot", "itl"):
            return Hint(0.3, 0.75 * batch, "a smaller batch gives each reply its tokens faster")
        return Hint(
            0.15,
            max(1.2 * batch, 1) if not self.batch_is_capped else batch / 2,
            "a lower limit on the batch may be faster",
        )

    def _token_budget(self, up: bool) -> Hint:
        budget = self._number("max_num_batched_tokens")
        decoding = min(self._in_flight, self._number("max_num_seqs")) * (1 + self._number("spec_width"))
        if self._tightest in GAP_METRICS:  # A step's prefill is a gap for every stream.
            if up:
                return Hint(0.06, 2 * budget, "more prompts could be read in one step, though replies would stall")
            aim = max(min(budget, 2 * self._prompt_tokens) / 4 / max(self._tightest_ratio, 1), 2 * decoding)
            return Hint(1.0, aim, "reading a long prompt in one step stalls every reply")
        if not up:
            if self._tightest == "tpot" and self._prompt_tokens > budget / 16:
                return Hint(0.75, max(budget / 6, 2 * decoding), "reading long prompts in one step slows every reply")
            return Hint(
                0.1 + 0.4 * self._prefill_share,
                max(budget / 4, 2 * decoding),
                "reading prompts in smaller chunks makes replies smoother",
            )
        if self._prompt_tokens + decoding > budget / 2:
            aim = max(4 * budget, 3 * (self._prompt_tokens + decoding))
            return Hint(
                0.35 if self._tightest == "tpot" else 0.85 if self._prompt_tokens > 3 * budget else 0.7,
                aim,
                "prompts barely fit in one step's token budget",
            )
        return Hint(0.1 + 0.4 * self._prefill_share, 4 * budget, "more prompts could be read in one step")

    def _speculation(self, up: bool) -> Hint:
        width, accepted = self._number("spec_width"), self._metrics.get("spec_acceptance")
        if not width:
            return Hint(0.75, 3, "speculation has not been tried")
        if accepted is None:
            return (
                Hint(0.4, 2 * width, "drafting more tokens may pay")
                if up
                else Hint(0.9, 0, "draft tokens may be going to waste")
            )
        reason = f"{accepted:.0%} of draft tokens were accepted"
        if up:
            return Hint(0.7 if accepted > 0.6 else 0.3 if accepted > 0.45 else 0.06, 2 * width, reason)
        gained = accepted * width  # Extra tokens a step.
        return Hint(
            1.1 if accepted < 0.2 else 0.9 if accepted < 0.45 else 0.4,
            0 if gained < 0.9 else min(round(1.5 * gained), width // 2),
            reason,
        )


def _decoding_slo_ratio(report: dict[str, Any]) -> float:
    """The share of its limit that a long reply takes when the batch is at its slowest, with no wait before it."""
    if not report.get("tpot_ms"):
        return 0.0
    tpot_ms, tokens = report["tpot_ms"]["p95"], _LONG_REPLY * report["output_tokens"] / report["requests"]["ok"]
    taken_ms = {"e2e": tpot_ms * tokens, "tpot": tpot_ms, "e2e_per_token": tpot_ms, "itl": tpot_ms}
    return float(max((taken_ms.get(each["metric"], 0) / each["limit_ms"] for each in report["objectives"]), default=0))
