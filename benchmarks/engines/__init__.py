"""Engines are data: our knob names, mapped to each engine's flags."""

from benchmarks.engines.base import Engine
from benchmarks.engines.vllm import VLLM
from benchmarks.errors import BadInput

ENGINES = {engine.name: engine for engine in (VLLM,)}


def engine_named(name: str) -> Engine:
    if name not in ENGINES:
        raise BadInput(
            f"tailtuner cannot launch the engine {name!r}. Use one of: {', '.join(ENGINES)}.", field="engine"
        )
    return ENGINES[name]
