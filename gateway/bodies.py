"""What the policies and the records need from a request's body. None of its text is kept."""

import hashlib
from typing import Any, NamedTuple

import msgspec

_BYTES_PER_TOKEN = 4
_MOST_TOKENS = 10**7
_LENGTH_KEYS = ("max_completion_tokens", "max_tokens", "max_output_tokens")
_NOTHING = msgspec.Raw(b"")


class _Message(msgspec.Struct, gc=False):
    role: Any = None
    content: msgspec.Raw = _NOTHING


class _Body(msgspec.Struct, gc=False):
    model: Any = None
    stream: Any = False
    max_tokens: Any = None
    max_completion_tokens: Any = None
    max_output_tokens: Any = None
    messages: list[_Message] = []
    prompt: msgspec.Raw = _NOTHING
    input: msgspec.Raw = _NOTHING
    instructions: msgspec.Raw = _NOTHING
    tools: msgspec.Raw = _NOTHING
    chat_template: msgspec.Raw = _NOTHING


_decode = msgspec.json.Decoder(_Body).decode
_decode_top = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode


class Asked(NamedTuple):
    model: str = ""
    streams: bool = False
    max_tokens: int = 0  # 0: it names none.
    prompt_tokens: int = 1  # An estimate, from its bytes.
    template: str = ""
    is_readable: bool = False


def read_body(body: bytes) -> Asked:
    """One that cannot be read goes on all the same: the server is the judge of it."""
    try:
        found = _decode(body)
    except (ValueError, RecursionError):
        return Asked()
    fixed = [each.content for each in found.messages if each.role in ("system", "developer")]
    fixed += [each for each in (found.instructions, found.tools, found.chat_template) if len(each)]
    size = sum([len(each.content) for each in found.messages]) + len(found.prompt) + len(found.input) + len(found.tools)
    most = found.max_completion_tokens or found.max_tokens or found.max_output_tokens
    return Asked(
        found.model if isinstance(found.model, str) else "",
        bool(found.stream),
        min(most, _MOST_TOKENS) if isinstance(most, int) and most > 0 else 0,
        size // _BYTES_PER_TOKEN + 1,
        hashlib.sha256(b"\n".join(map(bytes, fixed))).hexdigest()[:12] if fixed else "",
        True,
    )


def rewritten(body: bytes, *, model: str, max_tokens: int | None, length_key: str) -> bytes:
    """Every other value keeps its bytes."""
    try:
        values: dict[str, Any] = _decode_top(body)
    except (ValueError, RecursionError):
        return body
    if model:
        values["model"] = model
    if max_tokens:
        values |= dict.fromkeys([key for key in _LENGTH_KEYS if key in values] or [length_key], max_tokens)
    return msgspec.json.encode(values)
