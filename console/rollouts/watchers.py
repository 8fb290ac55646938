"""The two ways to watch a server before and after a rollout's change."""

import math
import time
from functools import partial
from itertools import groupby

import msgspec
from msgspec.structs import replace

from benchmarks.endpoint import Endpoint
from benchmarks.engines.knobs import format_knobs
from benchmarks.errors import CannotMeasure, Disturbed, Stopped
from benchmarks.launchers.base import Launcher
from benchmarks.launchers.kubernetes.launcher import KubernetesLauncher
from benchmarks.live_knobs import Hold
from benchmarks.monitoring.buckets import FLAG_ADVICE, Buckets, exact_flag, shared_bounds
from benchmarks.monitoring.compliance import COVERAGE_TO_PASS, gaps_and_replies, in_requests, lateness, weighed
from benchmarks.monitoring.counters import Cursor, advance
from benchmarks.monitoring.histograms import LATENCY_NAMES, Lateness, Tally
from benchmarks.monitoring.scraping import read_page, scrape
from benchmarks.records import Records
from benchmarks.reports import wording
from benchmarks.reports.comparison import regressions, why_no_evidence
from benchmarks.reports.conditions import find_window
from benchmarks.reports.objectives import INCONCLUSIVE, MET, MISSED, worst
from benchmarks.slo import POOLED
from benchmarks.units import format_span
from benchmarks.workloads.spec import Load
from console.jobs.claims import Claim, failure_of
from console.jobs.models import State
from console.rollouts.models import AFTER, BEFORE, SIDE_WORDS, Rollout
from console.rollouts.summaries import describe_lateness, slices_of
from console.runs.jobs import RunSeries, measure_run, require_evidence
from console.runs.models import Run
from console.runs.records import load_records
from tuner import guard
from tuner.trials import EarlyStop

_SHORTEST_TIMEOUT_S = 30.0
_TIMEOUT_IN_LIMITS = 10
_LONGEST_SLICE_S = 15.0
_FEWEST_SLICES = 12
_SEEDS_APART = 1000  # Those of a look's turns.
_CUT_SHORT = "So many requests were late that the watch was cut short."
_PLAINLY_FAILING = "The settings in force plainly miss the SLO."
_REFUSED, _LEFT, _STEPS = "refused", "left", "steps of {}"  # Beside the objectives, in a side's slices.
_OTHER_SHARES = {_REFUSED: "requests is refused (HTTP 4xx)", _LEFT: "requests loses its caller during the reply"}
_CLIENT_TROUBLE = ("client_limited", "client_delayed")


class ProbeWatcher:
    """Under a load of our own. Each look or turn is a run, whose requests have all ended before the knobs change."""

    def __init__(self, rollout: Rollout, claim: Claim, launcher: Launcher) -> None:
        self._rollout, self._claim, self.launcher = rollout, claim, launcher
        self.hold: Hold | None = None  # Of live knobs. What was seen counts only if they held.
        self._series = RunSeries(rollout, claim)
        self._due: dict[int, Records] = {}  # By run, since each verdict counts every look again.

    def watch_before(self, endpoint: Endpoint) -> str:
        """Says so if the old settings plainly fail the SLO. It takes two watches, since a stall can lose one."""
        if self._reference():
            return ""
        run = self._measure(endpoint, BEFORE, self._load(1), "The settings in force")
        require_evidence(run)
        lost = [each for each in self._ended(BEFORE) if each.was_cut_as_lost and not _client_trouble(each)]
        if len(lost) > 1:
            return _PLAINLY_FAILING
        if not self._reference():
            raise Disturbed(_client_trouble(run) or _CUT_SHORT)
        return ""

    def look(self, endpoint: Endpoint, length: int, side: str = AFTER, turn: int = 0) -> None:
        rollout = self._rollout
        why = f"The {SIDE_WORDS[side]} settings, look {rollout.looks + 1}" + f", turn {turn + 1}" * rollout.alternates
        seed = rollout.load.seed + rollout.looks + _SEEDS_APART * turn  # At first the same as before.
        run = self._measure(endpoint, side, replace(self._load(length), seed=seed), why)
        if not (self._is_sound(run) if side == AFTER else _is_reference(run)):
            raise Disturbed(_client_trouble(run) or _CUT_SHORT)

    def verdict(self) -> tuple[str, str]:
        rollout, runs = self._rollout, self._ended(AFTER)
        if not (runs and (report := runs[-1].report) and report["requests"]["sent"]):
            return INCONCLUSIVE, "No request was due in the window. Raise the rate or the duration."
        objective = wording.deciding_objective(report)
        misses = f"{objective['misses']:,} of {objective['count']:,} late or failed"
        evidence = f"{runs[-1]}: {wording.describe_objective(objective)}; {misses}."
        if runs[-1].was_cut_as_lost and not wording.warns(report, "client_limited"):
            return MISSED, evidence
        # A repeat sends the same load again, so it takes the place of the attempt before it.
        looks = {run.load.seed: run for run in runs if run.report and not wording.warns(run.report, "client_limited")}
        counted = [run for run in looks.values() if not run.records_expired_at]
        seen = [self._due_in(run) for run in counted]
        verdict = guard.probe_verdict(seen, rollout.slo, rollout.looks)
        if len(counted) < len(looks):
            evidence += " Looks whose records have expired were left out."
        if verdict == MET and (
            doubted := [run.report for run in counted if run.report and wording.forbids_met(run.report)]
        ):
            return INCONCLUSIVE, f"{evidence} {wording.why_inconclusive(doubted[0] | {'verdict': INCONCLUSIVE})}"
        count, needed = sum(map(len, seen)), guard.requests_needed(rollout.slo, rollout.looks)
        if verdict == INCONCLUSIVE and objective.get("unknown"):
            evidence += f" {wording.why_inconclusive(report)}"
        elif verdict == INCONCLUSIVE and count < needed:
            evidence += f" All looks together saw {count:,} requests, and it takes at least {needed:,}."
        return verdict, evidence

    def compare(self) -> tuple[str, str]:
        """How the new settings are worse, and why that cannot be told. The first look repeats the load of before."""
        before, runs = self._reference(), [run for run in self._ended(AFTER) if run.report]
        if not (before and before.report):
            return "", "The watch of the old settings was spoilt. Roll back, and start a new rollout."
        sound = [run for run in runs if self._is_sound(run)]
        if self._rollout.alternates:
            turns = sorted([*sound, *filter(_is_reference, self._ended(BEFORE))], key=lambda run: run.pk)
            reports = [list(same)[-1].report or {} for _, same in groupby(turns, key=lambda run: run.role)]
            found, doubt = guard.compare_turns(reports[::2], reports[1::2])
            return " ".join(found), doubt
        doubts = [why_no_evidence(before.report, run.report) for run in sound if run.report]
        # Rolling back is the safe side, so with no sound look a spoilt one will do for that.
        judged = [sound[doubts.index("")]] if "" in doubts else (sound or runs)[-1:]
        worse = " ".join(sentence for run in judged for sentence in self._regressions(run))
        return worse, "" if "" in doubts else next(iter(doubts), "No look was fit for it.")

    def _reference(self) -> Run | None:
        return next(filter(_is_reference, self._ended(BEFORE)), None)

    def _is_sound(self, look: Run) -> bool:
        """Delays of our own only make a look slower, so they do no harm to one that is no worse even so."""
        if wording.warns(look.report, "client_limited"):
            return False
        return not (wording.warns(look.report, "client_delayed") and self._regressions(look))

    def _regressions(self, look: Run) -> list[str]:
        before = self._reference()
        return regressions(before.report, look.report) if before and before.report and look.report else []

    def _ended(self, role: str) -> list[Run]:
        return list(self._rollout.runs.filter(role=role, state=State.COMPLETED).order_by("pk").defer("charts"))

    def _due_in(self, run: Run) -> Records:
        if run.pk not in self._due:
            self._due[run.pk] = find_window(load_records(run), run.load).due
        return self._due[run.pk]

    def _load(self, length: int) -> Load:
        """A hung server is rolled back when its requests time out, which must not take the usual ten minutes."""
        load, slo = self._rollout.turn_load, self._rollout.slo
        limits_s = [each.limit_s for each in slo if each.metric == "e2e" and not each.output_range]
        patience_s = max(_SHORTEST_TIMEOUT_S, _TIMEOUT_IN_LIMITS * max(limits_s)) if limits_s else load.timeout_s
        return replace(
            load,
            duration_s=load.duration_s and load.duration_s * length,
            requests=load.requests and load.requests * length,
            timeout_s=min(load.timeout_s, patience_s),
        )

    def _measure(self, endpoint: Endpoint, role: str, load: Load, why: str) -> Run:
        rollout, claim, knobs = self._rollout, self._claim, self._rollout.launch_of(role).knobs
        spec = replace(rollout.spec.launching(rollout.launch_of(role)), idle_s=None)
        run = self._series.new_run(
            load, target_snapshot=msgspec.to_builtins(spec), knobs=spec.own_knobs or knobs, role=role, why=why
        )

        def begin() -> None:
            run.save()
            rollout.runs.add(run)

        claim.write(begin)
        claim.phase(f"{why}: {load.describe(sessions=rollout.workload.has_sessions)}")
        mark = {"number": run.pk, "why": why, "restart": not (rollout.looks or self.hold), "knobs": format_knobs(knobs)}
        claim.emit("trial", mark | {"change": SIDE_WORDS[role] if rollout.is_live else role} | self._series.clock())
        measure = partial(
            measure_run,
            run,
            claim,
            launcher=self.launcher,
            endpoint=endpoint,
            should_stop=claim.should_stop,
            on_point=lambda point: claim.emit("tick", point | self._series.clock()),
            is_lost=EarlyStop(guard.early_stop_rule(rollout.slo), rollout.slo, load).add,
        )
        failure = failure_of(measure) or (failure_of(self.hold.check) if self.hold else None)
        self._series.end_run(run, failure)
        if failure:
            raise failure
        claim.save(rollout, simulated=run.simulated, interruptions=0)
        return run


def _is_reference(old: Run) -> bool:
    """Delays of our own in a watch of the old settings would hide a change for the worse."""
    return bool(old.report and old.report["requests"]["sent"] and not wording.is_doubtful(old.report))


def _client_trouble(run: Run) -> str:
    return " ".join(each["message"] for each in (run.report or {})["warnings"] if each["code"] in _CLIENT_TROUBLE)


class TrafficWatcher:
    """Under real traffic, through the server's own latency histograms."""

    def __init__(self, rollout: Rollout, claim: Claim, launcher: Launcher) -> None:
        self._rollout, self._claim, self.launcher = rollout, claim, launcher
        self.hold: Hold | None = None
        self.is_quiet = False  # It does not report its progress.
        self._bounds: Buckets = {}  # As last read.
        self._reply_s = 0.0  # Within which nearly all replies of the last watch had ended.

    def watch_before(self, endpoint: Endpoint) -> str:
        self._watch(endpoint, BEFORE, 1)
        if lack := self._lack_before():
            raise CannotMeasure(f"{lack} Watch for longer or at a busier time, or use synthetic load.")
        late = (guard.is_plainly_late(slices_of(self._rollout, BEFORE, each), each) for each in self._rollout.slo)
        return _PLAINLY_FAILING if self._rollout.is_live and any(late) else ""

    def look(self, endpoint: Endpoint, length: int, side: str = AFTER, turn: int = 0) -> None:
        """A histogram counts a request when it ends, so those that began before a live change must end first."""
        rollout, tally, cursors = self._rollout, Tally(), dict[str, Cursor]()
        settle_s = max(rollout.load.warmup_s, self._reply_s if self.hold else 0.0)
        if rollout.alternates:
            self._claim.phase(f"The {SIDE_WORDS[side]} settings, look {rollout.looks + 1}, turn {turn + 1}")
            judged = [each for each in rollout.slo if side == AFTER and each.metric != POOLED]
            count = math.ceil(settle_s / _LONGEST_SLICE_S)
            for wait_s in (0.0, *(settle_s / count for _ in range(count))):
                self._wait(wait_s)
                tally = sum(self._read(endpoint, cursors)[0], tally)
                if any(guard.is_plainly_late([lateness(tally, each)], each) for each in judged):
                    raise CannotMeasure("The new settings missed the SLO: it was plain right after the change.")
        elif not rollout.looks:
            self._claim.phase("Letting the server warm up")
            self._wait(settle_s)
        self._watch(endpoint, side, length)

    def verdict(self) -> tuple[str, str]:
        rollout = self._rollout
        seen = {objective: slices_of(rollout, AFTER, objective) for objective in rollout.slo}
        verdicts = [guard.traffic_verdict(slices, objective, rollout.looks) for objective, slices in seen.items()]
        words = " ".join(describe_lateness(*each) for each in seen.items())
        pooled = ((slices_of(rollout, AFTER, _STEPS.format(each)), each) for each in seen if each.metric == POOLED)
        if worst(verdicts) == MET and any(guard.traffic_verdict(*each, rollout.looks) != MET for each in pooled):
            return INCONCLUSIVE, f"{words} All streams share each step's gap, so ITL takes a longer watch."
        is_cut = any(each.perhaps_late > each.surely_late for slices in seen.values() for each in slices)
        is_in_doubt = is_cut and worst(verdicts) == INCONCLUSIVE
        if is_in_doubt and (flag := exact_flag(rollout.spec.engine_name, rollout.slo, self._bounds)):
            words += f" {FLAG_ADVICE} {flag}"
        return worst(verdicts) or INCONCLUSIVE, words

    def compare(self) -> tuple[str, str]:
        shares = {str(each): f"{each.unit} is late by {each}" for each in self._rollout.slo} | _OTHER_SHARES
        worse = (
            f"A larger share of {words}."
            for key, words in shares.items()
            if guard.traffic_got_worse(*(slices_of(self._rollout, side, key) for side in (BEFORE, AFTER)))
        )
        return " ".join(worse), self._lack_before()

    def _lack_before(self) -> str:
        for objective in self._rollout.slo:
            count = sum(each.requests for each in slices_of(self._rollout, BEFORE, objective))
            if count < (needed := min(guard.FEWEST_REQUESTS, guard.requests_needed((objective,), 0))):
                return f"The metrics had {objective.label} for {count:,.0f} requests before, and it takes {needed}."
        return ""

    def _watch(self, endpoint: Endpoint, side: str, length: int) -> None:
        rollout = self._rollout
        watch_s = (rollout.turn_load.duration_s or 0.0) * length
        count = max(_FEWEST_SLICES, round(watch_s / _LONGEST_SLICE_S))
        text = f"Watching real traffic on the {SIDE_WORDS[side]} settings for {format_span(watch_s)}"
        steps = (_STEPS.format(each) for each in rollout.slo if each.metric == POOLED)
        seen = {key: slices_of(rollout, side, key) for key in (*map(str, rollout.slo), *steps, *_OTHER_SHARES)}
        earlier, watched = {key: list(slices) for key, slices in seen.items()}, list[Tally]()
        cursors: dict[str, Cursor] = {}
        _, problem = self._read(endpoint, cursors)
        if problem:
            raise Disturbed(problem)
        seen_s = 0.0
        for number in range(count):
            if not self.is_quiet:
                self._claim.emit("progress", {"share": number / count, "text": text})
            self._wait(watch_s / count)
            tallies, problem = self._read(endpoint, cursors)
            tally, seen_s = sum(tallies, Tally()), seen_s + min((each.seen_s for each in tallies), default=0.0)
            watched.append(tally)
            if self.hold:
                self.hold.check()
            for each in (each for each in rollout.slo if each.metric in tally.histograms):
                if each.metric == POOLED:  # A slice is too short to show how long a reply is.
                    seen[str(each)] = earlier[str(each)] + in_requests([gaps_and_replies(t, each) for t in watched])
                    seen[_STEPS.format(each)] = [*earlier[_STEPS.format(each)], weighed(sum(watched, Tally()), each)]
                else:
                    seen[str(each)].append(lateness(tally, each))
            seen[_REFUSED].append(Lateness(tally.requests + tally.rejected, tally.rejected, tally.rejected))
            seen[_LEFT].append(Lateness(tally.requests, tally.left, tally.left))
            self._claim.save(rollout, traffic=rollout.traffic | {side: seen}, interruptions=0)
            if side == AFTER and number >= 2 and self.verdict()[0] == MISSED:
                return
        slowest = sum(watched, Tally())["e2e"].percentile(99)
        self._reply_s = (slowest.high or slowest.low) if slowest else self._reply_s
        if problem or seen_s < COVERAGE_TO_PASS * watch_s:
            raise Disturbed(problem or f"The metrics covered only {seen_s / watch_s:.0%} of the watch.")

    def _read(self, endpoint: Endpoint, cursors: dict[str, Cursor]) -> tuple[list[Tally], str]:
        """What each replica did since its cursor, which it moves. After a problem, the next reading holds that too."""
        launcher, model, tallies = self.launcher, self._rollout.spec.model, []
        try:
            pages = launcher.replica_pages("/metrics") if isinstance(launcher, KubernetesLauncher) else {}
            readings = [
                read_page(page.decode(errors="replace"), LATENCY_NAMES, model, origin=pod)
                for pod, page in pages.items()
            ] or [scrape(endpoint, LATENCY_NAMES, model, is_first=not cursors)]
        except CannotMeasure as error:
            if death := launcher.death():
                raise death from None
            return [], f"The server's metrics could not be read. {error}"
        if not self._rollout.simulated and any(each.simulated for each in readings):
            self._claim.save(self._rollout, simulated=True)
        self._bounds = shared_bounds(series for each in readings for series in each.series.values())
        for reading in readings:
            cursor = cursors.get(reading.origin, Cursor())
            tally, cursors[reading.origin] = advance(cursor, reading, now_s=time.time(), interval_s=_LONGEST_SLICE_S)
            if tally.restarts or cursors[reading.origin].replicas > 1:  # Its launcher would know of a restart.
                raise Disturbed(
                    f"Several replicas answer at {endpoint.url}, each with only its own metrics, so real traffic "
                    "cannot be judged there. Use synthetic load, or a gateway's shift."
                )
            tallies.append(tally)
        return tallies, ""

    def _wait(self, seconds: float) -> None:
        until = time.monotonic() + seconds
        while (left_s := until - time.monotonic()) > 0:
            if death := self.launcher.death():
                raise death
            if self._claim.should_stop():
                raise Stopped
            time.sleep(min(left_s, 0.25))
