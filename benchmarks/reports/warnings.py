"""What a reader must know before trusting a report, such as that the load generator did not keep up."""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import numpy as np

from benchmarks.records import Floats, Records
from benchmarks.reports.conditions import ClientState, Conditions, Window, filled_at_s
from benchmarks.reports.objectives import INCONCLUSIVE, MISSED, judged_sample
from benchmarks.reports.sessions import share_of_turns_reached
from benchmarks.slo import GAP_METRICS, Objective, Slo
from benchmarks.stats.quantiles import percentiles, samples_needed
from benchmarks.units import format_ms
from benchmarks.workloads.schedule import STEADY_SHARE
from benchmarks.workloads.spec import Load

_PROMPT_TOLERANCE = 0.02
_LEAST_TOLERANCE_S = 0.010
_MOST_TOLERANCE_S = 0.100
_SHARE_OF_LIMIT = 0.05
_FEWEST_LATE = 3  # One hiccup of the machine is not a bottleneck.
_NOTABLY_LIGHTER = 0.05
_GAPS_ARE_FINER = 5  # A fifth of the delay that a latency tolerates shows in a gap.
_FREEZE_MS = 1000
_ORDINARY_GAP_LAG_S = 0.002
_REMEDY = "Give it more cores or a machine of its own, or lower the load."


def warning(code: str, message: str) -> dict[str, str]:
    return {"code": code, "message": message}


def find_warnings(report: dict[str, Any], due: Records, load: Load, conditions: Conditions) -> list[dict[str, str]]:
    found = [*_about_evidence(report, conditions), *_about_buffering(report, due), *_about_tokens(due, conditions)]
    found += [*_about_stalls(report), *_about_trend(due, load), *_about_server(conditions)]
    return [warning(*each) for each in found] + [warning("not_as_given", note) for note in conditions.notes]


def missing_evidence(records: Records, window: Window, load: Load) -> Iterator[dict[str, str]]:
    """What the figures leave out, so that they can show a miss and no more."""
    so = "so they cannot show that the SLO is met."
    warm_up = records.where(slice(window.first_row))
    # A request of the warm-up that hangs through the window takes a user away from the load.
    if (failed := warm_up.failed & (warm_up["ended_s"] > window.start_s + window.span_s / 10)).any():
        kind = records.labels[warm_up["status"][failed][0]]
        yield warning(
            "warmup_failures",
            f"{int(failed.sum()):,} requests from the warm-up stayed open well into the window, and then failed "
            f"({kind}). The figures leave them out, {so}",
        )
    if cut_off := int(window.due.unfinished.sum()):
        yield warning(
            "cut_off", f"{cut_off:,} requests were cut off at the run's end. The figures leave them out, {so}"
        )
    began_empty = not (load.replays_trace or (warm_up["due_s"][:1] < 0).any())
    if began_empty and (share := share_of_turns_reached(records, window)) < STEADY_SHARE:
        yield warning(
            "sessions_unsteady",
            f"The sessions were still building up: by the middle of the window they had had time for {share:.0%} of "
            f"their turns. The figures lack later turns, {so} Give a warm-up as long as a session (--warmup), or "
            "shorten the sessions (--turns, --think-time).",
        )
    # Users of a closed loop are all there at once, but open arrivals add to the batch for a reply's time.
    elif not load.concurrency and (filled_s := filled_at_s(records, window, load)) > window.start_s + window.span_s / 4:
        yield warning(
            "warmup_short",
            f"The first replies took until {filled_s:.0f} s, so the server was still filling for much of the window. "
            f"That flatters the figures, {so} Give a --warmup of at least {2 * filled_s:.0f}s.",
        )


def check_client(
    due: Records, slo: Slo, state: ClientState | None, *, load: Load, is_within: bool
) -> tuple[dict[str, Any] | None, list[dict[str, str]]]:
    """The client's figures, and a warning if it did not keep up. `is_within`: the run is within every limit."""
    if state is None:
        return None, []
    sent = ~np.isnan(due["sent_s"])
    lags_s = due["lag_s"][sent]
    figures = {
        "processes": state.processes,
        "cpu_share": state.cpu_share,
        "resent": state.resent,
        "send_lag_ms": _spread_ms((due["sent_s"] - due["due_s"])[sent]),
        "own_delay_ms": _spread_ms(lags_s),
        "gap_delay_ms": (gap_delay_ms := _spread_ms(due["gap_lag_s"][~np.isnan(due["max_itl_s"])])),
    }
    late = int((lags_s > (tolerance_s := _tolerance_s(due, slo))).sum())
    code = "client_limited"
    if state.shortage:
        remedy = "Raise the limit (ulimit -n), or cap the requests in flight."
        message = f"The load generator ran out of {state.shortage}, so requests waited for it. {remedy}"
    elif late >= _FEWEST_LATE and late > 0.01 * len(lags_s):
        effect = "The latencies include that delay."
        if _eased_the_load(due.where(np.flatnonzero(sent)), load):
            effect = "The server got a lighter or smoother load than was asked for."
        elif is_within:
            code, effect = "client_delayed", "The latencies include that delay, and are within the limits even so."
        message = (
            f"The load generator fell behind: its own delay was {format_ms(float(percentiles(lags_s, 99)) * 1000)} "
            f"at p99, with {state.cpu_share:.0%} of a core in use. {effect} {_REMEDY}"
        )
    elif blamed := next((objective for objective in slo if _missed_only_by_lag(due, objective)), None):
        message = f"{blamed.label} is over its limit only because of the load generator's own delay. {_REMEDY}"
    elif gap_delay_ms and (delay_ms := gap_delay_ms["p99"]) > 1000 * tolerance_s / _GAPS_ARE_FINER:
        is_judged = delay_ms > 1000 * tolerance_s and any(objective.metric in GAP_METRICS for objective in slo)
        code = "client_delayed" if is_judged else "gaps_delayed"
        effect = f"ITL and the longest gap may be up to {format_ms(delay_ms)} too long at p99"
        message = f"The load generator read some replies late, so {effect}. {_REMEDY}"
    else:
        return figures, []
    return figures, [warning(code, message)]


def _about_evidence(report: dict[str, Any], conditions: Conditions) -> Iterator[tuple[str, str]]:
    if conditions.stopped_at_s is not None:
        yield (
            "stopped_early",
            "The run ended early, so it gives no verdict. "
            "Requests that it cut off are not failures, and count as late only if they were already over a limit.",
        )
    unjudged = [each for each in report["objectives"] if each["count"] + each["unknown"] < each["needed"]]
    if unjudged:
        label, count, needed, unit = (unjudged[0][key] for key in ("label", "count", "needed", "unit"))
        if unjudged[0]["verdict"] == MISSED:
            yield "too_few_samples", f"{label} is missed, but from {count:,} {unit} its value is rough."
        else:
            yield "too_few_samples", f"{label} needs {needed:,} {unit} to be met, and has {count:,}. Run for longer."
    elif not report["objectives"] and (count := report["requests"]["ok"]) < (needed := samples_needed(0.01)):
        yield "too_few_samples", f"A p99 from {count:,} requests is a rough guess; it takes {needed}. Run for longer."


def _about_buffering(report: dict[str, Any], due: Records) -> Iterator[tuple[str, str]]:
    count, ok_count = int((due.unmeasured("tpot") & ~due.unmeasured("ttft")).sum()), report["requests"]["ok"]
    undecided = {each["metric"] for each in report["objectives"] if each["verdict"] == INCONCLUSIVE}
    if count > 0.01 * ok_count:
        cause = (
            "A proxy that buffers the stream does this, and also delays the first token. "
            "Turn its buffering off (in nginx: proxy_buffering off), or measure the server directly."
        )
    elif count and undecided & {"tpot", *GAP_METRICS}:
        cause = "A pause of the load generator or of the network does this to a few. Run for longer."
    else:
        return
    yield (
        "tpot_unmeasured",
        f"{count:,} of {ok_count:,} replies arrived all or mostly at once, so their TPOT was not measured, nor their "
        f"gaps, and they cannot count as within a limit on those. {cause}",
    )


def _about_stalls(report: dict[str, Any]) -> Iterator[tuple[str, str]]:
    """One freeze in each reply hides in TPOT, and in the p99 of ITL."""
    stalls, is_judged = report["stalls"], any(each["metric"] == "max_itl" for each in report["objectives"])
    if stalls and not is_judged and (p99_ms := report["max_itl_ms"]["p99"]) > max(_FREEZE_MS, stalls["over_ms"]):
        yield (
            "stalls",
            f"Replies stood still for {format_ms(p99_ms)} at p99, and no objective limits the longest gap. "
            "To judge it, add one such as max_itl:p99<=1s.",
        )


def _about_server(conditions: Conditions) -> Iterator[tuple[str, str]]:
    if conditions.is_tunnelled:
        yield (
            "ssh_tunnel",
            "The load went through an SSH tunnel, whose delay counts in every latency, and all streams shared its one "
            "connection. The server may be faster than this shows. Give --ssh-direct to use no tunnel.",
        )
    if conditions.settings_problem:
        yield "settings_unknown", conditions.settings_problem


def _about_tokens(due: Records, conditions: Conditions) -> Iterator[tuple[str, str]]:
    ok = due.ok
    if estimated := int((due["estimated"] & ok).sum()):
        yield (
            "estimated_tokens",
            f"{estimated:,} replies came without usage, so each chunk of output counts as one token. "
            "Token counts and TPOT are estimates.",
        )
    short = ok & (due["output_tokens"] < due["asked_output_tokens"])
    if short.any() and not conditions.real_text:  # A real prompt's reply ends where the model ends it.
        got, asked = due["output_tokens"][short].mean(), due["asked_output_tokens"][short].mean()
        yield (
            "short_replies",
            f"{int(short.sum()):,} replies were shorter than asked ({got:,.0f} of {asked:,.0f} tokens on average), "
            "which flatters e2e and throughput. The server may not honour ignore_eos.",
        )
    asked_prompts = ok & (due["asked_prompt_tokens"] > 0)
    if asked_prompts.any():
        got, asked = due["prompt_tokens"][asked_prompts].mean(), due["asked_prompt_tokens"][asked_prompts].mean()
        if abs(got - asked) > max(_PROMPT_TOLERANCE * asked, 1):
            yield (
                "prompt_length_off",
                f"The server counted {got:,.0f} prompt tokens on average, where {asked:,.0f} were asked for. "
                "Its chat template may be longer than the prompt, or it has no /tokenize route to calibrate with.",
            )


def _about_trend(due: Records, load: Load) -> Iterator[tuple[str, str]]:
    e2e_s = due["e2e_s"][due.ok & (due["turn"] <= 1)]  # Later turns are longer, and come later.
    if load.rate_rps is None or len(e2e_s) < 40:
        return
    medians_ms = [float(np.median(quarter)) * 1000 for quarter in np.array_split(e2e_s, 4)]
    if all(later > 1.05 * earlier for earlier, later in pairwise(medians_ms)) and medians_ms[3] > 1.5 * medians_ms[0]:
        yield (
            "latency_rising",
            f"Median e2e rose all through the run, from {format_ms(medians_ms[0])} to {format_ms(medians_ms[3])}. "
            "The server is probably not keeping up with this rate, and a longer run would be worse.",
        )


def _tolerance_s(due: Records, slo: Slo) -> float:
    scales_s = [objective.limit_s for objective in slo if objective.metric in ("ttft", "e2e")]
    if not scales_s and due.ok.any():
        scales_s = [float(percentiles(due["ttft_s"][due.ok], 99))]
    return min(max(_SHARE_OF_LIMIT * min(scales_s, default=np.inf), _LEAST_TOLERANCE_S), _MOST_TOLERANCE_S)


def _eased_the_load(sent: Records, load: Load) -> bool:
    """A delay that only shifts or bunches the requests can make the server look worse, and never better."""
    sent_s = sent["sent_s"]
    asked_s = np.maximum(sent["due_s"], sent_s - sent["lag_s"])  # A wait under --max-in-flight was asked for.
    if load.concurrency is not None:  # A user who waits for us is no load meanwhile.
        return bool((sent_s - asked_s).sum() > _NOTABLY_LIGHTER * (sent["ended_s"] - asked_s).sum())
    reply_s = float(np.median(sent["ended_s"] - sent_s))
    asked_peak, sent_peak = (_peak_arrivals(np.sort(times_s), reply_s) for times_s in (asked_s, sent_s))
    is_smoother = asked_peak - sent_peak > max(_NOTABLY_LIGHTER * asked_peak, 1)
    return is_smoother or bool(np.ptp(sent_s) - np.ptp(asked_s) > _NOTABLY_LIGHTER * max(np.ptp(sent_s), reply_s))


def _peak_arrivals(times_s: Floats, span_s: float) -> float:
    """How many requests come within that span of one, at p99."""
    return float(percentiles(np.searchsorted(times_s, times_s + span_s) - np.arange(len(times_s), dtype=float), 99))


def _missed_only_by_lag(due: Records, objective: Objective) -> bool:
    if objective.metric in GAP_METRICS:
        lags_s = due["gap_lag_s"]
        excused = ~due.failed & (lags_s > _ORDINARY_GAP_LAG_S) & (due["max_itl_s"] - lags_s <= objective.limit_s)
        if not (excused.any() and (sample := judged_sample([due], objective))):
            return False
        others = judged_sample([due.where(np.flatnonzero(~excused))], objective)
        misses = [each.misses(objective.limit_s) if each else 0 for each in (others, sample)]
        return misses[0] <= objective.allowed_share * sample.count < misses[1]
    if objective.metric not in ("ttft", "e2e") or objective.output_range:
        return False
    values_s = np.where(due.failed, np.inf, due.latency_s(objective.metric))
    lags_s = np.where(due["lag_s"] > _LEAST_TOLERANCE_S, due["lag_s"], 0.0)
    allowed = objective.allowed_share * len(due)
    return bool((values_s - lags_s > objective.limit_s).sum() <= allowed < (values_s > objective.limit_s).sum())


def _spread_ms(values_s: Floats) -> dict[str, float] | None:
    if not len(values_s):
        return None
    p50, p99, highest = percentiles(values_s, [50, 99, 100]) * 1000
    return {"p50": float(p50), "p99": float(p99), "max": float(highest)}
