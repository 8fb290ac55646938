"""Drives a search against a simulated engine in virtual time, as the console does against a real one."""

import dataclasses
import math
from collections.abc import Callable
from dataclasses import dataclass
from random import Random

from benchmarks.engines.knobs import engine_part
from benchmarks.engines.vllm import VLLM
from benchmarks.errors import BadInput
from benchmarks.reports.summary import summarise
from benchmarks.slo import parse_slo
from benchmarks.workloads.spec import Load, Workload
from tuner.early_stop import LossWatch
from tuner.engine.profiles import EngineSettings, Profile
from tuner.engine.scheduler import Scheduler
from tuner.engine.simulation import Simulation
from tuner.planning import StudyRequest, plan_study, usual_warmup_s
from tuner.searches import new_search
from tuner.space import parse_space
from tuner.trials import Outcome

TRIAL_OVERHEAD_S = 0.3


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

    def plan(self, seed, *, lessons=None, **request):
        start = VLLM.parse_assignments(self.start.split())
        request = {"space": parse_space(self.knobs.split(), VLLM), "start": start, "length_is_free": True} | request
        warmup_s = usual_warmup_s(request.get("strategy", "auto"))
        return plan_study(
            StudyRequest(**request),
            slo=parse_slo([self.slo]),
            workload=self.workload,
            load=Load(duration_s=30, warmup_s=warmup_s, seed=1000 * seed),
            own_knobs=engine_part(start),
            lessons=lessons,
        )

    def measure(self, knobs, load, *, slowness=1.0, loss_rule=None):
        """The report and the seconds taken; None for a setting that does not start."""
        settings, slo = EngineSettings(**engine_part(knobs)), parse_slo([self.slo])
        profile = dataclasses.replace(
            self.profile, step_s=self.profile.step_s + self.place_cost_s * settings.max_num_seqs
        )
        try:
            scheduler = Scheduler(profile, settings, seed=load.seed)
        except BadInput:
            return None, 0.0
        if self.crashes(settings):
            return None, 0.0
        give_up = loss_rule and LossWatch(loss_rule, slo, load).add
        simulation = Simulation(scheduler, self.workload, load, slowness=slowness, give_up=give_up)
        records, conditions = simulation.run()
        report = summarise(records, load=load, slo=slo, conditions=conditions)
        return report if self.shows_metrics else report | {"server_metrics": None}, simulation.now_s

    def slowness(self, elapsed_s, rng):
        return (1 + self.drift * elapsed_s / 900) * math.exp(rng.gauss(0, self.noise))


def run_study(case, plan, *, stop_after=None):
    search, rng = new_search(plan), Random(plan.load.seed)
    while (proposal := search.ask()) and len(search.trials) != stop_after:
        start_s = case.restart_s * proposal.restart
        slowness = case.slowness(plan.budget_s - search.left_s, rng)
        report, took_s = case.measure(proposal.knobs, proposal.load, slowness=slowness, loss_rule=proposal.loss_rule)
        took_s += start_s + TRIAL_OVERHEAD_S
        if took_s > search.left_s:  # The console stops such a trial at the budget's end, and it counts for nothing.
            break
        search.tell(Outcome(report=report, start_s=start_s, took_s=took_s))
    return search
