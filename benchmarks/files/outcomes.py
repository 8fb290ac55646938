"""Whether each row's request succeeded, by whichever columns say so. One that says it failed is enough."""

import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from benchmarks.files.names import ERROR_ROLES, FAILED_ROLES, HTTP_ROLES, REASON_ROLES, SUCCESS_ROLES
from benchmarks.files.table import Numbers, Table, read_labels
from benchmarks.records import Mask

_STATUS_ROLES = ("status", *HTTP_ROLES)
_LONGEST_REASON = 30
NOTHING = {"", "-", "none", "null", "nil", "nan", "na", "n/a", "#n/a", "<na>", "[]", "{}"}
# Spreadsheets write TRUE and FALSE in their user's language.
_YES = {"1", "true", "t", "yes", "y", "wahr", "vrai", "verdadero", "vero", "verdadeiro", "waar"}
_NO = {"0", "false", "f", "no", "n", "falsch", "faux", "falso", "onwaar"}
_SUCCESS = re.compile(
    r"(?:ok(?:ay)?|success(?:ful)?|succeeded|completed?|done|finished|pass(?:ed)?|no error"
    r"|(?:finished )?(?:stop(?:ped)?|length(?: capped)?)|stop sequence|eos(?: token)?|end turn|max tokens"
    r"|tool (?:calls|use)|function call|content filter|max output tokens"
    r"|(?:status code )?(?:ok|unset))"  # OpenTelemetry marks only a span that failed.
)
_FAILURE = re.compile(
    r"\b(?:err(?:or|\b)|fail|abort|cancel|time[d ]*out|exception|rejected|refused|dropped|incomplete|unfinished)"
)
_HTTP_SUCCESS = re.compile(r"(?:http ?)?2\d\d\b.*")

Finding = bool | None  # Whether it succeeded. None: the cell does not settle that.


class Outcomes(NamedTuple):
    statuses: Numbers  # Indexes into `kinds`, where 0 is a success.
    kinds: list[str]
    errors: Numbers  # Indexes into `messages`, where 0 is none.
    messages: list[str]
    is_stated_success: Mask  # Not by an HTTP status alone, which is sent before a stream can break.


def read_outcomes(table: Table) -> Outcomes:
    statuses, errors = np.zeros(len(table), np.intp), np.zeros(len(table), np.intp)
    kinds, messages, is_stated_success = [""], [""], np.zeros(len(table), bool)
    for role, read in _readers(table):
        numbers, texts = read_labels(table, table.columns[role])
        words = [re.sub(r"[\s_]+", " ", text.lower()).strip().removesuffix(".0") for text in texts]
        if role in _STATUS_ROLES:
            _check_status_is_clear(table, role, words)
        findings = [None if word in NOTHING else read(word) for word in words]
        failed = np.array([finding is False for finding in findings])[numbers]
        is_stated_success |= np.array([finding is True for finding in findings])[numbers]
        statuses = np.where(failed & (statuses == 0), len(kinds) + numbers, statuses)
        kind = "error" if role in ERROR_ROLES else "failed" if role in (*SUCCESS_ROLES, *FAILED_ROLES) else ""
        kinds += [(kind or text) if finding is False else "" for text, finding in zip(texts, findings, strict=True)]
        if role in ERROR_ROLES:
            errors = np.where((statuses != 0) & (numbers != 0) & (errors == 0), len(messages) + numbers, errors)
            messages += texts
    return Outcomes(statuses, kinds, errors, messages, is_stated_success)


def _readers(table: Table) -> Iterator[tuple[str, Callable[[str], Finding]]]:
    """The earliest to find a failure names it."""
    readers: dict[tuple[str, ...], Callable[[str], Finding]] = {
        _STATUS_ROLES: lambda word: None if _HTTP_SUCCESS.fullmatch(word) else _says_success(word),
        ERROR_ROLES: lambda word: None if word in _NO or _SUCCESS.fullmatch(word) else False,
        SUCCESS_ROLES: _says_success,
        FAILED_ROLES: lambda word: None if word in _NO else False,
        # Such a column may hold any text, even the reply's, so only a short word of failure counts.
        REASON_ROLES: lambda word: False if len(word) <= _LONGEST_REASON and _FAILURE.search(word) else None,
    }
    return ((role, read) for roles, read in readers.items() for role in roles if role in table.columns)


def _says_success(word: str) -> bool:
    return word in _YES or bool(_SUCCESS.fullmatch(word))


def _check_status_is_clear(table: Table, role: str, words: list[str]) -> None:
    if (given := set(words) - NOTHING) and given <= {"0", "1"}:
        raise table.document.problem(
            "it holds only 0 and 1, and either could mean success. "
            "Rename it to 'success' if 1 does, or to 'failed' if 0 does.",
            column=table.columns[role].name,
        )
