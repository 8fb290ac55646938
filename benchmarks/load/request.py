"""One request: its bytes, and what is known of it while it is under way."""

import math
from hashlib import sha256
from typing import Any
from urllib.parse import urlsplit

import msgspec

from benchmarks.endpoint import api_prefixes
from benchmarks.load.messages import Plan
from benchmarks.load.reply import Reply
from benchmarks.record_layout import NOT_KNOWN
from benchmarks.workloads.agenda import Session
from benchmarks.workloads.conversations import Composer, Message, Passage, as_text, continued, marked, spoken
from benchmarks.workloads.data import Prompt
from benchmarks.workloads.schedule import Shape, clipped
from benchmarks.workloads.spec import Workload

API_ROUTES = {"chat": "/chat/completions", "completions": "/completions"}


class Request:
    def __init__(self, shape: Shape, payload: bytes, session: Session | None = None) -> None:
        self.shape, self.payload, self.of_session = shape, payload, session
        self.reply = Reply()
        self.due_at = self.sent_at = math.nan
        self.released_at = math.nan  # Later than `due_at` only when the limit on requests in flight held it back.
        self.blind_s = 0.0  # By how much a token's timestamp may be late, because we were busy.
        self.resent = False
        self.is_awaited = True  # False in the cool-down.
        self.session, self.turns = (session.number, len(session.turns)) if session else (0, 0)
        self.reusable_tokens = shape.reusable_tokens
        self.conversation: list[Any] = []  # Its messages, or the passages that they were written from.


def prompt_fields(api: str, prompt: str | list[Message]) -> dict[str, Any]:
    messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    return {"messages": messages} if api == "chat" else {"prompt": as_text(messages)}


def has_system_prompt(workload: Workload) -> bool:
    """Outside sessions, the shared prefix begins the user's message."""
    return bool(workload.turns and workload.shared_prefix_tokens) and workload.api == "chat"


def marks_prompts(plan: Plan) -> bool:
    return "cache_salt" not in plan.fields and not plan.workload.in_order


def route_of(plan: Plan) -> str:
    url = plan.endpoint.url
    return plan.route or urlsplit(url).path + api_prefixes(url)[0] + API_ROUTES[plan.workload.api]


class RequestBuilder:
    def __init__(self, plan: Plan) -> None:
        self._plan, self._api, self._extra = plan, plan.workload.api, plan.workload.extra_fields
        self._composer = Composer(
            nonce=plan.nonce, shard=plan.shard, scale=plan.scale, context_tokens=plan.context_tokens
        )
        headers = {
            "host": urlsplit(plan.endpoint.url).netloc,
            "user-agent": "tailtuner",
            "accept": "text/event-stream",
            "accept-encoding": "identity",
            "cache-control": "no-store",  # A gateway's cache of responses would flatter the server.
            "content-type": "application/json",
        } | plan.endpoint.request_headers()
        lines = [f"POST {plan.endpoint.with_query(route_of(plan))} HTTP/1.1", *map(": ".join, headers.items())]
        self._head = "\r\n".join([*lines, "content-length: "]).encode()
        self._common: dict[str, Any] = {"model": plan.model, "stream": True}
        if "stream_options" in plan.fields:
            running_usage = {"continuous_usage_stats": True} if "continuous_usage_stats" in plan.fields else {}
            self._common["stream_options"] = {"include_usage": True} | running_usage
        self._limit_field = "max_completion_tokens" if "max_completion_tokens" in plan.fields else "max_tokens"
        sets_length = {"ignore_eos", "min_tokens"}
        self._sets_length = set() if sets_length & self._extra.keys() else sets_length & {*plan.fields}

    def build(self, shape: Shape, session: Session | None = None) -> Request:
        """The extra body goes over a row's fields, and those over ours."""
        context = self._plan.context_tokens
        if self._plan.load.clip_to_context and context and not shape.prompt:
            shape = clipped(shape, context)
        request = Request(shape, b"", session)
        earlier = session.history[shape.continues] if session and shape.continues else None
        fields = self._own(request, shape.prompt, earlier) if shape.prompt else self._synthetic(request, earlier)
        body = msgspec.json.encode(self._common | fields | {self._limit_field: shape.output_tokens})
        request.payload = b"%s%d\r\n\r\n%s" % (self._head, len(body), body)
        if session and any(each.continues == shape.turn for each in session.turns[shape.turn :]):
            request.reply.message = {}
        return request

    def remember(self, request: Request) -> None:
        """Keeps a turn that was answered, for as long as a later one continues it."""
        session, shape, reply = request.of_session, request.shape, request.reply
        assert session
        tokens, said = (reply.usage_tokens or reply.outputs) // max(reply.choices, 1), reply.message or {}
        if shape.prompt:
            tokens *= not (said.get("reasoning") or said.get("reasoning_content"))  # Many templates drop that.
            turn = request.conversation, said, reply.prompt_tokens + tokens if reply.prompt_tokens else NOT_KNOWN
        else:
            answer = Passage("assistant", request.conversation[-1].end_tokens + tokens, reply=spoken(said))
            turn = [*request.conversation, answer], said, shape.prompt_tokens + min(tokens, shape.output_tokens)
        history = (session.history or {}) | {shape.turn: turn}
        needed = {each.continues for each in session.turns[shape.turn :]}
        session.history = {number: history[number] for number in needed & history.keys()}

    def _synthetic(self, request: Request, earlier: Any) -> dict[str, Any]:
        shape = request.shape
        if earlier:
            history, _, planned_tokens = earlier
            passages = self._composer.following(shape, history, max(planned_tokens - shape.kept_tokens, 0))
            request.reusable_tokens = passages[-2].end_tokens if len(passages) > 1 else 0
        else:
            passages = self._composer.opening(shape, has_system_prompt=has_system_prompt(self._plan.workload))
        request.conversation = passages
        length = {name: name == "ignore_eos" or shape.output_tokens for name in self._sets_length}
        return prompt_fields(self._api, self._composer.messages(passages)) | length | self._extra

    def _own(self, request: Request, prompt: Prompt, earlier: Any) -> dict[str, Any]:
        """Prompts share the cache within one pass over the file, as in production, and with nothing before it."""
        plan, fields = self._plan, prompt.fields | self._extra
        salt = f"{plan.nonce}-{request.shape.row // len(plan.workload.data or ())}"
        if "cache_salt" in plan.fields:  # Rows with salts of their own stay apart.
            fields["cache_salt"] = sha256(f"{salt} {fields.get('cache_salt')}".encode()).hexdigest()
        if "model" in fields and fields["model"] not in plan.models:
            del fields["model"]
        if earlier:
            history, reply, request.reusable_tokens = earlier
            messages = [*history, *continued(reply, prompt.messages, api=self._api)]
        else:
            messages = prompt.messages if self._api == "chat" else [{"role": "user", "content": prompt.text}]
            messages = marked(messages, salt) if marks_prompts(plan) else messages
        request.conversation = messages
        return fields | prompt_fields(self._api, messages)
