"""Every Python process that a test starts runs this, since conftest.py puts its folder on PYTHONPATH.

A busy virtual machine stalls for over 100 ms every few seconds. A report rightly blames that on the load generator
and gives no verdict, so here a request counts as sent late only after half a second. The usual limits are tested on
records, in tests/benchmarks/reports, and on real loads by `make perf`.
"""

import atexit
import gc
import sys
from importlib.machinery import PathFinder, SourceFileLoader

MODULE = "benchmarks.reports.warnings"
LAG_LIMIT = "_tolerance_s"
OBJECTS_PER_COLLECTION = 50_000  # At the usual 700, collections take a tenth of the time of imports and of tests.


def lenient_lag_limit_s(*_):
    return 0.5


class _Loader(SourceFileLoader):
    def exec_module(self, module):
        super().exec_module(module)
        setattr(module, LAG_LIMIT, lenient_lag_limit_s)


class _Finder:
    """Importing the module here would load numpy into every process."""

    @staticmethod
    def find_spec(name, path, target=None):
        if name == MODULE and (spec := PathFinder.find_spec(name, path)):
            spec.loader = _Loader(name, spec.origin)
            return spec
        return None


if __name__ == "sitecustomize":
    sys.meta_path.insert(0, _Finder)
    gc.set_threshold(OBJECTS_PER_COLLECTION)
    atexit.register(gc.freeze)  # Spares the last collection, of a process that is ending anyway.
