"""How the users of a closed loop behave, in measurement and in simulation alike."""

from benchmarks.workloads.spec import Load

FAILURE_PAUSE_S = 0.05  # Without it, a user would spin against a server that refuses at once.


def stagger_span_s(load: Load) -> float:
    """The longest that users' first requests are spread over. Users who start together stay in step for good."""
    if load.warmup_s:
        return 0.8 * load.warmup_s
    return min(1.0, load.duration_s / 20) if load.duration_s else 0.25
