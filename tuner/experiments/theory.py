"""Closed forms to hold a simulation against, where their assumptions are true of it."""

from dataclasses import dataclass

from msgspec.structs import replace

from benchmarks.stats.quantiles import share_lower, share_upper
from tuner.engine.profiles import textbook_profile
from tuner.experiments.figures import Figure
from tuner.experiments.outcomes import VariantOutcome
from tuner.policies.settings import Policies
from tuner.simulator.fleet import Fleet

_FULL_BATCH = 0.98
_ALPHA = 0.005  # On each side of a share. A curve has many points.
_NEEDS = {
    "multi-bin": "full static batches, true and uniform lengths, the textbook server, and no other policy or fault",
    "fan-out": "a sweep of fan_out that includes 1, and calls that are not hedged or retried",
}


@dataclass(frozen=True, kw_only=True)
class TheoryCurve:
    name: str
    points: list[tuple[VariantOutcome, float]]
    remark: str


def multi_bin_rps(*, batch: int, shortest_s: float, longest_s: float, bins: int) -> float:
    """Guldogan et al.: a saturated server, and service times that are uniform between the two."""
    waste_s = (longest_s - shortest_s) * (batch - 1) / (2 * (batch + 1))
    return batch / ((shortest_s + longest_s) / 2 + waste_s / bins)


def any_slow(share: float, calls: int) -> float:
    return 1 - (1 - share) ** calls


def why_not(theory: str) -> str:
    return f"The {theory} formula is left out, since it needs {_NEEDS[theory]}."


def _multi_bin(figure: Figure, series: list[VariantOutcome]) -> TheoryCurve | None:
    points = [(outcome, rate_rps) for outcome in series if (rate_rps := _saturated_rps(outcome))]
    if not points:
        return None
    gap = max(abs((outcome.value(figure) or 0) / rate_rps - 1) for outcome, rate_rps in points)
    remark = f"throughput differs from the closed form B / (m + D / K) by at most {gap:.2%}."
    return TheoryCurve(name="B / (m + D / K)", points=points, remark=remark)


def _saturated_rps(outcome: VariantOutcome) -> float | None:
    scenario = outcome.scenario
    lengths, batch, token_s = scenario.workload.output_lengths, scenario.settings.max_num_seqs, scenario.profile.step_s
    applies = (
        scenario.profile == textbook_profile(token_s)
        and scenario.workload.data is None
        and lengths.kind == "uniform"
        and scenario.fan_out == 1
        and replace(scenario.fleet, replicas=1) == Fleet(batching="static")
        and replace(scenario.policies, bins=1, batch_wait_s=0.0) == Policies()
        and (outcome.report["simulation"]["batch_size_mean"] or 0) >= _FULL_BATCH * batch
        and outcome.report["simulation"]["utilisation"] >= _FULL_BATCH
    )
    if not applies:
        return None
    shortest_s, longest_s, bins = lengths.first * token_s, lengths.longest * token_s, scenario.policies.bins
    return scenario.fleet.replicas * multi_bin_rps(batch=batch, shortest_s=shortest_s, longest_s=longest_s, bins=bins)


def _fan_out(figure: Figure, series: list[VariantOutcome]) -> TheoryCurve | None:
    single = next((outcome for outcome in series if outcome.scenario.fan_out == 1), None)
    widest = max(series, key=lambda outcome: outcome.scenario.fan_out)
    is_helped = any(each.scenario.policies.hedge or each.scenario.policies.retries for each in series)
    if single is None or single is widest or is_helped or any(each.value(figure) is None for each in series):
        return None
    share, (low, high) = (single.value(figure) or 0) / 100, _interval(single, figure)
    off = [
        f"{outcome.scenario.fan_out:,}"
        for outcome in series
        if _interval(outcome, figure)[1] < any_slow(low, outcome.scenario.fan_out)
        or _interval(outcome, figure)[0] > any_slow(high, outcome.scenario.fan_out)
    ]
    calls = widest.scenario.fan_out
    remark = (
        f"one call misses with p = {figure.format(100 * share)}, so 1 − (1 − p)^N gives "
        f"{figure.format(100 * any_slow(share, calls))} at N = {calls:,}, and the simulation "
        f"{figure.format(widest.value(figure))}. "
    )
    if off:
        remark += f"They part by more than the noise at N = {', '.join(off)}: the formula needs independent calls."
    else:
        remark += "They agree within the noise at every N."
    points = [(outcome, 100 * any_slow(share, outcome.scenario.fan_out)) for outcome in series]
    return TheoryCurve(name="1 − (1 − p)^N", points=points, remark=remark)


def _interval(outcome: VariantOutcome, figure: Figure) -> tuple[float, float]:
    share, count = (outcome.value(figure) or 0) / 100, outcome.report["requests"]["sent"]
    return share_lower(share, count, _ALPHA), share_upper(share, count, _ALPHA)


CURVES = {"multi-bin": _multi_bin, "fan-out": _fan_out}
