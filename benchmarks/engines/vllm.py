from benchmarks.engines.base import Engine
from benchmarks.engines.knobs import FlagKnob, SpeculationKnob, SwitchKnob
from benchmarks.server_info import EMULATOR_OWNER

VLLM = Engine(
    name="vllm",
    health_path="/health",
    api_key_variable="VLLM_API_KEY",
    programs=("vllm", EMULATOR_OWNER),
    help_arguments=("serve", "--help=all"),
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
)
