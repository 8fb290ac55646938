"""What a run's work costs and emits, from its report and from inputs that only the user can give."""

from typing import Any

import msgspec

from benchmarks.errors import BadInput

Report = dict[str, Any]

JOULES_PER_WH = 3600
_MOST_PRICE = 1e9
_MOST_G_PER_KWH = 2000  # Lignite gives about 1,200.
_MOST_PUE = 5
_COST_LEAVES_OUT = (
    "The hourly price is spread over the load of this run, so it leaves out quieter hours, spare capacity "
    "and whatever the price does not cover."
)
_CARBON_LEAVES_OUT = (
    "Only the GPUs' electricity counts: it leaves out CPUs, memory, the network and making the hardware."
)
_NO_PUE = " No PUE was entered, so it leaves out cooling and power delivery too."


class Cost(msgspec.Struct, frozen=True, kw_only=True):
    """In the currency of the price. Failed requests are paid for, and do not count."""

    per_million_output_tokens: float | None  # None: no token came back.
    per_million_total_tokens: float | None  # Prompts and outputs.
    per_1000_requests: float
    per_million_good_output_tokens: float | None  # What a study tunes for. None: no request was good.
    price_per_hour: float
    throughput_rps: float
    output_tokens_per_s: float
    source: str
    leaves_out: str


class Carbon(msgspec.Struct, frozen=True, kw_only=True):
    """In grams of CO2 equivalent."""

    g_per_request: float
    g_per_1000_requests: float
    g_per_million_output_tokens: float | None  # None: no token came back.
    uncertainty: float  # The energy's, as a share. The inputs are taken as exact.
    joules_per_request: float
    grid_g_per_kwh: float
    pue: float | None  # None: not entered, and nothing is added for the building.
    source: str
    leaves_out: str


def check_footprint_inputs(*, price_per_hour: float | None, grid_g_per_kwh: float | None, pue: float | None) -> None:
    if price_per_hour is not None and not 0 <= price_per_hour <= _MOST_PRICE:
        raise BadInput(
            f"The price per hour is {price_per_hour:g}. Give a number from 0 to a billion.", field="price_per_hour"
        )
    if grid_g_per_kwh is not None and not 0 <= grid_g_per_kwh <= _MOST_G_PER_KWH:
        raise BadInput(
            f"The grid intensity is {grid_g_per_kwh:g}. Give grams of CO2e per kWh, from 0 to {_MOST_G_PER_KWH:,}.",
            field="grid_g_per_kwh",
        )
    if pue is not None and not 1 <= pue <= _MOST_PUE:
        raise BadInput(
            f"The PUE is {pue:g}. Give the building's power over its computers', from 1 to {_MOST_PUE}, such as 1.2.",
            field="pue",
        )


def cost_per_million(per_s: float | None, *, price_per_hour: float) -> float | None:
    """Of anything that is made at this rate."""
    return price_per_hour / 3600 / per_s * 1e6 if per_s else None


def cost_of(report: Report, *, price_per_hour: float | None) -> Cost | None:
    throughput_rps, output_per_s = report["throughput_rps"], report["output_tokens_per_s"]
    if price_per_hour is None or not throughput_rps:
        return None
    if report.get("scenario"):  # The price is one target's, and a simulated fleet is priced by its capacity plan.
        return None
    ok_count = report["requests"]["ok"]
    # Requests from the warm-up may be all that completed in the window, and the report has no prompt lengths of those.
    total_per_s = output_per_s + throughput_rps * report["prompt_tokens"] / ok_count if ok_count else None
    # A stored report may lack the count. Its good requests are then taken to have the mean length.
    good_per_s = report.get("good_output_tokens_per_s", output_per_s * report["goodput_rps"] / throughput_rps)
    return Cost(
        per_million_output_tokens=cost_per_million(output_per_s, price_per_hour=price_per_hour),
        per_million_total_tokens=cost_per_million(total_per_s, price_per_hour=price_per_hour),
        per_1000_requests=price_per_hour / 3600 / throughput_rps * 1000,
        per_million_good_output_tokens=cost_per_million(good_per_s, price_per_hour=price_per_hour),
        price_per_hour=price_per_hour,
        throughput_rps=throughput_rps,
        output_tokens_per_s=output_per_s,
        source=report["source"],
        leaves_out=_COST_LEAVES_OUT,
    )


def carbon_of(report: Report, *, grid_g_per_kwh: float | None, pue: float | None) -> Carbon | None:
    energy = report["energy"]
    if grid_g_per_kwh is None or not energy or energy["joules_per_request"] is None:
        return None
    g_per_joule = grid_g_per_kwh * (pue or 1) / (1000 * JOULES_PER_WH)
    token_joules = energy["joules_per_output_token"]
    return Carbon(
        g_per_request=energy["joules_per_request"] * g_per_joule,
        g_per_1000_requests=energy["joules_per_request"] * g_per_joule * 1000,
        g_per_million_output_tokens=None if token_joules is None else token_joules * g_per_joule * 1e6,
        uncertainty=energy["uncertainty"],
        joules_per_request=energy["joules_per_request"],
        grid_g_per_kwh=grid_g_per_kwh,
        pue=pue,
        source=energy["source"],
        leaves_out=_CARBON_LEAVES_OUT + _NO_PUE * (pue is None),
    )
