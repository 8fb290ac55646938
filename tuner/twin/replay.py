"""Plays given requests on one simulated engine. A fit does so hundreds of times, so it has no policies or samples."""

import math
from collections import deque

import numpy as np

from tuner.engine.profiles import EngineSettings, Profile
from tuner.engine.scheduler import Scheduler, Sequence
from tuner.twin.stretch import ReplayTraffic, Stretch, Timings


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


def replay_stretch(stretch: Stretch, profile: Profile, settings: EngineSettings) -> Timings:
    awaited = int(np.flatnonzero(stretch.scored)[-1]) + 1
    until_s = stretch.window_s[1] if stretch.window_s else -math.inf
    return replay(stretch.traffic, profile, settings, awaited=awaited, until_s=until_s)
