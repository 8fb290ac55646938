"""Plays given requests on one simulated engine. A fit does so hundreds of times, so it has no policies or samples."""

import math
from collections import deque
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tuner.engine.profiles import EngineSettings, Profile
from tuner.engine.scheduler import Scheduler, Sequence
from tuner.twin.stretch import ReplayTraffic, Stretch, Timings

COSTS = ("step_s", "sequence_s", "prefill_token_s", "cached_token_s", "draft_token_s")


@dataclass(frozen=True, kw_only=True)
class TwinEngine:
    """A candidate for the engine that made the runs."""

    profile: Profile
    unnamed: EngineSettings  # Stands in for the knobs that a run does not name.

    def settings_for(self, knobs: dict[str, Any]) -> EngineSettings:
        """A stand-in gives way where vLLM would refuse it beside a named knob."""
        settings = replace(self.unnamed, **knobs)
        if "max_num_batched_tokens" in knobs and "max_num_seqs" not in knobs:
            return replace(settings, max_num_seqs=min(settings.max_num_seqs, settings.max_num_batched_tokens))
        return replace(settings, max_num_batched_tokens=max(settings.max_num_batched_tokens, settings.max_num_seqs))

    def with_profile(self, **changes: Any) -> "TwinEngine":
        return replace(self, profile=replace(self.profile, **changes))

    def slowed(self, factor: float) -> "TwinEngine":
        return self.with_profile(**{name: factor * getattr(self.profile, name) for name in COSTS})

    def with_unnamed(self, **changes: Any) -> "TwinEngine":
        return replace(self, unnamed=replace(self.unnamed, **changes))

    def replay(self, stretch: Stretch) -> Timings:
        awaited = int(np.flatnonzero(stretch.scored)[-1]) + 1
        until_s = stretch.window_s[1] if stretch.window_s else -math.inf
        return replay(stretch.traffic, self.profile, self.settings_for(stretch.knobs), awaited=awaited, until_s=until_s)


def replay(
    traffic: ReplayTraffic, profile: Profile, settings: EngineSettings, *, awaited: int, until_s: float = -math.inf
) -> Timings:
    """Goes on until the first `awaited` requests have ended and the time has come. The rest may be left as NaN."""
    scheduler, count = Scheduler(profile, settings), len(traffic.sent_s)
    prompts, outputs = traffic.prompt_tokens.tolist(), traffic.output_tokens.tolist()
    due_s = deque(traffic.sent_s[: traffic.concurrency].tolist())
    sent_s, first_s, ended_s = ([math.nan] * count for _ in range(3))
    now_s, added, left, overhead_s = -math.inf, 0, awaited, profile.overhead_s
    while left or now_s < until_s:
        if scheduler.is_idle:
            if added == count:
                break
            now_s = max(now_s, due_s[0] + overhead_s)
        while due_s and added < count and due_s[0] + overhead_s <= now_s:
            shared = min(traffic.prefix_tokens, prompts[added] - 1)
            scheduler.add(Sequence(prompts[added], outputs[added], ((shared, shared),) if shared else (), added))
            sent_s[added] = due_s.popleft()
            added += 1
        step = scheduler.advance(due_s[0] + overhead_s - now_s if due_s and added < count else math.inf)
        now_s += step.duration_s
        for sequence in step.started:
            first_s[sequence.owner] = now_s
        for sequence in step.finished:
            ended_s[sequence.owner] = now_s
            left -= sequence.owner < awaited
            if traffic.concurrency:
                due_s.append(now_s)
                if len(due_s) > 1 and due_s[-2] > now_s:  # Some user has yet to begin.
                    due_s = deque(sorted(due_s))
    return Timings(sent_s=np.array(sent_s), first_s=np.array(first_s), ended_s=np.array(ended_s))
