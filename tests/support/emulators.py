from contextlib import contextmanager

from benchmarks.engines.catalog import VLLM
from benchmarks.engines.command import Command
from benchmarks.launchers.local import LocalLauncher

EMULATOR = "tailtuner-emulator serve demo"


@contextmanager
def running_emulator(*flags):
    with launched_emulator(*flags, live=False) as endpoint:
        yield endpoint.url


@contextmanager
def launched_emulator(*flags, live=True):
    launcher = LocalLauncher(engine=VLLM, command=Command((*EMULATOR.split(), *flags)), start_timeout_s=30)
    try:
        yield launcher.start({}, lambda: False, live=live)
    finally:
        launcher.stop()
