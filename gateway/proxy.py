"""Decides who may call, and which set of replicas a request goes to."""

import math
from collections import Counter, deque
from random import Random, choices
from time import monotonic

from benchmarks.endpoint import Endpoint
from gateway.cache import ResponseCache
from gateway.clients import Client, Incoming
from gateway.exchanges import Exchange, Member, ReplicaSet
from gateway.exporters import Outbox, Span, new_span
from gateway.messages import BY_REASON, KEYED_PATHS, REALTIME, OwnReply, read_body, refusal, route_of, value_of
from gateway.metrics import Metrics
from gateway.records import DOWN, FAILING, Record, label
from gateway.replicas import Replica
from gateway.settings import Settings, digest_of
from gateway.tunnel import Tunnel
from tuner.policies.settings import Policies
from tuner.policies.traffic import UNAVAILABLE

_COHORT_HEADER = b"x-tailtuner-cohort"
_MOST_COHORTS = 200  # Callers name them, and each is a series in /metrics.
_RECENT_OPENINGS, _MOST_OF_ONE_SESSION = 200, 10
_OWN_ROUTES = (b"/metrics", b"/healthz", b"/health")
_FOR_LISTINGS = Policies(router="round-robin", retries=2, retry_backoff_s=0)

_NOT_FOUND = refusal(404, "not_found", "The gateway forwards only the inference routes and /v1/models.")
_WRONG_METHOD = refusal(405, "wrong_method", "That route does not take this method.")
_UNKNOWN_CALLER = refusal(
    401, "invalid_api_key", "Give a caller's key as a bearer token, or in x-api-key.", b"www-authenticate: Bearer\r\n"
)
_UNGUARDED = refusal(
    403, "unguarded", "The replicas want a key, but vLLM checks none on this route. Give the gateway callers' keys."
)


class Proxy:
    def __init__(self, settings: Settings) -> None:
        self.clients: set[Client] = set()
        self.held_bytes = 0
        self.is_draining = False
        self.sets: dict[str, ReplicaSet] = {}
        self.records: list[Outbox[Record]] = []
        self.spans: Outbox[tuple[Span, Record]] | None = None
        self._replicas: dict[tuple[object, ...], Replica] = {}
        self._cohorts: set[str] = set()
        self._openings = deque[int | None](maxlen=_RECENT_OPENINGS)
        self._listings = ReplicaSet("", [], _FOR_LISTINGS, ())
        self._nowhere = ReplicaSet("", [], Policies(), ())
        self._metrics = Metrics()
        self.cache = ResponseCache(settings.cache)
        self.apply(settings)

    def apply(self, settings: Settings) -> None:
        """They must have been checked. No request in flight is touched."""
        self.settings, slo = settings, settings.objectives
        self._callers = {caller.key_sha256: caller for caller in settings.callers}
        members = [(self._replica_at(each.endpoint), each) for each in settings.upstreams if not each.draining]
        self._in_use = {replica for replica, _ in members}
        fallback = [member for member in members if member[1].fallback]
        sets: dict[str, ReplicaSet] = {}
        serving: list[Member] = []
        for name in settings.sets:
            if own := [member for member in members if member[1].set == name and not member[1].fallback]:
                policies = settings.policies_for(len(own))
                sets[name] = self.sets.get(name) or ReplicaSet(name, own + fallback, policies, slo)
                sets[name].update(own + fallback, policies, slo)
                serving += own if settings.shares.get(name, 1) else []
        self.sets = sets
        self._open = [each for name, each in sets.items() if settings.shares.get(name, 1)]
        self._weights = [settings.shares.get(each.name, 1) for each in self._open]
        self.cache = self.cache if self.cache.settings == settings.cache else ResponseCache(settings.cache)
        self._listings.update(serving + fallback, _FOR_LISTINGS, ())
        # What a set that is gone still has to send, from its queue or as a retry or a hedge, goes to those that serve.
        for gone in {each.replica_set for each in self._exchanges()} - {*sets.values(), self._listings}:
            policies = settings.policies_for(len(serving)) if serving else Policies()
            gone.update(serving + fallback, policies, slo)

    def screen(self, incoming: Incoming) -> OwnReply | None:
        """From its head alone, so that no stranger's body is read."""
        if incoming.target.partition(b"?")[0] in _OWN_ROUTES:
            return None if incoming.method in (b"GET", b"HEAD") else _WRONG_METHOD
        if not (route := route_of(incoming.target)):
            return _NOT_FOUND
        if incoming.method != route.method:
            return _WRONG_METHOD
        if self._callers:
            scheme, _, key = value_of(incoming.headers, b"authorization").partition(b" ")
            keys = (key.strip() * (scheme.lower() == b"bearer"), value_of(incoming.headers, b"x-api-key"))
            incoming.caller = next(filter(None, (self._callers.get(digest_of(each)) for each in keys if each)), None)
            return None if incoming.caller else _UNKNOWN_CALLER
        is_unguarded = route.operation and not incoming.target.startswith(KEYED_PATHS)
        return _UNGUARDED if is_unguarded and any(each.wants_key for each in self._in_use) else None

    def handle(self, client: Client, incoming: Incoming) -> None:
        if not (route := route_of(incoming.target)):
            if incoming.target.startswith(b"/metrics"):
                return client.reply(self._metrics_page())
            can_serve = self._open and any(each.state(monotonic()) != DOWN for each in self._in_use)
            return client.reply(OwnReply(200, b"{}") if can_serve and not self.is_draining else BY_REASON[UNAVAILABLE])
        if route is REALTIME and self._open:
            replicas = [replica for replica, each in self._draw_set(None).members.values() if not each.fallback]
            replica = min(replicas, key=lambda each: (each.state(monotonic()) in (DOWN, FAILING), each.busy))
            client.answer = Tunnel(client, incoming, replica)
            return
        with_prefix = self.settings.policies.get("router") == "prefix"
        summary = read_body(incoming.target, bytes(incoming.body), with_prefix=with_prefix)
        if not self._open:
            replica_set = self._nowhere
        elif not route.operation:
            replica_set = self._listings
        else:
            replica_set = self._open[0] if len(self._open) == 1 else self._draw_set(summary.opening)
        span = new_span(incoming.headers) if self.spans is not None and route.operation else None
        exchange = client.answer = Exchange(
            client, incoming, route, summary, replica_set, self._cohort_of(incoming), span, self._export
        )
        if replica_set is self._nowhere:
            exchange.refuse(UNAVAILABLE)
        elif stored_id := summary.stored_id:
            sets = self.sets.values() if route.operation else [replica_set]
            places = {member[0]: (each, upstream) for each in sets for upstream, member in each.members.items()}
            rank = {each: (stored_id not in each.stored_ids, each.state(monotonic()) == DOWN) for each in places}
            exchange.ask_in_turn([places[each] for each in sorted(places, key=rank.__getitem__)])
        elif route.operation and self.cache.settings.match != "off":
            self.cache.look_up(incoming, replica_set.version, [each.version for each in self._open], exchange.looked_up)
        else:
            replica_set.dispatcher.arrive(exchange.request)

    def _draw_set(self, opening: int | None) -> ReplicaSet:
        """At random, so that each gets the same kind of traffic. A session draws alike each time, for its cache."""
        self._openings.append(opening)
        is_session = opening is not None and self._openings.count(opening) <= _MOST_OF_ONE_SESSION
        return (Random(opening).choices if is_session else choices)(self._open, self._weights)[0]

    def _cohort_of(self, incoming: Incoming) -> str:
        if incoming.caller and incoming.caller.cohort:
            return incoming.caller.cohort
        cohort = label(value_of(incoming.headers, _COHORT_HEADER))
        if len(self._cohorts) < _MOST_COHORTS:
            self._cohorts.add(cohort)
        is_known = cohort in self._cohorts or cohort in (self.settings.policies.get("priorities") or ())
        return cohort if is_known or not cohort else "other"

    def _export(self, record: Record, span: Span | None) -> None:
        self._metrics.count(record)
        for outbox in self.records:
            outbox.add(record)
        if span and self.spans:
            self.spans.add((span, record))

    def tidy(self, now_s: float) -> None:
        for client in list(self.clients):
            client.check(now_s)
        for key, replica in list(self._replicas.items()):
            replica.expire(now_s)
            if not (replica in self._in_use or replica.busy or replica.idle):
                del self._replicas[key]
        for replica_set in self.sets.values():
            replica_set.learn()
        self.cache.tidy(now_s)

    def probe(self, now_s: float) -> None:
        for replica in self._in_use:
            replica.probe_if_silent(now_s)

    def states(self, now_s: float) -> dict[str, str]:
        return {replica.url: state for replica in self._in_use if (state := replica.state(now_s))}

    def busy(self) -> dict[str, int]:
        counts = Counter[str]()
        for replica in self._replicas.values():
            counts[replica.url] += replica.busy
        return counts

    def limits(self) -> dict[str, int]:
        slots = {name: each.dispatcher.limit.slots for name, each in self.sets.items()}
        return {name: int(count) for name, count in slots.items() if count < math.inf}

    def overdue(self, now_s: float) -> dict[str, int]:
        """By set. A request that hangs has no record yet, and a verdict must not overlook it."""
        return Counter(each.replica_set.name for each in self._exchanges() if each.is_late(now_s))

    def _exchanges(self) -> list[Exchange]:
        return [client.answer for client in self.clients if isinstance(client.answer, Exchange)]

    def _metrics_page(self) -> OwnReply:
        dropped = {outbox.name: outbox.dropped for outbox in filter(None, [*self.records, self.spans])}
        dispatchers = {name: each.dispatcher for name, each in self.sets.items()}
        page = self._metrics.page(dispatchers, limit=self.limits(), in_flight=self.busy(), dropped=dropped)
        return OwnReply(200, page, b"content-type: text/plain; version=0.0.4\r\n")

    def _replica_at(self, endpoint: Endpoint) -> Replica:
        key = (endpoint.url, endpoint.ca_pem, *endpoint.request_headers().items())
        return self._replicas.get(key) or self._replicas.setdefault(key, Replica(endpoint))
