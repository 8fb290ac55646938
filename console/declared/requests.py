"""SLOs and workloads in the file."""

from pathlib import Path
from typing import Any, Literal, cast

import msgspec

from benchmarks.files.options import DATE_ORDERS, DECIMALS, TIME_UNITS, ReadOptions
from benchmarks.slo import Slo, parse_slo
from benchmarks.workloads.spec import APIS, FileInfo, Workload
from console.declared.nodes import Fields, Node
from console.declared.sections import Section, Surroundings, save_checked, unless_usual
from console.slos.models import StoredSlo
from console.workloads.models import StoredFile, StoredWorkload
from console.workloads.services import store_file, with_data

_READING = {"time_unit": TIME_UNITS, "date_order": DATE_ORDERS, "decimal": DECIMALS}
_SHAPE = ("prompt_tokens", "output_tokens", "shared_prefix_tokens", "api")


def slo_in(node: Node) -> Slo:
    """Objectives, or the name of a stored SLO."""
    if stored := stored_slo_in(node):
        return stored.slo
    with node.blamed():
        return parse_slo(node.texts())


def stored_slo_in(node: Node) -> StoredSlo | None:
    return StoredSlo.objects.filter(name=node.text()).first() if node.is_text else None


def dump_workload(workload: Workload) -> dict[str, Any]:
    values = {name: getattr(workload, name) for name in _SHAPE}
    shape = unless_usual(values, shared_prefix_tokens=0, api=Workload().api)
    if not (file := workload.file):
        return shape
    unused = ("prompt_tokens", "output_tokens") if workload.is_trace else ("prompt_tokens",)
    return {file.kind: file.name, "sha256": file.digest} | {name: shape[name] for name in shape if name not in unused}


def workload_in(node: Node, around: Surroundings, *, stored: Workload | None) -> Workload:
    entry, usual = node.fields(*_SHAPE, "trace", "prompts", "sha256", *_READING), Workload()
    workload = Workload(
        prompt_tokens=entry.text("prompt_tokens", usual.prompt_tokens),
        output_tokens=entry.text("output_tokens", usual.output_tokens),
        shared_prefix_tokens=entry.whole_number("shared_prefix_tokens", 0),
        api=entry.choice("api", APIS, usual.api),
        file=_file_in(entry, around, stored.file if stored else None),
    )
    with entry.blamed():
        workload.check()
    return workload


def _file_in(entry: Fields, around: Surroundings, stored: FileInfo | None) -> FileInfo | None:
    if not (kinds := [kind for kind in ("trace", "prompts") if kind in entry]):
        return None
    if len(kinds) > 1:
        raise entry["prompts"].problem("A workload has a trace or prompts, not both. Keep one.")
    kind, node = cast(Literal["trace", "prompts"], kinds[0]), entry[kinds[0]]
    name, digest = Path(node.text()).name, entry.text("sha256")
    with node.blamed():
        if around.find_file and (source := around.find_file(node.text())):
            options = ReadOptions(**{option: entry.choice(option, known) for option, known in _READING.items()})
            return store_file(source, name=name, expect=kind, options=options)[0]
        is_same = digest == (stored and stored.digest) or not (digest or around.find_file)
        if stored and (stored.kind, stored.name) == (kind, name) and is_same:
            return stored
        if StoredFile.objects.filter(digest=digest).exists():
            data = with_data(Workload(file=FileInfo(name=name, kind=kind, count=0, digest=digest)))
            if data.data is not None and Workload(data=data.data).is_trace == (kind == "trace"):
                return FileInfo(name=name, kind=kind, count=len(data.data), digest=digest)
    remedy = "Put it beside the settings file." if around.find_file else "Upload it as a workload first, and export."
    raise node.problem(f"This console does not hold that file. {remedy}")


def _load_slo(name: str, node: Node, around: Surroundings) -> None:
    stored = StoredSlo.objects.filter(name=name).first() or StoredSlo(name=name)
    with node.blamed():
        if node.is_empty or not (slo := parse_slo(node.texts())):
            raise node.problem("It has no objective. Give one, such as e2e:p99<=2s.")
        stored.objectives = "\n".join(map(str, slo))
        save_checked(stored)


def _load_workload(name: str, node: Node, around: Surroundings) -> None:
    stored = StoredWorkload.objects.filter(name=name).first() or StoredWorkload(name=name)
    workload = workload_in(node, around, stored=stored.workload)
    for field in (*_SHAPE, "file"):
        setattr(stored, field, msgspec.to_builtins(getattr(workload, field)))
    with node.blamed():
        save_checked(stored)


SLOS = Section(
    rows=StoredSlo.objects.all, dump=lambda row: list(map(str, row.slo)), load=_load_slo, remove=StoredSlo.delete
)
WORKLOADS = Section(
    rows=StoredWorkload.objects.all,
    dump=lambda row: dump_workload(row.workload),
    load=_load_workload,
    remove=StoredWorkload.delete,
)
