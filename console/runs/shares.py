"""A load that several workers send together, each its share. They meet in the database, and start by its clock."""

import time
from contextlib import suppress
from functools import partial
from typing import Self

import msgspec
from django.db.models.functions import Now

from benchmarks.errors import CannotMeasure, Disturbed, Stopped
from benchmarks.load.generator import LoadGenerator, Progress, divided
from benchmarks.load.messages import Plan
from benchmarks.records import Records
from benchmarks.reports.conditions import ClientState
from console.jobs.claims import DATABASE_TROUBLE, Claim, ClaimLost
from console.jobs.models import State
from console.jobs.registry import executes
from console.jobs.services import end_if_vanished, request_stop, submit
from console.jobs.workers import has_vanished, own_queue, workers_for
from console.runs.models import Run, Share
from console.runs.records import store_records
from console.targets.selectors import given_endpoint
from console.workloads.services import with_data

_POLL_S = 0.1
_TICK_S = 0.5
_CLOCK_READINGS = 7
_READY_TIMEOUT_S = 60.0
_NOTICE_S = 1.0  # Between setting the start and the start, for every worker to hear of it.
_HELD_BY_THE_RUN = ("endpoint", "workload", "load")


class _ShareProgress(msgspec.Struct, frozen=True):
    elapsed_s: float = 0.0
    in_flight: int = 0
    client: ClientState = ClientState()
    stopped_at_s: float | None = None


class SpreadLoad:
    """A `Generator` whose records are stored already."""

    def __init__(self, run: Run, claim: Claim, plan: Plan) -> None:
        self._run, self._claim, self._plan = run, claim, divided(plan, machines=run.load.workers)
        self._shares: list[Share] = []
        self._start_at, self._last_chunk, self._is_stopping = 0.0, 0, False
        self.failure: CannotMeasure | None = None

    def __enter__(self) -> Self:
        try:
            self._claim.phase(f"Getting {self._run.load.workers} workers ready")
            self._claim.write(self._submit_shares)
            self._wait_until_ready()
            offset_s = self._claim.patiently(lambda: _clock_offset_s(self._run))
            self._start_at = time.monotonic() + _NOTICE_S
            self._claim.write(lambda: self._run.shares.update(starts_at=self._start_at + offset_s))
            self._claim.phase("Measuring")
            time.sleep(max(-self.elapsed_s, 0))
        except BaseException:
            self.stop()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    @property
    def elapsed_s(self) -> float:
        return time.monotonic() - self._start_at

    @property
    def finished(self) -> bool:
        return not any(share.is_active for share in self._shares)

    @property
    def stopped_at_s(self) -> float | None:
        """With a worker gone, the load was whole only until that was last heard from."""
        ends_s = (
            progress.elapsed_s if share.error and progress.stopped_at_s is None else progress.stopped_at_s
            for share, progress in self._progresses()
        )
        return min((each for each in ends_s if each is not None), default=None)

    @property
    def client_state(self) -> ClientState:
        clients = [progress.client for _, progress in self._progresses()]
        return ClientState(
            processes=self._plan.shards,
            cpu_share=max(each.cpu_share for each in clients),
            resent=sum(each.resent for each in clients),
            shortage=next((each.shortage for each in clients if each.shortage), ""),
        )

    def collect(self, wait_s: float) -> Progress:
        time.sleep(max(wait_s, 0))
        self._claim.patiently(self._read_shares)  # Before their chunks, so that none follows a share seen to end.
        fresh = self._run.chunks.filter(pk__gt=self._last_chunk).order_by("pk").values_list("pk", "data")
        chunks = self._claim.patiently(lambda: list(fresh.all()))
        self._last_chunk = chunks[-1][0] if chunks else self._last_chunk
        return Progress(
            elapsed_s=self.elapsed_s,
            records=Records.join(Records.decode(bytes(data)) for _, data in chunks),
            in_flight=sum(progress.in_flight for share, progress in self._progresses() if share.is_active),
        )

    def stop(self) -> None:
        self._is_stopping = True
        with suppress(*DATABASE_TROUBLE):  # They stop by themselves once the run has ended.
            for share in self._shares:
                if share.is_active:
                    request_stop(share)

    def _submit_shares(self) -> None:
        run, plan = self._run, msgspec.structs.asdict(self._plan)
        own = msgspec.to_builtins({name: value for name, value in plan.items() if name not in _HELD_BY_THE_RUN})
        alike = {"run": run, "plan": own, "target_snapshot": run.target_snapshot, "sealed_secrets": run.sealed_secrets}
        workers = workers_for(run.queue, run.load.workers)
        self._shares = [Share(**alike, number=n, worker_queue=own_queue(each.name)) for n, each in enumerate(workers)]
        for share in self._shares:
            submit(share)

    def _wait_until_ready(self) -> None:
        give_up_at = time.monotonic() + _READY_TIMEOUT_S
        while not all(share.is_ready for share in self._shares):
            time.sleep(_POLL_S)
            self._claim.patiently(self._read_shares)
            if self._claim.should_stop():
                raise Stopped
            if self.failure:
                raise self.failure
            if time.monotonic() > give_up_at:
                raise Disturbed(
                    f"Not every worker was ready within {_READY_TIMEOUT_S:g} s, so no load was sent. "
                    "Check that each is running and has a free place (`tailtuner worker --concurrency`)."
                )

    def _read_shares(self) -> None:
        self._shares = list(self._run.shares.order_by("number"))
        for share in self._shares:
            if share.state == State.RUNNING:
                end_if_vanished(share)
            elif not self.failure and (share.error or (share.state == State.STOPPED and not self._is_stopping)):
                cause = share.error or "It was shut down."
                self.failure = Disturbed(f"The worker on {share.worker.partition(' ')[0]} dropped out. {cause}")
                self.stop()

    def _progresses(self) -> list[tuple[Share, _ShareProgress]]:
        return [(share, msgspec.convert(share.progress or {}, _ShareProgress)) for share in self._shares]


@executes(Share)
def execute_share(share: Share, claim: Claim) -> None:
    """A worker gets ready, waits for the common start, and stores its own records."""
    run, endpoint = share.run, given_endpoint(share.spec, share.secrets)
    held = {"endpoint": endpoint, "workload": with_data(run.workload), "load": run.load}
    plan = msgspec.convert(share.plan | held, Plan)
    each = plan.shards // run.load.workers
    shards = range(share.number * each, (share.number + 1) * each)
    start_time = partial(_common_start, share, claim)
    with LoadGenerator(plan, shards=shards, start_time=start_time, should_stop=claim.should_stop) as generator:
        while not generator.finished:
            _collect(share, claim, generator)
            if claim.should_stop():
                generator.stop()
    if generator.failure:
        raise generator.failure


def _common_start(share: Share, claim: Claim) -> float:
    offset_s = claim.patiently(lambda: _clock_offset_s(share.run))
    claim.save(share, is_ready=True)
    while (starts_at := claim.patiently(share.row().values_list("starts_at", flat=True).get)) is None:
        if claim.should_stop() or not claim.patiently(lambda: _run_goes_on(share)):
            raise Stopped
        time.sleep(_POLL_S)
    return float(starts_at - offset_s)


def _collect(share: Share, claim: Claim, generator: LoadGenerator) -> None:
    collected = generator.collect(_TICK_S)
    progress = _ShareProgress(collected.elapsed_s, collected.in_flight, generator.client_state, generator.stopped_at_s)

    def store() -> None:
        # Holding the run's row makes shares take turns, so their chunks become visible in the order of their ids.
        if not (share.run.row().select_for_update().values_list("pk").get() and _run_goes_on(share)):
            raise ClaimLost
        store_records(share.run, collected.records)
        share.row().update(progress=msgspec.to_builtins(progress))

    claim.write(store)


def _run_goes_on(share: Share) -> bool:
    return share.run.row().filter(state=State.RUNNING).exists() and not has_vanished(share.run)


def _clock_offset_s(run: Run) -> float:
    """The database's clock less this machine's monotonic one, from the quickest of a few round trips."""
    readings = []
    for _ in range(_CLOCK_READINGS):
        asked_at = time.monotonic()
        there = run.row().annotate(now=Now()).values_list("now", flat=True).get().timestamp()
        trip_s = time.monotonic() - asked_at
        readings.append((trip_s, there - (asked_at + trip_s / 2)))
    return float(min(readings)[1])
