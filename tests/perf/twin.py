"""A twin's error on real vLLM runs, and how long a fit takes."""

import time
from dataclasses import replace
from random import Random
from statistics import median

import numpy as np

from tests.conftest import SHARED
from tests.support.real_runs import cpu_sweep, gpu_run
from tuner.twin.fit import fit_twin
from tuner.twin.replay import TwinEngine
from tuner.twin.stretch import stretch_of
from tuner.twin.twin import check

DRAWS = 10
CELLS = 5


def _latency_errors(checked):
    return {figure.label: figure.error for figure in checked.figures if figure.unit == "ms"}


def _listed(errors):
    return ", ".join(f"{label} {error:+.1%}" for label, error in errors.items())


def _gpu_runs():
    for folder in sorted((SHARED / "data/vllm-runs").iterdir()):
        run, knobs = gpu_run(folder)
        for how, each in (("no knob named", run), ("knobs named", replace(run, knobs=knobs))):
            began_s = time.process_time()
            twin = fit_twin([each])
            took_s, errors = time.process_time() - began_s, _latency_errors(twin.fitted[0])
            yield f"{run.name}, {how}", _listed(errors), "4%", max(map(abs, errors.values())) <= 0.04
            yield "  its last 40%, from a fit to the rest", _listed(_latency_errors(twin.held_out[0])), "", None
            yield "  both fits", f"{took_s:.1f} s of CPU", "2 s", took_s <= 2


def _throughput(twin, run):
    stretch = stretch_of(run, requests=len(run.records))
    return check(stretch, TwinEngine(profile=twin.profile, unnamed=twin.settings).replay(stretch)).figures[0]


def _sweep():
    cells = cpu_sweep(SHARED)
    errors = []
    for draw in range(DRAWS):
        chosen = Random(draw).sample(sorted(cells), CELLS)
        twin = fit_twin([cells[cell] for cell in chosen])
        errors.append(median(abs(_throughput(twin, run).error) for cell, run in cells.items() if cell not in chosen))
    # With no more users than places, max_num_seqs changes nothing: such cells of one column are the same work.
    twin = fit_twin(list(cells.values()))
    figures = {cell: _throughput(twin, run) for cell, run in cells.items()}
    repeats = [
        [figure.measured for (places, users), figure in figures.items() if users == column <= places]
        for column in (1, 2, 4, 8)
    ]
    noise = median(
        abs(float(np.exp(np.log(np.delete(each, place)).mean())) / value - 1)
        for each in repeats
        for place, value in enumerate(each)
    )
    yield "CPU sweep, noise: a cell's throughput from repeats of the same work", f"median error {noise:.0%}", "", None
    text = f"median error {median(errors):.0%} ({min(errors):.0%} to {max(errors):.0%} over {DRAWS} draws)"
    yield (
        f"CPU sweep: the others' throughput from {CELLS} cells",
        text,
        "15%, or the noise",
        median(errors) <= max(0.15, noise),
    )
    rows = [[run for cell, run in cells.items() if cell[0] == places] for places in sorted(dict(cells.keys()))]
    errors = [median(abs(each.figures[0].error) for each in fit_twin(row).held_out) for row in rows]
    text = f"median error {median(errors):.0%} ({min(errors):.0%} to {max(errors):.0%} over {len(rows)} starts)"
    yield "CPU sweep: a cell from others of the same server start", text, "15%", median(errors) <= 0.15
    text = f"median error {median(abs(each.error) for each in figures.values()):.0%}"
    yield "CPU sweep: every cell's throughput, from a fit to them all", text, "", None


def measure():
    if not (SHARED / "captures").is_dir():
        yield "real runs", "absent; set TAILTUNER_SHARED_DATA", "", None
        return
    yield from _gpu_runs()
    yield from _sweep()
