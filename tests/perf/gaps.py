"""How often verdicts err where streams share steps or turns share a session, and how well stalls are explained."""

import numpy as np

from tests.support.stalling import (
    ENGINES,
    STALLS,
    STEPS,
    itl_rates,
    long_run,
    session_rates,
    stall_causes,
    wrong_share,
)

RUNS = 200


def measure():
    cases = [*((name, streams) for name in STEPS for streams in (4, 32, 128)), *((name, 0) for name in ENGINES)]
    for name, streams in cases:
        records = long_run(name, streams, 200_000 if streams else 60_000)
        for count in (600, 2000):
            yield _row(
                f"ITL, {name}{f', {streams} streams' * bool(streams)}, {count} requests",
                itl_rates(records, count, RUNS),
            )
    for turns, alike in ((4, 0.9), (10, 0.25), (10, 0.9), (30, 0.6)):
        for count in (360, 3000):
            label = f"TTFT, sessions of {turns} turns that set {alike:.0%} of its variance, {count} requests"
            yield _row(label, session_rates(count // turns, turns, alike, RUNS))
    for name in STALLS:
        runs = [stall_causes(name, 600, seed) for seed in range(10)]
        wrong, unknown = np.mean([(wrong_share(*run), run[0]["causes"].get("unknown", 0)) for run in runs], axis=0)
        yield f"Stalls' causes, {name}", f"wrong {wrong:.1%}, unknown {unknown:.1%}", "wrong at most 10%", wrong <= 0.1


def _row(label, rates):
    text = ", ".join(f"{key} {rate:.1%}" for key, rate in rates.items())
    return label, text, "met and missed at most 5%", max(rates["met"], rates["missed"]) <= 0.05
