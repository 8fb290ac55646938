"""From YAML to checked values that know their lines. A remote command line uses this too, so it needs no Django.

The schema says what each value is, so `no` and `02:00` are never reinterpreted.
"""

import math
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import chain
from typing import Any, Literal, get_args, get_origin

import yaml

from benchmarks.engines.knobs import Knob
from benchmarks.errors import BadInput
from benchmarks.units import parse_duration_s
from console.settings_file.schema import FILE, FILE_FORMAT, FileName, Variable
from tuner.validation import Invalid, convert, is_table

_MOST_CHARS = 2 * 2**20
_MOST_MERGES = 50
_NULL, _MERGE = "tag:yaml.org,2002:null", "tag:yaml.org,2002:merge"
_CURLY_QUOTES = ("“”", "‘’", "„“")
_ODD_INDENT = re.compile(r"^[ \t\xa0]+", re.MULTILINE)
_VARIABLE = re.compile(r"\$?\{?([A-Za-z_][A-Za-z0-9_]*)\}?")


class Misplaced(BadInput):
    """It names its line already."""

    def __init__(self, message: str, *, line: int, path: str = "") -> None:
        super().__init__(f"Line {line}{f', {path}' if path else ''}: {message}", field=path or None)


class SettingsFile:
    def __init__(self, text: str) -> None:
        self.variables: set[str] = set()  # From which it takes its secrets.
        self.file_names: set[str] = set()  # Of its workloads' traces and prompts, as it writes them.
        root = _parse(text)
        self._lines = {"": _line_of(root)}
        with self.blamed(""):
            self.sections: dict[str, Any] = convert(root, FILE, read=self._read)
        self.sections.pop("format", None)

    @contextmanager
    def blamed(self, path: str) -> Iterator[None]:
        """Puts a complaint on the line of the field under `path` that it blames, or of the nearest one that exists."""
        try:
            yield
        except Misplaced:
            raise
        except BadInput as error:
            place = field = f"{path}.{error.field or ''}".strip(".")
            while place not in self._lines:
                place = re.sub(r"[.\[]?[^.\[]*$", "", place, count=1)
            if isinstance(error, Invalid):
                raise Misplaced(f"It {error.problem}", line=self._lines[place], path=field) from None
            raise Misplaced(str(error), line=self._lines[place], path=place) from None

    def _read(self, node: Any, kinds: list[Any], path: str) -> Any:
        if not isinstance(node, yaml.Node):
            return node
        mapping = next((each for each in kinds if is_table(each) or get_origin(each) is dict), None)
        scalar = next((each for each in kinds if each is not mapping and get_origin(each) is not tuple), None)
        with self.blamed(path):
            if mapping and not (scalar and isinstance(node, yaml.ScalarNode)):
                return self._fields(node, mapping, path) if is_table(mapping) else self._children(node, path)
            if not isinstance(node, yaml.ScalarNode):
                return list(node.value) if isinstance(node, yaml.SequenceNode) else {}
            if not scalar:
                return [line.strip() for line in _text_of(node).splitlines() if line.strip() and node.tag != _NULL]
            return self._scalar(_text_of(node), scalar, path)

    def _scalar(self, text: str, kind: Any, path: str) -> Any:
        """Text that is not of that kind stays text, which the validator then refuses."""
        if kind is Variable:
            if not (match := _VARIABLE.fullmatch(text)):
                raise BadInput(
                    "That is not a variable's name. Write one such as PROD_API_KEY, and never the secret itself."
                )
            self.variables.add(text := match[1])
        elif kind is FileName:
            self.file_names.add(text)
        elif kind is bool:
            return Knob(name=path.rpartition(".")[2], kind="switch").parse(text)
        elif kind is float and path.endswith("_s"):
            return parse_duration_s(text)
        elif kind in (int, float):
            with suppress(ValueError):
                if math.isfinite(number := float(text)):
                    return int(number) if kind is int and number.is_integer() else number
        elif get_origin(kind) is Literal and text.lower() in get_args(kind):
            return text.lower()
        return text

    def _fields(self, node: yaml.Node, table: Any, path: str) -> dict[str, yaml.Node]:
        """Those that have a value. As in compose files, x- keys hold anchors."""
        known, fields = table.__annotations__, self._children(node, path, are_fields=True)
        given = fields.get("format") if table is FILE else None
        if given and self._read(given, [int], "format") not in (FILE_FORMAT, ""):
            raise BadInput(
                f"This tailtuner reads format {FILE_FORMAT}. Upgrade it, or correct the number.", field="format"
            )
        if name := next((name for name in fields if name not in known and f"{name}_env" in known), None):
            remedy = f"Name the environment variable that holds it, as {name}_env."
            raise BadInput(f"A secret is never written here. {remedy}", field=name)
        used = {name: child for name, child in fields.items() if not name.startswith("x_")}
        return {name: child for name, child in used.items() if child.tag != _NULL or name not in known}

    def _children(self, node: yaml.Node, path: str, *, are_fields: bool = False) -> dict[str, yaml.Node]:
        """By key. Its own come before what `<<` brings in, of which the nearest wins."""
        found: dict[str, yaml.Node] = {}
        for source in [] if node.tag == _NULL else _with_merged(node):
            lines: dict[str, int] = {}
            for key, value in _pairs_of(source):
                name = _text_of(key).strip()
                name = "_".join(name.lower().replace("-", " ").split()) if are_fields else name
                child = f"{path}.{name}".lstrip(".")
                if name in lines:
                    problem = f"It is given on line {lines[name]} too. Keep one of them."
                    raise Misplaced(problem, line=_line_of(key), path=child)
                lines[name] = _line_of(key)
                if name not in found:
                    found[name], self._lines[child] = value, lines[name]
        return found


def _line_of(node: yaml.Node) -> int:
    return int(node.start_mark.line) + 1


def _text_of(node: yaml.Node) -> str:
    if not isinstance(node, yaml.ScalarNode):
        raise BadInput("A key is one value, not a list or a mapping. If that is text, put it in quotes.")
    if not node.tag.startswith("tag:yaml.org,2002:"):
        raise BadInput(f"The tag {node.tag} means nothing here. Put the value in quotes.")
    text = str(node.value)
    if node.style:
        return text
    return text[1:-1] if text[:1] + text[-1:] in _CURLY_QUOTES else text.strip("\xa0")


def _pairs_of(node: yaml.Node) -> Iterator[tuple[yaml.Node, yaml.Node]]:
    """Of a mapping. A list of mappings that each have a `name` will do too."""
    if isinstance(node, yaml.MappingNode):
        yield from ((key, value) for key, value in node.value if key.tag != _MERGE)
        return
    for item in node.value if isinstance(node, yaml.SequenceNode) else [node]:
        pairs = item.value if isinstance(item, yaml.MappingNode) else []
        if not (name := next((value for key, value in pairs if key.value == "name"), None)):
            raise BadInput("It takes `key: value` lines, indented under it, with a space after each colon.")
        rest = [pair for pair in pairs if pair[0].value != "name"]
        yield name, yaml.MappingNode(item.tag, rest, item.start_mark, item.end_mark)


def _with_merged(node: yaml.Node) -> Iterator[yaml.Node]:
    waiting = [node]
    for _ in range(_MOST_MERGES):
        if not waiting:
            return
        yield (source := waiting.pop(0))
        pairs = source.value if isinstance(source, yaml.MappingNode) else []
        merges = (value for key, value in pairs if key.tag == _MERGE)
        waiting[:0] = chain(*(each.value if isinstance(each, yaml.SequenceNode) else [each] for each in merges))
    raise BadInput("Its merges (<<) go round in a circle, or too deep. Write the values out.")


def _parse(text: str) -> yaml.Node:
    if len(text) > _MOST_CHARS:
        raise BadInput(f"The file has over {_MOST_CHARS:,} characters. Split it, and load each part.")
    text = text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n").rstrip("\x1a\0")
    text = re.sub(r"\A\s*?```[a-z]*$|^```\s*\Z", "", text, flags=re.MULTILINE).replace(":\xa0", ": ")  # From pasting.
    # Tabs and no-break spaces are what editors and pasting leave. A file that works with them is left as it is.
    plain = _ODD_INDENT.sub(lambda indent: indent[0].replace("\xa0", " ").expandtabs(2), text)
    try:
        return _compose(plain if "\n\xa0" in text or "\n \xa0" in text else text)
    except Misplaced:
        return _compose(re.sub(r"(?<=[:-])\t+|\t+(?=#)|\t+$", " ", plain, flags=re.MULTILINE))


def _compose(text: str) -> yaml.Node:
    try:
        documents = [each for each in yaml.compose_all(text, yaml.SafeLoader) if each.tag != _NULL]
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
        raise Misplaced(
            "A second document begins here. Join the two, or load each as a file of its own.",
            line=_line_of(documents[1]),
        )
    return documents[0]
