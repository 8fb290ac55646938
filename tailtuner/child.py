"""`python -m tailtuner.child MODULE ARGUMENT...` is `python -m MODULE ARGUMENT...` with our packages importable."""

import runpy
import sys

from tailtuner import prefer_own_packages

if __name__ == "__main__":
    prefer_own_packages()
    runpy.run_module(sys.argv.pop(1), run_name="__main__", alter_sys=True)
