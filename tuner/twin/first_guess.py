"""An engine's costs, read from the overlaps in its records in milliseconds, with no replay."""

from collections.abc import Sequence
from functools import partial

import numpy as np
from scipy.optimize import nnls

from benchmarks.records import Floats
from tuner.engine.profiles import NO_KV_LIMIT, EngineSettings, Profile, tokens_per_step
from tuner.twin.optimiser import FreeField
from tuner.twin.replay import COSTS
from tuner.twin.stretch import Stretch

_SAME_MOMENT_S = 1e-5

_PREFILL = COSTS.index("prefill_token_s")
_USUAL_SHARES = np.array([1, 0.01, 0.004, 5e-6, 0.004])  # Of a step's fixed cost, as on a GPU with an 8B model.
_USUAL_ACCEPTANCE = 0.5
_LEAST_STEP_SHARE = 1e-3
_OFTEN_QUEUED = 0.4
_REWEIGHTINGS = 4


class Overlaps:
    """Who was decoding beside whom, taking each reply to be written at an even pace.

    Its arrays have a value for each scored request.
    """

    def __init__(self, stretch: Stretch, *, prefix_is_cached: bool) -> None:
        timings, scored = stretch.measured, stretch.scored
        all_sent_s, self._first_s, self._ended_s = (
            each - timings.sent_s[0] for each in (timings.sent_s, timings.first_s, timings.ended_s)
        )
        sent_s, first_s, ended_s = all_sent_s[scored], self._first_s[scored], self._ended_s[scored]
        shared = stretch.traffic.prefix_tokens * prefix_is_cached
        prompts, later = stretch.prompt_tokens.astype(float), stretch.output_tokens - 1.0
        own, ones = np.maximum(prompts - shared, 1), np.ones(len(prompts))
        computed = np.maximum(prompts - np.maximum(stretch.cached_tokens * prefix_is_cached, shared), 1)
        pace = later / np.maximum(self._ended_s - self._first_s, _SAME_MOMENT_S)

        def during_reply(rate: Floats) -> Floats:
            return self._integral(rate, ended_s) - self._integral(rate, first_s)

        self.longest_tokens = int((stretch.prompt_tokens + stretch.output_tokens).max())
        self.ttft_s, self.decode_s = first_s - sent_s, ended_s - first_s
        self.computed_tokens, self.later_tokens = computed[scored], later[scored]
        # At its first token no older request is still set aside, so the engine then holds all that seem to decode.
        self.batch = self._held(ones, first_s)
        self.kv_tokens = shared + self._held(own - pace * self._first_s, first_s) + self._held(pace, first_s) * first_s
        self.in_flight = _total(all_sent_s, ones, sent_s) - _total(self._ended_s, ones, sent_s)
        self.tokens_decoded, self.tokens_attended = during_reply(pace), during_reply(pace * (prompts + later / 2))
        self.mean_batch = np.maximum(during_reply(ones) / np.maximum(self.decode_s, _SAME_MOMENT_S), 1)
        prefilled_by = partial(_total, self._first_s, computed)
        self.prefilled_while_waiting = prefilled_by(first_s + _SAME_MOMENT_S) - prefilled_by(sent_s)
        self.tokens_prefilled = prefilled_by(ended_s + _SAME_MOMENT_S) - prefilled_by(first_s + _SAME_MOMENT_S)

    def _held(self, amounts: Floats, times_s: Floats) -> Floats:
        """The sum over the requests that are decoding at each time."""
        return _total(self._first_s, amounts, times_s + _SAME_MOMENT_S) - _total(
            self._ended_s, amounts, times_s - _SAME_MOMENT_S
        )

    def _integral(self, rate: Floats, times_s: Floats) -> Floats:
        """What all requests have done by each time, each going at its rate while it decodes."""
        begun, ended = (
            _total(edge_s, rate, times_s) * times_s - _total(edge_s, rate * edge_s, times_s)
            for edge_s in (self._first_s, self._ended_s)
        )
        return begun - ended


class FirstGuess:
    """A reply's decode time is linear in the costs, given what else was in its steps."""

    def __init__(self, stretches: Sequence[Stretch], settings: Sequence[EngineSettings]) -> None:
        self._settings = settings
        self.overlaps = [
            Overlaps(stretch, prefix_is_cached=its.prefix_caching)
            for stretch, its in zip(stretches, settings, strict=True)
        ]
        self.speculates = any(each.spec_width for each in settings)
        self._shown_acceptance = _acceptance_in_metrics(stretches, settings)
        self._acceptance = self._shown_acceptance
        if self._acceptance is None:
            self._acceptance = _USUAL_ACCEPTANCE * self.speculates
        terms = np.concatenate(
            [_terms(each, its.spec_width, self._acceptance) for each, its in zip(self.overlaps, settings, strict=True)]
        )
        decode_s, self._ttft_s = self._all("decode_s"), self._all("ttft_s")
        decoded = (decode_s > 0) & (terms[:, 0] > 0)
        if decoded.any():
            self._terms, self._decode_s = terms[decoded], decode_s[decoded]
        else:  # Then a first token is all that shows a step.
            self._terms, self._decode_s = np.eye(1, len(COSTS)), self._ttft_s.min(keepdims=True)
        self._usual_step_s = float(np.median(self._decode_s / self._terms[:, 0]))
        # No prompt is read faster than its first token comes, which also holds where replies saw no prefill.
        self._slowest_prefill_s = float(np.percentile(self._ttft_s / self._all("computed_tokens"), 5))

    def profile(self) -> Profile:
        rows = self._terms / self._decode_s[:, None]
        if all(np.mean(each.in_flight > 1.2 * each.batch + 2) > _OFTEN_QUEUED for each in self.overlaps):
            # A full server reads prompts at one pace, which hides their cost.
            rows = np.r_[rows, self._first_token_rows()]
        costs = _solve(rows, usual=_USUAL_SHARES * self._usual_step_s)
        costs[0] = max(costs[0], _LEAST_STEP_SHARE * self._usual_step_s)
        costs[_PREFILL] = min(costs[_PREFILL], self._slowest_prefill_s)
        return Profile(
            **dict(zip(COSTS, costs.tolist(), strict=True)),
            acceptance=self._acceptance or 0.0,
            kv_tokens=NO_KV_LIMIT,
            weights_share=min(0.3, *(each.gpu_memory_utilization / 2 for each in self._settings)),
            context_tokens=1,
        )

    def fullest_cache(self, profile: Profile) -> float:
        """The `kv_tokens` that the runs would just have filled."""
        return max(
            max(float(np.percentile(each.kv_tokens, 98)), each.longest_tokens)
            * profile.kv_tokens
            / its.kv_tokens(profile)
            for each, its in zip(self.overlaps, self._settings, strict=True)
        )

    def free_fields(self) -> list[FreeField]:
        step_s, means = self._usual_step_s, self._terms.sum(axis=0) / self._terms[:, 0].sum()
        units = step_s / np.maximum(means, np.minimum(1, 0.01 / _USUAL_SHARES))
        units[_PREFILL] = min(units[_PREFILL], 2 * self._slowest_prefill_s)
        reaches = 1 / np.maximum((self._terms / self._terms[:, :1] * units / step_s).std(axis=0), 0.2)
        reaches[_PREFILL] = 2  # TTFT tells it from the others.
        free = [FreeField("step_s", step_s, lowest=_LEAST_STEP_SHARE * step_s)]
        for place in range(1, len(COSTS) - (not self.speculates)):
            free.append(
                FreeField(COSTS[place], units[place], displaces_s=units[place] * means[place], reach=reaches[place])
            )
        free.append(
            FreeField("overhead_s", 2 * float(np.percentile(self._ttft_s, 1)), highest=float(np.median(self._ttft_s)))
        )
        if self.speculates and self._shown_acceptance is None:
            free.append(FreeField("acceptance", 1.0, highest=0.95))
        return free

    def _first_token_rows(self) -> Floats:
        """Those that did not queue for a slot waited about two steps, and for the prompts that were read meanwhile."""
        prefilled = np.maximum(self._all("prefilled_while_waiting"), 1)
        paces_s = self._ttft_s / prefilled
        prompt = (paces_s < 1.5 * np.percentile(paces_s, 2)) & (self._ttft_s > 3 * self._usual_step_s)
        rows = np.zeros((prompt.sum(), len(COSTS)))
        rows[:, _PREFILL] = prefilled[prompt] / (self._ttft_s[prompt] - 2 * self._usual_step_s)
        return rows

    def _all(self, name: str) -> Floats:
        return np.concatenate([getattr(each, name) for each in self.overlaps])


def _terms(overlaps: Overlaps, width: int, acceptance: float) -> Floats:
    """For each request, what its steps held in all, in the order of COSTS."""
    gain = tokens_per_step(acceptance, width)
    sequences = overlaps.tokens_decoded / gain
    columns = overlaps.later_tokens / gain, sequences, overlaps.tokens_prefilled, overlaps.tokens_attended / gain
    return np.column_stack([*columns, sequences * width])


def _solve(rows: Floats, *, usual: Floats) -> Floats:
    """Non-negative least squares for rows that should each come to 1. It discounts outliers, such as preempted replies.

    Where the terms cannot be told apart, the costs lean towards `usual`.
    """
    rows = rows * usual
    weights, lean = np.ones(len(rows)), 1e-3 * np.sqrt(len(rows)) * np.eye(len(usual))
    for _ in range(_REWEIGHTINGS):
        shares: Floats = nnls(np.r_[rows * weights[:, None], lean], np.r_[weights, lean.diagonal()])[0]
        errors = np.abs(rows @ shares - 1)
        weights = 1 / np.sqrt(1 + (errors / (2 * np.median(errors) + 1e-4)) ** 2)
    return shares * usual


def _acceptance_in_metrics(stretches: Sequence[Stretch], settings: Sequence[EngineSettings]) -> float | None:
    """A server shows the share of all drafts that were accepted, which falls with the width."""
    grid, found = np.linspace(0, 0.99, 100), []
    for stretch, its in zip(stretches, settings, strict=True):
        share, width = stretch.server_metrics.get("spec_acceptance"), its.spec_width
        if share is not None and width:
            found.append(np.interp(1 + share * width, [tokens_per_step(each, width) for each in grid], grid))
    return float(np.mean(found)) if found else None


def _total(moments_s: Floats, amounts: Floats, times_s: Floats) -> Floats:
    """The sum of the amounts whose moment has come by each time."""
    order = np.argsort(moments_s)
    totals: Floats = np.r_[0, np.cumsum(amounts[order])]
    return totals[np.searchsorted(moments_s[order], times_s, side="right")]
