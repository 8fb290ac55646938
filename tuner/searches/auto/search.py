"""The course of an `auto` study: the baseline, probes under continuous traffic, and then the trials that decide."""

import dataclasses
import math
from functools import cached_property
from itertools import islice, takewhile
from typing import Any

from msgspec.structs import replace

from benchmarks.units import format_span
from benchmarks.workloads.schedule import shapes
from benchmarks.workloads.spec import Workload
from tuner.plan import DEFAULT_BUDGET_S, StudyPlan
from tuner.searches.auto.closing import Closer
from tuner.searches.auto.exploration import Explorer
from tuner.searches.auto.probes import Timing
from tuner.searches.auto.results import Results
from tuner.searches.auto.setting import Setting
from tuner.searches.auto.standing import Carried, Standing
from tuner.searches.base import Search
from tuner.steps.forecast import MEDIUM, Forecast, Requests
from tuner.steps.sight import Sight, sight_of
from tuner.steps.twin import fit_twin
from tuner.trials import Outcome, Proposal, Trial

_LONGEST_CONNECTION_S = 10.0
_SAMPLED_REQUESTS = 12_000
_SHARES_OF_A_CURVE = (0.1, 0.25, 0.4, 0.55, 0.7, 0.85, 1.0)
# The most that is kept from exploring, of the time after the first start.
_KEPT_SHARE, _KEPT_WITH_NO_PROOF, _KEPT_BESIDE_RESTARTS = 0.75, 0.5, 0.3


class Auto(Search):
    def __init__(self, plan: StudyPlan, workload: Workload | None = None) -> None:
        super().__init__(plan, workload)
        self.seeks_best_load = bool(plan.load_dimension)
        # A twin has no queue in the client, which a limit on requests in flight would make, and knows no watts.
        self.reads_records = self.seeks_best_load and plan.goal != "energy" and not plan.load.max_in_flight
        self._sights: list[Sight] = []
        self._carried = Carried()

    def tell(self, outcome: Outcome) -> None:
        began_s, records, before = self.spent_s + outcome.lost_s + outcome.start_s, outcome.records, self._carried
        super().tell(outcome)
        trial, standing = self.trials[-1], vars(self).pop("_standing", None)
        vars(self).pop("_results", None)
        self._carried = Carried(leader=standing and standing.leader.knobs, between_s=before.between_s)
        if records and not trial.failed:
            between_s = max(0.8 * before.between_s, outcome.measuring_s - float(records["ended_s"].max()))
            self._carried = self._carried._replace(in_flight=int(records.unfinished.sum()), between_s=between_s)
            if self.reads_records and not trial.warns("client_limited"):
                knobs = self.plan.own_knobs | trial.server.get("settings", {}) | trial.knobs
                knobs = {name: value for name, value in knobs.items() if value != -1}  # SGLang's "no limit".
                self._sights += filter(None, [sight_of(trial, records, knobs, at_s=began_s)])

    def restore(self, proposal: Proposal, outcome: Outcome) -> bool:
        self._pending = proposal
        return super().restore(proposal, outcome)

    def next_proposal(self) -> Proposal | None:
        if not self.trials:
            return self._first()
        standing, is_live = self._standing, bool(self.live_limits)
        closing = [*takewhile(lambda trial: trial.proposal.role != "probe", self.trials[:0:-1])]
        if not closing and (probe := Explorer(standing, self._spare_s()).next_probe()):
            return probe
        closer = Closer(standing, finalist := self._finalist(closing))
        if self.load_to_beat and self._results.most_capacity(finalist) < self.load_to_beat:
            self.was_dropped, self.ending = True, "This candidate cannot be the cheapest, so no load was proved for it."
            return closer.one_look()
        again_s = closer.needed_s + self.restart_s
        kept_s = 2 * again_s if is_live and self.left_s > 4 * again_s else 0.0
        if (finalist.served or not finalist.trials) and (trial := closer.next_trial(kept_s)):
            return trial
        explorer = Explorer(standing, self.left_s - again_s + self.restart_s * is_live, is_late=True)
        if probe := explorer.next_probe() or self._as_stock_flags():
            return probe
        self.untried = untried = ", ".join(dict.fromkeys(explorer.left_out))
        left_out = closer.left_out + [f"try other values of {untried}"] * bool(untried)
        left_out = left_out if any(trial.count or trial.failed for trial in self.trials) else ["measure a request"]
        self.ran_out_of_time, self.ending = bool(left_out), "The search is complete."
        if left_out:
            self.ending = f"The budget ran out before it could {' or '.join(left_out)}."
        return None

    def expected_cost_s(self, proposal: Proposal) -> float:
        return 0.0  # Each is made to fit.

    @property
    def outlook(self) -> str:
        if not (self.trials and self.trials[-1].count):
            return ""
        standing, live = self._standing, [each.name for each in self.plan.engine_space if each.name in self.live_limits]
        each_s, what = Timing(standing, standing.pace(standing.leader)).probe_cost_s, "loads"
        if live:
            what = f"settings, with {', '.join(live)} changed live"
        elif self.plan.engine_space and self.plan.restarts_engine:
            each_s, what = self.restart_s + 1.5 * each_s, "settings, with a restart for each"
        count = max(int(self._spare_s() / each_s), 0)
        text = f"In the {format_span(round(self.left_s))} left, it can try about {count} more {what}."
        likely, _ = standing.advice(may_restart=not live, may_extrapolate=True)
        if not (needed_s := Closer(standing, standing.setting(likely)).least_s):
            return text
        fits = "fits in the budget" if needed_s < _KEPT_SHARE * self.left_s else "needs a larger budget"
        return f"{text} Proving a load takes about {format_span(math.ceil(needed_s))} at this speed, which {fits}."

    def best(self) -> Trial | None:
        return self._results.best if self.trials else None

    def baseline(self) -> Trial | None:
        return (self._results.baseline or self.trials[0]) if self.trials else None

    def baseline_at_best_load(self) -> Trial | None:
        return self._results.baseline if self.trials and self.seeks_best_load else None

    def is_confirmed(self, trial: Trial) -> bool:
        return self._results.is_confirmed(trial)

    def capacity(self) -> dict[str, Any] | None:
        return self._results.capacity() if self.trials else None

    def curve(self) -> list[tuple[float, float]]:
        if not ((best := self.best()) and (forecast := self._standing.forecast_of(best.setting))):
            return []
        runs = (forecast.predict(best.setting, share * best.load, MEDIUM) for share in _SHARES_OF_A_CURVE)
        return [(1000 * run.tpot_s, run.rate_rps * forecast.reply_tokens) for run in runs]

    def drift(self) -> dict[str, Any] | None:
        if not (self.trials and (forecast := self._standing.forecast)) or len(forecast.twin.sights) < 3:
            return None
        model, (first, *_, last) = forecast.twin.model, forecast.twin.sights
        change, trials = float(model.drift_per_s * (last.at_s - first.at_s)), [first.trial.number, last.trial.number]
        is_real = abs(change) > 3 * float(model.strays.std())
        return {"trials": trials, "share": math.expm1(change), "exceeds_noise": is_real}

    @cached_property
    def _results(self) -> Results:
        return Results(self._standing)

    @cached_property
    def _standing(self) -> Standing:
        twin, forecast = fit_twin(self._sights, self.plan.slo) if self._sights else None, None
        requests = None if not twin or any(trial.warns("short_replies") for trial in self.trials) else self._requests
        if twin and (requests or any(each.is_done.any() for each in twin.sights)):
            until_s = self.spent_s + min(self.left_s, DEFAULT_BUDGET_S * 2 / 3)
            forecast = Forecast(self.plan, twin, requests, until_s=until_s)
        return Standing(self, forecast, self._carried)

    @cached_property
    def _requests(self) -> Requests | None:
        """None where only the server can tell their lengths."""
        if not self.workload or self.workload.has_real_text:
            return None
        load, count = self.plan.load, math.ceil(_SAMPLED_REQUESTS / self.plan.sessions.turns)
        context_tokens = self._sights[0].trial.server.get("context_tokens") if load.clip_to_context else None
        return Requests.of(islice(shapes(self.workload, load.seed, load.speed), count), context_tokens)

    def _first(self) -> Proposal:
        plan, proposal = self.plan, self.trial_of(self.plan.start, "The baseline.")
        if proposal.load.replays_trace:
            return proposal
        scale_s = min(plan.budget_s, DEFAULT_BUDGET_S)
        enough_s = min(12 / (proposal.load.rate_rps or math.inf), scale_s / 45)
        window_s = max(scale_s / (15 if plan.is_scheduled else 90), enough_s)
        window_s = window_s if plan.length_is_free else min(window_s, plan.load.duration_s or window_s)
        warmup_s = scale_s / 300 + plan.sessions.earlier_think_s * (not self.reads_records)
        load = replace(proposal.load, duration_s=round(window_s, 2), warmup_s=round(warmup_s, 2), requests=None)
        return dataclasses.replace(proposal, load=load, traffic="begins")

    def _spare_s(self) -> float:
        """What is not kept for the trials that decide. Slow replies must not starve the search."""
        closer = Closer(self._standing, self._standing.leader)
        whole_s = self.plan.budget_s + self.plan.added_s - self.trials[0].outcome.start_s
        if self.plan.restarts_engine and self.plan.engine_space and not self.live_limits:
            back_s = self.restart_s * (len(self._standing.settings) > 1)
            return self.left_s - min(closer.needed_s, _KEPT_BESIDE_RESTARTS * whole_s + self.restart_s) - back_s
        share = _KEPT_SHARE if closer.least_s < 1.2 * whole_s else _KEPT_WITH_NO_PROOF
        return self.left_s - min(closer.needed_s, share * whole_s)

    def _finalist(self, closing: list[Trial]) -> Setting:
        """It stays while its trials hold. Otherwise the twin may choose among values that have all served."""
        standing, leader = self._standing, self._standing.leader
        if last := next((standing.setting(each.setting) for each in closing if each.proposal.role != "baseline"), None):
            if not last.failed and (not self.live_limits or any(each.within_slo for each in last.trials[-2:])):
                return last
        elif leader.in_role("confirmation", "proof"):
            return leader
        knobs, _ = standing.advice(may_restart=self.needs_restart(leader.knobs), may_extrapolate=False)
        knobs = standing.settled(knobs)
        live = standing.changed(knobs, {}) if self.needs_restart(knobs) else None
        return standing.setting(live if live is not None and self.is_live(live) else knobs)

    def _as_stock_flags(self) -> Proposal | None:
        """With time left and a start to spare, a winner that was set live is measured as it will be deployed."""
        best, starts = self.best(), sum(trial.proposal.restart for trial in self.trials)
        # A serving target is measured as it runs, so its first trial does not show what a start costs it.
        has_started = self.plan.restarts_engine and (self.plan.budget_is_free or self.restart_s > _LONGEST_CONNECTION_S)
        if not (best and has_started and starts == 1 and self.started_with(best) != best.setting):
            return None
        timing = Timing(self._standing, self._standing.pace(self._standing.setting(best.setting), load=best.load))
        best_s = best.proposal.load.duration_s
        window_s = min(best_s or math.inf, self.left_s - 1.2 * (self.restart_s + timing.cost_s(0)))
        if window_s < (0 if self.plan.replays_trace else min(timing.confirmation_s, best_s or 0)):
            return None
        why = f"Repeats it on a server that was started with these settings as flags. {best.proposal.why}"
        proposal = timing.proposal(best.knobs, why, "confirmation", window_s, restart=True)
        return dataclasses.replace(proposal, load=replace(proposal.load, seed=best.proposal.load.seed))
