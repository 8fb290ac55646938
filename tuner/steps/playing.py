"""Plays requests on a model of the engine's steps. A search does so hundreds of times, so it is one tight loop."""

from collections import deque
from dataclasses import dataclass
from heapq import heappop, heappush
from math import inf
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from benchmarks.records import Floats
from tuner.steps.costs import SMALL_CHUNK, Costs


class Engine(NamedTuple):
    costs: Costs
    decoding_s: list[float]  # For each size of batch, up to the largest that it allows.
    token_budget: int
    longest_chunk: int
    width: int
    pace: float
    cache_tokens: float


class Traffic(NamedTuple):
    due_s: Floats  # NaN for one that follows another...
    follower: NDArray[np.intp]  # ...which names its row here. -1 for none.
    think_s: Floats  # From the end of the one that it follows.
    prompt: Floats
    fresh: Floats  # 0 if it is decoding already.
    steps: Floats
    output: Floats


@dataclass(frozen=True, slots=True)
class Played:
    sent_s: Floats
    first_s: Floats
    ended_s: Floats
    stall_s: Floats  # Each one's wait after a preemption.
    steps: Floats  # A row for each run of like steps: when it ended, one's length, the batch, and how many.

    def longest_gaps_s(self) -> Floats:
        bounds = np.searchsorted(self.steps[:, 0], np.stack([self.first_s, self.ended_s], 1).ravel(), "right")
        return np.maximum(np.maximum.reduceat(np.append(self.steps[:, 1], 0), bounds)[::2], self.stall_s)


def play(traffic: Traffic, engine: Engine) -> Played:
    """As vLLM schedules: decoding first, then prompts in chunks as they came. A full cache preempts the newest."""
    costs, decoding_s, budget, longest_chunk, width, pace, cache_tokens = engine
    context_s, chunk_s, small_s, token_s, attention_s = costs[1:6]
    roots = np.flatnonzero(~np.isnan(traffic.due_s))
    roots = roots[np.argsort(traffic.due_s[roots], kind="stable")]
    arrivals = [(inf, -1), *zip(traffic.due_s[roots][::-1].tolist(), roots[::-1].tolist(), strict=True)]
    follower, think_s, held, left = (each.tolist() for each in traffic[1:5])
    steps, count = np.maximum(traffic.steps, 0).round().tolist(), len(held)
    sent_s, first_s, ended_s, stall_s, last_step = ([0.0] * count for _ in range(5))
    followers, endings = [(inf, -1)], [(inf, -1)]  # Heaps.
    waiting: deque[int] = deque()
    reading: list[int] = []
    decoding: dict[int, None] = {}  # The oldest first.
    log: list[float] = []
    now_s = cached = step = 0.0
    most, due_s = len(decoding_s) - 1, arrivals[-1][0]
    while count:
        while due_s <= now_s:
            due_s, row = arrivals.pop() if arrivals[-1][0] == due_s else heappop(followers)
            sent_s[row] = due_s
            waiting.append(row)
            due_s = arrivals[-1][0] if arrivals[-1][0] < followers[0][0] else followers[0][0]
        batch = len(decoding)
        if cached > cache_tokens and batch > 1:
            row = decoding.popitem()[0]
            left[row] = held[row] = held[row] + pace * (steps[row] - last_step[row] + step)
            cached, steps[row], last_step[row] = cached - held[row], last_step[row] - step, -now_s
            waiting.appendleft(row)
            continue
        step_s, runs, read = decoding_s[batch] + context_s * cached, 1.0, []
        if reading or waiting:
            room = spare = budget - batch * (1 + width)
            place = 0
            while spare > 0:
                if place == len(reading):
                    if (
                        not waiting
                        or batch + place >= most
                        or (batch + place and cached + held[waiting[0]] > cache_tokens)
                    ):
                        break
                    reading.append(waiting.popleft())
                    cached += held[reading[-1]]
                row, place = reading[place], place + 1
                chunk = min(left[row], spare, longest_chunk)
                step_s += attention_s * chunk * (held[row] - left[row] + chunk / 2)
                spare, left[row] = spare - chunk, left[row] - chunk
                if not left[row]:
                    read.append(row)
            if (chunk := room - spare) > 0:
                step_s += (
                    chunk_s + token_s * chunk + (small_s - token_s) * (chunk if chunk < SMALL_CHUNK else SMALL_CHUNK)
                )
        elif not batch:
            now_s = due_s
            continue
        if not reading:
            runs, until_due = endings[0][0] - step, (due_s - now_s) // step_s + 1 if due_s < inf else inf
            runs = until_due if until_due < runs else runs
            if cached + runs * batch * pace > cache_tokens and batch > 1:
                runs = (cache_tokens - cached) // (batch * pace) + 1
            step_s += context_s * batch * pace * (runs - 1) / 2
        now_s, step, cached = now_s + runs * step_s, step + runs, cached + runs * batch * pace
        log += now_s, step_s, batch, runs
        for row in read:
            reading.remove(row)
            if last_step[row] < 0:
                stall_s[row] = now_s + last_step[row]
            else:
                first_s[row] = now_s
            decoding[row], last_step[row] = None, step + steps[row]
            heappush(endings, (last_step[row], row))
        while endings[0][0] <= step:
            last, row = heappop(endings)
            if last == last_step[row] and row in decoding:  # Otherwise it was preempted since.
                del decoding[row]
                ended_s[row], cached, count = now_s, cached - held[row] - pace * steps[row], count - 1
                if follower[row] >= 0:
                    follows_s = now_s + costs.overhead_s + think_s[follower[row]]
                    heappush(followers, (follows_s, follower[row]))
                    due_s = follows_s if follows_s < due_s else due_s
    return Played(np.array(sent_s), np.array(first_s), np.array(ended_s), np.array(stall_s), np.reshape(log, (-1, 4)))
