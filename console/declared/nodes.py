"""YAML as text that knows its line. The reader says what each value is, so `no` and `02:00` are never reinterpreted."""

import difflib
import math
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import yaml

from benchmarks.engines.knobs import Knob
from benchmarks.errors import BadInput
from benchmarks.units import parse_duration_s

_NULL, _MERGE = "tag:yaml.org,2002:null", "tag:yaml.org,2002:merge"
_CURLY_QUOTES = ("“”", "‘’", "„“")
_MOST_MERGES = 50


class Misplaced(BadInput):
    """It names its line already."""

    def __init__(self, message: str, *, line: int, path: str = "") -> None:
        super().__init__(f"Line {line}{f', {path}' if path else ''}: {message}", field=path or None)


class Node:
    def __init__(self, node: yaml.Node, path: str = "", line: int | None = None) -> None:
        self._node, self.path, self.line = node, path, line or node.start_mark.line + 1

    def problem(self, message: str) -> Misplaced:
        return Misplaced(message, line=self.line, path=self.path)

    @contextmanager
    def blamed(self) -> Iterator[None]:
        try:
            yield
        except Misplaced:
            raise
        except BadInput as error:
            raise self.problem(str(error)) from None

    @property
    def is_empty(self) -> bool:
        return self._node.tag == _NULL

    @property
    def is_text(self) -> bool:
        return isinstance(self._node, yaml.ScalarNode)

    def text(self) -> str:
        if not isinstance(self._node, yaml.ScalarNode):
            raise self.problem("It takes one value, not a list or a mapping. If that is text, put it in quotes.")
        if not self._node.tag.startswith("tag:yaml.org,2002:"):
            raise self.problem(f"The tag {self._node.tag} means nothing here. Put the value in quotes.")
        text = str(self._node.value)
        if self._node.style:
            return text
        return text[1:-1] if text[:1] + text[-1:] in _CURLY_QUOTES else text.strip("\xa0")

    def texts(self) -> list[str]:
        """A list, or one value a line."""
        if isinstance(self._node, yaml.SequenceNode):
            return [Node(each, self.path).text() for each in self._node.value]
        return [line.strip() for line in self.text().splitlines() if line.strip()]

    def number(self, *, whole: bool = False) -> float:
        try:
            value = float(self.text())
        except ValueError:
            value = math.nan
        if not math.isfinite(value) or (whole and not value.is_integer()):
            kind = "a whole number, with no separators" if whole else "a number, such as 1.5"
            raise self.problem(f"{self.text()!r} cannot be used. Give {kind}.")
        return int(value) if whole else value

    def seconds(self) -> float:
        with self.blamed():
            return parse_duration_s(self.text())

    def switch(self) -> bool:
        with self.blamed():
            return bool(Knob(name=self.path.rpartition(".")[2], kind="switch").parse(self.text()))

    def children(self) -> dict[str, "Node"]:
        """Of a mapping, by key. A list of mappings that each have a `name` will do too."""
        if self.is_empty:
            return {}
        found: dict[str, Node] = {}
        for key, value in self._own_pairs():
            name = Node(key, self.path).text().strip()
            child = Node(value, f"{self.path}.{name}".lstrip("."), key.start_mark.line + 1)
            if name in found:
                raise child.problem(f"It is given on line {found[name].line} too. Keep one of them.")
            found[name] = child
        return self._merged() | found

    def fields(self, *known: str) -> "Fields":
        found: dict[str, Node] = {}
        for key, child in self.children().items():
            if (name := "_".join(key.lower().replace("-", " ").split())) in found:
                raise child.problem(f"It is given on line {found[name].line} too. Keep one of them.")
            if name not in known and not name.startswith("x_"):  # As in compose files, x- keys hold anchors.
                raise child.problem(_unknown(name, known))
            found[name] = child
        return Fields(self, {name: child for name, child in found.items() if not child.is_empty})

    def _own_pairs(self) -> Iterator[tuple[yaml.Node, yaml.Node]]:
        if isinstance(self._node, yaml.MappingNode):
            yield from ((key, value) for key, value in self._node.value if key.tag != _MERGE)
            return
        for item in self._node.value if isinstance(self._node, yaml.SequenceNode) else [self._node]:
            pairs = item.value if isinstance(item, yaml.MappingNode) else []
            if not (name := next((value for key, value in pairs if key.value == "name"), None)):
                raise self.problem("It takes `key: value` lines, indented under it, with a space after each colon.")
            rest = [pair for pair in pairs if pair[0].value != "name"]
            yield name, yaml.MappingNode(item.tag, rest, item.start_mark, item.end_mark)

    def _merged(self) -> dict[str, "Node"]:
        """What `<<` brings in. The nearest wins."""
        found: dict[str, Node] = {}
        waiting = _sources(self._node)
        for _ in range(_MOST_MERGES):
            if not waiting:
                return found
            source = waiting.pop(0)
            for key, value in Node(source, self.path)._own_pairs():
                name = Node(key, self.path).text()
                found.setdefault(name, Node(value, f"{self.path}.{name}", key.start_mark.line + 1))
            waiting = _sources(source) + waiting
        raise self.problem("Its merges (<<) go round in a circle, or too deep. Write the values out.")


class Fields(Mapping[str, Node]):
    """The fields of one entry that have a value."""

    def __init__(self, node: Node, found: dict[str, Node]) -> None:
        self.node, self._found = node, found

    def __getitem__(self, name: str) -> Node:
        return self._found[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._found)

    def __len__(self) -> int:
        return len(self._found)

    def needed(self, name: str) -> Node:
        if name not in self:
            raise self.node.problem(f"It has no {name}. Add one.")
        return self[name]

    def text(self, name: str, default: str = "") -> str:
        return self[name].text() if name in self else default

    def texts(self, name: str) -> list[str]:
        return self[name].texts() if name in self else []

    def switch(self, name: str, default: bool = False) -> bool:
        return self[name].switch() if name in self else default

    def whole_number(self, name: str, default: int) -> int:
        return int(self[name].number(whole=True)) if name in self else default

    def choice(self, name: str, choices: Collection[str], default: str | None = None) -> Any:
        if name in self and self.text(name).lower() not in choices:
            raise self[name].problem(f"{self.text(name)!r} is not known. Use one of: {', '.join(choices)}.")
        return self.text(name).lower() or default

    def children(self, name: str) -> dict[str, Node]:
        return self[name].children() if name in self else {}

    @contextmanager
    def blamed(self, **aliases: str) -> Iterator[None]:
        """Puts a service's complaint on the line of the field that it blames."""
        try:
            yield
        except Misplaced:
            raise
        except BadInput as error:
            name = (error.field or "").partition(".")[0]
            raise self.get(aliases.get(name, name), self.node).problem(str(error)) from None


def _sources(node: yaml.Node) -> list[yaml.Node]:
    merges = [value for key, value in node.value if key.tag == _MERGE] if isinstance(node, yaml.MappingNode) else []
    return [each for merge in merges for each in (merge.value if isinstance(merge, yaml.SequenceNode) else [merge])]


def _unknown(name: str, known: Collection[str]) -> str:
    if f"{name}_env" in known:
        return f"A secret is never written here. Name the environment variable that holds it, as {name}_env."
    if near := difflib.get_close_matches(name, known, 1):
        return f"There is no such field. Did you mean {near[0]}?"
    return f"There is no such field. Check its indentation, or use one of: {', '.join(known)}."
