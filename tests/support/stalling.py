"""Replies with known gaps: streams that share the steps of a made-up engine, and runs of the simulated one."""

from collections import Counter
from dataclasses import replace

import numpy as np
from scipy.signal import lfilter

from benchmarks.record_layout import GAP_BINS_PER_E, GAP_COUNT_BITS, GAP_KNEE_S
from benchmarks.records import Records
from benchmarks.reports.conditions import find_window
from benchmarks.reports.objectives import judged_sample, latency_sample
from benchmarks.reports.stalls import explain_stalls
from benchmarks.slo import Objective
from benchmarks.stats.quantiles import Sample, share_upper
from benchmarks.workloads.spec import Load, Workload
from tests.support.simulating import scenario_of
from tuner.engine.profiles import EngineSettings, Profile
from tuner.engine.scheduler import Scheduler, Sequence
from tuner.simulator.simulation import simulate

LEVELS = {"p50": 0.5, "p95": 0.95, "p99": 0.99}
GPU = Profile(
    step_s=0.008,
    sequence_s=0.0001,
    prefill_token_s=0.00004,
    cached_token_s=0.00000004,
    draft_token_s=0,
    acceptance=0,
    kv_tokens=400_000,
    context_tokens=8192,
)


def records_with(gaps_s, *, first_s=None, ttft_s=0.1, **columns):
    """`gaps_s` has a row for each reply. By default, each begins when the one before ends."""
    gaps_s = np.asarray(gaps_s, float)
    decode_s, rows = gaps_s.sum(axis=1), np.arange(len(gaps_s))
    first_s = np.cumsum(decode_s + ttft_s) - decode_s if first_s is None else first_s
    bins = (GAP_BINS_PER_E * np.log1p(gaps_s / GAP_KNEE_S)).astype(int)
    keys, counts = np.unique(rows[:, None] * 4096 + bins, return_counts=True)
    defaults = {
        "due_s": np.maximum(first_s - ttft_s, 0),
        "ttft_s": ttft_s,
        "e2e_s": ttft_s + decode_s,
        "prompt_tokens": 100,
        "output_tokens": gaps_s.shape[1] + 1,
        "max_itl_s": gaps_s.max(axis=1),
        "stall_ended_s": ttft_s + gaps_s.cumsum(axis=1)[rows, gaps_s.argmax(axis=1)],
        "gap_bins": np.bincount(keys // 4096),
    }
    table = (keys % 4096 << GAP_COUNT_BITS | counts).astype("<u4").tobytes()
    return Records.from_columns(labels=("", "http_500", "unfinished"), gaps=table, **defaults | columns)


def sharing(steps_s, streams, rng, *, length=100):
    """Replies of `length` gaps that join the steps at random, `streams` at a time on average."""
    joined = np.sort(rng.integers(0, len(steps_s) - length, int((len(steps_s) - length) * streams / length)))
    gaps_s = steps_s[joined[:, None] + np.arange(length)]
    return records_with(gaps_s, first_s=(np.cumsum(steps_s) - steps_s)[joined] + 0.1)


def _steps(rng, count):
    return 0.02 * rng.lognormal(0, 0.05, count)


def _spells(length, share, *, fixed=False):
    """Slow steps of about 100 ms, `length` in a row on average."""

    def draw(rng, count):
        steps_s = _steps(rng, count)
        for start in np.flatnonzero(rng.random(count) < share / length):
            spell = steps_s[start : start + (length if fixed else rng.geometric(1 / length))]
            spell += 0.08 * rng.lognormal(0, 0.3)
        return steps_s

    return draw


STEPS = {
    "Poisson prefills": _spells(1, 0.03),
    "rare freezes": lambda rng, n: _steps(rng, n) + (rng.random(n) < 0.012) * rng.lognormal(0, 0.5, n),
    "bursts of 5 steps": _spells(5, 0.012),
    "bursts of 20 steps": _spells(20, 0.02),
    "drifting batch": lambda rng, n: _steps(rng, n) * np.exp(lfilter([0.02], [1, -0.995], rng.normal(size=n))),
}
ENGINES = {
    "simulated engine, open arrivals": {"rate_rps": 8},
    "simulated engine, bursty arrivals": {"rate_rps": 6, "arrivals": "gamma", "burstiness": 0.3},
    "simulated engine, 128 users": {"concurrency": 128},
}


def engine_run(prompts="lognormal:400,6000", outputs="lognormal:200,1000", *, profile=GPU, **fields):
    workload = Workload(prompt_tokens=prompts, output_tokens=outputs)
    settings = {"max_num_seqs": 256, "max_num_batched_tokens": 8192, "seed": 1, "warmup_s": 0} | fields
    scenario = scenario_of(workload, profile=profile, **settings)
    return scenario, simulate(scenario)


def long_run(name, streams, requests):
    if name in ENGINES:
        return engine_run(requests=requests + 1000, **ENGINES[name])[1].records.where(slice(500, -500))
    rng = np.random.default_rng(2026)
    return sharing(STEPS[name](rng, requests * 100 // streams), streams, rng)


def itl_rates(records, count, runs):
    """Over stretches of a long run: how often a limit at its p99 is judged, and each interval holds the truth.

    `naive` counts every gap as independent, and `power` is how often twice the p99 is met.
    """
    whole = latency_sample(records, "itl")
    truth = {level: whole.percentile(level) for level in LEVELS.values()}
    # A limit is placed a bin to the side on which the verdict would be wrong.
    below_s, above_s = (truth[0.99] + side * 0.005 * (truth[0.99] + GAP_KNEE_S) for side in (-1.01, 1.01))
    outcomes = []
    for start in np.linspace(0, len(records) - count, runs, dtype=int):
        part = records.where(slice(start, start + count))
        sample = judged_sample([part], Objective(metric="itl", percentile=99, limit_s=1))
        outcomes.append(
            {
                "met": sample.is_surely_within(0.99, below_s, 0.05),
                "missed": sample.is_surely_beyond(0.99, above_s, 0.05),
                "naive": share_upper(sample.misses(below_s) / sample.count, sample.count, 0.05) <= 0.01,
                "power": sample.is_surely_within(0.99, 2 * truth[0.99], 0.05),
            }
            | {
                key: sample.lower_bound(p, 0.025) <= truth[p] <= sample.upper_bound(p, 0.025)
                for key, p in LEVELS.items()
            }
        )
    return {key: float(np.mean([outcome[key] for outcome in outcomes])) for key in outcomes[0]}


def sessions_of(rng, count, turns, alike):
    """TTFTs are lognormal, with that share of their variance set by the session. 64 sessions are under way."""
    normal = rng.normal(size=(count, 1)) * np.sqrt(alike) + rng.normal(size=(count, turns)) * np.sqrt(1 - alike)
    due_s = np.arange(count)[:, None] / 64 * turns + rng.exponential(1, (count, turns)).cumsum(axis=1)
    order = np.argsort(due_s, axis=None)
    return Records.from_columns(
        due_s=due_s.flat[order],
        ttft_s=np.exp(normal.flat[order] / 2),
        session=order // turns + 1,
        turn=order % turns + 1,
        turns=turns,
    )


def session_rates(count, turns, alike, runs):
    """How often a limit at the true p99 TTFT is judged. `naive` takes no notice of the sessions."""
    rng, truth_s, outcomes = np.random.default_rng(2026), np.exp(2.3263 / 2), []
    for _ in range(runs):
        sample = latency_sample(sessions_of(rng, count, turns, alike), "ttft")
        outcomes.append(
            {
                "met": sample.is_surely_within(0.99, truth_s, 0.05),
                "missed": sample.is_surely_beyond(0.99, truth_s, 0.05),
                "naive": Sample(sample.values).is_surely_within(0.99, truth_s, 0.05),
                "p99": sample.lower_bound(0.99, 0.025) <= truth_s <= sample.upper_bound(0.99, 0.025),
            }
        )
    return {key: float(np.mean([outcome[key] for outcome in outcomes])) for key in outcomes[0]}


STALLS = {
    "long prompts": {},
    "long prompts, in chunks": {"budget": 2048},
    "long prompts, near capacity": {"rate_rps": 15},
    "long prompts, 4 replicas": {"replicas": 4},
    "a full KV cache": {"median_prompt": 100, "kv_tokens": 8200, "rate_rps": 55},
    "long prompts and a full KV cache": {"kv_tokens": 14_000},
    "pauses of 300 ms, short prompts": {"median_prompt": 100, "rate_rps": 40, "pause_s": 0.3},
    "pauses of 300 ms, long prompts in small chunks": {"budget": 512, "rate_rps": 12, "pause_s": 0.3},
    "pauses of 300 ms, long prompts": {"pause_s": 0.3},
    "pauses of 3 s, long prompts": {"pause_s": 3, "rate_rps": 4},
}


def _stepped(rng, requests, *, rate_rps=8, median_prompt=800, budget=8192, kv_tokens=400_000, pause_s=0, length=100):
    """The simulated engine, timed step by step apart from the simulator, with the true cause of each longest gap."""
    engine = Scheduler(replace(GPU, kv_tokens=kv_tokens), EngineSettings(max_num_batched_tokens=budget))
    due_s = np.cumsum(rng.exponential(1 / rate_rps, requests))
    prompts = np.minimum(rng.lognormal(np.log(median_prompt), 0.8, requests), 7000).astype(int)
    tokens, streams, samples, now_s, sent, steps = [[] for _ in due_s], {}, [], 0.0, 0, 0
    while sent < requests or not engine.is_idle:
        now_s = max(now_s, due_s[sent]) if engine.is_idle else now_s
        while sent < requests and due_s[sent] <= now_s:
            engine.add(sequence := Sequence(int(prompts[sent]), length + 1))
            streams[sequence], sent = tokens[sent], sent + 1
        if not samples or now_s > samples[-1]["time_s"] + 2:
            samples.append({"time_s": now_s, "preemptions": engine.counters.preemptions})
        step, paused_s = engine.advance(), pause_s * (rng.random() < 0.002)
        now_s, steps = now_s + step.duration_s + paused_s, steps + 1
        for sequence in [*engine.running, *step.finished]:
            if engine.generated(sequence) > len(streams[sequence]):
                streams[sequence].append((now_s, steps, paused_s))
    times_s, numbers, pauses_s = np.array(tokens).transpose(2, 0, 1)
    longest = np.arange(requests), np.diff(times_s).argmax(axis=1)
    causes = np.select(
        [np.diff(numbers)[longest] > 1, pauses_s[:, 1:][longest] > 0], ["preemption", "pause"], "prefill"
    )
    first_s = times_s[:, 0]
    return (
        records_with(np.diff(times_s), first_s=first_s, ttft_s=first_s - due_s, prompt_tokens=prompts),
        causes,
        samples,
    )


def stall_causes(name, requests, seed=1):
    """What the report finds, and the truth: each cause's share of the stalled time."""
    options, rng = dict(STALLS[name]), np.random.default_rng(seed)
    replicas = options.pop("replicas", 1)
    parts, causes, samples = zip(
        *(_stepped(rng, requests // replicas, **options) for _ in range(replicas)), strict=True
    )
    records, truth = Records.join(parts), Counter()
    found = explain_stalls(records, find_window(records, Load()), (), samples[0])
    for cause, longest_s in zip(
        np.concatenate(causes), np.concatenate([each["max_itl_s"] for each in parts]), strict=True
    ):
        truth[str(cause)] += float(longest_s) * (longest_s * 1000 > found["over_ms"])
    return found, {cause: float(seconds / truth.total()) for cause, seconds in truth.most_common() if seconds}


def wrong_share(found, truth):
    """Of the stalled time, what is put down to a cause beyond that cause's true share."""
    return sum(max(0, share - truth.get(cause, 0)) for cause, share in found["causes"].items() if cause != "unknown")
