"""What one step of a shift has shown: the new replicas against the SLO, and against the old on the same traffic."""

from typing import Any

from benchmarks.reports.comparison import regressions
from benchmarks.reports.objectives import INCONCLUSIVE, MET, MISSED, good_requests
from benchmarks.slo import Slo
from console.gateways.traffic import report_on
from gateway.records import Record, as_records
from tuner.guard import early_stop_rule, probe_verdict, requests_needed

PASSED, WORSE = "passed", "worse"
_FEWEST_REQUESTS = 30
_SHOWN = ("source", "requests", "attainment", "ttft_ms", "e2e_ms")


def is_clearly_lost(new: list[Record], slo: Slo) -> bool:
    records, rule = as_records(new, start_s=0), early_stop_rule(slo)
    return int((~good_requests(records, slo)).sum()) >= max(rule.misses, min(rule.share, 1) * len(records))


def judge_step(
    old: list[Record], new: list[Record], slo: Slo, *, look: int, is_last: bool, is_comparable: bool
) -> dict[str, Any]:
    """The last step must prove the SLO. An earlier one need only be within it, since it has few requests."""
    before, after = report_on(old, slo), report_on(new, slo)
    verdict, count = probe_verdict([as_records(new, start_s=0)], slo, look), after["requests"]["sent"] if after else 0
    no_rates = {"goodput_rps": None}  # The two get different shares.
    worse = regressions(before | no_rates, after | no_rates) if before and after and is_comparable else []
    if after and (verdict == MISSED or is_clearly_lost(new, slo)):
        late = round(count * (1 - after["attainment"]))
        result, why = MISSED, f"The new replicas missed the SLO: {late:,} of {count:,} requests were late or failed."
    elif worse:
        result, why = WORSE, f"On the same traffic, the new replicas are worse than the old. {' '.join(worse)}"
    elif verdict == MET or (not is_last and after and after["within_slo"] and count >= _FEWEST_REQUESTS):
        standing = "met the SLO" if verdict == MET else "were within the SLO as measured"
        result, why = PASSED, f"The new replicas {standing} over {count:,} requests."
    else:
        needed = requests_needed(slo, look) if is_last else _FEWEST_REQUESTS
        doubt = f"it takes at least {needed:,}" if count < needed else "too many were late to be sure"
        result, why = INCONCLUSIVE, f"The new replicas got {count:,} requests, and {doubt}."
    sides = {side: each and {key: each[key] for key in _SHOWN} for side, each in (("old", before), ("new", after))}
    return {"result": result, "why": why, "compared": is_comparable and bool(before), **sides}
