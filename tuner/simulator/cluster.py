"""The replicas and their faults: the runtime that the dispatcher's policies drive."""

import math
from collections.abc import Callable
from random import Random

from tuner.engine.scheduler import Counters, Scheduler
from tuner.policies.dispatcher import Dispatcher
from tuner.policies.lengths import Bins
from tuner.policies.traffic import Attempt, Request, Upstream
from tuner.simulator.events import Events
from tuner.simulator.fleet import Fault
from tuner.simulator.replicas import ContinuousReplica, StaticPool, Usage
from tuner.simulator.scenario import Scenario

OnEnd = Callable[[Request, float, int, str], None]  # The time, the output tokens, and "" or why it failed.
Server = ContinuousReplica | StaticPool


class Cluster:
    def __init__(self, scenario: Scenario, events: Events, bins: Bins | None, on_end: OnEnd) -> None:
        self._scenario, self._events, self._on_end, fleet = scenario, events, on_end, scenario.fleet
        self._is_static, self._overhead_s = fleet.batching == "static", scenario.profile.overhead_s
        self.call_at = events.call_at
        self._rng = Random(f"faults {scenario.load.seed}")
        self._faults: list[Fault] = []  # In force now.
        pools = [(fleet.replicas, 1.0), (fleet.fallback_replicas, 1 / fleet.fallback_speed)]
        main, fallback = (self._pool(count, slowness, bins) for count, slowness in pools)
        self._main, self._servers = main, main + fallback
        upstreams = [Upstream(number, number >= len(main)) for number in range(len(self._servers))]
        policies, seed = scenario.policies, scenario.load.seed
        routed_by = bins if policies.bins > 1 and not self._is_static else None
        self.dispatcher = Dispatcher(self, upstreams, policies, slo=scenario.slo, bins=routed_by, seed=seed)
        self.first_token = self.dispatcher.first_token
        for time_s in {time_s for fault in fleet.faults for time_s in (fault.from_s, fault.to_s)} - {None}:
            events.call_at(time_s or 0.0, self._apply_faults)

    def send(self, attempt: Attempt) -> None:
        now_s, delay_s = attempt.sent_s, self._overhead_s
        for fault in self._faults:
            if self._strikes(fault, attempt.upstream):
                if self._rng.random() < fault.error_chance:
                    return self._events.call_at(now_s + delay_s, self._fail, attempt)
                delay_s += fault.stall_s * (self._rng.random() < fault.stall_chance)
        if delay_s:
            self._events.call_at(now_s + delay_s, self._reach, attempt)
        else:
            self._servers[attempt.upstream.number].add(attempt, now_s)

    def cancel(self, attempt: Attempt) -> None:
        if attempt.handle is not None and self._scenario.fleet.cancels:
            self._servers[attempt.upstream.number].abort(attempt, self._events.now_s)

    def refuse(self, request: Request, reason: str) -> None:
        self._on_end(request, self._events.now_s, 0, reason)

    def finished(self, attempt: Attempt, now_s: float, output_tokens: int) -> None:
        self.dispatcher.finished(attempt, now_s, output_tokens, attempt.request.owner.gaps)
        self._on_end(attempt.request, now_s, output_tokens, "")

    def usage(self, now_s: float) -> Usage:
        parts = [server.usage(now_s) for server in self._main]
        return Usage(**{name: sum(getattr(part, name) for part in parts) for name in Usage.__slots__})

    def sample(self, now_s: float) -> dict[str, float]:
        """Gauges are means over the main pool's replicas, and counters are sums."""
        parts, replicas = [server.gauges() for server in self._main], self._scenario.fleet.replicas
        totals = {name: sum(part[name] for part in parts) for name in parts[0]}
        means = {name: total / (1 if name in Counters.__slots__ else replicas) for name, total in totals.items()}
        return {"time_s": now_s} | means

    def _pool(self, count: int, slowness: float, bins: Bins | None) -> list[Server]:
        scenario = self._scenario
        if self._is_static and count:
            return [StaticPool(scenario, bins or Bins([1], 1), self._events, self, count=count, slowness=slowness)]
        seeds = range(scenario.load.seed, scenario.load.seed + count)
        schedulers = (Scheduler(scenario.profile, scenario.settings, seed=seed) for seed in seeds)
        return [ContinuousReplica(each, self._events, self, slowness=slowness) for each in schedulers]

    def _strikes(self, fault: Fault, upstream: Upstream) -> bool:
        replicas = self._scenario.fleet.replicas
        if upstream.is_fallback:
            return False
        # A static pool has not chosen the replica yet.
        return (self._rng.randrange(replicas) if self._is_static else upstream.number) < (fault.replicas or replicas)

    def _apply_faults(self, _: None, now_s: float) -> None:
        fleet = self._scenario.fleet
        begun = [each for each in fleet.faults if each.from_s <= now_s]
        self._faults = [each for each in begun if each.to_s is None or now_s < each.to_s]
        for number in range(fleet.replicas):
            slowness = math.prod(each.slowness for each in self._faults if number < (each.replicas or fleet.replicas))
            server = self._main[0 if self._is_static else number]
            if isinstance(server, StaticPool):
                server.slownesses[number] = slowness
            else:
                server.set_slowness(slowness, now_s)

    def _reach(self, attempt: Attempt, now_s: float) -> None:
        if attempt.is_live or not self._scenario.fleet.cancels:
            self._servers[attempt.upstream.number].add(attempt, now_s)

    def _fail(self, attempt: Attempt, now_s: float) -> None:
        if attempt.is_live:
            self.dispatcher.failed(attempt, now_s)
