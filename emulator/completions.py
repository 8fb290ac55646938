"""The OpenAI request and reply formats. A word is a token."""

import time
import uuid
from collections.abc import Hashable
from typing import Annotated, Any

import msgspec

from tuner.engine.scheduler import Sequence

_BLOCK_TOKENS = 16
_TEMPLATE_TOKENS = ("<start>", "<role>", "<end>", "<reply>")
_Count = Annotated[int, msgspec.Meta(ge=1)]


class _Part(msgspec.Struct):
    text: str = ""


class _Message(msgspec.Struct):
    content: str | list[_Part] | None = None


class _StreamOptions(msgspec.Struct):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class CompletionRequest(msgspec.Struct):
    model: str | None = None
    prompt: str | None = None
    messages: list[_Message] | None = None
    max_tokens: _Count | None = None
    max_completion_tokens: _Count | None = None
    stream: bool = False
    stream_options: _StreamOptions | None = None
    cache_salt: str | None = None

    def tokens(self) -> list[str]:
        if self.messages is None:
            return (self.prompt or "").split()
        contents = (message.content or "" for message in self.messages)
        texts = (each if isinstance(each, str) else " ".join(part.text for part in each) for each in contents)
        return [*_TEMPLATE_TOKENS[:2], *" ".join(texts).split(), *_TEMPLATE_TOKENS[2:]]

    def sequence(self) -> Sequence:
        tokens = self.tokens()
        prefix: list[tuple[Hashable, int]] = []
        key = hash(self.cache_salt)
        for end in range(_BLOCK_TOKENS, len(tokens), _BLOCK_TOKENS):
            key = hash((key, *tokens[end - _BLOCK_TOKENS : end]))
            prefix.append((key, _BLOCK_TOKENS))
        return Sequence(max(1, len(tokens)), self.max_completion_tokens or self.max_tokens or 16, tuple(prefix))


class ReplyWriter:
    def __init__(self, request: CompletionRequest, sequence: Sequence, *, chat: bool, model: str) -> None:
        self._sequence, self._chat = sequence, chat
        self._options = request.stream_options or _StreamOptions()
        kind = ("chat.completion.chunk" if request.stream else "chat.completion") if chat else "text_completion"
        self._head = {
            "id": f"cmpl-{uuid.uuid4().hex[:16]}",
            "object": kind,
            "created": int(time.time()),
            "model": model,
        }

    def opening(self) -> bytes:
        role = {"index": 0, "delta": {"role": "assistant", "content": ""}, "finish_reason": None}
        return self._event({"choices": [role]}) if self._chat else b""

    def tokens(self, sent: int, generated: int) -> bytes:
        last, text = generated == self._sequence.output_tokens, " word" * (generated - sent)
        piece = {"delta": {"content": text}} if self._chat else {"text": text}
        body: dict[str, Any] = {"choices": [{"index": 0, **piece, "finish_reason": "length" if last else None}]}
        if self._options.continuous_usage_stats:
            body["usage"] = self._usage(generated)
        if not last:
            return self._event(body)
        usage = self._event({"choices": [], "usage": self._usage(generated)}) if self._options.include_usage else b""
        return self._event(body) + usage + b"data: [DONE]\n\n"

    def whole(self) -> dict[str, Any]:
        text = " word" * self._sequence.output_tokens
        piece = {"message": {"role": "assistant", "content": text}} if self._chat else {"text": text}
        choice = {"index": 0, **piece, "finish_reason": "length"}
        return self._head | {"choices": [choice], "usage": self._usage(self._sequence.output_tokens)}

    def _usage(self, generated: int) -> dict[str, int]:
        prompt = self._sequence.prompt_tokens
        return {"prompt_tokens": prompt, "completion_tokens": generated, "total_tokens": prompt + generated}

    def _event(self, body: dict[str, Any]) -> bytes:
        return b"data: %s\n\n" % msgspec.json.encode(self._head | body)
