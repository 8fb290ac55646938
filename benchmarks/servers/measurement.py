"""One measurement of a running server, from the checks before it to the last record."""

import contextlib
import dataclasses
import time
from collections.abc import Callable
from functools import partial
from urllib.parse import urlsplit

import msgspec

from benchmarks.endpoint import Endpoint
from benchmarks.errors import CannotMeasure, Stopped
from benchmarks.http_client import unless_stopped
from benchmarks.load.generator import Generator, LoadGenerator, Progress
from benchmarks.load.messages import Plan
from benchmarks.power.log import IdleLog
from benchmarks.power.sampler import PowerSampler, power_sampler
from benchmarks.power.spec import MeterSpec
from benchmarks.records import Records
from benchmarks.reports.conditions import Conditions
from benchmarks.server_info import ServerInfo
from benchmarks.servers.discovery import find_route
from benchmarks.servers.metrics import MetricsSampler
from benchmarks.servers.preflight import notes_on, plan_load
from benchmarks.servers.refusals import RefusalWatch
from benchmarks.workloads.spec import Load, Workload

_IDLE_POLL_S = 0.1
_TICK_S = 1.0
_STOP_POLL_S = 0.25


def measure(
    *,
    endpoint: Endpoint,
    server: ServerInfo,
    workload: Workload,
    load: Load,
    on_progress: Callable[[Progress], None],
    should_stop: Callable[[], bool],
    meter: MeterSpec | None = None,
    new_generator: Callable[[Plan], Generator] = LoadGenerator,
) -> tuple[Conditions, CannotMeasure | None]:
    """Hands every record to `on_progress`, once a second. A failure is returned, because the records still count."""
    plan = unless_stopped(lambda: plan_load(endpoint, server, workload, load), should_stop)
    looks_hosted = endpoint.url.startswith("https:") or endpoint.query or urlsplit(endpoint.url).path
    if load.workers > 1 and looks_hosted:
        plan = _tried_out(plan, server, should_stop)
    while True:
        refusals = _watch_for(plan, should_stop)
        conditions, failure = _send(plan, server, refusals, on_progress, should_stop, meter, new_generator)
        if not refusals.amended:
            return conditions, failure
        if should_stop():
            raise Stopped
        plan = refusals.amended


def with_idle_power(
    conditions: Conditions,
    *,
    endpoint: Endpoint,
    server: ServerInfo,
    meter: MeterSpec | None,
    idle_s: float,
    should_stop: Callable[[], bool],
) -> Conditions:
    """Leaves the server alone for that long, while its cards are still warm. A stop costs the idle figure only."""
    try:
        metrics = unless_stopped(lambda: MetricsSampler(endpoint, model=server.model), should_stop)
    except Stopped:
        return conditions
    power = power_sampler(meter, endpoint, server)
    assert power
    assert conditions.power
    idle = _watch_idle(power, metrics, length_s=idle_s, should_stop=should_stop)
    return msgspec.structs.replace(conditions, power=msgspec.structs.replace(conditions.power, idle=idle))


def _watch_for(plan: Plan, should_stop: Callable[[], bool]) -> RefusalWatch:
    finding = partial(find_route, plan.endpoint, plan.model, plan.workload.api)
    return RefusalWatch(plan, lambda: unless_stopped(finding, should_stop))


def _tried_out(plan: Plan, server: ServerInfo, should_stop: Callable[[], bool]) -> Plan:
    """A load from several workers cannot start again, so one request from here finds what the server takes."""
    load = plan.load
    one_request = Load(concurrency=1, requests=1, timeout_s=load.timeout_s, clip_to_context=load.clip_to_context)
    trial: Plan | None = msgspec.structs.replace(plan, load=one_request)
    while trial:
        plan, refusals = trial, _watch_for(trial, should_stop)
        _send(
            plan, server, refusals, lambda _: None, should_stop, None, partial(LoadGenerator, should_stop=should_stop)
        )
        if should_stop():
            raise Stopped
        trial = refusals.amended
    return msgspec.structs.replace(plan, load=load)


def _send(
    plan: Plan,
    server: ServerInfo,
    refusals: RefusalWatch,
    on_progress: Callable[[Progress], None],
    should_stop: Callable[[], bool],
    meter: MeterSpec | None,
    new_generator: Callable[[Plan], Generator],
) -> tuple[Conditions, CannotMeasure | None]:
    endpoint, workload, load, generator = plan.endpoint, plan.workload, plan.load, new_generator(plan)
    sampler = unless_stopped(lambda: MetricsSampler(endpoint, model=server.model), should_stop)
    power = power_sampler(meter, endpoint, server, window_start_s=load.warmup_s)
    metering = power.sampling(lambda: generator.elapsed_s) if power else contextlib.nullcontext()
    with generator, sampler.sampling(lambda: generator.elapsed_s), metering:
        pending: list[Records] = []
        tick_at = time.monotonic() + _TICK_S
        while not generator.finished:
            progress = generator.collect(min(_STOP_POLL_S, tick_at - time.monotonic()))
            pending.append(progress.records)
            refusals.add(progress)
            if refusals.is_hopeless or should_stop():
                generator.stop()
            if refusals.amended:  # These say nothing of the server's speed, and it will be asked in another way.
                generator.stop()
            elif generator.finished or time.monotonic() >= tick_at:
                records = Records.join(pending)
                refusals.may_amend = refusals.may_amend and not len(records)
                on_progress(dataclasses.replace(progress, records=records, power=power.log() if power else None))
                pending, tick_at = [], max(tick_at + _TICK_S, time.monotonic() + _STOP_POLL_S)
        client, stopped_at_s = generator.client_state, generator.stopped_at_s
        if generator.failure and stopped_at_s is None:
            stopped_at_s = generator.elapsed_s
    conditions = Conditions(
        source="simulated" if server.is_simulated else "measured",
        real_text=workload.has_real_text,
        client=client,
        stopped_at_s=stopped_at_s,
        server_samples=sampler.samples,
        is_tunnelled=endpoint.is_tunnelled,
        settings_problem=server.settings_problem,
        cache_block_tokens=sampler.cache_block_tokens,
        notes=list(notes_on(plan)),
        power=power.log() if power else None,
    )
    return conditions, generator.failure or refusals.failure()


def _watch_idle(
    power: PowerSampler, metrics: MetricsSampler, *, length_s: float, should_stop: Callable[[], bool]
) -> IdleLog | None:
    """None if it was stopped."""
    began_at = time.monotonic()

    def clock_s() -> float:
        return time.monotonic() - began_at

    with power.sampling(clock_s), metrics.sampling(clock_s):
        while clock_s() < length_s:
            if should_stop():
                return None
            time.sleep(_IDLE_POLL_S)
    log = power.log()
    samples = metrics.samples[1:]  # The first may still show the load's last requests.
    has_requests = any(sample.get("running") or sample.get("waiting") for sample in samples)
    served_some = len({sample["queue_count"] for sample in samples if "queue_count" in sample}) > 1
    return IdleLog(length_s=length_s, cards=log.cards if log else [], server_was_busy=has_requests or served_some)
