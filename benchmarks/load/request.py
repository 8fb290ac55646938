"""One request: its bytes, and what is known of it while it is under way."""

import math
from random import Random
from typing import Any
from urllib.parse import urlsplit

import msgspec

from benchmarks.endpoint import api_prefixes
from benchmarks.load.messages import Plan
from benchmarks.load.reply import Reply
from benchmarks.record_layout import NOT_KNOWN
from benchmarks.workloads.data import PromptSet, Trace
from benchmarks.workloads.schedule import Shape, clipped
from benchmarks.workloads.text import WORDS, PromptWriter

API_ROUTES = {"chat": "/chat/completions", "completions": "/completions"}
ROUTES = {api: f"/v1{route}" for api, route in API_ROUTES.items()}  # Where every engine that we launch has them.


class Request:
    def __init__(self, shape: Shape, payload: bytes) -> None:
        self.shape, self.payload = shape, payload
        self.reply = Reply()
        self.due_at = self.sent_at = math.nan
        self.released_at = math.nan  # Later than `due_at` only when the limit on requests in flight held it back.
        self.blind_s = 0.0  # By how much a token's timestamp may be late, because we were busy.
        self.resent = False
        self.recorded = True  # False in the cool-down.
        self.session = self.turns = 0
        self.reusable_tokens = NOT_KNOWN


def prompt_fields(api: str, text: str) -> dict[str, Any]:
    return {"messages": [{"role": "user", "content": text}]} if api == "chat" else {"prompt": text}


def route_of(plan: Plan) -> str:
    url = plan.endpoint.url
    return plan.route or urlsplit(url).path + api_prefixes(url)[0] + API_ROUTES[plan.workload.api]


class RequestBuilder:
    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._writer = PromptWriter(
            nonce=plan.nonce,
            shard=plan.shard,
            scale=plan.scale,
            shared_prefix_tokens=plan.workload.shared_prefix_tokens,
        )
        headers = {
            "host": urlsplit(plan.endpoint.url).netloc,
            "user-agent": "tailtuner",
            "accept": "text/event-stream",
            "accept-encoding": "identity",
            "content-type": "application/json",
        } | plan.endpoint.request_headers()
        lines = [f"POST {plan.endpoint.with_query(route_of(plan))} HTTP/1.1", *map(": ".join, headers.items())]
        self._head = "\r\n".join([*lines, "content-length: "]).encode()
        self._common: dict[str, Any] = {"model": plan.model, "stream": True}
        if "stream_options" in plan.fields:
            running_usage = {"continuous_usage_stats": True} if "continuous_usage_stats" in plan.fields else {}
            self._common["stream_options"] = {"include_usage": True} | running_usage
        self._to_full_length = {"ignore_eos": True} if "ignore_eos" in plan.fields else {}
        self._limit_field = "max_completion_tokens" if "max_completion_tokens" in plan.fields else "max_tokens"

    def build(self, shape: Shape) -> Request:
        data = self._plan.workload.data
        if isinstance(data, PromptSet):
            fields = self._own_prompt(data, shape)
        else:
            shape = self._fitted(shape)
            # Rows drawn at random repeat, so their prefix blocks would be cache hits that the trace never had.
            blocks = data.blocks_of(shape.row) if isinstance(data, Trace) and self._plan.load.replays_trace else ()
            fields = prompt_fields(self._plan.workload.api, self._writer.write(shape.prompt_tokens, blocks))
            fields |= {"min_tokens": shape.output_tokens} if "min_tokens" in self._plan.fields else self._to_full_length
        body = msgspec.json.encode(self._common | fields | {self._limit_field: shape.output_tokens})
        return Request(shape, b"%s%d\r\n\r\n%s" % (self._head, len(body), body))

    def _fitted(self, shape: Shape) -> Shape:
        context = self._plan.context_tokens
        return clipped(shape, context) if self._plan.load.clip_to_context and context else shape

    def _own_prompt(self, prompts: PromptSet, shape: Shape) -> dict[str, Any]:
        """Prompts share the cache within one pass over the file, as in production, and with nothing before it."""
        passes, index = divmod(shape.row, len(prompts))
        prompt, salt = prompts.prompts[index], f"{self._plan.nonce}-{passes}"
        fields: dict[str, Any] = {}
        marker = ""
        if "cache_salt" in self._plan.fields:
            fields["cache_salt"] = salt
        else:
            marker = " ".join(Random(salt).choices(WORDS, k=4)) + "\n"
        if self._plan.workload.api == "completions":
            return fields | {"prompt": marker + prompt.text}
        first, *others = prompt.messages
        return fields | {"messages": [first | {"content": marker + first["content"]}, *others]}
