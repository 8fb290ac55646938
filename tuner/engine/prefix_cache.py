"""The KV memory that outlives a request, kept and evicted as vLLM does it, but a stretch of text at a time."""

from array import array
from bisect import bisect_left
from collections import OrderedDict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

# A text's stretches in order: a key for each, where it stands, and how many of its first tokens this text has.
Prefix = tuple[tuple[Hashable, int], ...]

_REMEMBERED_BLOCKS = 2**22
_BLOCKS_PER_STRETCH = 40  # What one costs to remember, beside its own.


class Stretches:
    """Joins the blocks that first came together into one stretch, so that a long text has few."""

    def __init__(self) -> None:
        self._known: OrderedDict[int, tuple[object, Sequence[int]]] = OrderedDict()  # By first block, oldest first.
        self._size = 0

    def of(self, blocks: Sequence[int], block_tokens: float) -> Prefix:
        """A block's key stands for all the text up to its end."""
        prefix, start = [], 0
        while start < len(blocks):
            if blocks[start] not in self._known:
                self._known[blocks[start]] = object(), array("q", blocks[start:])
                self._size += len(blocks) - start + _BLOCKS_PER_STRETCH
            self._known.move_to_end(blocks[start])
            key, known = self._known[blocks[start]]
            both = range(min(len(known), len(blocks) - start))
            end = start + bisect_left(both, True, key=lambda at: known[at] != blocks[start + at])
            prefix.append((key, round(end * block_tokens) - round(start * block_tokens)))
            start = end
        while self._size > _REMEMBERED_BLOCKS:
            self._size -= len(self._known.popitem(last=False)[1][1]) + _BLOCKS_PER_STRETCH
        return tuple(prefix)


def cut(prefix: Prefix, length: int) -> Prefix:
    """Its first `length` tokens."""
    for place, (key, tokens) in enumerate(prefix):
        if length <= tokens:
            return (*prefix[:place], (key, length)) if length > 0 else prefix[:place]
        length -= tokens
    return prefix


@dataclass(slots=True, eq=False)
class _Piece:
    """Tokens of a stretch that the same sequences have used."""

    key: Hashable
    tokens: int
    users: int = 0


class PrefixCache:
    """Running sequences share what they have in common. It stays while memory is free, and loses its tail first."""

    def __init__(self) -> None:
        self._pieces: dict[Hashable, list[_Piece]] = {}
        self._unused: OrderedDict[_Piece, bool] = OrderedDict()  # The next to be evicted first.
        self.unused_tokens = 0
        self.shared_tokens = 0  # The memory that sharing saves.

    def in_use(self, prefix: Prefix) -> int:
        return sum(
            min(tokens, sum(each.tokens for each in self._pieces.get(key, ()) if each.users)) for key, tokens in prefix
        )

    def use(self, prefix: Prefix) -> tuple[int, int]:
        """The tokens that need no computing, and those that need no memory."""
        hits = shared = start = 0
        for key, tokens in prefix:
            pieces, missing = self._cover(key, tokens)
            hits, start = hits + (tokens - missing) * (hits == start), start + tokens
            for piece in pieces:
                shared += piece.tokens * (piece.users > 0)
                self.unused_tokens -= piece.tokens * self._unused.pop(piece, False)
                piece.users += 1
        self.shared_tokens += shared
        return hits, shared

    def release(self, prefix: Prefix, *, uncomputed: int = 0) -> int:
        """Gives the tokens that others still hold. Its last `uncomputed` are not kept."""
        shared = 0
        for key, tokens in reversed(prefix):
            for piece in reversed(self._cover(key, tokens)[0]):
                piece.users -= 1
                if piece.users:
                    shared, uncomputed = shared + piece.tokens, 0
                    continue
                self._unused[piece] = True
                self.unused_tokens += piece.tokens
                if uncomputed and piece is self._pieces[key][-1]:
                    uncomputed -= self._drop(piece, uncomputed)
        self.shared_tokens -= shared
        return shared

    def evict_to(self, free_tokens: int) -> None:
        while self._unused and self.unused_tokens > free_tokens:
            self._drop(next(iter(self._unused)), self.unused_tokens - free_tokens)

    def _drop(self, piece: _Piece, most_tokens: int) -> int:
        tokens = min(piece.tokens, most_tokens)
        piece.tokens -= tokens
        self.unused_tokens -= tokens
        if not piece.tokens:
            del self._unused[piece], self._pieces[piece.key][-1]
            if not self._pieces[piece.key]:
                del self._pieces[piece.key]
        return tokens

    def _cover(self, key: Hashable, tokens: int) -> tuple[list[_Piece], int]:
        """The pieces that hold just its first tokens, and how many of those were missing."""
        pieces = self._pieces.setdefault(key, [])
        for place, piece in enumerate(pieces):
            if tokens < piece.tokens:  # The rest keeps its turn to be evicted.
                piece.tokens -= tokens
                self.unused_tokens -= tokens * (piece in self._unused)
                pieces.insert(place, _Piece(key, tokens, piece.users))
            if not (tokens := tokens - pieces[place].tokens):
                return pieces[: place + 1], 0
        pieces.append(_Piece(key, tokens))
        return pieces, tokens
