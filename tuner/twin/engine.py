"""A candidate for the engine that made the runs."""

from dataclasses import dataclass, replace
from typing import Any

from tuner.engine.profiles import EngineSettings, Profile
from tuner.twin.replay import replay_stretch
from tuner.twin.stretch import Stretch, Timings

COSTS = ("step_s", "sequence_s", "prefill_token_s", "cached_token_s", "draft_token_s")


@dataclass(frozen=True, kw_only=True)
class TwinEngine:
    profile: Profile
    unnamed: EngineSettings  # Stands in for the knobs that a run does not name.

    def settings_for(self, knobs: dict[str, Any]) -> EngineSettings:
        """A stand-in gives way where vLLM would refuse it beside a named knob."""
        settings = replace(self.unnamed, **knobs)
        if "max_num_batched_tokens" in knobs and "max_num_seqs" not in knobs:
            return replace(settings, max_num_seqs=min(settings.max_num_seqs, settings.max_num_batched_tokens))
        return replace(settings, max_num_batched_tokens=max(settings.max_num_batched_tokens, settings.max_num_seqs))

    def with_profile(self, **changes: Any) -> "TwinEngine":
        return replace(self, profile=replace(self.profile, **changes))

    def slowed(self, factor: float) -> "TwinEngine":
        return self.with_profile(**{name: factor * getattr(self.profile, name) for name in COSTS})

    def with_unnamed(self, **changes: Any) -> "TwinEngine":
        return replace(self, unnamed=replace(self.unnamed, **changes))

    def replay(self, stretch: Stretch) -> Timings:
        return replay_stretch(stretch, self.profile, self.settings_for(stretch.knobs))
