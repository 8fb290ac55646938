"""What one trial's records show of the engine's steps. Each chunk of a reply is a step, so no reply need have ended."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from benchmarks.engines.knobs import Knobs
from benchmarks.records import Floats, Mask, Records
from benchmarks.stats.gaps import gap_edge_s
from tuner.trials import Trial

_MOST_REQUESTS = 2500
_FEWEST_STEPS = 100
_FEWEST_FOR_A_PACE = 8  # Whole replies.


@dataclass(frozen=True, kw_only=True, eq=False)
class Sight:
    """A row for each request, in the order sent. Times are on the trial's clock, and `until_s` ends what is known."""

    trial: Trial
    knobs: Knobs  # In force, as far as they are known.
    at_s: float  # On the study's clock.
    until_s: float
    sent_s: Floats  # Below 0 if the trial inherited it.
    first_s: Floats  # Infinite if it had no token yet.
    ended_s: Floats
    is_done: Mask
    prompt: Floats  # These five count tokens.
    fresh: Floats  # Of the prompt, not found in the cache.
    reusable: Floats
    before: Floats  # Generated before the trial.
    output: Floats
    steps: Floats  # Taken within the trial.
    turns: Floats  # Sessions in the high part, so that sorting by it puts each one's turns together.
    longest_gap_s: Floats
    gaps: tuple[Floats, Floats]  # Lengths and counts.
    pace: float | None  # Tokens a step. None if drafts make it unknown.

    @property
    def width(self) -> int:
        return int(self.knobs.get("spec_width", 0))

    @property
    def from_s(self) -> Floats:
        return np.maximum(self.first_s, 0)

    @property
    def is_whole(self) -> Mask:
        return self.is_done & (self.sent_s >= 0)

    def held(self, times_s: Floats) -> tuple[Floats, Floats]:
        """Up to each time, the integrals of the batch and of the tokens in its contexts."""
        rows = self.from_s < self.ended_s
        from_s, ended_s, context = self.from_s[rows], self.ended_s[rows], (self.prompt + self.before)[rows]
        growth = self.steps[rows] * (self.pace or 1) / (ended_s - from_s)
        order = np.argsort(events_s := np.concatenate([from_s, ended_s]))
        events_s = np.concatenate([[0], events_s[order]])
        batch, start, slope = (
            np.concatenate([[0], np.concatenate([each, -each])[order].cumsum()])[:-1]
            for each in (np.ones(len(context)), context - growth * from_s, growth)
        )
        tokens, spans_s = start + slope * (events_s[1:] + events_s[:-1]) / 2, np.diff(events_s)
        batches, contexts = (np.concatenate([[0], (each * spans_s).cumsum()]) for each in (batch, tokens))
        return np.interp(times_s, events_s, batches), np.interp(times_s, events_s, contexts)

    @cached_property
    def peak(self) -> tuple[float, float]:
        """The largest batch and the most tokens that it held, over a fiftieth of the trial."""
        batch, tokens = (float(np.diff(each).max()) for each in self.held(np.linspace(0, self.until_s, 51)))
        return 50 * batch / self.until_s, 50 * tokens / self.until_s


def sight_of(trial: Trial, records: Records, knobs: Knobs, *, at_s: float) -> Sight | None:
    """None if the records do not show steps, as behind a proxy that buffers."""
    records = records.where(
        np.flatnonzero(~np.isnan(records["sent_s"]) & ~(records.failed & np.isnan(records["ttft_s"])))
    )
    if not len(records) or 5 * records.unmeasured("itl").sum() > records.ok.sum():
        return None
    until_s = float(records["ended_s"].max())
    if not records.unfinished.any():  # Then any requests after its window went unrecorded.
        until_s = min(until_s, max(trial.proposal.load.last_due_s, float(records["due_s"].max())))
    if len(records) > _MOST_REQUESTS:
        until_s = min(until_s, float(records["sent_s"][_MOST_REQUESTS]))
    records = records.where(np.argsort(records["sent_s"], kind="stable")[:_MOST_REQUESTS])
    bins, counts = records.gaps()
    chunks = np.bincount(np.repeat(np.arange(len(records)), records["gap_bins"]), counts, len(records)).astype(float)
    if chunks.sum() < _FEWEST_STEPS or until_s <= 0:
        return None
    metrics, output = trial.report["server_metrics"] or {}, records["output_tokens"].astype(float)
    whole, has_drafts = records.ok & (records["sent_s"] >= 0) & (chunks > 0), bool(knobs.get("spec_width"))
    pace = (output[whole] - 1).sum() / chunks[whole].sum() if whole.sum() >= _FEWEST_FOR_A_PACE else None
    if not has_drafts:  # Then a chunk of several tokens was several steps.
        chunks, pace = chunks * (pace or 1), 1.0
    elif trial.is_glimpse and metrics.get("spec_accepted_per_s") is not None:  # The quickest end first.
        pace = 1 + metrics["spec_accepted_per_s"] * records["ended_s"].max() / chunks.sum()
    prompt = records["prompt_tokens"].astype(float)
    prompt[prompt == 0] = prompt.sum() / max(np.count_nonzero(prompt), 1)  # A server tells it only at the end.
    reusable = np.clip(records["reusable_tokens"], 0, prompt)
    is_told, is_read = records["cached_tokens"] >= 0, records["due_s"] + records["ttft_s"] > 0
    hit_share = float(knobs.get("prefix_caching", True))
    if reusable[is_told].any():
        hit_share = records["cached_tokens"][is_told & (reusable > 0)].sum() / reusable[is_told].sum()
    elif reusable[is_read].any() and metrics.get("prefix_hit_rate") is not None:
        hit_share = metrics["prefix_hit_rate"] * prompt[is_read].sum() / reusable[is_read].sum()
    cached = np.where(is_told, records["cached_tokens"], min(hit_share, 1) * reusable)
    return Sight(
        trial=trial,
        knobs=knobs,
        at_s=at_s + until_s / 2,
        until_s=until_s,
        sent_s=records["sent_s"].copy(),
        first_s=np.nan_to_num(records["due_s"] + records["ttft_s"], nan=np.inf),
        ended_s=records["ended_s"].copy(),
        is_done=records.ok,
        prompt=prompt,
        fresh=np.maximum(prompt - cached, 1),
        reusable=reusable,
        before=np.maximum(output - chunks * (pace or 1), 0) * (records["sent_s"] < 0),
        output=output,
        steps=chunks,
        turns=records["session"] * 2.0**16 + records["turn"],
        longest_gap_s=np.nan_to_num(records["max_itl_s"]),
        gaps=(gap_edge_s(np.arange(len(totals := np.bincount(bins, counts))) + 0.5), totals.astype(float)),
        pace=pace,
    )
