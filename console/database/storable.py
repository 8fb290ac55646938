"""Stand-ins for the values that a database refuses. Servers and people send them, and a run must not be lost to one."""

import json
import math
import re
from collections.abc import Callable
from typing import Any

_UNSTORABLE_CHARACTER = re.compile("[\0\ud800-\udfff]")
_HINTS_IN_JSON = ("NaN", "Infinity", "\\u0000", "\\ud")


def storable(value: Any) -> Any:
    """NUL and half a surrogate pair become U+FFFD, and NaN becomes absent."""
    if isinstance(value, str):
        return value if value.isascii() and "\0" not in value else _UNSTORABLE_CHARACTER.sub("\ufffd", value)
    if isinstance(value, float):
        return None if math.isnan(value) else value
    if isinstance(value, list | tuple):
        return [storable(each) for each in value]
    if isinstance(value, dict):
        return {storable(key): storable(each) for key, each in value.items()}
    return value


def storable_json(value: Any, encoder: type[json.JSONEncoder] | None) -> str:
    """JSON has no infinity either."""
    text = json.dumps(value, cls=encoder)
    if any(hint in text for hint in _HINTS_IN_JSON):
        return json.dumps(storable(json.loads(text, parse_constant=lambda _: None)))
    return text


def execute_storably(execute: Callable[..., Any], sql: str, params: Any, many: bool, context: dict[str, Any]) -> Any:
    return execute(sql, storable(params), many, context)
