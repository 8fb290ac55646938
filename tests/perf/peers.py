"""The other load generators. Each offers streams at a constant rate, and gives its p99 TTFT and ITL in ms."""

import json
import os
import shutil
import subprocess

from tests.perf.rig import ON_CLIENT_CORE
from tests.support.real_vllm import MODEL as TOKENIZER


def program_of(name):
    """From scripts/install-peers.sh, unless a variable such as PERF_AIPERF names another."""
    return shutil.which(os.environ.get(f"PERF_{name.upper().replace('-', '_')}", f".venv-{name}/bin/{name}"))


def run_quietly(command, timeout_s):
    limited = ["timeout", "--kill-after=5", str(timeout_s), *ON_CLIENT_CORE, *command.split()]
    subprocess.run(limited, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, check=False)


def _vllm(program, url, rate_rps, seconds, tokens, folder):
    run_quietly(
        f"{program} bench serve --backend openai-chat --base-url {url} --endpoint /v1/chat/completions --model timed "
        f"--tokenizer {TOKENIZER} --dataset-name random --random-input-len 64 --random-output-len {tokens} "
        f"--num-prompts {rate_rps * seconds} --request-rate {rate_rps} --burstiness inf --ready-check-timeout-sec 0 "
        f"--disable-tqdm --save-result --result-dir {folder} --result-filename result.json",
        seconds + 120,
    )
    result = json.loads((folder / "result.json").read_text())
    return result["p99_ttft_ms"], result["p99_itl_ms"]


def _aiperf(program, url, rate_rps, seconds, tokens, folder):
    run_quietly(
        f"{program} profile --endpoint-type chat --streaming --url {url} --model timed --tokenizer {TOKENIZER} "
        f"--isl 64 --osl {tokens} --use-server-token-count --arrival-pattern constant --request-rate {rate_rps} "
        f"--benchmark-duration {seconds} --no-gpu-telemetry --no-server-metrics --ui none --artifact-dir {folder}",
        seconds + 120,
    )
    result = json.loads(next(folder.rglob("profile_export_aiperf.json")).read_text())
    return result["time_to_first_token"]["p99"], result["inter_chunk_latency"]["p99"]  # Its "ITL" is our TPOT.


def _guidellm(program, url, rate_rps, seconds, tokens, folder):
    run_quietly(
        f"{program} run --backend kind=openai_http,target={url} --tokenizer kind=hf_auto,model={TOKENIZER} "
        f"--data kind=synthetic_text,prompt_tokens=64,output_tokens={tokens} --profile kind=constant,rate={rate_rps} "
        f"--constraint kind=max_duration,seconds={seconds} --disable-console "
        f"--output kind=json,path={folder}/result.json",
        seconds + 120,
    )
    (benchmark,) = json.loads((folder / "result.json").read_text())["benchmarks"]
    names = "time_to_first_token_ms", "inter_token_latency_ms"  # It keeps no gaps: the second is each reply's mean.
    return [benchmark["metrics"][name]["successful"]["percentiles"]["p99"] for name in names]


def _inference_perf(program, url, rate_rps, seconds, tokens, folder):
    prompts = {"num_groups": 10, "num_prompts_per_group": 10, "system_prompt_len": 32, "question_len": 32}
    load = {"type": "constant", "stages": [{"rate": rate_rps, "duration": seconds}], "interval": 0}
    settings = {
        "api": {"type": "completion", "streaming": True},  # Its generators of plain text make no chat requests.
        "data": {"type": "shared_prefix", "shared_prefix": prompts | {"output_len": tokens}},
        "load": load | {"num_workers": 1, "worker_max_concurrency": 2500},
        "server": {"type": "vllm", "model_name": "timed", "base_url": url},
        "tokenizer": {"pretrained_model_name_or_path": TOKENIZER},
        "storage": {"local_storage": {"path": str(folder)}},
    }
    (folder / "settings.yaml").write_text(json.dumps(settings))
    run_quietly(f"{program} -c {folder}/settings.yaml", seconds + 240)
    latency = json.loads((folder / "summary_lifecycle_metrics.json").read_text())["successes"]["latency"]
    return [latency[name]["p99"] * 1000 for name in ("time_to_first_token", "inter_token_latency")]


PEERS = {"vllm": _vllm, "vllm-rs": _vllm, "aiperf": _aiperf, "guidellm": _guidellm, "inference-perf": _inference_perf}
