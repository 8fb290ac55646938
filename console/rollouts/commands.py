"""Another command or image for a target: its secrets, the knobs that stay, and what its callers rely on."""

from msgspec.structs import replace

from benchmarks.engines.catalog import VLLM
from benchmarks.engines.command import Command, parse_command
from benchmarks.engines.knobs import Knobs
from benchmarks.errors import BadInput
from benchmarks.launchers.settings import Docker, LauncherSettings, checked_launcher
from console.accounts.roles import current_actor
from console.core.secrets import Secrets
from console.jobs.launch import Launch
from console.jobs.target_spec import TargetSpec
from console.rollouts.models import Decision
from console.targets.launchers import with_config
from console.targets.models import Target
from console.targets.selectors import is_serving
from console.targets.services import check_launch

NAME_FLAG = "--served-model-name"


def typed_base(target: Target, text: str, image: str) -> tuple[Launch, dict[str, str]]:
    """With the knobs in force that a new command does not set itself, and the secrets taken out of it."""
    field = "launch" if text else "image"
    if (text or image) and not current_actor().is_admin:
        raise BadInput("Only an admin may give a command or an image. Ask one to propose it.", field=field)
    if (text or image) and not target.command:
        raise BadInput(f"{target} is attached by its URL, so only its owner can launch it otherwise.", field=field)
    if image and not (target.spec.launcher.docker or target.spec.launcher.kubernetes):
        raise BadInput(f"{target} runs in no container. Give another program's path in --launch.", field="image")
    if image:
        checked_launcher(LauncherSettings(docker=Docker(image=image)))
    if not text:
        return Launch(image=image), {}
    command, secrets = beside_its_secrets(target, *parse_command(text))
    base = with_config(target, Launch(command=command, image=image))
    own = stated_knobs(target.spec.launching(base))
    kept = {name: value for name, value in target.knobs.items() if name not in own}
    return Launch(kept, base.command, image), secrets


def beside_its_secrets(target: Target, command: Command, secrets: dict[str, str]) -> tuple[Command, dict[str, str]]:
    """A name that the target uses keeps its value, so that a rollback finds the old command's secrets as they were."""
    stored, names, new = Secrets.unseal(target.sealed_secrets).command, {}, dict[str, str]()
    taken = {*stored, *(target.spec.command.placeholders() if target.spec.command else ())}
    for name, value in secrets.items():
        own = next((each for each in (name, *stored) if stored.get(each) == value), "")
        free = name
        while free in taken | new.keys():
            free += "_2"
        names[name] = f"${own or free}"
        new |= {} if own else {free: value}
    return command.revealed({name: f"${name}" for name in command.placeholders()} | names), new


def store_secrets(target: Target, secrets: dict[str, str]) -> None:
    """Inside a transaction."""
    if secrets:
        old = Secrets.unseal(Target.objects.select_for_update().get(pk=target.pk).sealed_secrets)
        if any(old.command.get(name, value) != value for name, value in secrets.items()):
            raise BadInput(f"{target} was given another command just now. Look at it, and try again.")
        target.sealed_secrets = replace(old, command=old.command | secrets).seal()
        target.save(update_fields=["sealed_secrets"])


def forget_secrets(target: Target, command: Command | None) -> None:
    """Those of a command that will never run, unless another that ran or still may has them. Inside a transaction."""
    if names := command and command.placeholders():
        target = Target.objects.select_for_update().get(pk=target.pk)
        others = [each.change for each in target.proposals.filter(decision=Decision.OPEN)]
        others += [launch for each in target.rollout_set.exclude(bases={}) for launch in (each.before, each.after)]
        needed = [each.command.placeholders() for each in (target.spec.launch, *others) if each.command]
        old, unused = Secrets.unseal_or_empty(target.sealed_secrets), names.difference(*needed)
        if unused & old.command.keys():
            kept = {name: value for name, value in old.command.items() if name not in unused}
            target.sealed_secrets = replace(old, command=kept).seal()
            target.save(update_fields=["sealed_secrets"])


def check_base(target: Target, launch: Launch) -> None:
    """Synthetic load follows the server to another name or key, so it would not see that callers are shut out."""
    old, new = target.spec, target.spec.launching(launch)
    if launch.has_command_of(old.launch):
        return
    check_launch(target.launching(launch), Secrets.unseal(target.sealed_secrets))
    if not is_serving(target):
        return
    if (names := served_names(new)) and (lost := [name for name in served_names(old) if name not in names]):
        raise BadInput(
            f"The callers of {target} ask for the model {lost[0]!r}, and that command serves it as {names[0]!r}. "
            f"Add: {Command((NAME_FLAG, *served_names(old)))}",
            field="launch",
        )
    if changed := [what for what, value in _way_in(old).items() if value != _way_in(new)[what]]:
        raise BadInput(
            f"That command changes the {changed[0]} of {target}, which would shut its callers out. Keep it as it "
            f"stands in the present one: {old.command}",
            field="launch",
        )


def served_names(spec: TargetSpec) -> list[str]:
    """Empty where the command does not tell. The rollout then asks the two servers."""
    if not spec.command or spec.engine_name != VLLM.name:
        return []
    command = spec.engine.in_full(spec.command)
    if naming := [each for each in command.flags() if each.name == NAME_FLAG]:
        return list(naming[-1].values or [""])
    argv = command.argv
    first = argv.index("serve") + 1 if "serve" in argv else 1 if argv[0] == spec.pod_image else len(argv)
    words = [command.value_of("--model") or "", *argv[first : first + 1]]
    is_told = not spec.engine.syntax.config_path(command)
    return [word for word in words if is_told and word[:1] not in ("", "-")][:1]


def stated_knobs(spec: TargetSpec) -> Knobs:
    """The knobs that its command or its settings name. A command that lacks speculation does not name a width of 0."""
    return {name: value for name, value in (spec.own_knobs or {}).items() if value != 0 or value is False} | spec.knobs


def _way_in(spec: TargetSpec) -> dict[str, str | None]:
    """Outside a cluster, tailtuner sets the port itself."""
    command = spec.engine.in_full(spec.command_with({}))
    key = command.value_of("--api-key") or command.env.get(spec.engine.api_key_variable)
    return {"API key": key, "port": command.value_of(spec.engine.port_flag) if spec.launcher.kubernetes else None}
