"""A server's metrics, written by the library that vLLM uses, for requests that a test makes up."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest

from benchmarks.engines.catalog import VLLM
from benchmarks.monitoring.counters import Cursor, advance
from benchmarks.monitoring.histograms import LENGTHS, Tally
from benchmarks.monitoring.scraping import read_page

_TOKEN_BOUNDS = [step * 10**zeros for zeros in range(5) for step in (1, 2, 5)]


class MeteredServer:
    def __init__(self, born_s=0.0, bounds=()):
        """`bounds` replace the usual ones of some histograms."""
        self._bounds = {**VLLM.metrics.usual_bounds, **dict.fromkeys(LENGTHS, _TOKEN_BOUNDS), **dict(bounds)}
        self.restart(born_s)

    def restart(self, born_s):
        """With `born_s` None, it does not say when it started."""
        self.born_s, self.registry = born_s, CollectorRegistry()
        self.waiting = Gauge("vllm:num_requests_waiting", "", registry=self.registry)
        self.running = Gauge("vllm:num_requests_running", "", registry=self.registry)
        self.kv_usage = Gauge("vllm:kv_cache_usage_perc", "", ["engine"], registry=self.registry)
        self.preemptions, self.prefix_hits, self.prefix_queries = (
            Counter(f"vllm:{name}", "", registry=self.registry)
            for name in ("num_preemptions", "prefix_cache_hits", "prefix_cache_queries")
        )
        self._responses = Counter("http_requests", "", ["handler", "status"], registry=self.registry)
        self._finishes = Counter("vllm:request_success", "", ["finished_reason"], registry=self.registry)
        self._histograms = {
            key: Histogram(VLLM.metrics.histograms[key][0], "", ["model_name"], buckets=bounds, registry=self.registry)
            for key, bounds in self._bounds.items()
        }
        self.serve(0)
        self.stream(0)

    def serve(
        self, count, *, queue_s=0.01, prefill_s=0.05, decode_s=0.3, prompt_tokens=100, output_tokens=31, **ending
    ):
        """`ending` may have a `status`, a finishing `reason`, and `had_token` for requests from `begin`."""
        values = {"queue": queue_s, "prefill": prefill_s, "decode": decode_s, "ttft": queue_s + prefill_s}
        values |= {"e2e": queue_s + prefill_s + decode_s, "tpot": decode_s / max(output_tokens - 1, 1)}
        for key, value in (values | {"prompt_tokens": prompt_tokens, "output_tokens": output_tokens}).items():
            self._observe(key, value, 0 if key == "ttft" and ending.get("had_token") else count)
        self._finishes.labels(ending.get("reason", "stop")).inc(count)
        self.respond(count, ending.get("status", "2xx"))

    def begin(self, count):
        """They have their first token."""
        self._observe("ttft", 0.06, count)

    def stream(self, gaps, gap_s=0.02):
        self._observe("itl", gap_s, gaps)

    def respond(self, count, status="2xx", route="/v1/chat/completions"):
        """All that is left of a request that was refused, or whose caller left."""
        if count:
            self._responses.labels(route, status).inc(count)

    def _observe(self, key, value, count):
        histogram = self._histograms[key].labels("chat")
        for _ in range(count):
            histogram.observe(value)

    def page(self):
        lines = [line for line in generate_latest(self.registry).decode().splitlines() if "_created" not in line]
        return "\n".join(lines + [f"process_start_time_seconds {self.born_s}"] * (self.born_s is not None)) + "\n"

    def reply(self):
        """As a route of a ScriptedServer."""
        body = self.page().encode()
        return [b"HTTP/1.1 200 OK\r\ncontent-type: text/plain\r\ncontent-length: %d\r\n\r\n%s" % (len(body), body)]

    def reading(self):
        return reading_of(self.page())


class Counting:
    """Reads a server as a monitor does, through the stored forms."""

    def __init__(self, first):
        self.cursor, self.now_s = Cursor(), 1000
        assert self.read(first) == Tally()

    def read(self, server, after_s=15):
        self.now_s += after_s
        tally, cursor = advance(self.cursor, server.reading(), now_s=self.now_s, interval_s=15)
        self.cursor = Cursor.decode(cursor.encode())
        return Tally.decode(tally.encode())


def reading_of(page, model=""):
    return read_page(page, VLLM.metrics, model, origin="here")
