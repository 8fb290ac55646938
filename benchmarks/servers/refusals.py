"""A server that turns requests away: how to ask it instead, or else what its user can do about it."""

import re
from collections import Counter
from collections.abc import Callable

import numpy as np
from msgspec.structs import replace

from benchmarks.endpoint import Endpoint
from benchmarks.errors import CannotMeasure
from benchmarks.http_client import ignored_proxy_note
from benchmarks.load.generator import Progress
from benchmarks.load.messages import Plan
from benchmarks.load.request import route_of
from benchmarks.workloads.data import PromptSet

PAST_END_OF_TURN = re.compile(r"Unexpected token \d+ while expecting start token")  # From gpt-oss's Harmony parser.

_HOPELESS_AFTER = 5  # Requests.
_ABOUT_CONTENT = {"http_400", "http_413", "http_422"}
_ABOUT_THE_ROUTE = {"not_a_stream", *(f"http_{status}" for status in (301, 302, 307, 308, 401, 403, 404, 405))}
_TURNED_AWAY = {"connection", *_ABOUT_CONTENT, *_ABOUT_THE_ROUTE}
_ABOUT_A_FIELD = re.compile(
    r"(unknown|unrecogni[sz]ed|unexpected|unsupported|extra|additional)[ _](\w+ )?(field|input|arg|param|propert|key)",
    re.IGNORECASE,
)
_NOT_SUPPORTED = re.compile(r"unsupported|not supported|deprecated|use \W?max_completion_tokens", re.IGNORECASE)
# In the order that they are given up, when a server does not say which it refuses.
_OPTIONAL_FIELDS = ("continuous_usage_stats", "cache_salt", "ignore_eos", "min_tokens", "stream_options")


def refuses_max_tokens(complaint: str) -> bool:
    """The field itself, and not its value."""
    return "max_tokens" in complaint and bool(_NOT_SUPPORTED.search(complaint) or _ABOUT_A_FIELD.search(complaint))


def with_min_tokens(fields: tuple[str, ...]) -> tuple[str, ...]:
    """It gives replies the same length as ignore_eos does, by keeping the model from ending its turn."""
    return tuple("min_tokens" if name == "ignore_eos" else name for name in fields)


def refusal(status: int, complaint: str, endpoint: Endpoint, *, moved_to: str = "") -> CannotMeasure:
    if status in (401, 403):
        cause = "refused the API key" if endpoint.api_key else "wants an API key, and none was given"
        return CannotMeasure(f"{endpoint.url} {cause} (HTTP {status}). Give the key that the server was started with.")
    if 300 <= status < 400:
        where = f" to {endpoint.redact(moved_to)}" if moved_to else ""
        return CannotMeasure(
            f"{endpoint.url} redirects{where} (HTTP {status}). A redirect to another scheme, host or port is not "
            "followed, so that no other server is sent the key. Give the final URL."
        )
    if status in (404, 405):
        remedy = "Check the URL and the model's name, or choose the other API (chat or completions)."
    elif status == 429:
        remedy = "Try again when it is less busy."
    elif status < 500:
        remedy = "Change the workload to suit; a model with no chat template needs the completions API."
    else:
        remedy = "Check the server's log, and try again when it is healthy."
    said = f": {endpoint.redact(complaint).rstrip('.')}" if complaint else ""
    return CannotMeasure(f"{endpoint.url} answered HTTP {status}{said}. {remedy}")


class RefusalWatch:
    """Notices that no request gets in at all, which says nothing about latency and is not worth waiting out."""

    def __init__(self, plan: Plan, find_route: Callable[[], str]) -> None:
        self._plan, self._find_route = plan, find_route
        self.may_amend = plan.load.workers == 1  # Until records are stored, which workers do by themselves.
        self.amended: Plan | None = None  # The same load, asked for in a way that the server may take.
        self._refusals: Counter[tuple[str, str]] = Counter()
        self._has_succeeded = self._admitted = self.is_hopeless = False
        self._has_sought_route = bool(plan.route)
        self._forces_length = not plan.workload.has_real_text and bool({"ignore_eos", "min_tokens"} & {*plan.fields})
        self._parser_error = ""

    def add(self, progress: Progress) -> None:
        if self.is_hopeless or self.amended:
            return
        records, plan = progress.records, self._plan
        if self._forces_length and (error := next(filter(PAST_END_OF_TURN.search, records.labels), "")):
            if self.may_amend and "ignore_eos" in plan.fields:
                self.amended = replace(plan, fields=with_min_tokens(plan.fields))
            else:
                self._parser_error, self.is_hopeless = error, True
            return
        self._has_succeeded = self._has_succeeded or bool(records.ok.any())
        if self._has_succeeded or (self._admitted and not self.may_amend):
            return
        for status, error in np.column_stack([records["status"], records["error"]]).tolist():
            if records.labels[status] in _TURNED_AWAY:
                self._refusals[records.labels[status], records.labels[error]] += 1
            else:
                self._admitted = True
        if self.may_amend:
            self.amended = self._with_other_fields() or self._with_other_route()
        # A refusal of one request's content is quick, while the requests that got in may still be under way.
        about_content = any(kind in _ABOUT_CONTENT for kind, _ in self._refusals)
        needed = _HOPELESS_AFTER * (1 + 4 * progress.in_flight if about_content else 1)
        self.is_hopeless = not self._admitted and self._refusals.total() >= needed

    def failure(self) -> CannotMeasure | None:
        endpoint = self._plan.endpoint
        if self._parser_error:
            return CannotMeasure(
                f"{endpoint.url} fails chat replies that are made to run to a set length ({self._parser_error}). "
                "That says nothing of its speed. Choose the completions API (--api completions), give your own "
                "prompts (--prompts), or upgrade the server."
            )
        if self._has_succeeded or self._admitted or not self._refusals:
            return None
        (kind, message), _ = self._refusals.most_common(1)[0]
        if kind.startswith("http_"):
            return refusal(int(kind.removeprefix("http_")), message, endpoint)
        proxy_note = ignored_proxy_note(endpoint.url) if kind == "connection" else ""
        return CannotMeasure(
            f"No request to {endpoint.url} got through. {message} "
            f"Check that the server is running and streams OpenAI-style replies.{proxy_note}"
        )

    def _with_other_fields(self) -> Plan | None:
        said, plan = " ".join(message for kind, message in self._refusals if kind in _ABOUT_CONTENT), self._plan
        unsent = {"ignore_eos", "min_tokens"} if plan.workload.has_real_text else {"cache_salt"}
        sent = [name for name in _OPTIONAL_FIELDS if name in plan.fields and name not in unsent]
        refused = [name for name in sent if name in said]
        if "continuous_usage_stats" in refused:  # Its path names stream_options, which may be welcome without it.
            refused = [name for name in refused if name != "stream_options"]
        if not refused and refuses_max_tokens(said) and "max_completion_tokens" not in plan.fields:
            return replace(plan, fields=(*plan.fields, "max_completion_tokens"))
        if not refused and _ABOUT_A_FIELD.search(said) and not self._users_fields() & {*re.findall(r"\w+", said)}:
            refused = sent[:1]
        return replace(plan, fields=tuple(name for name in plan.fields if name not in refused)) if refused else None

    def _users_fields(self) -> set[str]:
        """These are never given up, and nor is one of ours in their place."""
        workload = self._plan.workload
        rows = workload.data.prompts if isinstance(workload.data, PromptSet) else ()
        return {*workload.extra_fields}.union(*(each.fields for each in rows)) - {"model"}

    def _with_other_route(self) -> Plan | None:
        if self._has_sought_route or not any(kind in _ABOUT_THE_ROUTE for kind, _ in self._refusals):
            return None
        self._has_sought_route, route = True, self._find_route()
        return replace(self._plan, route=route) if route not in ("", route_of(self._plan)) else None
