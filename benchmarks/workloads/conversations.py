"""The messages of a request. A later turn holds the server's own replies, so that its cache hits as in production."""

import contextlib
from itertools import count
from random import Random
from typing import Any, NamedTuple

import msgspec

from benchmarks.workloads.data import Prompt
from benchmarks.workloads.schedule import SESSION_SHARE_OF_CONTEXT, Shape
from benchmarks.workloads.text import WORDS, PromptWriter, TokenScale

Message = dict[str, Any]

_CALLS = ("tool_calls", "function_call")


class Passage(NamedTuple):
    """A part of a synthetic conversation. Its words are written again for each turn, so long ones take no memory."""

    role: str
    end_tokens: int  # From the start of the prompt.
    words: int = 0
    key: int = 0
    shape: Shape | None = None  # Whose blocks it begins with.
    reply: Message | None = None  # Instead of words.


class Composer:
    """Synthetic conversations."""

    def __init__(self, *, nonce: str, shard: int, scale: TokenScale, context_tokens: int | None) -> None:
        self._writer, self._scale, self._keys = PromptWriter(nonce, scale), scale, count(shard << 40)
        self._most_tokens = int((context_tokens or 2**31) * SESSION_SHARE_OF_CONTEXT)

    def opening(self, shape: Shape, *, has_system_prompt: bool) -> list[Passage]:
        words = self._scale.words_for(shape.prompt_tokens)
        if not (has_system_prompt and shape.blocks):
            return [Passage("user", shape.prompt_tokens, words, next(self._keys), shape)]
        shared = max(round(shape.block_tokens / self._scale.tokens_per_word), 1)
        return [
            Passage("system", round(shape.block_tokens), shared, shape=shape),
            Passage("user", shape.prompt_tokens, max(words - shared, 1), next(self._keys)),
        ]

    def following(self, shape: Shape, history: list[Passage], dropped_tokens: int) -> list[Passage]:
        """A message takes some tokens however short it is, so a history can outgrow its plan, but not the context."""
        scale, held = self._scale, history[-1].end_tokens - dropped_tokens
        new = max(shape.prompt_tokens - max(held, shape.kept_tokens), round(scale.turn_tokens) + 1)
        if not (kept := self._cut(history, min(held, self._most_tokens - shape.output_tokens - new))):
            return self.opening(shape, has_system_prompt=False)
        words = round((new - scale.turn_tokens * (kept[-1].role != "user")) / scale.tokens_per_word)
        return [*kept, Passage("user", kept[-1].end_tokens + new, max(words, 1), next(self._keys))]

    def messages(self, passages: list[Passage]) -> list[Message]:
        messages: list[Message] = []
        for role, _, words, key, shape, reply in passages:
            blocks = (shape.blocks, shape.block_tokens) if shape else ()
            message = reply or {"role": role, "content": self._writer.write(words, key, *blocks)}
            if messages and messages[-1]["role"] == role:
                message["content"] = f"{messages.pop()['content']} {message['content']}"
            messages.append(message)
        return messages

    def _cut(self, passages: list[Passage], tokens: int) -> list[Passage]:
        kept = [each for each in passages if each.end_tokens <= tokens]
        start = kept[-1].end_tokens if kept else 0
        if len(kept) < len(passages) and tokens > start:
            last = passages[len(kept)]
            words = max(last.words - round((last.end_tokens - tokens) / self._scale.tokens_per_word), 1)
            if reply := last.reply:
                length = len(reply["content"]) * (tokens - start) // (last.end_tokens - start)
                reply = reply | {"content": reply["content"][: length or 1]}
            kept.append(last._replace(end_tokens=tokens, words=words, reply=reply))
        return kept


def as_text(messages: list[Message]) -> str:
    """For the completions API, where a reply follows its prompt with nothing between."""
    pieces = (("" if each["role"] == "assistant" else "\n\n") + each["content"] for each in messages[1:])
    return "".join([messages[0]["content"], *pieces])


def spoken(reply: Message) -> Message:
    """Without its calls, which are valid only with their results after them."""
    return {"role": "assistant", "content": ""} | {name: reply[name] for name in reply if name not in _CALLS}


def continued(reply: Message, messages: list[Message], *, api: str) -> list[Message]:
    """A turn's own messages, with the server's reply in place of the recorded one that they may begin with."""
    recorded = messages[0] if messages[0].get("role") == "assistant" else {}
    new, said = messages[bool(recorded) :], spoken(reply)
    if api == "completions":
        return [said, {"role": "user", "content": Prompt(messages=new).text}]
    if ids := _matching_ids(reply.get("tool_calls"), recorded.get("tool_calls")):
        new = [each | {"tool_call_id": ids[id_]} if (id_ := each.get("tool_call_id")) in ids else each for each in new]
        return [said | {"tool_calls": reply["tool_calls"]}, *new]
    calls = {name: recorded[name] for name in _CALLS if recorded.get(name)}
    return [said | calls | {"content": said["content"] or recorded.get("content", "")}, *new]


def marked(messages: list[Message], salt: str) -> list[Message]:
    """With four words before the first message, so that a cache which takes no salt has not seen it."""
    marker, content = " ".join(Random(salt).choices(WORDS, k=4)) + "\n", messages[0].get("content") or ""
    content = [{"type": "text", "text": marker}, *content] if isinstance(content, list) else f"{marker}{content}"
    return [messages[0] | {"content": content}, *messages[1:]]


def _matching_ids(calls: Any, recorded: Any) -> dict[Any, str]:
    """From recorded ids to the server's, if it called the same tools and its arguments are whole."""
    with contextlib.suppress(LookupError, TypeError, ValueError):
        for call in calls:
            msgspec.json.decode(call["function"]["arguments"], type=dict)
        if [each["function"]["name"] for each in calls] == [each["function"]["name"] for each in recorded]:
            return {old["id"]: new["id"] for old, new in zip(recorded, calls, strict=True)}
    return {}
