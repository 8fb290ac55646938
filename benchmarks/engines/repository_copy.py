"""Runs Triton on a linked copy of its model repository, with each model.json changed. The original stays as it is."""

import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

FLAG = "--model-repository"
NGRAM = {"method": "ngram", "prompt_lookup_min": 2, "prompt_lookup_max": 4}


def change(path: Path, changes: dict) -> None:
    settings = json.loads(path.read_text())
    for key, value in changes.items():
        settings[key] = {**(settings.get(key) or NGRAM), **value} if isinstance(value, dict) else value
    path.unlink()
    path.write_text(json.dumps({key: value for key, value in settings.items() if value is not None}))


def main() -> int:
    argv = [part for word in sys.argv[1:] for part in (word.split("=", 1) if word.startswith(FLAG + "=") else [word])]
    place = argv.index(FLAG) + 1
    with tempfile.TemporaryDirectory() as folder:
        copy = Path(shutil.copytree(Path(argv[place]).absolute(), Path(folder, "models"), copy_function=os.symlink))
        if not (files := list(copy.glob("*/*/model.json"))):
            sys.exit(f"Error: {argv[place]} has no MODEL/VERSION/model.json, so its knobs cannot be set.")
        for path in files:
            change(path, json.loads(os.environ["MODEL_JSON_CHANGES"]))
        argv[place] = str(copy)
        server = subprocess.Popen(argv)
        signal.signal(signal.SIGTERM, lambda *_: server.terminate())
        return server.wait()


if __name__ == "__main__":
    sys.exit(main())
