from contextlib import contextmanager

from benchmarks.engines.catalog import VLLM
from benchmarks.engines.command import Command
from benchmarks.launchers.local import LocalLauncher

EMULATOR = "tailtuner-emulator serve demo"


@contextmanager
def running_emulator(*flags):
    launcher = LocalLauncher(engine=VLLM, command=Command((*EMULATOR.split(), *flags)), start_timeout_s=30)
    try:
        yield launcher.start({}, lambda: False).url
    finally:
        launcher.stop()
