"""A password is never an argument, which other users of the machine could read."""

import getpass
import sys

from benchmarks.errors import BadInput
from console.cli.terminal import terminal

PASSWORD_VARIABLE = "TAILTUNER_PASSWORD"


def read_password() -> str:
    """It is never an argument, which other users of the machine could read."""
    given = terminal().variables().get(PASSWORD_VARIABLE)
    if not given and terminal().is_local:
        given = _prompted_password() if sys.stdin.isatty() else _piped_password()
    if not given:
        raise BadInput(f"No password was given. Pipe one in, set {PASSWORD_VARIABLE}, or add --no-password.")
    return given


def _piped_password() -> str:
    line = sys.stdin.buffer.readline().rstrip(b"\r\n")
    try:
        return line.decode("utf-8-sig")
    except UnicodeError:
        raise BadInput("The password is not UTF-8 text. Pipe it in as one line of text.") from None


def _prompted_password() -> str:
    try:
        if (typed := getpass.getpass("Password: ")) != getpass.getpass("Again: "):
            raise BadInput("The two passwords differ. Try again.")
    except EOFError:
        return ""
    return typed
