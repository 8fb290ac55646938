"""The course of an `auto` study: the baseline, probes under continuous traffic, and then the trials that decide."""

import dataclasses
import math
from functools import cached_property
from itertools import islice, takewhile
from typing import Any

from msgspec.structs import replace

from benchmarks.reports.objectives import ALPHA, MET
from benchmarks.stats.intervals import difference
from benchmarks.stats.quantiles import samples_needed
from benchmarks.units import format_span
from benchmarks.workloads.schedule import shapes
from benchmarks.workloads.spec import Workload
from tuner.plan import DEFAULT_BUDGET_S, StudyPlan
from tuner.searches.auto.closing import Closer
from tuner.searches.auto.exploration import Explorer
from tuner.steps.forecast import Forecast, Requests
from tuner.searches.auto.probes import PROOF_SHARE, Timing
from tuner.searches.auto.setting import Setting, is_sustained
from tuner.searches.auto.standing import WORTH_A_CHANGE, Standing
from tuner.searches.base import Search
from tuner.steps.sight import Sight, sight_of
from tuner.steps.twin import fit_twin
from tuner.trials import Outcome, Proposal, Trial, longest_of_each

_SAMPLED_REQUESTS = 12_000
_CLOSING_SHARE, _CLOSING_SHARE_OF_RESTARTS = (
    0.75,
    0.3,
)  # The most that is kept from exploring, of the time after the first start.
_WIDE_LEAD = 1.15
_FEW = samples_needed(0.01, ALPHA / 2)  # For an interval of a p99.
_INTERVAL_DOUBTS = 2.0


class Auto(Search):
    def __init__(self, plan: StudyPlan, workload: Workload | None = None) -> None:
        super().__init__(plan, workload)
        # A twin has no queue in the client, which a limit on requests in flight would make, and knows no watts.
        self.reads_records = bool(plan.load_dimension) and plan.goal != "energy" and not plan.load.max_in_flight
        self.seeks_best_load, self._in_flight, self._led = bool(plan.load_dimension), 0, None
        self._sights: list[Sight] = []

    def tell(self, outcome: Outcome) -> None:
        began_s = self.spent_s + outcome.lost_s + outcome.start_s
        super().tell(outcome)
        trial = self.trials[-1]
        self._in_flight = int(outcome.records.unfinished.sum()) if outcome.records else 0
        if self.reads_records and outcome.records and not (trial.failed or trial.warns("client_limited")):
            knobs = self.plan.own_knobs | trial.server.get("settings", {}) | trial.knobs
            self._sights += filter(None, [sight_of(trial, outcome.records, knobs, at_s=began_s)])
        leader = vars(vars(self).pop("_standing", self)).get("leader")
        self._led = leader and leader.knobs

    def restore(self, proposal: Proposal, outcome: Outcome) -> bool:
        self._pending = proposal
        return super().restore(proposal, outcome)

    def next_proposal(self) -> Proposal | None:
        if not self.trials:
            return self._first()
        standing, is_live = self._standing, bool(self.live_limits)
        closing = [*takewhile(lambda trial: trial.proposal.role != "probe" and trial.number > 1, self.trials[::-1])]
        # Knobs that are live are settled first, so that a restart for another knob need not be followed by one back.
        if not closing and (probe := self._explorer(may_restart=not is_live).next_probe()):
            return probe
        finalist = self._finalist(closing)
        closer = Closer(standing, finalist)
        kept_s = closer.needed_s + self.restart_s
        kept_s *= 2 * (is_live and self.left_s > 4 * kept_s)
        if (finalist.served or not finalist.trials) and (trial := closer.next_trial(kept_s)):
            return trial
        explorer = self._explorer(may_restart=True, is_late=True)
        if probe := explorer.next_probe() or self._as_stock_flags(closer):
            return probe
        untried = [f"try {', '.join(dict.fromkeys(explorer.left_out))}"] * bool(explorer.left_out)
        self.ran_out_of_time = bool(left_out := [*closer.left_out, *untried])
        self.ending = (
            f"The budget ran out before it could {' or '.join(left_out)}." if left_out else "The search is complete."
        )
        return None

    def expected_cost_s(self, proposal: Proposal) -> float:
        return 0.0  # Each is made to fit.

    @property
    def outlook(self) -> str:  # type: ignore[override]
        if not self.trials or not self.trials[-1].count:
            return ""
        standing = self._standing
        timing, live = (
            Timing(standing, standing.pace(standing.leader)),
            [each.name for each in self.plan.engine_space if each.name in self.live_limits],
        )
        spare_s = self.left_s - self._kept_s(Closer(standing, standing.leader))
        count = max(
            int(
                spare_s
                / (
                    timing.probe_cost_s
                    if live or not self.plan.restarts_engine
                    else self.restart_s + 2 * timing.probe_cost_s
                )
            ),
            0,
        )
        how = (
            f"settings, with {', '.join(live)} changed live"
            if live
            else "settings, each by a restart"
            if self.plan.engine_space and self.plan.restarts_engine
            else "loads"
        )
        proving = Timing(standing, standing.pace(standing.leader, PROOF_SHARE))
        needed_s = proving.cost_s(proving.proof_s) + timing.cost_s(timing.confirmation_s)
        fits = "fits" if needed_s < _CLOSING_SHARE * self.left_s else "does not fit: it takes a larger budget"
        return (
            f"The {format_span(round(self.left_s))} left can try up to {count} more {how}. "
            + f"A proof takes about {format_span(math.ceil(needed_s))} at this speed, which {fits}."
        )

    def best(self) -> Trial | None:
        standing = self._standing if self.trials else None
        if not standing:
            return None
        sound = [
            each
            for each in longest_of_each(self.trials)
            if is_sustained(self.plan, each) and not self._is_refuted(each)
        ]
        decided = [each for each in sound if self.is_confirmed(each)]
        best = max(
            decided or sound,
            key=lambda each: (standing.setting(each.setting).holds(each), self._worth(each)),
            default=None,
        )
        own = max((each for each in decided if each.setting == standing.own.knobs), key=self._worth, default=None)
        if not (own and best) or self._beats(best, own):
            return best
        is_proved = [
            any(each.report["verdict"] == MET for each in decided if each.setting == its.setting) for its in (best, own)
        ]
        return best if self.plan.load_dimension and is_proved == [True, False] and not self._beats(own, best) else own

    def baseline(self) -> Trial | None:
        return self.baseline_at_best_load() or self._again() or super().baseline()

    def baseline_at_best_load(self) -> Trial | None:
        if not (self.plan.load_dimension and (best := self.best())):
            return None
        own = self._standing.own
        held = [each for each in own.in_role("baseline", "confirmation") if own.holds(each)]
        return (
            best if best.setting == own.knobs and self.is_confirmed(best) else max(held, key=self._worth, default=None)
        )

    def is_confirmed(self, trial: Trial) -> bool:
        return (
            trial.proposal.role != "probe" and trial.number > 1 and self._standing.setting(trial.setting).holds(trial)
        )

    def capacity(self) -> dict[str, Any] | None:
        best, loads = self.best(), self.plan.load_dimension
        if not (best and loads and self.is_confirmed(best)):
            return None
        standing, is_open = self._standing, loads.name == "rate"
        setting, forecast = standing.setting(best.setting), standing.forecast

        def foreseen(knobs: dict[str, Any], doubts: float = 0.0) -> float | None:
            knee = (
                forecast.safe(knobs, standing.knee(knobs).load, doubts=doubts)
                if forecast and standing.forecast_of(knobs)
                else None
            )
            return knee and (knee.load if is_open else knee.rate_rps)

        # Its trials bound it: it is no less than a load that was met, and most likely below one that missed.
        least = max((self._worth(each) for each in setting.judged if each.report["verdict"] == MET), default=0.0)
        missed = [each.load for each in setting.judged if is_open and each.load > best.load and not each.within_slo]
        value, low, high = (foreseen(best.setting, doubts) for doubts in (0, _INTERVAL_DOUBTS, -_INTERVAL_DOUBTS))
        measured = best.load if is_open else best.goodput_rps
        return {
            "value": max(value or measured, least),
            "interval": [max(low or 0.0, least), max(high, least) if high else min(missed, default=None)],
            "unit": "sessions/s" if is_open and self.plan.sessions.turns > 1 else "req/s",
            "from_twin": bool(value),
            "baseline_value": value if best.setting == standing.own.knobs else foreseen(standing.own.knobs),
        }

    def drift(self) -> dict[str, Any] | None:
        if not (self.trials and (forecast := self._standing.forecast)) or len(sights := forecast.twin.sights) < 3:
            return None
        change, strays = (
            forecast.twin.model.drift_per_s * (sights[-1].at_s - sights[0].at_s),
            forecast.twin.model.strays,
        )
        trials = [sights[0].trial.number, sights[-1].trial.number]
        return {"trials": trials, "share": math.expm1(change), "exceeds_noise": bool(abs(change) > 3 * strays.std())}

    @cached_property
    def _standing(self) -> Standing:
        twin = fit_twin(self._sights, self.plan.slo) if self._sights else None
        is_known = not any(trial.warns("short_replies") for trial in self.trials)
        requests = self._requests if twin and is_known else None
        if not twin or not (requests or any(each.is_done.any() for each in twin.sights)):
            return Standing(self, None, self._in_flight, self._led)
        until_s = self.spent_s + min(self.left_s, DEFAULT_BUDGET_S / 3)
        return Standing(self, Forecast(self.plan, twin, requests, until_s=until_s), self._in_flight, self._led)

    @cached_property
    def _requests(self) -> Requests | None:
        """None where only the server can tell their lengths."""
        if not self.workload or self.workload.has_real_text:
            return None
        firsts = islice(
            shapes(self.workload, self.plan.load.seed, self.plan.load.speed),
            int(_SAMPLED_REQUESTS / self.plan.sessions.turns) + 1,
        )
        return Requests.of(
            firsts, self.trials[0].server.get("context_tokens") if self.plan.load.clip_to_context else None
        )

    def _first(self) -> Proposal:
        plan, proposal = self.plan, self.trial_of(self.plan.start, "The baseline.")
        if proposal.load.replays_trace:
            return proposal
        scale_s = min(plan.budget_s, DEFAULT_BUDGET_S)
        window_s = max(
            scale_s / (15 if plan.is_scheduled else 90), min(12 / (proposal.load.rate_rps or math.inf), scale_s / 45)
        )
        window_s = window_s if plan.length_is_free else min(window_s, plan.load.duration_s or window_s)
        warmup_s = min(scale_s / 300, 3) + plan.sessions.earlier_think_s * (not self.reads_records)
        load = replace(proposal.load, duration_s=round(window_s, 2), warmup_s=round(warmup_s, 2), requests=None)
        return dataclasses.replace(proposal, load=load, traffic="begins")

    def _kept_s(self, closer: Closer) -> float:
        """From exploring, for the trials that decide. Slow replies must not starve the search."""
        whole_s = self.plan.budget_s + self.plan.added_s - self.trials[0].outcome.start_s
        if self.live_limits or not (self.plan.restarts_engine and self.plan.engine_space):
            return min(closer.needed_s, _CLOSING_SHARE * whole_s)
        return min(closer.needed_s, _CLOSING_SHARE_OF_RESTARTS * whole_s + self.restart_s) + self.restart_s * (
            len(self._standing.settings) > 1
        )

    def _explorer(self, *, may_restart: bool, is_late: bool = False) -> Explorer:
        closer = Closer(self._standing, self._standing.leader)
        spare_s = self.left_s - (
            closer.needed_s + self.restart_s * (not self.live_limits) if is_late else self._kept_s(closer)
        )
        return Explorer(
            self._standing,
            spare_s=spare_s,
            idle_s=0 if is_late else self.left_s - 1.15 * closer.needed_s,
            may_restart=may_restart,
        )

    def _finalist(self, closing: list[Trial]) -> Setting:
        """It stays while its trials hold. Otherwise the twin may choose among values that have all served."""
        standing = self._standing
        decisive = [each for each in closing if each.proposal.role != "baseline"]
        last = standing.setting(decisive[0].setting) if decisive else None
        if (
            last
            and not last.failed
            and (not self.live_limits or any(each.within_slo for each in last.trials[::-1][:2]))
        ):
            return last
        leader = standing.leader
        if leader.in_role("confirmation", "proof") and not decisive:
            return leader
        knobs, _ = standing.advice(may_restart=self.needs_restart(leader.knobs), may_extrapolate=False)
        return standing.setting(standing.settled(knobs))

    def _as_stock_flags(self, closer: Closer) -> Proposal | None:
        """With time left and a start to spare, a winner that was set live is measured as it will be deployed."""
        best, starts = self.best(), sum(trial.proposal.restart for trial in self.trials)
        if not (best and self.plan.restarts_engine and starts == 1 and self.started_with(best) != best.setting):
            return None
        timing = Timing(self._standing, self._standing.pace(self._standing.setting(best.setting)))
        window_s = min(best.proposal.load.duration_s or 1, self.left_s - 1.2 * self.restart_s - 1.2 * timing.cost_s(0))
        if window_s < timing.confirmation_s:
            return None
        proposal = timing.proposal(
            best.knobs,
            f"Again, on a server started with these as stock flags. {best.proposal.why}",
            "confirmation",
            window_s,
        )
        load = replace(
            proposal.load, warmup_s=round(timing.warmup_s(0, restarts=True), 2), seed=best.proposal.load.seed
        )
        return dataclasses.replace(proposal, restart=True, load=load, traffic="begins")

    def _again(self) -> Trial | None:
        """At a given load, the baseline's measurement that was made like the winner's."""
        again = (
            [each for each in self._standing.own.in_role("baseline", "confirmation") if each.count]
            if self.trials
            else []
        )
        return again[-1] if again and not self.plan.load_dimension else None

    def _worth(self, trial: Trial) -> float:
        """Under a rate that it sustains, a setting serves what it is offered."""
        is_offered = self.plan.goal in ("goodput", "cost") and self.plan.load_dimension and trial.proposal.load.rate_rps
        return trial.load if is_offered else self.merit(trial)

    def _beats(self, winner: Trial, baseline: Trial) -> bool:
        if self.plan.goal in ("goodput", "cost") and winner.proposal.load.rate_rps:
            return winner.load > WORTH_A_CHANGE * baseline.load
        before, after = (self.goal.figure(trial.report, 1.0) for trial in (baseline, winner))
        if not before or not after:
            return False
        change, lead = difference(*before, *after), self.merit(winner) / (self.merit(baseline) or 1e-12)
        is_open = math.isinf(change.low) or math.isinf(change.high)
        # A p99 of many requests that has no upper bound is too noisy to win on its lead alone.
        if is_open and (
            self.plan.goal != "latency" or min(each.report["requests"]["ok"] for each in (baseline, winner)) < _FEW
        ):
            return lead > _WIDE_LEAD
        return lead > WORTH_A_CHANGE and (change.exceeds_noise or (bool(self._standing.forecast) and lead > _WIDE_LEAD))

    def _is_refuted(self, trial: Trial) -> bool:
        """Its setting crashed, or missed the SLO in a trial that decides, under no more load."""
        setting = self._standing.setting(trial.setting)
        missed = (
            each for each in setting.judged if each.proposal.role != "probe" and each.number > 1 and not each.within_slo
        )
        # A proof's bursts are worse than usual, so its miss refutes only what was measured before it.
        refuting = (each for each in missed if each.proposal.role != "proof" or each.number > trial.number)
        return (setting.failed and trial.setting != self._standing.own.knobs) or any(
            each.load <= trial.load for each in refuting
        )
