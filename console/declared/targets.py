"""Targets in the file."""

from typing import Any
from urllib.parse import urlsplit

from django.db import models
from msgspec.structs import replace

from benchmarks.endpoint import normalise_url
from benchmarks.engines.command import parse_command
from benchmarks.errors import BadInput
from benchmarks.launchers.settings import LauncherSettings
from console.core.secrets import Secrets
from console.declared.nodes import Fields, Node
from console.declared.sections import Secret, Section, Surroundings, save_checked, unless_usual
from console.targets.launcher_fields import LAUNCHER_NAMES
from console.targets.models import Target
from console.targets.requests import launcher_from, launcher_values
from console.targets.selectors import target_named
from console.targets.services import check_edit, check_figures, check_removal, set_access

_SECRETS = ("api_key_env", "headers_env", "launch_env", "power_url_env", "ssh_key_env", "kubeconfig_env")
_APART = ("id", "name", "url", "sealed_secrets")
_PLAIN = [each for each in Target._meta.fields if each.name not in _APART and not isinstance(each, models.JSONField)]
_FIELDS = ("url", "launch", "knobs", "declared_knobs", *_SECRETS, *LAUNCHER_NAMES, *(each.name for each in _PLAIN))
_KEPT_IF_ABSENT = ("serve_at",)  # Like the knobs, a rollout sets it.


def dump_target(target: Target) -> dict[str, Any]:
    secrets, owner = Secrets.unseal(target.sealed_secrets), ("target", target.name)
    values = {
        "url": target.url,
        "launch": str(target.spec.command or ""),
        **launcher_values(target.spec.launcher),
        "ssh_key_env": Secret.of(secrets.ssh_key, *owner, "ssh key"),
        "kubeconfig_env": Secret.of(secrets.kubeconfig, *owner, "kubeconfig"),
        "knobs": dict(sorted(target.knobs.items())),
        "declared_knobs": target.declared_knobs,
        **{each.name: getattr(target, each.name) for each in _PLAIN},
        "api_key_env": Secret.of(secrets.api_key, *owner, "api key"),
        "headers_env": {
            name: Secret.of(value, *owner, "header", name) for name, value in secrets.headers.items() if value
        },
        "launch_env": {name: Secret.of(value, *owner, name) for name, value in secrets.command.items() if value},
    }
    if target.spec.launcher.kubernetes:  # They are the Deployment's own.
        values |= {"launch": "", "knobs": {}, "launch_env": {}}
    if urlsplit(target.power_url).query or "@" in target.power_url:
        values |= {"power_url": "", "power_url_env": Secret.of(target.power_url, *owner, "power url")}
    return unless_usual(values, docker_cache=None, **{each.name: each.default for each in _PLAIN if each.has_default()})


def fill_target(target: Target, node: Node, around: Surroundings, *, base: Target) -> None:
    """A field that is left out takes its value from `base`. Nothing is saved."""
    entry = node.fields(*_FIELDS)
    power_url = target.power_url
    for each in _PLAIN:
        absent = getattr(target if each.name in _KEPT_IF_ABSENT else base, each.name)
        setattr(target, each.name, _value_for(each, entry[each.name]) if each.name in entry else absent)
    if "power_url_env" in entry:
        target.power_url = around.secret(entry["power_url_env"], stored=power_url)
    with entry.blamed(
        command="launch",
        settings="knobs",
        api_key="api_key_env",
        headers="headers_env",
        ssh_key="ssh_key_env",
        kubeconfig="kubeconfig_env",
    ):
        _fill_access(target, entry, around, base)
        check_figures(target)


def named_target(node: Node) -> Target:
    with node.blamed():
        return target_named(node.text())


def _fill_access(target: Target, entry: Fields, around: Surroundings, base: Target) -> None:
    url, launch, launcher = entry.text("url", base.url), _launch_in(entry, base), _launcher_in(entry, base)
    stored, inherited = _secrets_that_may_stay(target, entry, url), Secrets.unseal_or_empty(base.sealed_secrets)
    secrets = _secrets_in(entry, around, stored=stored, inherited=inherited)
    knobs = {name: child.text() for name, child in entry.children("knobs").items()}
    if (launch or launcher.kubernetes) and (base.pk or "knobs" not in entry):
        knobs = target.knobs | knobs
    try:
        set_access(
            target,
            url=url,
            command=launch,
            api_key=secrets.api_key,
            headers=[f"{name}: {value}" for name, value in secrets.headers.items()],
            settings=[f"{name}={value}" for name, value in knobs.items()],
            declarations=entry.texts("declared_knobs") or base.declared_knobs,
            launcher=launcher,
            ssh_key=secrets.ssh_key,
            kubeconfig=secrets.kubeconfig,
            may_set_command=True,
        )
    except BadInput as error:
        error.field = error.field or "knobs"
        raise
    if not launcher.kubernetes:
        given = inherited.command | _launch_secrets_in(entry, around, target, stored=stored)
        target.sealed_secrets = replace(Secrets.unseal(target.sealed_secrets), command=given).seal()


def _launch_in(entry: Fields, base: Target) -> str:
    launch = entry.text("launch", str(base.spec.command or ""))
    if launch.strip() and (written := parse_command(launch)[1]):
        name = min(written)
        raise entry.get("launch", entry.node).problem(
            f'It holds a secret. Write "${name}" there, and add launch_env: {{{name}: VARIABLE}}.'
        )
    return launch


def _launcher_in(entry: Fields, base: Target) -> LauncherSettings:
    names = (name for name in LAUNCHER_NAMES if name in entry)
    given = {name: entry.switch(name) if name == "ssh_direct" else entry.text(name) for name in names}
    return launcher_from(launcher_values(base.spec.launcher) | given)


def _secrets_that_may_stay(target: Target, entry: Fields, url: str) -> Secrets:
    """A server's keys do not follow a changed URL. The launcher's logins are not sent there."""
    stored, cluster = Secrets.unseal_or_empty(target.sealed_secrets), target.spec.launcher.kubernetes
    has_moved = (url and normalise_url(url)) != target.url or (
        cluster and entry.text("kubernetes_url", cluster.url) != cluster.url
    )
    return Secrets(ssh_key=stored.ssh_key, kubeconfig=stored.kubeconfig) if has_moved else stored


def _secrets_in(entry: Fields, around: Surroundings, *, stored: Secrets, inherited: Secrets) -> Secrets:
    """All but the launch command's, which are known only once it has been checked."""
    single = {
        name: around.secret(entry.get(f"{name}_env"), stored=getattr(stored, name)) or getattr(inherited, name)
        for name in ("api_key", "ssh_key", "kubeconfig")
    }
    headers = {
        name: around.secret(child, stored=stored.headers.get(name, ""))
        for name, child in entry.children("headers_env").items()
    }
    return replace(Secrets(headers=inherited.headers | headers), **single)


def _launch_secrets_in(entry: Fields, around: Surroundings, target: Target, *, stored: Secrets) -> dict[str, str]:
    given = {}
    for name, child in entry.children("launch_env").items():
        if not target.spec.command or name not in target.spec.command.placeholders():
            raise child.problem(f'The launch command has no "${name}". Add it there, or leave this out.')
        given[name] = around.secret(child, stored=stored.command.get(name, ""))
    return given


def _value_for(field: models.Field, node: Node) -> Any:
    if isinstance(field, models.BooleanField):
        return node.switch()
    if not isinstance(field, models.IntegerField | models.FloatField):
        return node.text()
    is_whole = isinstance(field, models.IntegerField)
    value = node.seconds() if field.name.endswith("_s") else node.number(whole=is_whole)
    return round(value) if is_whole else value


def _load(name: str, node: Node, around: Surroundings) -> None:
    target = Target.objects.select_for_update().filter(name=name).first() or Target(name=name)
    fill_target(target, node, around, base=Target())
    with node.fields(*_FIELDS).blamed():
        check_edit(target)
        save_checked(target)


def _remove(target: Target) -> None:
    check_removal(target)
    target.delete()


TARGETS = Section(rows=Target.objects.all, dump=dump_target, load=_load, remove=_remove)
