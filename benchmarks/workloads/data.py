"""What users bring in files, in the compact form that is stored and handed to load processes."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import msgspec

PREFIX_BLOCK_TOKENS = 512


class Trace(msgspec.Struct, frozen=True, kw_only=True, tag="trace"):
    """Requests in order of arrival. Each column is a little-endian array."""

    start_s: bytes  # float64, from the first request.
    prompt_tokens: bytes  # int32
    output_tokens: bytes  # int32
    cohort: bytes = b""  # uint16 indexes into `cohorts`; empty when there are none.
    cohorts: tuple[str, ...] = ()
    block_ids: bytes = b""  # int64. Equal ids stand for equal text, `block_tokens` long.
    block_ends: bytes = b""  # int64: where each request's ids end in `block_ids`.
    block_tokens: int = PREFIX_BLOCK_TOKENS
    # These are empty without sessions. A session's rows are adjacent, and all have the `start_s` of its first.
    turn: bytes = b""  # uint16, from 1. `prompt_tokens` includes the history.
    think_s: bytes = b""  # float32, from the end of the reply before.
    continues: bytes = b""  # uint16: the earlier turn whose prompt and reply this prompt begins with, or 0...
    kept_tokens: bytes = b""  # ...and, as int32, how many of their tokens it keeps.

    def __len__(self) -> int:
        return len(self.start_s) // 8

    @property
    def starts_s(self) -> Sequence[float]:
        return memoryview(self.start_s).cast("d")

    @property
    def prompts(self) -> Sequence[int]:
        return memoryview(self.prompt_tokens).cast("i")

    @property
    def outputs(self) -> Sequence[int]:
        return memoryview(self.output_tokens).cast("i")

    @property
    def has_sessions(self) -> bool:
        return bool(self.turn)

    can_play_turns = has_sessions

    @property
    def turns(self) -> Sequence[int]:
        return memoryview(self.turn).cast("H")

    def cohort_of(self, row: int) -> str:
        return self.cohorts[memoryview(self.cohort).cast("H")[row]] if self.cohort else ""

    def blocks_of(self, row: int) -> Sequence[int]:
        if not self.block_ends:
            return ()
        ends = memoryview(self.block_ends).cast("q")
        return memoryview(self.block_ids).cast("q")[ends[row - 1] if row else 0 : ends[row]]


class Prompt(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    messages: list[dict[str, Any]]  # As they are sent. Plain text is one message from the user.
    output_tokens: int | None = None
    cohort: str = ""
    fields: dict[str, Any] = {}  # The rest of the request's body, such as `tools`, `temperature` and `model`.
    turn: int = 0  # From 1 in a session, whose turns are adjacent.
    think_s: float | None = None  # From the end of the reply before; None if the file does not say.
    # If so, `messages` follow the turn before and the server's reply to it. They may begin with the reply as recorded.
    continues: bool = False

    @property
    def text(self) -> str:
        """Without images, tools and their calls."""
        parts: list[Any] = []
        for content in (message.get("content") for message in self.messages):
            parts += content if isinstance(content, list) else [content]
        texts = (part.get("text") if isinstance(part, dict) else part for part in parts)
        return "\n\n".join(text for text in texts if isinstance(text, str))

    @property
    def has_media(self) -> bool:
        parts = (part for each in self.messages if isinstance(each.get("content"), list) for part in each["content"])
        return any(isinstance(part, dict) and "text" not in part for part in parts)

    @property
    def needs_chat(self) -> bool:
        return bool(self.fields.get("tools") or self.has_media or any(each.get("tool_calls") for each in self.messages))

    def by_turn(self) -> list["Prompt"]:
        """A conversation, cut before each recorded reply that lies between two of the user's turns."""
        roles = [message.get("role") for message in self.messages]
        asked = range(roles.index("user") + 1, len(roles) - 1) if "user" in roles else ()
        cuts = [0, *(at for at in asked if roles[at] == "assistant" != roles[at - 1]), len(roles)]
        return [
            msgspec.structs.replace(self, messages=self.messages[start:end], continues=bool(start))
            for start, end in pairwise(cuts)
        ]


class PromptSet(msgspec.Struct, frozen=True, kw_only=True, tag="prompts"):
    prompts: list[Prompt]

    def __len__(self) -> int:
        return len(self.prompts)

    @property
    def has_sessions(self) -> bool:
        return any(prompt.turn for prompt in self.prompts)

    @property
    def can_play_turns(self) -> bool:
        return any(prompt.turn or len(prompt.by_turn()) > 1 for prompt in self.prompts)


WorkloadData = Trace | PromptSet
