"""Engines at GPU scale, drawn at random. Their step times follow measured sweeps, and not the model that a twin fits.

The curve of a decoding step against the batch is measured. What prompts, drafts and context add to it is invented, from
the model's size and the card's published speed.
"""

import csv
import math
import os
from collections import defaultdict
from functools import cache, partial
from itertools import islice
from pathlib import Path
from random import Random

import numpy as np

from benchmarks.workloads.schedule import shapes
from benchmarks.workloads.spec import Workload
from tests.support.virtual_study import Case
from tuner.engine.profiles import EngineSettings, Profile, tokens_per_step
from tuner.engine.scheduler import Scheduler

SWEEPS = (
    Path(os.environ.get("TAILTUNER_SHARED_DATA") or Path(__file__).parents[3] / "shared")
    / "data/gpu-sweeps/mlenergy_max_num_seqs.csv"
)
KINDS = ("tpot", "stalls", "drafter", "sessions", "drift", "full cache")
# In turn, since a draw would nearly always keep the shortest: few engines serve long ones within 30 s.
_REPLIES = ("300..700", "400..1000", "1000..2000", "lognormal:550,2000", "300..700")
_FLOPS = {"H100": 450e12, "B200": 1000e12}  # What prefill gets of a card in bfloat16: about half of its peak.
_LONGEST_REPLY_S = 30  # On average.
_TILE_TOKENS = 64
_MOST_TOKENS = 1 << 14


class SweptScheduler(Scheduler):
    def __init__(self, profile, settings, *, steps_s, context, drafts, ridge, eager_s, seed=0):
        super().__init__(profile, settings, seed=seed)
        self._steps_s, self._context, self._drafts, self._ridge, self._eager_s = (
            steps_s,
            context,
            drafts,
            ridge,
            eager_s,
        )

    def _decoding_step_s(self):
        """The sweep had `context` tokens for each sequence. A draft token costs a share of a sequence."""
        width, count, (share, drafting) = self._settings.spec_width, self._decoders, self._drafts
        step_s = self._steps_s[min(int(count * (1 + share * width)), _MOST_TOKENS - 1)] + drafting * width
        return (
            step_s
            + max(self._kv_used - count * self._context, -0.5 * count * self._context) * self.profile.cached_token_s
        )

    def _prefill(self, budget):
        """Tokens are free below the ridge and padded to a tile, attention is quadratic, and such steps jitter."""
        context = self._prefilling[0].admitted_tokens - self._prefilling[0].to_prefill if self._prefilling else 0
        tokens, prefilled = super()._prefill(budget)
        if not tokens:
            return 0, prefilled
        decoding, token_s = self._decoders * (1 + self._settings.spec_width), self.profile.prefill_token_s
        padded = -(-(tokens + decoding) // _TILE_TOKENS) * _TILE_TOKENS
        charged = max(padded - max(decoding, self._ridge), 0) + tokens * (context + tokens / 2) / 40_000
        return (charged + self._eager_s / token_s) * self._rng.lognormvariate(0, 0.04), prefilled


@cache
def _series():
    """Of each sweep: its name, the time of a prompt's token, its usual context, and a step's time for each batch."""
    rows = defaultdict(list)
    with SWEEPS.open(newline="") as file:
        for row in csv.DictReader(file):
            if row["task"] != "gpqa":
                rows[tuple(row.values())[:8]].append(row)
    found = []
    for points in rows.values():
        first, points = (
            points[0],
            sorted((float(each["avg_batch_size"]), float(each["median_itl_ms"])) for each in points),
        )
        batches, steps_s = np.array(points).T / [[1], [1000]]
        if len(points) >= 6 and batches[-1] >= 180:
            steps_s, every = np.maximum.accumulate(steps_s), np.arange(_MOST_TOKENS)
            slope = (steps_s[-1] - steps_s[-3]) / (batches[-1] - batches[-3])
            curve_s = np.interp(every, batches, steps_s) + np.maximum(every - batches[-1], 0) * max(slope, 5e-5)
            gpus = int(first["num_gpus"])
            flops = _FLOPS[first["gpu_model"]] * gpus**0.8 * (1.5 if "8" in first["weight_precision"] else 1)
            token_s = 2e9 * float(first["activated_params_billions"]) / flops * (1 + ("MoE" in first["architecture"]))
            name = f"{first['model_id'].partition('/')[2]} on {gpus} {first['gpu_model']}"
            found.append((name, token_s, 300 + float(first["avg_output_len"]) / 2, curve_s))
    return found


def gpu_case(seed):
    """A batch of 32 to 256 just meets its SLO, its capacity about 2 to 15 req/s, and a reply at most 30 s."""
    rng = Random(f"gpu engine {seed}")
    while not (case := _drawn(rng, KINDS[seed % len(KINDS)], seed)):
        pass
    return case


def _drawn(rng, kind, seed):
    name, token_s, context, curve_s = rng.choice(_series())
    has_sessions, width = kind == "sessions", rng.choice([3, 5]) * (kind == "drafter" or rng.random() < 0.15)
    prompts = ["200..1200", "lognormal:600,6000", "lognormal:1500,8000"] if kind in ("tpot", "drafter") else []
    workload = Workload(
        prompt_tokens=rng.choice(prompts or ["lognormal:800,6000", "lognormal:1500,10000", "1000..4000"]),
        output_tokens=_REPLIES[seed % len(_REPLIES)],
        **{"turns": "2..4", "think_time": "1s..5s"} if has_sessions else {},
    )
    turns = [turn for first in islice(shapes(workload, 0), 400) for turn in first.turns]
    fresh, held, output = np.mean(
        [(t.prompt_tokens - t.reusable_tokens, t.prompt_tokens, t.output_tokens) for t in turns], 0
    )
    batch, acceptance = round(math.exp(rng.uniform(math.log(32), math.log(256)))), rng.uniform(0.45, 0.8)
    cached_token_s = rng.uniform(0.1, 0.3) * (curve_s[128] - curve_s[16]) / 112 / context
    drafts = rng.uniform(0.2, 0.6), rng.uniform(0.02, 0.06) * curve_s[8]
    step_s = (
        curve_s[int(batch * (1 + drafts[0] * min(width, 2)))] + batch * (held + output / 2 - context) * cached_token_s
    )
    yielded = tokens_per_step(acceptance, min(width, 2))
    rate_rps = 1 / (output / yielded * step_s / batch + fresh * token_s)
    if not (2.5 < rate_rps < 17 and batch / rate_rps < _LONGEST_REPLY_S and rate_rps * fresh * token_s < 0.6):
        return None
    longest_s = workload.prompt_lengths.longest * token_s * 1.3 + 2 * step_s
    ttft = f"ttft:p99<={longest_s * rng.uniform(3, 6) * 1000:.0f}ms"
    tpot, itl = (
        f"tpot:p99<={1100 * batch / rate_rps / output:.1f}ms",
        f"itl:p99<={step_s * rng.uniform(1.6, 3) * 1000:.0f}ms",
    )
    limits = {"tpot": [tpot], "drafter": [tpot], "drift": [tpot, itl], "full cache": [rng.choice([tpot, itl])]}
    room = rng.uniform(0.7, 1.0) if kind == "full cache" else rng.uniform(2, 4)
    start_rps = rate_rps * 400 / len(turns) * math.exp(rng.uniform(math.log(0.15), 0))
    return Case(
        name=f"{seed}, {kind}: {name}",
        profile=Profile(
            step_s=curve_s[0],
            prefill_token_s=token_s,
            cached_token_s=cached_token_s,
            acceptance=acceptance,
            kv_tokens=max(round(room * batch * (held + output / 2)), 65_536),
            overhead_s=rng.uniform(0.003, 0.02),
            plans_ahead=True,
            context_tokens=65_536,
        ),
        scheduler=partial(
            SweptScheduler,
            steps_s=curve_s.tolist(),
            context=context,
            drafts=drafts,
            ridge=rng.choice([0, 128, 256]),
            eager_s=rng.uniform(0, 0.15) * curve_s[8],
        ),
        workload=workload,
        slo=",".join([ttft, *limits.get(kind, [itl])]),
        knobs=f"rate={start_rps / 16:.3f}..{start_rps * 16:.2f} max_num_seqs=1..1024 max_num_batched_tokens=64..16384 "
        f"spec_width=0..{8 if width else 0}",
        start=f"rate={start_rps:.2f} spec_width={width}",
        defaults=EngineSettings(max_num_seqs=1024, max_num_batched_tokens=8192),
        noise=0.0,
        wander=rng.uniform(0.002, 0.008),
        drift=rng.choice([0.03, 0.06, -0.03]) * (kind == "drift"),
        shows_metrics=rng.random() < 0.85,
        is_live=True,
        restart_s=rng.uniform(100, 300),
    )
