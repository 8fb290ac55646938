"""Plausible lengths for kinds of traffic, to start from when there is no trace. Each fits a context of 8,192."""

from benchmarks.workloads.spec import Workload

PRESETS = {
    preset.name: preset
    for preset in (
        Workload(
            name="chat", prompt_tokens="lognormal:400,3000", output_tokens="lognormal:200,1000", shared_prefix_tokens=64
        ),
        Workload(
            name="rag", prompt_tokens="lognormal:2500,6000", output_tokens="lognormal:150,600", shared_prefix_tokens=256
        ),
        Workload(name="code", prompt_tokens="lognormal:1500,7400", output_tokens="lognormal:15,250"),
        Workload(name="summarisation", prompt_tokens="lognormal:3500,7000", output_tokens="100..400"),
        Workload(
            name="chat-sessions",
            prompt_tokens="280..450",
            output_tokens="lognormal:200,700",
            shared_prefix_tokens=256,
            turns="2..6",
            think_time="lognormal:10s,60s",
        ),
        Workload(
            name="agent",
            prompt_tokens="2030..2300",
            output_tokens="lognormal:60,200",
            shared_prefix_tokens=2000,
            turns="5..12",
            think_time="lognormal:1s,10s",
        ),
    )
}
