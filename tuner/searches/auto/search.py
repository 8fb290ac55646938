"""The course of an `auto` study: baseline, exploration, confirmation, and the baseline again."""

from benchmarks.engines.knobs import engine_part
from benchmarks.reports.objectives import MET
from tuner.searches.auto.adviser import Advisers
from tuner.searches.auto.confirmation import Confirmer, beats, is_sustained, passes
from tuner.searches.auto.exploration import Explorer
from tuner.searches.auto.probes import FEWEST_REQUESTS, MOST_REPEATS, Prober
from tuner.searches.auto.setting import Setting
from tuner.searches.base import Proposals, Search
from tuner.trials import Trial, longest_of_each

_SHORTEST_LIFE_S = 0.5  # A server that failed sooner than this after its start never got to serve.


class Auto(Search):
    def propose(self) -> Proposals:
        own = self._own = Setting(self.plan, engine_part(self.plan.start))
        self._settings, self._settled = [own], 1 + MOST_REPEATS
        prober = self._prober = Prober(self)
        self._advisers = Advisers(self, self._settings)
        explorer = Explorer(self, self._settings, prober, self._advisers)
        confirmer = self._confirmer = Confirmer(self, own, prober, self._advisers)

        first = yield from prober.measure(own, self.plan.start, "The baseline.", "baseline", prober.durations.probe_s)
        self._settled = first.number  # Trials up to here are the first measurement of the baseline.
        yield from self._probe_a_usable_load()
        yield from prober.find_knee(own, rival=None)
        yield from explorer.explore()
        if finalist := explorer.finalist():
            yield from confirmer.confirm(finalist)
        if not confirmer.confirmed and (runner_up := explorer.runner_up(finalist)):
            yield from confirmer.confirm(runner_up)
        if own.served and not own.failed and not first.failed:
            yield from confirmer.measure_baseline_again(first)
        self.ending = "The search is complete."
        if untried := explorer.untried_knobs():
            self.ending += f" It left {', '.join(untried)} untried, for lack of time or promise."

    @property
    def reads_records(self) -> bool:
        return self._advisers.is_needed

    def baseline(self) -> Trial | None:
        """Its longest measurement, which is the one made in the same way as the winner's."""
        measured = [trial for trial in self._own.served if self._is_baseline(trial)]
        return max(measured, key=lambda trial: trial.proposal.load.duration_s or 0, default=super().baseline())

    def best(self) -> Trial | None:
        baseline = self.baseline()
        if confirmed := self._confirmer.confirmed:
            return baseline if baseline and self._stands(baseline, confirmed) else confirmed
        candidates = [
            trial
            for trial in longest_of_each(self.trials)
            if is_sustained(self.plan, trial) and not self._is_refuted(trial)
        ]
        return max(
            [trial for trial in candidates if passes(self.plan, trial)] or candidates, key=self.merit, default=None
        )

    def baseline_at_best_load(self) -> Trial | None:
        if (confirmed := self._confirmer.confirmed) and confirmed.setting == self._own.knobs:
            return self.best()
        measured = longest_of_each(self._own.served) if self._own.curve else []
        passing = [trial for trial in measured if is_sustained(self.plan, trial) and trial.count >= 2 * FEWEST_REQUESTS]
        if self.plan.has_random_arrivals and not any(trial.proposal.role == "trial" for trial in passing):
            return None  # Only the given rate was tried under the arrivals that count.
        return max(passing, key=self.merit, default=None)

    def is_confirmed(self, trial: Trial) -> bool:
        return trial is self._confirmer.confirmed or (trial is self.baseline() and trial.number > self._settled)

    def _probe_a_usable_load(self) -> Proposals:
        """Where the baseline's load taught nothing, another load has to."""
        loads, first = self.plan.load_dimension, self.trials[-1]
        if loads and not first.failed and not first.count:
            load = loads.at_most(self._own.load_of(first) * (8 if loads.name == "rate" else 1 / 8))
            why = "No request was due under the baseline's load, so one at which some will be."
            yield from self._prober.measure(self._own, self._own.at(load), why, "probe", self._prober.durations.probe_s)
        elif loads and first.failed and first.outcome.took_s > first.outcome.start_s + _SHORTEST_LIFE_S:
            self._own.failed, load = False, loads.at_most(self._own.load_of(first) / 2)
            why = "The server died under the baseline's load, so half of that."
            yield from self._prober.measure(self._own, self._own.at(load), why, "probe", self._prober.durations.probe_s)

    def _stands(self, baseline: Trial, confirmed: Trial) -> bool:
        """One trial of random arrivals may meet no burst. Short of proof, it lifts no rate that all the others set."""
        load_of = self._own.load_of
        is_lowered = confirmed.setting == baseline.setting and load_of(confirmed) < load_of(baseline)
        if self.plan.has_random_arrivals and is_lowered and baseline.report["verdict"] != MET:
            return False
        return passes(self.plan, baseline) and not beats(self.plan, confirmed, baseline)

    def _is_baseline(self, trial: Trial) -> bool:
        return trial.knobs == self.plan.start and trial.proposal.load.arrivals == self.plan.load.arrivals

    def _is_refuted(self, trial: Trial) -> bool:
        """Its setting later crashed, or missed the SLO under no more load."""
        setting = next(each for each in self._settings if each.knobs == trial.setting)
        judged = (each for each in self._confirmer.rejected if not each.is_unjudged)
        missed = (each for each in judged if each.setting == trial.setting and not each.within_slo)
        crashed = setting.failed and setting is not self._own
        return crashed or any(setting.load_of(each) <= setting.load_of(trial) for each in missed)
