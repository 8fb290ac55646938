"""Fits a twin to runs."""

from collections.abc import Callable, Sequence

from benchmarks.engines.knobs import Knobs
from tuner.twin.observed import Observed
from tuner.twin.twin import Twin


def fit_twin(
    runs: Sequence[Observed], *, given: Knobs | None = None, should_stop: Callable[[], bool] = lambda: False
) -> Twin:
    """Raises BadInput for runs that cannot be fitted, and Stopped once `should_stop` says so.

    `given` are the knobs of the question. They stand in for knobs that a run does not name, where its records agree.
    """
    raise NotImplementedError
