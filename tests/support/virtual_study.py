"""Drives a search against a simulated engine in virtual time, as the console does against a real one."""

import dataclasses
import math
from collections.abc import Callable
from dataclasses import dataclass
from random import Random

from benchmarks.engines.catalog import VLLM
from benchmarks.engines.knobs import engine_part
from benchmarks.errors import BadInput
from benchmarks.reports.summary import summarise
from benchmarks.slo import parse_slo
from benchmarks.workloads.spec import Load, Workload
from tuner.engine.profiles import EngineSettings, Profile
from tuner.engine.scheduler import Scheduler
from tuner.planning import plan_study
from tuner.searches import SearchSpec, new_search, usual_warmup_s
from tuner.simulator.fleet import Fault, Fleet
from tuner.simulator.scenario import Scenario
from tuner.simulator.simulation import Simulation
from tuner.space import parse_space
from tuner.trials import EarlyStop, Outcome

TRIAL_OVERHEAD_S = 0.3
THINKING_S = 2.0  # For fitting a twin and asking it, charged wherever a search may have done so.


@dataclass(frozen=True, kw_only=True)
class Case:
    name: str
    profile: Profile
    workload: Workload
    slo: str
    knobs: str
    start: str
    crashes: Callable[[EngineSettings], bool] = lambda settings: False
    place_cost_s: float = 0.0  # Added to a step for each of max_num_seqs, used or not.
    noise: float = 0.01  # The spread of the engine's speed from trial to trial.
    drift: float = 0.0  # How much slower it has become after 15 minutes.
    shows_metrics: bool = True
    restart_s: float = 60.0
    scheduler: type[Scheduler] = Scheduler

    def plan(self, seed, *, lessons=None, **request):
        start = VLLM.parse_assignments(self.start.split())
        request = {"space": parse_space(self.knobs.split(), VLLM), "start": start, "length_is_free": True} | request
        warmup_s = usual_warmup_s(request.get("strategy", "auto"))
        return plan_study(
            SearchSpec(**request),
            slo=parse_slo([self.slo]),
            workload=self.workload,
            load=Load(duration_s=30, warmup_s=warmup_s, seed=1000 * seed),
            own_knobs=engine_part(start),
            lessons=lessons,
        )

    def measure(self, knobs, load, *, slowness=1.0, early_stop=None):
        """An outcome with no restart in it, and with no report for a setting that does not start."""
        settings, slo = EngineSettings(**engine_part(knobs)), parse_slo([self.slo])
        profile = dataclasses.replace(
            self.profile, step_s=self.profile.step_s + self.place_cost_s * settings.max_num_seqs
        )
        if self.crashes(settings) or not _starts(profile, settings):
            return Outcome(report=None, start_s=0.0, took_s=0.0)
        fleet = Fleet(faults=(Fault(slowness=slowness),))
        scenario = Scenario(profile=profile, settings=settings, workload=self.workload, load=load, fleet=fleet)
        give_up = early_stop and EarlyStop(early_stop, slo, load).add
        result = _Watched(scenario, give_up, self.scheduler).run()
        report = summarise(result.records, load=load, slo=slo, conditions=result.conditions)
        return Outcome(
            report=report if self.shows_metrics else report | {"server_metrics": None},
            records=result.records,
            start_s=0.0,
            took_s=result.conditions.server_samples[-1]["time_s"],
        )

    def slowness(self, elapsed_s, rng):
        return (1 + self.drift * elapsed_s / 900) * math.exp(rng.gauss(0, self.noise))


class _Watched(Simulation):
    """`give_up` sees the records of each virtual second, as a study's early stop does, and can end the run."""

    def __init__(self, scenario, give_up, new_scheduler):
        super().__init__(scenario, None, new_scheduler)
        self._give_up = give_up

    def _tick(self, _, now_s):
        super()._tick(_, now_s)
        if self._give_up and self._recorder.rows and self._give_up(self._recorder.flush()):
            self._stop()

    def _checkpoint(self):
        if not self._give_up:  # It would take records away from the next tick.
            super()._checkpoint()


def _starts(profile, settings):
    try:
        settings.check(profile)
    except BadInput:
        return False
    return True


def run_study(case, plan, *, stop_after=None, shows_records=True):
    """A search that is shown no records can fit no twin."""
    search, rng = new_search(plan), Random(plan.load.seed)
    while (proposal := search.ask()) and len(search.trials) != stop_after:
        start_s = case.restart_s * proposal.restart
        slowness = case.slowness(plan.budget_s - search.left_s, rng)
        outcome = case.measure(proposal.knobs, proposal.load, slowness=slowness, early_stop=proposal.early_stop)
        may_have_asked = proposal.restart or (plan.has_random_arrivals and proposal.role in ("trial", "confirmation"))
        asked_a_twin = shows_records and search.reads_records and may_have_asked
        took_s = outcome.took_s + start_s + TRIAL_OVERHEAD_S + THINKING_S * asked_a_twin
        if took_s > search.left_s:  # The console stops such a trial at the budget's end, and it counts for nothing.
            break
        records = outcome.records if shows_records else None
        search.tell(dataclasses.replace(outcome, records=records, start_s=start_s, took_s=took_s))
    return search
