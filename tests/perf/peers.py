"""The other load generators. Each offers a constant rate of 64-token chat streams, and gives its p99 TTFT in ms."""

import json
import os
import shutil
import subprocess

from tests.perf.rig import ON_CLIENT_CORE
from tests.support.real_vllm import MODEL as TOKENIZER


def program_of(name):
    """From scripts/install-peers.sh, unless a variable such as PERF_AIPERF names another."""
    return shutil.which(os.environ.get(f"PERF_{name.upper()}", f".venv-{name}/bin/{name}"))


def run_quietly(command, timeout_s):
    limited = ["timeout", "--kill-after=5", str(timeout_s), *ON_CLIENT_CORE, *command.split()]
    subprocess.run(limited, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, check=False)


def _vllm(program, url, rate_rps, seconds, folder):
    run_quietly(
        f"{program} bench serve --backend openai-chat --base-url {url} --endpoint /v1/chat/completions --model timed "
        f"--tokenizer {TOKENIZER} --dataset-name random --random-input-len 64 --random-output-len 64 "
        f"--num-prompts {rate_rps * seconds} --request-rate {rate_rps} --burstiness inf --ready-check-timeout-sec 0 "
        f"--disable-tqdm --save-result --result-dir {folder} --result-filename result.json",
        seconds + 120,
    )
    return json.loads((folder / "result.json").read_text())["p99_ttft_ms"]


def _aiperf(program, url, rate_rps, seconds, folder):
    run_quietly(
        f"{program} profile --endpoint-type chat --streaming --url {url} --model timed --tokenizer {TOKENIZER} "
        f"--isl 64 --osl 64 --use-server-token-count --arrival-pattern constant --request-rate {rate_rps} "
        f"--benchmark-duration {seconds} --no-gpu-telemetry --no-server-metrics --ui none --artifact-dir {folder}",
        seconds + 120,
    )
    return json.loads(next(folder.rglob("profile_export_aiperf.json")).read_text())["time_to_first_token"]["p99"]


def _guidellm(program, url, rate_rps, seconds, folder):
    run_quietly(
        f"{program} run --backend kind=openai_http,target={url} --tokenizer kind=hf_auto,model={TOKENIZER} "
        f"--data kind=synthetic_text,prompt_tokens=64,output_tokens=64 --profile kind=constant,rate={rate_rps} "
        f"--constraint kind=max_duration,seconds={seconds} --disable-console "
        f"--output kind=json,path={folder}/result.json",
        seconds + 120,
    )
    (benchmark,) = json.loads((folder / "result.json").read_text())["benchmarks"]
    return benchmark["metrics"]["time_to_first_token_ms"]["successful"]["percentiles"]["p99"]


PEERS = {"vllm": _vllm, "aiperf": _aiperf, "guidellm": _guidellm}
