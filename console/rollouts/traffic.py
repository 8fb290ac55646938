"""Watches a rollout under real traffic, through the server's own latency histograms."""

import time

import httpx

from benchmarks.endpoint import Endpoint
from benchmarks.errors import CannotMeasure, Stopped
from benchmarks.http_client import ask, control_client
from benchmarks.launchers.base import Launcher
from benchmarks.monitoring.counters import Cursor, Reading, advance
from benchmarks.monitoring.histograms import LATENCY_NAMES, Lateness
from benchmarks.monitoring.samples import find_series, samples_on_page
from benchmarks.monitoring.tallies import Tally
from benchmarks.reports.objectives import INCONCLUSIVE, MISSED, worst
from benchmarks.slo import Objective
from benchmarks.units import format_span
from console.jobs.claims import Claim
from console.rollouts.models import AFTER, BEFORE, Rollout
from tuner.guard import traffic_got_worse, traffic_verdict

_LONGEST_SLICE_S = 15.0
_FEWEST_SLICES = 12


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
            _, cursor = self._read(client, Cursor())
            for number in range(count):
                self._claim.emit("progress", {"share": number / count, "text": text})
                self._wait(watch_s / count)
                tally, cursor = self._read(client, cursor)
                for each in rollout.slo:
                    if each.metric in tally.histograms:
                        seen[str(each)].append(tally[each.metric].lateness(each.limit_s))
                self._claim.save(rollout, traffic=rollout.traffic | {side: seen}, interruptions=0)
                if side == AFTER and number >= 2 and self.verdict()[0] == MISSED:
                    return

    def _read(self, client: httpx.Client, cursor: Cursor) -> tuple[Tally, Cursor]:
        """What ended since the cursor. After a reading that fails, the next one holds that too."""
        try:
            samples = samples_on_page(ask(client, "/metrics").body.decode(errors="replace"), LATENCY_NAMES)
        except (httpx.HTTPError, CannotMeasure):
            return Tally(), cursor
        reading = Reading(str(client.base_url), find_series(samples, LATENCY_NAMES, self._rollout.spec.model), {})
        return advance(cursor, reading, now_s=time.time(), interval_s=_LONGEST_SLICE_S)

    def _wait(self, seconds: float) -> None:
        until = time.monotonic() + seconds
        while (left_s := until - time.monotonic()) > 0:
            if death := self._launcher.death():
                raise death
            if self._claim.should_stop():
                raise Stopped
            time.sleep(min(left_s, 0.25))
