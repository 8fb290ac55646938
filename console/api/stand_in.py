"""The console's end of a remote user's terminal, and bodies as the options of commands."""

import io
from argparse import Namespace
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, BinaryIO

from benchmarks.errors import BadInput
from console.cli.parsing import parser
from console.cli.terminal import STANDARD_STREAM, Piece, Terminal


@dataclass
class StandIn(Terminal):
    """It has only what the caller sent, and keeps what is shown."""

    files: Mapping[str, BinaryIO] = field(default_factory=dict)
    sent_variables: Mapping[str, str] = field(default_factory=dict)
    has_screen: bool = False
    shown: list[Piece] = field(default_factory=list)

    is_local = False

    def show(self, piece: Piece) -> None:
        self.shown.append(piece)

    def source(self, name: str) -> BinaryIO:
        if name not in self.files:
            raise BadInput(f"{name} was not sent along, and the console reads none of its own files. Upload it.")
        self.files[name].seek(0)
        return self.files[name]

    def has_file(self, name: str) -> bool:
        return name in self.files

    def standard_input(self) -> BinaryIO:
        return self.files.get(STANDARD_STREAM) or io.BytesIO()

    def variables(self) -> Mapping[str, str]:
        return self.sent_variables

    def is_screen(self) -> bool:
        return self.has_screen

    def check_writable(self, name: str) -> None:
        """The client has checked."""


def options_of(command: str, values: Mapping[str, Any]) -> Namespace:
    """A body goes the way of flags, so that both have the same defaults and the same checks."""
    options = parser().parse_args(command.split())
    assert values.keys() <= vars(options).keys(), values.keys() - vars(options).keys()
    vars(options).update(values)
    return options
