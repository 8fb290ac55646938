"""The options of a preview of the response cache."""

from benchmarks.options import options_of
from benchmarks.workloads.spec import Load
from console.runs.requests import ServerLoadRequest
from gateway.cache_settings import CacheSettings

_OF_THE_LOAD = {"rate_rps", "arrivals", "burstiness", "requests", "timeout_s", "seed"}


class PreviewRequest(ServerLoadRequest, frozen=True, kw_only=True):
    omits = ("slo", "preset", "trace", "prompt_tokens", "shared_prefix_tokens", *options_of(Load).keys() - _OF_THE_LOAD)

    cache: CacheSettings
