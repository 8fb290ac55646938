"""The search's twin of the server: its fitted steps, checked against the trials by playing their requests again."""

import math
from dataclasses import replace
from functools import cached_property

import numpy as np
from scipy.optimize import brentq

from benchmarks.engines.knobs import Knobs, engine_part
from benchmarks.records import Floats, Mask
from benchmarks.slo import POOLED, Objective, Slo
from tuner.engine.profiles import tokens_per_step
from tuner.steps.costs import StepModel, fit_steps
from tuner.steps.playing import Engine, Played, Traffic, play
from tuner.steps.sight import Sight

MODELLED = ("max_num_batched_tokens", "spec_width", "max_num_seqs", "long_prefill_token_threshold")
_MOST_SIGHTS = 8
_LARGEST_BATCH, _BUDGET_ON_SMALL_CARDS = 4096, 2048
_TOLERATED_STEP_ERROR, _TOLERATED_TAIL_ERROR = 0.12, 0.35
_WORTH_A_GUESS, _CLEARLY_BETTER = 0.1, 0.7  # The error that calls for a limit that no one told, and what is left of it.
_FEWEST_KEPT_OUT = 4
_READABLE_USAGE = 0.02
_FEWEST_FOR_A_TAIL, _FEWEST_FOR_A_SPREAD = 10, 30  # Requests.
_USUAL_ACCEPTANCES = np.linspace(0.75, 1.25, 21)  # Of one reply, against the mean.


def kind_of(knobs: Knobs) -> str:
    return repr(sorted((name, value) for name, value in engine_part(knobs).items() if name not in MODELLED))


def fit_twin(sights: list[Sight], slo: Slo) -> "Twin | None":
    """None unless it reproduces the trials."""
    own = {name: value for each in sights for name, value in each.knobs.items() if name not in each.trial.knobs}
    # The latest, and of the earlier ones those that alone show a kind of setting, a width or the largest batch.
    telling = {(kind_of(each.trial.knobs), each.width): each for each in sorted(sights, key=lambda each: each.peak)}
    kept = [*dict.fromkeys([*sights[:-4:-1], *telling.values(), *sights[::-1]])][: max(_MOST_SIGHTS, len(telling) + 2)]
    kept.sort(key=lambda each: each.at_s)
    model = fit_steps(kept, [kind_of(each.trial.knobs) for each in kept]) if kept else None
    if not model or not model.error < _TOLERATED_STEP_ERROR:
        return None
    twin = Twin(kept, model, slo, own, _hidden_limit(sights, model))
    if twin.misfit > _WORTH_A_GUESS and "max_num_batched_tokens" not in sights[0].knobs:
        other = Twin(kept, model, slo, own, twin.guessed | {"max_num_batched_tokens": _BUDGET_ON_SMALL_CARDS})
        twin = other if other.misfit < _CLEARLY_BETTER * twin.misfit else twin
    return twin if twin.misfit < _TOLERATED_TAIL_ERROR else None


def _hidden_limit(sights: list[Sight], model: StepModel) -> Knobs:
    """A request that waited while no prompt was being read was kept out: by a full cache, or by a full batch."""
    found, costs = [np.zeros((2, 0))], model.costs
    for sight in (each for each in sights if kind_of(each.trial.knobs) == kind_of(sights[-1].trial.knobs)):
        rows = np.flatnonzero((sight.first_s > 0) & (sight.first_s < sight.until_s))
        first_s, fresh = sight.first_s[rows := rows[np.argsort(sight.first_s[rows])]], sight.fresh[rows]
        batch, tokens = 100 * (np.array(sight.held(first_s + 0.011)) - sight.held(first_s + 0.001))
        room = np.maximum(int(sight.knobs.get("max_num_batched_tokens", 512)) - batch * (1 + sight.width), 16)
        step_s = model.decoding_s(batch, sight.width) + costs.context_token_s * tokens
        usual_s = (2 + fresh / room) * step_s + costs.token_s * fresh
        waited_s = first_s - np.maximum(sight.sent_s[rows], np.append(np.inf, first_s)[:-1])
        has_place = batch < 0.85 * int(sight.knobs.get("max_num_seqs", 2**20))
        is_kept_out = has_place & (waited_s > 3 * usual_s + costs.overhead_s)
        found.append(np.array([batch, tokens])[:, is_kept_out & (batch > 0.75 * sight.peak[0])])
    batch, tokens = np.concatenate(found, axis=1)
    if len(batch) < _FEWEST_KEPT_OUT:
        return {}
    if "max_num_seqs" not in sights[-1].knobs and batch.std() / batch.mean() <= tokens.std() / tokens.mean():
        return {"max_num_seqs": round(float(np.median(batch)))}
    return {"cache_tokens": float(np.quantile(tokens, 0.3))}


class Twin:
    """`own` are the server's values for knobs that trials leave out. `guessed` are limits that only its trials show."""

    def __init__(self, sights: list[Sight], model: StepModel, slo: Slo, own: Knobs, guessed: Knobs) -> None:
        self.sights, self.model, self.own, self.guessed, self._slo = sights, model, own, guessed, slo
        checks = [self._check(sight, log) for sight, log in zip(sights, model.slowness, strict=True)]
        self._errors, self._weights = np.array(checks).transpose(1, 0, 2)
        self.misfit = float(((self._weights * np.abs(self._errors)).sum(0) / (self._weights.sum(0) + 1)).max())

    def alike(self, knobs: Knobs) -> list[Sight]:
        return [each for each in self.sights if kind_of(each.trial.knobs) == kind_of(knobs)]

    def knows(self, knobs: Knobs) -> bool:
        """Drafts must have been seen."""
        return bool(self.alike(knobs)) and (not knobs.get("spec_width") or any(e.width and e.pace for e in self.sights))

    def engine(self, knobs: Knobs, slowness: float, pace: float) -> Engine:
        """`knobs` are a trial's. What they leave out is as the server has it by itself."""
        given = {"max_num_seqs": _LARGEST_BATCH, "max_num_batched_tokens": 8192} | self.guessed | self.own | knobs
        decoding, reading = math.exp(slowness) * self.model.kinds[kind_of(knobs)]
        costs, width, budget = self.model.costs, int(given.get("spec_width", 0)), int(given["max_num_batched_tokens"])
        scaled = {
            name: reading * getattr(costs, name) for name in ("chunk_s", "small_token_s", "token_s", "attention_s")
        }
        batches = np.arange(min(int(given["max_num_seqs"]), budget, _LARGEST_BATCH) + 1.0)
        return Engine(
            costs=costs._replace(context_token_s=decoding * costs.context_token_s, **scaled),
            decoding_s=(decoding * self.model.decoding_s(batches, width)).tolist(),
            token_budget=budget,
            longest_chunk=int(given.get("long_prefill_token_threshold") or budget),
            width=width,
            pace=pace,
            cache_tokens=self._cache_tokens(knobs),
        )

    def paces(self, width: int) -> Floats:
        """The tokens a step of replies from the slowest to the quickest, by the sights of the nearest width."""
        drafted = [each for each in self.sights if each.width and each.pace]
        if not width or not drafted:
            return np.ones(1)
        nearest = min((each.width for each in drafted), key=lambda seen: abs(seen - width - 0.1))
        steps, tokens = np.sum([(n := e.steps.sum(), n * (e.pace or 1)) for e in drafted if e.width == nearest], axis=0)

        def at(acceptance: float, width: int) -> Floats:
            return tokens_per_step(np.minimum(acceptance * self._acceptances, 0.999), width)  # type: ignore[arg-type, return-value]

        wanted = np.clip(steps / tokens, (1 / at(1.0, nearest)).mean() + 1e-9, 1 - 1e-9)
        return at(brentq(lambda acceptance: (1 / at(acceptance, nearest)).mean() - wanted, 0, 1), width)

    def bias(self, knobs: Knobs) -> Floats:
        """For each objective: the factor by which the trials most like this setting were later than the twin."""
        longest = max(each.fresh.max() for each in self.sights) * 1.5

        def distance(other: Knobs) -> float:
            budgets = (min(int(each.get("max_num_batched_tokens", longest)), longest) for each in (knobs, other))
            widths = (int(each.get("spec_width", 0)) for each in (knobs, other))
            is_unlike = kind_of(knobs) != kind_of(other)
            return float(2 * np.ptp(np.log([*budgets])) + np.ptp([*widths]) / 3 + 3 * is_unlike)

        weights = self._weights * np.exp([[-distance(each.trial.knobs)] for each in self.sights])
        return np.exp((weights * self._errors).sum(0) / (weights.sum(0) + 1))

    def values_s(self, objective: Objective, played: Played, traffic: Traffic, rows: Mask) -> tuple[Floats, Floats]:
        """What it limits, in those rows or in their time, and the weight of each value."""
        if objective.metric == POOLED:
            sent_s, (ended_s, step_s, batch, runs) = played.sent_s[rows], played.steps.T
            return step_s, batch * runs * ((ended_s >= sent_s.min()) & (ended_s <= max(sent_s.max(), sent_s.min() + 1)))
        costs, output = self.model.costs, traffic.output
        decode_s = played.ended_s - played.first_s
        gaps_s = played.longest_gaps_s() if objective.metric == "max_itl" else 0
        batch = np.interp(played.sent_s, *played.steps.T[[0, 2]])
        step_s = np.minimum(decode_s / np.maximum(traffic.steps, 1), self.model.decoding_s(batch, 0))
        ttft_s = played.first_s - played.sent_s + costs.overhead_s + costs.lag_steps * step_s
        values_s = _metric_s(objective.metric, ttft_s, decode_s, output, gaps_s)
        rows = rows & (output >= (objective.min_output_tokens or 0))
        rows &= output <= (objective.max_output_tokens or np.inf)
        return values_s, (rows & ((output > 1) | (objective.metric in ("ttft", "e2e", "e2e_per_token")))).astype(float)

    @cached_property
    def _acceptances(self) -> Floats:
        found, grid = [np.zeros(0)], np.linspace(0, 0.999, 200)
        for sight in self.sights:
            if sight.width and (rows := sight.is_whole & (sight.steps > 0)).sum() >= _FEWEST_FOR_A_TAIL:
                each = np.interp((sight.output[rows] - 1) / sight.steps[rows], tokens_per_step(grid, sight.width), grid)  # type: ignore[arg-type]
                found.append(each / max(each.mean(), 1e-3))
        enough = sum(map(len, found)) >= _FEWEST_FOR_A_SPREAD
        return np.quantile(np.concatenate(found), np.arange(0.0025, 1, 0.005)) if enough else _USUAL_ACCEPTANCES

    def _cache_tokens(self, knobs: Knobs) -> float:
        """By the server's gauge where it was highest."""
        usages = [((e.trial.report["server_metrics"] or {}).get("kv_usage_mean") or 0, e) for e in self.alike(knobs)]
        usage, sight = max(usages, key=lambda each: each[0])
        window = sight.trial.report["window"]
        if usage < _READABLE_USAGE or (span_s := min(window["end_s"], sight.until_s) - window["start_s"]) <= 0:
            return float(self.guessed.get("cache_tokens", math.inf))
        tokens = np.diff(sight.held(window["start_s"] + np.array([0, span_s]))[1])[0] / span_s
        return float(tokens / usage)

    def _check(self, sight: Sight, slowness: float) -> tuple[list[float], list[float]]:
        """For each objective: the logarithm of the trial's tail over its replay's, and how much that tells."""
        traffic = _traffic_of(sight)
        played = play(traffic, self.engine(sight.trial.knobs, slowness, sight.pace or 1))
        first_s, ended_s = np.minimum(sight.first_s, sight.until_s), sight.ended_s
        errors: list[float] = []
        weights: list[float] = []
        for objective in self._slo:
            metric, allowed = objective.metric, objective.allowed_share
            rows = (sight.sent_s >= 0) & (sight.first_s <= sight.until_s)
            if metric not in ("ttft", POOLED):
                long = (sight.steps >= 0.3 * sight.steps.mean()) & (ended_s <= sight.until_s)
                rows = long & (sight.is_whole if metric.startswith("e2e") else True)
            if rows.sum() < _FEWEST_FOR_A_TAIL:
                errors, weights = [*errors, 0.0], [*weights, 0.0]
                continue
            at_any_length = replace(objective, min_output_tokens=None, max_output_tokens=None)
            replayed = self.values_s(at_any_length, played, traffic, rows)
            measured, levels = sight.gaps, 1 - allowed * np.array([0.5, 1, 1.5])
            if metric != POOLED:
                ttft_s, decode_s = first_s - sight.sent_s, ended_s - np.maximum(first_s, 0)
                measured = _metric_s(metric, ttft_s, decode_s, traffic.output, sight.longest_gap_s), replayed[1]
                levels = 1 - np.minimum(max(allowed, 1.5 / rows.sum()) * np.array([1, 2, 4]), 0.5)
            seen_s, twin_s = (np.maximum(quantiles(*each, levels), 1e-5) for each in (measured, replayed))
            errors.append(float(np.clip(np.median(np.log(seen_s / twin_s)), -0.7, 0.7)))
            # Far from the limit, or in a collapse, an error says little of what happens at the limit.
            weights.append(rows.sum() ** 0.5 / (1 + 3 * math.log(seen_s[1] / objective.limit_s) ** 2))
        return errors, weights


def quantiles(values: Floats, weights: Floats, levels: Floats | float) -> Floats:
    """0 where nothing has any weight."""
    order = (rows := np.flatnonzero(weights))[np.argsort(values[rows])]
    totals = weights[order].cumsum()
    return values[order[np.searchsorted(totals, levels * totals[-1])]] if len(order) else 0 * np.asarray(levels)


def _metric_s(metric: str, ttft_s: Floats, decode_s: Floats, output: Floats, gaps_s: Floats | int) -> Floats:
    values_s = {"ttft": ttft_s, "tpot": decode_s / np.maximum(output - 1, 1), "max_itl": gaps_s + 0 * ttft_s}
    values_s |= {"e2e": ttft_s + decode_s, "e2e_per_token": (ttft_s + decode_s) / output}
    return values_s[metric]


def _traffic_of(sight: Sight) -> Traffic:
    """In a closed loop each request follows the last that ended before it, so that an error in speed makes no queue."""
    count, due_s = len(sight.sent_s), np.maximum(sight.sent_s, 0)
    follower, think_s = np.full(count, -1), np.zeros(count)
    if sight.trial.proposal.load.concurrency:
        ended, free = np.argsort(-sight.ended_s).tolist(), []
        for row in np.flatnonzero(sight.sent_s > 0).tolist():
            while ended and sight.ended_s[ended[-1]] <= sight.sent_s[row] and ended[-1] < row:
                free.append(ended.pop())
            if free:
                before = free.pop()
                follower[before], think_s[row], due_s[row] = row, due_s[row] - sight.ended_s[before], np.nan
    fresh, output = np.where(sight.first_s <= 0, 0, sight.fresh), 1 + sight.steps * (sight.pace or 1)
    return Traffic(due_s, follower, think_s, sight.prompt + sight.before, fresh, sight.steps, output)
