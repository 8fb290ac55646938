"""For someone who was just paged: since when, which stage, and what changed."""

from dataclasses import dataclass
from datetime import UTC, datetime
from itertools import accumulate, dropwhile, pairwise

from django.conf import settings

from benchmarks.engines.knobs import Knobs
from benchmarks.monitoring.compliance import NOW_S, alerting_lateness, late_share
from benchmarks.monitoring.histograms import Tally
from benchmarks.monitoring.wording import format_seconds, format_shares
from benchmarks.slo import Objective
from benchmarks.units import DAY_S, HOUR_S, MINUTE_S, format_span
from console.monitoring.assessment import all_stages
from console.monitoring.history import Slice, slices_of
from console.monitoring.models import Monitor
from console.rollouts.models import Rollout
from console.rollouts.summaries import knob_changes
from console.targets.models import Setting, Standing

_LOOKS_BACK_S = 3 * DAY_S
_NOTABLE_RATIO = 1.25
_STEADY_SHARE = 0.1
_MOST_RESTARTS = 3
_NOTABLE_SHARE_OF_LIMIT = 0.05
_RECENT_CHANGE_S = 6 * HOUR_S
_FEWEST_TO_COMPARE = 10


@dataclass(frozen=True, kw_only=True)
class Change:
    setting: Setting
    earlier: Setting
    what: str
    when: str
    is_recent: bool


@dataclass(frozen=True, kw_only=True)
class Incident:
    since: datetime
    since_text: str
    lateness: str = ""
    stage: str = ""
    traffic: list[str]
    changes: list[Change]

    @property
    def way_back(self) -> Setting | None:
        """The settings before the first recent change, and not before the last, which may have been the cure."""
        recent = [each.earlier for each in self.changes if each.is_recent]
        return recent[-1] if recent and recent[-1].standing in (Standing.GOOD, Standing.UNWATCHED) else None


def explain(monitor: Monitor, objectives: list[Objective], now_s: float) -> Incident | None:
    """Of the first objective that is being missed."""
    slices = slices_of(monitor.pk, now_s - _LOOKS_BACK_S, now_s, step_s=1)
    onsets = ((each, _onset(slices, each, now_s)) for each in objectives)
    if not (found := next(((each, place) for each, place in onsets if place is not None), None)):
        return None
    objective, place = found
    since_s = slices[place].start_s
    earlier = list(dropwhile(lambda each: each.end_s <= since_s - HOUR_S or not each.tally.requests, slices[:place]))
    before, after = _last(earlier, HOUR_S), slices[-1].after - slices[place].before
    arrivals_rps = _arrivals_rps(before, after, _last(earlier, MINUTE_S), _last(slices[place:], MINUTE_S))
    can_compare = before.requests >= _FEWEST_TO_COMPARE
    late = format_shares(late_share(after, objective))
    was = f", against {format_shares(late_share(before, objective))} before" if can_compare else ""
    restarts = [each.end_s for each in slices if each.has_restart and each.end_s > since_s - HOUR_S]
    return Incident(
        since=moment(since_s),
        since_text=f"{format_span(round(now_s - since_s))} ago"
        + ("" if can_compare else ", or earlier: little was seen before"),
        lateness=f"Since then, {late} of {objective.unit} were over the limit of {objective}{was}.",
        stage=_blame(monitor, before, after, objective) if can_compare else _longest(monitor, after),
        traffic=(_shifts(before, after, arrivals_rps) if can_compare else []) + _restarts(restarts),
        changes=_changes(monitor, since_s, slices[place].end_s),
    )


def changes_around(monitor: Monitor, since_s: float, now_s: float) -> Incident:
    ago = f"{format_span(max(round(now_s - since_s), 0))} ago"
    changes = _changes(monitor, since_s, since_s + settings.MONITOR_INTERVAL_S)
    return Incident(since=moment(since_s), since_text=ago, traffic=[], changes=changes)


def moment(at_s: float) -> datetime:
    return datetime.fromtimestamp(at_s, UTC)


def describe_change(setting: Setting, earlier: Setting | None) -> str:
    if not earlier:
        return "Its first settings"
    changes = knob_changes(setting.target.spec, earlier.launch, setting.launch, _unset_values(setting))
    knobs = (f"{name} {old} → {new}" for name, old, new in changes)
    edited = "A new command" if setting.command != earlier.command else "A new image"
    return ", ".join([*setting.launch.news(earlier.launch), *knobs]) or edited


def _unset_values(setting: Setting) -> Knobs:
    rollout = Rollout.objects.filter(target=setting.target_id, created_at__lte=setting.since).only("bases").first()
    return rollout.unset_values if rollout and rollout.get_absolute_url() == setting.link else {}


def _onset(slices: list[Slice], objective: Objective, now_s: float) -> int | None:
    """The slice from which late requests are most in excess of half their present share."""
    seen = [alerting_lateness(each.tally, objective) for each in slices]
    for length_s in (NOW_S, HOUR_S, _LOOKS_BACK_S):
        recent = [counts for each, counts in zip(slices, seen, strict=True) if each.end_s > now_s - length_s]
        share = sum(each.surely_late for each in recent) / max(sum(each.requests for each in recent), 1)
        if share > objective.allowed_share:
            usual = max(objective.allowed_share, share / 2)
            excess = list(accumulate(each.surely_late - usual * each.requests for each in reversed(seen)))
            return len(seen) - 1 - excess.index(max(excess))
    return None


def _blame(monitor: Monitor, before: Tally, after: Tally, objective: Objective) -> str:
    """By means, which are exact where the buckets are too coarse."""
    means = [(stage.name, before[stage.key].mean, after[stage.key].mean) for stage in all_stages(monitor)]
    known = [(now - then, name, then, now) for name, then, now in means if then is not None and now is not None]
    if not known:
        return ""
    grown = (each for each in sorted(known, reverse=True) if each[0] > _NOTABLE_SHARE_OF_LIMIT * objective.limit_s)
    said = [f"{name}: its mean rose from {format_seconds(a)} to {format_seconds(b)}" for _, name, a, b in grown]
    return "; then ".join(said) + "." if said else "No stage's mean rose much, so the delays are few or short."


def _longest(monitor: Monitor, tally: Tally) -> str:
    mean_s, name = max((tally[stage.key].mean or 0, stage.name) for stage in all_stages(monitor))
    return f"{name} takes longest, with a mean of {format_seconds(mean_s)}." if mean_s else ""


def _last(slices: list[Slice], length_s: float) -> Tally:
    first = next((each for each in slices if each.end_s > slices[-1].end_s - length_s), None)
    return slices[-1].after - first.before if first else Tally()


def _arrivals_rps(before: Tally, after: Tally, just_before: Tally, latest: Tally) -> tuple[float, float]:
    """Then and now, by the longer means, unless the rate has gone the other way since just before it began."""
    then, now, near_then, near_now = (each.demand_rps or 0 for each in (before, after, just_before, latest))
    has_turned = (now - then) * (near_now - near_then) < 0 and abs(near_now - near_then) > _STEADY_SHARE * near_then
    return (near_then, near_now) if has_turned else (then, now)


def _restarts(times_s: list[float]) -> list[str]:
    if len(times_s) > _MOST_RESTARTS:
        first, last = moment(times_s[0]), moment(times_s[-1])
        return [f"The server restarted {len(times_s)} times, from about {first:%H:%M} to {last:%H:%M} UTC."]
    return [f"The server restarted at about {moment(at_s):%H:%M} UTC." for at_s in times_s]


def _shifts(before: Tally, after: Tally, arrivals_rps: tuple[float, float]) -> list[str]:
    figures = (
        ("Arrivals", *arrivals_rps, "{:,.1f} req/s"),
        ("Mean prompts", before["prompt_tokens"].mean, after["prompt_tokens"].mean, "{:,.0f} tokens"),
        ("Mean replies", before["output_tokens"].mean, after["output_tokens"].mean, "{:,.0f} tokens"),
    )
    return [
        f"{subject} went from {unit.format(then)} to {unit.format(now)}."
        for subject, then, now, unit in figures
        if then and now and not 1 / _NOTABLE_RATIO < now / then < _NOTABLE_RATIO
    ]


def _changes(monitor: Monitor, since_s: float, until_s: float) -> list[Change]:
    """Those since it began, which was between those two times, and the last one before."""
    history, changes = monitor.target.history.all(), []
    for setting, earlier in pairwise(history[: history.filter(since__gt=moment(since_s)).count() + 2]):
        lead_s = since_s - setting.since.timestamp()
        when = f"{format_span(round(abs(lead_s)))} {'before' if lead_s > 0 else 'after'} it began"
        if since_s - until_s <= lead_s < 1:
            when = "just as it began"
        what = describe_change(setting, earlier)
        is_recent = lead_s < _RECENT_CHANGE_S
        changes.append(Change(setting=setting, earlier=earlier, what=what, when=when, is_recent=is_recent))
        if lead_s >= 0:
            break
    return changes
