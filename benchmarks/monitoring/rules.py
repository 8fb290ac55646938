"""Plain alert rules, and the patience that keeps any alert from flapping."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

import msgspec
from msgspec.structs import replace

from benchmarks.errors import BadInput
from benchmarks.monitoring.compliance import NOW_S, Finding
from benchmarks.monitoring.wording import format_window
from benchmarks.slo import Objective, parse_slo
from benchmarks.units import DAY_S, parse_duration_s

_RULE = re.compile(
    r"(?:(?P<metric>\w+)[: ] ?)?p(?P<percentile>[\d.]+) ?(?:>|above) ?(?P<limit>.+?)"
    r"(?:,? over (?P<over>.+?))?(?:,? for (?P<for>.+?))?(?:,? (?P<severity>page|ticket|info))?"
)
_LONG_UNITS = re.compile(r"(?<=[\d ])(?:(s)ec(?:ond)?s?|(m)in(?:ute)?s?|(h)ours?)\b")
_USUAL_FOR_S = 120


@dataclass(frozen=True, kw_only=True)
class Rule:
    objective: Objective
    over_s: float
    for_s: float
    severity: str

    @property
    def condition(self) -> str:
        over, pending = format_window(self.over_s), format_window(self.for_s)
        return f"{str(self.objective).replace('<=', '>')} over {over} for {pending}"

    def __str__(self) -> str:
        return f"{self.condition} {self.severity}"


def parse_rules(lines: Iterable[str]) -> tuple[Rule, ...]:
    return tuple(dict.fromkeys(_parse_rule(line.strip()) for line in lines if line.strip()))


def _parse_rule(text: str) -> Rule:
    plain = _LONG_UNITS.sub(lambda unit: unit[1] or unit[2] or unit[3], " ".join(text.lower().split()))
    if not (match := _RULE.fullmatch(plain)):
        raise BadInput(f"{text!r} is not a rule. Write one like: e2e:p95>2s over 5m for 2m page")
    objective, *others = parse_slo([f"{match['metric'] or 'e2e'}:p{match['percentile']}<={match['limit']}"])
    over_s = parse_duration_s(match["over"]) if match["over"] else NOW_S
    for_s = parse_duration_s(match["for"]) if match["for"] else _USUAL_FOR_S
    if others or not 1 <= over_s <= DAY_S or for_s > DAY_S:
        raise BadInput(f"{text!r} is out of range. A rule has one limit, looks over 1s to 24h, and waits up to 24h.")
    return Rule(objective=objective, over_s=round(over_s), for_s=round(for_s), severity=match["severity"] or "page")


class Alarm(msgspec.Struct, frozen=True, kw_only=True):
    """A condition that holds, or did until lately."""

    since_s: float
    is_firing: bool = False
    clear_since_s: float | None = None


def next_alarm(alarm: Alarm | None, holds: Finding, *, now_s: float, for_s: float, clear_s: float) -> Alarm | None:
    """It fires after `for_s` of holding, and ends after `clear_s` of not. Missing data does neither."""
    if holds:
        alarm = alarm or Alarm(since_s=now_s)
        return replace(alarm, is_firing=alarm.is_firing or now_s - alarm.since_s >= for_s, clear_since_s=None)
    if not (alarm and alarm.is_firing):
        return None
    if holds is None:
        return replace(alarm, clear_since_s=None)
    clear_since_s = now_s if alarm.clear_since_s is None else alarm.clear_since_s
    return None if now_s - clear_since_s >= clear_s else replace(alarm, clear_since_s=clear_since_s)
