"""A server's complaint, as one short line of text."""

from typing import Any

import msgspec

MAX_MESSAGE_CHARS = 400


def error_text(body: bytes) -> str:
    try:
        text = _message_in(msgspec.json.decode(body))
    except (ValueError, RecursionError):
        text = ""
    text = text or body[: 8 * MAX_MESSAGE_CHARS].decode(errors="replace")
    return "".join(filter(str.isprintable, " ".join(text.split())))[:MAX_MESSAGE_CHARS]


def _message_in(value: Any) -> str:
    if isinstance(value, dict):
        return next(filter(None, (_message_in(value.get(key)) for key in ("error", "message", "detail"))), "")
    return value if isinstance(value, str) else ""
