"""A launch command: an argument list and variables, never a line for a shell. Its secrets are kept apart."""

import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Any, Self

import msgspec

from benchmarks.engines.shell import shell_words
from benchmarks.errors import BadInput

COMMAND_FORMAT = 1

_SECRET_NAME = re.compile(
    r"(^|_)(API_?KEY|SECRET|PASSWORD|CREDENTIALS?)(_|$)|(^|_)(TOKEN|KEY|PASS|PASSWD|AUTH|AUTHORIZATION)$"
    r"|^(HFT|HF_T|HF_TOK?E?|API_K?E?)$"  # llama.cpp's -hft, and what argparse takes for --hf-token and --api-key.
)
_URL_WITH_LOGIN = re.compile(r"://[^/\s]+@|://\S*[?&][\w-]*(token|key|sig|signature|secret|password|auth|code)=", re.I)
# A pattern and no parser, so that JSON with a mistake in it gives nothing away either.
_JSON_PAIR = re.compile(r"""(["'])(?P<key>[\w.-]+)\1\s*:\s*(["'])(?P<text>(?:\\.|(?!\3)[^\\])+)""")
_NO_SECRET = re.compile(r"\$\(\w+\)|\$\{\w+\}|\$[A-Z_][A-Z0-9_]*|<.*>|\[[A-Z]+\]")  # A variable, or a special token.
_ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)=(.*)", re.DOTALL)
_PLACEHOLDER = re.compile(r"\$([A-Z_][A-Z0-9_]*)")


@dataclass(frozen=True)
class Flag:
    name: str
    values: tuple[str, ...]
    words: tuple[str, ...] = field(compare=False)  # As they were written.

    @property
    def setting(self) -> str:
        """The same for a switch and its opposite."""
        return self.name.replace("--no-", "--", 1)


class Command(msgspec.Struct, frozen=True):
    """Secrets stand in it as placeholders such as $API_KEY, so it can be stored and shown."""

    argv: tuple[str, ...]
    env: dict[str, str] = {}
    config: tuple[str, ...] = ()  # The settings in its --config file, as flags. Empty unless that was read.

    def __str__(self) -> str:
        assignments = [f"{name}={_quote(value)}" for name, value in self.env.items()]
        return " ".join([*assignments, *map(_quote, self.argv)])

    def stored(self) -> dict[str, Any]:
        stored = {"format": COMMAND_FORMAT, "argv": list(self.argv), "env": dict(self.env)}
        return stored | ({"config": list(self.config)} if self.config else {})

    @classmethod
    def from_stored(cls, stored: Mapping[str, Any]) -> Self:
        if (found := stored.get("format", 1)) != COMMAND_FORMAT:  # The first release wrote none.
            raise BadInput(f"The launch command has format {found}. Use a release that reads it.", field="command")
        return msgspec.convert(stored, cls)

    def options(self) -> list[tuple[str, str | None, slice]]:
        """Each flag, with its value and the place that both take in `argv`."""
        found = []
        for index, word in enumerate(self.argv):
            if _is_flag(word):
                name, equals, value = word.partition("=")
                following = self.argv[index + 1] if index + 1 < len(self.argv) else "--"
                apart = not equals and not _is_flag(following)
                flag = normal_flag(name)
                found.append((flag, following if apart else value if equals else None, slice(index, index + 1 + apart)))
        return found

    def lead(self) -> tuple[str, ...]:
        """The words before its first flag."""
        return tuple(takewhile(lambda word: not _is_flag(word), self.argv))

    def flags(self) -> list[Flag]:
        """One that is repeated with the same values stands only in its last place."""
        options, argv = self.options(), self.argv
        ends = [*(place.start for _, _, place in options[1:]), len(argv)]
        found = [
            Flag(flag, (*([] if value is None else [value]), *argv[place.stop : end]), argv[place.start : end])
            for (flag, value, place), end in zip(options, ends, strict=False)
        ]
        return list(dict.fromkeys(reversed(found)))[::-1]

    def has(self, *flags: str) -> bool:
        return any(flag in flags or flag.partition(".")[0] in flags for flag, _, _ in self.options())

    def value_of(self, *flags: str) -> str | None:
        return next((value for flag, value, _ in reversed(self.options()) if flag in flags), None)

    def without(self, *flags: str, takes_value: bool = True) -> Self:
        argv = list(self.argv)
        for flag, _, place in reversed(self.options()):
            if flag in flags or flag.partition(".")[0] in flags:
                del argv[place if takes_value else slice(place.start, place.start + 1)]
        return msgspec.structs.replace(self, argv=tuple(argv))

    def plus(self, *words: str) -> Self:
        return msgspec.structs.replace(self, argv=(*self.argv, *words))

    def with_option(self, flag: str, value: str) -> Self:
        return self.without(flag).plus(flag, value)

    def placeholders(self) -> set[str]:
        return {match[1] for word in (*self.argv, *self.env.values()) if (match := _PLACEHOLDER.fullmatch(word))}

    def revealed(self, values: Mapping[str, str]) -> "Command":
        if missing := self.placeholders() - values.keys():
            raise BadInput(
                f"The command uses ${min(missing)}, which is not set. Set it where tailtuner runs, or write its value.",
                field="command",
            )

        def reveal(word: str) -> str:
            return values[word[1:]] if _PLACEHOLDER.fullmatch(word) else word

        env = {name: reveal(value) for name, value in self.env.items()}
        return Command(tuple(map(reveal, self.argv)), env, self.config)


def normal_flag(flag: str) -> str:
    """vLLM reads `_` as `-`, except in the key of `--flag.key`, which sets one key of that flag's JSON."""
    stem, dot, key = flag.partition(".")
    return stem.replace("_", "-") + dot + key


def parse_command(text: str) -> tuple[Command, dict[str, str]]:
    """The command, and the secrets taken out of it."""
    return parse_words(shell_words(text))


def parse_words(words: Sequence[str]) -> tuple[Command, dict[str, str]]:
    """The same for arguments that no shell is to read."""
    env: dict[str, str] = {}
    secrets: dict[str, str] = {}

    def conceal(name: str, value: str) -> str:
        if not is_secret(name, value) or _PLACEHOLDER.fullmatch(value):
            return value
        while name in secrets:
            name += "_2"
        secrets[name] = value
        return f"${name}"

    words = words[1:] if words[:1] == ["env"] and len(words) > 1 and _ASSIGNMENT.fullmatch(words[1]) else words
    while words and (match := _ASSIGNMENT.fullmatch(words[0])):
        env[match[1]] = conceal(match[1].upper(), match[2])
        words = words[1:]
    if not words:
        raise BadInput("The command names no program. Write one such as: vllm serve MODEL.", field="command")
    argv, name = [], "ARGUMENT"
    for word in words:
        if _is_flag(word):
            flag, equals, value = word.partition("=")
            name = _variable_name(flag)
            argv += [flag, conceal(name, value)] if equals and is_secret(name, value) else [word]
        elif match := _ASSIGNMENT.fullmatch(word):
            if is_secret(match[1].upper(), match[2]):
                raise BadInput(f"Put {match[1]}=... before the program, where it is kept secret.", field="command")
            argv.append(word)
        else:
            argv.append(conceal(name, word))
    return Command(tuple(argv), env), secrets


def is_secret(name: str, value: str) -> bool:
    """`name` is that of its variable."""
    return bool(_SECRET_NAME.search(name) or _URL_WITH_LOGIN.search(value) or secrets_in_json(value))


def secrets_in_json(value: str) -> list[str]:
    return [
        pair["text"]
        for pair in _JSON_PAIR.finditer(value)
        if _SECRET_NAME.search(_variable_name(pair["key"])) and not _NO_SECRET.fullmatch(pair["text"])
    ]


def _variable_name(name: str) -> str:
    """Of a flag, or of a key in JSON."""
    return re.sub(r"\W|(?<=[a-z])(?=[A-Z])", "_", name.lstrip("-")).upper()


def _is_flag(word: str) -> bool:
    return word.startswith("-") and not re.fullmatch(r"-[\d.]+", word)


def _quote(word: str) -> str:
    if word.startswith("~/") and word[2:]:
        return f"~/{shlex.quote(word[2:])}"
    return f'"{word}"' if _PLACEHOLDER.fullmatch(word) else shlex.quote(word)
