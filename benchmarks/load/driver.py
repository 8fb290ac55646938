"""The event loop of a load process. Sends come first: a read can wait a little, because the kernel has stamped it."""

import math
import select
import selectors
import struct
from collections import deque
from collections.abc import Callable
from operator import itemgetter
from time import monotonic, process_time, sleep, time
from typing import Any

from benchmarks.endpoint import Endpoint
from benchmarks.load.connection import KERNEL_STAMPS, Connection, Peer
from benchmarks.load.feeds import Feed
from benchmarks.load.messages import Batch, Plan, Steer
from benchmarks.load.pool import Pool
from benchmarks.load.reply import Failure
from benchmarks.load.request import Request
from benchmarks.record_layout import FIELDS, ONE_OF_MANY, ROW_FORMAT, UNFINISHED, pack_gaps

_pack, _in_order = struct.Struct(ROW_FORMAT).pack, itemgetter(*dict(FIELDS))
_MAX_MESSAGES_PER_KIND = 20
_LONGEST_WAIT_S = 0.004  # A wait that overruns this shows that the process was not running.
_CROWD = 100  # Requests in flight.
_NAP_S = 0.0005
_LONGEST_TURN_S, _HURRYING_SHARE = 0.002, 0.1  # Of reading in order, and of our time.
_CLOCKS_APART_S = 0.00002
_CHORE_INTERVAL_S = 0.1
_LOOK_AHEAD_S = 0.25
_TLS_HEAD_START_S = 1.75  # Until replies free connections, each request needs a handshake: too dear at a high rate.
_LONGEST_PREPARATION_S = {False: 1.0, True: 6.0}  # Without TLS, and with it.
_MAX_SPARE_CONNECTIONS = 256
_OVERDUE_PER_BATCH = 10_000
_STOPPED = Failure(UNFINISHED, "The run was stopped first.")
_HANDED_ON = Failure(UNFINISHED, "It went on after this trial.")


class Driver:
    def __init__(self, plan: Plan, peer: Peer, report: Callable[[Batch], None]) -> None:
        self._load, self._report, self._goes_on = plan.load, report, plan.goes_on
        self._is_measuring = True
        self._is_secure = peer.tls is not None
        self._closed_loop = plan.load.concurrency is not None
        self._feed = Feed(plan)
        self.selector = selectors.DefaultSelector()
        self._pool = Pool(peer, self.selector, self)
        self._recorder = _Recorder(plan.endpoint)
        self._limit = plan.load.max_in_flight or math.inf
        self._unsent: deque[Request] = deque()  # Due, and waiting for a connection.
        self._busy: dict[Connection, None] = {}
        self._silent: set[Connection] = set()  # Those that may be awaiting a first token.
        self._in_flight = self._resent = 0
        self._awaited = 0  # In flight, and due before the window's end.
        self._last_due_s = plan.load.last_due_s
        self._slot_freed_at = self._start_at = self._cpu_at_start_s = 0.0
        self._server_closes = self._distrusts_reuse = self.keeps_alive = self.lingers = False
        self._stopped_at: float | None = None
        self.watched_until = self._polled_at = monotonic()
        self.wall_clock_ahead_s = time() - monotonic()

    def prepare(self) -> None:
        """Opens the connections that the first requests need."""
        give_up_at, expected = monotonic() + _LONGEST_PREPARATION_S[self._is_secure], -1
        while monotonic() < give_up_at:
            before, expected = expected, self._look_ahead(_TLS_HEAD_START_S if self._is_secure else 0.0)
            if before == expected and not self._pool.opening:
                break
            self._poll(0.001 if self._pool.opening else 0.0, sending=False)

    def run(self, start_at: float) -> None:
        self._start_at, self._cpu_at_start_s = start_at, process_time()
        self.watched_until = self._polled_at = chores_at = look_ahead_at = monotonic()
        while self._stopped_at is None and (self._goes_on or self._awaited or self._feed.next_due_s < self._last_due_s):
            self._send_due()
            now = monotonic()
            if now >= look_ahead_at:
                look_ahead_at = now + 0.001
                self._look_ahead(now - self._start_at)
            if now >= chores_at:
                chores_at = now + _CHORE_INTERVAL_S
                self._expire(now)
                batch = self._batch()
                if self._is_measuring:
                    self._report(batch)
            next_at = self._start_at + self._feed.next_due_s if self._in_flight < self._limit else math.inf
            self._poll(min(next_at - monotonic(), _LONGEST_WAIT_S), sending=True)
        if self._stopped_at is not None:
            self._record_unfinished(self._stopped_at)
        self._report(self._batch(final=True))

    def stop(self) -> None:
        self._stopped_at = self._stopped_at or monotonic()

    def steer(self, order: Steer) -> None:
        """Measures another load from now on, with the requests in flight but without their earlier gaps."""
        self._feed.steer(order.load, order.at - self._start_at)
        self._load, self._last_due_s, self._start_at = order.load, order.load.last_due_s, order.at
        self._cpu_at_start_s, self._resent, self._pool.shortage = process_time(), 0, ""
        self._awaited, self._is_measuring = self._in_flight, True
        self._recorder.drain()
        for request in self._requests_in_flight():
            request.is_awaited = True
            request.reply.forget_gaps()

    def cut(self) -> None:
        """Ends the measurement, and not the load."""
        at = monotonic()
        for request in self._requests_in_flight():
            request.reply.gaps.wait_until(self._polled_at)
            self._recorder.add(request, _HANDED_ON, ended_at=at, start_at=self._start_at)
        if self._load.max_in_flight and not self._closed_loop:
            self._record_overdue(at)
        self._report(self._batch(final=True))
        self._is_measuring = False

    def opened(self, connection: Connection) -> None:
        self._pool.put(connection)
        if self._closed_loop and self._unsent:  # A user's request is due only once there is a line to send it on.
            self._unsent[0].due_at = self._unsent[0].released_at = monotonic()
        self._send_waiting()

    def open_failed(self, connection: Connection, failure: Failure) -> None:
        if len(self._unsent) > len(self._pool.opening):
            self._finish(self._unsent.popleft(), failure, monotonic())

    def closed(self, connection: Connection) -> None:
        self._pool.forget(connection)
        self._busy.pop(connection, None)
        self._silent.discard(connection)

    def answered(self, connection: Connection, request: Request, failure: Failure | None, at: float) -> None:
        self.keeps_alive = self.keeps_alive or connection.replies > 1
        if self._distrusts_reuse:
            connection.close()
        if connection.is_closed:
            self._server_closes = self._server_closes or failure is None
        else:
            del self._busy[connection]
            self._pool.put(connection)
        self._finish(request, failure, at)

    def unread(self, request: Request) -> None:
        request.resent = self._server_closes = True
        self._resent += 1
        self._unsent.appendleft(request)
        if not self.keeps_alive:
            self._distrusts_reuse = True
            for used in [each for each in self._pool.idle if each.replies]:
                used.close()

    def _poll(self, wait_s: float, *, sending: bool) -> None:
        called_at, wait_s = monotonic(), max(wait_s, 0.0)
        if wait_s and KERNEL_STAMPS and self._in_flight > _CROWD:
            # Being woken for every token costs both ends more than reading it does, and the stamps lose nothing.
            sleep(min(wait_s, _NAP_S))
            wait_s = 0.0
        elif wait_s:  # epoll rounds its timeout up to a millisecond, and after a pause it returns without looking.
            select.select([self.selector], [], [], wait_s)
        wall_at, now = time(), monotonic()
        if time() - wall_at < _CLOCKS_APART_S:  # Otherwise we were interrupted between the two.
            self.wall_clock_ahead_s = wall_at - now
        self.watched_until, self._polled_at = self._polled_at + min(now - called_at, wait_s), now
        hurry_at = now + _LONGEST_TURN_S
        for key, events in self.selector.select(0):
            key.data(events)
            if sending and (now := monotonic()) > hurry_at:
                self._hurry(now)
                hurry_at = now + _LONGEST_TURN_S + (monotonic() - now) / _HURRYING_SHARE
            if sending and (self._unsent or now >= self._start_at + self._feed.next_due_s):
                self._send_due()

    def _hurry(self, now: float) -> None:
        """When we fall behind, new connections and first tokens go out of turn, so that TTFT stays true."""
        self._look_ahead(now - self._start_at)
        self._silent = {each for each in self._silent if each.request and not each.request.reply.outputs}
        urgent, poller = {each.descriptor: each for each in (*self._silent, *self._pool.opening)}, select.poll()
        for descriptor, connection in urgent.items():
            poller.register(descriptor, select.POLLOUT if connection.is_connecting else select.POLLIN)
        for descriptor, _ in poller.poll(0):
            urgent[descriptor].on_ready(selectors.EVENT_READ)

    def _send_due(self) -> None:
        feed = self._feed
        while self._stopped_at is None and self._in_flight < self._limit:
            due_at = self._start_at + feed.next_due_s
            if due_at > monotonic():
                break
            is_awaited, request = feed.next_due_s < self._last_due_s, feed.take()
            request.is_awaited = is_awaited
            self._awaited += is_awaited
            request.due_at, request.released_at = due_at, max(due_at, self._slot_freed_at)
            self._in_flight += 1
            self._unsent.append(request)
            self._send_waiting()
            if self._unsent:  # Out of connections: let the loop open some before taking more.
                break
        self._send_waiting()
        if self._unsent:
            self._top_up(spare=0)

    def _send_waiting(self) -> None:
        while self._unsent and self._stopped_at is None and (connection := self._pool.take()):
            self._busy[connection] = None
            self._silent.add(connection)
            connection.send(self._unsent.popleft())

    def _look_ahead(self, now_s: float) -> int:
        expected = self._feed.prepare(now_s + max(_LOOK_AHEAD_S, 2 * self._pool.handshake_s))
        if self._server_closes and self._closed_loop:
            expected += min(self._in_flight, _MAX_SPARE_CONNECTIONS)
        room = self._limit if self._server_closes else self._limit - self._in_flight
        self._top_up(spare=int(min(expected, room)))
        return expected + len(self._pool.idle)

    def _top_up(self, *, spare: int) -> None:
        failure = self._pool.top_up(needed=len(self._unsent), spare=spare)
        if failure and self._unsent:
            self._finish(self._unsent.popleft(), failure, monotonic())

    def _finish(self, request: Request, failure: Failure | None, at: float) -> None:
        if failure:  # Silence counts only as far as we have looked.
            request.reply.gaps.wait_until(min(at, self._polled_at))
        self._awaited -= request.is_awaited
        if request.is_awaited or self._goes_on:
            self._recorder.add(request, failure, ended_at=at, start_at=self._start_at)
        if self._in_flight == self._limit:
            self._slot_freed_at = at
        self._in_flight -= 1
        self._feed.ended(request, at - self._start_at, ok=failure is None)

    def _expire(self, now: float) -> None:
        self._pool.expire(now)
        oldest_allowed = now - self._load.timeout_s
        timeout = Failure("timeout", f"No complete reply within {self._load.timeout_s:g} s.")
        for connection in list(self._busy):
            request = connection.request
            assert request
            if request.reply.done:
                if now - connection.read_at > _CHORE_INTERVAL_S:  # The stream is over, but the response stays open.
                    self.lingers = self.lingers or not (self.keeps_alive or request.reply.failure)
                    connection.abandon(request.reply.close(whole=False))
            elif request.released_at < oldest_allowed:
                connection.abandon(timeout)
        while self._unsent and self._unsent[0].released_at < oldest_allowed:
            self._finish(self._unsent.popleft(), timeout, now)

    def _requests_in_flight(self) -> list[Request]:
        return [*(each.request for each in self._busy if each.request), *self._unsent]

    def _record_unfinished(self, at: float) -> None:
        for connection in list(self._busy):
            assert connection.request
            reply = connection.request.reply
            connection.abandon(reply.close(whole=False) if reply.done else _STOPPED)
        while self._unsent:
            self._finish(self._unsent.popleft(), _STOPPED, at)
        self._record_overdue(at)

    def _record_overdue(self, at: float) -> None:
        overdue = self._feed.overdue(min(at - self._start_at, self._last_due_s - 1e-9))
        for number, (due_s, request) in enumerate(overdue):
            if number % _OVERDUE_PER_BATCH == 0:  # There can be millions, and silence would be taken for a freeze.
                self._report(self._batch())
            request.due_at = self._start_at + due_s
            self._recorder.add(request, _STOPPED, ended_at=at, start_at=self._start_at)

    def _batch(self, *, final: bool = False) -> Batch:
        return Batch(
            **self._recorder.drain(),
            in_flight=0 if final and not self._goes_on else self._in_flight,
            cpu_s=process_time() - self._cpu_at_start_s,
            resent=self._resent,
            shortage=self._pool.shortage,
            stopped_at_s=None if self._stopped_at is None else self._stopped_at - self._start_at,
            is_settled=not (self._awaited or self._feed.next_due_s < self._last_due_s),
            final=final,
        )


class _Recorder:
    """Packs ended requests into rows, ready for the pipe to the parent."""

    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint
        self._rows, self._gaps = bytearray(), bytearray()
        self._labels = {"": 0}
        self._messages: dict[str, dict[str, str]] = {}

    def add(self, request: Request, failure: Failure | None, *, ended_at: float, start_at: float) -> None:
        reply, shape, due_at = request.reply, request.shape, request.due_at
        # On a fast link the kernel's stamp and ours can cross by microseconds.
        first_at = math.nan if reply.first_at is None else max(reply.first_at, request.sent_at)
        last_at = math.nan if failure else max(reply.last_at, first_at)
        row = {
            "due_s": due_at - start_at,
            "sent_s": request.sent_at - start_at,
            "ended_s": (ended_at if failure else last_at) - start_at,
            "ttft_s": first_at - due_at,
            "e2e_s": last_at - due_at,
            "lag_s": request.sent_at - request.released_at + request.blind_s,
            "prompt_tokens": reply.prompt_tokens or shape.prompt_tokens,
            "output_tokens": reply.usage_tokens or reply.outputs,
            "asked_prompt_tokens": shape.prompt_tokens,
            "asked_output_tokens": shape.output_tokens,
            "status": self._label(failure.kind) if failure else 0,
            "error": self._label(self._message(failure)) if failure else 0,
            "cohort": self._label(shape.cohort),
            "estimated": reply.usage_tokens is None,
            "burst_tokens": reply.burst_tokens,
            "max_itl_s": reply.gaps.longest_s,
            "stall_ended_s": reply.gaps.longest_ended_at - due_at,
            "gaps_at": len(self._gaps) // 4,
            "gap_bins": len(reply.gaps.counts),
            "gap_lag_s": reply.gap_lag_s,
            "choices": reply.choices,
            "session": request.session,
            "turn": shape.turn,
            "turns": request.turns,
            "reusable_tokens": request.reusable_tokens,
            "cached_tokens": reply.cached_tokens,
        }
        self._rows += _pack(*_in_order(row))
        self._gaps += pack_gaps(reply.gaps.counts)

    def drain(self) -> dict[str, Any]:
        drained = {"rows": bytes(self._rows), "labels": list(self._labels), "gaps": bytes(self._gaps)}
        self._rows, self._labels, self._gaps = bytearray(), {"": 0}, bytearray()
        return drained

    def _label(self, text: str) -> int:
        return self._labels.setdefault(text, len(self._labels))

    def _message(self, failure: Failure) -> str:
        known = self._messages.setdefault(failure.kind, {})
        if failure.message not in known:
            if len(known) >= _MAX_MESSAGES_PER_KIND:
                return ONE_OF_MANY
            known[failure.message] = self._endpoint.redact(failure.message)
        return known[failure.message]
