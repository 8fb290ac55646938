"""The trials that decide, each on fresh requests at a load fixed beforehand: proof, confirmation and the baseline."""

import math
from dataclasses import replace
from functools import cache

from benchmarks.reports.objectives import MET
from tuner.searches.auto.probes import PROOF_SHARE, Timing
from tuner.searches.auto.seeds import rehearsed, with_bad_bursts, with_usual_luck
from tuner.searches.auto.setting import FROM_THE_MODEL, Setting
from tuner.searches.auto.standing import Standing
from tuner.steps.forecast import FINE, LONG, MEDIUM, Size
from tuner.trials import Proposal, Role, Trial

_MOST_ATTEMPTS = 4
_WORTH_ANOTHER, _ROOMY = 1.025, 0.9  # Times the load that has been confirmed, and the SLO ratio that it had.
_TWINS_NOISE = 1.06  # Two rates that it puts as close as this are tried as one.
_PROOF_SHARES = (0.9, 0.81, 0.76, 0.71, 0.65, 0.58, 0.5)  # Of the load that is thought safe.
_DENSER = 1.06  # A proof is rehearsed at this times its load, since a verdict doubts most where the tail is steep.
_WORTH_LESS_LOAD = 1.025  # A tail that is tight at any load is best proved at one that brings many requests.
_ENOUGH, _AMPLE = 1.7, 3  # Times the shortest window: what a study needs, and beyond which it gains little.
_SHARE_OF_SPARE = 0.55  # Of the time to spare, for the window in hand. The rest is for later ones and second tries.


class Closer:
    """Of one setting. `left_out` names what found no time."""

    def __init__(self, standing: Standing, setting: Setting) -> None:
        self._standing, self._search, self._plan, self._setting = standing, standing.search, standing.plan, setting
        self._random_workload = self._search.workload if self._plan.has_random_arrivals else None  # Its luck is chosen.
        self._confirmed = [each for each in setting.in_role("confirmation") if setting.holds(each)]
        self._timing, self._proving = (Timing(standing, standing.pace(setting, share)) for share in (0.94, PROOF_SHARE))
        self._confirmation_s = self._timing.cost_s(self._timing.confirmation_s)
        self._baseline_s, own, search = 0.0, standing.own, standing.search
        again = [own.holds(each) or not self._plan.load_dimension for each in own.in_role("baseline", "confirmation")]
        if setting.knobs != own.knobs and own.served and not (own.failed or any(again) or len(again) > 1):
            timing = Timing(standing, standing.pace(own, 0.94))
            is_live = search.is_live(setting.knobs) and search.is_live(own.knobs)
            self._baseline_s = timing.cost_s(timing.confirmation_s) + search.restart_s * (not is_live)
        self._proof_s = self.least_s = 0.0  # The second is the least that proves a load and confirms one.
        if self._plan.load_dimension:
            self._proof_s = self._proving.cost_s(1.2 * self._proving.proof_s)
            self.least_s = self._proving.cost_s(self._proving.proof_s) + self._confirmation_s
        self.needed_s = self._proof_s + self._confirmation_s + self._baseline_s
        self.left_out: list[str] = []
        self._proof_at = cache(self._proposed_proof)

    def next_trial(self, kept_s: float) -> Proposal | None:
        """`kept_s` does not go to longer windows. The proof comes first, since it teaches the twin the most."""
        setting, timing, left_s = self._setting, self._timing, self._search.left_s
        proofs, attempts = setting.in_role("proof"), len(setting.in_role("confirmation"))
        lacks_proof = self._plan.load_dimension and not any(
            each.report["verdict"] == MET for each in setting.in_role("proof", "confirmation") if each.count
        )
        proves_first = not self._plan.quality_role  # Candidates rank by what they confirm, so that gets the time.
        if lacks_proof and not setting.failed and (self._confirmed or (proves_first and not (proofs or attempts))):
            least_s = self._proving.proof_s
            after_s = 0 if self._confirmed else self._confirmation_s - timing.confirmation_s / 2
            window_s = self._window_s(setting, self._proving, 1.2 * least_s, after_s=after_s, kept_s=kept_s)
            alike = [each for each in proofs if 1.5 * (each.proposal.load.duration_s or 0) > window_s]
            if window_s < (1 if proofs else 0.85) * least_s:
                self.left_out.append("prove a load")
            elif len(alike) < 2 and (proof := self._proof(window_s, alike)):
                return proof
        if attempts < _MOST_ATTEMPTS and not setting.failed:
            after_s = self._baseline_s * bool(self._confirmed)
            window_s = self._window_s(setting, timing, timing.confirmation_s, after_s=after_s, kept_s=kept_s)
            is_proof_next = proves_first and lacks_proof and not self._confirmed
            if is_proof_next and left_s > 0.8 * self._proof_s + self._confirmation_s:
                window_s = min(window_s, max(timing.confirmation_s, left_s - 2.5 * self._proof_s))
            if window_s < (1 if self._confirmed else 0.3) * timing.confirmation_s:
                self.left_out += [] if self._confirmed else ["confirm the winner"]
            elif confirmation := self._confirmation(timing.at_most(window_s)):
                return confirmation
        return self._baseline() if self._baseline_s else None

    def one_look(self) -> Proposal | None:
        """For a figure alone: the shortest confirmation, and one more if that misses."""
        if self._confirmed or self._setting.failed or len(self._setting.in_role("confirmation")) > 1:
            return None
        return self._confirmation(self._timing.confirmation_s) if self._confirmation_s < self._search.left_s else None

    def _window_s(
        self, setting: Setting, timing: Timing, least_s: float, *, after_s: float = 0, kept_s: float = 0
    ) -> float:
        """Less than `least_s` only if that does not fit. The baseline's time is kept where it does."""
        search, plan = self._search, self._plan
        most_s = search.left_s - 0.01 * plan.budget_s - search.restart_s * search.needs_restart(setting.knobs)
        most_s -= after_s + timing.cost_s(0)
        if plan.replays_trace:  # Then its length is the trace's.
            return least_s * (most_s > 0)
        most_s -= self._baseline_s * (setting is self._setting and most_s - self._baseline_s > least_s)
        ample_s = max(_AMPLE * max(least_s, timing.proof_s), plan.budget_s / 15)
        ample_s = _ENOUGH * max(least_s, timing.proof_s / 2) if plan.budget_is_free else ample_s
        return max(min(least_s, most_s), min(_SHARE_OF_SPARE * (most_s - kept_s) + least_s / 3, most_s, ample_s))

    def _proof(self, window_s: float, earlier: list[Trial]) -> Proposal | None:
        """At the highest load whose far tail should leave a verdict room."""
        standing, knobs, workload = self._standing, self._setting.knobs, self._random_workload
        most = min([math.inf, *(0.85 * each.load for each in earlier), *(each.load for each in self._confirmed)])
        if not (forecast := standing.forecast_of(knobs)):
            return self._proof_at(min(PROOF_SHARE * self._setting.safe_load(), most), window_s)
        safe = forecast.safe(knobs, standing.knee(knobs).load, size=MEDIUM)
        # The boldest needs time for a second try, and the lowest must still bring enough requests.
        shares = _PROOF_SHARES[int(self._search.left_s < 3 * self.needed_s) :]
        least_share = min(1.1 * self._timing.needed_requests / window_s / safe.rate_rps, shares[0])
        best, denser = (math.inf, 0.0), _DENSER ** (self._plan.sessions.turns**0.7)
        for load in dict.fromkeys(min(max(share, least_share) * safe.load, most) for share in shares):
            run = forecast.predict(knobs, denser * load, MEDIUM)
            if (strain := run.strain) < best[0] / _WORTH_LESS_LOAD:
                if strain < 1.1 and workload:
                    proposal = self._proof_at(load, window_s)
                    played = proposal and rehearsed(proposal.load, workload, forecast, knobs, run.reply_s, denser)
                    strain = (played or run).strain
                if (best := min(best, (strain, load)))[0] <= 1:
                    break
        return self._proof_at(best[1], window_s)

    def _proposed_proof(self, load: float, window_s: float) -> Proposal | None:
        knobs, why = self._setting.at(load), "A proof: checks with 95% confidence that this load meets the SLO"
        timing = Timing(self._standing, self._standing.pace(self._setting, load=load))
        if any(each.knobs == knobs and not each.within_slo for each in self._setting.judged):
            return None
        bursts = ", on arrivals that include bad bursts" * bool(self._random_workload)
        return self._unlucky(timing.proposal(knobs, f"{why}{bursts}.", "proof", window_s), timing)

    def _unlucky(self, proposal: Proposal, timing: Timing) -> Proposal:
        if not (workload := self._random_workload):
            return proposal
        level, fewest = max(each.percentile for each in self._plan.slo) / 100, timing.needed_requests
        load = with_bad_bursts(proposal.load, workload, level=level, stay_s=timing.stay_s, fewest=fewest)
        return replace(proposal, load=load)

    def _confirmation(self, window_s: float) -> Proposal | None:
        if any(each.slo_ratio > _ROOMY for each in self._confirmed):
            return None
        setting, earlier = self._setting, self._setting.in_role("confirmation")
        rejected = [each for each in earlier if each not in self._confirmed and not each.is_unjudged]
        # With no time for another try, a miss would cost much of the answer.
        left_s = self._search.left_s - self._timing.cost_s(window_s)
        is_last = not self._confirmed and left_s < 0.8 * self._confirmation_s
        safe = self._safe_load(setting, 1.3 if is_last else 1.0, LONG if self._plan.has_random_arrivals else FINE)
        load = min([safe, *(0.96 * each.load for each in rejected)])
        is_settled = any(load < _WORTH_ANOTHER * each.load for each in self._confirmed)
        if is_settled or any(each.knobs == setting.at(load) for each in earlier):
            return None
        why = "Checks the best settings so far on fresh requests, a little below their highest load."
        if rejected:
            why = f"Trial {rejected[-1].number} had too little room under the SLO, so this tries a lower load."
        return self._typical(setting, load, why, "confirmation", window_s)

    def _baseline(self) -> Proposal | None:
        own = self._standing.own
        timing = Timing(self._standing, self._standing.pace(own, 0.94))
        like_winner_s = max([timing.confirmation_s, *(each.proposal.load.duration_s or 0 for each in self._confirmed)])
        if (window_s := min(self._window_s(own, timing, like_winner_s), like_winner_s)) < timing.confirmation_s / 2:
            self.left_out.append("measure the baseline for a fair comparison")
            return None
        load, winner = self._safe_load(own), max((each.load for each in self._confirmed), default=0.0)
        if "rate" in self._plan.start and winner and load < _TWINS_NOISE * max(winner, self._safe_load(self._setting)):
            load = min(load, winner)  # Otherwise its luck alone could make it win.
        if any(each.knobs == own.at(load) for each in own.in_role("baseline")):
            return None
        where = "at its own highest safe load" if self._plan.load_dimension else "again"
        why = f"Measures the baseline {where}, for a fair comparison with the best settings."
        return self._typical(own, load, why, "baseline", window_s)

    def _safe_load(self, setting: Setting, doubts: float = 1.0, size: Size = FINE) -> float:
        if not (forecast := self._standing.forecast_of(setting.knobs)):
            return setting.safe_load()
        return forecast.safe(setting.knobs, self._standing.knee(setting.knobs).load, doubts=doubts, size=size).load

    def _typical(self, setting: Setting, load: float, why: str, role: Role, window_s: float) -> Proposal:
        forecast, workload = self._standing.forecast_of(setting.knobs), self._random_workload
        load = min(load, setting.ceiling)
        timing = Timing(self._standing, self._standing.pace(setting, load=load))
        proposal = timing.proposal(setting.at(load), why + FROM_THE_MODEL * bool(forecast), role, window_s)
        if not (forecast and workload):  # With no twin, only the trial can show its bursts.
            return self._unlucky(proposal, timing)
        long_run = forecast.predict(setting.knobs, load, MEDIUM)
        return replace(proposal, load=with_usual_luck(proposal.load, workload, forecast, setting.knobs, long_run))
