"""A vLLM plug-in that changes knobs while the server runs, through GET and PUT /tailtuner/knobs.

This file travels alone to the server, so it imports only what vLLM brings, and nothing of ours. The emulator serves
the route with its first half. Each engine keeps the knobs and changes them between steps; no code is added to a step.
"""

import asyncio
import contextlib
import hashlib
import hmac
import logging
import os
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from typing import Annotated, Any

import msgspec

ROUTE = "/tailtuner/knobs"
TOKEN_VARIABLE = "TAILTUNER_LIVE_TOKEN"
DIGEST_VARIABLE = "TAILTUNER_LIVE_TOKEN_SHA256"  # For where others can read a server's variables, as in a Deployment.
NO_LIMIT = 2**31 - 1  # How the route writes an admission limit that is off.
ADMISSION_KNOBS = ("max_num_queued_reqs", "max_num_queued_tokens")

_MOST_BODY_BYTES = 2**16
_TIMER_SLACK_S = 0.02
_CAPS = {"max_num_seqs": "max_num_active_seqs", "max_num_batched_tokens": "max_num_scheduled_tokens"}
_STOCK_SCHEDULERS = ("vllm.v1.core.sched.scheduler", "vllm.v1.core.sched.async_scheduler")
_DRAFTERS_OF_ANY_WIDTH = ("eagle", "eagle3", "mtp", "draft_model")

Values = dict[str, int]
State = dict[str, Any]  # The route's answer.

logger = logging.getLogger("vllm.tailtuner")


class Change(msgspec.Struct, forbid_unknown_fields=True):  # A misspelt ttl_s must not make a trial permanent.
    knobs: Values
    ttl_s: Annotated[float, msgspec.Meta(gt=0, le=86_400)] | None = None


class EngineKnobs:
    """One engine's knobs: those that stand, and above them those that will lapse."""

    def __init__(self, knobs: Values, limits: dict[str, tuple[int, int]], apply: Callable[[Values], None]) -> None:
        self.in_force, self._standing, self._limits, self._apply = knobs, dict(knobs), limits, apply
        self._lapses_at: dict[str, float] = {}

    def exchange(self, knobs: Values, ttl_s: float | None) -> State:
        now = time.monotonic()
        self._standing = self._standing if ttl_s else self._standing | knobs
        self._lapses_at |= dict.fromkeys(knobs, now + (ttl_s or 0))
        self._lapses_at = {name: at for name, at in self._lapses_at.items() if at > now}
        wanted = self._standing | {name: knobs.get(name, self.in_force[name]) for name in self._lapses_at}
        if wanted != self.in_force:
            self._apply(wanted)
            self.in_force = wanted
        return {"format": 1, "knobs": self.in_force, "limits": self._limits, "standing": self._standing}


class Route:
    """Answers the route in front of an ASGI application. `exchange` is that of `EngineKnobs`, wherever they are."""

    def __init__(self, app: Any, exchange: Callable[[Values, float | None], Awaitable[State]]) -> None:
        self._app, self._exchange, self._digests = app, exchange, token_digests()
        self._limits: dict[str, Any] = {}
        self._tasks: set[asyncio.Task[Any]] = set()  # The event loop holds them only weakly.

    async def __call__(self, scope: dict[str, Any], receive: Any, send: Any) -> None:
        if scope["type"] != "http" or scope["path"].removeprefix(scope.get("root_path", "").rstrip("/")) != ROUTE:
            return await self._app(scope, receive, send)
        scheme, _, token = dict(scope["headers"]).get(b"authorization", b"").partition(b" ")
        is_known = any(hmac.compare_digest(hashlib.sha256(token).hexdigest().encode(), each) for each in self._digests)
        if not (is_known and scheme.lower() == b"bearer"):
            status, answer = _refusal(401, f"Send the server's {TOKEN_VARIABLE} as a bearer token.")
        elif scope["method"] == "GET":
            status, answer = 200, await self._exchange({}, None)
        else:
            status, answer = await self._put(receive) if scope["method"] == "PUT" else _refusal(405, "Use GET or PUT.")
        await send(
            {"type": "http.response.start", "status": status, "headers": [(b"content-type", b"application/json")]}
        )
        await send({"type": "http.response.body", "body": msgspec.json.encode(answer)})

    def spawn(self, work: Any) -> None:
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.discard)

    async def _put(self, receive: Any) -> tuple[int, State]:
        body, more = b"", True
        while more and len(body) < _MOST_BODY_BYTES:
            message = await receive()
            body, more = body + message.get("body", b""), message.get("more_body", False)
        try:
            change = msgspec.json.decode(body, type=Change)
        except ValueError as error:
            return _refusal(400, f'{error}. Send JSON such as {{"knobs": {{"max_num_seqs": 8}}, "ttl_s": 30}}.')
        self._limits = self._limits or (await self._exchange({}, None))["limits"]
        for name, value in change.knobs.items():
            if name not in self._limits:
                return _refusal(400, f"{name} is not live here. Those that are: {', '.join(self._limits) or 'none'}.")
            low, high = self._limits[name]
            if not low <= value <= high:
                return _refusal(400, f"{name} can be from {low} to {high} while this server runs, and not {value}.")
        state = await self._exchange(change.knobs, change.ttl_s)
        if change.ttl_s:  # An idle engine takes no step, so it must be told to look at the clock.
            asyncio.get_running_loop().call_later(
                change.ttl_s + _TIMER_SLACK_S, lambda: self.spawn(self._exchange({}, None))
            )
        return 200, state


def token_digests() -> list[bytes]:
    """Of the tokens that open the route. With none, there is no route."""
    token, digest = (os.environb.get(name.encode(), b"").strip() for name in (TOKEN_VARIABLE, DIGEST_VARIABLE))
    return list(filter(None, (token and hashlib.sha256(token).hexdigest().encode(), digest)))


def _refusal(status: int, message: str) -> tuple[int, State]:
    return status, {"error": {"message": message, "code": status}}


def register() -> None:
    """vLLM calls this in each of its processes. Whatever fails here, the server must start as it would without us."""
    if not token_digests():
        return
    try:
        from fastapi import FastAPI

        build = FastAPI.build_middleware_stack
        FastAPI.build_middleware_stack = lambda app: _ApiProcess(build(app), app.state)

        from vllm.v1.engine.core import EngineCore
        from vllm.v1.utils import APIServerProcessManager

        EngineCore.tailtuner_exchange, EngineCore.tailtuner_watch = _engine_exchange, _engine_watch
        start = APIServerProcessManager.__init__

        def start_counting_together(*positional: Any, **named: Any) -> None:
            # API processes share their count of requests only if they start with a limit.
            if getattr(named.get("args"), "max_num_queued_reqs", 0) is None:
                named["args"].max_num_queued_reqs = NO_LIMIT
            start(*positional, **named)

        APIServerProcessManager.__init__ = start_counting_together
    except Exception as error:
        logger.warning("tailtuner's plug-in does not fit this vLLM, so no knob is live: %r", error)


class _ApiProcess(Route):
    """A PUT reaches one API process. Each follows the engines, since it enforces the admission limits itself."""

    def __init__(self, app: Any, app_state: Any) -> None:
        super().__init__(app, self._ask_engines)
        self._app_state = app_state

    async def __call__(self, scope: dict[str, Any], receive: Any, send: Any) -> None:
        if scope["type"] == "lifespan":  # The application is built before it has an engine.
            self.spawn(self._follow_engines())
        await super().__call__(scope, receive, send)

    async def _ask_engines(self, knobs: Values, ttl_s: float | None) -> State:
        try:
            return await self._call("tailtuner_exchange", knobs, ttl_s)
        except AttributeError as error:
            return _without_live_knobs(_sizes_in(self._app_state), f"it does not fit this version of vLLM ({error})")
        except Exception as error:
            return _without_live_knobs({}, f"it cannot reach the engine ({error})")

    async def _follow_engines(self) -> None:
        state = await self._ask_engines({}, None)
        logger.info("%s", state.get("problem") or f"tailtuner's live knobs: {', '.join(state['limits'])}")
        with contextlib.suppress(Exception):  # The engine has ended, and so will this process.
            while state["limits"]:
                state = await self._call("tailtuner_watch", state["knobs"])

    async def _call(self, method: str, *arguments: Any) -> State:
        client = self._app_state.engine_client
        first, *others = await client.engine_core.call_utility_all_async(method, *arguments)
        for name in first["limits"].keys() & ADMISSION_KNOBS:
            setattr(client.scheduler_config, name, None if first["knobs"][name] == NO_LIMIT else first["knobs"][name])
        if any(each["knobs"] != first["knobs"] for each in others) and method == "tailtuner_exchange":
            return {**first, "knobs": {}, "problem": "The data-parallel engines have different knobs. Set them again."}
        return dict(first)


def _engine_exchange(core: Any, knobs: Values, ttl_s: float | None) -> State:
    """Runs in the engine's own thread, between two steps."""
    if not hasattr(core, "tailtuner_knobs"):
        try:
            values = _values_in(core)
            if (kind := type(core.scheduler)).__module__ not in _STOCK_SCHEDULERS:
                return _without_live_knobs(values, f"the server has a scheduler of its own ({kind.__name__})")
            limits = _safe_limits(core.vllm_config, values)
            for name in ("max_num_active_reqs", "max_num_scheduled_tokens", "dynamic_sd_lookup", "scheduler_config"):
                getattr(core.scheduler, name)
        except (AttributeError, KeyError, TypeError) as error:
            return _without_live_knobs(_sizes_in(core), f"it does not fit this version of vLLM ({error})")
        core.tailtuner_knobs = EngineKnobs(values, limits, lambda wanted: _apply(core, wanted, limits))
        core.tailtuner_watchers = []
    before, state = core.tailtuner_knobs.in_force, core.tailtuner_knobs.exchange(knobs, ttl_s)
    while state["knobs"] != before and core.tailtuner_watchers:
        core.tailtuner_watchers.pop().set_result(state)
    return dict(state)


def _engine_watch(core: Any, known: Values) -> "State | Future[State]":
    """Answers once the knobs are not those that the API process knows."""
    if (state := _engine_exchange(core, {}, None))["knobs"] != known:
        return state
    core.tailtuner_watchers.append(future := Future[State]())
    return future


def _sizes_in(owner: Any) -> Values:
    """As far as any version of vLLM tells them, since a study that must restart still reports them."""
    batch = getattr(getattr(owner, "vllm_config", None), "scheduler_config", None)
    return {name: size for name, cap in _CAPS.items() if (size := getattr(batch, cap, 0) or getattr(batch, name, 0))}


def _values_in(core: Any) -> Values:
    batch, width = core.vllm_config.scheduler_config, core.vllm_config.num_speculative_tokens
    values = _sizes_in(core) | {"long_prefill_token_threshold": batch.long_prefill_token_threshold, "spec_width": width}
    return values | {name: NO_LIMIT if (limit := getattr(batch, name)) is None else limit for name in ADMISSION_KNOBS}


def _safe_limits(config: Any, start: Values) -> dict[str, tuple[int, int]]:
    """The sizes at the start fix buffers and CUDA graphs, so they can only go down."""
    batch, width = config.scheduler_config, start["spec_width"]
    limits = {"max_num_seqs": (1, start["max_num_seqs"])}
    if batch.enable_chunked_prefill and not batch.disable_chunked_mm_input:  # Else a long prompt would wait for ever.
        limits["max_num_batched_tokens"] = (1 + width, start["max_num_batched_tokens"])
        limits["long_prefill_token_threshold"] = (0, config.model_config.max_model_len)
    if width and config.parallel_config.data_parallel_size == 1 and _takes_any_width(config):  # Ranks can deadlock.
        limits["spec_width"] = (0, width)
    return limits | dict.fromkeys(ADMISSION_KNOBS, (1, NO_LIMIT))


def _takes_any_width(config: Any) -> bool:
    """Full CUDA graphs are captured for one width. The V1 runner's ngram drafts vary in length anyway."""
    drafter, graphs = config.speculative_config, config.compilation_config.cudagraph_mode
    if drafter.num_speculative_tokens_per_batch_size or drafter.parallel_drafting:
        return False
    if drafter.method == "ngram":
        return not config.use_v2_model_runner
    return drafter.method in _DRAFTERS_OF_ANY_WIDTH and not graphs.has_full_cudagraphs()


def _apply(core: Any, knobs: Values, limits: dict[str, tuple[int, int]]) -> None:
    scheduler = core.scheduler
    scheduler.max_num_active_reqs = knobs["max_num_seqs"]
    scheduler.max_num_scheduled_tokens = knobs["max_num_batched_tokens"]
    scheduler.scheduler_config.long_prefill_token_threshold = knobs["long_prefill_token_threshold"]
    if "spec_width" in limits:
        by_batch_size = [knobs["spec_width"]] * (scheduler.scheduler_config.max_num_seqs + 1)
        scheduler.dynamic_sd_lookup = by_batch_size if knobs["spec_width"] < limits["spec_width"][1] else None


def _without_live_knobs(values: Values, reason: str) -> State:
    return {"format": 1, "knobs": values, "limits": {}, "problem": f"tailtuner's plug-in changes no knob: {reason}."}
