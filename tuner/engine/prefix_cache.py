"""The KV memory that outlives a request, kept and evicted as vLLM does it, but a stretch of text at a time."""

from collections import OrderedDict
from collections.abc import Hashable

# A text's stretches in order: a key for the text up to each, and how many of its first tokens this text has.
Prefix = tuple[tuple[Hashable, int], ...]


class PrefixCache:
    """Running sequences share a stretch. Afterwards it stays while memory is free, and loses its tail first."""

    def __init__(self) -> None:
        self._in_use: dict[Hashable, tuple[int, int]] = {}  # By how many sequences, and how many of its tokens.
        self._unused: OrderedDict[Hashable, int] = OrderedDict()  # The tokens after those. The next to go is first.
        self.unused_tokens = 0
        self.shared_tokens = 0  # The memory that sharing saves.

    def in_use(self, prefix: Prefix) -> int:
        shared = 0
        for key, tokens in prefix:
            if key not in self._in_use:
                break
            shared += min(tokens, self._in_use[key][1])
        return shared

    def use(self, prefix: Prefix, length: int) -> tuple[int, int]:
        """Of its first `length` tokens: those that need no computing, and those that need no memory."""
        hits = shared = start = 0
        for key, tokens in prefix:
            if (tokens := min(tokens, length - start)) <= 0:
                break
            (users, held), unused = self._in_use.get(key, (0, 0)), self._unused.get(key, 0)
            if hits == start:
                hits += min(tokens, held + unused)
            if unused and tokens > held:
                self._set_unused(key, held + unused - tokens)
            shared, start = shared + min(tokens, held), start + tokens
            self._in_use[key] = (users + 1, max(tokens, held))
        self.shared_tokens += shared
        return hits, shared

    def release(self, prefix: Prefix, length: int, *, computed: int) -> int:
        """Undoes `use`, and keeps what has been computed by now. Gives the tokens that others still hold."""
        shared, start = 0, sum(tokens for _, tokens in prefix)
        for key, tokens in reversed(prefix):
            start -= tokens
            used, done = min(tokens, length - start), min(tokens, computed - start)
            users, held = self._in_use.get(key, (0, 0))
            if users > (used > 0):
                if used > 0:
                    self._in_use[key], shared = (users - 1, held), shared + used
                continue
            if used > 0:
                del self._in_use[key]
                shared += used - held
            unused = self._unused.get(key, 0)
            if (kept := max(done, held + unused if unused or held > used else 0)) > 0:
                self._set_unused(key, kept)
                self._unused.move_to_end(key)
        self.shared_tokens -= shared
        return shared

    def evict_to(self, free_tokens: int) -> None:
        while self._unused and (excess := self.unused_tokens - free_tokens) > 0:
            key, tokens = next(iter(self._unused.items()))
            self._set_unused(key, tokens - excess)

    def _set_unused(self, key: Hashable, tokens: int) -> None:
        self.unused_tokens += max(tokens, 0) - self._unused.get(key, 0)
        if tokens > 0:
            self._unused[key] = tokens
        else:
            del self._unused[key]
