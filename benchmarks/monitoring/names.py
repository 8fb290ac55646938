"""What each engine calls the metrics that monitoring reads. Each has its names, the newest first."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

SERVER_STAGES = ("queue", "prefill", "decode")
LENGTHS = ("prompt_tokens", "output_tokens")


@dataclass(frozen=True, kw_only=True)
class MetricNames:
    histograms: Mapping[str, Sequence[str]]  # One observation a request.
    gauges: Mapping[str, Sequence[str]] = field(default_factory=dict)
    usual_bounds: Mapping[str, Sequence[float]] = field(default_factory=dict)  # Until a server has shown its own.


_LATENCY_S = (0.3, 0.5, 0.8, 1, 1.5, 2, 2.5, 5, 10, 15, 20, 30, 40, 50, 60, 120, 240, 480, 960, 1920, 7680)
_TTFT_S = (0.001, 0.005, 0.01, 0.02, 0.04, 0.06, 0.08, 0.1, 0.25, 0.5, 0.75, 1, 2.5, 5, 7.5, 10, 20, 40, 80, 160, 640)
_TPOT_S = (0.01, 0.025, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.75, 1, 2.5, 5, 7.5, 10, 20, 40, 80)

VLLM_NAMES = MetricNames(
    histograms={
        "ttft": ["vllm:time_to_first_token_seconds"],
        # Histograms of the gaps between tokens count tokens, so they are not TPOT.
        "tpot": ["vllm:request_time_per_output_token_seconds"],
        "e2e": ["vllm:e2e_request_latency_seconds"],
        "queue": ["vllm:request_queue_time_seconds"],
        "prefill": ["vllm:request_prefill_time_seconds"],
        "decode": ["vllm:request_decode_time_seconds"],
        "prompt_tokens": ["vllm:request_prompt_tokens"],
        "output_tokens": ["vllm:request_generation_tokens"],
    },
    gauges={"running": ["vllm:num_requests_running"], "waiting": ["vllm:num_requests_waiting"]},
    usual_bounds={"ttft": (*_TTFT_S, 2560), "tpot": _TPOT_S} | dict.fromkeys(("e2e", *SERVER_STAGES), _LATENCY_S),
)

_BY_ENGINE = {"vllm": VLLM_NAMES}


def metric_names(engine: str) -> MetricNames:
    """An engine that is not listed has none, so all its data is missing."""
    return _BY_ENGINE.get(engine, MetricNames(histograms={}))
