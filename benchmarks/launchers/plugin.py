"""Brings the vLLM plug-in to a server through its environment alone: it gets no flag, and nothing is installed."""

import hashlib
import secrets
import shlex
from pathlib import Path

from benchmarks import vllm_plugin
from benchmarks.engines.base import Engine
from benchmarks.engines.catalog import VLLM
from benchmarks.engines.command import Command

PLUGIN_NAME = "tailtuner_live"

_SCRIPT_VARIABLE = "TAILTUNER_PLUGIN_SCRIPT"


def plugin_files() -> dict[str, str]:
    """What a folder on PYTHONPATH must hold, for vLLM to load the plug-in."""
    info = f"{PLUGIN_NAME}-1.dist-info"
    return {
        f"{PLUGIN_NAME}.py": Path(vllm_plugin.__file__).read_text(encoding="utf-8"),
        f"{info}/METADATA": f"Metadata-Version: 2.1\nName: {PLUGIN_NAME}\nVersion: 1\n",
        f"{info}/entry_points.txt": f"[vllm.general_plugins]\n{PLUGIN_NAME} = {PLUGIN_NAME}:register\n",
    }


def new_token() -> str:
    return secrets.token_hex(24)


def with_plugin(engine: Engine, command: Command, token: str) -> Command:
    """Any engine gets the token, since it may answer the route itself.

    A shell writes the files and then becomes the server, since only there are its own PYTHONPATH and cache known.
    """
    if not token:
        return command
    env = command.env | {vllm_plugin.TOKEN_VARIABLE: token}
    if engine.name != VLLM.name:
        return Command(command.argv, env)
    files = plugin_files()
    version = hashlib.sha256(repr(files).encode()).hexdigest()[:12]
    script = [
        f'_folder="${{VLLM_CACHE_ROOT:-${{XDG_CACHE_HOME:-$HOME/.cache}}/vllm}}/{PLUGIN_NAME}-{version}"',
        '_put() { mkdir -p "${1%/*}" && printf %s "$2" > "$1.$$" && mv -f "$1.$$" "$1"; }',
        *(f'_put "$_folder/{name}" {shlex.quote(text)}' for name, text in files.items()),
        'export PYTHONPATH="${PYTHONPATH:+$PYTHONPATH:}$_folder"',
        f'[ -z "${{VLLM_PLUGINS+set}}" ] || VLLM_PLUGINS="$VLLM_PLUGINS,{PLUGIN_NAME}"',
    ]
    shell = f'eval "${_SCRIPT_VARIABLE}"; unset {_SCRIPT_VARIABLE}; exec "$@"'
    return Command(("/bin/sh", "-c", shell, "sh", *command.argv), env | {_SCRIPT_VARIABLE: "\n".join(script)})
