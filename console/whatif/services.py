"""Asking a what-if: the one way in, from the page and from the command line."""

import msgspec

from benchmarks.engines.knobs import Knobs
from benchmarks.errors import BadInput
from benchmarks.slo import Slo
from benchmarks.workloads.spec import Workload
from console.jobs.services import submit
from console.runs.services import load_job_fields
from console.targets.models import Target
from console.whatif.engines import SimulatedEngine, overrides_for, scenario_for, unfitted_engine
from console.whatif.models import WhatIf
from console.whatif.question import Basis, Capacity, Question, ScenarioFile
from console.workloads.services import with_data
from tuner.capacity.planner import check_plan
from tuner.experiments.file import parse_experiment
from tuner.simulator.scenario import check_context


def ask(
    question: Question,
    *,
    basis: Basis | None,
    knobs: Knobs,
    workload: Workload,
    slo: Slo = (),
    created_by: str,
    inline: bool = False,
) -> WhatIf:
    """Refuses at once whatever can be told without fitting a twin."""
    engine = unfitted_engine(basis, knobs) if basis else None
    title = _checked_title(question, engine, knobs, with_data(workload), slo)
    engine_name = basis.label if basis else "the scenario's own engine"
    what_if = WhatIf(
        **load_job_fields(Target(name=engine_name), slo, workload) | {"simulated": True},
        title=title[:300],
        question_snapshot=msgspec.to_builtins(question),
        basis_snapshot=basis and msgspec.to_builtins(msgspec.structs.replace(basis, file=b"")),
        fit_file=basis.file if basis else b"",
        knobs=knobs,
        created_by=created_by,
        inline=inline,
    )
    submit(what_if)
    return what_if


def _checked_title(
    question: Question, engine: SimulatedEngine | None, knobs: Knobs, workload: Workload, slo: Slo
) -> str:
    if isinstance(question, ScenarioFile):
        from tuner.experiments.runner import check_experiment  # It needs Optuna, which is slow to load.

        if knobs and not engine:
            raise BadInput("A scenario sets its own engine's knobs. Edit the file, or give another engine as well.")
        experiment = parse_experiment(question.text)
        check_experiment(experiment, overrides_for(question, engine, workload))
        return experiment.title
    if not engine:
        raise BadInput(
            "No engine was given. Give --fit FILE, --run RUN, --target NAME, --profile NAME or --token-ms MS."
        )
    scenario = scenario_for(question, engine, workload, slo)
    if isinstance(question, Capacity):
        check_plan(scenario, price_per_replica_hour=question.price_per_hour)
        return f"The fewest replicas for {question.load.describe()}"
    scenario.check()
    check_context(scenario)
    replicas = question.fleet.replicas
    return f"{replicas:,} replica{'s' * (replicas > 1)} under {question.load.describe()}"
