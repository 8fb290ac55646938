"""A container's arguments as a launch command, and a launch command as a patch to that container."""

import hashlib
import json
import re
import shlex
from collections.abc import Mapping
from pathlib import PurePath

from benchmarks.engines.base import Engine
from benchmarks.engines.command import Command, is_secret, parse_words
from benchmarks.engines.knobs import VariableKnob
from benchmarks.engines.parallelism import has_unread_size, ranks_in, spans_machines
from benchmarks.engines.shell import SCRIPT_ARGUMENT, SHELLS, script_place
from benchmarks.engines.syntax import CONFIG_FLAG
from benchmarks.errors import BadInput
from benchmarks.launchers.kubernetes.cluster import Object
from benchmarks.launchers.plugin import PLUGIN_NAME, plugin_files
from benchmarks.vllm_plugin import DIGEST_VARIABLE

_QUOTED = r"""\\.|'[^']*'|"(?:[^"\\]|\\.)*\""""
_SHELL_WORD = re.compile(rf"""(?:{_QUOTED}|[^\s'"\\])+""", re.DOTALL)
_REFERENCE = re.compile(r"\$(\(\w+\)|\{\w+\}|\w+)")  # To a variable, which Kubernetes or the shell fills in.
_ENDS_IN_ARGUMENTS = re.compile(r'"\$(@|\{@\})"\s*$')
_NAMED_FOR_FLAGS = re.compile(r"(^|_)(ARGS|ARGUMENTS|FLAGS|OPTS|OPTIONS|PARAMS|CMD|COMMAND)(_|$)")
_PREAMBLE = re.compile(r"exec|env|[A-Za-z_]\w*=.*", re.DOTALL)
_GPU = re.compile(r"[\w.]+/gpu(\.shared)?")  # As a resource, such as nvidia.com/gpu.
_DELETE: Object = {"$patch": "delete"}
_PLUGIN_VOLUME, _PLUGIN_FOLDER = "tailtuner-live", "/opt/tailtuner-live"
_PLUGIN_LISTS = {"PYTHONPATH": f":{_PLUGIN_FOLDER}", "VLLM_PLUGINS": f",{PLUGIN_NAME}"}  # With what each gains.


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
    launch = [container.get("command"), container.get("args"), _variables(container)]
    return hashlib.sha256(json.dumps(launch, sort_keys=True).encode()).hexdigest()[:32]


def undoing(original: Object, container: Object) -> Object:
    """The change that takes the container back to the original."""
    before, after = _variables(original), _variables(container)
    names = [name for name in before | after if before.get(name) != after.get(name)]
    env = {"env": [before.get(name, {"name": name} | _DELETE) for name in names]} if names else {}
    gpus = _with_gpus(original, gpu_limit(original)) if gpu_limit(original) != gpu_limit(container) else {}
    return {name: original.get(name) for name in ("name", "command", "args")} | env | gpus


def gpu_limit(container: Object) -> int:
    limits = container.get("resources", {}).get("limits", {})
    return next((int(count) for name, count in limits.items() if _GPU.fullmatch(name) and str(count).isdecimal()), 0)


def changed(container: Object, change: Object) -> Object:
    """As the API server would leave it."""
    variables = _variables(container) | _variables(change)
    merged = container | change | {"env": [each for each in variables.values() if "$patch" not in each]}
    return {name: value for name, value in merged.items() if value}


def as_patch(change: Object) -> Object:
    """The plug-in's folder comes and goes with its place on PYTHONPATH.

    Its files are the pod's annotations, mounted through the downward API, since the role may make no ConfigMap.
    """
    if not (path := _variables(change).get("PYTHONPATH")):
        return {"spec": {"template": {"spec": {"containers": [change]}}}}
    is_wanted = _PLUGIN_FOLDER in path.get("value", "")
    files = {f"tailtuner/{PurePath(name).name}": (name, text) for name, text in plugin_files().items()}
    items = [{"path": files[key][0], "fieldRef": {"fieldPath": f"metadata.annotations['{key}']"}} for key in files]
    volume = {"name": _PLUGIN_VOLUME} | ({"downwardAPI": {"items": items}} if is_wanted else _DELETE)
    mount = {"mountPath": _PLUGIN_FOLDER} | ({"name": _PLUGIN_VOLUME} if is_wanted else _DELETE)
    metadata = {"annotations": {key: text if is_wanted else None for key, (_, text) in files.items()}}
    pod = {"containers": [change | {"volumeMounts": [mount]}], "volumes": [volume]}
    return {"spec": {"template": {"metadata": metadata, "spec": pod}}}


def plugin_obstacle(original: Object) -> str:
    """Why the plug-in cannot be added to its variables."""
    names = [name for name, each in _variables(original).items() if name in _PLUGIN_LISTS and "value" not in each]
    return f"its {names[0]} has no plain value to add to" if names else ""


def with_plugin(change: Object, container: Object, original: Object, token: str) -> Object:
    """Without a token, the plug-in's variables go back to the original's. The token itself is never written."""
    own, now = _variables(original), _variables(container)
    wanted = {name: own.get(name, {"name": name} | _DELETE) for name in (DIGEST_VARIABLE, *_PLUGIN_LISTS)}
    if token:
        wanted[DIGEST_VARIABLE] = {"name": DIGEST_VARIABLE, "value": hashlib.sha256(token.encode()).hexdigest()}
        for name, ending in _PLUGIN_LISTS.items():
            if name in own or name == "PYTHONPATH":  # With no VLLM_PLUGINS, all are loaded.
                before = wanted[name].get("value", f"$({name})")  # Kubernetes fills that in from envFrom.
                wanted[name] = {"name": name, "value": before if ending in before else before + ending}
    env = [each for name, each in wanted.items() if each != now.get(name, {"name": name} | _DELETE)]
    return change | ({"env": [*change.get("env", []), *env]} if env else {})


class Launch:
    """How a container starts its engine. Where the image's entry point is the program, the image stands in for it."""

    def __init__(self, container: Object, engine: Engine, stored_secrets: Mapping[str, str] | None = None) -> None:
        self.container, self.engine, self.image = container, engine, container.get("image", "")
        program, words = container.get("command", []), container.get("args", [])
        argv = [*(program or [container["image"]]), *words]
        self._is_wrapped = _passes_arguments_on(argv, engine)
        self._script_at = 0 if self._is_wrapped else script_place(argv)
        written = _script_words(argv[self._script_at]) if self._script_at else argv
        values = [shlex.split(word)[0] for word in written] if self._script_at else argv
        start = next((place for place, word in enumerate(values) if not _PREAMBLE.fullmatch(word)), len(values))
        self._preamble, self._written = written[:start], dict(zip(values, written, strict=True))
        self._concealed_preamble = list(map(_concealed_assignment, self._preamble, values))
        concealed, secrets = parse_words(values[start:])
        references = {name: value for name, value in secrets.items() if _REFERENCE.fullmatch(value)}
        self.secrets = {name: value for name, value in secrets.items() if name not in references}
        self._known = {**self.secrets, **(stored_secrets or {})}  # Another command may have others.
        self.command = Command(_filled(concealed.argv, references), self._knob_variables())

    def has(self, command: Command, image: str = "") -> bool:
        """The order of the knobs' flags is no difference, nor is whether a secret is concealed."""
        ours, theirs = (self.engine.apply(each, self.engine.knobs_in(each)) for each in (self.command, command))
        is_same = (_filled(ours.argv, self.secrets), ours.env) == (_filled(theirs.argv, self._known), theirs.env)
        return is_same and image in ("", self.image)

    def require_writable(self, command: Command, image: str) -> None:
        """Refuses a command that would not be run as it reads, or from which the present one could not be put back."""
        old, new = set(_filled(self.command.argv, self.secrets)), set(_filled(command.argv, self._known))
        # What a shell would fill in, we write in quotes. Kubernetes fills in only $(NAME).
        unsafe = [word for word in old ^ new if "$" in word] if self._script_at else []
        unsafe += [f"${name}" for name in Command(tuple(new - old)).placeholders()]
        if unsafe := [word for word in unsafe if word not in self._known.values()]:
            raise BadInput(f"A rollout cannot add or remove {min(unsafe)} here. Make that change in the Deployment.")
        if not Launch(changed(self.container, self.change_to(command, image)), self.engine, self._known).has(command):
            raise BadInput(
                "That command cannot be written into the Deployment's container. Begin it as the present one begins "
                f"({self.command.argv[0]}), with no shell and no variable but a knob's."
            )

    def require_settable(self, names: list[str]) -> None:
        """Refuses knobs that would be written where the engine might not see them, or be overridden unseen."""
        if names and (reason := self._why_unsettable(names)):
            raise BadInput(
                f"{reason}, so {', '.join(names)} cannot be changed safely. "
                "Give the engine's program and its flags in the container's command and args."
            )
        self.engine.require_settable(self.command, names)

    def change_to(self, command: Command, image: str = "", *, reveals: bool = True) -> Object:
        words = list(_filled(command.argv, self._known if reveals else {}))
        preamble = self._preamble if reveals else self._concealed_preamble
        program, args = self.container.get("command", []), self.container.get("args", [])
        change: Object = {"name": self.container["name"]} | ({} if image in ("", self.image) else {"image": image})
        if self._script_at:
            script = " ".join([*preamble, *(self._written.get(word) or shlex.quote(word) for word in words)])
            field, place = "command", self._script_at
            if place >= len(program):
                field, place = "args", place - (len(program) or 1)
            around = [word if reveals else _concealed_assignment(word, word) for word in self.container[field]]
            change[field] = [*around[:place], script, *around[place + 1 :]]
        elif not program:
            change["args"] = words[1:]
        else:
            words = [*preamble, *words]
            same = next((place for place, word in enumerate(program) if words[place : place + 1] != [word]), None)
            split = max(len(program[:same]), 1) if args else len(words)  # With none, the image's entry point would run.
            change |= {"args": words[split:]} if args else {}
            change |= {"command": words[:split]} if words[:split] != program else {}
        removed = [{"name": name} | _DELETE for name in self.command.env.keys() - command.env.keys()]
        new = [{"name": name, "value": text} for name, text in sorted(command.env.items() - self.command.env.items())]
        return change | ({"env": removed + new} if removed or new else {}) | self._gpus_for(command)

    def _gpus_for(self, command: Command) -> Object:
        """A pod sees only the GPUs that it asks for, and is charged for them all."""
        before, after = (self.engine.in_full(each) for each in (self.command, command))
        (old, new), limit = (ranks_in(each) or 1 for each in (before, after)), gpu_limit(self.container)
        if old == new or not limit or spans_machines(after):
            return {}
        is_hidden = self._is_wrapped or self.engine.syntax.config_path(before) or has_unread_size(before)
        if limit != old and (is_hidden or not self.engine.default_is_one_gpu):  # It could not be put back.
            raise BadInput(
                f"The container has {limit} GPUs, and its arguments account for {old}, so its parallelism cannot be "
                "changed safely. Write the parallelism that it has now in its args."
            )
        return _with_gpus(self.container, new)

    def _why_unsettable(self, names: list[str]) -> str:
        argv, programs = self.command.argv, (self.engine.name, *self.engine.programs)
        naming = next((word for word in argv if any(each in word for each in programs)), "")
        if self._is_wrapped:
            return ""
        if script_place(argv) or " " in naming:
            return "The engine's command stands inside one argument of another program"
        scripts = [word for word in argv if word.endswith(".sh") or PurePath(word).name in SHELLS]
        if scripts and PurePath(naming).name not in programs and not any(word.startswith("--") for word in argv):
            return f"The container runs {scripts[-1]}, which may not pass flags on to the engine"
        variables = _variables(self.container)
        values = {name: each.get("value", "") for name, each in variables.items() if "valueFrom" not in each}
        knobs = [knob for knob in self.engine.knobs if knob.name in names]
        needs_all_flags = self._script_at and not all(knob.overrides_config for knob in knobs)  # Else ours come last.
        for word in filter(_REFERENCE.fullmatch, argv) if needs_all_flags else ():
            value = values.get(name := word.strip("$(){}"))
            if _NAMED_FOR_FLAGS.search(name) if value is None else re.search(r"(^|\s)--?[a-z]", value):
                return f"Some of the engine's flags are in {word}"
        assigned = {word.strip("\"'").partition("=")[0] for word in self._preamble}
        return next((f"The container's command sets {knob.flag} itself" for knob in knobs if knob.flag in assigned), "")

    def _knob_variables(self) -> dict[str, str]:
        """Its other variables are none of our business, and may be secret."""
        names = {knob.flag for knob in self.engine.knobs if isinstance(knob, VariableKnob)}
        variables = [each for each in self.container.get("env", []) if each["name"] in names]
        if indirect := next((each["name"] for each in variables if "valueFrom" in each), None):
            raise BadInput(f"The Deployment takes {indirect} from elsewhere, so it cannot be a knob. Give it a value.")
        return {each["name"]: each.get("value", "") for each in variables}


def _passes_arguments_on(argv: list[str], engine: Engine) -> bool:
    """As `sh -c 'exec vllm serve "$@"' NAME` does. Its script must hide no knob and no secret from us."""
    if not 0 < (place := script_place(argv)) < len(argv) - 1 or not _ENDS_IN_ARGUMENTS.search(argv[place]):
        return False
    words = [word.replace('"', "").strip("'") for word in argv[place].split()[:-1]]
    assignments = [word for word in words if re.match(r"\w+=", word)]
    hidden, secrets = parse_words([*assignments, "sh", *(word for word in words if word not in assignments)])
    knob_flags = (flag for knob in engine.knobs if not knob.is_declarable for flag in knob.flags)
    return all(map(_REFERENCE.fullmatch, secrets.values())) and not engine.in_full(hidden).has(CONFIG_FLAG, *knob_flags)


def _script_words(script: str) -> list[str]:
    script = re.sub(r"\\\r?\n", " ", script).strip()
    if SCRIPT_ARGUMENT.search(script):
        raise BadInput(
            "The container runs a shell script that reads its own arguments and does more than pass them on, so its "
            "flags cannot be changed safely. Give the engine's command in the container's command and args.",
            field="kubernetes",
        )
    bare = _REFERENCE.sub("", re.sub(_QUOTED, "_", script, flags=re.DOTALL))
    if re.search(r"""[;&|<>()`'"\\\n]|(^|\s)#""", bare):
        raise BadInput(
            "The container runs a shell script of more than one plain command, so its flags cannot be changed safely. "
            "Give the engine's command in the container's args, and move the rest to an init container.",
            field="kubernetes",
        )
    return _SHELL_WORD.findall(script)


def _concealed_assignment(written: str, unquoted: str) -> str:
    name, equals, value = unquoted.partition("=")
    is_exposed = equals and is_secret(name.upper(), value) and not _REFERENCE.fullmatch(value)
    return f"{name}=${name}" if is_exposed else written


def _with_gpus(container: Object, count: int) -> Object:
    """Kubernetes wants a request for GPUs to equal their limit."""
    parts = {part: container["resources"].get(part, {}) for part in ("limits", "requests")}
    gpus = {part: {name: str(count) for name in names if _GPU.fullmatch(name)} for part, names in parts.items()}
    return {"resources": {part: each for part, each in gpus.items() if each}}


def _variables(container: Object) -> dict[str, Object]:
    return {each["name"]: each for each in container.get("env", [])}


def _filled(argv: tuple[str, ...], values: dict[str, str]) -> tuple[str, ...]:
    return tuple(values.get(word[1:], word) if word.startswith("$") else word for word in argv)
