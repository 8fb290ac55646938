"""How often verdicts err and intervals cover, over 1,000 simulated runs of each process."""

from tests.support import lucky_runs
from tests.support.queues import PROCESSES, goodput_coverage, verdict_rates

RUNS = 1000


def measure():
    for name in PROCESSES:
        for count in (300, 3000):
            rates = verdict_rates(name, count, RUNS)
            covered = ", ".join(f"{key} {rates[key]:.1%}" for key in ("p50", "p95", "p99"))
            text = f"met {rates['met']:.1%}, missed {rates['missed']:.1%}; intervals cover {covered}"
            yield f"{name}, {count} requests", text, "met at most 5%", rates["met"] <= 0.05
    for name in lucky_runs.PROCESSES:
        for count in (600, 3000):
            _, wrong, after_bursts, bursts = lucky_runs.met_rates(name, count, RUNS)
            text = f"met {wrong:.1%}, and {after_bursts:.1%} of the {bursts} runs that had their bursts"
            plain, _, right, _ = lucky_runs.met_rates(name, count, RUNS // 2, 1.4)
            text += f"; at 1.4 times that limit, {right:.0%} of such runs, against {plain:.0%} with no allowance"
            yield (
                f"Allowing for luck: {name}, {count} requests",
                text,
                "met at most 5%",
                max(wrong, after_bursts) <= 0.05,
            )
    share = goodput_coverage(RUNS)
    yield "Goodput's interval, M/M/1 at 80%", f"covers {share:.1%}", "95%", share >= 0.95
