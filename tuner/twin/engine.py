"""A candidate for the engine that made the runs, and how far its replays are from them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from benchmarks.errors import Stopped
from benchmarks.records import Floats
from tuner.engine.profiles import EngineSettings, Profile
from tuner.twin.checks import latencies_s
from tuner.twin.replay import replay_stretch
from tuner.twin.stretch import Stretch, Timings

_LEVELS = np.array([2, 10, 30, 50, 70, 90, 99])
_LEVEL_WEIGHTS = np.array([0.3, 0.3, 0.3, 1.0, 0.3, 0.4, 1.0])
_REQUEST_WEIGHT = 0.7  # Of all of a run's single requests together, against one percentile.
_OUTLIER = 0.1  # Errors beyond this share count less and less.
_TINY_S = 1e-6


@dataclass(frozen=True, kw_only=True)
class Engine:
    profile: Profile
    unnamed: EngineSettings  # Stands in for the knobs that a run does not name.

    def settings_for(self, knobs: dict[str, Any]) -> EngineSettings:
        """A stand-in gives way where vLLM would refuse it beside a named knob."""
        settings = replace(self.unnamed, **knobs)
        if "max_num_batched_tokens" in knobs and "max_num_seqs" not in knobs:
            return replace(settings, max_num_seqs=min(settings.max_num_seqs, settings.max_num_batched_tokens))
        return replace(settings, max_num_batched_tokens=max(settings.max_num_batched_tokens, settings.max_num_seqs))

    def with_profile(self, **changes: Any) -> "Engine":
        return replace(self, profile=replace(self.profile, **changes))

    def with_unnamed(self, **changes: Any) -> "Engine":
        return replace(self, unnamed=replace(self.unnamed, **changes))

    def replay(self, stretch: Stretch) -> Timings:
        return replay_stretch(stretch, self.profile, self.settings_for(stretch.knobs))


@dataclass(frozen=True)
class Scored:
    engine: Engine
    errors: Floats

    @property
    def loss(self) -> float:
        return float(self.errors @ self.errors)


class Judge:
    """Single requests tell the costs apart. Percentiles are what users read, and still agree where replays diverge."""

    def __init__(self, stretches: Sequence[Stretch], should_stop: Callable[[], bool]) -> None:
        self._stretches, self._should_stop = stretches, should_stop
        self._measured = [_features(stretch, stretch.measured) for stretch in stretches]

    def score(self, engine: Engine) -> Scored:
        errors = []
        for stretch, (measured, weights) in zip(self._stretches, self._measured, strict=True):
            if self._should_stop():
                raise Stopped
            apart = _features(stretch, engine.replay(stretch))[0] - measured
            errors.append(weights * apart / (1 + (apart / _OUTLIER) ** 2) ** 0.25)
        return Scored(engine, np.concatenate(errors) / np.sqrt(len(errors)))


def _features(stretch: Stretch, timings: Timings) -> tuple[Floats, Floats]:
    """Logarithms of latencies and of their percentiles, and the weight of each."""
    values, weights = [], []
    for each_s in latencies_s(stretch, timings).values():
        if count := len(each_s):
            values += [each_s, np.interp(_LEVELS * (count - 1) / 100, np.arange(count), np.sort(each_s))]
            weights += [np.full(count, _REQUEST_WEIGHT / np.sqrt(count)), _LEVEL_WEIGHTS]
    return np.log(np.concatenate(values) + _TINY_S), np.concatenate(weights)
