"""One measurement of a running server, from the checks before it to the last record."""

import contextlib
import dataclasses
import time
from collections.abc import Callable
from functools import partial
from urllib.parse import urlsplit

from msgspec.structs import replace

from benchmarks.deadlines import polling
from benchmarks.endpoint import Endpoint
from benchmarks.errors import CannotMeasure, Stopped
from benchmarks.http_client import unless_stopped
from benchmarks.load.generator import Generator, LoadGenerator, Progress
from benchmarks.load.messages import Plan
from benchmarks.power.log import IdleLog
from benchmarks.power.sampler import power_sampler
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
    flowing: Plan | None = None,
) -> tuple[Conditions, CannotMeasure | None]:
    """Hands every record to `on_progress`, once a second. A failure is returned, because the records still count.

    `flowing` is the plan of traffic that this load continues, which has had its checks.
    """
    plan = (
        replace(flowing, load=load)
        if flowing
        else unless_stopped(lambda: plan_load(endpoint, server, workload, load), should_stop)
    )
    looks_hosted = endpoint.url.startswith("https:") or endpoint.query or urlsplit(endpoint.url).path
    if load.workers > 1 and looks_hosted:
        # A load from several workers cannot start again, so one request from here finds what the server takes.
        one_request = Load(concurrency=1, requests=1, timeout_s=load.timeout_s, clip_to_context=load.clip_to_context)
        here = partial(LoadGenerator, should_stop=should_stop)
        taken, _, _ = _send(replace(plan, load=one_request), server, lambda _: None, should_stop, None, here)
        if should_stop():
            raise Stopped
        plan = replace(taken, load=load)
    return _send(plan, server, on_progress, should_stop, meter, new_generator)[1:]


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
    power = power_sampler(meter, endpoint, server)
    assert power
    assert conditions.power
    try:
        metrics = unless_stopped(lambda: MetricsSampler(endpoint, model=server.model), should_stop)
        began_at = time.monotonic()
        with power.sampling(lambda: time.monotonic() - began_at), metrics.sampling(lambda: time.monotonic() - began_at):
            for _ in polling(should_stop, pause_s=_IDLE_POLL_S, timeout_s=idle_s):
                pass
    except Stopped:
        return conditions
    log, samples = power.log(), metrics.samples[1:]  # The first may still show the load's last requests.
    has_requests = any(sample.get("running") or sample.get("waiting") for sample in samples)
    served_some = len({sample["queue_count"] for sample in samples if "queue_count" in sample}) > 1
    idle = IdleLog(length_s=idle_s, cards=log.cards if log else [], server_was_busy=has_requests or served_some)
    return replace(conditions, power=replace(conditions.power, idle=idle))


def _send(
    plan: Plan,
    server: ServerInfo,
    on_progress: Callable[[Progress], None],
    should_stop: Callable[[], bool],
    meter: MeterSpec | None,
    new_generator: Callable[[Plan], Generator],
) -> tuple[Plan, Conditions, CannotMeasure | None]:
    """Starts again for as long as the server's refusals show another way to ask. The plan is the last one sent."""
    endpoint, workload, load, generator = plan.endpoint, plan.workload, plan.load, new_generator(plan)
    finding = partial(find_route, endpoint, plan.model, workload.api)
    refusals = RefusalWatch(plan, lambda: unless_stopped(finding, should_stop))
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
    if refusals.amended:
        if should_stop():
            raise Stopped
        return _send(refusals.amended, server, on_progress, should_stop, meter, new_generator)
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
    return plan, conditions, generator.failure or refusals.failure()
