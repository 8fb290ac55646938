"""The parent's side of a load: starts the processes together, and collects what they record."""

import contextlib
import math
import os
import queue
import secrets
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import islice
from typing import IO, Protocol, Self

import msgspec
import numpy as np

from benchmarks.deadlines import Deadline, current_deadline
from benchmarks.errors import CannotMeasure, Disturbed, Stopped
from benchmarks.load.messages import Batch, Plan, Ready, Start, frame, read_message
from benchmarks.power.log import PowerLog
from benchmarks.processes import environment_without_secrets, python_module
from benchmarks.records import ROW_DTYPE, Records
from benchmarks.reports.conditions import ClientState
from benchmarks.workloads.data import Trace
from benchmarks.workloads.schedule import shapes

_TOKENS_PER_PROCESS_S = 30_000  # Leaves a process about half of its core, for bursts.
_USERS_PER_PROCESS = 384
_TOKENS_LIKE_A_REQUEST = 10  # In what they cost us.
_READY_TIMEOUT_S = 30.0
_READY_POLL_S = 0.25
_START_DELAY_S = 0.02
_MOST_SILENCE_S = 10.0  # A load process reports ten times a second.
_MOST_SILENCE_AFTER_STOP_S = 3.0
_MOST_STILL_S = 3.75  # What is sent while the parent is frozen may never be stored, nor may the second before.


@dataclass(frozen=True, slots=True, kw_only=True)
class Progress:
    elapsed_s: float
    records: Records  # Of the requests that ended since the last progress.
    in_flight: int
    power: PowerLog | None = None  # What the meter has said so far.


def process_count(plan: Plan, cores: int) -> int:
    load, data = plan.load, plan.workload.data
    if load.max_in_flight:  # One limit cannot be shared exactly between processes.
        return 1
    if load.concurrency:
        needed = load.concurrency / _USERS_PER_PROCESS
    elif isinstance(data, Trace) and load.replays_trace:
        rows, span_s = load.trace_rows(data), max(load.replay_span_s(data), 1.0)
        needed = sum(data.outputs[rows.start : rows.stop]) / span_s / _TOKENS_PER_PROCESS_S
    else:
        arrivals = (first.turns for first in islice(shapes(plan.workload, load.seed), 50))
        tokens = np.mean([sum(turn.output_tokens + _TOKENS_LIKE_A_REQUEST for turn in each) for each in arrivals])
        needed = (load.rate_rps or 0) * float(tokens) / _TOKENS_PER_PROCESS_S
    # One core is left to the parent, and to a server on the same machine.
    wanted = load.processes or max(1, min(math.ceil(needed), cores - 1))
    return min(wanted, load.concurrency or wanted)


def divided(plan: Plan, *, machines: int = 1) -> Plan:
    """With its shards, of which each machine runs as many, and the nonce that keeps its text fresh."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    each = math.ceil(process_count(plan, 1 + (cores - 1) * machines) / machines)
    each = min(each, (plan.load.concurrency or each * machines) // machines)
    return msgspec.structs.replace(plan, nonce=secrets.token_hex(8), shards=each * machines)


class Generator(contextlib.AbstractContextManager, Protocol):
    """A context in which the load runs. Call `collect` until `finished`."""

    failure: CannotMeasure | None  # Set when a part of it dies; what that had sent is still collected.

    @property
    def elapsed_s(self) -> float: ...

    @property
    def finished(self) -> bool: ...

    @property
    def stopped_at_s(self) -> float | None: ...

    @property
    def client_state(self) -> ClientState: ...

    def collect(self, wait_s: float) -> Progress:
        """Waits that long, or until the load is finished."""

    def stop(self) -> None:
        """The requests in flight are recorded as unfinished."""


class LoadGenerator:
    """Load from this machine. Given `shards`, it runs only those of a divided plan.

    `should_stop` is asked while the processes get ready. `start_time` then gives a time on the monotonic clock.
    """

    def __init__(
        self,
        plan: Plan,
        *,
        shards: range | None = None,
        start_time: Callable[[], float] = lambda: time.monotonic() + _START_DELAY_S,
        should_stop: Callable[[], bool] = lambda: False,
    ) -> None:
        self._plan = plan if shards else divided(plan)
        self._shards, self._start_time, self._should_stop = shards or range(self._plan.shards), start_time, should_stop
        self._processes: list[subprocess.Popen[bytes]] = []
        self._orders: list[IO[bytes]] = []  # A pipe to each. Its input carries its deadlines.
        self._inbox: queue.SimpleQueue[tuple[int, Ready | Batch | None]] = queue.SimpleQueue()
        self._latest: dict[int, Batch] = {}
        self._heard_at_s = [0.0] * len(self._shards)
        self._silences_s = [0.0] * len(self._shards)
        self._most_silence_s = _MOST_SILENCE_S
        self._stopped_at_s: float | None = None
        self._cleanup = contextlib.ExitStack()
        self._start_at = 0.0
        self.failure: CannotMeasure | None = None

    def __enter__(self) -> Self:
        with contextlib.ExitStack() as cleanup:
            self._stderr = cleanup.enter_context(tempfile.TemporaryFile())
            cleanup.callback(self._end_processes)
            self._prepare()
            self._start_at = self._start_time()
            self._start(cleanup.enter_context(current_deadline().shortened(_MOST_STILL_S)))
            self._cleanup = cleanup.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    @property
    def elapsed_s(self) -> float:
        return time.monotonic() - self._start_at

    @property
    def finished(self) -> bool:
        return self.failure is not None or sum(batch.final for batch in self._latest.values()) == len(self._shards)

    @property
    def stopped_at_s(self) -> float | None:
        stops_s = [self._stopped_at_s, *(batch.stopped_at_s for batch in self._latest.values())]
        return min((each for each in stops_s if each is not None), default=None)

    @property
    def client_state(self) -> ClientState:
        batches = self._latest.values()
        return ClientState(
            processes=len(self._shards),
            cpu_share=max((batch.cpu_s for batch in batches), default=0.0) / max(self.elapsed_s, 0.1),
            resent=sum(batch.resent for batch in batches),
            shortage=next((batch.shortage for batch in batches if batch.shortage), ""),
        )

    def collect(self, wait_s: float) -> Progress:
        until, parts = time.monotonic() + wait_s, []
        # Only our own waiting counts as their silence: if the whole machine stood still, they are not to blame.
        self._silences_s = [each + max(wait_s, 0) for each in self._silences_s]
        while not self.finished:
            try:
                shard, batch = self._inbox.get(timeout=max(until - time.monotonic(), 0))
            except queue.Empty:
                self._notice_freeze()
                break
            if isinstance(batch, Batch):
                self._latest[shard], self._heard_at_s[shard], self._silences_s[shard] = batch, self.elapsed_s, 0.0
                rows, gaps = np.frombuffer(batch.rows, ROW_DTYPE), np.frombuffer(batch.gaps, "<u4")
                parts.append(Records(rows, batch.labels, gaps))
            elif not self._has_ended(shard):
                self.failure, self._stopped_at_s = self._death(shard), self._heard_at_s[shard]
        in_flight = sum(batch.in_flight for batch in self._latest.values())
        return Progress(elapsed_s=self.elapsed_s, records=Records.join(parts), in_flight=in_flight)

    def stop(self) -> None:
        self._most_silence_s = _MOST_SILENCE_AFTER_STOP_S
        self._close(process.stdin for process in self._processes)

    def _close(self, pipes: Iterable[IO[bytes] | None]) -> None:
        for pipe in filter(None, pipes):
            with contextlib.suppress(OSError):
                pipe.close()

    def _prepare(self) -> None:
        for shard in range(len(self._shards)):
            theirs, ours = os.pipe()
            self._orders.append(os.fdopen(ours, "wb", buffering=0))
            process = subprocess.Popen(
                [*python_module("benchmarks.load"), str(theirs)],
                pass_fds=[theirs],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=self._stderr,
                env=environment_without_secrets(),
                process_group=0,  # Ctrl-C is for the parent, which then stops the load in good order.
            )
            os.close(theirs)
            self._processes.append(process)
            threading.Thread(target=self._read, args=(shard, process), daemon=True).start()
        for _ in self._processes:
            self._wait_for_one()

    def _wait_for_one(self) -> None:
        for _ in range(round(_READY_TIMEOUT_S / _READY_POLL_S)):
            with contextlib.suppress(queue.Empty):
                shard, message = self._inbox.get(timeout=_READY_POLL_S)
                if message is None:
                    raise self._death(shard)
                return
            if self._should_stop():
                raise Stopped
        raise Disturbed("A load process did not get ready. Check that this machine has CPU free.")

    def _start(self, deadline: Deadline) -> None:
        for shard, process in enumerate(self._processes):
            self._send(shard, Start(self._start_at, deadline.until))
            assert process.stdin
            deadline.send_to(process.stdin)

    def _send(self, shard: int, message: Plan | Start) -> None:
        pipe = self._processes[shard].stdin
        assert pipe
        with contextlib.suppress(BrokenPipeError, ValueError):  # Its reader reports the death.
            pipe.write(frame(message))
            pipe.flush()

    def _read(self, shard: int, process: subprocess.Popen[bytes]) -> None:
        assert process.stdout
        # From this thread, because a plan can be more than the pipe holds, and a frozen process never reads it.
        self._send(shard, msgspec.structs.replace(self._plan, shard=self._shards[shard]))
        with process.stdout:
            while (message := read_message(process.stdout)) is not None:
                self._inbox.put((shard, message))
        self._inbox.put((shard, None))

    def _has_ended(self, shard: int) -> bool:
        return shard in self._latest and self._latest[shard].final

    def _notice_freeze(self) -> None:
        for shard, silence_s in enumerate(self._silences_s):
            if silence_s > self._most_silence_s and not self._has_ended(shard):
                self._stopped_at_s = self._heard_at_s[shard]
                self.failure = Disturbed(
                    f"A load process of tailtuner's stopped responding for {silence_s:.0f} s, so the run was ended. "
                    "The server is not at fault. Check that nothing pauses this machine's processes, and that it has "
                    "CPU and memory free."
                )

    def _death(self, shard: int) -> Disturbed:
        status = self._processes[shard].wait()
        self._stderr.seek(0)
        last_line = self._stderr.read().decode(errors="replace").strip().rpartition("\n")[2]
        cause = last_line or f"exit status {status}"
        return Disturbed(
            f"A load process ended early ({cause}). The server is not at fault. Check this machine's memory and limits."
        )

    def _end_processes(self) -> None:
        for process in self._processes:
            process.kill()
            process.wait()
        # Only now: closing a pipe waits for whoever is writing to it.
        self._close([*self._orders, *(process.stdin for process in self._processes)])
