"""Triton's OpenAI frontend over its vLLM backend, whose settings are in each model's model.json."""

from benchmarks.engines.base import Engine
from benchmarks.engines.metric_names import MetricNames
from benchmarks.engines.model_json import ModelJsonKnob, ModelJsonWidthKnob, with_changed_repository
from benchmarks.engines.vllm import VLLM

TRITON = Engine(
    name="triton",
    port_flag="--openai-port",
    wrap=with_changed_repository,
    health_path="/health/ready",
    owner="Triton Inference Server",
    extra_fields=("ignore_eos",),  # It rejects any field that it does not know.
    knobs=(
        ModelJsonKnob(name="max_num_seqs", flag="max_num_seqs"),
        ModelJsonKnob(name="max_num_batched_tokens", flag="max_num_batched_tokens"),
        ModelJsonWidthKnob(name="spec_width", flag="speculative_config", low=0, high=64),
        ModelJsonKnob(name="prefix_caching", flag="enable_prefix_caching", kind="switch"),
        ModelJsonKnob(name="gpu_memory_utilization", flag="gpu_memory_utilization", kind="float", low=0.01, high=1),
    ),
    usual_values=VLLM.usual_values,
    batch_must_fit_budget=True,
    # Only with REPORT_CUSTOM_METRICS. Its own gauge of pending requests is not vLLM's queue.
    metrics=MetricNames(histograms=VLLM.metrics.histograms),
)
