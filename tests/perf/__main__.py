"""`make perf`: measures each target, and exits 1 if one is missed. ARGS names the parts to run."""

import sys
from importlib import import_module

PARTS = (
    "truthfulness",
    "overhead",
    "stopping",
    "trace_loading",
    "coverage",
    "gaps",
    "agreement",
    "gpu_energy",
    "live_knobs",
    "real_tuning",
    "real_choosing",
    "quality",
    "sessions",
    "simulating",
    "factsheets",
    "gateway",
    "routing",
    "similarity",
    "scale",
    "searching",
    "study_page",
    "monitoring",
    "capacity",
    "tuning",
    "live_tuning",
    "choosing",
    "twin",
    "sweeps",
    "profiles",
    "image",
)
MARKS = {True: "✓", False: "✗", None: " "}

if unknown := set(sys.argv[1:]) - set(PARTS):
    sys.exit(f"There is no part {unknown.pop()!r}. Choose from: {', '.join(PARTS)}")
missed = 0
for part in sys.argv[1:] or PARTS:
    module = import_module(f"tests.perf.{part}")
    print(f"\n{part}: {module.__doc__.splitlines()[0]}")
    for what, measured, target, reached in module.measure():
        reached = None if reached is None else bool(reached)
        print(f"{MARKS[reached]} {what}: {measured}" + (f" (target: {target})" if target else ""), flush=True)
        missed += reached is False
sys.exit(bool(missed))
