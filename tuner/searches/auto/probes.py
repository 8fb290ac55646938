"""How long trials are, and how each takes over the traffic of the one before. Both scale with the replies."""

import dataclasses
import math

from msgspec.structs import replace

from benchmarks.engines.knobs import Knobs
from benchmarks.slo import POOLED
from benchmarks.stats.quantiles import samples_needed
from tuner.plan import DEFAULT_BUDGET_S
from tuner.searches.auto.knee import falls_behind
from tuner.searches.auto.standing import Pace, Standing
from tuner.trials import EarlyStopRule, Proposal, Role

PROOF_SHARE = 0.75  # Of the capacity: about where a proof is made.
_FEWEST_IN_A_PROBE, _FEWEST_TO_CONFIRM = 30, 150  # Requests.
_PROBE_RULE = EarlyStopRule(misses=15, share=0.4)


class Timing:
    """Of trials that go at this pace."""

    def __init__(self, standing: Standing, pace: Pace, *, waits: bool = False) -> None:
        self._search, self._plan, self.pace = standing.search, standing.plan, pace
        self._is_foreseen = bool(standing.forecast) and not waits
        self._scale_s = min(self._plan.budget_s, DEFAULT_BUDGET_S)
        sessions, (self._in_flight, _, self._between_s) = self._plan.sessions, standing.carried
        self.stay_s = (pace.reply_s + sessions.think_s) * sessions.turns
        self._build_up_s = sessions.earlier_think_s + sessions.earlier_replies * pace.reply_s

    @property
    def glimpses(self) -> bool:
        """A twin learns from replies that have not ended, so probes need not wait for long ones."""
        return self._is_foreseen and self.pace.slowest_s + self._build_up_s > self._scale_s / 120

    @property
    def probe_s(self) -> float:
        enough_s = min(_FEWEST_IN_A_PROBE / self.pace.rate_rps, self._scale_s / 40)
        length_s = min(self.stay_s, self._scale_s / 35) if self.glimpses else 1.5 * self.pace.slowest_s
        length_s = max(length_s, enough_s, self._scale_s / 90)
        return length_s if self._plan.length_is_free else min(length_s, self._plan.load.duration_s or length_s)

    @property
    def probe_cost_s(self) -> float:
        return self.probe_s + self._between_s if self.glimpses else self.cost_s(self.probe_s)

    @property
    def needed_requests(self) -> float:
        """For a verdict of `met`. Replies of unequal lengths count for less as to their gaps."""
        return max(
            samples_needed(each.allowed_share) * (1.25 if each.metric == POOLED else 1) for each in self._plan.slo
        )

    @property
    def proof_s(self) -> float:
        """The shortest window in which a verdict could be `met`."""
        gaps = (
            samples_needed(each.allowed_share) / min(each.limit_s, 1)
            for each in self._plan.slo
            if each.metric == POOLED
        )
        requests_s = 1.12 * self.needed_requests / self.pace.rate_rps
        return max(requests_s, 1.15 * max(gaps, default=0) * self.pace.step_s, 1.6 * self.stay_s)

    @property
    def confirmation_s(self) -> float:
        """The shortest window that says much of a load."""
        enough_s = min(_FEWEST_TO_CONFIRM / self.pace.rate_rps, self._scale_s / 15)
        return self.at_most(max(enough_s, min(3 * self.pace.reply_s, self._scale_s / 12), self._scale_s / 45))

    def at_most(self, window_s: float) -> float:
        """A length that the user gave holds for the long trials."""
        load = self._plan.load
        given_s = None if self._plan.length_is_free else load.duration_s
        given_s = load.requests / self.pace.rate_rps if load.requests else given_s
        return min(given_s, self._plan.budget_s / 6) if given_s else window_s

    def cost_s(self, window_s: float) -> float:
        """With the warm-up before it, and the wait for its last replies."""
        if self._plan.replays_trace:
            return max(each.outcome.measuring_s for each in self._search.trials[-3:])
        return self.warmup_s(self._search.is_serving * 0.85) + window_s + 0.9 * self.pace.slowest_s + self._between_s

    def warmup_s(self, fullness: float, *, restarts: bool = False) -> float:
        """For a load to settle in a server that holds this share of what it will. A fresh one is slow at first."""
        cold_s = min(0.05 * self._search.restart_s, 4.0) * restarts + 0.1
        reply_s, lack = min(self.pace.reply_s, self._plan.budget_s / 20), min(max(1 - fullness, 0) * 1.4, 1)
        replies = min(0.4 + lack + 1.5 * max(fullness - 1.15, 0), 1.5)
        return cold_s + replies * reply_s + lack * self._build_up_s * (0.5 if fullness else 1)

    def proposal(self, knobs: Knobs, why: str, role: Role, window_s: float, *, restart: bool = False) -> Proposal:
        search, is_glimpse = self._search, role == "probe" and self.glimpses
        restart, load = restart or search.needs_restart(knobs), search.load_for(knobs)
        allowed, rule = max(each.allowed_share for each in self._plan.slo), _PROBE_RULE
        if role != "probe":
            rule = EarlyStopRule(misses=math.ceil(2 * allowed * self.pace.rate_rps * window_s) + 10, share=5 * allowed)
        proposal = Proposal(knobs=knobs, load=load, why=why, restart=restart, role=role, early_stop=rule)
        if load.replays_trace:
            return proposal
        usual = self.pace.reply_s * (load.rate_rps * self._plan.sessions.turns if load.rate_rps else self.pace.rate_rps)
        continues = search.is_serving and not restart and not self._is_swamped(usual, is_glimpse)
        warmup_s = self.warmup_s(continues * self._in_flight / usual, restarts=restart)
        warmup_s = 0.0 if is_glimpse else max(warmup_s, min(load.warmup_s, window_s))
        # One that the budget cuts short counts for nothing.
        besides_s = (
            restart * search.restart_s + 1.1 * self.pace.slowest_s * (not is_glimpse) + 1.5 * self._between_s + 2
        )
        share = min(max((search.left_s - besides_s) / (warmup_s + window_s), 0.1), 1)
        warmup_s, window_s = (round(float(share * each), 2) for each in (warmup_s, max(window_s, 0.1 / share)))
        # Probes that are judged share their random numbers, so that they differ by their knobs and not by luck.
        seed = self._plan.load.seed if role == "probe" and not self._is_foreseen else load.seed * 1000 % 2**52
        load = replace(load, duration_s=window_s, requests=None, warmup_s=warmup_s, seed=seed)
        return dataclasses.replace(
            proposal, load=load, traffic="continues" if continues else "begins", is_glimpse=is_glimpse
        )

    def _is_swamped(self, usual: float, is_glimpse: bool) -> bool:
        """The last trial left a backlog that would take longer to clear than a fresh start."""
        last, most = self._search.trials[-1], 2.5 if is_glimpse or self._build_up_s else 1.7
        has_backlog = self._in_flight > most * usual + 3 * usual**0.5 + 2
        has_backlog |= not (is_glimpse or last.is_glimpse) and "rate" in last.knobs and falls_behind(last)
        return has_backlog or last.warns("stopped_early") or bool(last.report["requests"]["failed"])
