"""The emulator's command line, which takes vLLM's flags."""

import argparse
import dataclasses
import json
import os
import sys
from typing import Any

import msgspec
import uvicorn

from benchmarks.engines.parallelism import PARALLEL_KNOBS
from benchmarks.errors import BadInput
from benchmarks.vllm_plugin import NO_LIMIT, Route, token_digests
from emulator.api import Api
from emulator.live_engine import LiveEngine
from emulator.simulated_model import SimulatedModel
from tuner.engine.profiles import PROFILES, EngineSettings
from tuner.engine.scheduler import Scheduler

_TENSOR_SCALING = 0.6  # Invented: twice the cards are half as fast again. Pipeline stages add only memory.
_BARE_ASGI: dict[str, Any] = {"log_level": "warning", "lifespan": "off", "ws": "none", "interface": "asgi3"}


def parser() -> argparse.ArgumentParser:
    defaults = EngineSettings()
    parser = argparse.ArgumentParser(
        prog="tailtuner-emulator",
        description="A simulated OpenAI-compatible server with continuous batching. It runs no model. "
        "Flags with no description here mean what they do in vllm serve.",
        epilog="example:\n  tailtuner-emulator serve demo --port 8001 --max-num-seqs 16",
        allow_abbrev=False,
    )
    parser.add_argument("action", choices=["serve"], help="start the server")
    parser.add_argument("model", nargs="?", default="demo", help="any name for the model (default demo)")
    parser.add_argument(
        "--profile",
        choices=PROFILES,
        default="demo",
        help="the model and GPU whose step times it simulates (default demo)",
    )
    parser.add_argument("--host", default="127.0.0.1", help="the address to listen on (default 127.0.0.1)")
    parser.add_argument("--port", type=int, default=8000, help="the port to listen on (default 8000)")
    parser.add_argument("--served-model-name")
    parser.add_argument("--api-key", default=os.environ.get("VLLM_API_KEY", ""))
    parser.add_argument("--max-model-len", type=int)
    parser.add_argument("--max-num-seqs", type=int, default=defaults.max_num_seqs)
    parser.add_argument("--max-num-batched-tokens", type=int, default=defaults.max_num_batched_tokens)
    parser.add_argument("--max-num-queued-reqs", type=int, default=NO_LIMIT)
    parser.add_argument("--gpu-memory-utilization", type=float, default=defaults.gpu_memory_utilization)
    parser.add_argument("--speculative-config", "-sc", type=json.loads)
    parser.add_argument("--enable-prefix-caching", action=argparse.BooleanOptionalAction, default=True)
    for name in PARALLEL_KNOBS:
        flags = f"--{name.replace('_', '-')}", f"-{name[0]}p"
        parser.add_argument(*flags, type=int, choices=range(1, 65), metavar="N", default=1)
    for flag in ("--quantization", "--kv-cache-dtype"):
        parser.add_argument(flag, default="", help="8 bits change its logprobs a little, and 4 (int4, awq) a lot")
    parser.add_argument("--custom-histogram-buckets", type=_buckets, metavar="JSON")
    parser.add_argument("--tokenizer", default="", help="any name; each name gives different token ids")
    parser.add_argument("--max-logprobs", type=int, default=SimulatedModel.max_logprobs)
    for flag in ("--dtype", "--kv-cache-memory-bytes", "--seed"):
        parser.add_argument(flag, help="accepted, with no effect")
    for flag in ("--enforce-eager", "--enable-prompt-tokens-details"):
        parser.add_argument(flag, action="store_true", help="accepted, with no effect")
    return parser


def _buckets(text: str) -> dict[str, list[float]]:
    families = msgspec.json.decode(text, type=dict[str, list[float]])
    if not all(bounds and bounds == sorted(set(bounds)) for bounds in families.values()):
        raise argparse.ArgumentTypeError("give each family a list of bounds that rise")
    return families


def _spec_width(config: object) -> int:
    if config is None:
        return 0
    width = config.get("num_speculative_tokens") if isinstance(config, dict) else None
    if not isinstance(width, int) or width < 1:
        raise BadInput("num_speculative_tokens must be above 0. To turn speculation off, leave the flag out.")
    return width


def main() -> None:
    options = parser().parse_args(["--help" if word == "--help=all" else word for word in sys.argv[1:]])
    profile = PROFILES[options.profile]
    cards = options.tensor_parallel_size * options.pipeline_parallel_size  # Of each replica.
    context_tokens = options.max_model_len or profile.context_tokens
    profile = dataclasses.replace(profile, context_tokens=context_tokens, kv_tokens=profile.kv_tokens * cards)
    try:
        settings = EngineSettings(
            max_num_seqs=options.max_num_seqs,
            max_num_batched_tokens=options.max_num_batched_tokens,
            spec_width=_spec_width(options.speculative_config),
            prefix_caching=options.enable_prefix_caching,
            gpu_memory_utilization=options.gpu_memory_utilization,
        )
        engine = LiveEngine(
            *(Scheduler(profile, settings) for _ in range(options.data_parallel_size)),
            cards=cards,
            speedup=options.tensor_parallel_size**_TENSOR_SCALING,
            buckets=options.custom_histogram_buckets,
        )
    except BadInput as error:
        sys.exit(f"Error: {error}")
    model = options.served_model_name or options.model
    parallelism = {name: size for name in PARALLEL_KNOBS if (size := getattr(options, name)) > 1}
    api = Api(
        engine,
        model=model,
        api_key=options.api_key,
        settings=settings,
        simulated=SimulatedModel(
            precision=f"{options.quantization} {options.kv_cache_dtype}",
            tokeniser=options.tokenizer,
            max_logprobs=options.max_logprobs,
        ),
        max_num_queued_reqs=options.max_num_queued_reqs,
        parallelism={"prefill_context_parallel_size": 1} | parallelism,  # So that one card is disclosed too.
    )
    app = Route(api, api.exchange_knobs) if token_digests() else api
    print(f"Simulated server on http://{options.host}:{options.port} with {settings}", flush=True)
    uvicorn.run(app, host=options.host, port=options.port, timeout_graceful_shutdown=1, **_BARE_ASGI)
