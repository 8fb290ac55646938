"""Finds the engine whose replays are nearest to the runs: its costs, and the limits that the runs do not name."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from benchmarks.engines.knobs import Knobs
from tuner.engine.profiles import NO_KV_LIMIT, REFERENCE_MEMORY_SHARE, EngineSettings
from tuner.twin.first_guess import FirstGuess
from tuner.twin.optimiser import FreeField, Scored, Scorer, refine
from tuner.twin.replay import COSTS, TwinEngine
from tuner.twin.stretch import Stretch

_TOKEN_BUDGETS = (2048, 8192)  # vLLM's defaults, which depend on the card.
_CLEARLY_BETTER = 0.7  # As a share of the loss: what it takes to believe in a limit, or to overrule a given knob.
_FULL_CACHE = 0.95
_OFTEN_FULL = 3  # A cap that binds is reached again and again.
_CORRECTIONS = 4
_POLISHING = ((2, 0.01), (3, 0.02), (5, 0.005), (8, 0.01))  # The weight of p50 and p99, and the span.
_CLOSE_ENOUGH, _PAST_POLISHING = 0.03, 0.15  # The worst error of a p50 or a p99.


def identify(stretches: Sequence[Stretch], given: Knobs, should_stop: Callable[[], bool]) -> TwinEngine:
    return _Identification(stretches, given, Scorer(stretches, should_stop)).run()


class _Identification:
    def __init__(self, stretches: Sequence[Stretch], given: dict[str, Any], scorer: Scorer) -> None:
        self._stretches, self._scorer = stretches, scorer
        self._unnamed = EngineSettings(**given)
        self._settings = [replace(self._unnamed, **stretch.knobs) for stretch in stretches]
        self._guess = FirstGuess(stretches, self._settings)
        self._saw_preemptions = any(stretch.server_metrics.get("preemptions") for stretch in stretches)
        self._start, self._free = self._guess.profile(), self._guess.free_fields()

    def run(self) -> TwinEngine:
        best = self._choose([self._corrected(each) for each in self._with_each_limit()])
        best = self._choose_budget(self._refine(self._scorer.calibrate(best), 0.04))
        best = self._scorer.calibrate(best)
        ahead = self._scorer.score(best.engine.with_profile(plans_ahead=True, overhead_s=0.0))
        best = min((self._refine(each, 0.02) for each in (best, ahead)), key=_loss)
        engine = self._polished(self._refine(self._without_needless_limits(self._refine(best, 0.02)), 0.01)).engine
        if not self._guess.speculates:
            engine = engine.with_profile(draft_token_s=engine.profile.prefill_token_s)
        return engine.with_profile(kv_tokens=round(engine.profile.kv_tokens))

    def _with_each_limit(self) -> list[TwinEngine]:
        """With no limit first; then, if requests were kept out of the batch, with what may have kept them out."""
        engines = [
            TwinEngine(profile=self._start, unnamed=replace(self._unnamed, max_num_seqs=cap)) for cap in self._caps()
        ]
        metrics = [stretch.server_metrics for stretch in self._stretches]
        limited = [each.with_profile(kv_tokens=self._guess.fullest_cache(self._start)) for each in engines]
        if self._saw_preemptions:
            return limited
        had_room = all(0 < (each.get("kv_usage_max") or 0) < _FULL_CACHE for each in metrics)
        had_a_queue = any((each.in_flight > each.batch + 1).any() for each in self._guess.overlaps)
        return engines + limited if had_a_queue and not had_room else engines

    def _caps(self) -> list[int]:
        """What max_num_seqs may have been, in the runs that do not name it."""
        pairs = zip(self._guess.overlaps, self._stretches, strict=True)
        unnamed, cap = [each for each, run in pairs if "max_num_seqs" not in run.knobs], self._unnamed.max_num_seqs
        if not unnamed:
            return [cap]
        batches = np.concatenate([each.batch for each in unnamed]).round().astype(int)
        # Late delivery can make a full batch look larger, so the commonest of the large ones is tried too.
        most = int(batches.max())
        common = int(np.bincount(batches[batches >= 0.98 * most - 2]).argmax())
        if common > cap:  # So the runs were not made with that.
            cap = max(EngineSettings().max_num_seqs, 1 << most.bit_length())
        most_in_flight = max(each.in_flight.max() for each in unnamed)
        full = [each for each in dict.fromkeys((common, most)) if (batches == each).sum() >= _OFTEN_FULL]
        return [cap, *(each for each in full if each < min(cap, most_in_flight))]

    def _corrected(self, engine: TwinEngine) -> Scored:
        """Preempted replies bias the first guess. The same guess, made from a replay, shows by how much."""
        tried = [self._scorer.score(engine)]
        for _ in range(_CORRECTIONS if engine.profile.kv_tokens < NO_KV_LIMIT else 0):
            replays = [each.as_replayed(engine.replay(each)) for each in self._stretches]
            guess, now = FirstGuess(replays, self._settings), engine.profile
            seen = guess.profile()
            costs = {
                name: max(getattr(now, name) + getattr(self._start, name) - getattr(seen, name), getattr(now, name) / 3)
                for name in COSTS
            }
            growth = self._guess.fullest_cache(self._start) / guess.fullest_cache(self._start)
            engine = engine.with_profile(**costs, kv_tokens=now.kv_tokens * min(max(growth, 0.9), 1.1))
            tried.append(self._scorer.score(engine))
        return min(tried, key=_loss)

    def _choose(self, candidates: list[Scored]) -> Scored:
        """The earliest, unless a later one is clearly better. Close ones are given a chance to improve first."""
        least = min(map(_loss, candidates))
        close = [each for each in candidates if each.loss <= 3 * least]
        close = [each for place, each in enumerate(close) if each.loss not in map(_loss, close[:place])]
        if len(close) == 1:
            return close[0]
        best, *others = (self._refine(each, 0.04) for each in close)
        for other in others:
            best = other if other.loss < _CLEARLY_BETTER * best.loss else best
        return best

    def _choose_budget(self, best: Scored) -> Scored:
        if all("max_num_batched_tokens" in stretch.knobs for stretch in self._stretches):
            return best
        budgets = [each for each in _TOKEN_BUDGETS if each != best.engine.unnamed.max_num_batched_tokens]
        other = min(
            (self._scorer.score(best.engine.with_unnamed(max_num_batched_tokens=n)) for n in budgets), key=_loss
        )
        return self._choose([best, other]) if other.loss < best.loss else best

    def _without_needless_limits(self, best: Scored) -> Scored:
        """A limit may have won only while the costs were rough. One that is not real would bend every prediction."""
        cap, budget = self._caps()[0], self._unnamed.max_num_batched_tokens
        changes: list[Callable[[TwinEngine], TwinEngine]] = [
            lambda engine: engine.with_unnamed(max_num_batched_tokens=budget),
            lambda engine: engine.with_unnamed(max_num_seqs=cap),
        ]
        if not self._saw_preemptions:
            changes.insert(0, lambda engine: engine.with_profile(kv_tokens=NO_KV_LIMIT))
        for change in changes:
            if (engine := change(best.engine)) != best.engine:
                plainer = self._scorer.score(engine)
                best = best if best.loss < _CLEARLY_BETTER * plainer.loss else plainer
        return best

    def _polished(self, best: Scored) -> Scored:
        """The last rounds are for the figures that users read. Runs that disagree among themselves gain nothing."""
        for stress, span in _POLISHING:
            if _CLOSE_ENOUGH < self._scorer.worst_headline(best) < _PAST_POLISHING:
                best = self._refine(self._scorer.calibrate(best, stress=stress), span)
        return best

    def _refine(self, scored: Scored, *spans: float) -> Scored:
        free, kv_tokens = list(self._free), scored.engine.profile.kv_tokens
        if kv_tokens < NO_KV_LIMIT:
            free.append(FreeField("kv_tokens", kv_tokens, lowest=0.7 * kv_tokens))
            if len(shares := {settings.gpu_memory_utilization for settings in self._settings}) > 1:
                free.append(FreeField("weights_share", 1.0, highest=0.9 * min(*shares, REFERENCE_MEMORY_SHARE)))
        for span in spans:
            scored = refine(self._scorer, scored, free, span)
        return scored


def _loss(scored: Scored) -> float:
    return scored.loss
