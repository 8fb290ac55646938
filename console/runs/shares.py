"""A worker's part in a run whose load is spread: it gets ready, waits for the common start, and stores its records."""

import time

import msgspec
from django.db.models.functions import Now

from benchmarks.endpoint import Endpoint
from benchmarks.errors import Stopped
from benchmarks.load.generator import LoadGenerator
from benchmarks.load.messages import Plan
from benchmarks.reports.conditions import ClientState
from console.jobs.claims import Claim, ClaimLost
from console.jobs.models import State
from console.jobs.registry import executes
from console.jobs.workers import has_vanished
from console.runs.models import Run, Share
from console.runs.records import store_records
from console.workloads.files import with_data

POLL_S = 0.1
_TICK_S = 0.5
_CLOCK_READINGS = 7


class ShareProgress(msgspec.Struct, frozen=True, kw_only=True):
    elapsed_s: float = 0.0
    in_flight: int = 0
    client: ClientState = ClientState()
    stopped_at_s: float | None = None


def clock_offset_s(run: Run) -> float:
    """The database's clock less this machine's monotonic one, from the quickest of a few round trips."""
    readings = []
    for _ in range(_CLOCK_READINGS):
        asked_at = time.monotonic()
        there = run.row().annotate(now=Now()).values_list("now", flat=True).get().timestamp()
        trip_s = time.monotonic() - asked_at
        readings.append((trip_s, there - (asked_at + trip_s / 2)))
    return float(min(readings)[1])


@executes(Share)
def execute_share(share: Share, claim: Claim) -> None:
    run, spec, secrets = share.run, share.spec, share.secrets
    endpoint = Endpoint(url=spec.url, api_key=secrets.api_key, headers=secrets.headers, ca_pem=spec.ca_pem)
    plan = msgspec.convert(
        share.plan | {"endpoint": endpoint, "workload": with_data(run.workload), "load": run.load}, Plan
    )
    each = plan.shards // run.load.workers
    shards = range(share.number * each, (share.number + 1) * each)
    with LoadGenerator(plan, shards=shards, start_time=lambda: _common_start(share, claim)) as generator:
        while not generator.finished:
            _collect(share, claim, generator)
            if claim.should_stop():
                generator.stop()
    if generator.failure:
        raise generator.failure


def _common_start(share: Share, claim: Claim) -> float:
    offset_s = claim.patiently(lambda: clock_offset_s(share.run))
    claim.save(share, is_ready=True)
    while (starts_at := claim.patiently(share.row().values_list("starts_at", flat=True).get)) is None:
        if claim.should_stop() or not claim.patiently(lambda: _run_goes_on(share)):
            raise Stopped
        time.sleep(POLL_S)
    return float(starts_at - offset_s)


def _collect(share: Share, claim: Claim, generator: LoadGenerator) -> None:
    collected = generator.collect(_TICK_S)
    progress = ShareProgress(
        elapsed_s=collected.elapsed_s,
        in_flight=collected.in_flight,
        client=generator.client_state,
        stopped_at_s=generator.stopped_at_s,
    )

    def store() -> None:
        # Holding the run's row makes shares take turns, so their chunks become visible in the order of their ids.
        if not (share.run.row().select_for_update().values_list("pk").get() and _run_goes_on(share)):
            raise ClaimLost
        store_records(share.run, collected.records)
        share.row().update(progress=msgspec.to_builtins(progress))

    claim.write(store)


def _run_goes_on(share: Share) -> bool:
    return share.run.row().filter(state=State.RUNNING).exists() and not has_vanished(share.run)
