"""Sentences about an experiment. Each is computed from its figures, so it holds for any file and any traffic."""

from collections.abc import Iterator, Sequence
from itertools import combinations, permutations

from benchmarks.reports.objectives import INCONCLUSIVE, MET, MISSED
from benchmarks.units import format_span
from tuner.experiments.figures import SLO_FIGURES, Figure, find_figure, format_position, listed
from tuner.experiments.file import Experiment, Variant
from tuner.experiments.outcomes import VIOLATIONS, VariantOutcome, by_series, differs

_NOISE = "no difference beyond the noise"
_UNSURE = "a gap that one run cannot tell from chance"
_WIDE_GAP = 0.2  # Of the larger figure. Beyond it, a test that finds nothing is only too weak.
_UNSURE_BUT_BROKEN = f"broken as simulated, though {INCONCLUSIVE} at 95% confidence,"
_MANY_FAILURES = 0.01
_RECOVERED_POINTS = 10.0  # Violations within so many points of those before the fault.
_LASTING_MOMENTS = 3
_CLASHES_TESTED = 10


def read(experiment: Experiment, outcomes: list[VariantOutcome]) -> list[str]:
    figures = [find_figure(name) for name in experiment.show.read]
    series = by_series(outcomes)
    sentences = [_verdicts(experiment, outcomes)]
    for figure in figures:
        sentences += _along_the_sweep(experiment.sweep_label, figure, series)
        sentences.append(_side_by_side(experiment, figure, outcomes))
    sentences += [*_slos_compared(figures, outcomes), _recovery(outcomes)]
    if any(figure.latency for figure in figures):
        sentences.append(_failures(outcomes))
    return [sentence for sentence in sentences if sentence]


def named(experiment: Experiment, chosen: Sequence[Variant]) -> str:
    """A series' name alone stands for all of its variants, whether or not they ran."""
    parts = []
    for name in dict.fromkeys(each.series for each in chosen):
        members, whole = ([each for each in group if each.series == name] for group in (chosen, experiment.variants))
        positions = [format_position(each.position) for each in members if each.position is not None]
        at = f"{experiment.sweep_label} = {', '.join(positions)}"
        if not positions:
            parts.append(f"“{members[0].name}”")
        elif not name:
            parts.append(at)
        else:
            parts.append(f"“{name}”" + ("" if len(members) == len(whole) else f" ({at})"))
    return listed(parts)


def _verdict_words(outcome: VariantOutcome) -> str | None:
    """One bad spell is one piece of evidence, however many requests it hit. That must not read as a near miss."""
    verdict: str | None = outcome.report["verdict"]
    return _UNSURE_BUT_BROKEN if verdict == INCONCLUSIVE and not outcome.report["within_slo"] else verdict


def _verdicts(experiment: Experiment, outcomes: list[VariantOutcome]) -> str:
    groups = {
        words: chosen
        for words in (MET, INCONCLUSIVE, _UNSURE_BUT_BROKEN, MISSED)
        if (chosen := [outcome for outcome in outcomes if _verdict_words(outcome) == words])
    }
    if not groups:
        return ""
    name, total = next(iter(outcomes[0].variant.design.named_slos), ""), len(experiment.variants)
    subject = f"The SLO ({name})" if name else "The SLO"
    parts = []
    for verdict, chosen in groups.items():
        if len(chosen) == total:
            return f"{subject} is {verdict}{' in every variant' * (len(outcomes) > 1)}".removesuffix(",") + "."
        is_rest = verdict == MISSED and len(chosen) > 2 and sum(map(len, groups.values())) == total
        parts.append(f"{verdict} in {'the rest' if is_rest else named(experiment, [each.variant for each in chosen])}")
    return f"{subject} is {'; '.join(parts)}."


def _along_the_sweep(label: str, figure: Figure, series: dict[str, list[VariantOutcome]]) -> Iterator[str]:
    trends: dict[str, list[str]] = {}
    for name, members in series.items():
        first, *others = [outcome for outcome in members if outcome.value(figure) is not None] or members[:1]
        where = f" in “{name}”" if name else ""
        if others and isinstance(first.variant.position, str | bool):  # Choices have no order, and so no trend.
            parts = [f"{_relation(figure, first, each)}, {_at(label, figure, each)}" for each in others]
            yield f"{figure.heading}{where}: {'; '.join([_at(label, figure, first), *parts])}."
        elif others:
            span = f"from {label} = {_position(first)} to {_position(others[-1])}"
            trends.setdefault(span, []).append(_trend(label, figure, [first, *others], where))
    for span, parts in trends.items():
        yield f"{figure.heading}, {span}: {'; '.join(parts)}."


def _trend(label: str, figure: Figure, members: list[VariantOutcome], where: str) -> str:
    first, last = members[0], members[-1]
    ranked = sorted(members, key=lambda outcome: outcome.value(figure) or 0)
    turns = "".join(
        f", but {_at(label, figure, outcome)}"
        for outcome in (ranked[0], ranked[-1])
        if _differ(figure, first, outcome) and _differ(figure, last, outcome)
    )
    early, late = figure.format(first.value(figure)), figure.format(last.value(figure))
    if _differ(figure, first, last):
        return f"{'up' if _gain(figure, first, last) > 0 else 'down'} from {early} to {late}{where}{turns}"
    return f"{_relation(figure, first, last)}{where} ({early} and {late}){turns}"


def _at(label: str, figure: Figure, outcome: VariantOutcome) -> str:
    return f"{figure.format(outcome.value(figure))} at {label} = {_position(outcome)}"


def _position(outcome: VariantOutcome) -> str:
    assert outcome.variant.position is not None
    return format_position(outcome.variant.position)


def _side_by_side(experiment: Experiment, figure: Figure, outcomes: list[VariantOutcome]) -> str:
    """At the end of the sweep, each series against the first."""
    swept = [outcome.variant.position for outcome in outcomes if outcome.variant.position is not None]
    end = swept[-1] if swept else None
    rivals = [outcome for outcome in outcomes if outcome.variant.position in (end, None)]
    subject = figure.heading + ("" if end is None else f" at {experiment.sweep_label} = {format_position(end)}")
    if len(rivals) == 1:
        where = f" in “{rivals[0].variant.series}”" if len(experiment.variants) > 1 and rivals[0].variant.series else ""
        return "" if len(outcomes) > 1 else f"{subject}: {figure.format(rivals[0].value(figure))}{where}."
    base, *others = rivals
    if base.value(figure) is None and all(each.value(figure) is None for each in others):
        return f"{subject}: no data."
    phrases = []
    for outcome in others:
        name, value = f"“{outcome.variant.series}”", outcome.value(figure)
        if value is None or base.value(figure) is None:
            phrases.append((figure.format(value), name))
        else:
            phrases.append((_relation(figure, base, outcome), f"{name} ({figure.format(value)})"))
    return f"{subject}: {figure.format(base.value(figure))} in “{base.variant.series}”; {_by_phrase(phrases)}."


def _by_phrase(pairs: list[tuple[str, str]]) -> str:
    """Each phrase once, with all the names that it is true of."""
    groups = {phrase: [name for each, name in pairs if each == phrase] for phrase, _ in pairs if phrase}
    return "; ".join(f"{phrase} in {listed(names)}" for phrase, names in groups.items())


def _slos_compared(figures: list[Figure], outcomes: list[VariantOutcome]) -> Iterator[str]:
    for kind in SLO_FIGURES:
        rivals = [figure for figure in figures if figure.kind == kind and figure.scope]
        known = [each for each in outcomes if all(each.value(figure) is not None for figure in rivals)]
        if len(rivals) > 1 and known:
            yield _widest_gap(rivals, known)
            yield _reversal(rivals, known)


def _widest_gap(rivals: list[Figure], outcomes: list[VariantOutcome]) -> str:
    def gap(outcome: VariantOutcome) -> float:
        ranked = sorted(rivals, key=lambda figure: outcome.value(figure) or 0)
        low, high = outcome.measures[ranked[0]], outcome.measures[ranked[-1]]
        return (high.value or 0) - (low.value or 0) if differs(ranked[0], low, high) else 0

    widest, kind = max(outcomes, key=gap), rivals[0].kind
    if not gap(widest):
        return f"No variant that ran shows a sure difference in {kind} between the SLOs."
    values = listed([f"{figure.format(widest.value(figure))} ({figure.scope})" for figure in rivals])
    return f"The SLOs disagree on {kind}, most in “{widest.variant.name}”: {values}."


def _reversal(rivals: list[Figure], outcomes: list[VariantOutcome]) -> str:
    """One SLO puts a variant above another, and the next SLO below it."""
    clashes = [
        (min(_gain(one, b, a), _gain(other, a, b)), one, other, a, b)
        for one, other in combinations(rivals, 2)
        for a, b in permutations(outcomes, 2)
    ]
    for size, one, other, a, b in sorted(clashes, key=lambda clash: -clash[0])[:_CLASHES_TESTED]:
        if size > 0 and _differ(one, a, b) and _differ(other, a, b):
            return (
                f"They also rank variants differently: against “{b.variant.name}”, “{a.variant.name}” has higher "
                f"{one.label} and lower {other.label}."
            )
    return ""


def _recovery(outcomes: list[VariantOutcome]) -> str:
    parts = _by_phrase([(_after_the_fault(outcome), f"“{outcome.variant.name}”") for outcome in outcomes])
    return parts and f"Once the fault ends, violations {parts}."


def _after_the_fault(outcome: VariantOutcome) -> str:
    faults = outcome.scenario.fleet.faults
    if not faults or any(fault.to_s is None for fault in faults) or VIOLATIONS not in outcome.courses:
        return ""
    from_s, to_s = min(fault.from_s for fault in faults), max(fault.to_s or 0 for fault in faults)
    half_s = (outcome.times_s[1] - outcome.times_s[0]) / 2
    points = [(at_s, y) for at_s, y in zip(outcome.times_s, outcome.courses[VIOLATIONS], strict=True) if y is not None]
    before = [share for at_s, share in points if at_s + half_s <= from_s]
    after = [(at_s, share) for at_s, share in points if at_s > to_s]
    if not before or len(after) < _LASTING_MOMENTS:
        return ""
    usual = max(before) + _RECOVERED_POINTS
    if usual >= 100:
        return ""
    for start in range(len(after) - _LASTING_MOMENTS + 1):
        if all(share <= usual for _, share in after[start : start + _LASTING_MOMENTS]):
            delay = f"after about {after[start][0] - half_s - to_s:,.0f} s" if start else "at once"
            return f"are back to normal {delay}"
    return f"stay high for the remaining {format_span(round(after[-1][0] + half_s - to_s))}"


def _failures(outcomes: list[VariantOutcome]) -> str:
    def failed(outcome: VariantOutcome) -> float:
        return outcome.report["requests"]["failed"] / max(outcome.report["requests"]["sent"], 1)

    worst = max(outcomes, key=failed)
    if failed(worst) < _MANY_FAILURES:
        return ""
    return (
        "Latencies leave out the requests that failed or were refused: "
        f"up to {VIOLATIONS.format(100 * failed(worst))} of all, in “{worst.variant.name}”."
    )


def _differ(figure: Figure, one: VariantOutcome, other: VariantOutcome) -> bool:
    return differs(figure, one.measures[figure], other.measures[figure])


def _gain(figure: Figure, before: VariantOutcome, after: VariantOutcome) -> float:
    """From -1 to 1."""
    early, late = before.value(figure) or 0, after.value(figure) or 0
    return (late - early) / (max(early, late) or 1)


def _relation(figure: Figure, before: VariantOutcome, after: VariantOutcome) -> str:
    gain = _gain(figure, before, after)
    if _differ(figure, before, after):
        return "higher" if gain > 0 else "lower"
    return _UNSURE if abs(gain) > _WIDE_GAP else _NOISE
