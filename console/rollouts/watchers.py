"""The two ways to watch a server before and after a rollout's change."""

import time
from functools import partial

import httpx
import msgspec
from msgspec.structs import replace

from benchmarks.endpoint import Endpoint
from benchmarks.engines.knobs import Knobs, format_knobs
from benchmarks.errors import CannotMeasure, Stopped
from benchmarks.http_client import ask, control_client
from benchmarks.launchers.base import Launcher
from benchmarks.monitoring.counters import Cursor, Reading, advance
from benchmarks.monitoring.histograms import LATENCY_NAMES, Tally
from benchmarks.monitoring.samples import find_series, samples_on_page
from benchmarks.records import Records
from benchmarks.reports.comparison import regressions
from benchmarks.reports.conditions import find_window
from benchmarks.reports.objectives import INCONCLUSIVE, MET, MISSED, worst
from benchmarks.reports.wording import deciding_objective, describe_objective, is_doubtful, warns
from benchmarks.units import format_span
from benchmarks.workloads.spec import Load
from console.jobs.claims import Claim, failure_of
from console.jobs.models import State
from console.rollouts.models import AFTER, BEFORE, Rollout
from console.rollouts.summaries import describe_lateness, slices_of
from console.runs.jobs import RunSeries, measure_run
from console.runs.models import Run
from console.runs.records import load_records
from tuner.guard import early_stop_rule, probe_verdict, requests_needed, traffic_got_worse, traffic_verdict
from tuner.trials import EarlyStop

_SHORTEST_TIMEOUT_S = 30.0
_TIMEOUT_IN_LIMITS = 10
_LONGEST_SLICE_S = 15.0
_FEWEST_SLICES = 12


class ProbeWatcher:
    """Under a load of our own. Each look is a run."""

    def __init__(self, rollout: Rollout, claim: Claim, launcher: Launcher) -> None:
        self._rollout, self._claim, self._launcher = rollout, claim, launcher
        self._series = RunSeries(rollout, claim)
        self._due: dict[int, Records] = {}  # By run, since each verdict counts every look again.

    def watch_before(self, endpoint: Endpoint) -> None:
        if not self._ended(BEFORE):
            self._measure(endpoint, BEFORE, self._rollout.before_knobs, self._load(1), "The settings in force")

    def look(self, endpoint: Endpoint, length: int) -> None:
        rollout = self._rollout
        load = replace(self._load(length), seed=rollout.load.seed + rollout.looks)  # At first the same as before.
        self._measure(endpoint, AFTER, rollout.after_knobs, load, f"The new settings, look {rollout.looks + 1}")

    def verdict(self) -> tuple[str, str]:
        rollout, runs = self._rollout, self._ended(AFTER)
        report = runs[-1].report
        if not report or not report["requests"]["sent"]:
            return INCONCLUSIVE, "No request was due in the window. Raise the rate or the duration."
        objective = deciding_objective(report)
        misses = f"{objective['misses']:,} of {objective['count']:,} late or failed"
        evidence = f"{runs[-1]}: {describe_objective(objective)}; {misses}."
        if runs[-1].was_cut_as_lost and not warns(runs[-1].report, "client_limited"):
            return MISSED, evidence
        trusted = [run for run in runs if run.report and not warns(run.report, "client_limited")]
        seen = [self._due_in(run) for run in trusted]
        verdict = probe_verdict(seen, rollout.slo, rollout.looks)
        if len(trusted) < len(runs):
            evidence += " Looks in which the load generator was the bottleneck were left out."
        if verdict == MET and any(warns(run.report, "warmup_failures") for run in runs):
            return INCONCLUSIVE, f"{evidence} Requests from a warm-up hung and failed."
        count, needed = sum(map(len, seen)), requests_needed(rollout.slo, rollout.looks)
        if verdict == INCONCLUSIVE and count < needed:
            evidence += f" All looks together saw {count:,} requests, and it takes at least {needed:,}."
        return verdict, evidence

    def regressions(self) -> list[str]:
        """The first look repeats the load of before, so those two are compared."""
        pair = [runs[0] for runs in (self._ended(BEFORE), self._ended(AFTER)) if runs]
        reports = [run.report for run in pair if run.report and not is_doubtful(run.report)]
        return regressions(*reports) if len(reports) == 2 else []

    def _ended(self, role: str) -> list[Run]:
        return list(self._rollout.runs.filter(role=role, state=State.COMPLETED).order_by("pk").defer("charts"))

    def _due_in(self, run: Run) -> Records:
        if run.pk not in self._due:
            self._due[run.pk] = find_window(load_records(run), run.load).due
        return self._due[run.pk]

    def _load(self, length: int) -> Load:
        """A hung server is rolled back when its requests time out, which must not take the usual ten minutes."""
        load, slo = self._rollout.load, self._rollout.slo
        limits_s = [each.limit_s for each in slo if each.metric == "e2e" and not each.output_range]
        patience_s = max(_SHORTEST_TIMEOUT_S, _TIMEOUT_IN_LIMITS * max(limits_s)) if limits_s else load.timeout_s
        return replace(
            load,
            duration_s=load.duration_s and load.duration_s * length,
            requests=load.requests and load.requests * length,
            timeout_s=min(load.timeout_s, patience_s),
        )

    def _measure(self, endpoint: Endpoint, role: str, knobs: Knobs, load: Load, why: str) -> None:
        rollout, claim = self._rollout, self._claim
        spec = replace(rollout.spec.holding(knobs), idle_s=None)
        run = self._series.new_run(
            load, target_snapshot=msgspec.to_builtins(spec), knobs=spec.own_knobs, role=role, why=why
        )

        def begin() -> None:
            run.save()
            rollout.runs.add(run)

        claim.write(begin)
        claim.phase(f"{why}: {load.describe()}")
        mark = {
            "number": run.pk,
            "why": why,
            "restart": not rollout.looks,
            "knobs": format_knobs(knobs),
            "change": role,
        }
        claim.emit("trial", mark | self._series.clock())
        measure = partial(
            measure_run,
            run,
            claim,
            launcher=self._launcher,
            endpoint=endpoint,
            should_stop=claim.should_stop,
            on_point=lambda point: claim.emit("tick", point | self._series.clock()),
            is_lost=EarlyStop(early_stop_rule(rollout.slo), rollout.slo, load).add,
        )
        self._series.end_run(run, failure := failure_of(measure))
        if failure:
            raise failure
        claim.save(rollout, simulated=run.simulated, interruptions=0)


class TrafficWatcher:
    """Under real traffic, through the server's own latency histograms."""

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
