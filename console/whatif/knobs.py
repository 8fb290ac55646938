"""A what-if's engine knobs, as people type them."""

from collections.abc import Iterable

from benchmarks.engines.base import split_assignment
from benchmarks.engines.catalog import VLLM
from benchmarks.engines.knobs import LOAD_KNOBS, Knobs, Value
from benchmarks.errors import BadInput
from tuner.engine.profiles import MODELLED_KNOBS


def parse_knob(name: str, text: str) -> Value:
    if name in LOAD_KNOBS:
        raise BadInput(f"{name} belongs to the load, not to the engine. Give it as --{name}.")
    if name not in MODELLED_KNOBS:
        raise BadInput(
            f"The simulator does not model {name!r}. It models {', '.join(MODELLED_KNOBS)}. "
            "For any other knob, measure the server with it and fit a twin to that run."
        )
    return VLLM.knob(name).parse(text)


def parse_knobs(assignments: Iterable[str]) -> Knobs:
    pairs = (split_assignment(text, example="max_num_seqs=64") for text in assignments)
    return {name: parse_knob(name, text) for name, text in pairs}
