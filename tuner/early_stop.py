"""Ends a trial once it is clearly lost. It never ends one that is going well, so it cannot make a trial pass."""

from dataclasses import dataclass

from benchmarks.records import Records
from benchmarks.reports.objectives import good_requests
from benchmarks.slo import Slo
from benchmarks.workloads.spec import Load


@dataclass(frozen=True, kw_only=True)
class LossRule:
    """Lost once this many requests of the window, and this share of those that ended, are late or failed."""

    misses: int
    share: float


class LossWatch:
    def __init__(self, rule: LossRule | None, slo: Slo, load: Load) -> None:
        self._rule, self._slo, self._warmup_s = rule, slo, load.warmup_s
        self._ended = self._misses = 0
        self.is_lost = False

    def add(self, ended: Records) -> bool:
        if self._rule:
            in_window = ended["due_s"] >= self._warmup_s
            self._ended += int(in_window.sum())
            self._misses += int((in_window & ~good_requests(ended, self._slo)).sum())
            self.is_lost |= self._misses >= max(self._rule.misses, self._rule.share * self._ended)
        return self.is_lost
