"""Continuous batching as vLLM does it. The emulator runs it on the wall clock, and a simulation in virtual time.

Decoding costs O(1) a step: each sequence decodes at a rate of its own, so the step at which it ends is known ahead.
"""

import heapq
import math
from collections import OrderedDict, deque
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from random import Random
from typing import Any, NamedTuple

from tuner.engine.profiles import EngineSettings, Profile


@dataclass(slots=True, eq=False)
class Sequence:
    prompt_tokens: int
    output_tokens: int
    prefix: tuple[tuple[Hashable, int], ...] = ()  # Leading blocks: a key for the text up to each, and its tokens.
    owner: Any = None
    to_prefill: int = field(default=0, init=False)
    generated: int = field(default=0, init=False)  # When its decoding last began.
    decoding_since: int | None = field(default=None, init=False)
    earliest_step: int = field(default=0, init=False)
    last_step: int = field(default=-1, init=False)
    tokens_per_step: float = field(default=1.0, init=False)


class Step(NamedTuple):
    duration_s: float
    admitted: list[Sequence]  # These left the queue as it began, for the first time.
    started: list[Sequence]  # These have their first token at its end.
    finished: list[Sequence]


@dataclass(slots=True)
class Counters:
    preemptions: int = 0
    prefix_queries: int = 0
    prefix_hits: int = 0
    draft_tokens: int = 0
    accepted_tokens: float = 0.0


class Scheduler:
    def __init__(self, profile: Profile, settings: EngineSettings, *, seed: int = 0) -> None:
        settings.check(profile)
        self.profile, self._settings, self._rng = profile, settings, Random(seed)
        self._kv_capacity = settings.kv_tokens(profile)
        self.waiting: deque[Sequence] = deque()
        self.running: dict[Sequence, None] = {}  # Oldest first.
        self.counters = Counters()
        self._prefilling: deque[Sequence] = deque()
        self._endings: list[tuple[int, int, Sequence]] = []
        self._cache: OrderedDict[Hashable, int] = OrderedDict()
        self._steps = self._decoders = self._decodes_begun = self._cache_tokens = 0
        self._kv_used = self._tokens_per_step = 0.0

    @property
    def is_idle(self) -> bool:
        return not (self.running or self.waiting)

    @property
    def kv_usage(self) -> float:
        return min(self._kv_used / self._kv_capacity, 1.0)

    def add(self, sequence: Sequence) -> None:
        acceptance = min(self.profile.acceptance * self._rng.uniform(0.75, 1.25), 0.99)
        sequence.tokens_per_step = (1 - acceptance ** (self._settings.spec_width + 1)) / (1 - acceptance)
        sequence.earliest_step = self._steps + (self.profile.plans_ahead and bool(self.running))
        self.waiting.append(sequence)

    def abort(self, sequence: Sequence) -> None:
        if sequence in self.running:
            self._release(sequence)
        elif sequence in self.waiting:
            self.waiting.remove(sequence)

    def generated(self, sequence: Sequence) -> int:
        return min(sequence.output_tokens, int(self._progress(sequence) + 1e-9))

    def advance(self, within_s: float = 0.0) -> Step:
        """Runs one step; or, while all it does is decode, as many as begin within `within_s`."""
        preempted = self._make_room()
        width = self._settings.spec_width
        budget = self._settings.max_num_batched_tokens - self._decoders * (1 + width)
        admitted = [] if preempted else self._admit(budget - sum(each.to_prefill for each in self._prefilling))
        prefill_tokens, prefilled = self._prefill(budget)
        profile = self.profile
        first_s = (
            profile.step_s
            + self._decoders * (profile.sequence_s + width * profile.draft_token_s)
            + prefill_tokens * profile.prefill_token_s
            + self._kv_used * profile.cached_token_s
        )
        growth_s = self._tokens_per_step * profile.cached_token_s
        is_early = self.waiting and self.waiting[0].earliest_step > self._steps
        steps = 1 if prefill_tokens or preempted or is_early else self._uneventful_steps(first_s, growth_s, within_s)
        self._steps += steps
        self._kv_used += steps * self._tokens_per_step
        self.counters.draft_tokens += steps * self._decoders * width
        self.counters.accepted_tokens += steps * (self._tokens_per_step - self._decoders)
        started = [sequence for sequence in prefilled if not sequence.generated]
        for sequence in prefilled:
            self._begin_decoding(sequence)
        return Step(steps * first_s + growth_s * steps * (steps - 1) / 2, admitted, started, list(self._finish()))

    def _make_room(self) -> bool:
        """Preempts the newest sequences, which later compute their cache again."""
        before = self.counters.preemptions
        while self._kv_used + self._tokens_per_step > self._kv_capacity and len(self.running) > 1:
            newest = next(reversed(self.running))
            self._release(newest)
            self.waiting.appendleft(newest)
            self.counters.preemptions += 1
        return self.counters.preemptions > before

    def _admit(self, budget: int) -> list[Sequence]:
        admitted = []
        while self.waiting and budget > 0 and len(self.running) < self._settings.max_num_seqs:
            tokens = self.waiting[0].prompt_tokens + self.waiting[0].generated
            is_early = self.waiting[0].earliest_step > self._steps
            if self.running and (is_early or self._kv_used + self._tokens_per_step + tokens > self._kv_capacity):
                break
            sequence = self.waiting.popleft()
            if not sequence.generated and not sequence.to_prefill:
                admitted.append(sequence)
            sequence.to_prefill = max(1, tokens - self._cached_tokens(sequence))
            budget -= sequence.to_prefill
            self._kv_used += tokens
            self.running[sequence] = None
            self._prefilling.append(sequence)
        return admitted

    def _prefill(self, budget: int) -> tuple[int, list[Sequence]]:
        spent, prefilled = 0, []
        while self._prefilling and spent < budget:
            sequence = self._prefilling[0]
            chunk = min(sequence.to_prefill, budget - spent)
            sequence.to_prefill -= chunk
            spent += chunk
            if not sequence.to_prefill:
                prefilled.append(self._prefilling.popleft())
                self._remember_prefix(sequence)
        return spent, prefilled

    def _uneventful_steps(self, first_s: float, growth_s: float, within_s: float) -> int:
        if not self._decoders:
            return 1
        steps = min(self._endings[0][0] - self._steps, (self._kv_capacity - self._kv_used) / self._tokens_per_step)
        if within_s < math.inf:
            linear_s = first_s - growth_s / 2  # Solves steps × linear + steps² × growth / 2 = within.
            reach = 2 * within_s / (linear_s + math.sqrt(linear_s**2 + 2 * growth_s * within_s))
            steps = min(steps, math.ceil(reach))
        return max(1, int(steps))

    def _begin_decoding(self, sequence: Sequence) -> None:
        sequence.generated += 1
        sequence.decoding_since = self._steps
        steps_left = math.ceil((sequence.output_tokens - sequence.generated) / sequence.tokens_per_step - 1e-9)
        sequence.last_step = self._steps + steps_left
        self._kv_used += 1
        self._decoders += 1
        self._decodes_begun += 1
        self._tokens_per_step += sequence.tokens_per_step
        heapq.heappush(self._endings, (sequence.last_step, self._decodes_begun, sequence))

    def _finish(self) -> Iterable[Sequence]:
        while self._endings and self._endings[0][0] <= self._steps:
            last_step, _, sequence = heapq.heappop(self._endings)
            if sequence.last_step == last_step:  # Otherwise it was preempted or aborted since.
                self._release(sequence)
                yield sequence

    def _release(self, sequence: Sequence) -> None:
        del self.running[sequence]
        self._kv_used -= sequence.prompt_tokens + self._progress(sequence)
        if sequence.decoding_since is None:
            self._prefilling.remove(sequence)
        else:
            sequence.generated = self.generated(sequence)
            sequence.decoding_since, sequence.last_step = None, -1
            self._decoders -= 1
            self._tokens_per_step -= sequence.tokens_per_step
        if not self.running:
            self._kv_used = self._tokens_per_step = 0.0  # Clears the rounding error.

    def _progress(self, sequence: Sequence) -> float:
        steps = 0 if sequence.decoding_since is None else self._steps - sequence.decoding_since
        return sequence.generated + steps * sequence.tokens_per_step

    def _cached_tokens(self, sequence: Sequence) -> int:
        if not self._settings.prefix_caching:
            return 0
        hits = 0
        for key, tokens in sequence.prefix:
            if key not in self._cache:
                break
            hits += tokens
        self.counters.prefix_queries += sequence.prompt_tokens
        self.counters.prefix_hits += hits
        return hits

    def _remember_prefix(self, sequence: Sequence) -> None:
        """The cache lives in memory that running sequences leave free; a prefix's last blocks are evicted first."""
        if not self._settings.prefix_caching:
            return
        for key, tokens in reversed(sequence.prefix):
            self._cache_tokens += tokens - self._cache.pop(key, 0)
            self._cache[key] = tokens
        while self._cache and self._cache_tokens > self._kv_capacity - self._kv_used + sequence.prompt_tokens:
            self._cache_tokens -= self._cache.popitem(last=False)[1]
