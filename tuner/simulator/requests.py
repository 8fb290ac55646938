"""A workload's requests as the engine and the policies see them."""

from itertools import accumulate, islice
from random import Random

from benchmarks.errors import BadInput
from benchmarks.workloads.data import PREFIX_BLOCK_TOKENS, Trace
from benchmarks.workloads.schedule import Shape, clipped, longest_request_tokens, shapes
from tuner.engine.prefix_cache import Prefix
from tuner.policies.lengths import Bins, LengthPredictor
from tuner.policies.traffic import Request
from tuner.simulator.scenario import Scenario
from tuner.simulator.servers import Work

_HISTORY = 20_000  # Requests like the workload's, from which the bins and the predictor learn beforehand.


def check_context(scenario: Scenario) -> None:
    longest, context = longest_request_tokens(scenario.workload, scenario.load), scenario.profile.context_tokens
    if longest > context and not scenario.load.clip_to_context:
        raise BadInput(
            f"The longest request needs {longest:,} tokens, but the simulated engine has a context of {context:,}. "
            "Shorten the prompts or outputs, or choose to clip prompts to the context (--clip-to-context).",
            field="prompt_tokens",
        )


class Requests:
    def __init__(self, scenario: Scenario) -> None:
        workload, policies, seed = scenario.workload, scenario.policies, scenario.load.seed
        self._context_tokens, self._shared_tokens = scenario.profile.context_tokens, workload.shared_prefix_tokens
        self._trace = workload.data if isinstance(workload.data, Trace) and workload.data.block_ends else None
        self._error, self._rng = policies.prediction_error, Random(f"predictions {seed}")
        self._predictor = self.bins = None
        if policies.uses_lengths:
            count = min(_HISTORY, 10 * len(workload.data)) if workload.data else _HISTORY
            history = [self.fitted(shape) for shape in islice(shapes(workload, seed + 10**9), count)]
            if policies.lengths == "predicted" and self._error is None:
                prompts, outputs, *_ = zip(*history, strict=True)
                self._predictor = LengthPredictor(prompts, outputs)
            self.bins = Bins([self._expected_tokens(shape) for shape in history], policies.bins)

    def fitted(self, shape: Shape) -> Shape:
        return clipped(shape, self._context_tokens)

    def new(self, shape: Shape, caller: object, now_s: float) -> Request:
        work = Work(caller, shape.output_tokens, self._prefix(shape) if self._trace or self._shared_tokens else ())
        expected_tokens = self._expected_tokens(shape) if self.bins else shape.output_tokens
        return Request(now_s, shape.prompt_tokens, expected_tokens, shape.cohort, work)

    def _expected_tokens(self, shape: Shape) -> float:
        if self._predictor:
            return self._predictor.predict(shape.prompt_tokens)
        return shape.output_tokens * self._rng.lognormvariate(0, self._error) if self._error else shape.output_tokens

    def _prefix(self, shape: Shape) -> Prefix:
        if not self._trace:
            shared = min(self._shared_tokens, shape.prompt_tokens - 1)
            return ((shared, shared),) if shared else ()
        blocks = self._trace.blocks_of(shape.row)[: (shape.prompt_tokens - 1) // PREFIX_BLOCK_TOKENS]
        keys = islice(accumulate(blocks, lambda before, block: hash((before, block)), initial=0), 1, None)
        return tuple((key, PREFIX_BLOCK_TOKENS) for key in keys)
