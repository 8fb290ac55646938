from benchmarks.engines.base import Engine, InfoRoute
from benchmarks.engines.knobs import FlagKnob, VariableKnob
from benchmarks.engines.metric_names import MetricNames
from benchmarks.engines.speculation import WidthKnob

TGI = Engine(
    name="tgi",
    host_flag="--hostname",
    replaced_flags=("-p",),
    api_key_variable="API_KEY",
    programs=("text-generation-launcher",),
    # It names the model as its owner.
    info=InfoRoute(path="/info", mark=("router", "text-generation-router"), context_key="max_total_tokens"),
    knobs=(
        FlagKnob(name="max_num_seqs", flag="--max-batch-size"),
        FlagKnob(name="max_num_batched_tokens", flag="--max-batch-prefill-tokens"),
        WidthKnob(name="spec_width", flag="--speculate", family=("--speculate",)),
        VariableKnob(name="prefix_caching", flag="PREFIX_CACHING", kind="switch"),
        FlagKnob(name="gpu_memory_utilization", flag="--cuda-memory-fraction", kind="float", low=0.01, high=1),
        FlagKnob(name="kv_cache_dtype", flag="--kv-cache-dtype", kind="text", changes_output=True),
        FlagKnob(name="quantization", flag="--quantize", kind="text", changes_output=True),
    ),
    # Beyond its 128 concurrent requests it answers 429, whatever the batch.
    usual_values={"max_num_seqs": "1..128", "max_num_batched_tokens": "1024..16384", "spec_width": "0..4"},
    metrics=MetricNames(
        histograms={
            "e2e": ["tgi_request_duration"],
            "queue": ["tgi_request_queue_duration"],
            "prompt_tokens": ["tgi_request_input_length"],
            "output_tokens": ["tgi_request_generated_tokens"],
        },
        gauges={"running": ["tgi_batch_current_size"], "waiting": ["tgi_queue_size"]},
    ),
)
