"""Drives a search against a target: ask, change the knobs, measure, tell."""

import time
from contextlib import closing
from typing import Any, cast

import msgspec
from msgspec.structs import replace

from benchmarks.engines.knobs import format_knobs
from benchmarks.engines.memory import memory_remedy
from benchmarks.errors import BadInput, CannotMeasure, Disturbed, ServerFailed, Stopped
from benchmarks.quality.verdict import DIFFERS, without_text
from benchmarks.reports.objectives import INCONCLUSIVE
from benchmarks.reports.timeline import Point
from benchmarks.reports.warnings import warning
from benchmarks.reports.wording import warns
from benchmarks.units import format_span
from benchmarks.workloads.spec import Load
from console.jobs.claims import Claim, failure_of
from console.jobs.models import State
from console.jobs.registry import executes
from console.runs.jobs import RunSeries
from console.runs.models import Run
from console.runs.records import load_records
from console.studies.models import Study
from console.studies.quality import AnswersDiffer
from console.studies.summaries import trial_line
from console.studies.trial_server import TrialServer
from console.targets.selectors import measured_peak_rps
from console.targets.servers import launcher_for
from console.workloads.services import with_data
from tuner.findings import find
from tuner.searches import new_search
from tuner.trials import Outcome, Proposal, Role, reason_to_repeat

_MAX_FAILURES_IN_A_ROW = 3
_MAX_FAILURES_FOR_MEMORY = 6  # Several knobs may each need a step or two.
_ENOUGH_TO_TELL = 5  # Requests.
_MOST_ATTEMPTS = 3
_PAUSE_BETWEEN_ATTEMPTS_S = 2.0
_SHARE_FOR_DOUBTS = 0.25  # Of the budget. With that much lost, only a trial that has no result is repeated.
_HIDDEN_DRAFTER = (
    "The server has a drafter that its command does not show, so the flags leave spec_width out. Set it to {} where "
    "that drafter is configured. Before a rollout, write the drafter in the command, or a restart would ask for ngram."
)
_SERVER_IDENTITY = ("model", "model_source", "engine", "version")


@executes(Study)
def execute_study(study: Study, claim: Claim) -> None:
    with launcher_for(study, claim) as launcher, closing(TrialServer(launcher, study, claim)) as server:
        _StudyRunner(study, claim, server).run()


class _StudyRunner:
    def __init__(self, study: Study, claim: Claim, server: TrialServer) -> None:
        self._study, self._claim, self._server = study, claim, server
        self._plan = study.plan
        self._search = new_search(self._plan, claim.patiently(lambda: with_data(study.workload)))
        self._runs: list[Run] = []
        self._outlook: str | None = None
        self._replay()
        self._told_at = time.monotonic()
        self._series = RunSeries(study, claim)

    def run(self) -> None:
        restored = len(self._runs)
        if not (self._runs or self._plan.quality_role):  # A candidate's knobs only change live.
            self._server.check_flags([dimension.name for dimension in self._plan.engine_space], self._should_stop)
        while not (self._should_stop() or self._is_ruled_out) and (proposal := self._ask()):
            run, error, lost_s = self._try(proposal)
            if isinstance(error, Stopped):
                break
            if error and not run.counts:
                raise _with_remedy(error)
            self._search.tell(self._outcome(run, lost_s))
            self._runs.append(run)
            if self._outlook is None and not run.error:
                self._outlook = self._search.outlook
                for text in filter(None, [self._why_not_live(), self._outlook]):
                    self._claim.emit("note", {"text": text})
            self._save_standing()
            self._require_something_to_judge(run)
        if self._is_ruled_out:
            self._claim.save(self._study, ending="Its answers differ from the reference's, so it was sent no load.")
        elif not self._claim.should_stop():
            if not self._runs:
                raise CannotMeasure("The budget ran out before the baseline was measured. Give a larger budget.")
            if all(run.error for run in self._runs):
                raise CannotMeasure(self._runs[0].error)
            ending = self._search.ending or "The budget is spent."
            ran_out = self._search.ran_out_of_time or not self._search.ending
            if ran_out and len(self._runs) == restored:
                left = format_span(round(max(self._search.left_s, 0)))
                ending = f"No trial was added, since the next needs more than the {left} that were left. {ending}"
            findings = (self._study.findings or {}) | {"ran_out_of_time": ran_out}
            if self._plan.quality_role:
                findings |= {"dropped": self._search.was_dropped, "curve": _plain(self._search.curve())}
                findings["untried"] = self._search.untried
            self._claim.save(self._study, ending=ending, findings=findings, verdict=self._search.conclusion() or "")

    def _ask(self) -> Proposal | None:
        if self._plan.quality_role:  # Its choice keeps that up to date.
            bar = self._study.row().values_list("load_to_beat", flat=True)
            self._search.load_to_beat = self._claim.patiently(bar.get)
        return self._search.ask()

    def _replay(self) -> None:
        """Tells the search the trials that were finished before a pause or a crash, and sets aside any other."""
        lost_s = (self._study.findings or {}).get("lost_s", {})
        for run in self._study.trials.exclude(number=None).order_by("number").for_listing():
            if not run.counts:
                self._claim.save(run, number=None)
                continue
            proposal = Proposal(
                knobs=run.knobs, load=run.load, why=run.why, restart=run.restarted, role=cast(Role, run.role)
            )
            if not self._search.restore(proposal, self._outcome(run, lost_s.get(str(run.number), 0.0))):
                raise BadInput(
                    f"{self._study} was begun by another version of tailtuner. Start a new study, which learns from it."
                )
            self._runs.append(run)

    def _outcome(self, run: Run, lost_s: float) -> Outcome:
        report = run.report | {"server": run.server} if run.state == State.COMPLETED and run.report else None
        if report and self._plan.goal == "cost" and run.price_per_hour and self._study.spec.price_per_hour:
            report["dearness"] = run.price_per_hour / self._study.spec.price_per_hour
        # They also show what backlog the next trial would inherit.
        records = load_records(run) if report and (self._search.reads_records or self._server.traffic.plan) else None
        differing = self._study.output_changing if run.quality and run.quality["verdict"] == DIFFERS else ()
        return Outcome(
            report=report,
            records=records,
            start_s=run.start_s,
            took_s=run.took_s or 0.0,
            lost_s=lost_s,
            restarted=self._plan.restarts_engine and run.start_s > 0,  # Perhaps in an attempt that was set aside.
            remedy=memory_remedy(run.error),
            ruled_out={name: run.knobs.get(name) for name in differing},
        )

    @property
    def _is_ruled_out(self) -> bool:
        """As a choice's candidate."""
        return self._study.quality_verdict == DIFFERS

    @property
    def _left_s(self) -> float:
        return self._search.left_s - (time.monotonic() - self._told_at)

    def _should_stop(self) -> bool:
        return self._claim.should_stop() or self._left_s < 0

    def _clock(self) -> dict[str, float]:
        left = {} if self._study.is_sweep else {"left_s": round(max(self._left_s, 0))}
        return self._series.clock() | left

    def _try(self, proposal: Proposal) -> tuple[Run, Exception | None, float]:
        """Repeats a trial that says nothing of its setting. Returns its last attempt, and the time lost before."""
        began_at, spoilt = self._told_at, None
        for _ in range(_MOST_ATTEMPTS):
            run = self._begin_trial(proposal, spoilt)
            error = self._measure(run, proposal, is_repeat=bool(spoilt))
            if spoilt and isinstance(error, Stopped):
                break
            if not isinstance(error, Disturbed):
                self._told_at = time.monotonic()
                lost_s = self._told_at - began_at - (run.took_s or 0.0) if spoilt else self._server.quality.took_s
                return run, error, lost_s
            spoilt = run
            self._claim.save(run, number=None)
            self._claim.phase(f"Trial {len(self._runs) + 1}: that attempt says nothing of its setting")
            time.sleep(_PAUSE_BETWEEN_ATTEMPTS_S)
            if self._should_stop():
                break
        if self._claim.should_stop():
            return run, Stopped(), 0.0
        limit = "the budget" if self._left_s < 0 else f"{_MOST_ATTEMPTS} attempts"
        again = "choose again" if self._plan.quality_role else f"resume {self._study}"
        raise CannotMeasure(
            f"Trial {len(self._runs) + 1} could not be measured in {limit}, which says nothing of its setting. "
            f"Mend the cause, and {again}. The cause: {spoilt and spoilt.error}"
        )

    def _has_room_to_repeat(self, took_s: float) -> bool:
        """For a trial that has a result, though a doubtful one."""
        may_lose = sum(trial.outcome.lost_s for trial in self._search.trials) < _SHARE_FOR_DOUBTS * self._plan.budget_s
        return may_lose and self._left_s > 2 * took_s + _PAUSE_BETWEEN_ATTEMPTS_S

    def _begin_trial(self, proposal: Proposal, spoilt: Run | None) -> Run:
        before = self._runs[-1].knobs if self._runs else {}
        restarts = (proposal.restart and not spoilt) or (
            (self._plan.restarts_engine or self._plan.starts_once) and not self._server.can_take(proposal.knobs)
        )
        is_broken_off = proposal.traffic == "continues" and (restarts or not self._server.traffic.plan)
        run = self._series.new_run(
            msgspec.convert(_plain(self._warmed_up(proposal.load) if is_broken_off else proposal.load), Load),
            study=self._study,
            number=len(self._runs) + 1,
            knobs=_plain(proposal.knobs),
            why=f"Again, since the last attempt was set aside. {proposal.why}" if spoilt else proposal.why,
            role=proposal.role,
            restarted=restarts,
            start_s=spoilt.start_s if spoilt and not restarts else 0.0,  # The search must know what a start costs.
        )
        changes = {name: value for name, value in run.knobs.items() if before.get(name) != value}
        mark = {"number": run.number, "why": run.why, "restart": run.restarted, "knobs": format_knobs(run.knobs)}
        self._claim.write(run.save)
        self._claim.emit("trial", mark | self._clock() | {"change": format_knobs(changes)})
        return run

    def _warmed_up(self, load: Load) -> Load:
        """For one that was to continue traffic which a fault has ended: an empty server would flatter it."""
        figures = [run.report["e2e_ms"] for run in self._runs if run.report and run.report["e2e_ms"]]
        reply_s, sessions = figures[-1]["max"] / 1000 if figures else 0.0, self._plan.sessions
        return replace(
            load, warmup_s=max(load.warmup_s, reply_s * (1 + sessions.earlier_replies) + sessions.earlier_think_s)
        )

    def _measure(self, run: Run, proposal: Proposal, *, is_repeat: bool) -> Exception | None:
        def on_point(point: Point) -> None:
            self._claim.emit("tick", point | self._clock() | {"trial": run.number})

        began_at = time.monotonic() - run.start_s if is_repeat else self._told_at
        failure = failure_of(
            lambda: self._server.measure(run, proposal, should_stop=self._should_stop, on_point=on_point)
        )
        began_at += self._server.quality.took_s  # The search must not expect that of every start or trial.
        may_doubt = not is_repeat and self._has_room_to_repeat(time.monotonic() - began_at - run.start_s)
        if isinstance(failure, ServerFailed):
            self._server.close()
        elif may_doubt and type(failure) is CannotMeasure and not run.report:  # One bad answer, before any load.
            failure = Disturbed(str(failure))
        elif may_doubt and not failure and run.report and (reason := reason_to_repeat(run.report)):
            failure = Disturbed(reason)
        failure = self._other_server(run) or failure
        is_result = isinstance(failure, CannotMeasure) and not isinstance(failure, Disturbed)
        counts = failure is None or (is_result and not self._is_hopeless(run, failure))
        self._series.end_run(run, failure, counts=counts, took_s=time.monotonic() - began_at)
        self._claim.emit("trial_ended", {"number": run.number, "text": trial_line(run)})
        return failure

    def _other_server(self, run: Run) -> BadInput | None:
        """As when it was replaced during a pause. Of an attached one, only the tuned settings are ours to change."""
        first = next((each for each in self._runs if each.server), run)
        then, now = (dict(each.server or {}) for each in (first, run))
        for server in (then, now):
            settings = server.get("settings", {})
            server["settings"] = {name: settings[name] for name in settings if name not in first.knobs | run.knobs}
        for name in (*_SERVER_IDENTITY, *(() if run.spec.command else ("settings", "context_tokens"))):
            if then.get(name) and now.get(name) and then[name] != now[name]:
                return BadInput(
                    f"This is not the server that the earlier trials measured: its {name.replace('_', ' ')} changed "
                    f"from {then[name]} to {now[name]}. Start a new study, or bring that server back and resume."
                )
        return None

    def _is_hopeless(self, failed: Run, error: Exception) -> bool:
        """A mistake in the setup, or a server that is gone, would fail every other trial too."""
        if isinstance(error, AnswersDiffer):
            return False
        trials, plan = self._search.trials, self._plan
        may_mend = memory_remedy(str(error)).keys() & {dimension.name for dimension in plan.engine_space}
        if not trials:
            died_serving = isinstance(error, ServerFailed) and failed.server is not None
            return not (died_serving or may_mend or (failed.report and failed.report["requests"]["ok"]))
        earlier = (_MAX_FAILURES_FOR_MEMORY if may_mend else _MAX_FAILURES_IN_A_ROW) - 1
        all_failed = sum(trial.failed for trial in trials[-earlier:]) == earlier
        return all_failed and (not plan.restarts_engine or all(trial.failed for trial in trials))

    def _require_something_to_judge(self, run: Run) -> None:
        report = run.report
        if run.state != State.COMPLETED or not report or run.is_glimpse or report["requests"]["ok"] < _ENOUGH_TO_TELL:
            return
        if warns(report, "tpot_unmeasured") and report["within_slo"] is False and report["goodput_rps"] is None:
            [cause, *_] = (each["message"] for each in report["warnings"] if each["code"] == "tpot_unmeasured")
            raise CannotMeasure(cause)
        is_first = all(each is run or each.is_glimpse for each in self._runs)
        if is_first and report["objectives"] and not any(each["count"] for each in report["objectives"]):
            raise BadInput(
                "No request falls under the SLO. Check its output ranges; TPOT needs replies of 2 tokens or more."
            )
        if self._plan.goal == "energy" and not any(each.report and each.report["energy"] for each in self._runs):
            causes = " ".join(each["message"] for each in report["warnings"] if each["code"].startswith("energy"))
            raise CannotMeasure(f"The baseline gave no energy figure to tune for. {causes or 'Give a power URL.'}")

    def _why_not_live(self) -> str:
        problem = next((run.server.get("live_problem") for run in reversed(self._runs) if run.server), "")
        so = "each engine setting takes a restart" if self._plan.restarts_engine else "only the load is tuned"
        return f"No knob can change live here, so {so}. {problem}" if problem else ""

    def _save_standing(self) -> None:
        study, search = self._study, self._search
        findings = find(
            search,
            real_text=study.workload.has_real_text,
            output_changing=study.output_changing,
            qualities={run.number: without_text(run.quality) for run in self._runs if run.quality},
            price_per_hour=study.spec.price_per_hour,
            has_moved=len({(run.spec.url, str(run.spec.launcher)) for run in self._runs}) > 1,
            peak_rps=self._claim.patiently(lambda: measured_peak_rps(study.target)),
        )
        findings["outlook"] = self._outlook
        if why := self._why_not_live():
            findings["warnings"].append(warning("not_live", why))
        baseline, best = (findings[name] and self._runs[findings[name] - 1] for name in ("baseline", "best"))
        own_width = self._runs[0].settings.get("spec_width")
        is_hidden = study.spec.command and own_width and not self._runs[0].launched_knobs.get("spec_width")
        if is_hidden and best and "spec_width" in best.knobs:
            findings["warnings"].append(warning("hidden_drafter", _HIDDEN_DRAFTER.format(best.knobs["spec_width"])))
            findings |= {"needs_a_person": True, "safe_to_automate": False, "flags_measured": False}
        verdict = INCONCLUSIVE if search.verdict() else ""  # Until its end: the next trial may change it.
        standing = {"baseline": baseline, "best": best, "findings": _plain(findings), "verdict": verdict}
        self._claim.save(study, **standing, interruptions=0, simulated=any(run.simulated for run in self._runs))
        figure = best and search.goal.figure(best.report, best.price_per_hour or 1.0)
        self._claim.emit("standing", self._clock() | {"best": figure and figure[0], "trial": findings["best"]})


def _plain(value: object) -> Any:
    """A search works with NumPy's numbers, which cannot be stored or sent."""
    return msgspec.to_builtins(value, enc_hook=lambda number: number.item())


def _with_remedy(error: Exception) -> Exception:
    """For a failure that the study's own knobs could not mend."""
    if not isinstance(error, ServerFailed) or not (remedy := memory_remedy(str(error))):
        return error
    steps = " or ".join(f"{'raise' if way > 0 else 'lower'} {name}" for name, way in remedy.items())
    return ServerFailed(f"The server lacks memory. To mend that, {steps} (--set, or tune it with --knob).\n{error}")
