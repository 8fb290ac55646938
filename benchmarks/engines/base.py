"""What tailtuner knows of an engine: its knobs, how to launch it, and its routes and metrics."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import PurePath

from benchmarks.engines.command import Command, normal_flag
from benchmarks.engines.knobs import LOAD_KNOBS, BareFlagKnob, FlagKnob, JsonKeyKnob, Knob, Knobs, VariableKnob
from benchmarks.engines.parallelism import has_unread_size
from benchmarks.engines.syntax import Syntax
from benchmarks.errors import BadInput

_DECLARATION = re.compile(
    r"([a-z][a-z0-9_]*)\s*=\s*(--[A-Za-z][\w.-]*|env:[A-Za-z_]\w*)((?:\s+(?:switch|changes-output))*)"
)
_SET_BY_LAUNCHER = ("--host", "--hostname", "--port", "--openai-port", "--uds", "--api-key")

Names = Mapping[str, Sequence[str]]


@dataclass(frozen=True, kw_only=True)
class MetricNames:
    """What an engine calls its metrics. Each quantity has its names, the newest first."""

    histograms: Names = field(default_factory=dict)  # One observation a request.
    gauges: Names = field(default_factory=dict)  # Requests that are running, and waiting.
    details: Names = field(default_factory=dict)  # The other gauges and counters that a run's report shows.
    outcomes: Names = field(default_factory=dict)  # Counters as PromQL selects them: see monitoring/failures.py.
    usual_bounds: Mapping[str, Sequence[float]] = field(default_factory=dict)  # Until a server has shown its own.

    @property
    def sampled(self) -> Names:
        """What a run reads, with the sums and counts that give a stage's mean."""
        stages = {
            f"{stage}_{part}": [f"{name}_{ending}" for name in self.histograms.get(stage, ())]
            for stage in ("queue", "prefill")
            for part, ending in (("s", "sum"), ("count", "count"))
        }
        return {**self.gauges, **self.details, **stages}


@dataclass(frozen=True, kw_only=True)
class InfoRoute:
    """Where a server describes itself. Only what is named here is kept: the rest can hold tokens and paths."""

    path: str
    version_key: str = "version"
    context_key: str = ""
    settings: Mapping[str, str] = field(default_factory=dict)  # From its key to our name.
    mark: tuple[str, str] | None = None  # A key, and how its value begins, for an engine that no `owner` reveals.


@dataclass(frozen=True, kw_only=True)
class Engine:
    name: str
    knobs: tuple[FlagKnob, ...]  # In the order in which they are written.
    usual_values: Mapping[str, str]  # What a study tries when no knob is named, as --knob takes them.
    batch_must_fit_budget: bool = False  # It refuses a token budget below max_num_seqs.
    default_is_one_gpu: bool = False  # With no flag for parallelism. Others take all that they can see.
    syntax: Syntax = field(default_factory=Syntax)
    declared_flags: tuple[str, ...] = ()

    host_flag: str = "--host"
    port_flag: str = "--port"
    replaced_flags: tuple[str, ...] = ()  # Other ways to say where it listens.
    added_flags: tuple[str, ...] = ()  # Without which it has no metrics.
    wrap: Callable[[Command], Command] | None = None  # The last change before a launch.
    api_key_variable: str = ""
    api_key_flag: str = ""  # For an engine that has no variable.
    health_path: str = "/health"
    is_healthy_while_loading: bool = False
    programs: tuple[str, ...] = ()  # Those known to print every flag for `help_arguments`.
    help_arguments: tuple[str, ...] = ("--help",)

    owner: str = ""  # Its `owned_by` in /v1/models.
    info: InfoRoute | None = None
    started_model: str = ""  # The name that means the model it was started with, where its list does not tell.
    extra_fields: tuple[str, ...] = ()  # Those beyond OpenAI's that it takes and honours.
    metrics: MetricNames = field(default_factory=MetricNames)

    def launchable(self, command: Command, *, host: str, port: int, api_key: str = "") -> Command:
        """The command as it is run. Give it one whose secrets are revealed, since a key is added to it."""
        command = self._spelling.spelled_out(self._editable(command, self.replaced_flags), _SET_BY_LAUNCHER)
        command = command.without(*self.replaced_flags).without(*self.added_flags, takes_value=False)
        command = command.plus(*self.added_flags).with_option(self.host_flag, host)
        command = command.with_option(self.port_flag, str(port))
        if api_key and self.api_key_variable:
            command = Command(command.argv, command.env | {self.api_key_variable: api_key})
        elif api_key and self.api_key_flag and not command.value_of(self.api_key_flag):
            command = command.plus(self.api_key_flag, api_key)
        return self.wrap(command) if self.wrap else command

    def with_declared(self, declarations: Iterable[str]) -> "Engine":
        declared = list(map(_parse_declaration, declarations))
        words = [word for knob in declared for word in (knob.name, knob.flag)]
        own = [
            replace(knob, cap_flag="") if knob.cap_flag in words else knob
            for knob in self.knobs
            if not (knob.is_declarable and (knob.name in words or knob.flag in words))
        ]
        taken = [*LOAD_KNOBS, *(knob.name for knob in own), *dict.fromkeys(knob.flag for knob in own), *words]
        if repeated := next((name for name in taken if taken.count(name) > 1), None):
            raise BadInput(f"{repeated} is a knob already. Declare only new ones.", field="declared_knobs")
        declared_flags = (flag for knob in declared for flag in knob.flags)
        return replace(self, knobs=(*own, *declared), declared_flags=(*self.declared_flags, *declared_flags))

    def knob(self, name: str) -> Knob:
        known = LOAD_KNOBS | {knob.name: knob for knob in self.knobs}
        if name not in known:
            raise BadInput(
                f"{self.name} has no knob called {name!r}. Use one of {', '.join(known)}, or declare it as a knob."
            )
        return known[name]

    def parse_assignments(self, assignments: Iterable[str]) -> Knobs:
        pairs = (split_assignment(text, example="max_num_seqs=64") for text in assignments)
        return {name: self.knob(name).parse(value) for name, value in pairs}

    def apply(self, command: Command, knobs: Knobs, *, tidies: bool = True) -> Command:
        """Untidied, a flag's other spellings stay wherever the last one wins. A server's fingerprint is taken so."""
        for knob in (each for each in self.knobs if each.name in knobs):
            if not knob.overrides_config or Command(command.config).has(knob.cap_flag):
                command = self._editable(command, knob.flags)
            elif tidies or not self.syntax.takes_prefixes:
                command = self._spelling.spelled_out(command, knob.flags)
            command = knob.write(command, knobs[knob.name])
        return command

    def knobs_in(self, command: Command) -> Knobs:
        """Where a --config file is unread, a flag that the command lacks tells nothing."""
        command = self.in_full(command)
        is_whole = not self.syntax.config_path(command)
        known = [knob for knob in self.knobs if is_whole or knob.overrides_config or command.has(*knob.flags)]
        return {knob.name: value for knob in known if (value := knob.read(command)) is not None}

    def settings_in(self, command: Command) -> set[object]:
        """What a command asks for, whatever the order and the spelling of its flags. Of most, the last counts."""
        rest = self.in_full(command).without(*(flag for knob in self.knobs for flag in knob.flags))
        last = {each if each.name.endswith(("+", "--middleware")) else each.setting: each for each in rest.flags()}
        return {*self.knobs_in(command).items(), *last.values(), rest.lead()[1:]}

    def in_full(self, command: Command) -> Command:
        """As the engine understands it: with its file's settings, and the flags that we know under their full names."""
        return self._spelling.spelled_out(self.syntax.inlined(command), self._spelling.aliases.values())

    def uses_one_gpu_unasked(self, command: Command) -> bool:
        """A wrapper script, or a config file that is unread, may ask for more."""
        runs_engine = any(PurePath(word).name.partition(".")[0] in self.programs for word in command.argv)
        is_unread = self.syntax.config_path(whole := self.in_full(command)) or has_unread_size(whole)
        return self.default_is_one_gpu and runs_engine and not is_unread

    def require_settable(self, command: Command, names: Iterable[str]) -> None:
        path, wanted = self.syntax.config_path(command), set(names)
        for knob in (each for each in self.knobs if path and each.name in wanted and not each.overrides_config):
            if not command.config:
                raise BadInput(
                    f"{knob.name} cannot be set without the settings in {path}, which tailtuner cannot read from here. "
                    f"Write them in the command in place of --config, or name knobs other than {knob.name}."
                )
            if secrets := self._editable(command, knob.flags).placeholders() - command.placeholders():
                raise BadInput(
                    f"To set {knob.name}, the settings in {path} become arguments, which other users can read, and "
                    f"they hold a secret ({min(secrets)}). Give that as the target's API key, or in a variable before "
                    "the program."
                )

    def _editable(self, command: Command, flags: Sequence[str]) -> Command:
        """A flag cannot be taken out of a --config file, so a file that has one of these is written out instead."""
        is_filed = self._spelling.spelled_out(Command(command.config), flags).has(*flags)
        return self._spelling.spelled_out(self.syntax.inlined(command) if is_filed else command, flags)

    @cached_property
    def _spelling(self) -> Syntax:
        flags = {flag for knob in self.knobs for flag in knob.flags if flag.startswith("-")}
        own = {self.host_flag, self.port_flag, "--api-key", *self.replaced_flags}
        return self.syntax.knowing(flags | own, flags.intersection(self.declared_flags))


def merged(tables: Sequence[Names]) -> dict[str, list[str]]:
    """Engines prefix their names, so one table can serve a server of any."""
    quantities = dict.fromkeys(quantity for table in tables for quantity in table)
    return {each: list(dict.fromkeys(name for table in tables for name in table.get(each, ()))) for each in quantities}


def split_assignment(text: str, *, example: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not equals:
        raise BadInput(f"{text!r} has no value. Write it like {example}.")
    return name.strip().lstrip("-").replace("-", "_").lower(), value.strip()


def _parse_declaration(text: str) -> FlagKnob:
    """An admin may declare any other flag or environment variable as a knob."""
    match = _DECLARATION.fullmatch(text.strip())
    if not match:
        raise BadInput(
            f"{text!r} does not declare a knob. Write NAME=--flag or NAME=env:VARIABLE, then 'switch' if it is on or "
            "off, and 'changes-output' if it can change what the model says.",
            field="declared_knobs",
        )
    name, where, traits = match[1], match[2], match[3].split()
    flag = where.removeprefix("env:") if where.startswith("env:") else normal_flag(where)
    if flag in _SET_BY_LAUNCHER:
        raise BadInput(f"tailtuner sets {flag} itself, so it cannot be a knob.", field="declared_knobs")
    is_switch = "switch" in traits
    flag_class = BareFlagKnob if is_switch else JsonKeyKnob if "." in flag else FlagKnob
    knob_class = VariableKnob if where.startswith("env:") else flag_class
    kind = "switch" if is_switch else "any"
    return knob_class(name=name, flag=flag, kind=kind, changes_output="changes-output" in traits)  # type: ignore[arg-type]
