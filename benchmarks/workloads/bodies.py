"""The fields that a user adds to every request's body."""

from typing import Any

import msgspec

from benchmarks.errors import BadInput

_SET_ELSEWHERE = {
    "model": "Name it with --model.",
    **dict.fromkeys(("messages", "prompt"), "Give your own prompts with --prompts."),
    **dict.fromkeys(("max_tokens", "max_completion_tokens"), "Give it with --output-tokens."),
    **dict.fromkeys(("stream", "stream_options"), "Tokens are timed as they stream, so leave it out."),
}
_PUBLIC_TEXTS = ("reasoning_effort", "service_tier")


def parse_extra_body(text: str) -> dict[str, Any]:
    try:
        fields = msgspec.json.decode(text.strip() or "{}", type=dict[str, Any])
    except (ValueError, RecursionError) as error:
        message = f'The extra body is not a JSON object ({error}). Write it like {{"temperature": 0}}.'
        raise BadInput(message, field="extra_body") from None
    for name in filter(_SET_ELSEWHERE.__contains__, fields):
        raise BadInput(f"The extra body cannot set {name}. {_SET_ELSEWHERE[name]}", field="extra_body")
    return fields


def public_part(fields: dict[str, Any]) -> dict[str, Any]:
    """For what is published. Any value but numbers and switches may be a secret or private text."""
    return {name: value if name in _PUBLIC_TEXTS or _has_no_text(value) else "…" for name, value in fields.items()}


def _has_no_text(value: Any) -> bool:
    return all(map(_has_no_text, value.values())) if isinstance(value, dict) else not isinstance(value, str | list)
