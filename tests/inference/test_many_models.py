"""Adjusting many p-values, and comparing many models."""

import jax.numpy as jnp
import numpy as np
import polars as pl
import pytest
from scipy import stats
from statsmodels.stats.multitest import multipletests

import expfam_jax as ef
from expfam_jax.inference import adjust_pvalues, compare

F = ef.families


@pytest.mark.parametrize("method", ["bh", "by", "holm", "bonferroni"])
def test_adjustment_matches_statsmodels_and_skips_nan(method, rng, precision):
    p = np.round(rng.uniform(size=(2, 50)) ** 4, 3)
    p[0, ::7] = np.nan
    name = f"fdr_{method}" if len(method) == 2 else method

    def expected(p):
        whole = np.full_like(p, np.nan)
        whole[~np.isnan(p)] = multipletests(p[~np.isnan(p)], method=name)[1]
        return whole

    np.testing.assert_allclose(adjust_pvalues(precision(p), method), expected(p), 1e-6)
    by_row = adjust_pvalues(precision(p.T), method, axis=0).T
    np.testing.assert_allclose(by_row, [expected(row) for row in p], 1e-6)


def test_adjustment_of_nothing_and_of_nonsense():
    assert adjust_pvalues([]).shape == (0,)
    assert np.isnan(adjust_pvalues([np.nan, np.nan])).all()
    with pytest.raises(ValueError, match=r"one is 1\.5"):
        adjust_pvalues([0.1, 1.5])


def test_each_group_gets_its_best_family(rng):
    x = np.r_[rng.uniform(1, 9, 300), rng.lognormal(0, 1, 300), 4, 4]
    table = pl.DataFrame({"x": x, "model": ["a"] * 300 + ["b"] * 300 + ["c"] * 2})
    with pytest.warns(ef.FitWarning):
        fits = {
            family.name: ef.fit(family, "x", groups="model", data=table)
            for family in (F.normal(), F.log_normal())
        }
    found = compare(fits)
    assert found.filter("best")["model_", "model"].rows() == [("a", "normal"), ("b", "log_normal")]
    first = x[:300]
    gap = stats.norm(*stats.norm.fit(first)).logpdf(first) - stats.lognorm(
        *stats.lognorm.fit(first, floc=0)
    ).logpdf(first)
    np.testing.assert_allclose(found["delta_aic"][:2], [0, 2 * gap.sum()])
    np.testing.assert_allclose(found["delta_bic"][:2], [0, 2 * gap.sum()])
    assert found["weight"][:2].sum() == pytest.approx(1)
    assert found["aic"][4:].is_nan().all()


def test_likelihoods_that_cannot_be_compared_are_refused():
    x = np.array([1.0, 2, 2, 5])
    poisson = ef.fit(F.poisson(), x)
    for other, message in [
        (ef.fit(ef.Family(jnp.exp, lambda x: x), x), "'other' has no base measure"),
        (ef.fit(F.normal(), x), "probabilities and the other densities"),
        (ef.fit(F.poisson(), x[1:]), "one has 4 and the other 3"),
    ]:
        with pytest.raises(ValueError, match=message):
            compare({"poisson": poisson, "other": other})
