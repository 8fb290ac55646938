"""Synthetic prompts of a known length, made without a tokenizer."""

from collections.abc import Sequence
from itertools import accumulate
from random import Random

import msgspec

from benchmarks.workloads.data import PREFIX_BLOCK_TOKENS

# Each is one token, with or without a space before it, in the GPT-2 and SmolLM2 vocabularies.
_VOCABULARY = """
time year people way day man thing woman life child world school state family student group country problem hand part
place case week company system program question work government number night point home water room mother area money
story fact month lot right study book eye job word business issue side kind head house service friend father power hour
game line end member law car city community name president team minute body information back parent face level office
door health person art history party result change reason research air force education foot age policy process music
market sense nation plan college interest effect use class control care field development role rate heart show leader
light voice mind price report view town road arm value building action model season tax director position player record
paper space ground form event official matter center site project activity star table need court oil cost figure street
image phone data picture practice piece land product doctor wall worker news test movie north support technology step
computer type film tree source window evidence good new first last long great little own other old big high different
small large next early young important few public same able find give tell ask feel try leave call keep begin help talk
turn start play run move like live hold write sit stand pay include continue set learn lead watch follow create read
allow add grow open walk win offer remember consider buy wait send build stay fall cut reach suggest raise pass sell
require pull river stone green blue red white black winter bridge forest letter train ship horse bird fish glass wood
"""
WORDS = _VOCABULARY.split()
_POOL_WORDS = 16_384
_FRESH_WORDS = 6  # 48 bits. A prefix cache matches from the start, so a fresh start makes the whole prompt fresh.


class TokenScale(msgspec.Struct, frozen=True):
    """How a server counts a prompt of WORDS: `overhead_tokens` (chat template, BOS) + `tokens_per_word` × words."""

    overhead_tokens: float = 0.0
    tokens_per_word: float = 1.0

    def words_for(self, prompt_tokens: int) -> int:
        return max(1, round((prompt_tokens - self.overhead_tokens) / self.tokens_per_word))


class PromptWriter:
    """`nonce` differs for each run, whatever its seed. A run's load processes share it, and differ in `shard`."""

    def __init__(self, *, nonce: str, shard: int = 0, scale: TokenScale, shared_prefix_tokens: int = 0) -> None:
        self._nonce, self._scale = nonce, scale
        self._rng = Random(f"{nonce} shard {shard}")
        words = Random(nonce).choices(WORDS, k=_POOL_WORDS)
        self._pool = " ".join(words) + " "
        self._word_starts = [0, *accumulate(len(word) + 1 for word in words)]
        self._prefix_words = round(shared_prefix_tokens / scale.tokens_per_word)

    def write(self, prompt_tokens: int, blocks: Sequence[int] = ()) -> str:
        remaining = self._scale.words_for(prompt_tokens)
        parts = []
        if shared := min(self._prefix_words, remaining - 1):
            parts.append(self._words(shared, Random(f"{self._nonce} prefix")))
            remaining -= shared
        block_words = round(PREFIX_BLOCK_TOKENS / self._scale.tokens_per_word)
        for block in blocks:
            if remaining:
                size = min(block_words, remaining)
                parts.append(self._words(size, Random(f"{self._nonce} block {block}")))
                remaining -= size
        if remaining:
            parts.append(self._words(remaining, self._rng))
        return "".join(parts)[:-1]

    def _words(self, count: int, rng: Random) -> str:
        """Slices of a pool keep long prompts cheap. From one seed, a shorter text is the start of a longer one."""
        parts = [word + " " for word in rng.choices(WORDS, k=min(count, _FRESH_WORDS))]
        count -= len(parts)
        while count:
            first, size = rng.randrange(_POOL_WORDS // 2), min(count, _POOL_WORDS // 2)
            parts.append(self._pool[self._word_starts[first] : self._word_starts[first + size]])
            count -= size
        return "".join(parts)
