"""One row of a file as the messages and fields of a request, in the shapes that datasets and the OpenAI API use."""

import json
import re
from typing import Any

import msgspec

from benchmarks.files.layouts import Row, Unusable, decoded, first_of, plain_keys
from benchmarks.files.names import CHAT_KEYS, TEXT_KEYS
from benchmarks.files.table import well_formed
from benchmarks.workloads.data import Prompt

# What OpenAI's and vLLM's chat and completions requests take, less what only labels a request.
_FIELD_NAMES = """model tools tool_choice parallel_tool_calls functions function_call response_format n best_of seed
stop temperature top_p top_k min_p frequency_penalty presence_penalty repetition_penalty length_penalty logit_bias
logprobs top_logprobs prompt_logprobs logprob_token_ids reasoning_effort thinking_token_budget include_reasoning
verbosity prediction modalities prompt_cache_key user use_beam_search stop_token_ids include_stop_str_in_output
ignore_eos min_tokens skip_special_tokens spaces_between_special_tokens truncate_prompt_tokens truncation_side
allowed_token_ids bad_words echo suffix add_generation_prompt continue_final_message add_special_tokens documents
chat_template chat_template_kwargs media_io_kwargs mm_processor_kwargs structured_outputs guided_json guided_regex
guided_choice guided_grammar priority return_tokens_as_token_ids return_token_ids return_token_offsets
return_prompt_text routed_experts_prompt_start cache_salt kv_transfer_params ec_transfer_params vllm_xargs
repetition_detection stream_interval watermarking"""
_FIELDS = {name.replace("_", ""): name for name in _FIELD_NAMES.split()}
_LIMITS = ("outputtokens", "maxtokens", "maxcompletiontokens", "maxnewtokens", "outputlength", "outputlen")
_LIMITS += ("outputtokenscount", "osl")
_MEDIA = {f"{kind}{plural}": f"{kind}_url" for kind in ("image", "audio", "video") for plural in ("", "s")}
BODY_KEYS = ("body", "payload", "request", "requestbody")
_OURS = {*CHAT_KEYS, "prompt", "stream", "streamoptions", *_LIMITS}
_READ = {*_OURS, *_FIELDS, *_MEDIA, "system", "systemprompt", "history", "role", "cohort", "extra", "extrabody"}
_MESSAGE_KEYS = ("name", "tool_calls", "tool_call_id", "function_call", "reasoning", "reasoning_content")
_ROLES = {"human": "user", "observation": "tool", "function_response": "tool"}
_ROLES |= dict.fromkeys(("gpt", "chatgpt", "bing", "bard", "model", "ai"), "assistant")
_INCOMPLETE = re.compile(rb"redacted-by-litellm|litellm_truncated|@@@langfuseMedia:")


def read_prompt(value: Row, unsent: dict[str, None]) -> Prompt:
    """A `body` is a request, and is sent whole. Any other row may be a dataset's: its other keys join `unsent`."""
    row = plain_keys(value)
    body = next((each for key in BODY_KEYS if isinstance(each := decoded(row.get(key)), dict)), None)
    if body is not None:
        row, read = row | plain_keys(body), {*BODY_KEYS, *_LIMITS, "cohort", "extra"}
        fields = dict(body)
    else:
        fields, read = {name: _typed(name, row[key]) for key, name in _FIELDS.items() if key in row}, _READ
    fields |= extra if isinstance(extra := decoded(first_of(row, "extra", "extrabody")), dict) else {}
    fields.pop("extra_body", None)  # The openai client merges it into the body, and so do we.
    fields = {key: each for key, each in fields.items() if key.replace("_", "") not in _OURS}
    key = next((key for key in (*CHAT_KEYS, "instruction", "prompt", *TEXT_KEYS) if key in row), "")
    if not key or (body is not None and key == "input"):
        raise Unusable("there is no 'prompt', 'text' or 'messages'")
    messages = _messages(row, key)
    read = read | {key} | ({"input", "context"} if key == "instruction" else set())
    unsent |= {name: None for name in value if plain_keys({name: value[name]}).keys() - read}
    while (
        body is None and messages and messages[-1]["role"] == "assistant" and not fields.get("continue_final_message")
    ):
        unsent["the assistant's last reply"] = None  # A dataset ends with the answer, which is ours to ask for.
        messages.pop()
    if not any(str(message.get("content") or "").strip() for message in messages):
        raise Unusable("the prompt is empty")
    cohort = "".join(filter(str.isprintable, " ".join(str(row.get("cohort", "")).split())))
    if body is None and not fields.get("tools", True):  # A dataset's way to say none, which vLLM refuses.
        del fields["tools"]
    # In a session, bare text is what the turn adds. AIPerf sends its single turns, and a log holds them, whole.
    is_whole = body is not None or key in (*CHAT_KEYS, "text", "texts") or "prompttokens" in row or len(messages) > 2
    continues, limit = (value.get("turns", 0) is None and body is None) or not is_whole, _output_tokens(row)
    return _storable(Prompt(messages=messages, output_tokens=limit, cohort=cohort, fields=fields, continues=continues))


def _typed(name: str, value: Any) -> Any:
    """A table's cells are all text."""
    if isinstance(value, str) and name not in ("model", "user", "cache_salt", "prompt_cache_key", "suffix"):
        text = value.lower() if value.lower() in ("true", "false") else re.sub(r"^(-?\d+),(\d+)$", r"\1.\2", value)
        value = decoded(text) if name != "stop" or isinstance(decoded(text), list) else value
    if name == "tools" and isinstance(value, list):  # ShareGPT lists bare functions.
        return [{"type": "function", "function": t} if isinstance(t, dict) and "name" in t else t for t in value]
    return value


def _messages(row: Row, key: str) -> list[Row]:
    given = row[key]
    if isinstance(given, str) and key in (*CHAT_KEYS, "prompt", "input") and re.match(r'\s*\[\s*\{\s*["\']', given):
        if isinstance(listed := decoded(given), list) and "role" in given:
            given = listed
        elif key in CHAT_KEYS:
            given = listed if isinstance(listed, list) else [None]
    if key == "texts" and isinstance(given, list):
        given = [{"content": [{"type": "text", "text": text} for text in _contents(given)]}]
    elif isinstance(given, list) and len(given) == 1 and isinstance(given[0], str):
        given = given[0]
    if key == "instruction":
        given = "\n".join(str(text) for text in (given, first_of(row, "input", "context")) if text)
    turns = (
        given
        if isinstance(given, list)
        else [{"role": row.get("role", "user") if key == "text" else "user", "content": given}]
    )
    history = decoded(row.get("history")) or []
    if not isinstance(history, list):
        raise Unusable("the history is not a list")
    for pair in reversed(history):
        is_pair = isinstance(pair, list) and len(pair) == 2
        turns = [*([{"content": pair[0]}, {"role": "assistant", "content": pair[1]}] if is_pair else [pair]), *turns]
    if (system := first_of(row, "system", "systemprompt")) and plain_keys(turns[0] if turns else {}).get(
        "content"
    ) != system:
        turns = [{"role": "system", "content": system}, *turns]
    messages = [_message(turn, is_whole=key not in CHAT_KEYS[1:]) for turn in turns]
    if parts := [{"type": kind, kind: {"url": url}} for name, kind in _MEDIA.items() for url in _urls(row.get(name))]:
        first = next((message for message in messages if message["role"] == "user"), {"content": ""})
        text = first.get("content")
        first["content"] = [*(text if isinstance(text, list) else [{"type": "text", "text": text}]), *parts]
    _link_tool_calls(messages)
    return messages


def _contents(value: Any) -> list[Any]:
    """AIPerf gives one, a list, or lists that have names."""
    items = value if isinstance(value, list) else [value] if value else []
    return [
        each for item in items for each in (_contents(item.get("contents", [0])) if isinstance(item, dict) else [item])
    ]


def _urls(value: Any) -> list[str]:
    if not all(str(url).startswith(("http://", "https://", "data:")) for url in _contents(value)):
        raise Unusable("its image, audio or video is not given as a URL")
    return _contents(value)


def _message(turn: Any, *, is_whole: bool) -> Row:
    keys = plain_keys(turn)
    role, content = first_of(keys, "role", "from") or "user", first_of(keys, "content", "value")
    calls_tools = keys.keys() & {"toolcalls", "functioncall"}
    if not isinstance(role, str) or not (isinstance(content, str | list) or (content is None and calls_tools)):
        raise Unusable("the prompt is neither text nor a list of messages")
    if (role := role.strip().lower()) == "function_call":  # ShareGPT's: one call or several, as JSON.
        calls = found if isinstance(found := decoded(content), list) else [found]
        if not all(isinstance(call, dict) and "name" in call for call in calls):
            raise Unusable("a function_call is not JSON with a name")
        texts = [
            a if isinstance(a := c.get("arguments", {}), str) else json.dumps(a, ensure_ascii=False) for c in calls
        ]
        functions = [{"name": call["name"], "arguments": text} for call, text in zip(calls, texts, strict=True)]
        return {
            "role": "assistant",
            "content": None,
            "tool_calls": [{"type": "function", "function": f} for f in functions],
        }
    if is_whole and turn.get("role") == role and role not in _ROLES and "value" not in keys and "Content" not in turn:
        return {key: each for key, each in turn.items() if key != "weight"}  # That one is for fine-tuning.
    return {"role": _ROLES.get(role, role), "content": content} | {k: turn[k] for k in _MESSAGE_KEYS if turn.get(k)}


def _link_tool_calls(messages: list[Row]) -> None:
    """ShareGPT has no ids, which the API needs. Nine letters and digits suit every chat template."""
    waiting: list[str] = []
    for number, message in enumerate(messages):
        if isinstance(calls := message.get("tool_calls"), list):
            calls = [call for call in calls if isinstance(call, dict) and "id" not in call]
            waiting = [call.setdefault("id", f"c{number:05}{index:03}") for index, call in enumerate(calls)]
        elif message["role"] == "tool" and waiting:
            message.setdefault("tool_call_id", waiting.pop(0))


def _output_tokens(row: Row) -> int | None:
    """A log without a limit gives the length of its reply, which is 0 if it failed."""
    if (given := first_of(row, *_LIMITS)) is None and str(given := row.get("completiontokens", 0)) == "0":
        return None
    if not (match := re.fullmatch(r"\s*(\d{1,15})(?:[.,]0{1,2})?\s*", str(given))) or not int(match[1]):
        raise Unusable("the output length is not a whole number of tokens, 1 or more")
    return int(match[1])


def _storable(prompt: Prompt) -> Prompt:
    try:
        packed = msgspec.msgpack.encode(prompt)
    except UnicodeEncodeError:
        text = json.dumps(msgspec.structs.asdict(prompt), ensure_ascii=False)
        return _storable(Prompt(**json.loads(well_formed(text))))
    except (OverflowError, RecursionError):
        raise Unusable("it is nested too deeply, or holds a whole number of over 64 bits") from None
    if _INCOMPLETE.search(packed):
        raise Unusable("the log has redacted or left out a part of the prompt")
    return prompt
