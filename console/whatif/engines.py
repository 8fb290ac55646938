"""A what-if's simulated engine, which is its basis with the question's knobs on top, and the scenario that it runs."""

from collections.abc import Callable, Iterable
from dataclasses import asdict, dataclass, replace
from typing import Any

from benchmarks.engines.base import split_assignment
from benchmarks.engines.catalog import VLLM
from benchmarks.engines.knobs import LOAD_KNOBS, Knobs, Value
from benchmarks.errors import BadInput
from benchmarks.records import Records
from benchmarks.reports.warnings import warning
from benchmarks.slo import Slo
from benchmarks.workloads.spec import FileInfo, Workload
from console.whatif.bases import measurement_of, observed_runs
from console.whatif.question import Basis, ScenarioFile, Simulation
from tuner.engine.profiles import MODELLED_KNOBS, PROFILES, EngineSettings, Profile, textbook_profile
from tuner.experiments.overrides import Overrides
from tuner.simulator.prompts import measured_trace
from tuner.simulator.scenario import Scenario
from tuner.twin.error import TwinError
from tuner.twin.twin import Twin, cautions

_NO_BUDGET = EngineSettings(max_num_batched_tokens=10**15)  # A free prompt must not wait for the next step.


@dataclass(frozen=True, kw_only=True)
class SimulatedEngine:
    basis: Basis
    profile: Profile
    settings: EngineSettings
    twin: Twin | None = None

    @property
    def knobs(self) -> Knobs:
        """Those that mean something on it."""
        knobs = asdict(self.settings)
        if self.basis.kind != "textbook":
            return knobs
        changed = (name for name in knobs if name == "max_num_seqs" or knobs[name] != getattr(_NO_BUDGET, name))
        return {name: knobs[name] for name in changed}

    @property
    def inferred(self) -> list[str]:
        """The knobs whose values were read from the records' timing, and that the question left alone."""
        twin = self.twin
        return [name for name in twin.inferred if self.knobs[name] == getattr(twin.settings, name)] if twin else []

    @property
    def has_kv_limit(self) -> bool:
        """Without one, the share of the KV cache in use means nothing."""
        return self.twin.measured.reached_kv_limit if self.twin else self.basis.kind != "textbook"

    def warnings(self, scenario: Scenario, records: Records, report: dict[str, Any]) -> list[dict[str, str]]:
        found = [warning("fit_file", " ".join(self.basis.notes))] if self.basis.notes else []
        if (file := scenario.workload.file) and not file.digest:
            played = f"the lengths and reuse of the {file.count:,} requests of {file.name}"
            found.append(warning("measured_lengths", f"Your prompts were played with {played}."))
        if self.twin:
            found += cautions(self.twin, settings=scenario.settings, records=records, report=report)
            found += TwinError(self.twin, scenario, report).warnings()
        return found


def unfitted_engine(basis: Basis, knobs: dict[str, Any]) -> SimulatedEngine:
    """For a twin, a stand-in without limits, on which a question can be checked before the fit."""
    if basis.kind == "profile":
        return SimulatedEngine(basis=basis, profile=PROFILES[basis.profile], settings=EngineSettings(**knobs))
    if basis.is_twin:
        loosest = replace(_NO_BUDGET, max_num_seqs=1)
        stand_in = replace(textbook_profile(0.01), weights_share=0)
        return SimulatedEngine(basis=basis, profile=stand_in, settings=replace(loosest, **knobs))
    if knobs.get("spec_width"):
        raise BadInput("The textbook server does not speculate. Use a profile or a twin.", field="settings.spec_width")
    profile = textbook_profile(basis.token_ms / 1000)
    return SimulatedEngine(basis=basis, profile=profile, settings=replace(_NO_BUDGET, **knobs))


def fitted_engine(basis: Basis, knobs: Knobs, should_stop: Callable[[], bool]) -> SimulatedEngine:
    from tuner.twin.fit import fit_twin  # It needs SciPy, which is slow to load.

    given: dict[str, Any] = basis.knobs | knobs
    twin = fit_twin(observed_runs(basis), given=given, should_stop=should_stop)
    return SimulatedEngine(basis=basis, profile=twin.profile, settings=replace(twin.settings, **given), twin=twin)


def scenario_for(question: Simulation, engine: SimulatedEngine, workload: Workload, slo: Slo) -> Scenario:
    common_tokens = 0
    if workload.has_real_text and (run := measurement_of(workload, engine.basis)):
        trace, common_tokens = measured_trace(run.records)
        if len(trace):
            file = FileInfo(name=run.name, kind="trace", count=len(trace), digest="")  # It is stored nowhere.
            workload = Workload(file=file, data=trace, think_time=workload.think_time * trace.has_sessions)
    return Scenario(
        profile=engine.profile,
        settings=engine.settings,
        workload=workload,
        load=question.load,
        slo=slo,
        fleet=question.fleet,
        policies=question.policies,
        common_tokens=common_tokens,
    )


def overrides_for(question: ScenarioFile, engine: SimulatedEngine | None, workload: Workload) -> Overrides:
    return Overrides(
        trace=workload if workload.file else None,
        speed=question.speed,
        seed=question.seed,
        profile=engine.profile if engine else None,
        settings=engine.settings if engine else None,
    )


def parse_knob(name: str, text: str) -> Value:
    if name in LOAD_KNOBS:
        raise BadInput(f"{name} belongs to the load, not to the engine. Give it as --{name}.")
    if name not in MODELLED_KNOBS:
        raise BadInput(
            f"The simulator does not model {name!r}. It models {', '.join(MODELLED_KNOBS)}. "
            "For any other knob, measure the server with it and fit a twin to that run."
        )
    return VLLM.knob(name).parse(text)


def parse_knobs(assignments: Iterable[str]) -> Knobs:
    pairs = (split_assignment(text, example="max_num_seqs=64") for text in assignments)
    return {name: parse_knob(name, text) for name, text in pairs}
