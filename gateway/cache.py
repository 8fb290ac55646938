"""The response cache on live requests: looks each one up, with its embedding if need be, and keeps fit replies."""

import asyncio
import logging
import re
from collections import deque
from collections.abc import Callable, Coroutine, Hashable
from time import monotonic
from typing import TypeVar

import msgspec
import numpy as np

from benchmarks.endpoint import Endpoint, api_prefixes
from gateway.cache_settings import CacheSettings
from gateway.cache_store import LARGEST_BYTES, Entry, Query, Store, query_of
from gateway.clients import Incoming
from gateway.messages import OwnReply
from gateway.records import HIT, MISS, SKIP, UNEMBEDDED
from gateway.replicas import Replica

logger = logging.getLogger(__name__)

_PAUSE_S = 1.0  # For so long after a timeout, nobody waits for the embeddings server.
_ENDED = re.compile(rb'"(finish_reason|stop_reason|status)"\s*:\s*"(stop|end_turn|completed|length|max_tokens)')
_CAPPED = re.compile(rb'"(finish|stop)_reason"\s*:\s*"(length|max_tokens)"')
_UNFIT = re.compile(
    rb'"finish_reason"\s*:\s*"(?!stop|length)|"status"\s*:\s*"(failed|incomplete)'
    rb'|"(tool_calls|function_call|error)"\s*:\s*\[?\s*\{|"type"\s*:\s*"\w*(_call|tool_use)"'
)

T = TypeVar("T")


class Lookup:
    """One request's way through the cache."""

    def __init__(self, store: Store, query: Query | None, version: Hashable) -> None:
        self._store, self.query, self.version, self.at_s = store, query, version, monotonic()
        self.result, self._body = MISS if query else SKIP, bytearray()
        self.entry: Entry | None = None  # That answered it.
        self.reply_bytes = 0  # Of a reply that was fit to keep.
        self.similarity: float | None = None

    @property
    def header(self) -> bytes:
        age = f"; age={monotonic() - self.entry.stored_s:.0f}" if self.entry else ""
        similarity = f"; similarity={self.similarity:.4f}" if self.similarity else ""
        return f"x-tailtuner-cache: {self.result}{age}{similarity}\r\n".encode()

    def find(self, versions: list[Hashable]) -> None:
        """Every set must have a reply, or the one with the colder cache would get other prompts than the rest."""
        found = {each: self.query and self._store.find(each, self.query, monotonic()) for each in versions}
        if all(found.values()) and (own := found.get(self.version)):
            self.result, (self.entry, self.similarity) = HIT, own
            self.reply_bytes = own[0].reply_bytes

    def saw(self, part: bytes) -> None:
        if self.query and len(self._body) <= LARGEST_BYTES:
            self._body += part

    def keep(self, head: bytes, *, has_limit: bool) -> None:
        """A reply that reached the caller's own limit is whole. Without one, the server cut it off."""
        body, kind = bytes(self._body), re.search(rb"(?i)(?<=\n)content-type:.*\n", head)
        self._body.clear()
        is_fit = not (_UNFIT.search(body) or re.search(rb"(?i)\ncache-control:.*no-store", head))
        is_whole = len(body) <= LARGEST_BYTES and _ENDED.search(body) and (has_limit or not _CAPPED.search(body))
        if self.query and kind and is_fit and is_whole:
            self.reply_bytes = len(body)
            self._store.add(self.version, Entry(self.query, OwnReply(200, body, kind[0]), len(body), monotonic()))


class ResponseCache:
    def __init__(self, settings: CacheSettings) -> None:
        self.settings, self.store = settings, Store(settings)
        self._embedder = Replica(Endpoint(url=settings.embeddings_url, api_key=settings.embeddings_key))
        self._tasks: set[asyncio.Task] = set()  # The loop holds them only weakly.
        self._paused_until_s, self.problem = 0.0, ""
        self.lookups: deque[Lookup] = deque(maxlen=0)  # Only a preview keeps them.

    def tidy(self, now_s: float) -> None:
        self.store.expire(now_s)
        self._embedder.expire(now_s)

    def look_up(self, incoming: Incoming, own: Hashable, every: list[Hashable], then: Callable[[Lookup], None]) -> None:
        """It takes the version of the set that would answer, and those of all that get traffic."""
        control = b"".join(value for name, _, value in incoming.headers if name == b"cache-control").lower()
        lookup = Lookup(self.store, None if b"no-store" in control else query_of(incoming, self.settings), own)
        self.lookups.append(lookup)
        lookup.find(versions := [] if b"no-cache" in control else every)
        if lookup.entry or not (query := lookup.query) or not query.text:
            return then(lookup)

        async def with_embedding() -> None:
            if monotonic() > self._paused_until_s:  # A late answer is let finish, which keeps its connection.
                embedding = self._start(self.embed(query.text))
                if (await asyncio.wait([embedding], timeout=self.settings.embeddings_timeout_s))[0]:
                    lookup.query = query._replace(vector=embedding.result())
                else:
                    self._paused_until_s = monotonic() + _PAUSE_S
            if lookup.query == query:
                lookup.result = UNEMBEDDED
            lookup.find(versions)
            then(lookup)

        self._start(with_embedding())

    def _start(self, work: Coroutine[None, None, T]) -> asyncio.Task[T]:
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.discard)
        return task

    async def embed(self, text: str) -> bytes:
        """Empty if there is none."""
        route = api_prefixes(self._embedder.url)[0].encode() + b"/embeddings"
        asked = msgspec.json.encode({"model": self.settings.embeddings_model, "input": text})
        answer = await self._embedder.ask(route, asked)
        try:
            vector = np.array(msgspec.convert(msgspec.json.decode(answer.body)["data"][0]["embedding"], list[float]))
            with np.errstate(all="raise"):
                return (vector / np.sqrt(vector @ vector)).astype("f4").tobytes()
        except (ValueError, LookupError, TypeError, ArithmeticError, RecursionError):
            if self.problem != (problem := f"status {answer.status}" if answer.status else "no answer"):
                logger.warning("%s gave no embedding (%s), so only exact repeats hit.", self._embedder.url, problem)
            self.problem = problem
            return b""
