import io
from typing import Annotated, Literal

from django.http import HttpRequest
from django.shortcuts import get_object_or_404
from ninja import Query
from pydantic import Field

from benchmarks.options import Upload
from console.accounts.roles import current_actor
from console.api.idempotency import Key, started_once
from console.api.jobs import JobFilter, JobOut, job_json
from console.api.routing import Resource, Subject
from console.api.schemas import NOT_IN_BODIES, Json, LoadIn, Number, Out, Page, Paging, Verdict, with_options
from console.whatif import summaries
from console.whatif.bases import MOST_RUNS
from console.whatif.models import WhatIf
from console.whatif.requests import SimulationRequest
from console.whatif.scenario_files import shipped_scenarios, shipped_text
from console.whatif.services import ask, resolve_simulation

router = Subject("Simulations")

_FILE_NAMES = {"records": "records.csv", "scenario_text": "scenario.toml"}


@with_options(SimulationRequest, without=NOT_IN_BODIES)
class SimulateIn(LoadIn):
    """The engine is one of `runs`, `target`, `records`, `profile` and `token_ms`."""

    runs: Annotated[list[Number], Field(max_length=MOST_RUNS)] | None = Field(None, description="Fit a twin to these.")

    def job_values(self) -> Json:
        values = self.option_values()
        for name in values.keys() & _FILE_NAMES.keys():
            values[name] = Upload(_FILE_NAMES[name], io.BytesIO(values[name].encode()))
        return resolve_simulation(SimulationRequest.of(values))


class SimulationOut(JobOut):
    """Read singly, it has the keys of `tailtuner simulate --json` too."""

    what_if: int
    title: str
    source: Literal["simulated"]
    verdict: Verdict | None
    run: int | None


@router.post("/simulations", response={202: SimulationOut})
def start_simulation(request: HttpRequest, body: SimulateIn, key: Key = None) -> Json:
    """Ask a what-if, plan capacity, or run an experiment."""
    return _summary(started_once(request, lambda: ask(**body.job_values(), created_by=current_actor().name)))


@router.get("/simulations/{int:what_if}", response=SimulationOut)
def get_simulation(request: HttpRequest, what_if: Number) -> Json:
    """Read a what-if, with its answer."""
    asked = get_object_or_404(WhatIf.objects.defer("fit_file"), pk=what_if)
    return summaries.answer_json(asked) | _summary(asked)


@router.get("/scenarios", response=Page[Out])
def list_scenarios(request: HttpRequest, paging: Query[Paging]) -> Json:
    """List the experiments that ship, each with its text."""
    return paging.page(shipped_scenarios(), lambda each: each | {"text": shipped_text(each["name"])})


def _summary(what_if: WhatIf) -> Json:
    own = {"what_if": what_if.pk, "title": what_if.title, "source": "simulated", "run": what_if.run_id}
    return job_json(what_if) | own | {"verdict": summaries.verdict_of(what_if)}


_simulations = Resource(router, "/simulations", SimulationOut, _summary)
_simulations.lists("List what-ifs, newest first.", WhatIf.objects.for_listing, JobFilter)
