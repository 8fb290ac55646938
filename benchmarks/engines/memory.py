"""What an engine's log says of a lack of memory, and which knobs could mend that."""

import re

_LOWER, _RAISE = -1, 1
_SMALLER_STEPS = {"max_num_batched_tokens": _LOWER, "max_num_seqs": _LOWER, "spec_width": _LOWER}

# The most telling first: one failure often prints several. A healthy start prints none of them.
_REMEDIES = {
    r"exceeds available Mamba cache": {"max_num_seqs": _LOWER, "gpu_memory_utilization": _RAISE},
    r"out of memory occurred when warming up": {"max_num_seqs": _LOWER, "gpu_memory_utilization": _LOWER},
    # The weights do not fit, and only a draft model's can be left out.
    r"Failed to load model - not enough GPU memory": {"spec_width": _LOWER},
    # The engine's share is more than is free.
    r"on startup is less than (desired|the engine's budget)": {"gpu_memory_utilization": _LOWER},
    # Its share leaves too little for the KV cache, once the largest step has had its part. On a CPU, less than nothing.
    r"No available memory for the cache blocks|larger than the available KV cache|can be stored in KV cache"
    r"|Cannot auto-fit max_model_len|GiB is available for the KV cache|exceed the desired GPU memory utilization"
    r"|less than requested memory for kv \((-|0\.0/)"
    r"|try to increase --mem-fraction-static": {"gpu_memory_utilization": _RAISE} | _SMALLER_STEPS,
    r"less than requested memory for kv \([\d.]+/": {"gpu_memory_utilization": _LOWER},
    r"Not enough memory to handle \d+ prefill tokens": {"max_num_batched_tokens": _LOWER},
    # While it profiles, captures CUDA graphs or serves; or the kernel ended it.
    r"(?i)out of memory|OutOfMemory|\bMemoryError\b|ALLOC_FAILED|OUT_OF_DEVICE_MEMORY|can't allocate memory|bad_alloc"
    r"|OOMKilled|\(Killed\)|exit code:? -9\b": {"max_num_seqs": _LOWER}
    | _SMALLER_STEPS
    | {"gpu_memory_utilization": _LOWER},
}


def memory_remedy(log: str) -> dict[str, int]:
    """Knobs, the best first, each with the way to move it: -1 or 1. Empty if memory was not the trouble."""
    return next((dict(remedy) for pattern, remedy in _REMEDIES.items() if re.search(pattern, log)), {})


def memory_line(lines: list[str]) -> str | None:
    """The one that decides the remedy."""
    return next((line for pattern in _REMEDIES for line in lines if re.search(pattern, line)), None)
