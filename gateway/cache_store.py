"""Which requests may share a reply, and the replies that are kept. It has no I/O or clock, so a preview uses it too."""

import hashlib
import re
from collections import OrderedDict
from collections.abc import Hashable
from typing import NamedTuple

import msgspec
import numpy as np

from gateway.cache_settings import CacheSettings
from gateway.clients import Incoming
from gateway.messages import HOP_BY_HOP, OwnReply

LARGEST_BYTES = 2**20  # Of a request or a reply.
_OVERHEAD_BYTES = 1200  # Python's own, for an entry.
_SEARCHED_NUMBERS = 2**21  # Of the newest vectors, which takes about a millisecond.
_ALL_BUT_EQUAL = 0.9995
_NUMBER_OR_NEGATION = re.compile(r"(-?\d+)|n['’]t\b|\b(?:no|not|nor|none|never|cannot|without)\b", re.IGNORECASE)
_RESPONSES = b"/v1/responses"
_CONVERSATIONS = {b"/v1/chat/completions": "messages", b"/v1/messages": "messages", _RESPONSES: "input"}
_NEVER_WITH = ("tools", "functions", "mcp_servers", "web_search_options", "kv_transfer_params", "store", "background")
_STATE = ("previous_response_id", "conversation", "container")
# Quotes in text are escaped, so only real keys match.
_TOOLS = re.compile(
    rb'"(tool_calls|function_call)"\s*:\s*\[?\s*\{|"(role|type)"\s*:\s*"(tool|function|item_reference|\w*(_call|tool_))'
)
# Any other header may say who is calling, or change the reply.
_INCIDENTAL = re.compile(
    rb"host|accept(-encoding)?|content-length|expect|cache-control|user-agent|trace(parent|state)|(x-)?b3(-.*)?"
    rb"|x-(request-(id|start)|correlation-id|amzn-trace-id|cloud-trace-context|(stainless|datadog)-.*)|sentry-trace|"
    + b"|".join(HOP_BY_HOP)
)


class Query(NamedTuple):
    key: bytes  # A hash of all that may change the reply, and of who asks.
    scope: bytes  # The same without `text`, but with its numbers and negations, which embeddings barely show.
    text: str  # The last user message, if it can be matched by its meaning.
    vector: bytes = b""  # Its embedding, as float32 of length 1.


class Entry(NamedTuple):
    query: Query
    reply: OwnReply
    reply_bytes: int
    stored_s: float


def query_of(incoming: Incoming, settings: CacheSettings) -> Query | None:
    """None for a request that the cache must leave alone."""
    path, text = incoming.target.partition(b"?")[0], ""
    if path not in (*_CONVERSATIONS, b"/v1/completions") or len(incoming.body) > LARGEST_BYTES:
        return None
    try:
        body = msgspec.json.decode(incoming.body, type=dict)
        whole = msgspec.json.encode(sorted(body.items()))
    except (ValueError, RecursionError):
        return None
    is_stored = path == _RESPONSES and body.get("store") is not False  # A later request may name its id.
    if is_stored or any(map(body.get, _NEVER_WITH + _STATE)) or _TOOLS.search(whole):
        return None
    match body.get(name := _CONVERSATIONS.get(path)):
        case str(text) if path == _RESPONSES:
            body[name] = ""
        case [
            *_,
            {"role": "user", "content": str(text) | [{"type": "text" | "input_text", "text": str(text)}]} as last,
        ]:
            last["content"] = ""
    headers = [(name, value) for name, _, value in incoming.headers if not _INCIDENTAL.fullmatch(name)]
    asker = repr((incoming.target, incoming.caller, sorted(headers))).encode()
    key = hashlib.sha256(asker + whole).digest()
    if settings.match != "semantic" or not 0 < len(text.encode()) <= settings.message_bytes:
        return Query(key, key, "")
    rest = msgspec.json.encode([_NUMBER_OR_NEGATION.findall(text), sorted(body.items())])
    return Query(key, hashlib.sha256(asker + rest).digest(), text)


class Store:
    """Entries leave in the order in which they came, so that a popular reply is asked for again in time."""

    def __init__(self, settings: CacheSettings) -> None:
        self._settings, self.held_bytes = settings, 0
        self._entries: OrderedDict[Hashable, tuple[Hashable, Entry]] = OrderedDict()
        self._scopes: dict[Hashable, tuple[list[Entry], bytearray]] = {}

    def find(self, version: Hashable, query: Query, now_s: float) -> tuple[Entry, float | None] | None:
        """With its similarity, unless it is an exact match. `version` says whose replies will do."""
        self.expire(now_s)
        if exact := self._entries.get((version, query.key)):
            return exact[1], None
        if not query.vector or not (near := self._scopes.get((version, query.scope, len(query.vector)))):
            return None
        vector = np.frombuffer(query.vector, "f4")
        newest = np.frombuffer(near[1], "f4").reshape(-1, len(vector))[-_SEARCHED_NUMBERS // len(vector) :]
        similarities = np.einsum("ij,j", newest, vector)  # BLAS would start threads.
        entry, best = near[0][int(similarities.argmax()) - len(newest)], float(similarities.max())
        is_near = best >= self._settings.least_similarity and not _is_misread(query.text, entry.query.text, best)
        return (entry, best) if is_near else None

    def add(self, version: Hashable, entry: Entry) -> None:
        query, scope = entry.query, (version, entry.query.scope, len(entry.query.vector))
        if (version, query.key) in self._entries:
            self._remove((version, query.key))
        if _size_of(entry) <= self._settings.cache_bytes:
            self._entries[version, query.key] = scope, entry
            self.held_bytes += _size_of(entry)
            entries, vectors = self._scopes.setdefault(scope, ([], bytearray()))
            entries.append(entry)
            vectors += query.vector
            self.expire(entry.stored_s)

    def expire(self, now_s: float) -> None:
        while self._entries:
            key, (_, oldest) = next(iter(self._entries.items()))
            if self.held_bytes <= self._settings.cache_bytes and now_s - oldest.stored_s < self._settings.cache_age_s:
                return
            self._remove(key)

    def _remove(self, key: Hashable) -> None:
        scope, entry = self._entries.pop(key)
        self.held_bytes -= _size_of(entry)
        entries, vectors = self._scopes[scope]
        place, width = entries.index(entry), len(entry.query.vector)
        del entries[place], vectors[place * width : (place + 1) * width]
        if not entries:
            del self._scopes[scope]


def _is_misread(one: str, other: str, similarity: float) -> bool:
    """An embedding barely shows the order of words, and equal ones mean that the model did not read what differs."""
    first, second = (re.findall(r"\w+", text.casefold()) for text in (one, other))
    common = set(first) & set(second)
    is_reordered = [word for word in first if word in common] != [word for word in second if word in common]
    return is_reordered or (similarity > _ALL_BUT_EQUAL and one.casefold().split() != other.casefold().split())


def _size_of(entry: Entry) -> int:
    return entry.reply_bytes + 2 * len(entry.query.vector) + len(entry.query.text) + _OVERHEAD_BYTES
