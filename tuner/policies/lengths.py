"""Output lengths as policies see them: predicted from the prompt, and sorted into bins."""

import math
from bisect import bisect_left
from collections import deque
from collections.abc import Sequence

import numpy as np

from tuner.policies.settings import Policies

_PROMPT_BANDS = 64
_FEWEST_IN_A_BAND = 50

_KEPT_REPLIES = 1000
_FEWEST_TO_LEARN_FROM = 20
_FIRST_GUESS_TOKENS = 256


class Bins:
    """Bins of equal mass in a sample. Equal lengths share a bin, so there may be fewer than were asked for."""

    def __init__(self, sample: Sequence[float], count: int) -> None:
        values = np.asarray(sample, float)
        edges = np.unique(np.quantile(values, np.arange(1, count) / count, method="inverted_cdf"))
        self._edges: list[float] = edges[edges < values.max()].tolist()
        self.count = len(self._edges) + 1
        self._work = np.bincount(np.searchsorted(self._edges, values), weights=values, minlength=self.count)

    def of(self, tokens: float) -> int:
        return bisect_left(self._edges, tokens)

    def reserve(self, replicas: int) -> list[range]:
        """Each bin's replicas, in proportion to its tokens. Neighbours share the one that a boundary cuts."""
        ends = [0.0, *(np.cumsum(self._work) / self._work.sum() * replicas).round(6)]
        firsts = [min(int(end), replicas - 1) for end in ends]
        return [range(firsts[each], max(math.ceil(ends[each + 1]), firsts[each] + 1)) for each in range(self.count)]


class LengthPredictor:
    """The median output of earlier requests with a prompt of about the same length."""

    def __init__(self, prompt_tokens: Sequence[int], output_tokens: Sequence[int]) -> None:
        self._bands = Bins(prompt_tokens, min(_PROMPT_BANDS, max(len(prompt_tokens) // _FEWEST_IN_A_BAND, 1)))
        bands, outputs = np.array([self._bands.of(tokens) for tokens in prompt_tokens]), np.asarray(output_tokens)
        self._medians = [float(np.median(outputs[bands == band])) for band in range(self._bands.count)]

    def predict(self, prompt_tokens: int) -> float:
        return self._medians[self._bands.of(prompt_tokens)]


class LengthLearner:
    """For live traffic, where lengths are learnt from the latest replies. A `max_tokens` of 0 is no cap."""

    def __init__(self, policies: Policies, before: "LengthLearner | None") -> None:
        self._policies = policies
        self._seen: deque[tuple[int, int, int]] = before._seen if before else deque(maxlen=_KEPT_REPLIES)
        self._unread, self._learnt_from = len(self._seen), 0
        self._predictor: LengthPredictor | None = None
        self.bins: Bins | None = None

    def expected(self, prompt_tokens: int, max_tokens: int) -> float:
        """A caller's own cap is the nearest thing to a true length that a gateway has."""
        if max_tokens and not (self._predictor and self._policies.lengths == "predicted"):
            return max_tokens
        predicted = self._predictor.predict(prompt_tokens) if self._predictor else _FIRST_GUESS_TOKENS
        return min(predicted, max_tokens or predicted)

    def observe(self, prompt_tokens: int, max_tokens: int, output_tokens: int) -> None:
        self._seen.append((prompt_tokens, max_tokens, max(output_tokens, 1)))
        self._unread += 1

    def learn(self) -> bool:
        """Each time that the sample has doubled or been replaced."""
        if self._unread < max(self._learnt_from, _FEWEST_TO_LEARN_FROM):
            return False
        self._unread, self._learnt_from = 0, len(self._seen)
        prompts, caps, outputs = zip(*self._seen, strict=True)
        self._predictor = LengthPredictor(prompts, outputs)
        if self._policies.bins > 1:
            self.bins = Bins(list(map(self.expected, prompts, caps)), self._policies.bins)
        return True
