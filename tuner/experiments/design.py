"""The parts of a scenario file that describe one simulation, and that a variant may change."""

import msgspec

from benchmarks.errors import BadInput
from benchmarks.options import Options, check_options, check_ranges, option
from benchmarks.slo import Slo, parse_slo, with_units
from tuner.engine.profiles import NO_KV_LIMIT, PROFILES, EngineSettings, Profile, textbook_profile
from tuner.experiments.traffic import Traffic
from tuner.policies.settings import Policies
from tuner.simulator.fleet import Fleet
from tuner.simulator.scenario import Scenario
from tuner.validation import Invalid, suggest, within

_MOST_MS = 60_000
_SETTINGS_RANGES = {
    "max_num_seqs": (1, 100_000),
    "max_num_batched_tokens": (1, 10**7),
    "spec_width": (0, 64),
    "gpu_memory_utilization": (0.01, 1),
}
_MAX_SLOS = 8


class EngineSpec(Options, frozen=True, kw_only=True):
    """One of: a profile by name, the textbook server, or step times."""

    profile: str | None = None
    token_ms: float | None = option(range=(0.001, _MOST_MS))
    step_ms: float | None = option(range=(0.001, _MOST_MS))
    sequence_ms: float = option(0.0, range=(0, _MOST_MS))
    bend: float = option(1.0, range=(0.1, 2))
    prefill_token_ms: float = option(0.0, range=(0, _MOST_MS))
    cached_token_ms: float = option(0.0, range=(0, _MOST_MS))
    draft_token_ms: float = option(0.0, range=(0, _MOST_MS))
    acceptance: float = option(0.0, range=(0, 1))
    kv_tokens: int = option(NO_KV_LIMIT, range=(16, NO_KV_LIMIT))
    context_tokens: int | None = option(range=(2, 10**7))  # None: whatever the KV cache holds.

    def check(self) -> None:
        check_options(self, prefix="engine.")
        if [self.profile, self.token_ms, self.step_ms].count(None) != 2:
            raise BadInput("engine needs exactly one of profile, token_ms and step_ms. Give one.", field="engine")
        if self.step_ms is None and self != EngineSpec(profile=self.profile, token_ms=self.token_ms):
            raise BadInput("engine takes other fields only with step_ms. Give that, or drop them.", field="engine")
        if self.profile is not None and self.profile not in PROFILES:
            raise Invalid("engine.profile", f"names no profile. {suggest(self.profile, PROFILES)}")

    def as_profile(self) -> Profile:
        if self.profile is not None:
            return PROFILES[self.profile]
        if self.token_ms is not None:
            return textbook_profile(self.token_ms / 1000)
        costs = ("step", "sequence", "prefill_token", "cached_token", "draft_token")
        return Profile(
            **{f"{name}_s": getattr(self, f"{name}_ms") / 1000 for name in costs},
            bend=self.bend,
            acceptance=self.acceptance,
            kv_tokens=self.kv_tokens,
            # Half, so that rounding, or a lower gpu_memory_utilization, leaves room for one request.
            context_tokens=self.context_tokens or min(self.kv_tokens // 2, 10**7),
        )


class Design(msgspec.Struct, frozen=True, kw_only=True):
    engine: EngineSpec
    traffic: Traffic
    settings: EngineSettings = EngineSettings()
    slo: str | tuple[str, ...] | dict[str, str] = ()  # Named ones are judged side by side, and the first rules.
    fleet: Fleet = Fleet()
    policies: Policies = Policies()
    fan_out: int = 1
    seed: int = 0

    @property
    def named_slos(self) -> dict[str, Slo]:
        named = self.slo if isinstance(self.slo, dict) else {}
        return {name: parse_slo([with_units(text)]) for name, text in named.items()}

    @property
    def main_slo(self) -> Slo:
        if isinstance(self.slo, dict):
            return next(iter(self.named_slos.values()), ())
        return parse_slo(map(with_units, [self.slo] if isinstance(self.slo, str) else self.slo))

    def steady_scenario(self) -> Scenario:
        """Without the traffic's bursts and cohorts, which take time to generate."""
        workload, load = self.traffic.steady(self.seed)
        return Scenario(
            profile=self.engine.as_profile(),
            settings=self.settings,
            workload=workload,
            load=load,
            slo=self.main_slo,
            fleet=self.fleet,
            policies=self.policies,
            fan_out=self.fan_out,
        )

    def check(self) -> None:
        check_ranges(self, {"seed": (0, 2**53)})
        check_ranges(self.settings, _SETTINGS_RANGES, prefix="settings.")
        self.engine.check()
        self.traffic.check()
        with within("slo"):
            named, _ = self.named_slos, self.main_slo
        if len(named) > _MAX_SLOS or not all(named.values()):
            raise BadInput(f"slo takes up to {_MAX_SLOS} names. Give each at least one objective.", field="slo")
        with within("settings"):
            self.settings.check(self.engine.as_profile())
        self.steady_scenario().check()
        cohorts = [cohort.name for cohort in self.traffic.cohorts]
        for name in self.policies.priorities if cohorts else ():
            if name not in cohorts:
                raise Invalid(f"policies.priorities.{name}", f"names no cohort. {suggest(name, cohorts)}")
