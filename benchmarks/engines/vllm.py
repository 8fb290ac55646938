from benchmarks.engines.base import Engine
from benchmarks.engines.knobs import FlagKnob, SpeculationKnob, SwitchKnob

VLLM = Engine(
    name="vllm",
    health_path="/health",
    api_key_variable="VLLM_API_KEY",
    knobs=(
        FlagKnob(name="max_num_seqs", flag="--max-num-seqs"),
        FlagKnob(name="max_num_batched_tokens", flag="--max-num-batched-tokens"),
        SpeculationKnob(name="spec_width", key="num_speculative_tokens", low=0, high=64),
        SpeculationKnob(name="spec_method", key="method", kind="text"),
        SwitchKnob(name="prefix_caching", flag="--enable-prefix-caching"),
        FlagKnob(name="gpu_memory_utilization", flag="--gpu-memory-utilization", kind="float", low=0.01, high=1),
    ),
)
