from benchmarks.engines.base import Engine
from benchmarks.engines.knobs import FlagKnob
from benchmarks.engines.speculation import WidthKnob

MLX = Engine(
    name="mlx",
    is_healthy_while_loading=True,
    programs=("mlx_lm.server",),
    started_model="default_model",  # It lists every model in its cache, and loads whichever a request names.
    knobs=(
        FlagKnob(name="max_num_seqs", flag="--decode-concurrency"),
        FlagKnob(name="max_num_batched_tokens", flag="--prefill-step-size"),
        WidthKnob(
            name="spec_width",
            flag="--num-draft-tokens",
            family=("--num-draft-tokens", "--draft-model"),
            drafter_flags=("--draft-model",),
        ),
    ),
    usual_values={"max_num_seqs": "1..64", "max_num_batched_tokens": "256..4096"},
)
