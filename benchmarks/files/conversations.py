"""One row of a file as the messages and fields of a request, in the shapes that datasets and the OpenAI API use."""

import json
import re
from typing import Any

import msgspec

from benchmarks.files.layouts import Row, Unusable, decoded, first_of, plain, plain_keys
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
_FIELDS = {plain(name): name for name in _FIELD_NAMES.split()}
_MAY_BE_TEXT = re.compile(
    r"model|user|stop|suffix|verbosity|chat_template|.*_(choice|call|effort|key|side|salt)|guided.*"
)
_LENGTHS = "output_tokens max_tokens max_completion_tokens max_new_tokens output_length output_len output_tokens_count"
_LIMITS = tuple(map(plain, _LENGTHS.split()))
_MEDIA = {f"{kind}{plural}": f"{kind}_url" for kind in ("image", "audio", "video") for plural in ("", "s")}
BODY_KEYS = ("body", "payload", "request", "requestbody")
_OURS = {*CHAT_KEYS, *_LIMITS, "prompt", "stream", "streamoptions", "extrabody"}
_READ = {*_OURS, *_MEDIA, "system", "systemprompt", "history", "cohort", "extra", "tools", "completiontokens"}
_MESSAGE_KEYS = ("name", "tool_calls", "tool_call_id", "function_call", "reasoning", "reasoning_content")
_ROLES = {"human": "user", "observation": "tool", "function_response": "tool"}
_ROLES |= dict.fromkeys(("gpt", "chatgpt", "bing", "bard", "model", "ai"), "assistant")
_MESSAGES_AS_TEXT = re.compile(r"""\s*\[\s*\{(?=.*\}\s*\]\s*$).*["'](role|from)["']""", re.DOTALL)
_AS_TEXT = dict.fromkeys(CHAT_KEYS, re.compile(r"""\s*\[?\s*\{\s*["']"""))  # Messages, as JSON in a cell.
_AS_TEXT |= dict.fromkeys(("prompt", "input"), _MESSAGES_AS_TEXT)
_GROUPING = re.compile(r"(?<=\d)[,.'’\s](?=\d{3}\b)")
_INCOMPLETE = re.compile(rb"redacted-by-litellm|litellm_truncated|@@@langfuseMedia:")


def read_prompt(value: Row, unsent: dict[str, None], *, is_listed_turn: bool) -> Prompt:
    """A `body` is a request, and is sent whole. Any other row may be a dataset's: its other keys join `unsent`."""
    row = plain_keys(value)
    holder = next((key for key in BODY_KEYS if key in row and isinstance(decoded(row[key]), dict)), "")
    if holder:
        fields = decoded(row[holder])
        row = {key: row[key] for key in (*_LIMITS, "cohort", "extra", "completiontokens") if key in row}
        read, row = {holder, *row}, row | plain_keys({k: v for k, v in fields.items() if plain(k) in _OURS})
    else:
        typed = {_FIELDS[key]: _typed(_FIELDS[key], each) for key, each in row.items() if key in _FIELDS}
        fields = {name: each for name, each in typed.items() if each is not None}
        read = _READ | set(map(plain, fields))
    if isinstance(extra := decoded(first_of(row, "extra", "extrabody")), dict):  # As AIPerf and the openai client do.
        fields, row = fields | extra, row | {key: each for key, each in plain_keys(extra).items() if key in _LIMITS}
    if not (key := next((key for key in (*CHAT_KEYS, *TEXT_KEYS) if key in row), "")):
        raise Unusable("there is no 'prompt', 'text' or 'messages'")
    read |= {key, *(("input", "context") if key == "instruction" else ())}
    unsent |= {name: None for name, each in value.items() if each is not None and plain(name) not in read}
    messages, keeps_reply = _messages(row, key), holder or fields.get("continue_final_message")
    while messages and messages[-1]["role"] == "assistant" and not keeps_reply:
        unsent["the final recorded reply"] = None  # A dataset ends with the answer, which is ours to ask for.
        messages.pop()
    if not any(str(message.get("content") or "").strip() for message in messages):
        raise Unusable("the prompt is empty")
    # In a session, bare text is what a turn adds. A log holds whole prompts, and so do AIPerf's single turns.
    is_added = key not in (*CHAT_KEYS, "text", "texts") and not row.keys() & {"history", "starttime", "prompttokens"}
    prompt = Prompt(
        messages=messages,
        output_tokens=_output_tokens(row),
        cohort="".join(filter(str.isprintable, " ".join(str(row.get("cohort", "")).split()))),
        fields={name: each for name, each in fields.items() if plain(name) not in _OURS},
        continues=not holder and (is_listed_turn or is_added),
    )
    return _storable(prompt)


def _typed(name: str, value: Any) -> Any:
    """A table's cells are all text. None if it cannot be that field, as a dataset's `seed` text cannot."""
    if isinstance(value, str) and _MAY_BE_TEXT.fullmatch(name):
        return decoded(value) if value.startswith(("[", "{")) else value
    if isinstance(value, str):
        value = decoded(value.lower() if value.isalpha() else re.sub(r"^(-?\d+),(\d+)$", r"\1.\2", value))
    if name == "tools" and isinstance(value, list):  # ShareGPT lists bare functions, and vLLM refuses an empty list.
        tools = [{"type": "function", "function": tool} if "name" in plain_keys(tool) else tool for tool in value]
        return tools or None
    return None if isinstance(value, str) else value


def _messages(row: Row, key: str) -> list[Row]:
    given, role = row[key], row["role"] if row.get("role") in ("system", "assistant") else "user"
    if key == "instruction":
        given = "\n".join(str(text) for text in (given, first_of(row, "input", "context")) if text)
    elif key == "texts":
        given = [{"role": role, "content": [{"type": "text", "text": text} for text in _contents(given)]}]
    elif isinstance(given, str) and key in _AS_TEXT and _AS_TEXT[key].match(given):
        if not isinstance(given := decoded(given), list):  # A spreadsheet cuts a cell at 32,767 characters.
            raise Unusable("its messages are cut short, or are not a list in JSON")
    elif isinstance(given, list) and len(given) == 1 and isinstance(given[0], str):
        given = given[0]
    turns: list[Any] = []
    history: Any = decoded(row.get("history")) or []
    for pair in history if isinstance(history, list) else [history]:
        is_pair = isinstance(pair, list) and len(pair) == 2
        turns += [{"content": pair[0]}, {"role": "assistant", "content": pair[1]}] if is_pair else [pair]
    turns += given if isinstance(given, list) else [{"role": role, "content": given}]
    messages = [_message(turn, as_given=key not in CHAT_KEYS[1:]) for turn in turns]
    if (system := first_of(row, "system", "systemprompt")) and messages and messages[0].get("content") != system:
        messages.insert(0, _message({"role": "system", "content": system}, as_given=True))
    if media := [(kind, url) for name, kind in _MEDIA.items() if name in row for url in _contents(row[name])]:
        first: Row = next((message for message in messages if message["role"] == "user"), {})
        if not first or not all(str(url).startswith(("http://", "https://", "data:")) for _, url in media):
            raise Unusable("its image, audio or video is not given as a URL")
        parts = text if isinstance(text := first["content"], list) else [{"type": "text", "text": text}]
        first["content"] = [*parts, *({"type": kind, kind: {"url": url}} for kind, url in media)]
    _complete_tool_calls(messages)
    return messages


def _contents(value: Any) -> list[Any]:
    """AIPerf gives one, a list, or a list of lists that have names."""
    if isinstance(value, list):
        return [each for item in value for each in _contents(item)]
    return _contents(value["contents"]) if isinstance(value, dict) and "contents" in value else [value] * bool(value)


def _message(turn: Any, *, as_given: bool) -> Row:
    keys = plain_keys(turn)
    role = str(first_of(keys, "role", "from", "type") or "user").strip().lower()  # The last is LangChain's.
    content = first_of(keys, "content", "value")
    if not isinstance(content, str | list) and (content is not None or role != "assistant"):
        raise Unusable("the prompt is neither text nor a list of messages")
    if role == "function_call":  # ShareGPT's: one call or several, as JSON.
        calls = found if isinstance(found := decoded(content), list) else [found]
        if not all("name" in plain_keys(call) for call in calls):
            raise Unusable("a function_call is not JSON with a name")
        return {"role": "assistant", "content": None, "tool_calls": [{"function": call} for call in calls]}
    if as_given and role not in _ROLES and (turn.get("role"), turn.get("content")) == (role, content):
        return {key: each for key, each in turn.items() if key != "weight"}  # That one is for fine-tuning.
    return {"role": _ROLES.get(role, role), "content": content} | {k: turn[k] for k in _MESSAGE_KEYS if turn.get(k)}


def _complete_tool_calls(messages: list[Row]) -> None:
    """Datasets leave out ids and give arguments as objects, which the API refuses. Mistral's ids have 9 characters."""
    waiting: list[str] = []
    for number, message in enumerate(messages):
        for index, call in enumerate(calls if isinstance(calls := message.get("tool_calls"), list) else ()):
            if isinstance(call, dict) and isinstance(function := call.get("function"), dict):
                call.setdefault("type", "function")
                waiting += [] if "id" in call else [call.setdefault("id", f"c{number:05}{index:03}")]
                if not isinstance(arguments := function.get("arguments", {}), str):
                    function["arguments"] = json.dumps(arguments, ensure_ascii=False)
        if message["role"] == "tool" and waiting:
            message.setdefault("tool_call_id", waiting.pop(0))


def _output_tokens(row: Row) -> int | None:
    """A log without a limit gives the length of its reply, which is 0 if it failed."""
    if (given := first_of(row, *_LIMITS)) is None and str(given := row.get("completiontokens", 0)) == "0":
        return None
    count = decoded(_GROUPING.sub("", given).replace(",", ".")) if isinstance(given, str) else given
    if type(count) not in (int, float) or not count >= 1 or count % 1 != 0:
        raise Unusable("the output length is not a whole number of tokens, 1 or more")
    return int(count)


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
