"""Watches a rollout under real traffic, through the server's own latency histograms."""

import time

import httpx

from benchmarks.endpoint import Endpoint
from benchmarks.errors import BadInput, Stopped
from benchmarks.launchers.base import Launcher
from benchmarks.monitoring.histograms import LATENCY_NAMES, Histogram, Lateness, parse_histograms
from benchmarks.reports.objectives import INCONCLUSIVE, MISSED, worst
from benchmarks.servers.control import ask, control_client
from benchmarks.slo import Objective, Slo
from benchmarks.units import format_span
from console.jobs.claims import Claim
from console.rollouts.models import AFTER, BEFORE, Rollout
from tuner.guard import traffic_got_worse, traffic_verdict

_LONGEST_SLICE_S = 15.0
_FEWEST_SLICES = 12


def check_watchable(slo: Slo) -> None:
    if blind := next((each for each in slo if each.metric not in LATENCY_NAMES or each.output_range), None):
        raise BadInput(f"A server's metrics cannot show {blind}. Watch under probe load, or leave it out.", field="slo")


def describe_lateness(objective: Objective, slices: list[Lateness]) -> str:
    if not slices:
        return f"The server's metrics had no histogram for {objective.label}."
    requests, surely, perhaps = (sum(column) for column in zip(*slices, strict=True))
    unknown = f", and {perhaps - surely:,.0f} more fell in the bucket that the limit cuts" if perhaps > surely else ""
    return f"{objective}: {surely:,.0f} of {requests:,.0f} requests were late{unknown}."


def slices_of(rollout: Rollout, side: str, objective: Objective) -> list[Lateness]:
    return [Lateness(*each) for each in rollout.traffic.get(side, {}).get(str(objective), [])]


class TrafficWatcher:
    def __init__(self, rollout: Rollout, claim: Claim, launcher: Launcher) -> None:
        self._rollout, self._claim, self._launcher = rollout, claim, launcher

    def watch_before(self, endpoint: Endpoint) -> None:
        if BEFORE not in self._rollout.traffic:
            self._watch(endpoint, BEFORE, 1, "the settings in force")

    def look(self, endpoint: Endpoint, length: int) -> None:
        if not self._rollout.looks:
            self._claim.phase("Letting the server warm up")
            self._wait(self._rollout.load.warmup_s)
        self._watch(endpoint, AFTER, length, "the new settings")

    def verdict(self) -> tuple[str, str]:
        rollout = self._rollout
        seen = {objective: slices_of(rollout, AFTER, objective) for objective in rollout.slo}
        verdicts = [traffic_verdict(slices, objective, rollout.looks) for objective, slices in seen.items()]
        return worst(verdicts) or INCONCLUSIVE, " ".join(describe_lateness(*each) for each in seen.items())

    def regressions(self) -> list[str]:
        return [
            f"A larger share of requests is late by {objective}."
            for objective in self._rollout.slo
            if traffic_got_worse(*(slices_of(self._rollout, side, objective) for side in (BEFORE, AFTER)))
        ]

    def _watch(self, endpoint: Endpoint, side: str, length: int, subject: str) -> None:
        rollout = self._rollout
        watch_s = (rollout.load.duration_s or 0.0) * length
        count = max(_FEWEST_SLICES, round(watch_s / _LONGEST_SLICE_S))
        text = f"Watching real traffic on {subject} for {format_span(watch_s)}"
        seen = {str(each): slices_of(rollout, side, each) for each in rollout.slo}
        with control_client(endpoint) as client:
            earlier = self._scrape(client)
            for number in range(count):
                self._claim.emit("progress", {"share": number / count, "text": text})
                self._wait(watch_s / count)
                now = self._scrape(client)
                for each in rollout.slo:
                    if each.metric in now and each.metric in earlier:
                        seen[str(each)].append(now[each.metric].since(earlier[each.metric]).lateness(each.limit_s))
                earlier |= now
                self._claim.save(rollout, traffic=rollout.traffic | {side: seen}, interruptions=0)
                if side == AFTER and number >= 2 and self.verdict()[0] == MISSED:
                    return

    def _scrape(self, client: httpx.Client) -> dict[str, Histogram]:
        try:
            text = ask(client, "/metrics").body.decode(errors="replace")
        except httpx.HTTPError:
            return {}
        return parse_histograms(text, LATENCY_NAMES, self._rollout.spec.model)

    def _wait(self, seconds: float) -> None:
        until = time.monotonic() + seconds
        while (left_s := until - time.monotonic()) > 0:
            if death := self._launcher.death():
                raise death
            if self._claim.should_stop():
                raise Stopped
            time.sleep(min(left_s, 0.25))
