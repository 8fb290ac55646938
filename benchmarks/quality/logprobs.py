"""Asks a server for next-token distributions, in whichever way it offers them."""

import contextlib
import json
import math
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from itertools import product, takewhile
from multiprocessing.pool import ThreadPool
from typing import Any, NamedTuple, TypeVar

import httpx
import msgspec

from benchmarks.endpoint import Endpoint
from benchmarks.http_client import ask_api, control_client, once_free
from benchmarks.load.request import API_ROUTES, prompt_fields
from benchmarks.quality.questions import Question
from benchmarks.server_info import ServerInfo, error_text

Token = int | str  # Its id, or its text where the server gives no ids.
Distribution = list[tuple[Token, float]]  # The likeliest tokens and their logprobs, in falling order.

_TOP_COUNTS = (20, 5)  # vLLM's limit by default, and OpenAI's for completions.
_NEGLIGIBLE_LOGPROB = -9.0
_LOWEST_LOGPROB = -25.0
_MOST_MASS = 1.05  # Rounding can take a sum past 1. Logits take it far beyond.
_MOST_ECHOED_TOKENS = 512  # Each takes a row of logits, in GPU memory that the server has not set aside.
_TIME_LIMIT_S = 300.0
_USUAL_S = 12.0  # A server that takes longer is asked only the first texts.
_FIRST_TEXTS = _MOST_AT_ONCE = 16
_MOST_TOKENS_AT_ONCE = 32_000  # So that the requests of its users keep their cache.
_PROMPT_FIELDS = ("prompt_logprobs", "echo")
_NOT_PASSED_ON = ("n", "best_of", "echo", "prompt_logprobs", "top_logprobs", "min_tokens", "ignore_eos")

T = TypeVar("T")
R = TypeVar("R")


class NoEvidence(Exception):
    """Its message is a clause of our own. What the server said is kept apart, since that can quote a prompt."""

    def __init__(self, cause: str, complaint: str = "") -> None:
        super().__init__(cause)
        self.complaint = complaint


class Step(msgspec.Struct, frozen=True, array_like=True):
    token: Token  # The one that was chosen.
    distribution: Distribution


class Reply(NamedTuple):
    steps: list[Step]
    text: str
    prompt_tokens: int
    prompt_ids: list[int]  # Empty where the server does not give them.


class Asker(contextlib.AbstractContextManager["Asker"]):
    """One check of one server's answers. It sends nothing once it is closed, or its time is up."""

    def __init__(self, endpoint: Endpoint, server: ServerInfo, *, by_id: bool = True) -> None:
        self.client, self._endpoint, self._model, self._by_id = control_client(endpoint), endpoint, server.model, by_id
        self._ends_at = time.monotonic() + _TIME_LIMIT_S
        # The salt keeps out what other servers left in a cache that they share with this one.
        self._extra: dict[str, Any] = {"cache_salt": uuid.uuid4().hex}
        self._extra |= {"return_token_ids": True, "return_tokens_as_token_ids": by_id}
        self._top = _TOP_COUNTS[0]
        self._prompt_fields = list(_PROMPT_FIELDS)  # Those that have not failed yet.
        self._only_by = ""  # One of them, for a server that gives no logprobs with a reply.

    def __exit__(self, *_: object) -> None:
        self._ends_at = 0.0

    def find_dialect(self, *apis: str) -> tuple[str, list[int]]:
        """The first of these APIs that gives logprobs, and the ids of a greeting in its template.

        Some servers refuse fields that they do not know, and some allow only a few logprobs.
        """
        failures = []
        ways = [(api, "") for api in apis] + [("completions", each) for each in _PROMPT_FIELDS if "completions" in apis]
        for (api, only_by), extra, top in product(ways, (self._extra, {}), _TOP_COUNTS):
            self._only_by, self._extra, self._top = only_by, extra, top
            try:
                return api, self.generate(prompt_fields(api, "Hello"), 1).prompt_ids
            except NoEvidence as failure:
                failures.append(failure)
        raise failures[0]

    def each(self, work: Callable[[T], R], items: Sequence[T], *, tokens: int) -> tuple[list[R], list[NoEvidence]]:
        """Side by side, as far as prompts of so many tokens allow. Returns the results, and the failures."""
        enough_at, failures = time.monotonic() + _USUAL_S, []

        def attempt(at: int) -> R | None:
            try:
                return work(items[at]) if at < _FIRST_TEXTS or time.monotonic() < enough_at else None
            except NoEvidence as failure:
                failures.append(failure)
                return None

        with ThreadPool(max(min(_MOST_TOKENS_AT_ONCE // max(tokens, 1), _MOST_AT_ONCE), 1)) as pool:
            return list(filter(None, pool.map(attempt, range(len(items)), chunksize=1))), failures

    def generate(self, question: Question, tokens: int) -> Reply:
        """Greedily. Each token but the first comes from a decode step, which reads the KV cache as replies do."""
        wanted = {"logprobs": True, "top_logprobs": self._top} if "messages" in question else {"logprobs": self._top}
        kept = {name: value for name, value in question.items() if name not in _NOT_PASSED_ON}
        answer = self._post(kept | ({} if self._only_by else wanted) | {"max_tokens": tokens})
        with _reading():
            choice = answer["choices"][0]
            ids = list(map(int, choice.get("prompt_token_ids") or answer.get("prompt_token_ids") or ()))
            message = choice.get("message") or {}
            text = choice.get("text") or message.get("content") or message.get("reasoning") or ""
            count = int((answer.get("usage") or {}).get("prompt_tokens") or 0)
            if self._only_by:
                steps = self._read_back(question["prompt"] + text, self._only_by, slice(count, count + tokens))
            else:
                steps = self._steps(choice["logprobs"])
            return Reply(steps, self._endpoint.redact(str(text)), count, ids if type(steps[0].token) is int else [])

    def score(self, prompt: Sequence[Token], reply: Sequence[Token]) -> list[Distribution]:
        """At each token of a given reply, in one request. Empty if the server cannot, or the text is too long."""
        text = [*prompt, *reply]
        for field in list(self._prompt_fields) if len(text) <= _MOST_ECHOED_TOKENS else ():
            with contextlib.suppress(NoEvidence), _reading():
                if len(steps := self._read_back(text, field, slice(len(prompt), len(text)))) == len(reply):
                    return [step.distribution for step in steps]
            self._prompt_fields = [each for each in self._prompt_fields if each != field]
        return []

    def _read_back(self, text: str | list[Token], field: str, places: slice) -> list[Step]:
        wanted = {"echo": True, "logprobs": self._top} if field == "echo" else {field: self._top}
        choice = self._post({"prompt": text, "max_tokens": 1} | wanted)["choices"][0]
        if field == "echo":
            return self._steps({name: choice["logprobs"][name][places] for name in ("tokens", "top_logprobs")})
        rows: Iterator[dict[Token, float | None]] = (
            {int(key): value["logprob"] for key, value in row.items()} for row in choice[field][places]
        )
        return [Step(next(iter(row)), _distribution(row)) for row in rows]  # The text's own token comes first.

    def _steps(self, logprobs: dict[str, Any]) -> list[Step]:
        def token_of(entry: dict[str, Any]) -> Token:
            return int(entry["id"]) if self._by_id and "id" in entry else _token(entry["token"])  # llama.cpp has ids.

        if "content" in logprobs:
            # llama.cpp leaves out a token that ends inside a character, which would put the rest out of step.
            entries = takewhile(lambda each: "id" not in each or each["token"].isascii(), logprobs["content"])
            return [
                Step(token_of(each), _distribution({token_of(top): top["logprob"] for top in each["top_logprobs"]}))
                for each in entries
            ]
        return [
            Step(_token(token), _distribution({_token(key): value for key, value in row.items()}))
            for token, row in zip(logprobs["tokens"], logprobs["top_logprobs"], strict=True)
        ]

    def _post(self, body: dict[str, Any]) -> Any:
        route = API_ROUTES["chat" if "messages" in body else "completions"]
        body = body | self._extra | {"model": self._model, "temperature": 0}
        try:
            if (left_s := self._ends_at - time.monotonic()) <= 0:
                raise httpx.ReadTimeout("")
            answer = once_free(lambda: ask_api(self.client, route, body, timeout_s=left_s))
        except httpx.TimeoutException:
            raise NoEvidence(f"it did not finish within {_TIME_LIMIT_S:g} s") from None
        except httpx.HTTPError:
            raise NoEvidence("the connection failed") from None
        if answer.status != httpx.codes.OK:
            complaint = self._endpoint.redact(error_text(answer.body))
            raise NoEvidence(f"it answered a request for logprobs with HTTP {answer.status}", complaint)
        with _reading():
            return json.loads(answer.body)  # Unlike msgspec, it reads -Infinity.


@contextlib.contextmanager
def _reading() -> Iterator[None]:
    try:
        yield
    except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError, RecursionError):
        raise NoEvidence("its replies hold no logprobs of the likeliest tokens") from None


def _token(label: str) -> Token:
    return int(label.removeprefix("token_id:")) if label.startswith("token_id:") else label


def _distribution(logprobs: dict[Token, float | None]) -> Distribution:
    """It ends at the first negligible token, which still bounds those that it lacks. Null is JSON's -inf."""
    known = {token: _LOWEST_LOGPROB if value is None else float(value) for token, value in logprobs.items()}
    mass = sum(math.exp(min(value, 1.0)) for value in known.values())
    if len(known) < 2:
        raise ValueError
    if not math.exp(_NEGLIGIBLE_LOGPROB) < mass <= _MOST_MASS:  # NaN is in no range.
        raise NoEvidence("its logprobs are NaN, null or logits, and no probabilities")
    ranked = sorted(known.items(), key=lambda each: -each[1])
    count = 1 + sum(value > _NEGLIGIBLE_LOGPROB for _, value in ranked)
    return [(token, round(max(value, _LOWEST_LOGPROB), 3)) for token, value in ranked[:count]]
