"""When a schedule is due, and for how long its job may run. Nothing here reads a clock."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, date, datetime, time, timedelta
from functools import cache
from itertools import islice, takewhile
from zoneinfo import ZoneInfo, available_timezones

from cronsim import CronSim, CronSimError

from benchmarks.errors import BadInput
from benchmarks.units import DAY_S, format_span, parse_duration_s

_NICKNAMES = {"@hourly": "0 * * * *", "@daily": "0 0 * * *", "@weekly": "0 0 * * 0", "@monthly": "0 0 1 * *"}
_DAYS = ("mon", "tue", "wed", "thu", "fri", "sat", "sun")
_HOURS = re.compile(r"(?:([a-z,\- ]+) )?([01]?\d|2[0-3]):([0-5]\d) ?[-–] ?([01]?\d|2[0-3]|24(?=:00)):([0-5]\d)")
_LATEST_START = timedelta(hours=1)  # With no window. Later, its load would come as a surprise.
_LONGEST_WINDOW_S = 7 * DAY_S
_MOST_TIMES_TRIED = 11_000  # More than the minutes of a week.


@dataclass(frozen=True, slots=True)
class _Hours:
    """By the wall clock. `days` are those on which it opens, Monday being 0."""

    days: frozenset[int]
    opens: time
    closes: time

    def end_around(self, moment: datetime, zone: ZoneInfo) -> datetime | None:
        today = moment.astimezone(zone).date()
        for day in (today, today - timedelta(days=1)):
            last_day = day + timedelta(days=self.closes <= self.opens)
            start, end = _instant(day, self.opens, zone), _instant(last_day, self.closes, zone)
            if day.weekday() in self.days and start <= moment < end:
                return end
        return None


class Timing:
    """The times are Debian cron's: one that daylight saving skips comes just after, and a repeated one comes once."""

    def __init__(self, cron: str, time_zone: str = "UTC", window: str = "") -> None:
        self.zone, self.window = _zone_named(time_zone), " ".join(window.lower().split())
        self.cron = " ".join(cron.split())
        self._expression = _NICKNAMES.get(self.cron.lower(), self.cron)
        self._window = _parse_window(self.window)
        if len(self._expression.split()) != 5:
            raise BadInput(
                f"{cron!r} is not a cron line. Give five fields (minute, hour, day, month, weekday), such as "
                "'0 3 * * *' for 03:00 every day.",
                field="cron",
            )
        try:
            self.words = CronSim(self._expression, datetime(2000, 1, 1)).explain()
        except (CronSimError, ValueError, TypeError, AssertionError) as error:
            cause = error if isinstance(error, CronSimError) else "Bad field"
            raise BadInput(f"{cause} in {cron!r}. Write it as in a crontab: '0 3 * * 1-5'.", field="cron") from None

    def times_after(self, moment: datetime) -> Iterator[datetime]:
        """In UTC, where no two instants compare as equal."""
        times = (each.astimezone(UTC) for each in CronSim(self._expression, moment.astimezone(self.zone)))
        return (each for each in times if each > moment)

    def runs_after(self, moment: datetime) -> Iterator[datetime]:
        """Those of its times that lie in the window."""
        return (each for each in islice(self.times_after(moment), _MOST_TIMES_TRIED) if self.is_open(each))

    def next_three(self, moment: datetime) -> list[datetime]:
        if times := list(islice(self.runs_after(moment), 3)):
            return times
        if next(self.times_after(moment), None):
            raise BadInput(f"{self.cron!r} never falls within {self.window}. Change one of them.", field="window")
        raise BadInput(f"{self.cron!r} never comes round. Check the day and the month.", field="cron")

    def is_open(self, moment: datetime) -> bool:
        return self._window is None or self.window_end(moment) is not None

    def window_end(self, moment: datetime) -> datetime | None:
        """Of the window that is open at that moment."""
        if not isinstance(self._window, timedelta):
            return self._window.end_around(moment, self.zone) if self._window else None
        for back in (timedelta(hours=1), timedelta(days=1), self._window):  # A week of minutes is slow to go through.
            since = moment - min(back, self._window)
            if passed := list(takewhile(lambda each: each <= moment, self.times_after(since))):
                return passed[-1] + self._window
        return None

    def latest_start(self, due_at: datetime) -> datetime:
        """A time is given up once the next has come, so that none piles up."""
        give_up_at = self.window_end(due_at) or due_at + _LATEST_START
        return min(give_up_at, next(self.runs_after(due_at), give_up_at))

    def local(self, moment: datetime) -> str:
        return f"{moment.astimezone(self.zone):%a %Y-%m-%d %H:%M %Z}"

    @property
    def window_words(self) -> str:
        if isinstance(self._window, timedelta):
            return f"{format_span(self._window.total_seconds())} from each time"
        return self.window


@cache
def zone_names() -> list[str]:
    return sorted(available_timezones() - {"localtime", "Factory"})


def _zone_named(name: str) -> ZoneInfo:
    if name != "UTC" and name not in zone_names():
        raise BadInput(f"{name!r} is not a time zone. Give a name such as Europe/Berlin or UTC.", field="time_zone")
    return ZoneInfo(name)


def _instant(day: date, wall: time, zone: ZoneInfo) -> datetime:
    """The first at which the wall clock shows that time or a later one."""
    local = datetime.combine(day, wall, zone)
    while local.astimezone(UTC).astimezone(zone) != local:
        local += timedelta(minutes=1)
    return local.astimezone(UTC)


def _parse_window(text: str) -> _Hours | timedelta | None:
    if not text:
        return None
    try:
        if match := _HOURS.fullmatch(text):
            opens, closes = time(int(match[2]), int(match[3])), time(int(match[4]) % 24, int(match[5]))
            return _Hours(frozenset(_weekdays(match[1] or "mon-sun")), opens, closes)
        if 0 < (length_s := parse_duration_s(text)) <= _LONGEST_WINDOW_S:
            return timedelta(seconds=length_s)
    except (BadInput, ValueError):
        pass
    raise BadInput(
        f"{text!r} is not a window. Give hours (02:00-05:00), days and hours (sat,sun 22:00-06:00), "
        "or how long it stays open after each time (2h).",
        field="window",
    )


def _weekdays(text: str) -> Iterator[int]:
    for part in text.replace(" ", "").split(","):
        first, _, last = part.partition("-")
        start, end = _DAYS.index(first), _DAYS.index(last or first)
        yield from ((start + step) % 7 for step in range((end - start) % 7 + 1))
