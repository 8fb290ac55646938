"""What the charts of a monitor draw. Times are in Unix milliseconds."""

from typing import Any

from django.conf import settings

from benchmarks.monitoring.compliance import goodput_rps, histogram_key, late_share
from benchmarks.units import DAY_S, HOUR_S
from console.monitoring.assessing import all_stages
from console.monitoring.history import Slice, slices_of
from console.monitoring.incident import describe_change, moment
from console.monitoring.models import Monitor

RANGES_S = {"15m": 900, "1h": HOUR_S, "6h": 6 * HOUR_S, "24h": DAY_S, "3d": 3 * DAY_S, "30d": 30 * DAY_S}
_SLICES = 120
_MOST_MARKS = 50


def chart_data(monitor: Monitor, range_s: float, now_s: float) -> dict[str, Any]:
    start_s = max(now_s - range_s, min(monitor.status.began_s, now_s - settings.MONITOR_INTERVAL_S))
    slices = slices_of(monitor.pk, start_s, now_s, step_s=(now_s - start_s) / _SLICES)
    seen, stages = [each for each in slices if each.tally.seen_s > 0], all_stages(monitor)
    tallies = [each.tally for each in seen]
    return {
        "range": [start_s * 1000, now_s * 1000],
        "spans": [_span_ms(each, each.tally.seen_s) for each in seen],
        "own_load": [_span_ms(each, each.tally.own_load_s) for each in slices if each.tally.own_load_s > 0],
        "objectives": [
            {
                "label": objective.label,
                "ms": objective.limit_s * 1000,
                "allowed_share": objective.allowed_share,
                "values_s": [each[histogram_key(objective)].percentile(objective.percentile) for each in tallies],
                "late_shares": [late_share(each, objective) for each in tallies],
            }
            for objective in monitor.slo
        ],
        "stages": [{"name": stage.name, "means_s": [each[stage.key].mean for each in tallies]} for stage in stages],
        "rates_rps": [each.rate_rps for each in tallies],
        "goodputs_rps": [goodput_rps(each, monitor.slo) for each in tallies],
        "prompt_tokens": [each["prompt_tokens"].mean for each in tallies],
        "output_tokens": [each["output_tokens"].mean for each in tallies],
        "marks": _settings(monitor, start_s)
        + [{"at": each.end_s * 1000, "label": "", "text": "Restart"} for each in slices if each.has_restart],
    }


def _span_ms(piece: Slice, length_s: float) -> list[float]:
    """Only as long as the time that was seen, so that the rest shows as a gap."""
    return [max(piece.start_s, piece.end_s - length_s) * 1000, piece.end_s * 1000]


def _settings(monitor: Monitor, start_s: float) -> list[dict[str, Any]]:
    history = list(monitor.target.history.all()[: _MOST_MARKS + 1])
    return [
        {
            "at": each.since.timestamp() * 1000,
            "label": "settings",
            "text": f"{each.why}: {describe_change(each, earlier)}",
        }
        for each, earlier in zip(history[:_MOST_MARKS], [*history[1:], None], strict=False)
        if each.since >= moment(start_s)
    ]
