"""A loop over samples of different lengths compiles a few times, and not once for each."""

import numpy as np
import pytest
from scipy import stats

import expfam_jax as ef
from tests.checks import assert_close

NORMAL, ETA = ef.families.normal(), (0.0, -0.5)


@pytest.mark.parametrize(
    ("fits", "lengths"),
    [((), range(20, 1020, 5)), ((), range(70_000, 250_000, 5003)), ((1000,), range(70, 250, 3))],
    ids=["short", "long", "batches"],
)
def test_fits(rng, compilations, fits, lengths):
    x = rng.normal(size=(*fits, lengths[-1]))
    for n in lengths:
        result = ef.fit(NORMAL, x[..., :n])
        assert_close(result.stderr["mean"], x[..., :n].std(-1) / np.sqrt(n))
    assert len(compilations) <= 12


def test_densities(rng, compilations):
    x = rng.normal(size=200_000)
    for n in np.geomspace(5, len(x), 100).astype(int):
        assert_close(NORMAL.log_prob(ETA, x[:n]), stats.norm.logpdf(x[:n]))
    assert len(compilations) <= 12


def test_draws(compilations):
    for n in np.geomspace(100, 200_000, 100).astype(int):
        x = NORMAL.sample(n, ETA, n)
        assert len(np.unique(x)) == n
    assert len(compilations) <= 12
    assert stats.kstest(x, "norm").pvalue > 1e-4
