"""What only an admin may do to a target, because it could run a command or lead a credential astray."""

import re
from collections.abc import Iterable

from benchmarks.engines import engine_named
from benchmarks.engines.knobs import Value
from benchmarks.errors import BadInput
from console.jobs.target_spec import TargetSpec
from console.targets.models import Target

_PLAIN_WORD = re.compile(r"[A-Za-z0-9][A-Za-z0-9_-]*")  # A command such as ssh hands its arguments to a shell.
# What decides where its command runs, and who receives its credentials.
_ROUTING = {
    "url": "URL",
    "queue": "worker queue",
    "ca_pem": "CA certificate",
    "engine": "engine",
    "serve_at": "address",
}


def check_operators_edit(target: Target) -> None:
    stored = Target.objects.filter(pk=target.pk).first()
    if stored is None or not stored.is_privileged:
        return
    for name, label in _ROUTING.items():
        if getattr(target, name).split() != getattr(stored, name).split():  # A browser changes the ends of lines.
            raise BadInput(
                f"Only an admin may change the {label} of a target that has a launch command or credentials.",
                field=name,
            )


def check_operators_knobs(
    spec: TargetSpec, assignments: Iterable[tuple[str, Value]], *, field: str | None = None
) -> None:
    """Text in a declared knob can name a library, a model or a plug-in, which the server would then run."""
    built_in, in_force = {knob.name for knob in engine_named(spec.engine_name).knobs}, spec.own_knobs or {}
    for name, value in assignments:
        if not isinstance(value, str) or value == in_force.get(name):
            continue
        if name not in built_in:
            raise BadInput(
                f"Only an admin may give text to the declared knob {name}. Give numbers, or ask one.", field=field
            )
        if not _PLAIN_WORD.fullmatch(value):
            raise BadInput(
                f"Only an admin may give {name} the value {value!r}. Use letters, digits, - and _.", field=field
            )
