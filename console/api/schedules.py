from datetime import timedelta
from typing import Annotated, Literal

from django.http import HttpRequest
from django.utils import timezone
from ninja import Query
from pydantic import Field

from benchmarks.errors import BadInput, blaming
from console.api.choices import ChooseIn
from console.api.errors import found
from console.api.idempotency import Key, done_once
from console.api.routing import Resource, Subject
from console.api.runs import BenchIn
from console.api.schemas import In, Json, Name, Number, Out, Page, Paging, Text
from console.api.studies import TuneIn
from console.runs.selectors import run_numbered
from console.schedules import services, summaries, turns
from console.schedules.job import ScheduledJob
from console.schedules.models import Schedule
from console.schedules.services import schedule_named
from console.schedules.summaries import trend_of

router = Subject("Schedules")


class ScheduleIn(In):
    """A new one has `bench`, `tune` or `choose`. With none, one that exists keeps its job."""

    cron: Text = Field(examples=["0 3 * * *"])
    time_zone: Text = "UTC"
    window: Text = Field("", description="02:00-05:00, 'sat,sun 22:00-06:00', or 2h from each time.")
    bench: BenchIn | None = None
    tune: TuneIn | None = None
    choose: ChooseIn | None = None
    notify: Literal["changes", "always"] = "changes"
    publish: bool = Field(False, description="Publish a factsheet of each result.")
    winner: Literal["keep", "propose", "apply"] = "keep"
    to: Name | None = Field(None, description="The target that gets the winner. By default, the one that is tuned.")
    real_traffic: bool = False
    watch_s: float | None = None


class ScheduleChange(In):
    paused: bool


class Baseline(In):
    run: Number | None = Field(None, description="By default the latest result, which accepts a regression.")


class TurnOut(Out):
    due_at: str
    state: str
    verdict: str | None
    run: int | None
    study: int | None
    choice: int | None
    rollout: int | None


class ScheduleOut(Out):
    name: str
    cron: str
    time_zone: str
    paused: bool
    next: list[str]
    kind: Literal["bench", "tune", "choose"]
    last: TurnOut | None


@router.get("/schedules", response=Page[ScheduleOut])
def list_schedules(request: HttpRequest, paging: Query[Paging], paused: bool | None = None) -> Json:
    """List the schedules."""
    rows = [pair for pair in summaries.with_last_turns() if paused in (None, pair[0].is_paused)]
    return paging.page(rows, lambda pair: summaries.schedule_json(*pair))


@router.get("/schedules/{path:name}/history", response=Page[TurnOut])
def list_turns(request: HttpRequest, name: str, paging: Query[Paging]) -> Json:
    """List a schedule's past turns and their results, newest first."""
    return paging.page(found(schedule_named, name).turns.defer("figures"), summaries.turn_json)


@router.get("/schedules/{path:name}/trend", response=Out)
def get_trend(request: HttpRequest, name: str, weeks: Annotated[int, Query(ge=1, le=520)] = 13) -> Json:
    """Read a schedule's figures over time."""
    return trend_of(found(schedule_named, name), timezone.now() - timedelta(weeks=weeks))


@router.post("/schedules/{path:name}/run", response={202: TurnOut})
def run_schedule(request: HttpRequest, name: str, ignore_window: bool = False, key: Key = None) -> Json:
    """Run a schedule's job now."""
    schedule = found(schedule_named, name)
    return done_once(request, lambda: summaries.turn_json(turns.run_now(schedule, ignore_window=ignore_window)))


@router.post("/schedules/{path:name}/baseline", response=ScheduleOut)
def set_baseline(request: HttpRequest, name: str, body: Baseline) -> Json:
    """Choose the run that a schedule's results are compared with."""
    schedule = found(schedule_named, name)
    with blaming("run"):
        services.set_baseline(schedule, None if body.run is None else run_numbered(body.run))
    return _as_json(schedule)


@router.put("/schedules/{path:name}", response=ScheduleOut)
def save_schedule(request: HttpRequest, name: str, body: ScheduleIn) -> Json:
    """Store a schedule, or replace one and keep its history."""
    if len(jobs := [each for each in (body.bench, body.tune, body.choose) if each]) > 1:
        raise BadInput("A schedule runs a benchmark, a study or a choice. Give one of them.", field="tune")
    values = jobs[0].job_values() if jobs else {}
    with blaming("to"):
        policy = services.Policy.of(body)
    timing = body.model_dump(include={"cron", "time_zone", "window"})
    job = ScheduledJob.of(**values) if values else None
    saved = services.save_schedule(name, **timing, policy=policy, job=job, target=values.get("target"))
    return _as_json(saved)


@router.patch("/schedules/{path:name}", response=ScheduleOut)
def pause_schedule(request: HttpRequest, name: str, body: ScheduleChange) -> Json:
    """Pause a schedule, or end its pause."""
    services.set_paused(schedule := found(schedule_named, name), body.paused)
    return _as_json(schedule)


def _as_json(schedule: Schedule) -> Json:
    schedule.refresh_from_db()
    return summaries.schedule_json(schedule, schedule.turns.first())


_schedules = Resource(router, "/schedules/{path:name}", ScheduleOut, _as_json, schedule_named)
_schedules.reads("Read a schedule.")
_schedules.deletes("Delete a schedule and its history.\nIts runs stay.", services.remove_schedule)
