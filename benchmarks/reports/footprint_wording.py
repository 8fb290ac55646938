"""Energy, carbon and cost in words, the same on a page and in a terminal."""

import math
from typing import Any, NamedTuple

from benchmarks.reports.footprint import JOULES_PER_WH, Carbon, Cost
from benchmarks.reports.wording import format_rate

_METERS = {"nvml": "NVML", "triton": "Triton", "emulator": "the emulator"}
_METHODS = {"counter": "the energy counter", "power": "the power readings"}


class Fact(NamedTuple):
    label: str
    text: str
    basis: str = ""  # Its inputs, and what it leaves out.


def format_figure(value: float) -> str:
    """Three digits that matter, and never an exponent."""
    return f"{value:,.{max(2 - math.floor(math.log10(value)), 0)}f}" if value else "0"


def footprint_facts(energy: dict[str, Any] | None, carbon: Carbon | None, cost: Cost | None) -> list[Fact]:
    facts = [_energy(energy), _power(energy)] if energy else [Fact("Energy", "not measured")]
    return facts + ([_carbon(carbon)] if carbon else []) + ([_cost(cost)] if cost else [])


def _energy(energy: dict[str, Any]) -> Fact:
    joules = energy["joules_per_request"]
    good_joules = energy["joules_per_good_request"]
    text = _listed(
        energy["source"],
        (joules, "J per request"),
        (None if good_joules == joules else good_joules, "J per good request"),
        (energy["joules_per_output_token"], "J per output token"),
        (joules and joules * 1000 / JOULES_PER_WH, "Wh per 1,000 requests"),
    )
    if "meter" not in energy:  # A report from before these were kept.
        return Fact("Energy", text)
    gpus = "1 GPU" if energy["gpus"] == 1 else f"{energy['gpus']} GPUs"
    meter = _METERS.get(energy["meter"], energy["meter"])
    return Fact(
        "Energy", text, f"From {_METHODS[energy['method']]} of {gpus}, through {meter}. Idle power is included."
    )


def _power(energy: dict[str, Any]) -> Fact:
    idle_watts = energy.get("idle_watts")
    text = _listed(
        energy["source"],
        (energy["mean_watts"], f"W ±{energy['uncertainty']:.0%} under load"),
        (idle_watts, "W idle"),
        (energy.get("joules_per_request_above_idle"), "J per request above idle"),
    )
    return Fact("Power", text + "; idle power not measured" * (idle_watts is None))


def _carbon(carbon: Carbon) -> Fact:
    text = _listed(
        carbon.source,
        (carbon.g_per_request, "g CO2e per request"),
        (carbon.g_per_1000_requests, "g per 1,000 requests"),
        (carbon.g_per_million_output_tokens, "g per million output tokens"),
    )
    pue = f" and a PUE of {carbon.pue:g}" if carbon.pue else ""
    return Fact("Carbon", text, f"At {carbon.grid_g_per_kwh:g} g CO2e/kWh{pue}. {carbon.leaves_out}")


def _cost(cost: Cost) -> Fact:
    text = _listed(
        cost.source,
        (cost.per_million_output_tokens, "per million output tokens"),
        (cost.per_million_total_tokens, "per million tokens in all"),
        (cost.per_1000_requests, "per 1,000 requests"),
    )
    return Fact(
        "Cost", text, f"At {cost.price_per_hour:g} an hour and {format_rate(cost.throughput_rps)}. {cost.leaves_out}"
    )


def _listed(source: str, *figures: tuple[float | None, str]) -> str:
    said = ", ".join(f"{format_figure(value)} {unit}" for value, unit in figures if value is not None)
    return said + " (simulated)" * (source == "simulated") if said else "no request completed"
