"""Engines are data: our knob names, mapped to each engine's flags."""

from benchmarks.engines.base import Engine
from benchmarks.engines.llama_cpp import LLAMA_CPP
from benchmarks.engines.mlx import MLX
from benchmarks.engines.sglang import SGLANG
from benchmarks.engines.tgi import TGI
from benchmarks.engines.triton import TRITON
from benchmarks.engines.vllm import VLLM
from benchmarks.errors import BadInput

ENGINES = {engine.name: engine for engine in (VLLM, SGLANG, TGI, TRITON, LLAMA_CPP, MLX)}


def engine_named(name: str) -> Engine:
    if name not in ENGINES:
        raise BadInput(
            f"tailtuner does not know the engine {name!r}. Use one of: {', '.join(ENGINES)}.", field="engine"
        )
    return ENGINES[name]
