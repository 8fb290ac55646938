"""A variant as a scenario, with the user's own trace or engine in place of the file's."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from dataclasses import replace as replace_fields

from msgspec.structs import replace

from benchmarks.errors import BadInput
from benchmarks.workloads.data import Trace
from benchmarks.workloads.spec import Load, Workload
from tuner.engine.profiles import EngineSettings, Profile
from tuner.experiments.figures import listed
from tuner.experiments.file import Experiment, Variant
from tuner.experiments.traffic import Traffic
from tuner.simulator.scenario import Scenario, check_context

_KEPT_WITH_A_TRACE = ("traffic.scale", "traffic.timeout_s", "traffic.clip_to_context")


@dataclass(kw_only=True)
class Overrides:
    """What takes the place of a scenario file's own traffic, engine and seed."""

    trace: Workload | None = None
    speed: float = 1.0
    profile: Profile | None = None
    settings: EngineSettings | None = None
    seed: int | None = None
    _made: dict[tuple[Traffic, int], tuple[Workload, Load]] = field(default_factory=dict, init=False)

    def __post_init__(self) -> None:
        if self.trace is not None and not isinstance(self.trace.data, Trace):
            raise BadInput("That workload has no arrival times to replay. Give a trace.", field="trace")
        if self.trace is None and self.speed != 1:
            raise BadInput("A speed applies only to a trace. Give one, or set traffic.scale.", field="speed")

    def scenario(self, variant: Variant) -> Scenario:
        design = variant.design
        key = (design.traffic, design.seed if self.seed is None else self.seed)
        if key not in self._made:  # Variants mostly share their traffic. Only the last is kept, to bound memory.
            self._made = {key: self._traffic(*key)}
        workload, load = self._made[key]
        scenario = replace(design.steady_scenario(), workload=workload, load=load)
        if self.settings is not None:  # What the variants compare still holds.
            names = [name.removeprefix("settings.") for name in variant.changed if name.startswith("settings.")]
            own = {name: getattr(design.settings, name) for name in names}
            scenario = replace(scenario, settings=replace_fields(self.settings, **own))
        scenario = replace(scenario, profile=self.profile or scenario.profile)
        scenario.check()
        remedy = "Shorten the requests, or set traffic.clip_to_context = true in the scenario."
        check_context(scenario, remedy=remedy, field="traffic.clip_to_context")
        return scenario

    def caveats(self, experiment: Experiment) -> Iterator[tuple[str, str]]:
        changed = dict.fromkeys(name for variant in experiment.variants for name in variant.changed)
        replaced = ("traffic.",) * (self.trace is not None) + ("engine.",) * (self.profile is not None)
        if lost := [name for name in changed if name.startswith(replaced) and name not in _KEPT_WITH_A_TRACE]:
            yield "replaced", f"The variants differ in {listed(lost)}, which your own input replaces in all of them."
        cohorts = {cohort.name: None for variant in experiment.variants for cohort in variant.design.traffic.cohorts}
        if self.trace is None or not isinstance(self.trace.data, Trace):
            return
        if cohorts and not self.trace.data.cohorts:
            yield (
                "cohorts_by_length",
                f"The trace has no cohorts, so its requests were shared between {listed(list(cohorts))} by the length "
                "of their replies. A priority by cohort therefore knows more than it would in real life.",
            )
        named = {name: None for variant in experiment.variants for name in variant.design.policies.priorities}
        has = self.trace.data.cohorts or cohorts
        if absent := [name for name in cohorts | named if name not in has]:
            yield "missing_cohorts", f"The trace has no cohort named {listed(absent)}. Use its names in the scenario."

    def _traffic(self, traffic: Traffic, seed: int) -> tuple[Workload, Load]:
        if self.trace is None:
            return traffic.generate(seed)
        workload, trace = self.trace, self.trace.data
        assert isinstance(trace, Trace)
        if traffic.cohorts and not trace.cohorts:
            workload = replace(workload, data=traffic.with_cohorts(trace))
        return workload, traffic.replay(seed, self.speed * traffic.scale)
