"""The only routes that are forwarded."""

import re
from typing import NamedTuple


class Route(NamedTuple):
    method: bytes
    operation: str = ""  # As OpenTelemetry names it. Without one, a request is neither limited nor recorded.
    length_key: str = ""  # What caps a reply.
    has_choices: bool = False


_MODELS = Route(b"GET")
_ROUTES = {
    b"/v1/chat/completions": Route(b"POST", "chat", "max_tokens", True),
    b"/v1/completions": Route(b"POST", "text_completion", "max_tokens", True),
    b"/v1/responses": Route(b"POST", "chat", "max_output_tokens"),
    b"/v1/embeddings": Route(b"POST", "embeddings"),
    b"/v1/models": _MODELS,
}
# No part may begin with a dot or hold an escape, so that no server can read it as a way to another route.
_ONE_MODEL = re.compile(rb"/v1/models(/\w[\w.:@-]*)+")


def route_of(target: bytes) -> Route | None:
    path = target.partition(b"?")[0]
    return _ROUTES.get(path) or (_MODELS if _ONE_MODEL.fullmatch(path) else None)
