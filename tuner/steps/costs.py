"""How long the engine's steps take, fitted to how many steps each reply took in its time, and to lone prompts' TTFT.

A decoding step follows a rising curve of the batch, of any shape: real ones bend, each in its own way.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.optimize import least_squares

from benchmarks.records import Floats
from tuner.steps.sight import Sight

SMALL_CHUNK = 256  # Tokens. The first of a step's prompt tokens may ride along with the decoding for less.
_KNOTS = np.array([0, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512, 768, 1024, 2048, 4096, 10**6])
_BEND_SPREAD = 0.45  # Of the logarithm of the curve's slope, from knot to knot.
# Of the speed: from trial to trial, in 15 minutes, and with other knobs.
_SPEED_SPREAD, _DRIFT_SPREAD, _KIND_SPREAD = 0.012, 0.08, 0.3
_CELLS, _EQUATIONS, _WORTH = 300, 150, 25  # For each trial. Its equations overlap, and are worth that many that do not.
_FEWEST_STEPS = 5
_TTFT_SPREAD = 0.12


class Costs(NamedTuple):
    step_s: float
    context_token_s: float
    chunk_s: float  # For a step that reads any prompt.
    small_token_s: float
    token_s: float
    attention_s: float  # For each pair of a prompt's token and one before it.
    draft_share: float  # Of a sequence, for each draft token...
    draft_token_s: float  # ...besides this...
    drafting_s: float  # ...and this for each unit of width.
    overhead_s: float  # Outside the steps.
    lag_steps: float  # For which a newcomer waits, beyond the one in hand.


@dataclass(frozen=True, kw_only=True)
class StepModel:
    costs: Costs
    curve_s: Floats  # At each knot.
    slowness: Floats  # Its logarithm, for each sight...
    strays: Floats  # ...and the part of that which is not drift.
    kinds: dict[str, Floats]  # Factors on decoding and on prompts, by the values of the knobs that are not modelled.
    drift_per_s: float
    error: float  # In the usual reply's time.

    def decoding_s(self, batch: Floats, width: Floats | int) -> Floats:
        """With nothing in its contexts."""
        costs = self.costs
        curve_s = np.interp(batch * (1 + costs.draft_share * width), _KNOTS, self.curve_s)
        return curve_s + width * (costs.drafting_s + costs.draft_token_s * batch)


def fit_steps(sights: list[Sight], kinds: list[str]) -> StepModel | None:
    """`kinds` names each sight's knobs that are not modelled. The last sight has the speed that the costs give."""
    problem = _Problem(sights, kinds)
    if len(problem.steps) < _FEWEST_STEPS:
        return None
    guess = problem.guess()
    found = guess + least_squares(problem.residuals, 0 * guess, args=(guess,), max_nfev=25, ftol=3e-3).x
    return problem.model(found, error=float(np.median(np.abs(problem.errors(found)[0]))))


class _Problem:
    """Every sight's cells of time and requests, one sight after the other."""

    def __init__(self, sights: list[Sight], kinds: list[str]) -> None:
        self._names = list(dict.fromkeys(kinds[::-1]))
        self._kind = np.array([self._names.index(each) for each in kinds])
        self._at_s = np.array([each.at_s for each in sights])
        starts_s = np.cumsum([0, *(each.until_s + 1 for each in sights)])
        parts = [_part(sight, number, starts_s[number]) for number, sight in enumerate(sights)]
        self._all = a = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
        self._cell = np.searchsorted(a["cell_end_s"], a["first_s"] - 1e-9)
        self._from, self._to = (np.searchsorted(a["first_s"], a[name] + 1e-9) for name in ("from_s", "to_s"))
        self._lone, self.steps = np.flatnonzero(a["lone_weight"]), a["steps"]
        most = max((a["batch"] * (1 + 0.3 * a["width"])).max(), 1)
        self._slopes = int(np.searchsorted(_KNOTS, most / 1.15))

    def guess(self) -> Floats:
        """Guesses on the scale of what was seen. They hold only what the trials do not show."""
        a = self._all
        step_s = float(np.median((a["to_s"] - a["from_s"]) / a["steps"]))
        batch, context = (np.average(a[name], weights=a["batch"] + 1e-9) + 1 for name in ("batch", "context"))
        token_s = float(np.quantile(a["ttft_s"] / a["fresh"], 0.1)) / 2 if len(a["fresh"]) else step_s / 500
        base_s, slope_s = step_s / (1 + batch / 150), step_s / (batch + 150)
        costs = Costs(
            step_s=base_s,
            context_token_s=0.3 * slope_s * batch / context,
            chunk_s=0.03 * base_s,
            small_token_s=0.9 * token_s,
            token_s=token_s,
            attention_s=token_s / 60_000,
            draft_share=0.2,
            draft_token_s=0.5 * min(token_s, slope_s),
            drafting_s=0.02 * base_s,
            overhead_s=0.005,
            lag_steps=0.4,
        )
        others = np.zeros(len(self._at_s) + 2 * len(self._names) - 1)
        return np.concatenate([np.log([*costs, *[0.7 * slope_s] * self._slopes]), others])

    def model(self, values: Floats, error: float = 0.0) -> StepModel:
        costs, slopes, speeds, factors, drift = self._split(values)
        curve_s = np.exp(costs[0]) + np.append(0, (np.exp(slopes) * np.diff(_KNOTS[: len(slopes) + 1])).cumsum())
        # Beyond what was seen it goes on straight, but a larger batch is not taken to serve less.
        slope_s = min(np.exp(slopes[-1]), 0.85 * curve_s[-1] / (last := _KNOTS[len(slopes)]))
        return StepModel(
            costs=Costs(*np.exp(costs).tolist()),
            curve_s=np.append(curve_s, curve_s[-1] + slope_s * (_KNOTS[len(curve_s) :] - last)),
            slowness=speeds + drift[0] * (self._at_s - self._at_s[-1]) / 900,
            strays=speeds,
            kinds=dict(zip(self._names, np.exp([0, 0, *factors]).reshape(-1, 2), strict=True)),
            drift_per_s=drift[0] / 900,
            error=error,
        )

    def errors(self, values: Floats) -> tuple[Floats, Floats]:
        a, model, cell, lone = self._all, self.model(values), self._cell, self._lone
        costs, factors = model.costs, np.array(list(model.kinds.values()))[self._kind] * np.exp(model.slowness)[:, None]
        step_s = model.decoding_s(a["batch"], a["width"]) + costs.context_token_s * a["context"]
        step_s *= factors[a["sight"], 0]
        prefill_s = factors[a["sight"][cell], 1] * (
            costs.chunk_s * a["chunks"]
            + costs.small_token_s * a["small"]
            + costs.token_s * (a["fresh"] - a["small"])
            + costs.attention_s * a["pairs"]
        )
        room, lost = (a["span_s"] / step_s).cumsum(), np.concatenate([[0], (prefill_s / step_s[cell]).cumsum()])
        steps = np.interp(a["to_s"], a["cell_end_s"], room) - np.interp(a["from_s"], a["cell_end_s"], room)
        waits = (0.5 + costs.lag_steps) * np.minimum(a["batch"][cell[lone]], 1) + a["chunks"][lone]
        ttft_s = costs.overhead_s + waits * step_s[cell[lone]] + prefill_s[lone]
        needed = a["steps"] + lost[self._to] - lost[self._from]
        return np.log(np.maximum(steps, 1e-9) / needed), np.log(ttft_s / a["ttft_s"][lone])

    def residuals(self, change: Floats, guess: Floats) -> Floats:
        (replies, prompts), (costs, slopes, speeds, factors, drift) = self.errors(guess + change), self._split(change)
        return np.concatenate(
            [
                _tamed(replies / self._all["spread"]) * self._all["weight"],
                _tamed(prompts / _TTFT_SPREAD) * self._all["lone_weight"][self._lone],
                (costs - costs[4] * np.isin(Costs._fields, ("small_token_s", "attention_s"))) / 1.2,
                [slopes[0] / 2, *_tamed(np.diff(slopes) / _BEND_SPREAD)],
                [*speeds / _SPEED_SPREAD, *factors / _KIND_SPREAD, *drift / _DRIFT_SPREAD],
            ]
        )

    def _split(self, values: Floats) -> list[Floats]:
        sizes = len(Costs._fields), self._slopes, len(self._at_s), 2 * len(self._names) - 2
        return np.split(np.clip(values, -40, 10), np.cumsum(sizes))


def _tamed(residuals: Floats) -> Floats:
    """So that a large one counts by its size, and not by its square."""
    return residuals * np.sqrt(2 / (1 + np.hypot(1, residuals)))


def _part(sight: Sight, number: int, start_s: float) -> dict[str, np.ndarray]:
    events_s = np.unique(np.clip([0, *sight.first_s, *sight.ended_s, np.inf], 0, sight.until_s))
    edges_s = np.append(events_s[: -1 : -(-len(events_s) // _CELLS)], sight.until_s)
    spans_s = np.diff(edges_s, prepend=-1)  # A cell before the trial keeps the sights apart.
    batch, context = (np.diff(each, prepend=0) / spans_s for each in sight.held(edges_s))

    # Prompts whose first tokens came in one step were read together, and count as one.
    read = np.flatnonzero((sight.first_s > 0) & (sight.first_s <= sight.until_s))
    read, (gaps_s, counts) = read[np.argsort(sight.first_s[read])], sight.gaps
    step_s = float(gaps_s[np.searchsorted(counts.cumsum(), 0.2 * counts.sum())])
    groups = np.flatnonzero(np.diff(sight.first_s[read], prepend=-np.inf) > 0.3 * step_s)
    first_s, sent_s = np.maximum.reduceat(sight.first_s[read], groups), np.minimum.reduceat(sight.sent_s[read], groups)
    pairs = sight.fresh * (sight.prompt - sight.fresh / 2)
    fresh, pairs, sizes = (np.add.reduceat(each[read], groups) for each in (sight.fresh, pairs, np.ones(len(pairs))))
    beside = batch[np.searchsorted(edges_s, first_s)]
    room = np.maximum(int(sight.knobs.get("max_num_batched_tokens", 2**20)) - beside * (1 + sight.width), 16)
    room = np.minimum(room, int(sight.knobs.get("long_prefill_token_threshold") or 2**20))
    # Where the next prompt was waiting, it filled up the last step of this one.
    is_filled = np.append(sent_s[1:], np.inf) < first_s - 3 * step_s
    is_filled &= np.append(fresh[1:], 0) + fresh % room > room
    whole, rest = np.where(is_filled, fresh / room, fresh // room), np.where(is_filled, 0, fresh % room)
    is_lone = (sizes == 1) & (sent_s >= np.append(0, first_s)[:-1]) & (np.append(sent_s[1:], np.inf) >= first_s)
    is_lone &= beside < 0.85 * int(sight.knobs.get("max_num_seqs", 2**20))

    took_s = sight.ended_s - sight.from_s
    rows = np.flatnonzero(
        (sight.steps >= _FEWEST_STEPS) & (sight.ended_s <= sight.until_s) & (sight.longest_gap_s < took_s / 3)
    )
    rows = rows[:: 1 + len(rows) // _EQUATIONS]
    spread = np.hypot(0.01, np.maximum(sight.longest_gap_s[rows] / took_s[rows], 1 / sight.steps[rows]))
    return {
        "sight": np.full(len(edges_s), number),
        "cell_end_s": start_s + edges_s,
        "span_s": spans_s,
        "batch": batch,
        "context": context,
        "width": np.full(len(edges_s), sight.width),
        "first_s": start_s + first_s,
        "ttft_s": np.maximum(first_s - sent_s, 1e-4),
        "fresh": fresh,
        "small": whole * np.minimum(room, SMALL_CHUNK) + np.minimum(rest, SMALL_CHUNK),
        "chunks": whole + (rest > 0),
        "pairs": pairs,
        "lone_weight": is_lone * min(_WORTH / max(is_lone.sum(), 1), 1) ** 0.5,
        "from_s": start_s + sight.from_s[rows] + 0.3 * step_s,  # Past the others of its first step.
        "to_s": start_s + sight.ended_s[rows] + 0.3 * step_s,
        "steps": sight.steps[rows],
        "weight": np.full(len(rows), min(_WORTH / max(len(rows), 1), 1) ** 0.5),
        "spread": spread,
    }
