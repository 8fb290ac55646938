"""The requests that a server's histograms leave out, or take for quick successes.

A replica's counts are named as in an engine's `outcomes` and `gauges`:

started    Requests that had a first token.
finished   Requests in the e2e histogram. vLLM leaves out those whose caller left, and those that it refused.
broken     Those of the finished that ended in an error.
aborted    Requests whose caller left, where an engine counts them, and lets them finish early.
answered   Replies with status 2xx, counted as they end, even if the caller left.
refused    Replies with a server's error.
rejected   Replies with a caller's error, which is neither good nor bad service.
"""

import math
from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

from benchmarks.monitoring.histograms import FAILED, REPLIES, Histogram
from benchmarks.slo import POOLED

Counts = Mapping[str, float]

_GAUGES = ("running", "waiting")
_ENDING_SHARE = 0.02  # Of those that just finished, whose replies may still be on their way out.


class Failures(NamedTuple):
    refused: int = 0
    broken: int = 0
    aborted: int = 0
    abandoned: int = 0  # They began, never finished, and are no longer in the server.
    unstarted: int = 0  # Those of the abandoned that had no token.
    rejected: int = 0

    @property
    def left(self) -> int:
        """During their reply, as far as is known."""
        return self.aborted + self.abandoned - self.unstarted

    def added_to(self, histograms: Mapping[str, Histogram]) -> dict[str, Histogram]:
        """A caller who left says nothing of TPOT or ITL, nor of TTFT once it had a token."""
        unseen = {"e2e": self.refused + self.abandoned, "ttft": self.refused + self.unstarted, "tpot": self.refused}
        marked = dict(histograms)
        if POOLED in marked:
            marked[REPLIES], unseen[REPLIES] = marked["e2e"], self.refused
        for key in unseen.keys() & marked.keys():
            mistaken = self.broken + (self.aborted if key == "e2e" else 0)
            marked[key] = marked[key].without_quickest(mistaken) + Histogram({FAILED: unseen[key] + mistaken})
        return marked


def count_failures(then: Counts, now: Counts, unexplained: Counts) -> tuple[Failures, dict[str, float]]:
    """Between two readings of one replica. The second result is the next call's `unexplained`.

    A page's counters are not read at one instant, so a request is abandoned only once two readings in a row lack it.
    """
    grown = defaultdict(float, {key: value - then.get(key, 0) for key, value in now.items()})
    was_inside, inside = requests_inside(then), requests_inside(now)
    refused = max(grown["refused"] - grown["broken"], 0)  # A broken request may have had an error's status too.
    ended, before = grown["answered"] + grown["refused"] - refused, defaultdict(float, unexplained)
    missing = {}
    if "started" in now and "running" in now:
        before.setdefault("cut", -was_inside)  # Any of those may have had a token already.
        missing["cut"] = grown["started"] - grown["finished"] - refused - (inside - was_inside)
    if "answered" in now:
        missing["unfinished"] = ended - grown["finished"]
        missing["unstarted"] = ended - grown["started"] + grown["running"]
    # A request for several replies finishes several times, and that must not make up for later losses.
    unanswered = inside + math.ceil(_ENDING_SHARE * grown["finished"])
    after = {key: max(before[key] + count, -unanswered) for key, count in missing.items()}
    sure = defaultdict(float, {key: max(min(before[key], count), 0) for key, count in after.items()})
    abandoned = max(sure["cut"], sure["unfinished"])
    unstarted = min(abandoned, sure["unstarted"])
    in_order = (refused, grown["broken"], grown["aborted"], abandoned, unstarted, grown["rejected"])
    counted = {"cut": abandoned, "unfinished": abandoned, "unstarted": unstarted}
    return Failures(*map(int, in_order)), {key: max(count - counted[key], -unanswered) for key, count in after.items()}


def requests_inside(counts: Counts) -> float:
    return sum(counts.get(key, 0) for key in _GAUGES)


def never_falling(then: Counts, now: Counts) -> dict[str, float]:
    """A counter that one page lacks must not count its whole past on the next."""
    return {**now, **{key: max(value, now.get(key, 0)) for key, value in then.items() if key not in _GAUGES}}
