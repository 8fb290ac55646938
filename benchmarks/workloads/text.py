"""Synthetic prompts of a known length, made without a tokenizer."""

from collections.abc import Sequence
from itertools import accumulate
from random import Random

import msgspec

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
_POOL_WORDS = 2**16
_FRESH_WORDS = 3  # A prefix cache matches from the start, so a fresh start makes the whole text fresh.


class TokenScale(msgspec.Struct, frozen=True):
    """How a server counts a prompt of WORDS: `overhead_tokens` (chat template, BOS) + `tokens_per_word` × words."""

    overhead_tokens: float = 0.0
    tokens_per_word: float = 1.0
    turn_tokens: float = 0.0  # What the template adds for each further reply and message.

    def words_for(self, prompt_tokens: int) -> int:
        return max(1, round((prompt_tokens - self.overhead_tokens) / self.tokens_per_word))


class PromptWriter:
    """`nonce` differs for each run, whatever its seed. A run's load processes share it."""

    def __init__(self, nonce: str, scale: TokenScale) -> None:
        self._scale = scale
        words = Random(nonce).choices(WORDS, k=_POOL_WORDS)
        self._pool = " ".join(words) + " "
        self._word_starts = [0, *accumulate(len(word) + 1 for word in words)]

    def write(self, words: int, key: int, blocks: Sequence[int] = (), block_tokens: float = 0.0) -> str:
        """Its blocks, and then words that only its key gives. With fewer words, it is the start of the same text."""
        parts: list[str] = []
        done, block_words = 0, block_tokens / self._scale.tokens_per_word
        for number, block in enumerate(blocks, 1):
            if done == words:
                break
            end = min(round(number * block_words), words)
            self._add(parts, end - done, block)
            done = end
        self._add(parts, words - done, hash((key,)))
        return "".join(parts)[:-1]

    def _add(self, parts: list[str], count: int, key: int) -> None:
        """Slices of a pool keep long prompts cheap. Two of them begin a text in one of a billion ways."""
        size, starts = _FRESH_WORDS, self._word_starts
        while count:
            key = hash((key, 0, 0))
            first, size = (key >> 32) % (_POOL_WORDS // 2), min(count, size)
            parts.append(self._pool[starts[first] : starts[first + size]])
            count, size = count - size, _POOL_WORDS // 2
