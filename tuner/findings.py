"""What a study found: the gain and where it came from, how far it can be trusted, and why each trial lost."""

import math
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

from benchmarks.engines.knobs import LOAD_KNOBS
from benchmarks.engines.parallelism import PARALLEL_KNOBS
from benchmarks.reports.wording import describe_objective
from benchmarks.stats.intervals import difference
from tuner.searches.base import Search
from tuner.trials import Trial

TEXT_SENSITIVE_KNOBS = ("spec_width", "spec_method", "prefix_caching")
_NEED_A_PERSON = {
    "synthetic_text",
    "part_of_trace",
    "changes_output",
    "unconfirmed",
    "crashed",
    "moved",
    "changes_gpus",
}
_MOVED = (
    "The server's address was changed before the study was resumed. If that is another machine, its trials do not "
    "compare with the earlier ones: start a new study."
)
_NOTABLE_DRIFT = 0.05
_SPARE_SPREADS = 5  # Standard deviations of a Poisson count. A batch varies more, since a large one is slow.
_FEWEST_FOR_DRIFT = 12  # Requests.


def find(
    search: Search,
    *,
    real_text: bool,
    output_changing: set[str],
    price_per_hour: float | None,
    has_moved: bool = False,
    peak_rps: float | None = None,
    qualities: Mapping[int | None, dict[str, Any]] | None = None,
) -> dict[str, Any]:
    """Trials are named by their numbers, also in `qualities`, which has the verdicts on their answers."""
    best, baseline, own_best = search.best(), search.baseline(), search.baseline_at_best_load()
    drift, proved = search.drift() or _drift(search.trials), _proved(search, best)
    real_drift = abs(drift["share"]) if drift and drift["exceeds_noise"] else 0.0
    gain = partial(_gain, search, price_per_hour=price_per_hour or 1.0, drift=real_drift)
    findings: dict[str, Any] = {
        "goal": search.plan.goal,
        "baseline": baseline and baseline.number,
        "best": best and best.number,
        "baseline_at_best_load": own_best and own_best.number,
        "nearest": None if best or not (nearest := search.nearest()) else nearest.number,
        "confirmed": bool(best and search.is_confirmed(best)),
        "gain": gain(baseline, best) if own_best or not search.seeks_best_load else None,
        "gain_from_load": gain(search.trials[0] if search.trials else None, own_best),
        "gain_from_engine": gain(own_best, best),
        "proved": proved and proved.number,
        "capacity": search.capacity(),
        "admission": best and _admission(search, best),
        "flags_measured": bool(best) and any(_ran_as_flags(search, trial, best) for trial in search.trials),
        "drift": drift,
        "unjudged": [trial.number for trial in search.unjudged()],
        "lost_s": {str(trial.number): trial.outcome.lost_s for trial in search.trials if trial.outcome.lost_s},
        "settings_tried": len({repr(sorted(trial.setting.items())) for trial in search.trials}),
        "outcomes": {str(trial.number): _outcome(search, trial, best) for trial in search.trials},
    }
    quality = (qualities or {}).get(best.number) if best else None
    warnings = list(_warnings(search, findings, best, real_text, output_changing, quality))
    warnings += [("moved", _MOVED)] if has_moved else []
    blocking = _NEED_A_PERSON & {code for code, _ in warnings}
    blocking -= {"changes_output"} if quality and quality["verdict"] == "same" else set()
    is_in_doubt = bool(blocking or (best and _effects_of_drift(findings, best)))
    proved_rps = (proved and _requests_per_s(search, proved)) or None
    covers_peak = bool(proved_rps and peak_rps is not None and proved_rps >= peak_rps)
    return findings | {
        "warnings": [
            {"code": code, "message": message} | ({"quality": quality} if code == "changes_output" else {})
            for code, message in warnings
        ],
        "needs_a_person": is_in_doubt,
        "proved_rps": proved_rps,
        "safe_to_automate": bool(best and not is_in_doubt and (best.report["verdict"] == "met" or covers_peak)),
    }


def _proved(search: Search, best: Trial | None) -> Trial | None:
    """Only a load that was fixed beforehand counts: of many probes, one may be `met` by luck."""
    alike = (trial for trial in search.trials if best and trial.setting == best.setting and trial.load <= best.load)
    met = (
        trial
        for trial in alike
        if trial.report.get("verdict") == "met" and (trial is best or search.is_confirmed(trial))
    )
    return max(met, key=lambda trial: trial.load, default=None)


def _requests_per_s(search: Search, trial: Trial) -> float:
    """A proof's arrivals are worse than its rate. A closed loop says nothing of what open traffic would meet."""
    return (trial.proposal.load.rate_rps or 0.0) * search.plan.sessions.turns


def _ran_as_flags(search: Search, trial: Trial, best: Trial | None) -> bool:
    if (started := search.started_with(trial)) is None:  # Then even the baseline's knobs may have been set live.
        started = {name: value for name, value in search.plan.own_knobs.items() if name in trial.setting}
    return bool(best and trial.knobs == best.knobs and trial.within_slo and started == trial.setting)


def _admission(search: Search, best: Trial) -> dict[str, int] | None:
    """A limit on requests in flight that the winner's load hardly ever reaches, if a higher load was seen to miss."""
    judged = (
        each for each in search.trials if each.setting == best.setting and not (each.is_glimpse or each.is_unjudged)
    )
    missed = [
        each for each in judged if each.load > best.load and (each.failed or (each.count and not each.within_slo))
    ]
    # A search that had no time to confirm a load may have nothing better than the one that it started from.
    if not (missed and search.plan.load_dimension) or (search.seeks_best_load and not search.is_confirmed(best)):
        return None
    metrics, usual = (
        best.report["server_metrics"] or {},
        (best.report["throughput_rps"] or 0) * best.report["e2e_ms"]["mean"] / 1000,
    )
    load = best.proposal.load
    most = max(
        usual + _SPARE_SPREADS * math.sqrt(usual / min(load.gap_shape, 1)),
        1.2 * sum(metrics.get(f"{each}_max") or 0 for each in ("running", "waiting")),
    )
    limit = load.concurrency or math.ceil(most) + 1
    in_force = search.plan.own_knobs | best.server.get("settings", {}) | best.knobs
    if limit >= float(in_force.get("max_num_queued_reqs", math.inf)):  # That would only loosen the one it ran with.
        return None
    return {"max_num_queued_reqs": limit, "missed_in": min(missed, key=lambda each: each.load).number}


def _gain(
    search: Search, before: Trial | None, after: Trial | None, *, price_per_hour: float, drift: float
) -> dict[str, Any] | None:
    """The two were measured at different times, so the interval is widened by the drift that was seen."""
    if not before or not after or before is after or before.failed:
        return None
    first, second = (search.goal.figure(trial.report, price_per_hour * trial.dearness) for trial in (before, after))
    if not first or not second:
        return None
    change, slack = difference(*first, *second), drift * min(first[0], second[0])
    change = change._replace(low=change.low - slack, high=change.high + slack)
    return {
        "before": first[0],
        "after": second[0],
        "change": change.change,
        "interval": [None if math.isinf(end) else end for end in (change.low, change.high)],
        "share": change.change / first[0] if first[0] else None,
        "exceeds_noise": change.exceeds_noise,
    }


def _drift(trials: list[Trial]) -> dict[str, Any] | None:
    """The largest change in time per token between two measurements of the same thing; None if none was repeated."""
    firsts: dict[str, Trial] = {}
    pairs: list[dict[str, Any]] = []
    for trial in trials:
        if (
            trial.count >= _FEWEST_FOR_DRIFT
            and trial.report["e2e_ms"]
            and not (trial.is_glimpse or trial.warns("stopped_early"))
        ):
            first = firsts.setdefault(trial.measurement_key, trial)
            if first is not trial:
                before, after = _pace(first), _pace(trial)
                # Random arrivals move the batch, and the pace with it; a closed loop holds both still.
                is_real = bool(trial.proposal.load.concurrency) or difference(*before, *after).exceeds_noise
                share = after[0] / before[0] - 1
                pairs.append({"trials": [first.number, trial.number], "share": share, "exceeds_noise": is_real})
    return max(pairs, key=lambda pair: (pair["exceeds_noise"], abs(math.log1p(pair["share"]))), default=None)


def _pace(trial: Trial) -> tuple[float, list[float | None]]:
    figures = trial.report["tpot_ms"] or trial.report["e2e_ms"]
    return max(figures["p50"], 1e-6), figures["intervals"]["p50"]


def _warnings(
    search: Search,
    findings: dict[str, Any],
    best: Trial | None,
    real_text: bool,
    output_changing: set[str],
    quality: dict[str, Any] | None,
) -> Iterator[tuple[str, str]]:
    start = search.plan.own_knobs | search.plan.start
    varied = {name for trial in search.trials for name, value in trial.setting.items() if value != start.get(name)}
    if not real_text and (sensitive := [name for name in TEXT_SENSITIVE_KNOBS if name in varied]):
        yield (
            "synthetic_text",
            f"The prompts were random words, which say nothing about {' or '.join(sensitive)} on real ones. "
            "Repeat the study on your own prompts before you rely on that choice.",
        )
    if buffered := [str(trial.number) for trial in search.unjudged() if not trial.warns("client_limited")]:
        yield (
            "tpot_unmeasured",
            f"Replies came all at once in trial {', '.join(buffered)}, so their gaps are not known, and the server may "
            "do better than this study found. Turn off buffering in any proxy before it.",
        )
    if limited := [str(trial.number) for trial in search.trials if trial.warns("client_limited")]:
        yield (
            "client_limited",
            f"The load generator was the bottleneck in trial {', '.join(limited)}, which could not be judged, so the "
            "server may take more than this study found. Repeat it from a machine with idle cores.",
        )
    if search.plan.is_trace_cut:
        yield (
            "part_of_trace",
            "The budget could not play the whole trace, so each trial played only the stretch with the most requests, "
            "on an empty server. A longer rush, or longer requests, may be harder. Benchmark the winner on more of it.",
        )
    if best is None:
        return
    yield from ((each["code"], each["message"]) for each in best.report["warnings"] if each["code"] == "stalls")
    if changed := search.plan.changes(best.knobs, output_changing):
        found = f"{quality['summary']} {quality['scope']}" if quality else "Check its quality first."
        yield "changes_output", f"{' and '.join(changed)} can change what the model says. {found}"
    if any(best.knobs[name] != start.get(name) for name in PARALLEL_KNOBS if name in best.knobs):
        yield (
            "changes_gpus",
            "The winner uses different parallelism. Check that you have its GPUs, and that they carry your traffic.",
        )
    if died := next((trial for trial in search.trials if trial.failed and trial.setting == best.setting), None):
        message = f"The server failed with these engine knobs in trial {died.number}. Keep to the winner's load."
        yield "crashed", message
    if not findings["confirmed"]:
        yield (
            "unconfirmed",
            "The best trial was picked from many and not confirmed on fresh requests, so it may owe something to luck.",
        )
    if drift := findings["drift"]:
        if drift["exceeds_noise"] and abs(drift["share"]) > _NOTABLE_DRIFT:
            first, second = drift["trials"]
            could = " or ".join(_effects_of_drift(findings, best))
            yield (
                "drift",
                f"The same work took {drift['share']:+.0%} time per token in trial {second} against trial {first}. "
                + (f"Drift of that size could {could}." if could else "The gain's interval allows for that."),
            )
    elif findings["gain"]:
        yield "drift_unknown", "No settings were measured twice, so any drift in the machine's speed went unseen."


def _effects_of_drift(findings: dict[str, Any], best: Trial) -> list[str]:
    drift = findings["drift"]
    if not drift or not drift["exceeds_noise"] or abs(drift["share"]) <= _NOTABLE_DRIFT:
        return []
    gains = (findings[name] for name in ("gain", "gain_from_engine"))
    effects = {
        "explain the gain": any(gain and not gain["exceeds_noise"] for gain in gains),
        "use up the winner's headroom": best.slo_ratio * (1 + abs(drift["share"])) > 1,
    }
    return [effect for effect, applies in effects.items() if applies]


def _outcome(search: Search, trial: Trial, best: Trial | None) -> str:
    if trial is best:
        return "The winner."
    if trial.failed:
        return "Its answers differ from the reference's." if trial.outcome.ruled_out else "The server failed."
    if trial.is_glimpse:
        return "Not judged: a calibration trial, which only fits the search's model."
    if trial.is_unjudged:
        cause = "the load generator was the bottleneck" if trial.warns("client_limited") else "TPOT was not measured"
        return f"Not judged: {cause}."
    if trial.warns("stopped_early"):
        return "Ended early: too many requests were late."
    if not trial.count:
        return "Too short: it measured no request."
    if not search.plan.slo:
        return ""
    if best and trial.measurement_key == best.measurement_key:
        return "The best settings, in another trial."
    if trial.proposal.role == "proof" and trial.within_slo:
        return "This load is proved." if trial.report["verdict"] == "met" else "Within the SLO, but not proved."
    if not trial.within_slo:
        objective = max(trial.report["objectives"], key=lambda each: each["misses"] / max(each["count"], 1))
        if objective["value_ms"] and objective["value_ms"] > objective["limit_ms"]:
            return f"Over the limit: {describe_objective(objective)}."
        unit = objective.get("unit", "requests")
        return f"{objective['misses']:,} of {objective['count']:,} {unit} were late or failed."
    if best is None or not search.merit(best):
        return "Within the SLO here, but not shown to hold under the load that you asked for."
    if (lead := search.merit(trial) / search.merit(best) - 1) < -0.005:
        return f"Within the SLO, but {-lead:.0%} worse in {search.goal.label} as measured."
    if trial.slo_ratio > best.slo_ratio and any(name in trial.knobs for name in LOAD_KNOBS):
        return f"Less headroom: at {trial.slo_ratio:.0%} of the limit."
    return "Not clearly better than the winner."
