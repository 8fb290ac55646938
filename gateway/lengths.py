"""How long a reply will be, for the policies that go by length. It is learnt from the latest replies."""

from collections import deque

from gateway.bodies import Asked
from tuner.policies.lengths import Bins, LengthPredictor
from tuner.policies.settings import Policies

_KEPT = 1000
_FIRST_LESSON = 20
_FIRST_GUESS_TOKENS = 256


class LengthLearner:
    def __init__(self, policies: Policies, before: "LengthLearner | None") -> None:
        self._policies = policies
        self._seen: deque[tuple[Asked, int]] = before._seen if before else deque(maxlen=_KEPT)
        self._unread, self._learnt_from = len(self._seen), 0
        self._predictor: LengthPredictor | None = None
        self.bins: Bins | None = None

    def expected(self, asked: Asked) -> float:
        """A caller's own cap is the nearest thing to a true length that a gateway has."""
        if asked.max_tokens and not (self._predictor and self._policies.lengths == "predicted"):
            return asked.max_tokens
        predicted = self._predictor.predict(asked.prompt_tokens) if self._predictor else _FIRST_GUESS_TOKENS
        return min(predicted, asked.max_tokens or predicted)

    def observe(self, asked: Asked, output_tokens: int) -> None:
        self._seen.append((asked._replace(model=""), max(output_tokens, 1)))
        self._unread += 1

    def learn(self) -> bool:
        """Each time that the sample has doubled or been replaced."""
        if self._unread < max(self._learnt_from, _FIRST_LESSON):
            return False
        self._unread, self._learnt_from = 0, len(self._seen)
        requests, outputs = zip(*self._seen, strict=True)
        self._predictor = LengthPredictor([each.prompt_tokens for each in requests], outputs)
        if self._policies.bins > 1:
            self.bins = Bins([self.expected(each) for each in requests], self._policies.bins)
        return True
