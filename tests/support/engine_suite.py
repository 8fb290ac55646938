"""Simulated engines and workloads that differ in kind. Their figures are invented, in the range of 1B to 8B models."""

from dataclasses import replace
from random import Random

from benchmarks.workloads.spec import Workload
from tests.support.other_engines import Padded, Roofline, Thrashing
from tests.support.virtual_study import Case
from tuner.engine.profiles import Profile

SMALL = Profile(
    step_s=0.006,
    sequence_s=0.00012,
    prefill_token_s=0.00003,
    cached_token_s=4e-8,
    draft_token_s=0.00012,
    acceptance=0.25,
    kv_tokens=400_000,
)
LARGE = replace(SMALL, step_s=0.012, sequence_s=0.0001, prefill_token_s=0.00005, cached_token_s=6e-8)
CHAT = Workload(prompt_tokens="lognormal:200,1000", output_tokens="32..128")
LONG_PROMPTS = Workload(prompt_tokens="1000..3000", output_tokens="16..64")
CLOSED = "concurrency=1..256 max_num_seqs=1..256 spec_width=0..8"
OPEN = "rate=1..200 max_num_seqs=1..256 spec_width=0..8"
TOKENS = "max_num_batched_tokens=256..16384"

SUITE = (
    Case(
        name="speculation hurts",
        profile=SMALL,
        workload=Workload(prompt_tokens="64", output_tokens="64"),
        slo="e2e:p99<=1.2s",
        knobs=CLOSED,
        start="concurrency=8 max_num_seqs=8 spec_width=8",
    ),
    Case(
        name="speculation helps",
        profile=replace(LARGE, acceptance=0.75, draft_token_s=0.00004),
        workload=CHAT,
        slo="e2e:p99<=2s",
        knobs=CLOSED,
        start="concurrency=8 max_num_seqs=8 spec_width=0",
    ),
    Case(
        name="KV-bound",
        profile=replace(LARGE, kv_tokens=40_000),
        workload=Workload(prompt_tokens="400..1200", output_tokens="64..256"),
        slo="e2e:p99<=8s",
        knobs=f"{CLOSED} gpu_memory_utilization=0.5..0.95",
        start="concurrency=16 max_num_seqs=32 spec_width=0 gpu_memory_utilization=0.6",
    ),
    Case(
        name="long prompts, compute-bound",
        profile=LARGE,
        workload=LONG_PROMPTS,
        slo="e2e:p99<=4s",
        knobs=f"{CLOSED} {TOKENS}",
        start="concurrency=8 max_num_seqs=64 spec_width=0 max_num_batched_tokens=256",
    ),
    Case(
        name="several objectives",
        profile=replace(LARGE, acceptance=0.6, draft_token_s=0.00005),
        workload=Workload(prompt_tokens="lognormal:400,2000", output_tokens="32..128"),
        slo="ttft:p99<=500ms,tpot:p95<=30ms,e2e:p99<=4s",
        knobs=f"{CLOSED} {TOKENS}",
        start="concurrency=4 max_num_seqs=8 spec_width=0 max_num_batched_tokens=8192",
    ),
    Case(
        name="regions that crash",
        profile=replace(SMALL, acceptance=0.7, draft_token_s=0.00005),
        workload=CHAT,
        slo="e2e:p99<=2s",
        knobs=CLOSED,
        start="concurrency=8 max_num_seqs=8 spec_width=0",
        crashes=lambda settings: settings.max_num_seqs > 96 or settings.spec_width > 5,
    ),
    Case(
        name="noisy, with no metrics",
        profile=SMALL,
        workload=CHAT,
        slo="e2e:p99<=3s",
        knobs=CLOSED,
        start="concurrency=16 max_num_seqs=4 spec_width=4",
        noise=0.04,
        shows_metrics=False,
    ),
    Case(
        name="slow drift",
        profile=LARGE,
        workload=CHAT,
        slo="e2e:p99<=4s",
        knobs=CLOSED,
        start="concurrency=8 max_num_seqs=16 spec_width=2",
        drift=0.12,
    ),
    Case(
        name="shared prefix, places have a cost",
        profile=LARGE,
        workload=Workload(prompt_tokens="1100..1400", output_tokens="32..96", shared_prefix_tokens=1000),
        slo="e2e:p99<=3s",
        knobs=f"{CLOSED} prefix_caching=off,on",
        start="concurrency=8 max_num_seqs=16 spec_width=0 prefix_caching=off",
        place_cost_s=0.00002,
    ),
    Case(
        name="open loop, e2e",
        profile=SMALL,
        workload=CHAT,
        slo="e2e:p99<=3s",
        knobs=OPEN,
        start="rate=5 max_num_seqs=8 spec_width=4",
    ),
    Case(
        name="open loop, TTFT and TPOT",
        profile=replace(LARGE, acceptance=0.7, draft_token_s=0.00004),
        workload=CHAT,
        slo="ttft:p99<=400ms,tpot:p99<=30ms",
        knobs=f"{OPEN} {TOKENS}",
        start="rate=5 max_num_seqs=16 spec_width=0 max_num_batched_tokens=512",
    ),
    Case(
        name="open loop, loose limit",
        profile=SMALL,
        workload=Workload(prompt_tokens="128", output_tokens="32"),
        slo="e2e:p99<=5s",
        knobs="rate=1..400 max_num_seqs=1..64 spec_width=0..8",
        start="rate=20 max_num_seqs=4 spec_width=0",
    ),
)

# A twin's step model is wrong for these, as it is in part for any real server.
UNLIKE_THE_TWIN = (
    Case(
        name="open loop, padded batches",
        profile=replace(SMALL, sequence_s=0.0003),
        workload=CHAT,
        slo="e2e:p99<=3s",
        knobs=OPEN,
        start="rate=5 max_num_seqs=8 spec_width=4",
        scheduler=Padded,
    ),
    Case(
        name="open loop, roofline",
        profile=replace(LARGE, sequence_s=0.0002, prefill_token_s=0.0001, acceptance=0.6, draft_token_s=0.0001),
        workload=CHAT,
        slo="ttft:p99<=800ms,e2e:p99<=4s",
        knobs=OPEN,
        start="rate=3 max_num_seqs=8 spec_width=0",
        scheduler=Roofline,
    ),
    Case(
        name="open loop, large batches thrash",
        profile=SMALL,
        workload=CHAT,
        slo="e2e:p99<=4s",
        knobs=OPEN,
        start="rate=5 max_num_seqs=8 spec_width=0",
        scheduler=Thrashing,
    ),
)


def drawn_case(seed):
    """An engine, a workload and a poor start, all drawn at random."""
    rng = Random(f"case {seed}")
    profile = Profile(
        step_s=rng.uniform(0.004, 0.02),
        sequence_s=rng.uniform(0.00005, 0.0004),
        prefill_token_s=rng.uniform(0.00001, 0.0001),
        cached_token_s=rng.uniform(1e-8, 1e-7),
        draft_token_s=rng.uniform(0.00002, 0.0003),
        acceptance=rng.uniform(0.1, 0.85),
        kv_tokens=rng.choice([30_000, 100_000, 400_000]),
    )
    prompt, output, is_open = rng.choice([64, 256, 1024]), rng.choice([16, 48, 96]), seed % 3 == 0
    unloaded_s = 1.5 * (output * profile.step_s + prompt * profile.prefill_token_s)
    most_sequences = rng.choice([48, 160, 999])
    return Case(
        name=f"drawn at random {seed}, {'open' if is_open else 'closed'} loop",
        profile=profile,
        workload=Workload(
            prompt_tokens=f"{prompt // 2}..{prompt * 3 // 2}", output_tokens=f"{output // 2}..{output * 3 // 2}"
        ),
        slo=f"e2e:p99<={unloaded_s * rng.uniform(2.5, 6):.2f}s",
        knobs=f"{'rate=0.5..400 max_num_seqs=1..256 spec_width=0..8' if is_open else CLOSED} {TOKENS}",
        start=f"{'rate=3' if is_open else 'concurrency=8'} max_num_seqs={rng.choice([2, 8, 32])} "
        f"spec_width={rng.choice([0, 4, 8])} max_num_batched_tokens={rng.choice([512, 2048])}",
        crashes=lambda settings: settings.max_num_seqs > most_sequences,
        noise=rng.choice([0.005, 0.02]),
    )


def drawn_unlike_the_twin(seed):
    """Half are open loops, and each kind of step time comes with both loops."""
    scheduler, case = (Padded, Roofline, Thrashing)[seed // 2 % 3], drawn_case(3 * seed + seed % 2)
    loop = case.name.partition(", ")[2]
    return replace(case, name=f"drawn {scheduler.__name__.lower()} {seed}, {loop}", scheduler=scheduler)
