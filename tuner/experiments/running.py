"""Simulates each variant of an experiment."""

from collections.abc import Callable

from benchmarks.workloads.spec import Workload
from tuner.engine.profiles import EngineSettings, Profile
from tuner.experiments.file import Experiment
from tuner.experiments.findings import Findings
from tuner.simulator.result import Result
from tuner.simulator.scenario import Scenario


def check_experiment(
    experiment: Experiment,
    *,
    trace: Workload | None = None,
    speed: float = 1.0,
    profile: Profile | None = None,
    settings: EngineSettings | None = None,
    seed: int | None = None,
) -> None:
    """Raises BadInput for whatever `run_experiment` would refuse."""
    raise NotImplementedError


def run_experiment(
    experiment: Experiment,
    *,
    trace: Workload | None = None,
    speed: float = 1.0,
    profile: Profile | None = None,
    settings: EngineSettings | None = None,
    seed: int | None = None,
    on_progress: Callable[[str, float], bool] | None = None,
    on_variant: Callable[[str, Scenario, Result], None] | None = None,
) -> Findings:
    """`on_progress` gets a label and the share done, and returns True to stop."""
    raise NotImplementedError
