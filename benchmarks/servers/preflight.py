"""Checks before the load starts: how the server counts tokens, and whether the requests fit its context."""

import re
from functools import partial
from random import Random

import httpx

from benchmarks.endpoint import Endpoint
from benchmarks.engines.catalog import ENGINES, VLLM
from benchmarks.errors import BadInput
from benchmarks.http_client import ask_api, control_client, once_free, optional_json
from benchmarks.load.messages import UNKNOWN_SERVER_FIELDS, Plan
from benchmarks.load.request import API_ROUTES, prompt_fields
from benchmarks.server_info import ServerInfo
from benchmarks.servers.refusals import PAST_END_OF_TURN, with_min_tokens
from benchmarks.workloads.data import PromptSet
from benchmarks.workloads.schedule import longest_request_tokens
from benchmarks.workloads.spec import Load, Workload
from benchmarks.workloads.text import WORDS, TokenScale

_SHORT_WORDS = 4
_GPT_OSS = re.compile(r"gpt[-_]?oss", re.IGNORECASE)
_PAST_A_GREETING_TOKENS = 256  # More than gpt-oss takes to think about a greeting, and to give it.
_GREETING_TIMEOUT_S = 30.0


def plan_load(endpoint: Endpoint, server: ServerInfo, workload: Workload, load: Load) -> Plan:
    with control_client(endpoint) as client:
        if isinstance(workload.data, PromptSet):
            scale, longest = TokenScale(), _longest_own_request(client, server, workload, workload.data)
        else:
            scale, longest = _token_scale(client, server, workload.api), longest_request_tokens(workload, load)
    clipped = load.clip_to_context and not workload.has_real_text
    if server.context_tokens and longest > server.context_tokens and not clipped:
        other = "" if workload.has_real_text else " choose to clip prompts to the context (--clip-to-context),"
        raise BadInput(
            f"The longest request needs {longest:,} tokens, but {server.model} has a context of "
            f"{server.context_tokens:,}. Shorten the prompts or outputs,{other} "
            f"or restart the server with a longer context (in vLLM, --max-model-len {longest}).",
            field="prompt_tokens",
        )
    engine = VLLM if server.is_simulated else ENGINES.get(server.engine)
    fields = ("stream_options", *engine.extra_fields) if engine else UNKNOWN_SERVER_FIELDS
    if "ignore_eos" in fields and _fails_under_ignore_eos(endpoint, server, workload):
        fields = with_min_tokens(fields)
    return Plan(
        endpoint=endpoint,
        model=server.model,
        workload=workload,
        load=load,
        scale=scale,
        context_tokens=server.context_tokens,
        fields=fields,
    )


def _fails_under_ignore_eos(endpoint: Endpoint, server: ServerInfo, workload: Workload) -> bool:
    """Some releases fail gpt-oss's chat replies that go on past their end. Under load, that would look like chance."""
    if workload.has_real_text or workload.api != "chat" or not _GPT_OSS.search(f"{server.model} {server.model_source}"):
        return False
    tokens = min(_PAST_A_GREETING_TOKENS, (server.context_tokens or 1024) // 2)
    body = {"model": server.model, "max_tokens": tokens, "ignore_eos": True, "stream": True}
    body |= prompt_fields("chat", "Greet me in one word.")
    try:
        with control_client(endpoint) as client:
            answer = once_free(lambda: ask_api(client, API_ROUTES["chat"], body, timeout_s=_GREETING_TIMEOUT_S))
    except httpx.HTTPError:
        return False
    return bool(PAST_END_OF_TURN.search(answer.body.decode(errors="replace")))


def _longest_own_request(client: httpx.Client, server: ServerInfo, workload: Workload, prompts: PromptSet) -> int:
    """0 when the server cannot count; a prompt that is too long then fails as a request."""
    default_output = workload.output_lengths.longest
    longest = max(prompts.prompts, key=lambda each: len(each.text) / 4 + (each.output_tokens or default_output))
    fields = {"messages": longest.messages} if workload.api == "chat" else {"prompt": longest.text}
    counted = _tokenize(client, server, fields)
    return counted + (longest.output_tokens or default_output) if counted else 0


def _token_scale(client: httpx.Client, server: ServerInfo, api: str) -> TokenScale:
    """Counts a short and a long prompt, which tells the chat template's share from the words'."""
    long_words = min(len(WORDS), (server.context_tokens or 1024) // 4)
    counters = [partial(_tokenize, client, server)]
    if server.engine:  # An engine behind a proxy that hides /tokenize. An unknown server gets no request unasked.
        counters.append(partial(_generate_one_token, client, server, api))
    for counter in counters if long_words > _SHORT_WORDS else ():
        short = counter(prompt_fields(api, " ".join(Random().sample(WORDS, _SHORT_WORDS))))
        long = short and counter(prompt_fields(api, " ".join(Random().sample(WORDS, long_words))))
        if long > short:
            tokens_per_word = (long - short) / (long_words - _SHORT_WORDS)
            return TokenScale(short - tokens_per_word * _SHORT_WORDS, tokens_per_word)
    return TokenScale()


def _tokenize(client: httpx.Client, server: ServerInfo, fields: dict) -> int:
    count = optional_json(client, "/tokenize", {"model": server.model} | fields).get("count")
    return count if isinstance(count, int) else 0


def _generate_one_token(client: httpx.Client, server: ServerInfo, api: str, fields: dict) -> int:
    body = {"model": server.model, "max_tokens": 1} | fields
    usage = optional_json(client, API_ROUTES[api], body, asking=ask_api).get("usage")
    count = usage.get("prompt_tokens") if isinstance(usage, dict) else None
    return count if isinstance(count, int) else 0
