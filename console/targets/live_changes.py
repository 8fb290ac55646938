"""A serving target's knobs that were changed live, and so differ from the flags that its server was started with."""

import time
from typing import Any

import msgspec
from msgspec.structs import replace

from benchmarks.endpoint import Endpoint
from benchmarks.engines.knobs import Knobs
from benchmarks.errors import Stopped, TailtunerError
from benchmarks.http_client import control_client, unless_stopped
from benchmarks.launchers.health import is_ready
from benchmarks.live_knobs import LiveState, read_live
from console.targets.launchers import live_token
from console.targets.models import Server, Target
from console.targets.selectors import endpoint_of

_PATIENCE_S = 3.0  # For a reading that only a page needs, and that takes a worker's slot.


def live_endpoint(target: Target) -> Endpoint:
    return replace(endpoint_of(target) or Endpoint(url=""), live_token=live_token(target))


def last_state(server: Server) -> LiveState:
    return msgspec.convert(server.live or {"problem": "It has not been seen to have the plug-in."}, LiveState)


def stored_state(state: LiveState | None) -> dict[str, Any] | None:
    return dict(msgspec.to_builtins(state), read_s=time.time()) if state else None


def note_state(target: Target) -> None:
    """For its page. If the server is silent, the last values stay, with the reason."""
    if not (target.live_rollouts or target.live_studies) or target.spec.launcher.kubernetes:  # Jobs count its pods.
        return
    until = time.monotonic() + _PATIENCE_S
    try:
        endpoint = live_endpoint(target)
        state = unless_stopped(lambda: read_live(endpoint), lambda: time.monotonic() > until)
    except Stopped:
        state = LiveState(problem=f"The server did not give its knobs within {_PATIENCE_S:g} s.")
    except TailtunerError as error:
        state = LiveState(problem=str(error))
    stored = stored_state(state)
    if state and not state.limits and last_state(target.server).limits:
        stored = target.server.live | {"unread": state.problem}
    Server.objects.filter(target=target).update(live=stored)


def route_problem(target: Target) -> str:
    """Why a target that may be changed live cannot be yet, as its server was last seen."""
    server = Server.objects.filter(target=target).first()
    if not (server and (target.live_rollouts or target.live_studies)):
        return ""
    remedy = "" if target.url else " A server that began without the plug-in gets it at its next restart."
    return (problem := last_state(server).problem) and problem + remedy


def changes_from_flags(target: Target, server: Server, knobs: Knobs) -> dict[str, object]:
    """None stands for the engine's default, which a server that was given a flag has not told us."""
    started, wanted = (target.spec.holding(each).own_knobs or each for each in (server.flags(target), knobs))
    state = last_state(server)
    fixed = {name: value for name, value in state.knobs.items() if name not in state.limits} | started
    return {name: wanted.get(name) for name in started | wanted if fixed.get(name) != wanted.get(name)}


def live_values(target: Target, server: Server, knobs: Knobs) -> Knobs:
    """What the route must say for the server to have these settings."""
    return {**server.displaced, **changes_from_flags(target, server, knobs)}


def unset_values(target: Target) -> Knobs:
    """What its server has for each live knob, where tailtuner gives it none."""
    if not (server := Server.objects.filter(target=target).first()):
        return {}
    state, flags = last_state(server), server.flags(target)
    given = target.spec.holding(flags).own_knobs or flags
    values = state.lasting | server.displaced
    return {name: values[name] for name in state.limits if name in values and name not in given}


def state_if_other(target: Target, server: Server) -> LiveState | None:
    """That of a server that lacks the knobs in force, as after its owner restarted it. None while it is silent."""
    if not (server.displaced and (state := read_live(endpoint := live_endpoint(target)))):
        return None
    if not state.knobs:  # A process of our own cannot lose them, but another's may be back without the plug-in.
        with control_client(endpoint) as client:
            is_back = target.has_owners and is_ready(client, target.spec.engine)
        state = (is_back and read_live(endpoint)) or LiveState(knobs=live_values(target, server, target.knobs))
    return None if live_values(target, server, target.knobs).items() <= state.knobs.items() else state


def why_restart(target: Target, server: Server, knobs: Knobs) -> str:
    """Empty if the server, as it was last seen, can have these settings while it runs."""
    values, state = live_values(target, server, knobs), last_state(server)
    if values and not (target.live_rollouts or (server.displaced and knobs in (target.knobs, server.flags(target)))):
        return "No admin has allowed rollouts to change its knobs while it serves."
    if values and not state.limits:
        return route_problem(target) or state.problem
    for name, value in values.items():
        if name not in state.limits:
            return f"{name} cannot change while this server runs."
        if not state.allows({name: value}):
            low, high = state.limits[name]
            return f"While this server runs, {name} can be from {low:,} to {high:,}, and not {value or 'its default'}."
    return ""
