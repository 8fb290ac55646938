"""The quantities that monitoring reads. Each engine's file says what it calls them."""

from benchmarks.engines import ENGINES
from benchmarks.engines.metric_names import MetricNames

SERVER_STAGES = ("queue", "prefill", "decode")
LENGTHS = ("prompt_tokens", "output_tokens")


def metric_names(engine: str) -> MetricNames:
    """An engine that is not listed has none, so all its data is missing."""
    return ENGINES[engine].metrics if engine in ENGINES else MetricNames()
