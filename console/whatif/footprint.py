"""A planned fleet's GPUs, power and carbon. The simulator has no model of power, so this scales what was metered."""

from typing import Any

from benchmarks.reports.footprint import format_figure
from console.jobs.target_spec import TargetSpec
from console.runs.models import Run
from console.whatif.question import Basis

_BUSY = 0.9  # A measured server is seldom idle for more than the rest of the time.


def fleet_gpus(basis: Basis | None, replicas: int) -> dict[str, Any] | None:
    """None unless the twin is of a target that states how many it has."""
    run = Run.objects.filter(pk__in=basis.runs[-1:] if basis else ()).for_listing().first()
    spec = run and (run.spec if run.spec.gpu_count else _spec_now(run))  # The replicas are sized on what was measured.
    if not spec or not spec.gpu_count:
        return None
    return {"count": replicas * spec.gpu_count, "per_replica": spec.gpu_count, "model": spec.gpu_model or None}


def fleet_footprint(basis: Basis | None, replicas: int) -> dict[str, Any] | None:
    """From the least to the most that one replica drew in the twin's runs. None if none of them was metered."""
    runs = Run.objects.filter(pk__in=basis.runs if basis else ()).select_related("target").for_listing()
    metered = [(run, energy) for run in runs if (energy := (run.report or {}).get("energy"))]
    if not metered:
        return None
    watts = [replicas * pick(energy["mean_watts"] for _, energy in metered) for pick in (min, max)]
    spec = _spec_now(metered[0][0])
    grid, pue = spec.grid_g_per_kwh, spec.pue or 1.0
    return {
        "watts": watts,
        "g_per_hour": None if grid is None else [each / 1000 * pue * grid for each in watts],
        "grid_g_per_kwh": grid,
        "pue": spec.pue,
        "runs": [run.pk for run, _ in metered],
        "simulated": any(run.simulated or energy.get("source") == "simulated" for run, energy in metered),
    }


def footprint_tiles(footprint: dict[str, Any] | None, utilisation: float | None) -> list[tuple[str, str, str]]:
    if not footprint:
        return [("Power and carbon", "not measured", "since they take a twin of runs that had a power meter")]
    drawn = "simulated" if footprint["simulated"] else "metered"
    idling = f"; busy {utilisation:.0%} of the time, they may draw less" if utilisation and utilisation < _BUSY else ""
    power = ("GPU power", f"{_range(footprint['watts'])} W", f"if each draws as {drawn} in the twin's runs{idling}")
    if footprint["g_per_hour"] is None:
        return [power, ("Carbon", "not known", "since the target has no grid intensity")]
    cooling = f"PUE {footprint['pue']:g}" if footprint["pue"] else "no cooling"
    inputs = f"CO2e an hour for the GPUs alone, at {footprint['grid_g_per_kwh']:g} g/kWh and {cooling}"
    return [power, ("Carbon", f"{_range(footprint['g_per_hour'])} g", inputs)]


def _spec_now(run: Run) -> TargetSpec:
    """Its hardware or grid may have been stated since the run."""
    return run.target.spec if run.target else run.spec


def _range(ends: list[float]) -> str:
    return " to ".join(dict.fromkeys(map(format_figure, ends)))
