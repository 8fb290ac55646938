"""What a server says: about itself, and when it complains."""

from typing import Any

import msgspec

EMULATOR_OWNER = "tailtuner-emulator"
MAX_MESSAGE_CHARS = 400


class ServerInfo(msgspec.Struct, frozen=True, kw_only=True):
    model: str
    model_source: str = ""  # The repository or path behind the served name.
    engine: str = ""  # Empty when it is not recognised.
    version: str = ""
    context_tokens: int | None = None
    settings: dict[str, Any] = {}
    settings_problem: str = ""  # Why a server that may disclose its settings did not, as a sentence.

    @property
    def is_simulated(self) -> bool:
        return self.engine == "emulator"


def error_text(body: bytes) -> str:
    """Its complaint, as one short line."""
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
