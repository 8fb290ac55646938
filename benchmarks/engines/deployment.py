"""A launch command in the forms that people deploy. Strings are written as JSON, which YAML reads unchanged."""

import json
import re
from pathlib import PurePath

from benchmarks.engines.base import Engine
from benchmarks.engines.catalog import VLLM
from benchmarks.engines.command import Command
from benchmarks.engines.knobs import FlagKnob, Knobs, SpeculationKnob, Value
from benchmarks.engines.model_json import CHANGES_VARIABLE
from benchmarks.engines.stacks import SECRET, kserve, pods_variables, production_stack
from benchmarks.engines.syntax import CONFIG_FLAG


def deployment_forms(command: Command, engine_name: str = "vllm") -> dict[str, str]:
    """Only the command itself when it does not say `serve`, since a wrapper's arguments are not vLLM's."""
    forms = {"command": str(command)}
    if changes := command.env.get(CHANGES_VARIABLE):
        bare = Command(command.argv, {name: value for name, value in command.env.items() if name != CHANGES_VARIABLE})
        return {"command": f"# First set these in the model's model.json: {changes}\n{bare}"}
    if engine_name != "vllm" or "serve" not in command.argv[1:]:
        return forms
    command = VLLM.in_full(command)
    serve_at = command.argv.index("serve", 1)
    program, arguments = PurePath(command.argv[serve_at - 1]).name, Command(command.argv[serve_at + 1 :], command.env)
    return forms | {
        "vllm_config": _config_file(arguments),
        "kubernetes": _kubernetes(program, arguments),
        "compose": _compose(program, arguments),
    }


def stack_forms(engine: Engine, command: Command | None, knobs: Knobs, *, pod_image: str = "") -> dict[str, str]:
    """The whole of the command, where all its arguments are known and are vLLM's. Otherwise only the knobs."""
    argv = (full := engine.in_full(command or Command(()))).argv
    start = argv.index("serve", 1) + 1 if "serve" in argv[1:] else argv[:1] == (pod_image,) and "vllm" in pod_image
    if is_whole := bool(start) and not engine.syntax.config_path(full):
        arguments, notes = Command(argv[start:], full.env), []
    else:
        unseen = [knob for knob in engine.knobs if knob.name in knobs and not knob.overrides_config]
        notes = [f"# Also give it: {stock_flag(knob, knobs[knob.name])}" for knob in unseen]
        arguments = engine.apply(Command(()), {name: knobs[name] for name in knobs if engine.knob(name) not in unseen})
    if secrets := arguments.placeholders():
        notes.append(f"# The Secret {SECRET} must hold {', '.join(sorted(secrets))}.")
    env = {name: _in_pod(text, secrets, bool(pod_image)) for name, text in pods_variables(arguments).items()}
    arguments = Command(tuple(_in_pod(word, secrets, bool(pod_image)) for word in arguments.argv), env)
    forms = {
        "production_stack": production_stack(
            arguments, is_whole=is_whole, entry={"envFromSecret": secrets and {"name": SECRET}}
        ),
        "kserve": kserve(arguments, is_whole=is_whole, takes_secrets=bool(secrets)),
    }
    return {name: "\n".join([*notes, text]) for name, text in forms.items()}


def stock_flag(knob: FlagKnob, value: Value) -> str:
    """For a command that we cannot see, so a drafter's other settings are left to its owner."""
    if isinstance(knob, SpeculationKnob):
        return f"""{knob.flag} '{{..., "{knob.key}": {json.dumps(value)}}}'""" if value else f"(no {knob.flag})"
    return str(knob.write(Command(()), value))


def _config_file(arguments: Command) -> str:
    heading = "# vllm serve --config THIS_FILE.yaml"
    if unread := VLLM.syntax.config_path(arguments):
        heading = f"# Not a whole file: set these in {unread}, and keep its other settings."
        arguments = arguments.without(CONFIG_FLAG)
    argv = arguments.argv
    by_flag: dict[str, str] = {}  # The last of a flag counts.
    if argv and _is_filled_in(argv[0]):
        by_flag["--model"] = f"# Also pass, right after serve: {Command(argv[:1])}"
    elif argv and not argv[0].startswith("-"):
        by_flag["--model"] = f"model: {json.dumps(argv[0])}"
    for flag in arguments.flags():
        name, values = flag.name, flag.values
        adds_up = name.endswith("+") or not name.startswith("--")  # Of an unknown short flag, nothing is sure.
        if adds_up or any(map(_is_filled_in, values)):
            line = f"# Also pass: {Command(flag.words)}"
        else:
            written = json.dumps(values) if len(values) > 1 else _scalar(values[0]) if values else "true"
            line = f"{name.removeprefix('--')}: {written}"
        by_flag[line if adds_up else flag.setting] = line
    lines = [heading, *by_flag.values()]
    if arguments.env:
        lines.append(f"# Also set: {Command((), arguments.env)}")
    return "\n".join(lines)


def _is_filled_in(word: str) -> bool:
    """By a shell or by the launcher, and not in a file."""
    return word.startswith("~/") or bool(Command((word,)).placeholders())


def _scalar(text: str) -> str:
    return text if re.fullmatch(r"(0|[1-9]\d*)(\.\d*[1-9])?", text) else json.dumps(text)


def _in_pod(word: str, secrets: set[str], is_from_a_pod: bool = False) -> str:
    """Kubernetes fills in $(NAME), which is meant only where a pod's own arguments had it."""
    if word[:1] == "$" and word[1:] in secrets:
        return f"$({word[1:]})"
    return word if is_from_a_pod else word.replace("$(", "$$(")


def _kubernetes(program: str, arguments: Command) -> str:
    secrets, plain = arguments.placeholders(), pods_variables(arguments)
    lines = [f"command: {json.dumps([program, 'serve'])}", "args:"]
    lines += [f"  - {json.dumps(_in_pod(word, secrets))}" for word in arguments.argv]
    if plain or secrets:
        lines.append("env:")
    for name in sorted(secrets):
        lines += [f"  - name: {name}", f"    valueFrom: {{secretKeyRef: {{name: {SECRET}, key: {name}}}}}"]
    for name, value in plain.items():
        lines += [f"  - name: {name}", f"    value: {json.dumps(_in_pod(value, secrets))}"]
    return "\n".join(lines)


def _compose(program: str, arguments: Command) -> str:
    def expanded(word: str) -> str:
        return json.dumps(f"${{{word[1:]}}}" if word[1:] in secrets and word[0] == "$" else word.replace("$", "$$"))

    secrets = arguments.placeholders()
    lines = [f"entrypoint: {json.dumps([program, 'serve'])}", "command:"]
    lines += [f"  - {expanded(word)}" for word in arguments.argv]
    if arguments.env:
        lines += ["environment:", *(f"  {name}: {expanded(value)}" for name, value in arguments.env.items())]
    return "\n".join(lines)
