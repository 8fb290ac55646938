"""SLOs and workloads in the file."""

from pathlib import Path
from typing import Any

import msgspec

from benchmarks.errors import BadInput, blaming
from benchmarks.files.options import ReadOptions
from benchmarks.options import filled, options_of, to_repeat
from benchmarks.slo import Slo, parse_slo, with_units
from benchmarks.workloads.spec import FileInfo, Workload
from console.settings_file.sections import Entry, Section, Surroundings, save_checked
from console.slos.models import StoredSlo
from console.workloads.models import StoredFile, StoredWorkload
from console.workloads.services import check_already_read, check_lengths_apply, store_file, with_data

_SHAPE = options_of(Workload)


def slo_in(written: str | tuple[str, ...]) -> Slo:
    """Objectives, or the name of a stored SLO."""
    with blaming("slo"):
        return stored.slo if (stored := stored_slo_in(written)) else parse_slo(objectives_in(written))


def objectives_in(written: str | tuple[str, ...]) -> list[str]:
    lines = filter(str.strip, written.splitlines()) if isinstance(written, str) else written
    return list(map(with_units, lines))


def stored_slo_in(written: str | tuple[str, ...]) -> StoredSlo | None:
    return StoredSlo.objects.filter(name=written).first() if isinstance(written, str) else None


def dump_workload(workload: Workload) -> dict[str, Any]:
    lengths = {"prompt_tokens": workload.prompt_tokens, "output_tokens": workload.output_tokens}
    shape = lengths | to_repeat(workload)
    if not (file := workload.file):
        return shape
    unused = lengths if workload.is_trace else ("prompt_tokens",)
    return {file.kind: file.name, "sha256": file.digest} | {name: shape[name] for name in shape if name not in unused}


def workload_in(entry: Entry, around: Surroundings, *, stored: Workload | None) -> Workload:
    file = _file_in(entry, around, stored.file if stored else None)
    workload = msgspec.structs.replace(filled(Workload, entry), file=file)
    with_data(workload).check()
    check_lengths_apply(workload, entry)
    return workload


def _file_in(entry: Entry, around: Surroundings, stored: FileInfo | None) -> FileInfo | None:
    if not (kinds := [kind for kind in ("trace", "prompts") if kind in entry]):
        return None
    if len(kinds) > 1:
        raise BadInput("A workload has a trace or prompts, not both. Keep one.", field="prompts")
    kind = kinds[0]
    name, digest = Path(entry[kind]).name, entry.get("sha256", "")
    options, held = filled(ReadOptions, entry), None
    with blaming(kind):
        if around.find_file and (source := around.find_file(entry[kind])):
            return store_file(source, name=name, expect=kind, options=options)[0]
        is_same = digest == (stored and stored.digest) or not (digest or around.find_file)
        if stored and (stored.kind, stored.name) == (kind, name) and is_same:
            held = stored
        elif StoredFile.objects.filter(digest=digest).exists():
            data = with_data(Workload(file=FileInfo(name=name, kind=kind, count=0, digest=digest))).data
            if data is not None and Workload(data=data).is_trace == (kind == "trace"):
                held = FileInfo(name=name, kind=kind, count=len(data), digest=digest, has_sessions=data.has_sessions)
    remedy = "Put it beside the settings file." if around.find_file else "Upload it as a workload first, and export."
    if not held:
        raise BadInput(f"This console does not hold that file. {remedy}", field=kind)
    check_already_read(held, options, remedy=remedy)
    return held


def _load_slo(name: str, objectives: tuple[str, ...], around: Surroundings) -> None:
    stored = StoredSlo.objects.filter(name=name).first() or StoredSlo(name=name)
    if not (slo := parse_slo(objectives_in(objectives))):
        raise BadInput("It has no objective. Give one, such as e2e:p99<=2s.")
    stored.objectives = "\n".join(map(str, slo))
    save_checked(stored)


def _load_workload(name: str, entry: Entry, around: Surroundings) -> None:
    stored = StoredWorkload.objects.filter(name=name).first() or StoredWorkload(name=name)
    workload = workload_in(entry, around, stored=stored.workload)
    for field in (*_SHAPE, "file"):
        setattr(stored, field, msgspec.to_builtins(getattr(workload, field)))
    save_checked(stored)


SLOS = Section(StoredSlo.objects.all(), lambda row: list(map(str, row.slo)), _load_slo)
WORKLOADS = Section(StoredWorkload.objects.all(), lambda row: dump_workload(row.workload), _load_workload)
