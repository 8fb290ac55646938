"""Messages are shared with the command line, and advise its flags. A page names the matching field instead."""

import re
from collections.abc import Mapping
from typing import NamedTuple


class Named(NamedTuple):
    """How a page names the field that a flag stands for."""

    label: str
    whose: str = ""  # Such as "the target's ", for a field of another form.
    choices: Mapping[str, str] = {}


NAMED_BY_FLAG: dict[str, Named] = {}  # Each form adds its own.

# Advice leads up to a flag with one of these. In a command, such as `vllm serve --model M`, other words do.
_LEAD = r"^|\(|[.,] |\b(?:[Gg]ive|[Uu]se|[Aa]dd|[Ll]eave|with|what|stored|either|other|has|and|or|in|a) "
_ADVICE = re.compile(
    rf"`[^`]*`|'[^' ]*'|(?P<lead>{_LEAD})(?P<flag>--[a-z][a-z-]+)(?P<value> (?!or |and )[\w\"@/.,]*[\w\"])?"
)
_ENGINES_FLAG = re.compile(r"(?i)\b(re)?start (\w+ ){1,2}with $")


def without_flags(message: object, own: Mapping[str, Named] | None = None) -> str:
    """`own` are the fields of the page at hand. Later lines quote a server's log, and stay as they are."""
    advice, newline, log = str(message).partition("\n")
    known = NAMED_BY_FLAG | dict(own or {})

    def reword(found: re.Match[str]) -> str:
        named = known.get(found["flag"])
        if not named or _ENGINES_FLAG.search(advice, 0, found.start("flag")):
            return found[0]
        label, value = named.label, found["value"] or ""
        if value and (choice := named.choices.get(value.strip(' "'))):
            label, value = f"{label}: {choice}", ""
        whose = named.whose.capitalize() if found["lead"] in ("", ". ") else named.whose
        return f"{found['lead']}{whose}“{label}”{'' if value.isupper() else value}"  # Capitals stand for a value.

    return _ADVICE.sub(reword, advice) + newline + log
