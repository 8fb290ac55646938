"""A choice in words and as JSON."""

from collections.abc import Callable
from typing import Any

from benchmarks.quality.verdict import DIFFERS, INCONCLUSIVE, SAME
from benchmarks.reports.footprint import format_figure
from benchmarks.reports.objectives import MET, MISSED
from benchmarks.reports.wording import VERDICT_MARKS
from benchmarks.units import format_money
from console.choices.models import Choice
from console.choices.results import HOURS_A_MONTH
from console.jobs.models import State
from console.studies.summaries import readable_quality

Json = dict[str, Any]

_QUALITY_WORDS = {SAME: "✓ same", DIFFERS: "✗ differs", INCONCLUSIVE: "? inconclusive"}


def choice_json(choice: Choice) -> Json:
    own = {"id": choice.pk, "state": choice.state, "source": choice.source, "verdict": verdict_of(choice) or None}
    return own | {"summary": headline(choice), "choice": None} | (choice.result or {}) | {"candidates": _rows(choice)}


def _rows(choice: Choice) -> list[Json]:
    """With the examples of their answers, which quote prompts, for those who may read them."""
    whole = dict(choice.candidates.values_list("name", "study__quality"))
    rows = (choice.result or {}).get("candidates", [])
    return [row | {"quality": readable_quality(whole[row["name"]] or row["quality"])} for row in rows]


def verdict_of(choice: Choice) -> str:
    return choice.verdict if choice.state == State.COMPLETED else "" if choice.is_active else INCONCLUSIVE


def headline(choice: Choice) -> str:
    """The decision. It claims no more than was measured."""
    if choice.is_active or not (result := choice.result):
        return ""
    lead, simulated = VERDICT_MARKS[verdict_of(choice)], " (simulated)" * choice.simulated
    if choice.state != State.COMPLETED:
        return f"{lead} The choice is unfinished, so none is made{simulated}."
    own, *_ = rows = result["candidates"]
    if not (won := next((each for each in rows if each["name"] == result["choice"]), None)):
        claim = "meets" if choice.verdict == MISSED else "was shown to meet"
        return f"{lead} No candidate {claim} the SLO with the reference's answers{simulated}."
    key, unit = ("cost_per_month", "a month") if result["rate"] else ("cost_per_million_tokens", "per million tokens")
    against = f" against {_money(own[key], result['currency'])}" if won is not own and own[key] else ""
    sentence = f"{_deployment(won, result, choice)}: {_money(won[key], result['currency'])} {unit}{against}{simulated}."
    if won is own:
        close = [f"Perhaps as cheap: {', '.join(result['too_close'])}."] * bool(result["too_close"])
        return " ".join([f"{lead} Keep the reference.", sentence, *close, *_about_the_rest(rows, won, key)])
    doubts = _about_the_rest(rows[1:], won, key)
    if not own[key]:
        doubts.insert(0, f"The reference has no cost to compare. {own['outcome']}")
    elif choice.verdict != MET:  # Two costs side by side would be quoted as a saving.
        sentence = (
            f"Do not switch yet: {won['name']} looks cheaper, but no saving was shown beyond the noise{simulated}."
        )
        doubts.append("Choose again, with a larger budget.")
    return " ".join([lead, sentence, "Its answers match.", *doubts])


def _about_the_rest(rows: list[Json], won: Json, key: str) -> list[str]:
    """Why one that may cost less was not chosen."""
    kinds: dict[str, list[str]] = {}
    for row in rows:
        verdict = (row["quality"] or {}).get("verdict")
        if verdict == DIFFERS:
            kinds.setdefault("Dropped for different answers", []).append(row["name"])
        elif row[key] is None and not row["misses_slo"]:
            kinds.setdefault("Not measured", []).append(row["name"])
        elif row[key] and row[key] < won[key] and verdict != SAME:
            kinds.setdefault("Cheaper, but not shown to give the same answers", []).append(row["name"])
    return [f"{kind}: {', '.join(names)}." for kind, names in kinds.items()]


def basis(choice: Choice) -> str:
    """What the table's figures mean."""
    unit = "closed-loop load" if choice.load.concurrency else "rate"
    month = (
        f" A month has {HOURS_A_MONTH} hours, and its cost includes the spares. "
        "Replicas are taken to share the traffic evenly."
    )
    return (
        f"Each candidate's figures are with its tuned settings, at the highest {unit} that held within the SLO, and "
        "cost is of output tokens. Brackets give the range that follows from its capacity, or the range of its recent "
        f"start times.{month * bool(choice.load.rate_rps)}"
    )


def table(choice: Choice) -> dict[str, Any]:
    """Its headings, and for each candidate its JSON and its cells. A cell is a figure and its interval."""
    rows, currency = _rows(choice), f" ({choice.spec.currency})" * bool(choice.spec.currency)
    columns: dict[str, tuple[str, Callable[[float], str]]] = {
        "goodput_rps": ("Goodput (req/s)", format_figure),
        "goodput_rps_per_gpu": ("Goodput per GPU", format_figure),
        "cost_per_million_tokens": (f"Per million tokens{currency}", format_figure),
        "replicas": ("Replicas", "{:,.0f}".format),
        "cost_per_month": (f"A month{currency}", _money),
        "joules_per_request": ("J per request", format_figure),
        "start_s": ("Start (s)", format_figure),
    }
    if not choice.load.rate_rps:
        del columns["replicas"], columns["cost_per_month"]
    cells = [[_cell(row[name], row["intervals"][name], write) for name, (_, write) in columns.items()] for row in rows]
    return {
        "headings": [heading for heading, _ in columns.values()],
        "rows": [row | {"cells": its, "answers": _answers(row, rows)} for row, its in zip(rows, cells, strict=True)],
    }


def _cell(value: float | None, interval: list[Any] | None, write: Callable[[float], str]) -> tuple[str, str]:
    if value is None:
        return "no data", ""
    if not interval or interval[0] == interval[1]:
        return write(value), ""
    low, high = interval
    if high is not None and write(low) == write(high):
        return write(value), ""
    if not low and high is None:
        return write(value), "no bounds"
    return write(value), f"{write(low)} or more" if high is None else f"{write(low)} to {write(high)}"


def _answers(row: Json, rows: list[Json]) -> str:
    if row is rows[0]:
        return "the reference"
    return _QUALITY_WORDS[row["quality"]["verdict"]] if row["quality"] else "no data"


def _deployment(row: Json, result: Json, choice: Choice) -> str:
    gpus, card = row["gpus"], row["gpu_model"] or "GPU"
    where = "" if not gpus else f" on one {card}" if gpus == 1 else f" on {gpus} {card}s"
    if not result["rate"]:
        return f"The cheapest is {row['name']}{where}"
    spares = {0: "with no spare", 1: "plus one spare"}.get(result["spare"], f"plus {result['spare']} spares")
    rate = f"{result['rate']:,g} {'sessions/s' if choice.workload.has_sessions else 'req/s'}"
    each = " each" * bool(where and row["replicas"] + result["spare"] > 1)
    return f"For {rate}, {row['replicas']:,} × {row['name']}{where}{each}, {spares}"


def _money(amount: float, currency: str | None = "") -> str:
    """To three digits, since a capacity is known no better."""
    return format_money(float(f"{amount:.3g}"), currency or "")
