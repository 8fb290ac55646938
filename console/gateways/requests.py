"""The options of a preview of the response cache."""

from benchmarks.options import options_of
from benchmarks.workloads.spec import Load
from console.runs.requests import ServerLoadRequest
from gateway.cache_settings import CacheSettings

_UNUSED_OF_LOAD = options_of(Load).keys() - {"rate_rps", "arrivals", "burstiness", "requests", "timeout_s", "seed"}


class PreviewRequest(ServerLoadRequest, frozen=True, kw_only=True):
    omits = ("slo", "preset", "trace", "idle_s", "prompt_tokens", "shared_prefix_tokens", *_UNUSED_OF_LOAD)

    cache: CacheSettings
