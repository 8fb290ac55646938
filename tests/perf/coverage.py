"""How often verdicts err and intervals cover, over 1,000 simulated runs of each process."""

from tests.support.queues import PROCESSES, goodput_coverage, verdict_rates

RUNS = 1000


def measure():
    for name in PROCESSES:
        for count in (300, 3000):
            rates = verdict_rates(name, count, RUNS)
            covered = ", ".join(f"{key} {rates[key]:.1%}" for key in ("p50", "p95", "p99"))
            text = f"met {rates['met']:.1%}, missed {rates['missed']:.1%}; intervals cover {covered}"
            yield f"{name}, {count} requests", text, "met at most 5%", rates["met"] <= 0.05
    share = goodput_coverage(RUNS)
    yield "Goodput's interval, M/M/1 at 80%", f"covers {share:.1%}", "95%", share >= 0.95
