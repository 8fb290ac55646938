"""A password is never an argument, which other users of the machine could read."""

import getpass
import sys

from benchmarks.errors import BadInput
from console.cli.terminal import terminal

VARIABLE = "TAILTUNER_PASSWORD"


def read_password() -> str:
    given = terminal().variables().get(VARIABLE)
    if not given and terminal().is_local:
        given = _prompted() if sys.stdin.isatty() else _piped()
    if not given:
        raise BadInput(f"No password was given. Pipe one in, set {VARIABLE}, or add --no-password.")
    return given


def _piped() -> str:
    line = sys.stdin.buffer.readline().rstrip(b"\r\n")
    try:
        return line.decode("utf-8-sig")
    except UnicodeError:
        raise BadInput("The password is not UTF-8 text. Pipe it in as one line of text.") from None


def _prompted() -> str:
    try:
        if (typed := getpass.getpass("Password: ")) != getpass.getpass("Again: "):
            raise BadInput("The two passwords differ. Try again.")
    except EOFError:
        return ""
    return typed
