"""Users' own prompts: rows of JSON or of a table, alone or in sessions, or plain text with one a line."""

import numpy as np
from msgspec.structs import replace

from benchmarks.files.conversations import read_prompt
from benchmarks.files.document import Document, shown
from benchmarks.files.json_rows import Slice, Values, looks_like_json, read_json_table
from benchmarks.files.layouts import Row, Unusable, decoded, plain_keys
from benchmarks.files.names import role_of
from benchmarks.files.options import MAX_PROMPTS, ReadOptions
from benchmarks.files.sessions import in_turn_order, read_session_numbers, read_think_s, turn_numbers
from benchmarks.files.table import check_cohort
from benchmarks.files.times import read_arrivals_s
from benchmarks.workloads.data import Prompt, PromptSet
from benchmarks.workloads.lengths import MAX_TOKENS

_SESSION_ROLES = ("session", "turn", "time", "think", "end_time", "reply_time")
TURN_KEYS = ("turns", "payloads")
_LISTED_KEYS = 30


def read_prompt_rows(document: Document, values: Values, options: ReadOptions) -> PromptSet:
    prompts: list[Prompt] = []
    places: Slice = []  # What each prompt's row says of its place in a session.
    unsent: dict[str, None] = {}
    cohorts, for_completions = {""}, 0
    for number, (line, value) in enumerate(values):
        value = value if isinstance(value, dict) else {"messages" if isinstance(value, list) else "prompt": value}
        rows = _turn_rows(value, number)
        try:
            turns = [(row, read_prompt(row, unsent, is_listed_turn=row is not value)) for row in rows]
        except Unusable as reason:
            document.skip(str(reason), line=line)
            continue
        for row, prompt in turns:
            if (prompt.output_tokens or 0) > MAX_TOKENS:
                raise document.problem(f"it asks for over {MAX_TOKENS:,} output tokens. Ask for fewer.", line=line)
            cohorts.add(prompt.cohort)
            check_cohort(document, prompt.cohort, count=len(cohorts) - 1, line=line)
            prompts.append(prompt)
            places.append((line, {k: v for k, v in row.items() if role_of(k) in _SESSION_ROLES}))
        for_completions += value.get("url") == "/v1/completions"
        _check_count(document, len(prompts))
    document.check_enough_kept(len(prompts))
    prompts = _in_sessions(document, prompts, places, options)
    if prompts[0].turn:
        unsent = {key: None for key in unsent if role_of(key) not in _SESSION_ROLES}
        follow, later = sum(prompt.continues for prompt in prompts), sum(prompt.turn > 1 for prompt in prompts)
        document.notes.append(
            f"{follow:,} of {later:,} later turns follow the conversation so far, with the server's own replies."
            + " The others are sent as they are written." * (follow < later)
        )
    sent = dict.fromkeys(name for prompt in prompts for name in prompt.fields)
    for label, names in (("Sent with the prompts", sent), ("Not sent", unsent)):
        if listed := ", ".join(map(shown, list(names)[:_LISTED_KEYS])):
            document.notes.append(f"{label}: {listed}{' and more' * (len(names) > _LISTED_KEYS)}.")
    if for_completions:
        document.notes.append("Give --api completions to send the rows for /v1/completions without a chat template.")
    if not prompts[0].turn and (count := sum(len(p.by_turn()) > 1 for p in prompts if len(p.messages) > 2)):
        document.notes.append(
            f"{count:,} of the prompts hold a conversation. --turns replays them turn by turn, with the server's own "
            "replies. Without it, each is one request."
        )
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


def _turn_rows(value: Row, number: int) -> list[Row]:
    """A list of `turns`, as in MT-Bench and AIPerf, or of AIPerf's `payloads`, becomes a row for each."""
    key = next((key for key in value if key.lower() in TURN_KEYS), "")
    if not isinstance(turns := decoded(value.get(key)), list) or not turns or "text" in map(role_of, value):
        return [value]
    shared = {name: each for name, each in value.items() if name != key and each is not None}
    if plain_keys(turns[0]).keys() & {"content", "value"}:
        return [shared | {"messages": turns}]
    if len(turns) > 1 and plain_keys(turns[0]).get("role") == "system" and "text" in turns[0]:
        shared["system"] = turns.pop(0)["text"]
    if "session" not in map(role_of, shared):
        shared["session_id"] = f"row\n{number}"
    rows = ({"body": t} if key == "payloads" else t if isinstance(t, dict) else {"prompt": t} for t in turns)
    return [shared | row for row in rows]


def _in_sessions(document: Document, prompts: list[Prompt], places: Slice, options: ReadOptions) -> list[Prompt]:
    has_ids = any(role_of(key) == "session" for _, row in places for key in row)
    table = read_json_table(document, (), values=places if has_ids else ())
    if (sessions := read_session_numbers(table)) is None or np.bincount(sessions).max() == 1:
        return [replace(prompt, continues=False) if prompt.continues else prompt for prompt in prompts]
    time, mark = table.columns.get("time"), options.decimal or "."
    unit = "ms" if time and time.meaning.key == "timestamp" and looks_like_json(document) else ""  # AIPerf's.
    times_s = read_arrivals_s(table, mark, options, usual_unit=unit) if time else np.full(len(table), np.nan)
    rows = in_turn_order(table, sessions, times_s)
    turns = turn_numbers(table, sessions[rows])
    think_s = read_think_s(table, rows, turns, times_s, mark, options, unit)
    return [
        _after(prompts[before], replace(prompts[row], turn=int(turn), think_s=None if np.isnan(wait) else float(wait)))
        for row, before, turn, wait in zip(rows, np.roll(rows, 1), turns, think_s, strict=True)
    ]


def _after(before: Prompt, prompt: Prompt) -> Prompt:
    """A whole request that extends the one before keeps only what it adds, so that it can hold the server's reply."""
    if prompt.turn == 1:
        return replace(prompt, continues=False)
    if prompt.continues:  # Each row of a session may repeat its system prompt.
        new = [each for each in prompt.messages if each["role"] != "system" or each not in before.messages]
        return replace(prompt, messages=new or prompt.messages)
    added = prompt.messages[(known := len(before.messages)) :]
    is_extension = len(added) > 1 and added[0]["role"] == "assistant" and prompt.messages[:known] == before.messages
    return replace(prompt, messages=added, continues=True) if is_extension else prompt
