"""The entry points, and the only name that the wheel installs. It holds the other packages in this folder.

Their names are common ones: vLLM has a `benchmarks` too. So they are importable only in a process that starts here,
and by way of `sys.path`, which a launched server does not inherit as it would PYTHONPATH.
"""

import sys
from importlib import import_module
from pathlib import Path

_PACKAGES = ("benchmarks", "tuner", "gateway", "emulator", "console")


def main() -> None:
    prefer_own_packages()
    import_module("console.cli.main").main()


def emulator_main() -> None:
    prefer_own_packages()
    import_module("emulator.main").main()


def prefer_own_packages() -> None:
    here = Path(__file__).parent
    sys.path.insert(0, str(here if (here / "console").is_dir() else here.parent))  # In a checkout they are beside it.
    for name in _PACKAGES:  # At once, because uvicorn and Celery put the working directory ahead of everything.
        import_module(name)
