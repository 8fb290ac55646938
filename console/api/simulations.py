import io
from argparse import Namespace
from dataclasses import asdict
from typing import Annotated, Literal

from django.http import HttpRequest
from django.shortcuts import get_object_or_404
from ninja import Query
from pydantic import Field

from benchmarks.errors import BadInput
from console.api.asking import LoadIn
from console.api.idempotency import Key
from console.api.jobs import JobFilter, JobOut, job_json
from console.api.routing import Subject
from console.api.schemas import Json, Knobs, Number, Out, Page, Paging, Text, Verdict
from console.cli import simulate
from console.whatif import summaries as presenting
from console.whatif.models import WhatIf
from console.whatif.scenario_files import shipped_scenarios, shipped_text

router = Subject("Simulations")

_ENGINES = ("runs", "target", "profile", "token_ms", "records")
_FILES = {"records": ("fit", "records.csv"), "scenario_text": ("scenario", "scenario.toml")}


class SimulateIn(LoadIn):
    """The engine is one of `runs`, `target`, `records`, `profile` and `token_ms`."""

    command = "simulate"
    flags = {"runs": "run", "policies": "policy", "records": "fit", "scenario_text": "scenario"}

    runs: Annotated[list[Number], Field(max_length=50)] | None = Field(None, description="A twin of these.")
    target: Text | None = Field(None, description="A twin of its recent runs.")
    records: str | None = Field(None, description="A twin of this CSV text. Import a larger file, and give its runs.")
    profile: Text | None = None
    token_ms: float | None = None
    model: Text | None = None
    replicas: Number | None = None
    batching: Literal["continuous", "static"] | None = None
    policies: Knobs = Field({}, examples=[{"hedge": "on"}])
    fallback_replicas: Number | None = None
    fallback_speed: float | None = None
    capacity: bool = Field(False, description="Find the fewest replicas that meet the SLO.")
    price_per_hour: float | None = Field(None, description="Of one replica, for `capacity`.")
    scenario: Text | None = Field(None, description="Run an experiment that ships.")
    scenario_text: str | None = Field(None, description="Run this experiment, in TOML.")

    def options(self) -> Namespace:
        asked = {name for name, value in self.given().items() if value is not None and value is not False}
        for names in (_ENGINES, ("capacity", "scenario", "scenario_text")):
            if len(given := [name for name in names if name in asked]) > 1:
                raise BadInput(f"Give {given[0]} or {given[1]}, not both.", field=given[1])
        options = super().options()
        vars(options).update(each for name, each in _FILES.items() if getattr(self, name) is not None)
        return options

    def files(self) -> dict[str, io.BytesIO]:
        return {file: io.BytesIO((getattr(self, name) or "").encode()) for name, (_, file) in _FILES.items()}


class SimulationOut(JobOut):
    """Read singly, it has the keys of `tailtuner simulate --json` too."""

    what_if: int
    title: str
    source: Literal["simulated"]
    verdict: Verdict | None
    run: int | None


@router.get("/simulations", response=Page[SimulationOut])
def list_simulations(request: HttpRequest, filters: Query[JobFilter]) -> Json:
    """List what-ifs, newest first."""
    return filters.jobs(WhatIf.objects.for_listing(), _summary)


@router.post("/simulations", response={202: SimulationOut})
def start_simulation(request: HttpRequest, body: SimulateIn, key: Key = None) -> Json:
    """Ask a what-if, plan capacity, or run an experiment."""
    return _summary(body.start(request, simulate.start, body.files()))


@router.get("/simulations/{int:what_if}", response=SimulationOut)
def get_simulation(request: HttpRequest, what_if: Number) -> Json:
    """Read a what-if, with its answer."""
    asked = get_object_or_404(WhatIf.objects.defer("fit_file"), pk=what_if)
    return presenting.answer_json(asked) | _summary(asked)


@router.get("/scenarios", response=Page[Out])
def list_scenarios(request: HttpRequest, paging: Query[Paging]) -> Json:
    """List the experiments that ship, each with its text."""
    return paging.page(shipped_scenarios(), lambda each: asdict(each) | {"text": shipped_text(each.name)})


def _summary(what_if: WhatIf) -> Json:
    own = {"what_if": what_if.pk, "title": what_if.title, "source": "simulated", "run": what_if.run_id}
    return job_json(what_if) | own | {"verdict": presenting.verdict_of(what_if)}
