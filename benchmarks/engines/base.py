"""What tailtuner knows of an engine."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace

from benchmarks.engines.command import Command
from benchmarks.engines.declared import parse_declaration
from benchmarks.engines.knobs import LOAD_KNOBS, FlagKnob, Knob, Knobs
from benchmarks.engines.metric_names import MetricNames
from benchmarks.errors import BadInput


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
        command = command.without(*self.replaced_flags).without(*self.added_flags, takes_value=False)
        command = (
            command.plus(*self.added_flags).with_option(self.host_flag, host).with_option(self.port_flag, str(port))
        )
        if api_key and self.api_key_variable:
            command = Command(command.argv, command.env | {self.api_key_variable: api_key})
        elif api_key and self.api_key_flag and not command.value_of(self.api_key_flag):
            command = command.plus(self.api_key_flag, api_key)
        return self.wrap(command) if self.wrap else command

    def with_declared(self, declarations: Iterable[str]) -> "Engine":
        knobs = (*self.knobs, *map(parse_declaration, declarations))
        taken = [*LOAD_KNOBS, *(knob.name for knob in knobs), *dict.fromkeys(knob.flag for knob in self.knobs)]
        taken += [knob.flag for knob in knobs[len(self.knobs) :]]
        if repeated := next((name for name in taken if taken.count(name) > 1), None):
            raise BadInput(f"{repeated} is a knob already. Declare only new ones.", field="declared_knobs")
        return replace(self, knobs=knobs)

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

    def apply(self, command: Command, knobs: Knobs) -> Command:
        for knob in self.knobs:
            if knob.name in knobs:
                command = knob.write(command, knobs[knob.name])
        return command

    def knobs_in(self, command: Command) -> Knobs:
        return {knob.name: value for knob in self.knobs if (value := knob.read(command)) is not None}


def split_assignment(text: str, *, example: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not equals:
        raise BadInput(f"{text!r} has no value. Write it like {example}.")
    return name.strip().lstrip("-").replace("-", "_").lower(), value.strip()
