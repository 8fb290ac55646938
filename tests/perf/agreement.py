"""tailtuner and `vllm bench serve` take turns on one real vLLM server."""

import json
import subprocess
import tempfile
from pathlib import Path
from statistics import fmean

from benchmarks.engines.catalog import VLLM
from benchmarks.engines.command import parse_command
from benchmarks.launchers.local import LocalLauncher
from tests.perf.rig import SERVER_CORE
from tests.support.commands import Tailtuner
from tests.support.real_vllm import MODEL, vllm_command, vllm_program

ROUNDS = 3
REQUESTS = 60
RATE_RPS = 3
OFF_THE_SERVERS_CORE = ["taskset", "-c", str(SERVER_CORE)]  # The real server has the first core.
FIGURES = {"p50 TTFT": ("ttft", "p50"), "p99 TTFT": ("ttft", "p99"), "p50 TPOT": ("tpot", "p50")}
FIGURES |= {"p50 ITL": ("itl", "p50"), "p99 ITL": ("itl", "p99"), "p50 e2e": ("e2e", "p50"), "p99 e2e": ("e2e", "p99")}


def _theirs(url, folder, seed):
    command = (
        f"{vllm_program()} bench serve --base-url {url} --model smol --tokenizer {MODEL} --dataset-name random "
        f"--random-input-len 32 --random-output-len 16 --ignore-eos --num-prompts {REQUESTS} --seed {seed} "
        f"--request-rate {RATE_RPS} --burstiness inf --percentile-metrics ttft,tpot,itl,e2el "
        "--metric-percentiles 50,99 "
        f"--disable-tqdm --save-result --save-detailed --result-dir {folder} --result-filename result.json"
    )
    subprocess.run([*OFF_THE_SERVERS_CORE, *command.split()], check=True, capture_output=True)
    result = json.loads((folder / "result.json").read_text())
    return {label: result[f"{name}_{metric.replace('e2e', 'e2el')}_ms"] for label, (metric, name) in FIGURES.items()}


def _ours(url, folder):
    report = Tailtuner(folder / "home").json(
        f"bench --url {url} --api completions --prompt-tokens 32 --output-tokens 16 --requests {REQUESTS} "
        f"--rate {RATE_RPS} --arrivals constant --warmup 0",
        prefix=OFF_THE_SERVERS_CORE,
    )
    return {label: report[f"{metric}_ms"][name] for label, (metric, name) in FIGURES.items()}


def measure():
    if not vllm_program():
        yield "Agreement with vllm bench serve", "not run: set TAILTUNER_TEST_VLLM", "", None
        return
    launcher = LocalLauncher(engine=VLLM, command=parse_command(vllm_command())[0], start_timeout_s=600)
    try:
        with tempfile.TemporaryDirectory() as name:
            url, folder = launcher.start({"max_num_seqs": 8}, lambda: False).url, Path(name)
            _ours(url, folder)  # The server's first requests are slow.
            rounds = [(_ours(url, folder), _theirs(url, folder, seed)) for seed in range(ROUNDS)]
    finally:
        launcher.stop()
    for label in FIGURES:
        ours, theirs = ([each[side][label] for each in rounds] for side in (0, 1))
        noise_ms = max(max(side) - min(side) for side in (ours, theirs))
        text = "; ".join(
            f"{who} {', '.join(f'{ms:.1f}' for ms in side)} ms" for who, side in (("ours", ours), ("theirs", theirs))
        )
        yield (
            label,
            text,
            "means differ by less than one tool's rounds do",
            abs(fmean(ours) - fmean(theirs)) <= noise_ms,
        )
