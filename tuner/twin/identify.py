"""Finds the engine whose replays are nearest to the runs: its costs, and the limits that the runs do not name."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from scipy.optimize import brentq

from benchmarks.engines.knobs import Knobs
from benchmarks.records import Floats
from tuner.engine.profiles import NO_KV_LIMIT, REFERENCE_MEMORY_SHARE, EngineSettings, Profile
from tuner.twin.engine import Engine, Judge, Scored
from tuner.twin.overlaps import Overlaps, solve_costs, step_terms
from tuner.twin.refine import Free, refine
from tuner.twin.stretch import Stretch

_COSTS = ("step_s", "sequence_s", "prefill_token_s", "cached_token_s", "draft_token_s")
_USUAL_SHARES = np.array([1, 0.01, 0.004, 5e-6, 0.004])  # Of a step's fixed cost, as on a GPU with an 8B model.
_USUAL_ACCEPTANCE = 0.5
_TOKEN_BUDGETS = (512, 2048, 8192)
_CLEARLY_BETTER = 0.7  # As a share of the loss: what it takes to believe in a limit, or to overrule a given knob.
_FULL_CACHE = 0.95
_SPANS = (0.04, 0.02, 0.02, 0.01, 0.005)


def identify(stretches: Sequence[Stretch], given: Knobs, should_stop: Callable[[], bool] = lambda: False) -> Engine:
    return _Identification(stretches, given, Judge(stretches, should_stop)).run()


class _Identification:
    def __init__(self, stretches: Sequence[Stretch], given: dict[str, Any], judge: Judge) -> None:
        self._stretches, self._judge = stretches, judge
        self._unnamed = EngineSettings(**given)
        self._settings = [replace(self._unnamed, **stretch.knobs) for stretch in stretches]  # type: ignore[arg-type]
        self._overlaps = [
            Overlaps(stretch, prefix_is_cached=settings.prefix_caching)
            for stretch, settings in zip(stretches, self._settings, strict=True)
        ]
        self._shown_acceptance = self._acceptance_in_metrics()

    def run(self) -> Engine:
        start = self._first_guess()
        best = self._choose([self._judge.score(each) for each in self._with_each_limit(start)])
        best = self._choose_budget(self._refine(best, _SPANS[:1]))
        ahead = best.engine.with_profile(plans_ahead=True, overhead_s=0.0)
        best = min(
            (self._refine(each, _SPANS[1:2]) for each in (best, self._judge.score(ahead))), key=lambda each: each.loss
        )
        engine = self._refine(best, _SPANS[2:]).engine
        if not any(settings.spec_width for settings in self._settings):
            engine = engine.with_profile(draft_token_s=engine.profile.prefill_token_s)
        return engine.with_profile(kv_tokens=round(engine.profile.kv_tokens))

    def _first_guess(self) -> Engine:
        speculates = any(settings.spec_width for settings in self._settings)
        acceptance = self._shown_acceptance if self._shown_acceptance is not None else _USUAL_ACCEPTANCE * speculates
        terms = np.concatenate(
            [
                step_terms(each, width=settings.spec_width, tokens_per_step=_gain(acceptance, settings.spec_width))
                for each, settings in zip(self._overlaps, self._settings, strict=True)
            ]
        )
        decode_s, ttft_s, prompts = map(self._all, ("decode_s", "ttft_s", "own_prompt_tokens"))
        decoded = (decode_s > 0) & (terms[:, 0] > 0)
        terms, decode_s = terms[decoded], decode_s[decoded]
        step_s = float(np.median(decode_s / terms[:, 0])) if len(terms) else float(ttft_s.min())
        costs = solve_costs(terms, decode_s, usual=_USUAL_SHARES * step_s) if len(terms) else _USUAL_SHARES * step_s
        # No prompt is read faster than its first token comes, which also holds where replies saw no prefill.
        slowest_prefill_s = float(np.percentile(ttft_s / prompts, 5))
        mean_terms = terms.sum(axis=0) / terms[:, 0].sum() if len(terms) else np.ones(len(_COSTS))
        units = step_s / np.maximum(mean_terms, 1e-9)
        units[2], costs[2] = min(units[2], 2 * slowest_prefill_s), min(costs[2], slowest_prefill_s)
        costs[0] = max(costs[0], 1e-3 * step_s)
        spreads = (terms / terms[:, :1] * units / step_s).std(axis=0) if len(terms) else np.ones(len(_COSTS))
        self._free = [Free("step_s", step_s, lowest=1e-3 * step_s)] + [
            Free(
                _COSTS[k],
                units[k],
                displaces_s=units[k] * mean_terms[k],
                reach=1 / max(spreads[k], 0.2) if k != 2 else 1,
            )
            for k in range(1, 4 + speculates)
        ]
        self._free.append(Free("overhead_s", 2 * float(np.percentile(ttft_s, 1))))
        if speculates and self._shown_acceptance is None:
            self._free.append(Free("acceptance", 1.0, highest=0.95))
        least_share = min(settings.gpu_memory_utilization for settings in self._settings)
        profile = Profile(
            **dict(zip(_COSTS, costs.tolist(), strict=True)),
            acceptance=acceptance,
            kv_tokens=NO_KV_LIMIT,
            weights_share=min(0.3, least_share / 2),
            context_tokens=1,
        )
        return Engine(profile=profile, unnamed=self._unnamed)

    def _with_each_limit(self, engine: Engine) -> list[Engine]:
        """With no limit first; then, if requests were kept out of the batch, with what may have kept them out."""
        unnamed = [
            each for each, run in zip(self._overlaps, self._stretches, strict=True) if "max_num_seqs" not in run.knobs
        ]
        batch = max((round(each.batch.max()) for each in unnamed), default=0)
        if batch > engine.unnamed.max_num_seqs:  # So the run was not made with that.
            engine = engine.with_unnamed(max_num_seqs=max(EngineSettings().max_num_seqs, 1 << batch.bit_length()))
        engines = [engine]
        if batch < engine.unnamed.max_num_seqs and any((each.in_flight > batch).any() for each in unnamed):
            engines.append(engine.with_unnamed(max_num_seqs=batch))
        held = max(
            _at_reference(float(np.percentile(each.kv_tokens, 98)), settings, engine.profile)
            for each, settings in zip(self._overlaps, self._settings, strict=True)
        )
        usages = [stretch.server_metrics.get("kv_usage_max") for stretch in self._stretches]
        if any(stretch.server_metrics.get("preemptions") for stretch in self._stretches):
            return [each.with_profile(kv_tokens=held) for each in engines]
        if not all(usage and usage < _FULL_CACHE for usage in usages) and any(
            (each.in_flight > each.batch + 1).any() for each in self._overlaps
        ):
            engines += [each.with_profile(kv_tokens=held) for each in engines]
        return engines

    def _choose(self, candidates: list[Scored]) -> Scored:
        """The earliest, unless a later one is clearly better. Close ones are given a chance to improve first."""
        least = min(each.loss for each in candidates)
        close = list({each.loss: each for each in reversed(candidates) if each.loss <= 3 * least}.values())[::-1]
        if len(close) == 1:
            return close[0]
        best, *others = (self._refine(each, _SPANS[:1]) for each in close)
        for other in others:
            best = other if other.loss < _CLEARLY_BETTER * best.loss else best
        return best

    def _choose_budget(self, best: Scored) -> Scored:
        if all("max_num_batched_tokens" in stretch.knobs for stretch in self._stretches):
            return best
        budgets = [each for each in _TOKEN_BUDGETS if each != best.engine.unnamed.max_num_batched_tokens]
        others = (self._judge.score(best.engine.with_unnamed(max_num_batched_tokens=each)) for each in budgets)
        other = min(others, key=lambda each: each.loss)
        return self._choose([best, other]) if other.loss < best.loss else best

    def _refine(self, scored: Scored, spans: Sequence[float]) -> Scored:
        free, kv_tokens = list(self._free), scored.engine.profile.kv_tokens
        if kv_tokens < NO_KV_LIMIT:
            free.append(Free("kv_tokens", kv_tokens, lowest=0.7 * kv_tokens))
            shares = {settings.gpu_memory_utilization for settings in self._settings}
            if len(shares) > 1:
                free.append(Free("weights_share", 1.0, highest=0.9 * min(*shares, REFERENCE_MEMORY_SHARE)))
        return refine(self._judge, scored, free, spans=spans)

    def _acceptance_in_metrics(self) -> float | None:
        """A server shows the share of all drafts that were accepted, which falls with the width."""
        found = []
        for stretch, settings in zip(self._stretches, self._settings, strict=True):
            share, width = stretch.server_metrics.get("spec_acceptance"), settings.spec_width
            if share is not None and width:
                gain = min(1 + share * width, _gain(0.99, width))
                found.append(brentq(lambda each, gain, width: _gain(each, width) - gain, 0, 0.99, (gain, width)))
        return float(np.mean(found)) if found else None

    def _all(self, name: str) -> Floats:
        return np.concatenate([getattr(each, name) for each in self._overlaps])


def _gain(acceptance: float, width: int) -> float:
    """The tokens that a sequence gains in a step."""
    return (1 - acceptance ** (width + 1)) / (1 - acceptance)


def _at_reference(kv_tokens: float, settings: EngineSettings, profile: Profile) -> float:
    return kv_tokens * NO_KV_LIMIT / settings.kv_tokens(replace(profile, kv_tokens=NO_KV_LIMIT))
