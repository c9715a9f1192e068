"""The three tests, against formulas, statsmodels and their own size under the null."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from scipy import optimize, special, stats

import expfam_jax as ef
from expfam_jax.inference import compare, lr_test, score_test, wald_test
from tests.slow import needs_every_family

F = ef.families
TESTS = lr_test, score_test, wald_test


def assert_sized(test):
    assert 0.045 <= np.mean(np.asarray(test.pvalue) < 0.05) <= 0.055


@pytest.fixture(scope="module")
def gammas():
    return np.random.default_rng(1).gamma(3.0, 2.0, (20_000, 200))


@pytest.fixture(scope="module")
def counts():
    rng = np.random.default_rng(2)
    X = np.column_stack([np.ones(200), rng.normal(size=(200, 3))])
    y = rng.poisson(np.exp(1 + 0.3 * X[:, 1]), (20_000, 200))
    return X, y, ef.glm(F.poisson(), X, y), ef.glm(F.poisson(), X[:, :2], y)


def test_a_gamma_shape_is_rejected_as_often_as_promised(gammas, precision):
    result = ef.fit(F.gamma(), precision(gammas))
    tests = [test(result, {"shape": 3.0}) for test in TESTS]
    for test in tests:
        assert_sized(test)
        assert (test.df == 1).all()
    x, shape, rate = gammas[0], result.params["shape"][0], result.params["rate"][0]
    ratio = stats.gamma(shape, scale=1 / rate).logpdf(x) - stats.gamma(3, 0, x.mean() / 3).logpdf(x)
    slope = np.log(x).mean() - special.digamma(3) + np.log(3 / x.mean())
    score = 200 * slope**2 / (special.polygamma(1, 3) - 1 / 3)
    wald = ((shape - 3) / result.stderr["shape"][0]) ** 2
    found = [test.statistic[0] for test in tests]
    np.testing.assert_allclose(found, [2 * ratio.sum(), score, wald], 10 * precision.rtol)


def test_regressions_are_rejected_as_often_as_promised_and_match_statsmodels(counts):
    X, y, full, reduced = counts
    wide, narrow = (sm.GLM(y[0], a, sm.families.Poisson()).fit(tol=1e-13) for a in (X, X[:, :2]))
    expected = (
        2 * (wide.llf - narrow.llf),
        narrow.score_test(X[:, 2:]).statistic.item(),
        wide.wald_test(np.eye(4)[2:], scalar=True).statistic,
    )
    for test, statistic in zip(TESTS, expected, strict=True):
        found = test(full, reduced)
        assert_sized(found)
        assert (found.df == 2).all()
        np.testing.assert_allclose(found.statistic[0], statistic, 1e-5)
        np.testing.assert_allclose(found.pvalue[0], stats.chi2.sf(statistic, 2), 1e-5)


def test_every_way_to_state_a_hypothesis_about_coefficients(counts):
    *_, full, _ = counts
    full, names = full[:4], full.names
    np.testing.assert_allclose(wald_test(full, names[1]).pvalue, full.pvalues[:, 1], 1e-9)
    values = np.linspace(0.2, 0.4, 4)
    expected = ((full.coef[:, 1] - values) / full.stderr[:, 1]) ** 2
    for found in (
        wald_test(full, {names[1]: values}),
        wald_test(full, [0, 1, 0, 0], values[:, None]),
        wald_test(full, names[1], values),
        wald_test(full, lambda coef: 2 * coef[1], 2 * values[:, None]),
    ):
        np.testing.assert_allclose(found.statistic, expected, 1e-9)
    with pytest.raises(ValueError, match="repeat each other"):
        wald_test(full[0], [[0, 1, 0, 0], [0, 2, 0, 0]])
    with pytest.raises(ValueError, match="axis of 2, one for each restriction"):
        wald_test(full, names[:2], values)
    assert wald_test(full[:0], names[1]).pvalue.shape == (0,)
    with pytest.raises(ValueError, match="no coefficient 'age'"):
        wald_test(full, "age")


def test_with_an_estimated_dispersion_all_three_are_the_f_test(rng):
    table = pd.DataFrame({"x": rng.normal(size=12), "kind": list("abc") * 4})
    table["y"] = 1e-8 * (table["x"] + rng.normal(size=12))
    full, reduced = (ef.glm(F.normal(), f, data=table) for f in ("y ~ x + kind", "y ~ x"))
    wide, narrow = (sm.OLS.from_formula(f, table).fit() for f in ("y ~ x + kind", "y ~ x"))
    found = [test(full, reduced) for test in TESTS] + [wald_test(full, "kind")]
    np.testing.assert_allclose([t.pvalue for t in found], wide.compare_f_test(narrow)[1], 1e-8)
    np.testing.assert_allclose(found[0].statistic, wide.compare_lr_test(narrow)[0], 1e-8)
    with pytest.raises(ValueError, match="must lie within"):
        score_test(full, ef.glm(F.normal(), "y ~ I(x**2)", data=table))
    with pytest.raises(ValueError, match="comes first"):
        lr_test(reduced, full)
    with pytest.raises(ValueError, match="rows of the full and the reduced model differ"):
        lr_test(full, ef.glm(F.normal(), "y ~ x", data=table[1:]))
    with pytest.raises(ValueError, match="same responses"):
        lr_test(full, ef.glm(F.normal(), "x ~ y", data=table))
    with pytest.raises(ValueError, match="same responses"):
        compare({"y": full, "x": ef.glm(F.normal(), "x ~ y", data=table)})
    backwards = ef.glm(F.normal(), "y ~ x", data=table[::-1])
    assert lr_test(full, backwards).pvalue == pytest.approx(found[0].pvalue)
    with pytest.raises(ValueError, match="same order"):
        score_test(full, backwards)


def test_regressions_must_agree_on_their_rows_and_variances(rng, request):
    needs_every_family(request)
    table = pd.DataFrame(rng.gamma(2.0, size=(12, 4)), columns=list("yabw"))

    def fit(formula, family=None, data=table, **options):
        return ef.glm(family or F.normal(), formula, data=data, **options)

    full = fit("y ~ a + b")
    by_ml = [fit(formula, dispersion="ml") for formula in ("y ~ a + b", "y ~ a")]
    assert lr_test(*by_ml).pvalue == pytest.approx(full.pvalues[2])
    with pytest.raises(ValueError, match="same var_weights"):
        lr_test(full, fit("y ~ a", var_weights="w"))
    with pytest.raises(TypeError, match="of one family"):
        score_test(fit("y ~ a + b", F.tweedie(1.2)), fit("y ~ a", F.tweedie(1.8)))
    with pytest.raises(ValueError, match="gives 0 a probability"):
        compare({"normal": full, "tweedie": fit("y ~ a", F.tweedie(1.2))})

    gaps = table.assign(a=table["a"].mask(table.index == 0), b=table["b"].mask(table.index == 1))
    omitted = {f: fit(f, data=gaps, nan_policy="omit") for f in ("y ~ a", "y ~ b", "y ~ a + b")}
    found = lr_test(omitted["y ~ a + b"], fit("y ~ a", data=gaps.dropna()))
    assert found.pvalue == pytest.approx(omitted.pop("y ~ a + b").pvalues[2])
    with pytest.raises(ValueError, match="same responses"):
        compare(omitted)


def test_an_angle_is_tested_up_to_whole_turns(rng, request):
    needs_every_family(request)
    result = ef.fit(F.von_mises(), rng.vonmises(3.1, 2, 100))
    expected = ((result.params["loc"] % (2 * np.pi) - np.pi) / result.stderr["loc"]) ** 2
    np.testing.assert_allclose(wald_test(result, "loc", [np.pi, -np.pi]).statistic, expected)


def test_a_fit_without_an_estimate_is_tested_at_its_supremum():
    with pytest.warns(ef.FitWarning):
        never = ef.fit(F.poisson(), np.zeros(5))
    assert lr_test(never, {"rate": 0.4}).statistic == pytest.approx(2 * 5 * 0.4)
    assert score_test(never, np.log(0.4)).statistic == pytest.approx(5 * 0.4)
    assert np.isnan(wald_test(never, "rate", 0.4).pvalue)

    X, y = np.column_stack([np.ones(8), np.arange(8) > 3]), [0, 0, 0, 0, 2, 1, 3, 2]
    with pytest.warns(ef.FitWarning):
        full = ef.glm(F.poisson(), X, y)
    reduced = ef.glm(F.poisson(), X[:, :1], y)
    assert lr_test(full, reduced).statistic == pytest.approx(16 * np.log(2))
    assert score_test(full, reduced).statistic == pytest.approx(8)
    assert np.isnan(wald_test(full, reduced).pvalue)

    with pytest.warns(ef.FitWarning):
        spike = ef.fit(F.gamma(), np.ones(5))
    assert np.isnan(lr_test(spike, ef.fit(F.exponential(), np.ones(5))).pvalue)


def test_another_family_a_curve_and_values_state_one_hypothesis(gammas):
    x = gammas[:4]
    full = ef.fit(F.gamma(), x)
    curve = ef.fit(ef.curved(F.gamma(), lambda t: (0 * t, -jnp.exp(t)), 0.0), x)
    by_values = lr_test(full, {"shape": 1}).statistic
    np.testing.assert_allclose(lr_test(full, ef.fit(F.exponential(), x)).statistic, by_values)
    np.testing.assert_allclose(lr_test(full, curve).statistic, by_values)
    np.testing.assert_allclose(
        score_test(full, curve).statistic, score_test(full, {"shape": 1}).statistic, 1e-6
    )


@pytest.mark.parametrize(("offset", "unit"), [(0, 1), (1e9, 1), (0, 1e-100)])
def test_the_mean_of_a_normal_in_any_units(rng, offset, unit):
    z = np.round(rng.normal(0.5, 1, 20) * 64) / 64
    result, t = ef.fit(F.normal(), offset + unit * z), stats.ttest_1samp(z, 0).statistic ** 2 / 19
    found = [test(result, {"mean": offset}).statistic for test in TESTS]
    np.testing.assert_allclose(found, 20 * np.array([np.log1p(t), t / (1 + t), t]), 1e-5)
    if unit == 1:
        both = wald_test(result, ["mean", "variance"], [offset, z.var()])
        assert (both.df, both.statistic) == (2, pytest.approx(20 * t, 1e-5))


def test_shares_have_one_degree_of_freedom_less_than_their_number():
    seen, shares = np.array([30, 50, 20]), np.array([0.25, 0.5, 0.25])
    result = ef.fit(F.categorical(3), [0, 1, 2], weights=seen)
    for test, kind in zip(TESTS, ("log-likelihood", "pearson", "neyman"), strict=True):
        found, expected = (
            test(result, {"p": shares}),
            stats.power_divergence(seen, 100 * shares, lambda_=kind),
        )
        assert (found.df, found.pvalue) == (2, pytest.approx(expected.pvalue))
    with pytest.raises(ValueError, match="sum to 1"):
        wald_test(result, {"p": [0.2, 0.2, 0.2]})


def test_groups_against_their_pool():
    x, labels = np.array([1, 3, 2, 6, 7, 5, 0, 0]), list("aaabbbcc")
    with pytest.warns(ef.FitWarning):
        apart = ef.fit(F.poisson(), x, groups=labels)
    found = lr_test(apart, ef.fit(F.poisson(), x))
    expected = stats.power_divergence([6, 18, 0], [9, 9, 6], lambda_="log-likelihood")
    assert (found.df, found.pvalue) == (2, pytest.approx(expected.pvalue))
    assert lr_test(apart, {"rate": 2}).to_frame()["group"].tolist() == list("abc")


def test_overdispersion_is_tested_on_the_boundary(rng, request):
    needs_every_family(request)
    x = rng.poisson(5, (20_000, 1000))
    with pytest.warns(ef.FitWarning):
        full = ef.fit(F.negative_binomial(), x)
    found = lr_test(full, ef.fit(F.poisson(), x))
    assert 0.04 < np.mean(found.pvalue < 0.05) < 0.055
    assert (found.pvalue[full.status == ef.Status.NO_MLE] > 0.9999).all()
    k = found.statistic.argmax()

    def loss(size):
        return -stats.nbinom(size, size / (size + x[k].mean())).logpmf(x[k]).sum()

    top = -optimize.minimize_scalar(loss, bounds=(1, 1000), method="bounded").fun
    ratio = 2 * (top - stats.poisson(x[k].mean()).logpmf(x[k]).sum())
    assert found.pvalue[k] == pytest.approx(stats.chi2.sf(ratio, 1) / 2, 1e-5)


def test_inside_jit():
    def pvalue(x):
        return lr_test(ef.fit(F.poisson(), x), {"rate": 2.0}).pvalue

    x = np.array([1.0, 5, 3, 4])
    assert jax.jit(pvalue)(jnp.asarray(x)) == pytest.approx(pvalue(x), 1e-4)


def test_what_cannot_be_tested_is_refused():
    x = np.array([1.0, 2, 2, 5])
    gamma, poisson = ef.fit(F.gamma(), x), ef.fit(F.poisson(), x)
    bare = ef.Family(lambda eta: -jnp.log(-eta), lambda x: x)
    for reduced, message in [
        (poisson, "probabilities and the other densities"),
        (ef.fit(bare, x), "no base measure"),
        (ef.fit(F.exponential(), x, prior=ef.Prior(1.0, 1)), "without prior="),
        ({"scale": 1}, "the parameters are"),
        ({"shape": -1}, "inside its range"),
    ]:
        with pytest.raises(ValueError, match=message):
            lr_test(gamma, reduced)
    with pytest.raises(TypeError, match="Otherwise use lr_test"):
        score_test(gamma, ef.fit(F.exponential(), x))
