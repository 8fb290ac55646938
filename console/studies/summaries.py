"""A study or a sweep in words, and as JSON."""

from functools import partial
from itertools import pairwise
from typing import Any

from benchmarks.engines.catalog import VLLM
from benchmarks.engines.deployment import deployment_forms, stack_forms, stock_flag
from benchmarks.engines.knobs import Knobs, Value, engine_part, format_knobs, format_value
from benchmarks.quality.verdict import DIFFERS, without_text
from benchmarks.reports.wording import (
    VERDICT_MARKS,
    describe_objective,
    format_interval,
    format_rate,
    headline,
    tightest_objective,
    warns,
)
from benchmarks.slo import METRIC_LABELS
from benchmarks.units import format_ms, format_share
from console.accounts.roles import Role, current_actor
from console.jobs.models import State
from console.runs.models import Run
from console.runs.summaries import report_json
from console.studies.models import Study
from tuner.goals import GOALS, Goal
from tuner.searches.sweep import find_knee

OVER_THE_LIMIT = "✗ over the limit"
_ADMISSION = "max_num_queued_reqs"
_GAINS = ("gain", "gain_from_load", "gain_from_engine")
_FINDINGS_IN_JSON = (
    "goal",
    "confirmed",
    *_GAINS,
    "drift",
    "warnings",
    "safe_to_automate",
    "capacity",
    "admission",
    "flags_measured",
    "outlook",
)


def trial_result(run: Run) -> tuple[str, str]:
    """A word, and its tone. Most trials are too short for a verdict, so they are within the limit or over it."""
    report = run.report or {}
    if run.is_active:
        return "running", "running"
    if not run.number:
        return "set aside", ""
    if run.quality and run.quality["verdict"] == DIFFERS:
        return "✗ answers differ", "missed"
    if run.state != State.COMPLETED or not report:
        return run.state, run.state
    if run.is_glimpse:
        return "calibration", ""
    is_unmeasured = warns(report, "tpot_unmeasured") and not any(each["misses"] for each in report["objectives"])
    if (
        warns(report, "client_limited")
        or not report["requests"]["sent"]
        or (is_unmeasured and not report["within_slo"])
    ):
        return "not judged", ""
    if not report["objectives"]:
        return "measured", ""
    if not report["within_slo"]:
        is_late = any((each["value_ms"] or 0) > each["limit_ms"] for each in report["objectives"])
        return OVER_THE_LIMIT if is_late or not report["requests"]["failed"] else "✗ too many errors", "missed"
    return ("✓ met", "met") if report["verdict"] == "met" and run.role != "probe" else ("within", "within")


def trial_line(run: Run) -> str:
    result, report = run.error or trial_result(run)[0], run.report
    if report and not run.error and not run.is_glimpse:
        figures = f"goodput {format_rate(report['goodput_rps'])}, {report['requests']['sent']:,} requests"
        judged = (
            report["verdict"] and f"{result}{' (simulated)' * run.simulated}: {_nearest_its_limit(report)}, {figures}"
        )
        result = judged or headline(report)
    return f"Trial {run.number} ({format_knobs(run.knobs)}): {result}"


def changes_of(study: Study) -> dict[str, tuple[Value | None, Value]]:
    """The winner's engine knobs that are not the user's own, each from what to what."""
    first = study.trials.filter(counts=True).order_by("number").for_listing().first()
    return changes_from(first.knobs_in_force if first else {}, study.best) if study.best else {}


def changes_from(own: Knobs, run: Run) -> dict[str, tuple[Value | None, Value]]:
    return {name: (own.get(name), value) for name, value in engine_part(run.knobs).items() if own.get(name) != value}


def study_headline(study: Study) -> str:
    """The result in one sentence. It claims no more than was measured, which is little if the study was cut short."""
    if not study.verdict:
        return ""
    best = study.best
    if not (best and best.report):
        sentence = _no_answer(study)
    else:
        sentence = _capacity(study, best) if study.plan.seeks_capacity else _answer(study, best) + _proof(study, best)
    return f"{_lead(study)} {sentence}{' (simulated)' * study.simulated}."


def _no_answer(study: Study) -> str:
    claim = "Nothing that was tried meets" if study.verdict == "missed" else "No setting was shown to meet"
    nearest = study.trial_named("nearest")
    if not nearest or not nearest.report:
        return f"{claim} this SLO"
    near = f"{format_knobs(nearest.knobs)}: {_nearest_its_limit(nearest.report)}"
    if nearest.report["within_slo"]:
        return f"A trial was within the SLO, but has not been borne out: {near}"
    return f"{claim} this SLO; the nearest is {near}"


def _capacity(study: Study, best: Run) -> str:
    """The load to plan with comes first."""
    arrivals, report = f"of {best.load.arrivals.replace('poisson', 'Poisson')} arrivals", best.report or {}
    proved, count = proof_in(study), report["requests"]["sent"]
    if not proved:
        return f"It held the SLO at {load_of(best)} {arrivals} for {count:,} requests, which is not yet a proof"
    more = f", and it also held {load_of(best)} for {count:,} requests" * (proved != best)
    return f"It can take at least {load_of(proved)} {arrivals} within the SLO, which is proved{more}"


def _answer(study: Study, best: Run) -> str:
    goal, findings = goal_of(study), study.findings or {}
    figure = goal.figure(best.report or {}, best.price_per_hour or 1.0)
    achieved = f"{goal.label} is {goal.format(figure[0]) if figure else 'not measured'}"
    at_load = f" under a load of {load_of(best)}" * bool(study.plan.load_dimension)
    if not (changes := changes_of(study)):
        tried = list(study.trials.filter(counts=True).values_list("knobs", flat=True))
        if all(knobs == best.knobs for knobs in tried):
            return f"Only your settings were measured: {achieved}{at_load}"
        if all(engine_part(knobs) == engine_part(best.knobs) for knobs in tried):
            return f"With your settings, {achieved}{at_load}"
        is_whole = not _gap(study) and "budget" not in study.ending and not study.ran_out_of_time
        return f"{'Nothing beat' if is_whole else 'Nothing measured so far beats'} your settings: {achieved}{at_load}"
    knobs = " and ".join(f"{name} {format_value(value)}" for name, (_, value) in changes.items())
    if study.plan.quality_role or not (gain := gain_from_change(study)):
        is_lost = not study.plan.quality_role and not findings.get("baseline_at_best_load")
        return (
            f"With {knobs}, {achieved}{at_load}" + ", which was not compared with your settings at their best" * is_lost
        )
    noise = "" if gain["exceeds_noise"] else ", a difference that may be noise"
    return f"With {knobs}, {goal.label} goes from {goal.format(gain['before'])} to {goal.format(gain['after'])}{noise}"


def _proof(study: Study, best: Run) -> str:
    if not (proved := proof_in(study)):
        return "; the SLO held, but is not proved"
    return ", and the SLO is proved at that load" if proved == best else f"; the SLO is proved up to {load_of(proved)}"


def proof_in(study: Study) -> Run | None:
    """The winner if it met the SLO, or else its trial at a lower load that did."""
    best = study.best
    return best if best and (best.report or {})["verdict"] == "met" else best and study.trial_named("proved")


def gain_from_change(study: Study) -> dict[str, Any] | None:
    """What the winner's engine knobs add, leaving out what a better load would give the user's own."""
    findings = study.findings or {}
    return findings.get("gain_from_engine") or findings.get("gain")


def load_of(run: Run) -> str:
    load, has_sessions = run.load, run.workload.has_sessions
    if load.rate_rps:
        return format_rate(load.rate_rps, in_sessions=has_sessions)
    return (
        f"{load.concurrency:,} {'sessions' if has_sessions else 'requests'} at once"
        if load.concurrency
        else "the trace"
    )


def _nearest_its_limit(report: dict[str, Any]) -> str:
    return describe_objective(tightest_objective(report["objectives"]))


def outshining(study: Study, trials: list[Run]) -> list[Run]:
    """Long trials of other settings that lost, though they have a better figure or a higher proof. Proofs first."""
    if not (study.state == State.COMPLETED and (best := study.best) and best.report):
        return []
    goal, own, number = goal_of(study), best.knobs_in_force, (study.findings or {}).get("proved")
    proved_load = next((load_value(each) for each in trials if number and each.number == number), 0)
    ranked = []
    for trial in trials:
        tone, in_force = trial_result(trial)[1], trial.knobs_in_force
        is_other = any(in_force.get(each.name) != own.get(each.name) for each in study.plan.engine_space)
        if is_other and trial.report and trial.role != "probe" and tone in ("met", "within"):
            proves_more, merit = tone == "met" and load_value(trial) > proved_load, goal.merit(trial.report)
            if proves_more or merit > goal.merit(best.report):
                ranked.append((proves_more, merit, trial))
    return [trial for *_, trial in sorted(ranked, key=lambda each: each[:2], reverse=True)]


def load_value(run: Run) -> float:
    return run.load.rate_rps or run.load.concurrency or 0


def gain_sentences(study: Study) -> list[str]:
    if study.plan.quality_role:  # A gain over its own first trial would be read as one over the reference.
        return _load_sentences(study)
    if study.plan.seeks_capacity and study.best:  # Its baseline is only where the search began.
        return [*_load_sentences(study), _where_it_broke(study, study.best)]
    findings, goal = study.findings or {}, goal_of(study)
    if findings.get("baseline") == findings.get("baseline_at_best_load"):  # Its first load was only a place to start.
        parts = {"gain": "Against your settings at their best load"}
    else:  # Its baseline is its first trial.
        first = {"gain_from_load": "Your settings, from the first trial's load to their best"}
        parts = {"gain": "Against the baseline"}
        parts |= first | {"gain_from_engine": "From the engine's knobs"} if findings.get("gain_from_engine") else {}
    if study.best and study.baseline and not changes_of(study) and load_of(study.best) == load_of(study.baseline):
        parts = {"gain": "The same settings and load, measured again"}
    sentences = [
        f"{label}: {_describe_gain(findings[name], goal)}" for name, label in parts.items() if findings.get(name)
    ] + _load_sentences(study)
    if study.plan.replays_trace and study.plan.load.trace_to_s is not None:
        sentences.append(f"All this is for a part of the trace: each trial was a {study.plan.load.describe()}.")
    if not study.plan.engine_space:
        return sentences
    if rivals := outshining(study, list(study.trials.for_listing())):
        rival, own = rivals[0], study.best.knobs_in_force if study.best else {}
        knobs = {each.name: rival.knobs_in_force.get(each.name) for each in study.plan.engine_space}
        other = ", ".join(f"{name} {format_value(value)}" for name, value in knobs.items() if value != own.get(name))
        sentences.append(
            f"With {other}, trial {rival.number} {'met' if trial_result(rival)[1] == 'met' else 'was within'} the SLO "
            f"at {load_of(rival)}. It lost because it was not shown to be clearly better in {goal.label}."
        )
    if not any(map(findings.get, parts)):
        is_unmatched = study.best and study.plan.load_dimension and not findings.get("baseline_at_best_load")
        return sentences + ["No gain is given: your settings were not measured at their best load."] * bool(
            is_unmatched and study.best != study.baseline
        )
    if findings.get("settings_tried") == 1:
        sentences.append("All of the gain comes from the load: no other engine knobs were tried.")
    elif study.best and findings["baseline_at_best_load"] == findings["best"]:
        sentences.append("All of the gain comes from the load: none of the engine knobs that were tried beat yours.")
    elif study.plan.load_dimension and not findings["baseline_at_best_load"]:
        sentences.append("The baseline's settings were not proven at any load, so the gain is not split by cause.")
    return sentences


def advice(study: Study) -> list[str]:
    """On using the winner."""
    findings, best, sentences = study.findings or {}, study.best, []
    if best and findings.get("flags_measured") is False:
        sentences.append(
            "These flags need no plug-in. They were measured as live knobs, and not on a server started with them."
        )
    elif best and findings.get("flags_measured") and study.plan.engine_space:
        sentences.append("These flags need no plug-in, and were measured on a server that was started with them.")
    if best and (admission := findings.get("admission")):
        where = "Its flag" if _admission_knobs(study) else "The engine has no flag for that. A gateway's limit"
        sentences.append(
            f"Admit at most {admission[_ADMISSION]:,} requests in flight: trial {admission['missed_in']} missed the "
            f"SLO under a higher load. {where} turns further callers away, so it is never applied unseen, "
            "and no trial had it."
        )
    if best and best.load.concurrency:
        sentences.append(
            "This is a closed loop's goodput. It does not say what rate of open traffic the server can take."
        )
    return sentences


def comparison(study: Study) -> dict[str, Any]:
    """The trials to show side by side, and a row of their values for each figure."""
    own_best, proved = study.trial_named("baseline_at_best_load"), study.trial_named("proved")
    sides = {
        "Baseline": study.baseline if study.baseline != study.best else None,
        "At its best load": own_best if own_best not in (study.baseline, study.best) else None,
        "Proved": proved if proved != study.best else None,
        "Nearest": nearest if (nearest := study.trial_named("nearest")) != study.baseline else None,
        "Best": study.best,
    }
    runs = {label: run for label, run in sides.items() if run and run.report}
    names = study.knob_names
    columns = [_column(study, run, names) for run in runs.values()]
    labels = dict.fromkeys(label for column in columns for label in column)
    return {"runs": runs, "rows": [(label, [column.get(label, "no data") for column in columns]) for label in labels]}


def study_json(study: Study) -> dict[str, Any]:
    trials = list(study.trials.order_by("pk").for_listing())
    findings, best = study.findings or {}, study.best
    described = {trial.pk: _trial_json(trial, findings) for trial in trials}
    named = {name: study.trial_named(name) for name in ("baseline", "baseline_at_best_load", "nearest")}
    proved, deployment = study.trial_named("proved"), deployment_of(study)
    command = str(study.spec.command_with(_exported_knobs(study, best))) if best and best.command else None
    measured = [trial for trial in trials if trial.server]
    lost_s = sum(findings.get("lost_s", {}).values())
    return {
        "study": study.pk,
        "state": study.state,
        "source": study.source,
        "strategy": study.plan.strategy,
        "verdict": study.verdict or None,
        "restarts": sum(trial.restarted for trial in trials) + _started_reference_apart(study),
        "live_changes": sum(
            not trial.restarted and engine_part(trial.knobs) != engine_part(before.knobs)
            for before, trial in pairwise(measured)
        ),
        "ran_out_of_time": study.ran_out_of_time,
        "spent_s": sum(trial.took_s or 0 for trial in trials if trial.counts) + lost_s,
        "ending": study.ending,
        "quality": readable_quality(study.winners_quality),
        "trials": [described[trial.pk] for trial in trials if trial.counts],
        "set_aside": [described[trial.pk] for trial in trials if not trial.counts and not trial.is_active],
        **{name: run and described[run.pk] for name, run in named.items()},
        "best": best and described[best.pk] | {"command": command, "deployment": deployment},
        "proved": proved and described[proved.pk] | {"knobs": _load_knobs(proved) | proved.knobs},
        **{name: findings.get(name) for name in _FINDINGS_IN_JSON},
    }


def readable_quality(quality: dict[str, Any] | None) -> dict[str, Any] | None:
    """Its examples quote prompts, which viewers cannot read."""
    return without_text(quality) if quality and current_actor().role < Role.OPERATOR else quality


def deployment_of(study: Study) -> dict[str, str]:
    """Its `launch_forms`, and those that Kubernetes teams commit."""
    if not (study.best and (forms := launch_forms(study))):
        return {}
    return forms | _stack_forms(study.best, engine_part(_exported_knobs(study, study.best)))


def launch_forms(study: Study) -> dict[str, str]:
    """The winner, with any admission limit. Of an attached server's command we know only the flags to change."""
    if not study.best:
        return {}
    spec, knobs = study.best.spec, _exported_knobs(study, study.best)
    if not spec.command:
        flags = [stock_flag(knob, knobs[knob.name]) for knob in spec.engine.knobs if knob.name in knobs]
        return {"flags": " ".join(flags)} if flags else {}
    if spec.launcher.kubernetes:  # Its first word may be an image. A rollout applies it, or gives the patch.
        return {"command": str(spec.command_with(knobs))}
    return deployment_forms(spec.command_with(knobs), spec.engine_name)


def _stack_forms(best: Run, knobs: Knobs) -> dict[str, str]:
    """The chart has no way to leave prefix caching to vLLM, so what the server said of it is written out."""
    spec, server = best.spec, best.server or {}
    if spec.engine_name != VLLM.name or not (spec.command or server.get("engine") in (VLLM.name, "emulator")):
        return {}
    if "prefix_caching" in (said := server.get("settings", {})) and "prefix_caching" not in (spec.own_knobs or {}):
        knobs = {"prefix_caching": said["prefix_caching"]} | knobs
    return stack_forms(spec.engine, spec.command and spec.command_with(knobs), knobs, pod_image=spec.pod_image)


def sweep_result(study: Study) -> dict[str, Any]:
    """Goodput and p99 against load, and the knee."""
    knob, findings = study.plan.space[0].name, study.findings or {}
    trials = list(study.trials.filter(state=State.COMPLETED, counts=True).order_by("number").for_listing())
    points = [_sweep_point(trial.pk, trial.knobs[knob], trial.report or {}) for trial in trials]
    knee = find_knee([trial.report for trial in trials])
    failed = [format_value(each.knobs[knob]) for each in study.failed_trials()]
    simulated = " (simulated)" if study.simulated else ""
    limited = [format_value(trial.knobs[knob]) for trial in trials if warns(trial.report, "client_limited")]
    if knee is None:
        is_outside = study.slo and not any((trial.report or {})["within_slo"] for trial in trials)
        summary = f"No load that was measured {'was within the SLO' if is_outside else 'could be judged'}{simulated}"
    else:
        point = points[knee.place]
        load = f"{knob} {format_value(point['load'])}"
        is_last = study.state == State.COMPLETED and not limited and not failed
        where = f"The knee is at {load}" if knee.passed else f"No knee up to {load}{'; try higher loads' * is_last}"
        rate = f"{'goodput' if study.slo else 'throughput'} {format_rate(point['goodput_rps'])}"
        summary = f"{where}{simulated}: {rate}, p99 e2e {format_ms(point['p99_ms']['e2e'])}"
    if limited:
        summary += f". The load generator was the bottleneck at {knob} {', '.join(limited)}; give it idle cores"
    if failed:
        summary += f". There is no result at {knob} {', '.join(failed)}, where the trial failed"
    summary += "".join(f". {each['message']}" for each in findings.get("warnings", ()) if each["code"] == "moved")
    return {
        "knob": knob,
        "counts_sessions": study.workload.has_sessions,
        "points": points,
        "knee": points[knee.place] if knee and knee.passed else None,
        "summary": f"{_lead(study)} {summary}".strip(),
    }


def _started_reference_apart(study: Study) -> bool:
    plan = study.plan
    is_changed = plan.restarts_engine and plan.changes(plan.start, study.output_changing)
    return bool(is_changed and plan.quality_role != "candidate" and study.answers)


def goal_of(study: Study) -> Goal:
    return GOALS[study.plan.goal].in_currency(study.spec.currency)


def _exported_knobs(study: Study, best: Run) -> Knobs:
    left_out = "spec_width" if warns(study.findings, "hidden_drafter") else ""
    return {name: value for name, value in best.knobs.items() if name != left_out} | _admission_knobs(study)


def _admission_knobs(study: Study) -> Knobs:
    admission, best = (study.findings or {}).get("admission"), study.best
    # An attached target's engine is vLLM unless someone said otherwise, so ask what answered.
    is_other = (
        best
        and not study.spec.command
        and (best.server or {}).get("engine") not in (study.spec.engine_name, "emulator")
    )
    has_flag = not is_other and any(knob.name == _ADMISSION for knob in study.spec.engine.knobs)
    return {_ADMISSION: admission[_ADMISSION]} if admission and has_flag else {}


def _load_knobs(run: Run) -> Knobs:
    load = run.load
    return {name: value for name, value in {"concurrency": load.concurrency, "rate": load.rate_rps}.items() if value}


def _load_sentences(study: Study) -> list[str]:
    findings, sentences = study.findings or {}, []
    if capacity := findings.get("capacity"):
        rate = partial(format_rate, in_sessions=capacity["unit"] == "sessions/s")
        own = capacity["baseline_value"] if capacity["baseline_value"] != capacity["value"] else None
        closed = " in a closed loop" * ("concurrency" in study.plan.start)
        sentences.append(
            f"Estimated capacity{closed}: {rate(capacity['value'])} (interval {format_interval(capacity['interval'])}"
            f"{', predicted by a model of the trials' * capacity['from_twin']})"
            + (f", against {rate(own)} with your settings." if own else ".")
        )
    if proved := study.trial_named("proved"):
        sentences.append(
            f"Proved load: {load_of(proved)}, which met the SLO at 95% confidence in trial {proved.number}."
        )
    elif "proved" in findings and study.best:
        sentences.append("No load was proved to meet the SLO at 95% confidence.")
    return sentences


def _gap(study: Study) -> str:
    """Why its answer may not be the whole one."""
    if study.state != State.COMPLETED:
        return f"The {'sweep' if study.is_sweep else 'study'} is unfinished."
    return "Not every trial could be judged." if (study.findings or {}).get("unjudged") else ""


def _lead(study: Study) -> str:
    return f"{VERDICT_MARKS['inconclusive']} {gap}" if (gap := _gap(study)) else VERDICT_MARKS.get(study.verdict, "")


def _where_it_broke(study: Study, best: Run) -> str:
    late_rates_rps = [
        rate_rps
        for trial in study.trials.filter(counts=True).for_listing()
        if (rate_rps := trial.load.rate_rps or 0) > (best.load.rate_rps or 0) and not trial.is_glimpse
        if trial.error
        or (trial.report and not trial.report["within_slo"] and not warns(trial.report, "client_limited"))
    ]
    if not late_rates_rps:
        return "No higher rate was seen outside the SLO, so it may take more."
    lowest = format_rate(min(late_rates_rps), in_sessions=best.workload.has_sessions)
    return f"The lowest rate above the best trial's at which one was outside the SLO is {lowest}."


def _describe_gain(gain: dict[str, Any], goal: Goal) -> str:
    def signed(amount: float | None) -> str:
        return "unbounded" if amount is None else ("−" if amount < 0 else "+") + goal.format(abs(amount))

    low, high = gain["interval"]
    noise = "" if gain["exceeds_noise"] else ", which is within the noise"
    return (
        f"{goal.format(gain['before'])} → {goal.format(gain['after'])}, a change of {signed(gain['change'])} "
        f"(95% interval {signed(low)} to {signed(high)}){noise}."
    )


def _column(study: Study, run: Run, knob_names: list[str]) -> dict[str, str]:
    report, price_per_hour = run.report or {}, run.price_per_hour
    knobs, extras = {name: format_value(run.knobs_in_force.get(name)) for name in knob_names}, {}
    if run.is_glimpse:
        return knobs | {"Result": "not judged"}
    cost = GOALS["cost"].in_currency(study.spec.currency)
    for goal, known in ((cost, price_per_hour), (GOALS["energy"], report["energy"])):
        if known and (figure := goal.figure(report, price_per_hour or 1.0)):
            extras[goal.label.capitalize()] = goal.format(figure[0])
    return {
        **knobs,
        "Result": trial_result(run)[0],
        "Goodput": format_rate(report["goodput_rps"]),
        "Throughput": format_rate(report["throughput_rps"]),
        **{
            f"{each['label']} (limit {format_ms(each['limit_ms'])})": format_ms(each["value_ms"])
            for each in report["objectives"]
        },
        "Attainment": format_share(report["attainment"]),
        **extras,
        "Requests": f"{report['requests']['sent']:,}",
    }


def _trial_json(run: Run, findings: dict[str, Any]) -> dict[str, Any]:
    report = report_json(run)
    if report and run.number == findings.get("best"):  # Whoever reads only the winner must see the study's caveats.
        report["warnings"] = [*report["warnings"], *findings["warnings"]]
    return {
        "number": run.number,
        "run": run.pk,
        **{name: getattr(run, name) for name in ("state", "role", "knobs", "why")},
        "outcome": findings.get("outcomes", {}).get(str(run.number)),
        "settings": run.settings,
        "restarted": run.restarted,
        "is_glimpse": run.is_glimpse,
        "error": run.error or None,
        "quality": readable_quality(run.quality),
        "report": report,
    }


def _sweep_point(run_id: int, load: float, report: dict[str, Any]) -> dict[str, Any]:
    figures = {name: report[name] for name in ("verdict", "throughput_rps", "goodput_rps", "goodput_interval_rps")}
    p99_ms = {metric: (report.get(f"{metric}_ms") or {}).get("p99") for metric in METRIC_LABELS}
    return {"run": run_id, "load": load, "p99_ms": p99_ms} | figures
