"""Other tools' logs and traces, turned into the plain rows that the readers of traces and prompts take."""

import json
from ast import literal_eval
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import takewhile
from typing import Any
from uuid import uuid4

from benchmarks.files.document import Document
from benchmarks.files.json_rows import Values
from benchmarks.files.names import roles_among

Row = dict[str, Any]


class Unusable(Exception):
    """Its message is the reason why the row is skipped."""


def plain(key: str) -> str:
    return key.lower().replace("_", "").replace(" ", "")


def plain_keys(value: Any) -> Row:
    return {plain(key): each for key, each in value.items() if each is not None} if isinstance(value, dict) else {}


def first_of(row: Row, *keys: str) -> Any:
    return next((row[key] for key in keys if key in row), None)


def decoded(value: Any) -> Any:
    """Tables and databases hold JSON as text. pandas writes it as Python does."""
    if isinstance(value, str):
        with suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            return json.loads(json.dumps(literal_eval(value)) if value.startswith(("[{'", "{'", "['")) else value)
    return value


def layout_of(values: Values) -> str:
    """Empty if the rows are plain already."""
    for line, value in values:
        keys = plain_keys(value).keys()
        if _is_page(value):
            return layout_of((line, row) for row in value["data"]) or "API page"
        if keys >= {"calltype", "starttime"}:
            return "LiteLLM"
        if keys >= {"type", "starttime"} and keys & {"traceid", "usagedetails", "modelparameters"}:
            return "Langfuse"
        if "requests" in keys and isinstance(value.get("requests"), list):
            return "Weka"
    return ""


def plain_rows(document: Document, values: Values, layout: str) -> Values:
    for line, value in values:
        for row in value["data"] if _is_page(value) else [value]:
            try:
                yield from ((line, each) for each in _READERS.get(layout, lambda row: [row])(row))
            except Unusable as reason:
                document.skip(str(reason), line=line, damaged=False)
            except (TypeError, ValueError, KeyError, AttributeError, ArithmeticError, RecursionError):
                document.skip(f"the row is not as {layout} writes it", line=line)


def _is_page(value: Any) -> bool:
    return isinstance(value, dict) and isinstance(value.get("data"), list) and not roles_among(list(value))


def _langfuse(value: Any) -> Iterator[Row]:
    row = plain_keys(value)
    if row["type"].strip().upper() != "GENERATION":
        raise Unusable("the observation is not a generation")
    usage, given = decoded(row.get("usagedetails")) or decoded(row.get("usage")) or {}, decoded(row.get("input"))
    # Its counts do not overlap: `input` leaves out `input_cached_tokens`, and `output` the reasoning.
    for side, name in (("input", "prompt"), ("output", "completion")):
        count = sum(int(n or 0) for key, n in usage.items() if side in key and "cost" not in key.lower())
        row[f"{name}tokens"] = count or usage.get(f"{name}_tokens") or first_of(row, f"{side}usage", f"{name}tokens")
    settings = dict(decoded(row.get("modelparameters")) or {})
    if "inf" in str(settings.get("max_tokens")).lower():  # Its SDK writes that for no limit.
        del settings["max_tokens"]
    if row.get("level") == "ERROR":
        row["prompttokens"], row["completiontokens"] = row["prompttokens"] or 0, 0
    request = given if isinstance(given, dict) else {"messages": given}
    yield _logged(row) | {"model": first_of(row, "providedmodelname", "model")} | settings | request


def _litellm(value: Any) -> Iterator[Row]:
    row = plain_keys(value)
    if str(row.get("cachehit")).lower() == "true":
        raise Unusable("LiteLLM answered it from its cache")
    # A spend log has the request's body, and a logging payload its parts. Other APIs' bodies cannot be sent as chat.
    parts = {"messages": decoded(row.get("messages")) or None} | (decoded(row.get("modelparameters")) or {})
    request = body if isinstance(body := decoded(row.get("proxyserverrequest")), dict) and body else parts
    is_sendable = "completion" in (row.get("calltype") or "completion")
    yield _logged(row) | {"model": row.get("model")} | (request if is_sendable else {})


def _logged(row: Row) -> Row:
    names = ("start_time", "end_time", "session_id", "prompt_tokens", "completion_tokens")
    return {name: row.get(plain(name)) for name in names}


def _weka(session: Any) -> Iterator[Row]:
    """Ids that are local to a session only say what a turn keeps of an earlier one, and that is far less to store."""
    requests = [each for entry in session["requests"] for each in entry.get("requests", [entry])]  # With subagents'.
    size, name = int(session.get("block_size", 64)), uuid4().hex
    holders: dict[int, int] = {}
    for turn, request in enumerate(requests):
        row = {"session": name, "turn": turn, "block_size": size, "in": request.get("in"), "out": request.get("out")}
        row |= {f"{key}_s": request.get(key) for key in ("t", "think_time", "api_time")}
        ids = request.get("hash_ids") or []
        if session.get("hash_id_scope") == "global":
            yield row | {"hash_ids": json.dumps(ids)}
            continue
        known = list(takewhile(holders.__contains__, ids))
        yield row | {"prefix_any_tokens": len(known) * size, "turns_back": turn - holders[known[-1]] if known else 1}
        holders |= dict.fromkeys(ids, turn)


_READERS: dict[str, Callable[[Any], Iterable[Row]]] = {"Langfuse": _langfuse, "LiteLLM": _litellm, "Weka": _weka}
