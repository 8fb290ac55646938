"""A container's arguments as a launch command, and a launch command as a patch to that container."""

import hashlib
import json
import re
import shlex
from pathlib import PurePath

from benchmarks.engines.base import Engine
from benchmarks.engines.command import Command, is_secret, parse_command
from benchmarks.engines.knobs import VariableKnob
from benchmarks.errors import BadInput
from benchmarks.launchers.kubernetes.cluster import Object
from benchmarks.launchers.settings import Kubernetes

_SHELLS = ("sh", "bash", "ash", "dash", "zsh")
_QUOTED = r"""\\.|'[^']*'|"(?:[^"\\]|\\.)*\""""
_SHELL_WORD = re.compile(rf"""(?:{_QUOTED}|[^\s'"\\])+""", re.DOTALL)
_REFERENCE = re.compile(r"\$(\(\w+\)|\{\w+\}|\w+)")  # To a variable, which Kubernetes or the shell fills in.
_PREAMBLE = re.compile(r"exec|env|[A-Za-z_]\w*=.*", re.DOTALL)
_FILL_IN = "# First put each secret back where $NAME stands for it, or the server would be given that very text."


def chosen_container(deployment: Object, name: str) -> Object:
    containers = deployment["spec"]["template"]["spec"]["containers"]
    if len(fitting := [each for each in containers if name in ("", each["name"])]) != 1:
        names = ", ".join(each["name"] for each in containers)
        raise BadInput(
            f"The Deployment's containers are {names}. Name the one that runs the engine (--kubernetes-container).",
            field="kubernetes_container",
        )
    return dict(fitting[0])


def fingerprint(container: Object) -> str:
    """Of all that we may change."""
    variables = {each["name"]: each for each in container.get("env", [])}
    launch = [container.get("command"), container.get("args"), variables]
    return hashlib.sha256(json.dumps(launch, sort_keys=True).encode()).hexdigest()[:32]


def undoing(original: Object, container: Object) -> Object:
    """The change that takes the container back to the original."""
    before, after = ({each["name"]: each for each in side.get("env", [])} for side in (original, container))
    variables = [
        before.get(name, {"name": name, "$patch": "delete"})
        for name in before | after
        if before.get(name) != after.get(name)
    ]
    return {name: original.get(name) for name in ("name", "command", "args")} | (
        {"env": variables} if variables else {}
    )


def changed(container: Object, change: Object) -> Object:
    """As the API server would leave it."""
    variables = {each["name"]: each for each in (*container.get("env", []), *change.get("env", []))}
    merged = container | change | {"env": [each for each in variables.values() if "$patch" not in each]}
    return {name: value for name, value in merged.items() if value}


def as_patch(change: Object) -> Object:
    return {"spec": {"template": {"spec": {"containers": [change]}}}}


class Launch:
    """How a container starts its engine. Where the image's entry point is the program, the image stands in for it."""

    def __init__(self, container: Object, engine: Engine) -> None:
        self._container, self._engine = container, engine
        program, words = container.get("command", []), container.get("args", [])
        argv = [*(program or [container["image"]]), *words]
        self._is_script = len(argv) > 2 and PurePath(argv[0]).name in _SHELLS and argv[-2].endswith("c")
        written = _script_words(argv[-1]) if self._is_script else argv
        values = [shlex.split(word)[0] for word in written] if self._is_script else argv
        start = next((place for place, word in enumerate(values) if not _PREAMBLE.fullmatch(word)), len(values))
        self._preamble, self._written = written[:start], dict(zip(values, written, strict=True))
        self._concealed_preamble = list(map(_concealed_assignment, self._preamble, values))
        concealed, secrets = parse_command(shlex.join(values[start:]))
        references = {name: value for name, value in secrets.items() if _REFERENCE.fullmatch(value)}
        self.secrets = {name: value for name, value in secrets.items() if name not in references}
        self.command = Command(_filled(concealed.argv, references), self._knob_variables())

    def has(self, command: Command) -> bool:
        """The order of the knobs' flags is no difference, nor is whether a secret is concealed."""
        ours, theirs = (self._engine.apply(each, self._engine.knobs_in(each)) for each in (self.command, command))
        return (_filled(ours.argv, self.secrets), ours.env) == (_filled(theirs.argv, self.secrets), theirs.env)

    def change_to(self, command: Command, *, reveals: bool = True) -> Object:
        words = list(_filled(command.argv, self.secrets if reveals else {}))
        preamble = self._preamble if reveals else self._concealed_preamble
        program, args = self._container.get("command", []), self._container.get("args", [])
        change: Object = {"name": self._container["name"]}
        if self._is_script:
            script = " ".join([*preamble, *(self._written.get(word) or shlex.quote(word) for word in words)])
            change |= {"args": [*args[:-1], script]} if args else {"command": [*program[:-1], script]}
        elif not program:
            change["args"] = words[1:]
        else:
            words = [*preamble, *words]
            same = next((place for place, word in enumerate(program) if words[place : place + 1] != [word]), None)
            split = len(program[:same]) if args else len(words)
            change |= {"args": words[split:]} if args else {}
            change |= {"command": words[:split]} if words[:split] != program else {}
        removed = [{"name": name, "$patch": "delete"} for name in self.command.env.keys() - command.env.keys()]
        new = [{"name": name, "value": text} for name, text in sorted(command.env.items() - self.command.env.items())]
        return change | ({"env": removed + new} if removed or new else {})

    def patch_to_commit(self, command: Command, deployment: Kubernetes) -> str:
        """A strategic merge patch, as Kustomize and `kubectl patch` take it. It is shown, so it holds no secret."""
        import yaml

        change = self.change_to(command, reveals=False)
        metadata = {"name": deployment.deployment, "namespace": deployment.namespace}
        patch = {"apiVersion": "apps/v1", "kind": "Deployment", "metadata": metadata} | as_patch(change)
        text = yaml.safe_dump(patch, sort_keys=False, width=2**16).strip()
        return text if change == self.change_to(command) else f"{_FILL_IN}\n{text}"

    def _knob_variables(self) -> dict[str, str]:
        """Its other variables are none of our business, and may be secret."""
        names = {knob.flag for knob in self._engine.knobs if isinstance(knob, VariableKnob)}
        variables = [each for each in self._container.get("env", []) if each["name"] in names]
        if indirect := next((each["name"] for each in variables if "valueFrom" in each), None):
            raise BadInput(f"The Deployment takes {indirect} from elsewhere, so it cannot be a knob. Give it a value.")
        return {each["name"]: each.get("value", "") for each in variables}


def _script_words(script: str) -> list[str]:
    script = re.sub(r"\\\r?\n", " ", script).strip()
    bare = _REFERENCE.sub("", re.sub(_QUOTED, "_", script, flags=re.DOTALL))
    if re.search(r"""[;&|<>()`'"\\\n]|(^|\s)#""", bare):
        raise BadInput(
            "The container runs a shell script of more than one plain command, so its flags cannot be changed safely. "
            "Give the engine's command in the container's args, and move the rest to an init container.",
            field="kubernetes",
        )
    return _SHELL_WORD.findall(script)


def _concealed_assignment(written: str, unquoted: str) -> str:
    name, _, value = unquoted.partition("=")
    return f"{name}=${name}" if is_secret(name.upper(), value) and not _REFERENCE.fullmatch(value) else written


def _filled(argv: tuple[str, ...], values: dict[str, str]) -> tuple[str, ...]:
    return tuple(values.get(word[1:], word) if word.startswith("$") else word for word in argv)
