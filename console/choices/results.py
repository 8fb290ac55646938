"""A choice's figures and its decision, from its candidates' studies."""

import math
import statistics
from typing import Any

from benchmarks.engines.knobs import engine_part
from benchmarks.quality.verdict import DIFFERS, SAME, without_text
from benchmarks.reports.footprint import cost_per_million
from benchmarks.reports.objectives import INCONCLUSIVE, MET, MISSED
from benchmarks.reports.warnings import warning
from benchmarks.reports.wording import warns
from console.choices.models import Candidate, Choice
from console.choices.selectors import recent_starts_s
from console.jobs.models import State
from console.runs.models import Run
from console.studies.models import Study
from console.targets.selectors import is_serving
from tuner.choice import Demand, Offer, cheapest, may_be_as_cheap
from tuner.goals import GOALS, Figure

HOURS_A_MONTH = 730
_LONGEST_CONNECTION_S = 10.0
_FEWEST_FOR_A_POINT = 50  # Requests. The rate of fewer is mostly luck.
_OUT_OF_REACH = 1e9  # A load, which a backup's JSON can hold.
_FIGURES = (  # Each is null where it is not known, as is its interval.
    "load",
    "goodput_rps",
    "goodput_rps_per_gpu",
    "cost_per_million_tokens",
    "joules_per_request",
    "start_s",
    "replicas",
    "cost_per_month",
)

Json = dict[str, Any]


def work_out(choice: Choice, candidates: list[Candidate]) -> tuple[Json, str, dict[int, float]]:
    """Its result, its verdict, and by study the load that each candidate under way has to beat."""
    demand, reference = Demand(choice.load.rate_rps, choice.terms.spare), candidates[0]
    studies = {each.name: each.study for each in candidates if each.study}
    bests = {name: study.best for name, study in studies.items() if study.best and study.state == State.COMPLETED}
    offers = {name: offer for name, best in bests.items() if (offer := _offer(name, studies[name], best))}
    safe = [each for name, each in offers.items() if name == reference.name or studies[name].quality_verdict == SAME]
    is_over = all(each.is_done for each in candidates)
    winner = cheapest(safe, demand, reference=reference.name) if is_over else None
    rivals = [each for each in safe if each != winner and not (studies[each.name].findings or {}).get("dropped")]
    close = [each.name for each in rivals if winner and may_be_as_cheap(each, winner, demand)]
    verdict, rows = _verdict(candidates, winner, close) if is_over else "", []
    for each in candidates:
        row: Json = _described(each) | {"outcome": _outcome(each, offers.get(each.name), winner, close, demand)}
        if winner and each.name == winner.name != reference.name and verdict != MET:
            row["outcome"] = "It looks the cheapest, but that is not proved."
        if offer := offers.get(each.name):
            worth = _worth_of_load(list(bests.values()), studies[each.name])
            for name, figure in _figures(offer, demand, row["gpus"], *worth).items():
                row[name], row["intervals"][name] = figure
        rows.append(row)
    # A rival whose limit was never found has not been beaten.
    unbounded = [demand.cost(each, math.inf) for each in safe if each.name in close and each.high == math.inf]
    if winner and winner.name == reference.name and min(unbounded, default=math.inf) < demand.cost(winner):
        verdict = INCONCLUSIVE
    warnings = _warnings(choice, rows, studies[winner.name]) if winner else []
    result = {
        "choice": winner and winner.name,
        "reference": reference.name,
        "source": "simulated" if choice.simulated or any(each.simulated for each in studies.values()) else "measured",
        "rate": demand.rate,
        "spare": demand.spare,
        "currency": choice.spec.currency or None,
        "too_close": close,
        "safe_to_automate": verdict == MET and not warns({"warnings": warnings}, "synthetic_text"),
        "candidates": rows,
        "warnings": warnings,
    }
    sure = [each for each in safe if (studies[each.name].findings or {}).get("confirmed")]
    under_way = (each.study for each in candidates[1:] if each.study and not each.is_done)
    to_beat = {each.pk: min(demand.load_to_beat(sure, _price(each)), _OUT_OF_REACH) for each in under_way}
    return result, verdict, to_beat


def _broke_down(study: Study) -> bool:
    """It crashed or hung after its best trial, unless that was at a higher load than a confirmed one."""
    if not (best := study.best):
        return False
    later = study.trials.filter(counts=True, number__gt=best.number).for_listing()
    counts = ((each, (each.report or {}).get("requests", {})) for each in later)
    broken = [each.load for each, count in counts if each.error or (count.get("failed") and not count["ok"])]
    own = best.load.rate_rps or best.load.concurrency or 0
    is_confirmed = (study.findings or {}).get("confirmed")
    return any(not is_confirmed or (each.rate_rps or each.concurrency or 0) <= own for each in broken)


def _price(study: Study) -> float:
    return (study.best.price_per_hour if study.best else study.spec.price_with({})) or 0.0


def _offer(name: str, study: Study, best: Run) -> Offer | None:
    """It serves a rate that it sustains whole. How many requests came in one trial is only luck."""
    findings, rate = study.findings or {}, best.load.rate_rps
    load = (best.report or {})["goodput_rps"] or 0.0
    if rate:  # A trial that confirms nothing may have ended before its queue showed.
        load = rate if findings.get("confirmed") else min(rate, load / study.plan.sessions.turns)
    if not load or _broke_down(study):
        return None
    return Offer.of(name, _price(study), load, findings.get("capacity"), is_tuned=not findings.get("untried"))


def _worth_of_load(bests: list[Run], study: Study) -> tuple[float, float]:
    """The good requests in a unit of load, and the tokens of each.

    They are the same for all candidates, or the luck of their trials would show as a difference in cost.
    """
    reports = [each.report or {} for each in bests]
    counts = [each["requests"]["ok"] for each in reports]
    attainment = statistics.fmean([each["attainment"] or 1.0 for each in reports], counts)
    requests = study.plan.sessions.turns * attainment if bests[0].load.rate_rps else 1.0
    return requests, sum(each["output_tokens"] for each in reports) / sum(counts)


def _described(candidate: Candidate) -> Json:
    study, target = candidate.study, candidate.target
    trials = list(study.trials.filter(counts=True).order_by("number").for_listing()) if study else []
    best = study.best if study and study.state == State.COMPLETED else None
    seen = best or next((each for each in trials if each.server), None)
    spec, proved = study and study.spec, best and study and study.trial_named("proved")
    row: Json = {
        "name": candidate.name,
        "target": spec.name if spec else target and target.name,
        "changes": candidate.changes,
        "study": candidate.study_id,
        "run": best and best.pk,
        "state": study.state if study else State.FAILED if candidate.error else State.QUEUED,
        "error": candidate.error or (study and study.error) or None,
        "misses_slo": bool(study and study.verdict == MISSED),
        "version": (seen and (seen.server or {}).get("version")) or None,
        "gpus": seen.gpus if seen else spec and spec.gpus_with({}),
        "gpu_model": (spec and spec.gpu_model) or None,
        "price_per_hour": study and _price(study),
        "knobs": best and engine_part(best.knobs),
        "command": (best and best.command) or None,
        "proved_load": proved and (proved.load.rate_rps or (proved.report or {})["goodput_rps"]),
        "quality": without_text(study.quality) if study and study.quality else None,
        **dict.fromkeys(_FIGURES),
        "intervals": dict.fromkeys(_FIGURES),
    }
    if best and (energy := GOALS["energy"].figure(best.report or {}, 1.0)):
        row["joules_per_request"], row["intervals"]["joules_per_request"] = energy
    started = next((each for each in trials if each.restarted and (each.server or each.quality)), None)
    # A serving target may have been measured as it ran.
    if started and (
        candidate.changes or started.start_s > _LONGEST_CONNECTION_S or not (target and is_serving(target))
    ):
        starts_s = recent_starts_s(started.target_id, like=started)
        row["start_s"] = started.start_s
        row["intervals"]["start_s"] = [min(starts_s), max(starts_s)] if len(starts_s) > 1 else None
    return row | {"frontier": _frontier(study, trials, row["gpus"]) if study and row["gpus"] else None}


def _figures(offer: Offer, demand: Demand, gpus: int | None, requests: float, reply_tokens: float) -> dict[str, Figure]:
    """Each follows from the load, so its interval follows from the capacity's."""

    def at(load: float) -> Json:
        goodput_rps = load * requests
        figures = {"load": load, "goodput_rps": goodput_rps, "goodput_rps_per_gpu": gpus and goodput_rps / gpus}
        cost = cost_per_million(goodput_rps * reply_tokens, price_per_hour=offer.price_per_hour)
        figures["cost_per_million_tokens"] = math.inf if cost is None else cost
        if demand.rate:
            figures["replicas"] = demand.replicas(load)
            figures["cost_per_month"] = demand.cost(offer, load / offer.load) * HOURS_A_MONTH
        return {name: value for name, value in figures.items() if value is not None}

    figures, low, high = map(at, (offer.load, offer.low, offer.high))
    ends = {name: [each if each < math.inf else None for each in sorted([low[name], high[name]])] for name in figures}
    return {name: (value, ends[name]) for name, value in figures.items()}


def _frontier(study: Study, trials: list[Run], gpus: int) -> Json:
    """Output tokens a second, for one user and for one GPU: in each trial that was judged, and on the twin."""
    reports = {each.pk: each.report for each in trials if each.report and each.state == State.COMPLETED}
    judged = (each for each in trials if each.pk in reports and not (each.is_glimpse or each.was_cut_as_lost))
    measured = [
        {"run": each.pk, "within_slo": report["within_slo"], **_point(tpot["mean"], total / gpus)}
        for each in judged
        if (tpot := (report := reports[each.pk])["tpot_ms"]) and (total := report["output_tokens_per_s"])
        if each.pk == study.best_id or report["throughput_count"] >= _FEWEST_FOR_A_POINT
    ]
    curve = (study.findings or {}).get("curve") or ()
    return {"measured": measured, "simulated": [_point(tpot_ms, total / gpus) for tpot_ms, total in curve]}


def _point(tpot_ms: float, tokens_per_s: float) -> Json:
    return {"tokens_per_s_per_user": 1000 / max(tpot_ms, 1e-3), "tokens_per_s_per_gpu": tokens_per_s}


def _outcome(candidate: Candidate, offer: Offer | None, winner: Offer | None, close: list[str], demand: Demand) -> str:
    study = candidate.study
    if not study or study.state != State.COMPLETED:
        is_failed = candidate.error or (study and study.error)
        return "It failed." if is_failed else "" if not study or study.is_active else "It was stopped."
    if study.quality_verdict == DIFFERS:
        return "Dropped: its answers differ."
    if _broke_down(study):
        return "It crashed or stopped answering under load."
    if not offer:
        return "It misses the SLO at every load." if study.verdict == MISSED else "No load was shown to hold."
    if not (candidate.is_reference or study.quality_verdict == SAME):
        return "It cannot be chosen: its answers were not shown to match."
    if (study.findings or {}).get("dropped"):
        return "Dropped early: it could not have been the cheapest."
    if not winner or offer == winner:
        return "The choice." if winner else ""
    if (more := demand.cost(offer) / demand.cost(winner) - 1) < 0.005:
        # One replica fewer can be a large saving that hangs on a few per cent of capacity.
        return "It looks cheaper, but its lead is too thin to be worth a switch." if more < 0 else "It costs the same."
    return f"It costs {more:.0%} more{', which is within the noise' * (offer.name in close)}."


def _verdict(candidates: list[Candidate], winner: Offer | None, close: list[str]) -> str:
    """`met` takes a confirmed winner. A switch must save beyond the noise, and the reference must have had a rival."""
    reference, ended = candidates[0].name, {each.name: each.study for each in candidates if each.study}
    ended = {name: study for name, study in ended.items() if study.state == State.COMPLETED}
    lost = {name for name, study in ended.items() if study.verdict == MISSED or study.quality_verdict == DIFFERS}
    dropped = {name for name, study in ended.items() if (study.findings or {}).get("dropped")}
    if not winner:
        return MISSED if len(lost) == len(candidates) else INCONCLUSIVE
    confirmed = {name for name, study in ended.items() if (study.findings or {}).get("confirmed")}
    confirmed = {name for name in confirmed if not _broke_down(ended[name])}
    if winner.name == reference:
        is_settled = lost or dropped or any(ended[name].quality_verdict == SAME for name in confirmed)
    else:
        is_settled = reference in lost | confirmed and reference not in close
    return MET if winner.name in confirmed and is_settled else INCONCLUSIVE


def _warnings(choice: Choice, rows: list[Json], won: Study) -> list[dict[str, str]]:
    warnings = [each for each in (won.findings or {})["warnings"] if each["code"] != "not_live"]
    drafts = {bool((each["knobs"] or {}).get("spec_width")) for each in rows if each["knobs"] is not None}
    if len(drafts) > 1 and not (choice.workload.has_real_text or warns(won.findings, "synthetic_text")):
        message = "The prompts were random words, which say nothing of a drafter on real ones. Repeat it on your own."
        warnings.append(warning("synthetic_text", message))
    return warnings
