"""What the records alone show of the engine: who was decoding beside whom."""

import numpy as np

from benchmarks.records import Floats
from tuner.twin.stretch import Stretch

_SAME_MOMENT_S = 1e-5


class Overlaps:
    """Takes each reply to be written at an even pace. Its arrays have a value for each scored request."""

    def __init__(self, stretch: Stretch, *, prefix_is_cached: bool) -> None:
        timings, scored = stretch.measured, stretch.scored
        self._first_s, self._ended_s = (each - timings.sent_s[0] for each in (timings.first_s, timings.ended_s))
        sent_s, first_s, ended_s = (
            timings.sent_s[scored] - timings.sent_s[0],
            self._first_s[scored],
            self._ended_s[scored],
        )
        shared = stretch.traffic.prefix_tokens * prefix_is_cached
        prompts, later = stretch.prompt_tokens.astype(float), stretch.output_tokens - 1.0
        own = np.maximum(prompts - shared, 1)
        pace = later / np.maximum(self._ended_s - self._first_s, _SAME_MOMENT_S)

        def during_reply(rate: Floats) -> Floats:
            return self._integral(rate, ended_s) - self._integral(rate, first_s)

        self.longest_tokens = int((stretch.prompt_tokens + stretch.output_tokens).max())
        self.ttft_s, self.decode_s = first_s - sent_s, ended_s - first_s
        self.own_prompt_tokens, self.later_tokens = own[scored], later[scored]
        # At its first token no older request is still set aside, so the engine then holds all that seem to decode.
        self.batch = self._held(np.ones(len(own)), first_s)
        self.kv_tokens = shared + self._held(own - pace * self._first_s, first_s) + self._held(pace, first_s) * first_s
        self.in_flight = _total(timings.sent_s - timings.sent_s[0], np.ones(len(own)), sent_s) - _total(
            self._ended_s, np.ones(len(own)), sent_s
        )
        self.tokens_decoded, self.tokens_attended = during_reply(pace), during_reply(pace * (prompts + later / 2))
        self.mean_batch = np.maximum(during_reply(np.ones(len(own))) / np.maximum(self.decode_s, _SAME_MOMENT_S), 1)
        self.prefilled_while_waiting = _total(self._first_s, own, first_s + _SAME_MOMENT_S) - _total(
            self._first_s, own, sent_s
        )
        self.tokens_prefilled = _total(self._first_s, own, ended_s + _SAME_MOMENT_S) - _total(
            self._first_s, own, first_s + _SAME_MOMENT_S
        )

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


def _total(moments_s: Floats, amounts: Floats, times_s: Floats) -> Floats:
    """The sum of the amounts whose moment has come by each time."""
    order = np.argsort(moments_s)
    totals: Floats = np.r_[0, np.cumsum(amounts[order])]
    return totals[np.searchsorted(moments_s[order], times_s, side="right")]
