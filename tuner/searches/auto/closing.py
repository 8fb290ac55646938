"""The trials that decide, each on fresh requests at a load fixed beforehand: proof, confirmation and the baseline."""

import math
from dataclasses import replace

from benchmarks.reports.objectives import MET
from benchmarks.slo import POOLED
from tuner.searches.auto.forecast import MEDIUM
from tuner.searches.auto.probes import PROOF_SHARE, Timing
from tuner.searches.auto.seeds import rehearsed, with_bad_bursts, with_usual_luck
from tuner.searches.auto.setting import Setting, has_headroom, is_sustained
from tuner.searches.auto.standing import Standing
from tuner.trials import Proposal, Trial

FROM_A_TWIN = " Its load was found on a twin that reproduces the trials."
_MOST_ATTEMPTS = 4
_WORTH_ANOTHER = 1.04  # Times the load that has been confirmed.
_PROOF_SHARES = (0.92, 0.85, 0.79, 0.73, 0.66, 0.58, 0.5)  # Of the load that is thought safe.
_PROVABLE = {"ttft": 0.8, POOLED: 0.88}  # Of the limit, far out in the tail. For the other metrics...
_USUALLY_PROVABLE = 0.85
_WORTH_LESS_LOAD = 1.015  # A tail that is tight at any load is best proved at one that brings many requests.
_AMPLE = 3  # Times the shortest window. A longer one gains little.


def holds(standing: Standing, trial: Trial) -> bool:
    """A twin has shown the headroom that one trial cannot."""
    loads = standing.plan.load_dimension
    needs_none = not loads or trial.load <= loads.lowest or FROM_A_TWIN in trial.proposal.why
    return is_sustained(standing.plan, trial) and (
        needs_none or trial.report["verdict"] == MET or has_headroom(standing.plan, trial)
    )


class Closer:
    """`left_out` names what found no time."""

    def __init__(self, standing: Standing, setting: Setting) -> None:
        self._standing, self._search, self._plan, self._setting = standing, standing.search, standing.plan, setting
        self._timing = timing = Timing(standing, standing.pace(setting))
        self._confirmed = [each for each in setting.in_role("confirmation") if holds(standing, each)]
        self._is_proved = any(each.report["verdict"] == MET for each in setting.judged)
        self._proof_cost_s = timing.cost_s(1.2 * timing.proof_s) * bool(self._plan.load_dimension)
        self._confirmation_cost_s = timing.cost_s(timing.confirmation_s)
        own = standing.own
        self._lacks_baseline = (
            setting.knobs != own.knobs
            and bool(own.served)
            and not own.failed
            and not any(
                holds(standing, each) or not self._plan.load_dimension
                for each in own.in_role("baseline", "confirmation")
            )
            and len(own.in_role("baseline")) < 2
        )
        self._own_timing = Timing(standing, standing.pace(own)) if self._lacks_baseline else timing
        self._baseline_cost_s = self._lacks_baseline * (
            self._own_timing.cost_s(self._own_timing.confirmation_s)
            + self._search.restart_s * self._restarts_for_baseline
        )
        self.left_out: list[str] = []

    @property
    def _restarts_for_baseline(self) -> bool:
        return self._plan.restarts_engine and not (
            self._search.is_live(self._setting.knobs)
            and self._search.is_live(self._standing.own.knobs)
            and self._search.live_limits
        )

    @property
    def needed_s(self) -> float:
        return self._proof_cost_s + self._confirmation_cost_s + self._baseline_cost_s

    def next_trial(self, kept_s: float) -> Proposal | None:
        """`kept_s` is not for longer windows."""
        search, setting, timing = self._search, self._setting, self._timing
        room_s = search.left_s - 0.01 * self._plan.budget_s - search.restart_s * search.needs_restart(setting.knobs)
        proofs, attempts = setting.in_role("proof"), len(setting.in_role("confirmation"))
        confirmation_s = 0.0 if self._confirmed else self._confirmation_cost_s - 0.3 * timing.confirmation_s
        wants_proof = bool(self._plan.load_dimension) and not self._is_proved and not setting.failed
        if wants_proof and (self._confirmed or not (proofs or attempts)):
            baseline_s = self._baseline_cost_s * (
                room_s > self._proof_cost_s + confirmation_s + self._baseline_cost_s and not proofs
            )
            most_s = room_s - confirmation_s - baseline_s - timing.cost_s(0)
            window_s = self._longer(
                min(1.2 * timing.proof_s, most_s),
                0.55 * (most_s - kept_s) if confirmation_s else most_s - kept_s - self._baseline_cost_s,
                timing.proof_s,
            )
            is_new = len(proofs) < 2 or window_s > 1.5 * max(each.proposal.load.duration_s or 0 for each in proofs)
            if window_s < 0.85 * timing.proof_s:
                self.left_out.append("prove a load")
            elif is_new and (proof := self._proof(window_s, proofs)):
                return proof
        if attempts < _MOST_ATTEMPTS and not setting.failed:
            most_s = room_s - timing.cost_s(0)
            most_s -= self._baseline_cost_s * (
                most_s - self._baseline_cost_s > timing.confirmation_s or bool(self._confirmed)
            )
            window_s = timing.at_most(
                self._longer(
                    min(timing.confirmation_s, most_s),
                    0.55 * (most_s - kept_s),
                    max(timing.proof_s, timing.confirmation_s),
                )
            )
            if window_s >= (1 if self._confirmed else 0.4) * timing.confirmation_s or (
                self._plan.replays_trace and most_s > 0
            ):
                if confirmation := self._confirmation(min(window_s, max(most_s, 0.1))):
                    return confirmation
            elif not self._confirmed:
                self.left_out.append("confirm the winner")
        return self._baseline() if self._lacks_baseline else None

    def _longer(self, least_s: float, spare_s: float, usual_s: float) -> float:
        ample_s = max(_AMPLE * usual_s, 0 if self._plan.budget_is_free else self._plan.budget_s / 15)
        return max(least_s, min(spare_s, ample_s))

    def _safe_load(self, setting: Setting) -> tuple[float, str]:
        standing = self._standing
        if not (standing.forecast and standing.foresees(setting.knobs)):
            return setting.safe_load(), ""
        # With nothing to fall back on, and no time for another try, a miss would cost the whole answer.
        is_last = self._search.left_s < 2 * self._confirmation_cost_s and not any(
            each.within_slo for each in setting.in_role("proof", "confirmation")
        )
        safe = standing.forecast.safe(setting.knobs, standing.knee(setting.knobs).load, doubts=1.0 + is_last)
        return (
            standing.forecast.least_load(setting.knobs, safe) if standing.forecast.is_closed else safe
        ).load, FROM_A_TWIN

    def _proof(self, window_s: float, earlier: list[Trial]) -> Proposal | None:
        """At the highest load whose far tail should leave a verdict room."""
        standing, setting = self._standing, self._setting
        alike = (0.85 * each.load for each in earlier if (each.proposal.load.duration_s or 0) * 1.5 > window_s)
        most = min([math.inf, *alike, *(each.load for each in self._confirmed)])
        if not ((forecast := standing.forecast) and standing.foresees(setting.knobs)):
            return self._proof_at(min(PROOF_SHARE * setting.safe_load(), most), window_s, self._timing.pace.reply_s)
        safe = forecast.safe(setting.knobs, standing.knee(setting.knobs).load, size=MEDIUM)
        safe = forecast.least_load(setting.knobs, safe) if forecast.is_closed else safe
        aims, workload = (
            [_PROVABLE.get(each.metric, _USUALLY_PROVABLE) for each in self._plan.slo],
            self._search.workload,
        )
        # The boldest needs time for a second try, and the lowest must still bring enough requests.
        shares = _PROOF_SHARES[int(self._search.left_s < 3 * self.needed_s) :]
        least_share = min(1.1 * self._timing.needed_requests / window_s / safe.rate_rps, shares[0])
        best: tuple[float, Proposal | None] = math.inf, None
        for load in dict.fromkeys(min(max(share, least_share) * safe.load, most) for share in shares):
            run = forecast.predict(setting.knobs, max(round(load), 1) if forecast.is_closed else load, MEDIUM)
            if (strain := (run.far_ratios / aims).max()) > best[0] / _WORTH_LESS_LOAD:
                continue
            proposal = self._proof_at(run.load, window_s, run.reply_s)
            if strain < 1.1 and proposal and workload and self._plan.has_random_arrivals:
                played = rehearsed(proposal.load, workload, forecast, setting.knobs, run.reply_s) or run
                strain = max((played.far_ratios / aims).max(), 0.95 * strain)
            best = min(best, (strain, proposal), key=lambda each: each[0])
            if strain <= 1:
                break
        return best[1]

    def _proof_at(self, load: float, window_s: float, reply_s: float) -> Proposal | None:
        knobs, sessions, why = self._setting.at(load), self._plan.sessions, "To prove a load, on fresh requests"
        if any(each.knobs == knobs and not each.within_slo for each in self._setting.judged):
            return None
        if not (self._plan.has_random_arrivals and (workload := self._search.workload)):
            return self._timing.proposal(knobs, f"{why}.", "proof", window_s)
        proposal = self._timing.proposal(
            knobs, f"{why} whose arrivals were chosen to hold the worst bursts.", "proof", window_s
        )
        level, stay_s = (
            max(each.percentile for each in self._plan.slo) / 100,
            (reply_s + sessions.think_s) * sessions.turns,
        )
        return replace(proposal, load=with_bad_bursts(proposal.load, workload, level=level, stay_s=stay_s))

    def _confirmation(self, window_s: float) -> Proposal | None:
        setting, earlier = self._setting, self._setting.in_role("confirmation")
        load, source = self._safe_load(setting) if self._plan.load_dimension else (0.0, "")
        rejected = [each for each in earlier if each not in self._confirmed and not each.is_unjudged]
        knobs = setting.at(min([load, *(0.96 * each.load for each in rejected)]))
        load = float(knobs[self._plan.load_dimension.name]) if self._plan.load_dimension else 0.0
        if any(each.knobs == knobs or load < _WORTH_ANOTHER * each.load for each in self._confirmed) or any(
            each.knobs == knobs for each in rejected
        ):
            return None
        why = "Confirming the best setting, with headroom, on fresh requests."
        why = (
            f"Trial {rejected[-1].number} did not hold with headroom, so confirming at a lower load."
            if rejected
            else why
        )
        return self._typical(self._timing.proposal(knobs, why + source, "confirmation", window_s), setting)

    def _baseline(self) -> Proposal | None:
        own, timing, search = self._standing.own, self._own_timing, self._search
        most_s = (
            search.left_s
            - 0.01 * self._plan.budget_s
            - search.restart_s * search.needs_restart(own.knobs)
            - timing.cost_s(0)
        )
        if most_s < (0 if self._plan.replays_trace else 0.5 * timing.confirmation_s):
            self.left_out.append("measure your settings at their best load")
            return None
        load, source = self._safe_load(own) if self._plan.load_dimension else (0.0, "")
        window_s = min(
            most_s, max([timing.confirmation_s, *(each.proposal.load.duration_s or 0 for each in self._confirmed)])
        )
        if any(each.knobs == own.at(load) for each in own.in_role("baseline")):
            return None
        where = "at its own best load" if self._plan.load_dimension else "again"
        why = f"The baseline {where}, measured like the winner.{source}"
        return self._typical(timing.proposal(own.at(load), why, "baseline", max(window_s, 0.1)), own)

    def _typical(self, proposal: Proposal, setting: Setting) -> Proposal:
        forecast, workload = self._standing.forecast, self._search.workload
        if (
            not (forecast and self._standing.foresees(setting.knobs) and self._plan.has_random_arrivals and workload)
            or workload.has_real_text
        ):
            return proposal
        long_run = forecast.predict(setting.knobs, proposal.load.rate_rps or 0.0, MEDIUM)
        return replace(proposal, load=with_usual_luck(proposal.load, workload, forecast, setting.knobs, long_run))
