"""What a response cache would do: the same prompts are sent through a gateway with it, and through one without."""

import asyncio
from collections import Counter, deque
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import uvloop
from msgspec.structs import replace

from benchmarks.endpoint import Endpoint
from benchmarks.errors import CannotMeasure, Stopped
from benchmarks.records import Records
from benchmarks.reports.summary import Report, summarise
from benchmarks.servers.measurement import measure
from benchmarks.workloads.spec import Load
from gateway.cache import Lookup, ResponseCache
from gateway.cache_settings import CacheSettings
from gateway.cache_store import Entry, Store
from gateway.clients import Client
from gateway.messages import OwnReply
from gateway.proxy import Proxy
from gateway.records import UNEMBEDDED
from gateway.server import keep_tidy
from gateway.settings import Settings, UpstreamSettings

_MOST_PAIRS = 20


class _Hit(NamedTuple):
    similarity: float | None
    asked: str
    answered: str


def preview(cache: CacheSettings, phase: Callable[[str], None], **measuring: Any) -> dict[str, Any]:
    """`measuring` is for `measure`. The cache goes first, so that a server which has warmed up cannot flatter it."""
    phase("Sending the prompts with the cache")
    cached, lookups = uvloop.run(_replay(cache, **measuring))
    phase("Sending them without it")
    plain, _ = uvloop.run(_replay(CacheSettings(), **measuring))
    possible = _hits(lookups, cache)
    return {
        "source": plain["source"],
        "hit_rate": sum(bool(each.entry) for each in lookups) / len(lookups),
        "lookups": Counter(each.result for each in lookups),
        "not_kept": sum(bool(each.query and not each.reply_bytes) for each in lookups),
        "exact_hit_rate": len(_hits(lookups, replace(cache, least_similarity=2))) / len(lookups),
        "possible_hit_rate": len(possible) / len(lookups),
        "pairs": [each._asdict() for each in sorted({each for each in possible if each.similarity})[:_MOST_PAIRS]],
        "without_cache": plain,
        "with_cache": cached,
    }


async def _replay(cache: CacheSettings, *, endpoint: Endpoint, load: Load, **more: Any) -> tuple[Report, list[Lookup]]:
    proxy = Proxy(Settings(upstreams=(UpstreamSettings(url=endpoint.url, ca_pem=endpoint.ca_pem),), cache=cache))
    proxy.cache.lookups, parts, tidying = deque(), list[Records](), asyncio.create_task(keep_tidy(proxy))
    server = await asyncio.get_running_loop().create_server(lambda: Client(proxy), "127.0.0.1", 0, backlog=4096)
    headers = endpoint.request_headers() | {"cache-control": "no-store" if cache.match == "off" else "max-stale"}
    front = replace(endpoint, url=f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}", headers=headers)
    try:
        if cache.match == "semantic":
            await _embedding(proxy.cache, "Hello")
        sending = partial(measure, endpoint=front, load=load, on_progress=lambda each: parts.append(each.records))
        conditions, failure = await asyncio.to_thread(sending, **more)
        for late in proxy.cache.lookups:  # Or a slow embeddings server would hide the pairs that can match.
            if late.result == UNEMBEDDED and late.query and not more["should_stop"]():
                late.query = late.query._replace(vector=await _embedding(proxy.cache, late.query.text))
    finally:
        server.close()
        tidying.cancel()
        proxy.tidy(float("inf"))
    if failure or conditions.stopped_at_s is not None or more["should_stop"]():
        raise failure or Stopped
    report = summarise(records := Records.join(parts), load=load, slo=(), conditions=conditions)
    if not report["requests"]["ok"]:
        raise CannotMeasure(f"Every request failed ({report['errors'][0]['example']}). Check the server's log.")
    return report, list(proxy.cache.lookups)[-len(records) :]  # Earlier ones found out what the server takes.


async def _embedding(cache: ResponseCache, text: str) -> bytes:
    if not (vector := await cache.embed(text)):
        raise CannotMeasure(f"The embeddings server gave no embedding ({cache.problem}). Check its URL, model and key.")
    return vector


def _hits(lookups: list[Lookup], cache: CacheSettings) -> list[_Hit]:
    """Of the same requests under these settings, if each embedding and reply had come at once."""
    store, hits = Store(cache), []
    embedded = {each.query.key: each.query for each in lookups if each.query and each.query.vector}
    for each in lookups:
        if not (query := each.query and embedded.get(each.query.key, each.query)):
            continue
        if found := store.find(each.version, query, each.at_s):
            hits.append(_Hit(found[1], query.text, found[0].query.text))
        elif each.reply_bytes:
            store.add(each.version, Entry(query, OwnReply(200, b""), each.reply_bytes, each.at_s))
    return hits
