from datetime import UTC, datetime, timedelta
from itertools import islice, pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.errors import BadInput
from console.schedules.timing import Timing

BERLIN = "Europe/Berlin"  # In 2027 it skips 02:00 to 03:00 on 28 March, and repeats that hour on 31 October.


@pytest.fixture(autouse=True)
def queued():
    """These need no database."""


def at(text):
    return datetime.fromisoformat(f"{text}Z")


def coming(timing, after):
    return [timing.local(each) for each in timing.next_three(at(after))]


def test_a_time_that_daylight_saving_skips_comes_just_after_it():
    assert coming(Timing("30 2 * * *", BERLIN), "2027-03-26T12:00") == [
        "Sat 2027-03-27 02:30 CET",
        "Sun 2027-03-28 03:00 CEST",
        "Mon 2027-03-29 02:30 CEST",
    ]


@pytest.mark.parametrize("after", ["2027-10-31T00:30", "2027-10-31T01:10"])
def test_a_time_that_daylight_saving_repeats_comes_once(after):
    assert coming(Timing("30 2 * * *", BERLIN), after)[0] == "Mon 2027-11-01 02:30 CET"


def test_an_hourly_schedule_stays_hourly_when_the_clocks_change():
    times = islice(Timing("@hourly", BERLIN).times_after(at("2027-10-30T22:00")), 6)
    assert {later - earlier for earlier, later in pairwise(times)} == {timedelta(hours=1)}


@given(
    cron=st.sampled_from(["30 2 * * *", "0,30 1-3 * * *", "*/20 * * * *", "0 0 * * *", "15 2 * * sun"]),
    zone=st.sampled_from([BERLIN, "America/Santiago", "Australia/Lord_Howe", "America/New_York"]),
    day=st.sampled_from(["03-13", "03-27", "04-03", "09-04", "10-02", "10-30", "11-06"]),
    minutes=st.integers(0, 2400),
)
def test_the_times_do_not_depend_on_when_one_asks(cron, zone, day, minutes):
    timing, start = Timing(cron, zone), at(f"2027-{day}T00:00")
    asked_at = start + timedelta(minutes=minutes)
    from_the_start = (each for each in timing.times_after(start) if each > asked_at)
    assert list(islice(timing.times_after(asked_at), 3)) == list(islice(from_the_start, 3))


@pytest.mark.parametrize(
    ("window", "moment", "end"),
    [
        ("02:00-05:00", "2027-01-05T01:00", "2027-01-05T04:00"),
        ("02:00-05:00", "2027-01-05T04:00", None),
        ("02:00-05:00", "2027-10-31T01:30", "2027-10-31T04:00"),
        ("01:00-02:30", "2027-03-28T00:30", "2027-03-28T01:00"),
        ("Fri-Sat 22:00-06:00", "2027-01-10T02:00", "2027-01-10T05:00"),
        ("fri-sat 22:00-06:00", "2027-01-11T02:00", None),
        ("sun 00:00-24:00", "2027-01-10T12:00", "2027-01-10T23:00"),
        ("2h", "2027-01-05T02:00", "2027-01-05T04:00"),
        ("2h", "2027-01-05T04:00", None),
    ],
)
def test_a_window_goes_by_the_local_clock(window, moment, end):
    assert Timing("0 3 * * *", BERLIN, window).window_end(at(moment)) == (end and at(end))


def test_times_outside_the_window_are_not_its_times():
    assert [each[:3] for each in coming(Timing("0 3 * * *", "UTC", "sat,sun 02:00-05:00"), "2027-01-05T00:00")] == [
        "Sat",
        "Sun",
        "Sat",
    ]


@pytest.mark.parametrize(
    ("values", "field"),
    [
        (["0 3 * *"], "cron"),
        (["0 0 3 * * *"], "cron"),
        (["61 * * * *"], "cron"),
        (["0 0 30 2 *"], "cron"),
        (["0 0 */20 2 1#4"], "cron"),
        (["0 3 * * *", "Mars/Olympus"], "time_zone"),
        (["0 3 * * *", "../etc"], "time_zone"),
        (["0 3 * * *", "UTC", "at night"], "window"),
        (["0 3 * * *", "UTC", "someday 02:00-05:00"], "window"),
        (["0 3 * * *", "UTC", "04:00-05:00"], "window"),
        (["0 3 * * *", "UTC", "0"], "window"),
    ],
)
def test_what_cannot_come_round_is_refused_at_its_field(values, field):
    with pytest.raises(BadInput) as refusal:
        Timing(*values).next_three(at("2027-01-01T00:00"))
    assert refusal.value.field == field


@given(st.lists(st.text("0123*/-,L#W", min_size=1, max_size=4), min_size=2, max_size=2))
def test_a_half_typed_cron_line_gives_times_or_a_complaint(days):
    now = datetime(2027, 1, 1, tzinfo=UTC)
    try:
        times = Timing(f"0 3 {days[0]} * {days[1]}").next_three(now)
    except BadInput:
        return
    assert times[0] > now
