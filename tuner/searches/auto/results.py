"""Which trials are a study's answer, and the capacity that they point to."""

import math
from functools import cached_property
from typing import Any

from benchmarks.engines.knobs import Knobs
from benchmarks.reports.objectives import ALPHA, MET, MISSED
from benchmarks.stats.intervals import difference
from benchmarks.stats.quantiles import samples_needed
from tuner.searches.auto.knee import falls_behind
from tuner.searches.auto.setting import Setting, is_sustained
from tuner.searches.auto.standing import WORTH_A_CHANGE, Standing
from tuner.trials import Trial, longest_of_each

_WIDE_LEAD = 1.15
_FEW = samples_needed(0.01, ALPHA / 2)  # For an interval of a p99.
_INTERVAL_DOUBTS = 2.0
_FEWEST_TO_DECIDE = 10  # Requests. The end of a budget can leave a trial one or two.


class Results:
    def __init__(self, standing: Standing) -> None:
        self._standing, self._search, self._plan = standing, standing.search, standing.plan

    def is_confirmed(self, trial: Trial) -> bool:
        is_deciding = trial.proposal.role != "probe" and trial.number > 1 and trial.count >= _FEWEST_TO_DECIDE
        return is_deciding and self._standing.setting(trial.setting).holds(trial)

    @cached_property
    def best(self) -> Trial | None:
        """The user's own settings stand unless they are beaten. So do others, where only they have a proof."""
        sound = [each for each in longest_of_each(self._standing.trials) if self._stands(each)]
        sound = [each for each in sound if each.count >= _FEWEST_TO_DECIDE] or sound
        decided = [each for each in sound if self.is_confirmed(each)]
        roomy = [each for each in sound if self._standing.setting(each.setting).holds(each)]
        best = max(decided or roomy or sound, key=self._worth, default=None)
        proved = [each.setting for each in decided if each.report["verdict"] == MET and self._plan.load_dimension]
        favoured = proved if proved and self._standing.own.knobs not in proved else [self._standing.own.knobs]
        rival = max((each for each in decided if each.setting in favoured), key=self._worth, default=None)
        return best if not (rival and best) or self._beats(best, rival) else rival

    @property
    def baseline(self) -> Trial | None:
        """The user's settings, measured like the winner: at their own best load, or again at the given one."""
        own, best = self._standing.own, self.best
        if best and best.setting == own.knobs and self.is_confirmed(best):
            return best
        again = [each for each in own.in_role("baseline", "confirmation") if each.count]
        if not self._plan.load_dimension:
            return again[-1] if again else None
        return max(filter(own.holds, again), key=self._worth, default=None)

    def capacity(self) -> dict[str, Any] | None:
        """Its trials bound it: it is no less than a load that was `met`, and most likely below one that missed."""
        if not ((best := self.best) and (loads := self._plan.load_dimension) and self.is_confirmed(best)):
            return None
        judged, is_open = self._standing.setting(best.setting).judged, loads.name == "rate"
        met = [each.load if is_open else each.goodput_rps for each in judged if each.report["verdict"] == MET]
        above = (each for each in judged if is_open and each.load > best.load)
        missed = [each.load for each in above if not each.within_slo or falls_behind(each)]
        value, low, high = (self._foreseen(best.setting, each) for each in (0, _INTERVAL_DOUBTS, -_INTERVAL_DOUBTS))
        estimate = max([value or 0.0, best.load, *met]) if is_open else max([value or best.goodput_rps, *met])
        if best.load >= loads.highest or (is_open and high and high >= loads.highest):  # The twin looks no further.
            high = None
        return {
            "value": estimate,
            "interval": [max([low or 0.0, *met]), max(high, estimate) if high else min(missed, default=None)],
            "unit": "sessions/s" if is_open and self._plan.sessions.turns > 1 else "req/s",
            "from_twin": bool(value),
            "baseline_value": estimate
            if best.setting == self._standing.own.knobs
            else self._foreseen(self._standing.own.knobs),
        }

    def most_capacity(self, setting: Setting) -> float:
        """More than it can have, in the unit of `capacity`. Infinite until its limit has been found."""
        loads, foreseen = self._plan.load_dimension, self._foreseen(setting.knobs, -_INTERVAL_DOUBTS)
        if foreseen is not None:
            return _WIDE_LEAD * foreseen
        missed = [each.load for each in setting.judged if each.report["verdict"] == MISSED]
        is_tuned = not self._search.live_limits or len(self._standing.settings) > 2  # Else a knob may mend its misses.
        return _WIDE_LEAD * min(missed) if missed and is_tuned and loads and loads.name == "rate" else math.inf

    def _foreseen(self, knobs: Knobs, doubts: float = 0.0) -> float | None:
        """A twin knows nothing of crashes or of refused requests, so it has no say on a setting that had either."""
        trials = self._standing.setting(knobs).trials
        has_failed = any(each.failed or each.report["requests"]["failed"] > each.count / 100 for each in trials)
        if has_failed or not (forecast := self._standing.forecast_of(knobs)):
            return None
        knee = forecast.safe(knobs, self._standing.knee(knobs).load, doubts=doubts)
        if knee.slo_ratios.max() > 1 and knee.load <= forecast.lowest_load:
            return 0.0  # No load holds.
        return float(knee.rate_rps if forecast.is_closed else knee.load)

    def _worth(self, trial: Trial) -> float:
        """Under a rate that it sustains, a setting serves what it is offered."""
        is_offered = self._plan.goal in ("goodput", "cost") and trial.proposal.load.rate_rps
        return trial.load / trial.dearness if is_offered and self._plan.load_dimension else self._search.merit(trial)

    def _beats(self, winner: Trial, rival: Trial) -> bool:
        if self._plan.goal in ("goodput", "cost") and winner.proposal.load.rate_rps:
            return winner.load / winner.dearness > WORTH_A_CHANGE * rival.load / rival.dearness
        before, after = (self._search.goal.figure(trial.report, trial.dearness) for trial in (rival, winner))
        if not before or not after:
            return False
        change, lead = difference(*before, *after), self._worth(winner) / (self._worth(rival) or 1e-12)
        # A p99 of many requests that has no upper bound is too noisy to win on its lead alone.
        is_few = self._plan.goal != "latency" or min(each.report["requests"]["ok"] for each in (rival, winner)) < _FEW
        if is_few and (math.isinf(change.low) or math.isinf(change.high)):
            return lead > _WIDE_LEAD
        return lead > WORTH_A_CHANGE and (change.exceeds_noise or (bool(self._standing.forecast) and lead > _WIDE_LEAD))

    def _stands(self, trial: Trial) -> bool:
        """Not if its setting crashed, or missed the SLO under no more load in a trial that decides."""
        setting = self._standing.setting(trial.setting)
        missed = (
            each
            for each in setting.in_role("baseline", "confirmation", "proof")
            if each in setting.judged and not each.within_slo
        )
        # A proof's bursts are worse than usual, so its miss refutes only what was measured before it.
        refuting = (each for each in missed if each.proposal.role != "proof" or each.number > trial.number)
        has_crashed = setting.failed and trial.setting != self._standing.own.knobs
        return is_sustained(self._plan, trial) and not (
            has_crashed or _never_filled(trial) or any(each.load <= trial.load for each in refuting)
        )


def _never_filled(trial: Trial) -> bool:
    """The end of a budget can leave a window shorter than a reply, in which the server never felt that load."""
    served_rps, is_open = trial.report["throughput_rps"], trial.proposal.load.rate_rps
    if trial.proposal.role != "confirmation" or not is_open or served_rps is None:
        return False
    return bool(served_rps * trial.report["window"]["span_s"] < trial.count / 2)
