"""Collects simulated requests as they end, and gives them as a measurement's records."""

from struct import Struct

import numpy as np

from benchmarks.record_layout import UNFINISHED
from benchmarks.records import Floats, Records
from tuner.policies.traffic import DEADLINE, RATE_LIMITED, SERVER_ERROR, SHED, TIMEOUT, UNAVAILABLE

_MESSAGES = {
    SHED: "Refused, since it would have queued for too long.",
    RATE_LIMITED: "Refused by the rate limit.",
    DEADLINE: "Dropped, with no first token by its deadline.",
    UNAVAILABLE: "Refused, since every replica's breaker was open.",
    SERVER_ERROR: "A fault of the scenario made it fail.",
    TIMEOUT: "It took longer than its timeout.",
    UNFINISHED: "The simulation was stopped.",
}
# A request's number; due, sent, served, first token, ended; prompt, output and asked output tokens; status and cohort.
ROW = Struct("11d")


class Recorder:
    def __init__(self, cohorts: tuple[str, ...], warmup_s: float) -> None:
        labels = dict.fromkeys(["", *_MESSAGES, *_MESSAGES.values(), *cohorts])
        self.label_numbers, self._warmup_s = {label: number for number, label in enumerate(labels)}, warmup_s
        self.rows: list[bytes] = []
        self._parts: list[Records] = []
        self._numbers: list[Floats] = []
        self._waits_s: list[Floats] = []

    def flush(self) -> Records:
        """The requests that ended since the last time."""
        numbers, due_s, sent_s, served_s, first_s, ended_s, prompt, output, asked, status, cohort = (
            np.frombuffer(b"".join(self.rows)).reshape(-1, ROW.size // 8).T
        )
        self.rows.clear()
        part = Records.from_columns(
            labels=tuple(self.label_numbers),
            due_s=due_s,
            sent_s=sent_s,
            ended_s=ended_s,
            ttft_s=first_s - due_s,
            e2e_s=np.where(status == 0, ended_s - due_s, np.nan),
            prompt_tokens=prompt,
            output_tokens=output,
            asked_output_tokens=asked,
            status=status,
            error=np.where(status == 0, 0, status + len(_MESSAGES)),
            cohort=cohort,
        )
        self._parts.append(part)
        self._numbers.append(numbers.copy())
        self._waits_s.append((served_s - due_s)[(status == 0) & (due_s >= self._warmup_s)])
        return part

    def finish(self) -> tuple[Records, Floats]:
        """All records, and how long each measured success waited for its service to begin."""
        self.flush()
        records = Records(np.concatenate([part.rows for part in self._parts]), tuple(self.label_numbers))
        self._parts.clear()
        return records.where(np.argsort(np.concatenate(self._numbers))), np.concatenate(self._waits_s)
