from benchmarks.engines.base import Engine, InfoRoute
from benchmarks.engines.knobs import FlagKnob, SwitchKnob
from benchmarks.engines.metric_names import MetricNames
from benchmarks.engines.speculation import SpeculationKnob
from benchmarks.server_info import EMULATOR_OWNER

_LATENCY_S = (0.3, 0.5, 0.8, 1, 1.5, 2, 2.5, 5, 10, 15, 20, 30, 40, 50, 60, 120, 240, 480, 960, 1920, 7680)
_TTFT_S = (0.001, 0.005, 0.01, 0.02, 0.04, 0.06, 0.08, 0.1, 0.25, 0.5, 0.75, 1, 2.5, 5, 7.5, 10, 20, 40, 80, 160, 640)
_TPOT_S = (0.01, 0.025, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.75, 1, 2.5, 5, 7.5, 10, 20, 40, 80)

_SAME_NAMES = (
    "max_num_seqs",
    "max_num_batched_tokens",
    "gpu_memory_utilization",
    "dtype",
    "quantization",
    "tensor_parallel_size",
    "revision",
)

VLLM = Engine(
    name="vllm",
    replaced_flags=("--uds",),
    api_key_variable="VLLM_API_KEY",
    programs=("vllm", EMULATOR_OWNER),
    help_arguments=("serve", "--help=all"),
    owner="vllm",
    info=InfoRoute(  # Only with VLLM_SERVER_DEV_MODE=1.
        path="/server_info?config_format=json",
        settings={name: name for name in _SAME_NAMES}
        | {
            "num_speculative_tokens": "spec_width",
            "enable_prefix_caching": "prefix_caching",
            "cache_dtype": "kv_cache_dtype",
        },
    ),
    extra_fields=("ignore_eos", "cache_salt", "continuous_usage_stats"),
    knobs=(
        FlagKnob(name="max_num_seqs", flag="--max-num-seqs"),
        FlagKnob(name="max_num_batched_tokens", flag="--max-num-batched-tokens"),
        SpeculationKnob(name="spec_width", key="num_speculative_tokens", low=0, high=64),
        SpeculationKnob(name="spec_method", key="method", kind="text"),
        SwitchKnob(name="prefix_caching", flag="--enable-prefix-caching"),
        FlagKnob(name="gpu_memory_utilization", flag="--gpu-memory-utilization", kind="float", low=0.01, high=1),
        FlagKnob(name="kv_cache_dtype", flag="--kv-cache-dtype", kind="text", changes_output=True),
        FlagKnob(name="quantization", flag="--quantization", kind="text", changes_output=True),
    ),
    usual_values={"max_num_seqs": "1..512", "max_num_batched_tokens": "256..16384", "spec_width": "0..8"},
    batch_must_fit_budget=True,
    metrics=MetricNames(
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
        details={
            "kv_usage": ["vllm:kv_cache_usage_perc", "vllm:gpu_cache_usage_perc"],
            "preemptions": ["vllm:num_preemptions_total"],
            "prefix_hits": ["vllm:prefix_cache_hits_total", "vllm:gpu_prefix_cache_hits_total"],
            "prefix_queries": ["vllm:prefix_cache_queries_total", "vllm:gpu_prefix_cache_queries_total"],
            "prefix_hit_rate": ["vllm:gpu_prefix_cache_hit_rate"],
            "accepted_tokens": ["vllm:spec_decode_num_accepted_tokens_total"],
            "draft_tokens": ["vllm:spec_decode_num_draft_tokens_total"],
            "acceptance_rate": ["vllm:spec_decode_draft_acceptance_rate"],
        },
        usual_bounds={"ttft": (*_TTFT_S, 2560), "tpot": _TPOT_S}
        | dict.fromkeys(("e2e", "queue", "prefill", "decode"), _LATENCY_S),
    ),
)
