"""Settings that an engine is known to refuse, so that no restart is spent on finding out."""

from benchmarks.engines.knobs import Knobs


def broken_constraint(knobs: Knobs) -> str:
    """Why the engine would refuse these knobs; empty if it is not known to."""
    sequences, tokens = knobs.get("max_num_seqs"), knobs.get("max_num_batched_tokens")
    if isinstance(sequences, int) and isinstance(tokens, int) and tokens < sequences:
        return f"max_num_batched_tokens ({tokens}) must be at least max_num_seqs ({sequences})."
    return ""
