"""What a column's name says about its contents."""

import re
import unicodedata
from functools import lru_cache
from itertools import product
from typing import NamedTuple

from benchmarks.engines.catalog import ENGINES
from benchmarks.engines.knobs import LOAD_KNOBS, Knob

KNOBS: dict[str, Knob] = {knob.name: knob for engine in ENGINES.values() for knob in engine.knobs} | LOAD_KNOBS

TRACE_ROLES = ("time", "prompt_tokens", "output_tokens")
RECORD_ROLES = (*TRACE_ROLES, "ttft", "e2e")
CHAT_KEYS = ("messages", "conversations", "conversation")
TEXT_KEYS = ("instruction", "prompt", "textinput", "text", "texts", "question", "query", "prompts", "input")
# A trace has no use for these.
OUTCOME_ROLES = (
    "text",
    "ttft",
    "sent",
    "burst_tokens",
    "max_itl",
    "stall_ended",
    "gaps",
    "cached_tokens",
    "choice_count",
    "server_hit_rate",
    "estimated",
    "source",
    "run_duration_s",
    "stopped_at_s",
)
# Each of these names is a role of its own, since a file may say in several columns that a request failed.
HTTP_ROLES = ("statuscode", "httpstatus", "httpstatuscode", "httpcode", "responsecode", "responsestatus")
REASON_ROLES = ("finishreason", "stopreason", "donereason", "outcome", "result", "state")
ERROR_ROLES = ("error", "errors", "err", "errormessage", "errormsg", "errortype", "errorcode", "exception")
SUCCESS_ROLES = ("success", "succeeded", "successful", "issuccess", "issuccessful", "ok", "isok")
FAILED_ROLES = ("failed", "failure", "iserror", "haserror", "errored", "timedout", "cancelled", "aborted")
ROLE_HINTS = {
    "time": "the time (such as timestamp or start_s)",
    "prompt_tokens": "the prompt's tokens (such as prompt_tokens or input_length)",
    "output_tokens": "the output's tokens (such as output_tokens or completion_tokens)",
    "ttft": "the time to the first token (ttft_s)",
    "e2e": "the time to the last token (e2e_s)",
}
UNIT_WORDS = {
    word: unit
    for unit, words in {
        "s": "s sec secs second seconds",
        "ms": "ms msec millis millisecond milliseconds",
        "us": "us μs usec micros microsecond microseconds",
        "ns": "ns nsec nanos nanosecond nanoseconds",
        "min": "min mins minutes",
        "h": "h hours",
    }.items()
    for word in words.split()
}


def _counts(sides: str) -> list[str]:
    forms = "{}tokens {}token {}tokencount {}tokenscount num{}tokens n{}tokens usage{}tokens total{}tokens {}toks "
    forms += "tokens{} numberof{}tokens {}length {}len {}lengthtokens"
    return [form.format(side) for form, side in product(forms.split(), sides.split())]


_TIMES = "start arrival arrivaltime arrivedat arrivaltimestamp arrivalts starttime startedat starttimestamp timestamp"
_TIMES += " requesttime requesttimestamp receivedat datetime ts createdat created eventtime timegenerated sentat"
_TIMES += " sendtime submittime unixtime unixtimestamp epoch epochtime offset timeoffset relativetime due time t"
# Where a file has several columns for one role, the earliest name here wins.
_NAMES = {
    "time": _TIMES.split(),
    "date": ["date", "day"],
    "prompt_tokens": [*_counts("prompt input context request prefill in"), "isl", "input", "prompt", "in"],
    "output_tokens": [
        *_counts("output completion generated generation response decode gen out"),
        *("osl", "maxtokens", "maxnewtokens", "output", "completion", "response", "out"),
    ],
    "asked_prompt_tokens": ["askedprompttokens"],
    "asked_output_tokens": ["askedoutputtokens"],
    "ttft": ["ttft", "timetofirsttoken"],
    "e2e": ["e2e", "e2el", "e2elatency", "latency"],
    "blocks": ["hashids"],
    "max_itl": ["maxitl", "itlmax", "longestgap", "maxgap", "maxintertokenlatency", "maxinterchunklatency"],
    "gaps": ["gaps", "itls", "interchunklatency", "intertokenlatencies", "itl", "intertokenlatency"],
    **{role: [role.replace("_", "")] for role in ("burst_tokens", "stall_ended", "reusable_tokens", "cached_tokens")},
    **{role: [role] for role in ("sent", "ended", "status", "cohort", "source", "estimated", "turns")},
    "text": [key for key in (*CHAT_KEYS, *TEXT_KEYS) if key not in ("prompt", "input")],  # Those may be counts.
    "session": ["sessionid", "session", "conversationid", "convid"],
    "turn": ["turn", "turnindex", "turnidx", "turnnumber"],
    "think": ["thinktime", "think", "delay"],
    "reply_time": ["apitime", "elapsedtime", "requestduration"],
    "end_time": ["endtime"],
    "prefix": ["prefixanytokens", "prefixprevtokens"],
    **{role: [role.replace("_", "")] for role in ("turns_back", "block_size", "choice_count", "server_hit_rate")},
    **{role: [role] for role in (*HTTP_ROLES, *REASON_ROLES, *ERROR_ROLES, *SUCCESS_ROLES, *FAILED_ROLES)},
    **{name: [name.replace("_", "")] for name in ("warmup_s", "run_duration_s", "stopped_at_s", *KNOBS)},
}
_ROLES = {key: (role, rank) for role, keys in _NAMES.items() for rank, key in enumerate(keys)}
_TIMED_ROLES = ("time", "ttft", "e2e", "sent", "ended", "max_itl", "stall_ended", "gaps", "think", "reply_time")
_FILLERS = ("in", "utc", "unix", "epoch", "iso", "local")
_LONGEST_NAME = 80


class Meaning(NamedTuple):
    role: str
    rank: int
    key: str  # The name without case, punctuation or unit.
    unit: str


def meaning_of(name: str) -> Meaning | None:
    return _meaning_of(name) if len(name) <= _LONGEST_NAME else None


@lru_cache(maxsize=4096)
def _meaning_of(name: str) -> Meaning | None:
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", unicodedata.normalize("NFKC", name))
    words = re.findall(r"[^\W_]+", spaced.lower())
    if (key := "".join(words)) in _ROLES and words != ["t", "s"]:
        return Meaning(*_ROLES[key], key, "")
    unit = UNIT_WORDS[words.pop()] if words and words[-1] in UNIT_WORDS else ""
    while len(words) > 1 and words[-1] in _FILLERS:
        words.pop()
    key = "".join(words)
    return Meaning(*_ROLES[key], key, unit) if key in _ROLES and _ROLES[key][0] in _TIMED_ROLES else None


def role_of(name: str) -> str:
    return meaning.role if (meaning := meaning_of(name)) else ""


def roles_among(names: list[str]) -> set[str]:
    roles = set(map(role_of, names)) - {""}
    return roles | {"time"} if "date" in roles else roles
