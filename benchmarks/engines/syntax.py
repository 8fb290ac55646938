"""How an engine's parser reads a command: other spellings of a flag, and the settings in a --config file."""

import json
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from benchmarks.engines.command import Command, normal_flag, parse_words
from benchmarks.errors import BadInput

CONFIG_FLAG = "--config"
_SHORTEST_PREFIX = len("--xx")


@dataclass(frozen=True, kw_only=True)
class Syntax:
    aliases: Mapping[str, str] = field(default_factory=dict)  # Each to its flag.
    takes_prefixes: bool = False  # As argparse does.
    reads_config: bool = False
    model_key: str = ""  # The file's key for what follows `serve` in a command.
    bare_switches: tuple[str, ...] | None = None  # Every other switch has an opposite, --no-KEY. None: none has.

    def spelled_out(self, command: Command, flags: Collection[str]) -> Command:
        """With those flags under their full names. The others stay as they were typed."""
        argv = list(command.argv)
        for flag, _, place in command.options():
            stem = flag.partition(".")[0]
            if (name := self.aliases.get(stem, stem)) in flags and name != stem:
                argv[place.start] = name + argv[place.start][len(stem) :]
        return Command(tuple(argv), command.env, command.config)

    def knowing(self, flags: Collection[str], declared: Collection[str]) -> "Syntax":
        """With every prefix that can only mean one of these flags among its aliases."""
        names = {flag: flag for flag in (*flags, *declared)} | dict(self.aliases)
        meanings: dict[str, set[str]] = {}
        for spelling, flag in names.items():
            for end in range(_SHORTEST_PREFIX, len(spelling) if self.takes_prefixes and spelling[1] == "-" else 0):
                if flag not in declared or spelling[end] != "-":  # --tokenizer is no short --tokenizer-mode.
                    meanings.setdefault(spelling[:end], set()).add(flag)
        prefixes = {prefix: min(found) for prefix, found in meanings.items() if len(found) == 1 and prefix not in names}
        return replace(self, aliases=prefixes | dict(self.aliases))

    def config_path(self, command: Command) -> str:
        """The engines ignore --config=FILE. A file that is not YAML is some other program's."""
        argv = command.argv
        path = argv[argv.index(CONFIG_FLAG) + 1] if self.reads_config and CONFIG_FLAG in argv[:-1] else ""
        return path if path.endswith((".yaml", ".yml")) or "$" in path else ""

    def with_config(self, command: Command, text: str) -> Command:
        """`text` is that of its file. The file's secrets are kept nowhere."""
        import yaml

        try:
            settings = yaml.safe_load(text)
        except yaml.YAMLError:  # Its message would quote the file.
            settings = None
        if not (settings and isinstance(settings, dict)):
            raise BadInput(
                f"{self.config_path(command)} cannot be read as YAML with one 'flag: value' a line. Correct it.",
                field="command",
            )
        if "serve" in command.argv:  # vLLM then looks for opposites in the wrong parser, and passes over every false.
            settings = {key: value for key, value in settings.items() if value is not False}
        words = [word for key, value in settings.items() for word in self._as_flag(str(key), value)]
        return Command(command.argv, command.env, parse_words(["program", *words])[0].argv[1:])

    def require_same_config(self, command: Command, read: Callable[[str], str | None]) -> None:
        """The server is about to read the file itself, and a job reports what it held when the job was planned."""
        text = read(path := self.config_path(command)) if command.config else None
        if text is not None and self.with_config(command, text) != command:
            raise BadInput(
                f"On the server's machine, {path} does not hold the settings that this job was planned with. "
                "Put the file back, or start a new job."
            )

    def inlined(self, command: Command) -> Command:
        """With its file's settings in the place of --config. They come first, since the command's own flags win."""
        if not command.config:
            return command
        argv, settings, at = command.argv, Command(command.config), command.argv.index(CONFIG_FLAG)
        start = 1 + max(place for place in range(at) if not place or _ends_the_program(argv, place))
        first_flag = next(place for place in range(start, at + 1) if argv[place].startswith("-"))
        model = settings.value_of(self.model_key) if argv[start - 1] == "serve" else None
        if model:
            settings = settings.without(self.model_key)
        lead = [model] if model and first_flag == start and not command.has(self.model_key) else []
        return Command((*argv[:first_flag], *lead, *settings.argv, *argv[first_flag:at], *argv[at + 2 :]), command.env)

    def _as_flag(self, key: str, value: Any) -> list[str]:
        flag = normal_flag(f"--{key}")
        if value is False:  # It looks for the opposite as the key is spelled, so with _ it finds none.
            has_opposite = self.bare_switches is not None and flag not in self.bare_switches
            return [f"--no-{key}"] if has_opposite and "_" not in key and not key.startswith("no-") else []
        if isinstance(value, list):
            return [flag, *map(str, value)] if value else []
        if isinstance(value, dict):
            return [flag, json.dumps(value, default=str)]
        return [flag] if value is True else [flag, str(value)]


def _ends_the_program(argv: tuple[str, ...], place: int) -> bool:
    return argv[place] == "serve" or argv[place].endswith(".py") or argv[place - 1] == "-m"
