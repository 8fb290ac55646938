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
from tests.support.virtual_server import VirtualServer
from tuner.engine.profiles import EngineSettings, Profile
from tuner.engine.scheduler import Scheduler
from tuner.planning import plan_study
from tuner.searches import AUTO, SearchSpec, new_search, usual_warmup_s
from tuner.space import parse_space
from tuner.trials import EarlyStop, Outcome

TRIAL_OVERHEAD_S = 0.3
THINKING_S = 1.5  # Charged to each trial of `auto`, for fitting a twin and asking it.
_WANDERS_FOR_S = 60


@dataclass(frozen=True, kw_only=True)
class Case:
    name: str
    profile: Profile
    workload: Workload
    slo: str
    knobs: str
    start: str
    defaults: EngineSettings = dataclasses.field(default_factory=EngineSettings)
    crashes: Callable[[EngineSettings], bool] = lambda settings: False
    place_cost_s: float = 0.0  # Added to a step for each of max_num_seqs, used or not.
    noise: float = 0.01  # The spread of the engine's speed from trial to trial.
    wander: float = 0.0  # And from minute to minute.
    drift: float = 0.0  # How much slower it has become after 15 minutes.
    shows_metrics: bool = True
    is_live: bool = False
    restart_s: float = 60.0
    scheduler: Callable[..., Scheduler] = Scheduler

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

    def settings(self, knobs):
        """As vLLM, it lowers a default number of sequences to fit a given token budget."""
        settings = dataclasses.replace(self.defaults, **engine_part(knobs))
        fitting = min(settings.max_num_seqs, settings.max_num_batched_tokens)
        return settings if "max_num_seqs" in knobs else dataclasses.replace(settings, max_num_seqs=fitting)

    def started(self, knobs, slowness_at):
        """None for a setting that does not start."""
        settings = self.settings(knobs)
        step_s = self.profile.step_s + self.place_cost_s * settings.max_num_seqs
        try:
            scheduler = self.scheduler(dataclasses.replace(self.profile, step_s=step_s), settings)
        except BadInput:
            return None
        return None if self.crashes(settings) else VirtualServer(scheduler, self.workload, slowness_at)

    def measure(self, knobs, load, *, server=None, slowness=1.0, early_stop=None, **manner):
        """An outcome with no restart in it, and with no report for a setting that does not start."""
        if not (server := server or self.started(knobs, self.wandering(load.seed, slowness))):
            return Outcome(report=None, start_s=0.0, took_s=0.0)
        slo, began_s = parse_slo([self.slo]), server.now_s
        records, conditions = server.play(load, give_up=early_stop and EarlyStop(early_stop, slo, load).add, **manner)
        report = summarise(records, load=load, slo=slo, conditions=conditions)
        return Outcome(
            report=report if self.shows_metrics else report | {"server_metrics": None},
            records=records,
            start_s=0.0,
            took_s=server.now_s - began_s,
        )

    def slowness(self, elapsed_s, rng):
        return (1 + self.drift * elapsed_s / 900) * math.exp(rng.gauss(0, self.noise))

    def wandering(self, seed, slowness=1.0):
        """The slowness at each time, as an autoregressive series."""
        rng = Random(f"wander {seed}")
        last = [0.0, rng.gauss(0, self.wander)]

        def at(time_s):
            kept = math.exp((last[0] - time_s) / _WANDERS_FOR_S)
            last[:] = time_s, kept * last[1] + rng.gauss(0, self.wander * math.sqrt(1 - kept**2))
            return slowness * math.exp(last[1])

        return at


def run_study(case, plan, *, stop_after=None, shows_records=True, search=None):
    """A search that is shown no records can fit no twin."""
    search, rng = search or new_search(plan, case.workload), Random(plan.load.seed)
    server = started = None
    while len(search.trials) != stop_after and (proposal := search.ask()):
        elapsed_s, start_s = plan.budget_s + plan.added_s - search.left_s, case.restart_s * proposal.restart
        before_s = TRIAL_OVERHEAD_S + THINKING_S * (shows_records and plan.strategy == AUTO and bool(search.trials))
        if proposal.restart or not started:
            started, wandering = case.settings(proposal.knobs), case.wandering(proposal.load.seed)
            server, limits = case.started(proposal.knobs, wandering), _live_limits(case, started)
        outcome = Outcome(report=None, start_s=0.0, took_s=0.0)
        if server:
            server.wait(before_s)
            settings = _retuned(server, started, limits, proposal)
            luck, at_0_s = math.exp(rng.gauss(0, case.noise)), elapsed_s + start_s + before_s - server.now_s
            server.slowness_at = lambda time_s: luck * wandering(time_s) * (1 + case.drift * (at_0_s + time_s) / 900)  # noqa: B023
            manner = {name: getattr(proposal, name) for name in ("early_stop", "traffic", "is_glimpse")}
            outcome = case.measure(proposal.knobs, proposal.load, server=server, **manner)
            known = {name: getattr(settings, name) for name in (*limits, *(engine_part(proposal.knobs)))}
            if outcome.report:
                outcome.report["server"] = {"settings": known, "live_limits": limits}
        if (took_s := before_s + start_s + outcome.took_s) > search.left_s:  # The console stops it, and it is lost.
            break
        records = outcome.records if shows_records else None
        search.tell(dataclasses.replace(outcome, records=records, start_s=start_s, took_s=took_s))
    return search


def _live_limits(case, started):
    """Knobs only go down from their values at the start."""
    lowest = {"max_num_seqs": 1, "max_num_batched_tokens": 1} | ({"spec_width": 0} if started.spec_width else {})
    return {name: (low, getattr(started, name)) for name, low in lowest.items() if case.is_live}


def _retuned(server, started, limits, proposal):
    changes = {name: value for name, value in engine_part(proposal.knobs).items() if value != getattr(started, name)}
    assert all(name in limits and limits[name][0] <= value <= limits[name][1] for name, value in changes.items())
    settings = dataclasses.replace(started, **changes)
    if limits:
        server.scheduler.retune(settings)
    return settings
