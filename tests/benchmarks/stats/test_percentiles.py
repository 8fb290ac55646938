import numpy as np
import pytest

from benchmarks.stats.quantiles import percentiles

COUNT = 50_000
RNG = np.random.default_rng(0)
SERIES = {
    "random": RNG.lognormal(size=COUNT),
    "falling": np.linspace(9, 1, COUNT),
    "few values": RNG.integers(1, 4, COUNT),
    "in step with the sample": np.where(np.arange(COUNT) % 37, RNG.random(COUNT), 100 + RNG.random(COUNT)),
    "short": RNG.lognormal(size=7),
}


@pytest.mark.parametrize("name", SERIES)
@pytest.mark.parametrize("ranks", [5, [0, 50, 95, 99, 99.999, 100]])
def test_percentiles_are_exact(name, ranks):
    found, expected = percentiles(SERIES[name], ranks), np.percentile(SERIES[name], ranks)
    np.testing.assert_allclose(found, expected, rtol=1e-12, strict=True)
