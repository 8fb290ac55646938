"""Calls the command's `main` in a fork of a process that has the libraries imported, which saves a second each time.

The console's settings are read from the environment once, so each command needs a process of its own. Nothing of
`console` is imported before the fork: a command loads its settings, apps and modules as it does for a user.
"""

import multiprocessing
import os
import subprocess
import sys
import tempfile
from pathlib import Path

_forks = multiprocessing.get_context("forkserver")
_forks.set_forkserver_preload([__name__, "tests.support.preloaded"])


def run_forked(argv, *, env, cwd, timeout_s):
    """As `subprocess.run` does with `capture_output` and `text`."""
    with tempfile.TemporaryDirectory() as folder:
        outputs = [Path(folder, name) for name in ("stdout", "stderr")]
        process = _forks.Process(target=_call_main, args=(argv, env, cwd, outputs))
        process.start()
        try:
            process.join(timeout_s)
            if process.exitcode is None:
                raise subprocess.TimeoutExpired(argv, timeout_s)
        finally:
            process.kill()
            process.join()
        return subprocess.CompletedProcess(argv, process.exitcode, *(path.read_text() for path in outputs))


def _call_main(argv, env, cwd, outputs):
    for descriptor, path in enumerate(outputs, 1):
        with path.open("wb") as file:
            os.dup2(file.fileno(), descriptor)
    os.environ.clear()
    os.environ.update(env)
    os.chdir(cwd)
    sys.argv = argv
    from console.cli.main import main

    main()
