"""What a factsheet tells a manager: the decision, the proved load, the cost, the energy, and what was not tried.

It is worded when the factsheet is made, so that a later release cannot change what a published one says.
"""

from collections.abc import Iterator
from typing import Any

from msgspec.structs import replace

from benchmarks.engines.knobs import format_value
from benchmarks.engines.parallelism import PARALLEL_KNOBS
from benchmarks.reports.footprint import format_figure
from benchmarks.reports.wording import why_inconclusive
from benchmarks.units import format_digits, format_money
from console.choices.models import Choice
from console.choices.results import HOURS_A_MONTH
from console.factsheets.document import KeyFigure, PastRun, Summary
from console.factsheets.inputs import Inputs
from console.jobs.models import State
from console.runs.models import Run
from console.studies.models import Study
from console.studies.page import is_worth_applying
from console.studies.summaries import changes_from, changes_of, gain_from_change, goal_of, load_of, load_value, proof_in

_LEVERS = {
    "batch sizes": ("max_num_seqs", "max_num_batched_tokens"),
    "speculative decoding": ("spec_width", "spec_method"),
    "precision": ("dtype", "quantization", "kv_cache_dtype"),
    "parallelism": PARALLEL_KNOBS,
}
_ELSEWHERE = "Other traffic, hardware or engine versions."
_ONCE_CHECKED = " once an engineer has read the warnings"


def run_summary(run: Run, inputs: Inputs, *, has_other_loads: bool) -> Summary:
    report = run.report or {}
    # Of a search's many short trials, one may be `met` by luck.
    is_short = run.role == "probe" and run.study and run != run.study.best
    is_proof = report["verdict"] == "met" and not (run.error or is_short)
    at = f"at {load}" if (load := _load(run)).split()[0] != "the" else f"on {load}"
    why_not = why_inconclusive(report) or "This run cannot prove one."
    if not report["verdict"]:
        decision, why_not = "No decision follows: no SLO was set for this run", "It takes an SLO to prove a load."
    elif run.scenario:
        outcome = {"met": "will meet", "missed": "will miss"}.get(report["verdict"], "may or may not meet")
        decision = f"Measure it before you decide: the simulator predicts that it {outcome} the SLO {at}"
        is_proof, why_not = False, "A prediction proves no load."
    elif report["verdict"] == "missed":
        decision, why_not = f"Do not run this deployment {at}: it misses the SLO", "This run missed the SLO."
    elif is_proof:
        decision = f"This deployment is fit to run {at}: it is proved to meet the SLO there"
    else:
        decision = f"Do not rely on this deployment {at} yet: it is not proved to meet the SLO there"
    others = ["Other settings." if has_other_loads else "Other settings or loads.", _ELSEWHERE]
    return Summary(
        decision=_sentence(decision, is_simulated=run.simulated and not run.scenario),
        proved_load=_proved_load(run) if is_proof else _absent("none", why_not),
        monthly_cost=_monthly_cost(run, inputs),
        energy_per_request=_energy(run),
        not_tried=list(_not_tried_in(run.study)) if run.study else others,
    )


def study_summary(study: Study, shown: Run, inputs: Inputs) -> Summary:
    """`shown` is its proof, or else its winner or its nearest trial."""
    proof, changes = proof_in(study), changes_of(study)
    load = _absent("none", "No trial was shown to meet the SLO.")
    if proof:
        load = _proved_load(proof, " with the tuned settings" * bool(changes))
    elif study.best:
        load = _absent("none", f"The SLO held at {_load(study.best)}, but not with 95% confidence.")
    changed = (f"{name} from {format_value(old)} to {format_value(new)}" for name, (old, new) in changes.items())
    change = f"The figures are for the tuned settings, which change {', and '.join(changed)}." if changes else ""
    if proof and proof != study.best and is_worth_applying(study) and (gain := gain_from_change(study)):
        before, after = (goal_of(study).format(gain[name]) for name in ("before", "after"))
        change += f" The gain is from {before} to {after}, which held in a test. A lower load is proved."
    return Summary(
        decision=_sentence(_study_decision(study, proof), is_simulated=study.simulated),
        change=change,
        proved_load=load,
        monthly_cost=_monthly_cost(shown, inputs, study.baseline),
        energy_per_request=_energy(shown),
        not_tried=list(_not_tried_in(study)),
    )


def choice_summary(choice: Choice, of_study: Summary) -> Summary:
    """Only its decision names a candidate, since a shared link has to rename them."""
    result = choice.result or {}
    won = _chosen(result)
    not_tried = list(_not_tried_among([each.study for each in choice.candidates.all()]))
    if won and result["rate"]:
        not_tried.append("Replicas side by side: one was measured, and they are taken to share the traffic evenly.")
    summary = replace(of_study, decision=choice_decision(choice), not_tried=not_tried)
    if not won:
        none = _absent("none", "No candidate was chosen.")
        return replace(summary, change="", proved_load=none, monthly_cost=none, energy_per_request=none)
    load = replace(summary.proved_load, basis=f"For one replica. {summary.proved_load.basis}")
    cost = _cost_of_replicas(choice, won, load.value) if result["rate"] else summary.monthly_cost
    return replace(summary, proved_load=load, monthly_cost=cost)


def choice_decision(choice: Choice) -> str:
    result = choice.result or {}
    own, won = result["candidates"][0], _chosen(result)
    key = "cost_per_month" if result["rate"] else "cost_per_million_tokens"
    if not won:
        claim = "meets" if choice.verdict == "missed" else "was shown to meet"
        decision = f"Choose none of these: no candidate {claim} the SLO with the reference's answers"
    elif won is own and choice.verdict == "met":
        decision = f"Keep {own['name']}: no other candidate is worth a switch"
    elif won is own:
        decision = f"Keep {own['name']} for now: no other candidate was shown to be worth a switch"
    elif choice.verdict != "met":
        decision = f"Do not switch yet: {won['name']} looks the cheapest, but that is not proved"
    else:
        gain = f"costs {1 - won[key] / own[key]:.0%} less" if own[key] else "holds the SLO, which the reference misses"
        check = _ONCE_CHECKED * (not result["safe_to_automate"])
        decision = f"Switch to {won['name']}{check}: its answers match, and it {gain}"
    return _sentence(decision, is_simulated=result["source"] == "simulated")


def period_summary(runs: list[PastRun], of_latest: Summary, *, is_simulated: bool) -> Summary:
    def share(verdict: str) -> str:
        count = sum(each.verdict == verdict for each in runs)
        return "" if not count else f"{count:,} of its {len(runs):,} runs" if len(runs) > 1 else "its one run"

    if missed := share("missed"):
        decision = f"This deployment needs attention: {missed} missed the SLO"
    elif unproved := share("inconclusive"):
        decision = f"Measure it again: no run missed the SLO, but {unproved} did not prove it"
    elif met := share("met"):
        decision = f"Keep this deployment as it is: {met} met the SLO, and none missed it"
    else:
        decision = "No decision follows: no run had an SLO"
    return replace(
        of_latest,
        decision=_sentence(decision, is_simulated=is_simulated),
        proved_load=replace(of_latest.proved_load, basis=f"By the latest run alone. {of_latest.proved_load.basis}"),
        not_tried=["Any settings, load, traffic or hardware but those of these runs."],
    )


def _study_decision(study: Study, proof: Run | None) -> str:
    if study.state != State.COMPLETED:
        return "Decide nothing yet: the study is unfinished"
    if not study.best:
        if study.verdict == "missed":
            return "Do not deploy this as it is: nothing that was tried meets the SLO"
        return "Do not rely on this deployment yet: no setting was shown to meet the SLO"
    if study.plan.quality_role or not _varied_in(study):  # A candidate is weighed against its rivals by its choice.
        if proof:
            return f"Plan on {_load(proof)} for this deployment: it is proved to meet the SLO there"
        return "Do not plan on this deployment yet: it held the SLO, but no load is proved"
    if not changes_of(study):
        unproved = ", though no load is proved" * (not proof)
        return f"Keep the current settings: nothing that was tried was shown to beat them{unproved}"
    if not is_worth_applying(study):
        return "Keep the current settings for now: the tuned ones are not proved to be better"
    gain, goal = gain_from_change(study), goal_of(study)
    if not (gain and gain["share"]):
        why = "they held the SLO, and the original ones did not"
    elif goal.more_is_better:
        more = f"{1 + gain['share']:.1f} times as much" if gain["share"] >= 1 else f"{gain['share']:.0%} more"
        why = f"they served {more} traffic within the SLO"
    else:
        why = f"they cut the {goal.label} by {-gain['share']:.0%}"
    check = _ONCE_CHECKED * bool((study.findings or {}).get("needs_a_person"))
    return f"Use the tuned settings{check}: {why}" + ", though no load is proved" * (not proof)


def _sentence(decision: str, *, is_simulated: bool) -> str:
    return f"{decision}{' (simulated)' * is_simulated}."


def _chosen(result: dict[str, Any]) -> dict[str, Any] | None:
    return next((row for row in result["candidates"] if row["name"] == result["choice"]), None)


def _load(run: Run) -> str:
    if not run.load.replays_trace:
        return load_of(run)
    return "the imported traffic" if run.imported_from else f"the trace at {run.load.speed:g}× speed"


def _absent(text: str, basis: str) -> KeyFigure:
    return KeyFigure(value=None, unit="", text=text, basis=basis)


def _proved_load(run: Run, settings: str = "") -> KeyFigure:
    load, text = run.load, _load(run)
    value, count = load.rate_rps or load.concurrency, (run.report or {})["requests"]["sent"]
    named = f"Trial {run.number} (run {run.pk})" if run.number else f"Run {run.pk}"
    basis = f"{named} met the SLO{settings} at 95% confidence, over {count:,} requests."
    basis += " That is a fixed number of users, and not a rate of open traffic." * bool(load.concurrency)
    if load.rate_rps and load.arrivals == "constant":
        basis += " They came evenly spaced; traffic that comes at random is harder."
    return KeyFigure(value=value, unit=text.partition(" ")[2] if value else "", text=text, basis=basis)


def _monthly_cost(run: Run, inputs: Inputs, baseline: Run | None = None) -> KeyFigure:
    if run.scenario:
        return _absent("not known", "A simulation has no price.")
    priced = inputs.completed_from(run)
    if (price := priced.price_per_hour) is None:
        return _absent("not known", "No price per hour was given.")
    currency = priced.currency or ""
    basis = f"{format_money(price, currency)} an hour × {HOURS_A_MONTH} hours, for this one deployment with no spare."
    if baseline and (before := inputs.completed_from(baseline).price_per_hour) not in (None, price):
        basis += f" The original settings cost {format_money((before or 0) * HOURS_A_MONTH, currency)}."
    return _money(price * HOURS_A_MONTH, format_money(price * HOURS_A_MONTH), currency, basis)


def _cost_of_replicas(choice: Choice, won: dict[str, Any], proved_load: float | None) -> KeyFigure:
    """To three digits, as on the choice's page."""
    result, unit = choice.result or {}, "sessions/s" if choice.workload.has_sessions else "req/s"
    own, currency, replicas = result["candidates"][0], result["currency"] or "", won["replicas"]
    basis = (
        f"For {result['rate']:,g} {unit}: {replicas:,} replica{'s' * (replicas > 1)} and {result['spare']:,} spare, "
        f"each at {format_money(won['price_per_hour'], currency)} an hour × {HOURS_A_MONTH} hours."
    )
    if won is not own and own["cost_per_month"]:
        basis += f" The reference costs {format_digits(own['cost_per_month'], 3)} {currency}".rstrip() + "."
    if (proved_load or 0) * replicas < result["rate"]:
        basis += " Each replica would take more load than is proved."
    return _money(won["cost_per_month"], format_digits(won["cost_per_month"], 3), currency, basis)


def _money(value: float, amount: str, currency: str, basis: str) -> KeyFigure:
    unnamed = "The currency was not stated. " * (not currency)
    return KeyFigure(value=value, unit=currency, text=f"{amount} {currency}".strip(), basis=unnamed + basis)


def _energy(run: Run) -> KeyFigure:
    if not (energy := (run.report or {})["energy"]):
        return _absent("not measured", "There was no reading from a power meter.")
    if (joules := energy["joules_per_request"]) is None:
        return _absent("no data", "No request ended while power was measured.")
    basis = f"{energy['source'].capitalize()} for the GPUs alone, ±{energy['uncertainty']:.0%}, under {_load(run)}."
    return KeyFigure(value=joules, unit="J", text=f"{format_figure(joules)} J", basis=basis)


def _varied_in(study: Study) -> set[str]:
    trials = list(study.trials.filter(counts=True).order_by("number").for_listing())
    own = trials[0].knobs_in_force if trials else {}
    return {name for each in trials for name in changes_from(own, each)}


def _unmoved_in(study: Study) -> list[str]:
    varied = _varied_in(study)
    return [each.name for each in study.plan.engine_space if each.name not in varied]


def _not_tried_in(study: Study) -> Iterator[str]:
    asked = {each.name for each in study.plan.engine_space}
    if unmoved := _unmoved_in(study):
        yield f"Other values of {_either(unmoved)}."
    if not asked:
        yield "Other settings."
    elif levers := [lever for lever, names in _LEVERS.items() if asked.isdisjoint(names)]:
        yield f"Changes to {_either(levers)}."
    trials = (each for each in study.trials.filter(counts=True).for_listing() if not each.is_glimpse)
    highest = max(trials, key=load_value, default=None)
    yield f"Loads above {load_of(highest)}." if highest and study.plan.load_dimension else "Other loads."
    yield _ELSEWHERE
    if study.ran_out_of_time and study.ending:
        yield f"Whatever more time would have allowed ({study.ending[0].lower()}{study.ending[1:].rstrip('.')})."


def _not_tried_among(studies: list[Study | None]) -> Iterator[str]:
    """Of a choice's candidates, by their rows in its table."""
    ended = {row: each for row, each in enumerate(studies, 1) if each and each.state == State.COMPLETED}
    yield f"Any deployment but these {len(studies)} candidates, or other traffic."
    if unfinished := [str(row) for row in range(1, len(studies) + 1) if row not in ended]:
        yield f"The candidate in row {_either(unfinished)}, which could not be measured in full."
    if unmoved := dict.fromkeys(name for each in ended.values() for name in _unmoved_in(each)):
        yield f"For some or all of them, other values of {_either(list(unmoved))}."
    if hurried := [str(row) for row, each in ended.items() if each.ran_out_of_time]:
        yield f"Whatever more time would have allowed in row {_either(hurried)}."


def _either(words: list[str]) -> str:
    return " or ".join(filter(None, [", ".join(words[:-1]), words[-1]]))
