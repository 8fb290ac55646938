import pytest

from benchmarks.engines.memory import memory_remedy
from benchmarks.launchers.health import telling_end

SHARE, SEQUENCES, BUDGET = "gpu_memory_utilization", "max_num_seqs", "max_num_batched_tokens"
OUT_OF_MEMORY = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB."
HEALTHY_START = """\
INFO Available KV cache memory: 51.2 GiB
INFO GPU KV cache size: 419,000 tokens
INFO Free memory on device (78.6/79.1 GiB) on startup. Desired GPU memory utilization is (0.9, 71.2 GiB).
WARNING A kernel failed to warm up. First inference may OOM due to autotuner.
"""


def log_of_parallel_start(*errors, workers=2):
    """Each process prints its traceback, and those above the workers only point down."""

    def traceback(process, *lines):
        frames = [f'  File "/vllm/{process}.py", line {number}, in start' for number in range(30)]
        return [f"({process}) ERROR {line}" for line in ("Traceback (most recent call last):", *frames, *lines)]

    lines = [line for rank in range(workers) for error in errors for line in traceback(f"Worker_TP{rank}", error)]
    lines += 2 * traceback("EngineCore", "Exception: WorkerProc initialization failed due to an exception.")
    lines += traceback("APIServer", "RuntimeError: Engine core initialization failed. See root cause above.")
    return (HEALTHY_START + "\n".join(lines)).encode()


@pytest.mark.parametrize(
    ("error", "first"),
    [
        (OUT_OF_MEMORY, (SEQUENCES, -1)),
        ("torch.AcceleratorError: CUDA error: out of memory", (SEQUENCES, -1)),
        ("RuntimeError: CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling cublasCreate", (SEQUENCES, -1)),
        ("Worker proc VllmWorker-1 died unexpectedly (exit code: -9), shutting down executor.", (SEQUENCES, -1)),
        ("RuntimeError: CUDA out of memory occurred when warming up sampler with 1024 dummy requests", (SEQUENCES, -1)),
        ("ValueError: max_num_seqs (1024) exceeds available Mamba cache blocks (300).", (SEQUENCES, -1)),
        ("Failed to load model - not enough GPU memory. (original error: CUDA out of memory)", ("spec_width", -1)),
        ("ValueError: Free memory on device cuda:0 (9/80 GiB) on startup is less than desired GPU", (SHARE, -1)),
        (
            "ValueError: Free memory on device cuda:0 (9/80 GiB) on startup is less than the engine's budget",
            (SHARE, -1),
        ),
        ("ValueError: Available memory on node 0 (3/8 GiB) on startup is less than desired CPU memory", (SHARE, -1)),
        ("ValueError: on kv cache allocation is less than requested memory for kv (5.1/7.0 GiB).", (SHARE, -1)),
        ("ValueError: on kv cache allocation is less than requested memory for kv (-0.4/0.8 GiB).", (SHARE, 1)),
        ("ValueError: No available memory for the cache blocks.", (SHARE, 1)),
        ("ValueError: 16 GiB KV cache is needed, which is larger than the available KV cache memory", (SHARE, 1)),
        ("ValueError: Cannot auto-fit max_model_len: not enough GPU memory available", (SHARE, 1)),
        ("ValueError: decoding reserves 4 GiB, but only 1 GiB is available for the KV cache.", (SHARE, 1)),
        ("ValueError: Externally held weights (70/80 GiB) exceed the desired GPU memory utilization", (SHARE, 1)),
        ("RuntimeError: Not enough memory. Please try to increase --mem-fraction-static.", (SHARE, 1)),
        ("RuntimeError: Not enough memory to handle 4096 prefill tokens.", (BUDGET, -1)),
    ],
)
def test_a_lack_of_memory_stays_in_the_tail_and_names_the_knob_to_move(error, first):
    tail = telling_end(log_of_parallel_start(error, "RuntimeError: NCCL error", "OSError: closed"), [])
    assert tail.count(error) == 1
    assert next(iter(memory_remedy(tail).items())) == first


def test_a_small_kv_cache_can_also_be_mended_by_smaller_steps():
    assert memory_remedy("No available memory for the cache blocks.")[BUDGET] == -1


def test_the_message_that_names_a_knob_beats_the_error_under_it():
    warm_up = "RuntimeError: CUDA out of memory occurred when warming up sampler"
    assert list(memory_remedy(telling_end(log_of_parallel_start(OUT_OF_MEMORY, warm_up), []))) == [SEQUENCES, SHARE]


def test_any_other_cause_stays_in_the_tail_too_and_is_not_taken_for_memory():
    error = "ValueError: The KV cache dtype fp8 is not supported on this device."
    tail = telling_end(log_of_parallel_start(error, workers=4), [])
    assert (tail.count(error), "WorkerProc" in tail) == (1, False)
    assert memory_remedy(HEALTHY_START + tail) == {}
