"""From a file's text to its sections. A remote command line uses this too, so it needs no Django."""

import re

import msgspec
import yaml

from benchmarks.errors import BadInput
from console.declared.nodes import Fields, Misplaced, Node

FILE_FORMAT = 1
# Each refers only to earlier ones.
SECTIONS = ("slos", "workloads", "targets", "gateways", "monitors", "schedules", "receivers")
MOST_CHARS = 2 * 2**20

_ODD_INDENT = re.compile(r"^[ \t\xa0]+", re.MULTILINE)
_VARIABLE = re.compile(r"\$?\{?([A-Za-z_][A-Za-z0-9_]*)\}?")


class Change(msgspec.Struct, frozen=True, kw_only=True):
    action: str  # "added", "changed" or "removed".
    section: str
    name: str
    fields: dict[str, tuple[object, object]] = {}  # From, and to. A secret's values are hidden.


def parse_file(text: str) -> Fields:
    if len(text) > MOST_CHARS:
        raise BadInput(f"The file has over {MOST_CHARS:,} characters. Split it, and load each part.")
    text = text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n").rstrip("\x1a\0")
    text = re.sub(r"\A\s*?```[a-z]*$|^```\s*\Z", "", text, flags=re.MULTILINE).replace(":\xa0", ": ")  # From pasting.
    # Tabs and no-break spaces are what editors and pasting leave. A file that works with them is left as it is.
    plain = _ODD_INDENT.sub(lambda indent: indent[0].replace("\xa0", " ").expandtabs(2), text)
    try:
        root = _compose(plain if "\n\xa0" in text or "\n \xa0" in text else text)
    except Misplaced:
        root = _compose(re.sub(r"(?<=[:-])\t+|\t+(?=#)|\t+$", " ", plain, flags=re.MULTILINE))
    fields = root.fields("format", *SECTIONS)
    if "format" in fields and fields["format"].number(whole=True) != FILE_FORMAT:
        raise fields["format"].problem(f"This tailtuner reads format {FILE_FORMAT}. Upgrade it, or correct the number.")
    return fields


def variable_in(node: Node) -> str:
    if not (match := _VARIABLE.fullmatch(node.text())):
        raise node.problem(
            "That is not a variable's name. Write one such as PROD_API_KEY, and never the secret itself."
        )
    return match[1]


def variables_named(text: str) -> set[str]:
    """The environment variables from which the file takes its secrets."""
    file, names = parse_file(text), set()
    waiting = [entry for section in SECTIONS if section != "slos" for entry in file.children(section).values()]
    for entry in waiting:
        for key, child in entry.children().items():
            if key.lower() == "overrides" and entry.path.count(".overrides") == 0:
                waiting.append(child)
            elif key.lower().endswith(("_env", "-env", " env")) and not child.is_empty:
                names |= set(map(variable_in, [child] if child.is_text else child.children().values()))
    return names


def files_named(text: str) -> set[str]:
    """The traces and prompts of its workloads, as it writes them."""
    file = parse_file(text)
    inline = (each for job in file.children("schedules").values() for each in _under(job, "workload"))
    workloads = [*file.children("workloads").values(), *(each for each in inline if not each.is_text)]
    return {each.text() for workload in workloads for each in _under(workload, "trace", "prompts")}


def _under(node: Node, *keys: str) -> list[Node]:
    return [child for key, child in node.children().items() if key.lower() in keys and not child.is_empty]


def _compose(text: str) -> Node:
    try:
        documents = [each for each in map(Node, yaml.compose_all(text, yaml.SafeLoader)) if not each.is_empty]
    except yaml.MarkedYAMLError as error:
        mark = error.context_mark if "scanning" in (error.context or "") else error.problem_mark
        raise Misplaced(
            f"This is not YAML: {error.problem}. Check the indentation, and put quotes around a value that begins "
            "with *, &, @ or %, or holds a colon before a space.",
            line=mark.line + 1 if mark else 1,
        ) from None
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise Misplaced("It holds a control character. Delete it, or save the file as plain text.", line=line) from None
    except RecursionError:
        raise BadInput("The file is nested too deeply. See `tailtuner settings export` for its shape.") from None
    if not documents:
        raise BadInput("The file is empty. Begin with the output of: tailtuner settings export")
    if len(documents) > 1:
        raise documents[1].problem("A second document begins here. Join the two, or load each as a file of its own.")
    return documents[0]
