from benchmarks.engines.base import Engine, InfoRoute
from benchmarks.engines.knobs import FlagKnob, OffSwitchKnob
from benchmarks.engines.metric_names import MetricNames
from benchmarks.engines.speculation import WidthKnob

SGLANG = Engine(
    name="sglang",
    added_flags=("--enable-metrics",),
    health_path="/ready",  # /health would generate a token.
    api_key_flag="--api-key",
    programs=("sglang",),
    help_arguments=("serve", "--help"),
    owner="sglang",
    info=InfoRoute(
        path="/get_server_info",
        settings={"max_running_requests": "max_num_seqs", "chunked_prefill_size": "max_num_batched_tokens"},
    ),
    extra_fields=("ignore_eos", "cache_salt"),
    knobs=(
        FlagKnob(name="max_num_seqs", flag="--max-running-requests"),
        FlagKnob(name="max_num_batched_tokens", flag="--chunked-prefill-size"),
        WidthKnob(
            name="spec_width",
            flag="--speculative-num-steps",
            family=("--speculative-",),
            drafter_flags=("--speculative-algorithm",),
            ngram=("--speculative-algorithm", "NGRAM"),
            plus_one_flag="--speculative-num-draft-tokens",
            wants=(("--speculative-eagle-topk", "1"),),
        ),
        OffSwitchKnob(name="prefix_caching", flag="--disable-radix-cache"),
        FlagKnob(name="gpu_memory_utilization", flag="--mem-fraction-static", kind="float", low=0.01, high=1),
        FlagKnob(name="kv_cache_dtype", flag="--kv-cache-dtype", kind="text", changes_output=True),
        FlagKnob(name="quantization", flag="--quantization", kind="text", changes_output=True),
    ),
    # The token budget must be a multiple of the page size.
    usual_values={"max_num_seqs": "1..512", "max_num_batched_tokens": "512,1024,2048,4096,8192,16384"},
    metrics=MetricNames(
        histograms={
            "ttft": ["sglang:time_to_first_token_seconds"],
            "e2e": ["sglang:e2e_request_latency_seconds"],
            "queue": ["sglang:queue_time_seconds"],
            "prompt_tokens": ["sglang:prompt_tokens_histogram"],
            "output_tokens": ["sglang:generation_tokens_histogram"],
        },
        gauges={"running": ["sglang:num_running_reqs"], "waiting": ["sglang:num_queue_reqs"]},
        details={
            "kv_usage": ["sglang:token_usage"],
            "preemptions": ["sglang:num_retracted_requests_total"],
            "prefix_hits": ["sglang:cached_tokens_total"],
            "prefix_queries": ["sglang:prompt_tokens_total"],
            "prefix_hit_rate": ["sglang:cache_hit_rate"],
            "acceptance_rate": ["sglang:spec_accept_rate"],
        },
    ),
)
