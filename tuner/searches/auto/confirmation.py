"""When a trial is good enough to recommend, and the fresh measurements of a finalist and the baseline that show it."""

import math

from benchmarks.engines.knobs import Knobs
from benchmarks.reports.objectives import ALPHA
from benchmarks.stats.intervals import difference
from benchmarks.stats.quantiles import samples_needed
from tuner.goals import GOALS
from tuner.plan import StudyPlan
from tuner.searches.auto.adviser import Advisers
from tuner.searches.auto.knee import falls_behind
from tuner.searches.auto.probes import Prober
from tuner.searches.auto.setting import Setting
from tuner.searches.base import Proposals, Search
from tuner.trials import Trial

_WORTH_A_CHANGE = 1.015
_ACCEPTED_SLO_RATIO = 0.97
_ACCEPTED_ON_FEW = 0.88
_MANY_REQUESTS = 1000
_WIDE_LEAD = 1.15
_FEW = samples_needed(0.01, ALPHA / 2)  # For an interval of a p99.

_MOST_CONFIRMATIONS = 4
_ENOUGH_TO_BEAR_OUT_A_TWIN = 300  # Requests.


def is_sustained(plan: StudyPlan, trial: Trial) -> bool:
    """Within the SLO under the arrivals that were asked for, with no backlog building up."""
    load = trial.proposal.load
    return trial.within_slo and load.arrivals == plan.load.arrivals and not (load.rate_rps and falls_behind(trial))


def passes(plan: StudyPlan, trial: Trial) -> bool:
    """Sustained, with headroom. Under random arrivals most of that is in the chosen rate, given enough requests."""
    accepted = _ACCEPTED_SLO_RATIO
    if plan.has_random_arrivals:
        arrivals = trial.count / plan.sessions.turns  # A session's turns share their luck.
        accepted = 1.0 if arrivals >= _MANY_REQUESTS else _ACCEPTED_ON_FEW
    return is_sustained(plan, trial) and trial.slo_ratio <= accepted


def lead_needed(*, rival_lacks_knee: bool, tames_bursts: bool) -> float:
    """For a setting to take the lead on its evenly paced probes. Those flatter it, and hide what a burst would do."""
    return _WORTH_A_CHANGE * (1.06 if rival_lacks_knee else 1) * (0.92 if tames_bursts else 1)


def beats(plan: StudyPlan, winner: Trial, baseline: Trial) -> bool:
    winner_rps, baseline_rps = winner.proposal.load.rate_rps, baseline.proposal.load.rate_rps
    if plan.goal in ("goodput", "cost") and winner_rps and baseline_rps:  # Both serve what they are offered.
        return winner_rps > _WORTH_A_CHANGE * baseline_rps
    goal = GOALS[plan.goal]
    before, after = (goal.figure(trial.report, 1.0) for trial in (baseline, winner))
    if not before or not after:
        return False
    change, lead = difference(*before, *after), goal.merit(winner.report) / (goal.merit(baseline.report) or 1e-12)
    is_open = math.isinf(change.low) or math.isinf(change.high)
    # A p99 of many requests that has no upper bound is too noisy to win on its lead alone.
    if is_open and (plan.goal != "latency" or min(each.report["requests"]["ok"] for each in (baseline, winner)) < _FEW):
        return lead > _WIDE_LEAD
    return change.exceeds_noise and lead > _WORTH_A_CHANGE


class Confirmer:
    """`own` is the baseline's setting."""

    def __init__(self, search: Search, own: Setting, prober: Prober, advisers: Advisers) -> None:
        self._search, self._plan, self._prober, self._advisers = search, search.plan, prober, advisers
        self._own = own
        self.confirmed: Trial | None = None
        self.rejected: list[Trial] = []

    def confirm(self, setting: Setting) -> Proposals:
        """Each attempt has its load fixed beforehand and requests of its own, so no probe's luck carries over."""
        if setting.lacks_even_knee and not self._advisers.for_rate(setting):
            yield from self._prober.find_even_knee(setting)
        kept_s = self._search.restart_s * (setting is not self._own) + self._prober.durations.baseline_again_s
        longest_s = self._prober.durations.long_trial_s(self._spare_s(setting) - kept_s)
        shares = (0.4, 0.3) if self._plan.has_random_arrivals else (0.22, 0.3)
        for share in shares if setting.curve else ():
            duration_s = min(share * (self._spare_s(setting) - kept_s) - self._prober.durations.cost_s(0), longest_s)
            if not setting.failed and duration_s >= self._prober.durations.probe_s:
                why = "A closer look at the best setting's knee, on fresh requests."
                knobs = self._with_safe_load(setting, to_learn=True)[0]
                yield from self._prober.measure(setting, knobs, why, "trial", duration_s)
        why = "Confirming the best setting, with headroom, on fresh requests."
        for attempt in range(_MOST_CONFIRMATIONS):
            spare_s = self._spare_s(setting) - 1.5 * self._prober.durations.cost_s(0)
            duration_s = min(longest_s, max(spare_s - kept_s, spare_s / 2))
            if setting.failed or duration_s < self._prober.durations.shortest_probe_s:
                return
            knobs, is_from_twin = self._with_safe_load(setting)
            if any(each.knobs == knobs for each in self.rejected):
                return
            why += " Its rate was found on a twin that reproduces its trials." * is_from_twin
            trial = yield from self._prober.measure(setting, knobs, why, "confirmation", duration_s)
            loads = self._plan.load_dimension
            cannot_back_off = not loads or setting.load_of(trial) <= loads.lowest
            # A twin has shown the headroom that one trial cannot.
            needs_no_more = cannot_back_off or (is_from_twin and trial.count >= _ENOUGH_TO_BEAR_OUT_A_TWIN)
            if passes(self._plan, trial) or (needs_no_more and is_sustained(self._plan, trial)):
                self.confirmed = trial
                return
            self.rejected.append(trial)
            setting.ceiling = min(setting.ceiling, setting.load_of(trial) * (0.96 - 0.04 * attempt))
            why = f"Trial {trial.number} did not hold with headroom, so confirming at a lower load."

    def measure_baseline_again(self, first: Trial) -> Proposals:
        """`first` is its first measurement."""
        own, winner = self._own, self.confirmed
        like_winner_s = (winner and winner.proposal.load.duration_s) or self._prober.durations.confirmation_s
        # An overloaded baseline takes long to drain, and the longer the more it was given.
        expected_s = self._prober.durations.cost_s(first.proposal.load.duration_s or 0)
        overrun = max(first.outcome.measuring_s / expected_s, 1)
        if not (winner and winner.knobs == self._plan.start):
            duration_s = min(like_winner_s, self._room_s(own) / overrun)
            if duration_s >= self._prober.durations.shortest_probe_s:
                why = "The baseline again, measured like the winner, which also shows any drift."
                yield from self._prober.measure(own, self._plan.start, why, "baseline", duration_s)
        if winner and winner.setting != own.knobs and not own.failed and not self._search.needs_restart(own.knobs):
            duration_s = min(like_winner_s, self._room_s(own))
            if own.curve and duration_s >= self._prober.durations.probe_s:
                why = "The baseline's settings at their own best load, to tell the engine's gain from the load's."
                yield from self._prober.measure(own, self._with_safe_load(own)[0], why, "trial", duration_s)

    def _with_safe_load(self, setting: Setting, *, to_learn: bool = False) -> tuple[Knobs, bool]:
        """Its knobs at a load with headroom, and whether a twin found that load."""
        if not (self._plan.load_dimension and (adviser := self._advisers.for_rate(setting))):
            return setting.at(setting.safe_load(self._prober.reply_tokens)), False
        rate_rps = min(adviser.safe_rate_rps(setting, to_learn=to_learn), setting.highest_rate_rps())
        return setting.at(self._plan.load_dimension.at_most(rate_rps)), True

    def _spare_s(self, setting: Setting) -> float:
        return self._search.left_s - self._search.restart_s * self._search.needs_restart(setting.knobs)

    def _room_s(self, setting: Setting) -> float:
        """The longest window that still ends safely inside the budget."""
        return (
            self._spare_s(setting)
            - 1.3 * self._prober.durations.cost_s(0)
            - self._plan.load.warmup_s
            - 0.01 * self._plan.budget_s
        )
