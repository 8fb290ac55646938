from benchmarks.engines.base import Engine, InfoRoute
from benchmarks.engines.knobs import FlagKnob, SwitchKnob
from benchmarks.engines.metric_names import MetricNames
from benchmarks.engines.speculation import WidthKnob

LLAMA_CPP = Engine(
    name="llama.cpp",
    added_flags=("--metrics",),
    api_key_variable="LLAMA_API_KEY",
    programs=("llama-server",),
    owner="llamacpp",
    info=InfoRoute(path="/props", version_key="build_info", settings={"total_slots": "max_num_seqs"}),
    extra_fields=("ignore_eos",),
    knobs=(
        FlagKnob(name="max_num_seqs", flag="--parallel", aliases=("-np",), high=256),
        FlagKnob(name="max_num_batched_tokens", flag="--batch-size", aliases=("-b",)),
        WidthKnob(
            name="spec_width",
            flag="--spec-draft-n-max",
            family=("--spec-", "--model-draft", "-md"),
            drafter_flags=("--spec-type", "--spec-draft-model", "--model-draft", "-md"),
            ngram=("--spec-type", "ngram-simple"),
            ngram_flag="--spec-ngram-simple-size-m",
        ),
        SwitchKnob(name="prefix_caching", flag="--cache-prompt"),
    ),
    usual_values={"max_num_seqs": "1..32", "max_num_batched_tokens": "128..2048"},
    batch_must_fit_budget=True,
    metrics=MetricNames(
        gauges={"running": ["llamacpp:requests_processing"], "waiting": ["llamacpp:requests_deferred"]},
        details={
            "accepted_tokens": ["llamacpp:spec_decode_num_accepted_tokens_total"],
            "draft_tokens": ["llamacpp:spec_decode_num_draft_tokens_total"],
        },
    ),
)
