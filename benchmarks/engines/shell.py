"""Reads a command that was written for a shell. What only a shell could carry out is refused."""

import re
import shlex
from collections.abc import Sequence
from itertools import takewhile
from pathlib import PurePath

from benchmarks.errors import BadInput

SHELLS = ("sh", "bash", "ash", "dash", "ksh", "zsh")
SCRIPT_ARGUMENT = re.compile(r"\$\{?[@*\d]")

# A backslash continues the line even with spaces after it, or when pasting has lost the line's end.
_CONTINUATION = r"\\[ \t]*(?:\r?\n|\Z)|\\\s+(?=--|#)"
_PIECE = re.compile(
    rf"""(?P<gap>\s+|{_CONTINUATION}|(?<!\S)\\\s|(?<!\S)\#.*)"""
    rf"""|(?P<word>(?:(?!{_CONTINUATION})\\.|'[^']*'|"(?:[^"\\]|\\[\s\S])*"|[^\s'"\\])+)"""
    r"|(?P<open_quote>.)"
)
_QUOTED = re.compile(r"""\\.|'[^']*'|"(?P<expanded>(?:[^"\\]|\\.)*)\"""", re.DOTALL)
_OPERATOR = re.compile(r"\d?[|&;<>]+\d?|[()]")
_EXPANSION = re.compile(r"\$\{[^}]*\}?|\$[A-Za-z_]\w*|\$[('\d@]|`")
_VARIABLE = re.compile(r"(?P<lead>[\w.-]+=)?\$(?P<brace>\{)?(?P<name>[A-Z_][A-Z0-9_]*)(?(brace)\})")
_ASSIGNMENT = re.compile(r"\w+=")
_HOME = re.compile(r"""^((?:[\w.-]+=)?"?)\$(?:HOME|\{HOME\})(?="?/)""")

_WRAPPERS = {"sudo", "doas", "nohup", "env", "exec", "time", "timeout", "nice", "taskset", "numactl", "stdbuf"}
_REMEDIES = {
    ("docker", "podman", "nerdctl", "docker-compose"): "Give the image with --docker IMAGE, and as the command only "
    "what runs inside it, such as: vllm serve MODEL.",
    ("ssh",): "Give the machine with --ssh USER@HOST, and as the command only what runs there.",
    ("kubectl", "oc", "helm"): "Give the Deployment with --kubernetes NAMESPACE/NAME in place of a command.",
    ("setsid", "tmux", "screen", "systemctl", "systemd-run", "sbatch"): "Give the server's own command. To keep it "
    "running, roll it out.",
}
# With these, the server takes our flags, listens where they say, and gets our signals.
_STAYS_IN_REACH = re.compile(r"(docker|podman|nerdctl) .*--net(work)?[= ]host\b|systemd-run .*--scope")
_DETACHES = re.compile(r" (-[it]*d[it]*|--detach) ")
_SHELL_OPTION_WITH_VALUE = re.compile(r"[-+][a-zA-Z]*[oO]|--(rcfile|init-file)")


def shell_words(text: str) -> list[str]:
    """Nothing is filled in here: a variable becomes $NAME and the home folder ~/, which the launcher fills in."""
    pieces = list(_PIECE.finditer(text))
    if any(piece["open_quote"] for piece in pieces):
        raise BadInput("The command cannot be read: no closing quotation. Check its quotes.", field="command")
    written = [re.sub(r"\\[ \t]*\r?\n", " ", piece["word"]) for piece in pieces if piece["word"]]
    require_own_process(["".join(shlex.split(word)) for word in written])  # Its remedy outdates any other.
    program_at = len(list(takewhile(lambda word: word == "env" or _ASSIGNMENT.match(word), written)))
    return [part for place, word in enumerate(written) for part in _unquoted(word, sets_variable=place < program_at)]


def require_own_process(argv: Sequence[str]) -> None:
    """The launcher adds flags to the command, waits at the port that they name, and ends the process."""
    words = [word for word in argv if not _ASSIGNMENT.match(word)]
    names = [PurePath(word).name for word in takewhile(lambda word: word != "serve", words)]
    if _STAYS_IN_REACH.search(line := " ".join(words)) and not _DETACHES.search(line):
        names = []
    for name in names if _WRAPPERS.intersection(names[:1]) else names[:1]:
        if remedy := next((text for programs, text in _REMEDIES.items() if name in programs), None):
            raise BadInput(f"tailtuner cannot reach or stop a server that {name} starts. {remedy}", field="command")
    if (place := script_place(words)) and not SCRIPT_ARGUMENT.search(words[place]):
        raise BadInput(
            "A shell's -c would keep tailtuner's flags from the server. Give the server's own command, or a script "
            'that passes "$@" on.',
            field="command",
        )


def script_place(argv: Sequence[str]) -> int:
    """Of the script that a shell is given with -c, after any wrappers and options. 0 if there is none."""
    shell = next((place for place, word in enumerate(argv) if PurePath(word).name in SHELLS), len(argv))
    has_script = False
    for place in range(shell + 1, len(argv)):
        if not argv[place].startswith(("-", "+")) and not _SHELL_OPTION_WITH_VALUE.fullmatch(argv[place - 1]):
            return place if has_script else 0
        has_script |= bool(re.fullmatch(r"-[a-zA-Z]*c[a-zA-Z]*", argv[place]))
    return 0


def _unquoted(word: str, *, sets_variable: bool) -> list[str]:
    word = _HOME.sub(r"\1~", word)
    if operator := _OPERATOR.search(_QUOTED.sub("_", word)) or re.search("\0", word):
        raise BadInput(
            f"The command holds {operator[0]!r}, but it is not run by a shell. Give one program with its arguments: "
            "tailtuner runs it in the background and keeps its log. Put the rest in a script, or quote it if it is "
            "part of a value.",
            field="command",
        )
    (value,) = shlex.split(_QUOTED.sub(_without_escaped_dollars, word))
    # Quotes become a character that ends a name, so that only what a shell would fill in is found.
    live = _QUOTED.sub(lambda quoted: re.sub(r"\\.|'", " ", f" {quoted['expanded'] or ''} "), word.replace("$'", "$('"))
    if not _EXPANSION.search(live):
        return [value]
    variable = _VARIABLE.fullmatch(value)
    if not variable or (variable["lead"] and not (sets_variable or value.startswith("-"))):
        # The word is not shown, since it may be a secret with a $ in it.
        where = f"after {value.partition('=')[0]}= " if re.match(r"[\w.-]+=", value) else ""
        raise BadInput(
            f"The command holds a $ or ` {where}that only a shell could fill in. tailtuner fills in a variable in "
            "capitals that is a whole value, such as $MODEL. Write the value out, in single quotes if it holds a $.",
            field="command",
        )
    lead, placeholder = variable["lead"] or "", f"${variable['name']}"
    return [lead.removesuffix("="), placeholder] if lead.startswith("-") else [lead + placeholder]


def _without_escaped_dollars(quoted: re.Match[str]) -> str:
    """Between double quotes, shlex would keep the backslash that a shell drops."""
    return re.sub(r"\\([$`])|(\\.)", r"\1\2", quoted[0]) if quoted["expanded"] else quoted[0]
