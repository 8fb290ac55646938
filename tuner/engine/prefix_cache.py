"""KV blocks that prompts have in common. Running sequences share them, and they stay while memory is free."""

from collections import OrderedDict
from collections.abc import Hashable

Prefix = tuple[tuple[Hashable, int], ...]  # Leading blocks: a key for the text up to each, and its tokens.


class PrefixCache:
    def __init__(self) -> None:
        self._users: dict[Hashable, int] = {}
        self._unused: OrderedDict[Hashable, int] = OrderedDict()  # The next to be evicted first.
        self._unused_tokens = 0
        self.shared_tokens = 0  # The memory that sharing saves.

    def in_use(self, prefix: Prefix) -> int:
        return sum(tokens for key, tokens in prefix if key in self._users)

    def use(self, prefix: Prefix) -> tuple[int, int]:
        """The tokens that need no computing, and those that need no memory."""
        hits = shared = 0
        is_unbroken = True
        for key, tokens in prefix:
            users = self._users.get(key, 0)
            is_unbroken = is_unbroken and (users > 0 or key in self._unused)
            hits += tokens * is_unbroken
            shared += tokens * (users > 0)
            self._unused_tokens -= self._unused.pop(key, 0)
            self._users[key] = users + 1
        self.shared_tokens += shared
        return hits, shared

    def release(self, prefix: Prefix) -> int:
        """The tokens that others still hold. A prefix's last blocks will be evicted first."""
        shared = 0
        for key, tokens in reversed(prefix):
            if (users := self._users.pop(key)) > 1:
                self._users[key] = users - 1
                shared += tokens
            else:
                self._unused[key] = tokens
                self._unused_tokens += tokens
        self.shared_tokens -= shared
        return shared

    def evict_to(self, free_tokens: float) -> None:
        while self._unused and self._unused_tokens > free_tokens:
            self._unused_tokens -= self._unused.popitem(last=False)[1]
