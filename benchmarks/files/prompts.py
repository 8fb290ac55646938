"""Users' own prompts: JSON in the shapes that datasets and the OpenAI API use, or one a line."""

from typing import Any

from benchmarks.files.document import Document
from benchmarks.files.json_rows import value_slices
from benchmarks.files.options import MAX_PROMPTS
from benchmarks.files.table import check_cohort, well_formed
from benchmarks.workloads.data import Prompt, PromptSet
from benchmarks.workloads.lengths import MAX_TOKENS

_CHAT_KEYS = ("messages", "conversations", "conversation")
_TEXT_KEYS = ("prompt", "text", "question")
_LENGTH_KEYS = ("outputtokens", "maxtokens", "maxcompletiontokens", "maxnewtokens", "outputlength", "outputlen")
_ROLES = {"human": "user", "gpt": "assistant", "chatgpt": "assistant", "bing": "assistant", "bard": "assistant"}


class _Unusable(Exception):
    """Its message is the reason why the row is skipped."""


def is_prompt(value: Any) -> bool:
    fields = _fields(value)
    texts = (fields.get(key) for key in _TEXT_KEYS)
    return any(key in fields for key in _CHAT_KEYS) or any(isinstance(t, str) and not t.isdecimal() for t in texts)


def read_json_prompts(document: Document) -> PromptSet:
    prompts: list[Prompt] = []
    cohorts = {""}
    for part in value_slices(document):
        for line, value in part:
            try:
                prompt = _prompt(_fields(value))
            except _Unusable as reason:
                document.skip(str(reason), line=line)
                continue
            if (prompt.output_tokens or 0) > MAX_TOKENS:
                raise document.problem(f"it asks for over {MAX_TOKENS:,} output tokens. Ask for fewer.", line=line)
            cohorts.add(prompt.cohort)
            check_cohort(document, prompt.cohort, count=len(cohorts) - 1, line=line)
            prompts.append(prompt)
        _check_count(document, len(prompts))
    document.check_enough_kept(len(prompts))
    return PromptSet(prompts=prompts)


def read_text_prompts(document: Document) -> PromptSet:
    document.check_lines()
    texts = [text for line in document.lines() if (text := line.decode().strip())]
    if len(texts) > 2 and texts[0].startswith("```") and texts[-1] == "```":
        texts = texts[1:-1]
    _check_count(document, len(texts))
    document.check_enough_kept(len(texts))
    return PromptSet(prompts=[Prompt(messages=[{"role": "user", "content": text}]) for text in texts])


def _check_count(document: Document, count: int) -> None:
    if count > MAX_PROMPTS:
        raise document.problem(f"it has more than {MAX_PROMPTS:,} prompts. Keep a sample of them.")


def _fields(value: Any) -> dict[str, Any]:
    if not isinstance(value, dict):
        return {"messages" if isinstance(value, list) else "prompt": value}
    fields = _plain_keys(value)
    return fields | _plain_keys(fields["body"]) if isinstance(fields.get("body"), dict) else fields


def _plain_keys(value: dict[str, Any]) -> dict[str, Any]:
    return {key.lower().replace("_", "").replace(" ", ""): each for key, each in value.items() if each is not None}


def _prompt(fields: dict[str, Any]) -> Prompt:
    turns = next((fields[key] for key in (*_CHAT_KEYS, *_TEXT_KEYS) if key in fields), None)
    if turns is None:
        raise _Unusable("there is no 'prompt', 'text' or 'messages'")
    messages = [_message(turn) for turn in turns] if isinstance(turns, list) else [_message({"content": turns})]
    while messages and messages[-1]["role"] == "assistant":  # A dataset ends with the answer, which is ours to ask for.
        messages.pop()
    if not any(message["content"].strip() for message in messages):
        raise _Unusable("the prompt is empty")
    cohort = "".join(filter(str.isprintable, " ".join(str(fields.get("cohort", "")).split())))
    return Prompt(messages=messages, output_tokens=_output_tokens(fields), cohort=cohort)


def _message(turn: Any) -> dict[str, str]:
    fields = _plain_keys(turn) if isinstance(turn, dict) else {}
    role, content = fields.get("role", fields.get("from", "user")), fields.get("content", fields.get("value"))
    if isinstance(content, list) and all(isinstance(p, dict) and isinstance(p.get("text"), str) for p in content):
        content = "\n".join(part["text"] for part in content)
    if not isinstance(content, str) or not isinstance(role, str):
        raise _Unusable("the prompt holds something other than text")
    role = well_formed(role).strip().lower()
    return {"role": _ROLES.get(role, role), "content": well_formed(content)}


def _output_tokens(fields: dict[str, Any]) -> int | None:
    if (given := next((fields[key] for key in _LENGTH_KEYS if key in fields), None)) is None:
        return None
    try:
        count = float(str(given))
    except ValueError:
        count = 0.0
    if count < 1 or not count.is_integer():
        raise _Unusable("the output length is not a whole number of tokens, 1 or more")
    return int(count)
