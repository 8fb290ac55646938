"""`tailtuner plugin`, for a server that tailtuner does not launch."""

from argparse import Namespace
from pathlib import Path

from benchmarks.errors import BadInput
from benchmarks.launchers.plugin import plugin_files
from console.cli import output


def write(options: Namespace) -> None:
    folder = Path(options.folder).absolute()
    try:
        for name, text in plugin_files().items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_text(text, encoding="utf-8")
    except OSError as error:
        raise BadInput(f"Cannot write in {folder}: {error.strerror}. Name a folder that you may write in.") from None
    output.say(f"Wrote the plug-in. Start vLLM with {folder} on its PYTHONPATH, and a secret in TAILTUNER_LIVE_TOKEN.")
