"""Reads and changes the knobs of a server that answers /tailtuner/knobs."""

import contextlib
import threading
import time
from collections.abc import Iterator, Mapping
from typing import Any, Literal

import httpx
import msgspec

from benchmarks.deadlines import in_background
from benchmarks.endpoint import Endpoint
from benchmarks.engines.knobs import Knobs, format_knobs
from benchmarks.errors import CannotMeasure, Disturbed
from benchmarks.http_client import ask, control_client
from benchmarks.server_info import MAX_MESSAGE_CHARS, error_text
from benchmarks.vllm_plugin import ADMISSION_KNOBS, NO_LIMIT, ROUTE, TOKEN_VARIABLE

TTL_S = 30.0

_TIMEOUT_S = 20.0  # The engine answers between steps, and a long prompt's step takes seconds on a CPU.
_RENEWALS_PER_TTL = 6
_RELEASE_TTL_S = 1.0


class LiveState(msgspec.Struct, frozen=True):
    format: Literal[1] = 1
    knobs: dict[str, Any] = {}  # In force, live or not.
    limits: dict[str, tuple[int, int]] = {}  # The live ones, each from and to.
    problem: str = ""  # Why there are none.
    standing: dict[str, Any] = {}  # What the knobs lapse to. A server need not say.

    @property
    def settings(self) -> Knobs:
        """The knobs as a command would name them: an admission limit that is off is absent."""
        off = {name for name in ADMISSION_KNOBS if self.knobs.get(name) == NO_LIMIT}
        return {name: value for name, value in self.knobs.items() if isinstance(value, int | float) and name not in off}

    @property
    def lasting(self) -> dict[str, Any]:
        """The knobs once those that are only held for a trial have lapsed."""
        return self.knobs | self.standing

    def allows(self, knobs: Mapping[str, Any]) -> bool:
        return all(
            name in self.limits and isinstance(value, int) and self.limits[name][0] <= value <= self.limits[name][1]
            for name, value in knobs.items()
        )


def read_live(endpoint: Endpoint) -> LiveState | None:
    """None where we may not use the route. Where it does not work, the state says why."""
    if not endpoint.live_token:
        return LiveState(problem=endpoint.live_problem) if endpoint.live_problem else None
    try:
        state = _exchange(endpoint)
    except CannotMeasure as error:
        return LiveState(problem=str(error))
    problem = endpoint.redact(state.problem)[:MAX_MESSAGE_CHARS] or "The server offers no live knob."
    return msgspec.structs.replace(state, problem="" if state.limits else problem)


def set_live(endpoint: Endpoint, knobs: Knobs, ttl_s: float | None = None) -> LiveState:
    """Returns once they are in force. Without a TTL, they stand until the server ends."""
    state = _exchange(endpoint, {"knobs": knobs} | ({"ttl_s": ttl_s} if ttl_s else {}))
    if missing := _missing(knobs, state):
        raise CannotMeasure(f"The server was given {missing}, and does not have it. {state.problem}".strip())
    return state


class Hold:
    """Trial knobs, which lapse by themselves if we die."""

    def __init__(self, endpoint: Endpoint, ttl_s: float) -> None:
        self._endpoint, self._ttl_s, self._lock = endpoint, ttl_s, threading.Lock()
        state = _exchange(endpoint)
        found = state.settings | state.standing  # One with no value is a limit that is off.
        self._before = {name: found.get(name, high) for name, (_, high) in state.limits.items()}
        self.knobs: Knobs = {}
        self._sure_until, self._problem = 0.0, ""

    def change(self, knobs: Knobs) -> None:
        """Holds these instead. One that is no longer named goes back."""
        with self._lock:
            # With a TTL, since what we found may itself have been a dead job's trial, and must not come to stand.
            if released := {name: self._before[name] for name in self.knobs.keys() - knobs.keys()}:
                set_live(self._endpoint, released, _RELEASE_TTL_S)
            self.knobs = {name: knobs[name] for name in knobs if name in self._before}
            self._renew(knobs)
            self._problem = ""

    def check(self) -> None:
        """Raises unless the knobs have been in force ever since the last change, as far as the renewals show."""
        if self.knobs and (problem := self._problem or self._lateness()):
            raise Disturbed(f"The live knobs did not hold: {problem}")

    def renew_until(self, done: threading.Event) -> None:
        while not done.wait(self._ttl_s / _RENEWALS_PER_TTL):
            with self._lock, contextlib.suppress(CannotMeasure):  # One that fails does no harm while the TTL lasts.
                if self.knobs:
                    if missing := _missing(self.knobs, _exchange(self._endpoint)):
                        self._problem = f"the server lost {missing}. It restarted, or someone else changed them."
                    self._renew(self.knobs)

    def _renew(self, knobs: Knobs) -> None:
        sent_at = time.monotonic()
        if knobs:
            set_live(self._endpoint, knobs, self._ttl_s)
        self._problem, self._sure_until = self._problem or self._lateness(), sent_at + self._ttl_s

    def _lateness(self) -> str:
        is_late = time.monotonic() > self._sure_until
        return f"they could not be renewed within {self._ttl_s:g} s. Check the way to the server." if is_late else ""


@contextlib.contextmanager
def holding(endpoint: Endpoint, knobs: Knobs, *, ttl_s: float = TTL_S) -> Iterator[Hold]:
    hold = Hold(endpoint, ttl_s)
    try:
        hold.change(knobs)
        with in_background(hold.renew_until, patience_s=0):
            yield hold
    finally:
        with contextlib.suppress(CannotMeasure):  # Then they lapse.
            hold.change({})


def _missing(knobs: Knobs, state: LiveState) -> str:
    return format_knobs({name: value for name, value in knobs.items() if state.knobs.get(name) != value})


def _exchange(endpoint: Endpoint, change: dict[str, Any] | None = None) -> LiveState:
    try:
        with control_client(endpoint) as client:
            client.headers["authorization"] = f"Bearer {endpoint.live_token}"
            answer = ask(client, ROUTE, change, method="PUT", timeout_s=_TIMEOUT_S)
    except httpx.HTTPError as error:
        raise CannotMeasure(f"The server's {ROUTE} gave no answer ({endpoint.redact(str(error))}).") from None
    with contextlib.suppress(msgspec.ValidationError):
        return msgspec.convert(answer.json(), LiveState)
    if answer.status in (401, 403):
        raise CannotMeasure(f"The server refused the token for {ROUTE}. Check its {TOKEN_VARIABLE}.")
    if answer.may_be_misrouted:
        raise CannotMeasure(
            f"The server has no {ROUTE}: it is not vLLM, or was started without tailtuner's plug-in and its token."
        )
    said = "an answer in another format" if answer.status == 200 else endpoint.redact(error_text(answer.body))
    raise CannotMeasure(f"The server's {ROUTE} gave HTTP {answer.status}: {said.rstrip('.')}.")
