"""One request against an objective, for policies that steer by the SLO."""

from benchmarks.slo import Objective


def strain_of(objective: Objective, ttft_s: float, e2e_s: float, output_tokens: int) -> float | None:
    """Its figure over the limit; None where the objective has no say about it."""
    if not (objective.min_output_tokens or 1) <= output_tokens <= (objective.max_output_tokens or output_tokens):
        return None
    if objective.metric == "tpot":
        return (e2e_s - ttft_s) / (output_tokens - 1) / objective.limit_s if output_tokens > 1 else None
    if objective.metric == "e2e_per_token":
        return e2e_s / output_tokens / objective.limit_s
    return (ttft_s if objective.metric == "ttft" else e2e_s) / objective.limit_s
