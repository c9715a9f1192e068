"""Units, origins and weights that strain the floats."""

import jax.numpy as jnp
import mpmath
import numpy as np
import pytest
from scipy import optimize, stats

import expfam_jax as ef
from tests.checks import assert_close
from tests.regression.truth import design

F, Status = ef.families, ef.Status


@pytest.fixture
def counts(rng):
    X = design(rng)
    return X, rng.poisson(np.exp(X @ [1.0, 0.5, -0.4]))


def test_the_units_of_the_columns_change_only_those_of_the_coefficients(counts, precision):
    X, y = counts
    units = np.array([1, 1e-200, 1e200] if precision.double else [1, 1e-25, 1e25])
    plain, result = (ef.glm(F.poisson(), *precision((x, y))) for x in (X, X * units))
    assert_close(result.coef * units, plain.coef, precision.rtol)
    assert_close(result.stderr * units, plain.stderr, max(precision.rtol, 1e-7))


@pytest.mark.parametrize(("origin", "step", "degree"), [(2000, 1, 3), (1.7e12, 6e4, 1)])
def test_raw_powers_of_a_date(counts, origin, step, degree):
    """The highest coefficient and every prediction are those of the centred polynomial."""
    time, y = np.arange(60) // 3, counts[1]
    raw, centred = (
        np.vander(t, degree + 1, increasing=True) for t in (origin + step * time, time - 10.0)
    )
    result, plain = (ef.glm(F.poisson(), X, y) for X in (raw, centred))
    assert_close(result.coef[-1] * step**degree, plain.coef[-1], 1e-6)
    assert_close(result.stderr[-1] * step**degree, plain.stderr[-1], 1e-6)
    assert_close(result.predict(raw, interval=True), plain.predict(centred, interval=True), 1e-6)


@pytest.mark.parametrize(("shift", "unit"), [(0, 1e-100), (0, 1e100), (1e9, 1)])
def test_the_unit_and_origin_of_a_normal_response(rng, shift, unit):
    X, y = design(rng), rng.normal(size=60)
    plain, result = ef.glm(F.normal(), X, y), ef.glm(F.normal(), X, shift + unit * y)
    assert_close((result.coef - [shift, 0, 0]) / unit, plain.coef, atol=1e-6)
    assert_close(result.stderr / unit, plain.stderr, 1e-6)


def test_tiny_residuals_on_correlated_columns(rng):
    first, faint, last = rng.normal(size=(3, 60))
    X = np.column_stack([np.ones(60), first, first + 1e-5 * faint, faint + last])
    y = X @ [1, 2, -1, 3] + 1e-8 * rng.normal(size=60)
    result = ef.glm(F.normal(), X, y)
    with mpmath.workdps(50):
        exact = np.array(mpmath.qr_solve(X.tolist(), y.tolist())[0], float).ravel()
    assert_close((result.coef - exact) / result.stderr, np.zeros(4), atol=1e-5)


def test_a_negative_binomial_whose_far_out_row_has_a_huge_mean(counts, rng):
    X, weights = counts[0].copy(), np.full(60, 1000.0)
    y = rng.negative_binomial(0.5, 0.5 / (0.5 + np.exp(2 + X[:, 1])))
    X[0, 1], weights[0] = 90, 1
    result = ef.glm(F.negative_binomial(), X, y, weights=weights)

    def loss(size):
        return -weights @ stats.nbinom.logpmf(y, size, size / (size + result.fitted))

    assert result.fitted[0] > 1e20
    assert_close(result.size, optimize.minimize_scalar(loss, (0.3, 0.4)).x, 1e-6)


def test_groups_whose_means_are_many_decades_apart():
    X, y = np.column_stack([np.ones(4), [0, 0, 1, 1]]), np.array([1, 2, 1e13, 1e13 + 2e6])
    result = ef.glm(F.poisson(), X, y)
    assert_close(result.coef, np.log([1.5, y[2:].mean() / 1.5]), 1e-7)
    assert_close(result.stderr, np.sqrt([1 / 3, 1 / 3]), 1e-6)
    with mpmath.workdps(50):
        pairs = zip(map(mpmath.mpf, y), y.reshape(2, 2).mean(1).repeat(2), strict=True)
        assert_close(result.deviance, float(2 * sum(k * mpmath.log(k / m) for k, m in pairs)), 1e-6)


def test_a_column_that_is_aliased_only_to_rounding(counts):
    X, y = counts
    X = np.insert(X + [0, 1e3, 0], 3, X @ [0.1, 0.3, 0.7], axis=1)
    with pytest.warns(ef.FitWarning, match="NOT_IDENTIFIED"):
        result = ef.glm(F.poisson(), X, y)
    assert_close(result.coef, [*ef.glm(F.poisson(), X[:, :3], y).coef, np.nan], 1e-8)
    assert_close(result.predict(X), result.fitted)
    assert np.isnan(result.predict(X + [0, 0, 0, 0.01])).all()


def test_more_columns_than_rows():
    with pytest.warns(ef.FitWarning, match="NOT_IDENTIFIED"):
        result = ef.glm(F.normal(), [[1, 2, 3], [1, 4, 9]], [5, 9])
    assert_close(result.coef, [1, 2, np.nan])
    assert np.isnan([*result.stderr, result.dispersion]).all()


def test_float32_admits_when_its_rounding_rivals_the_error(rng):
    X = design(rng)
    y = 1e5 + 0.5 * rng.normal(size=60)
    with pytest.warns(ef.FitWarning, match="IMPRECISE"):
        result = ef.glm(F.normal(), jnp.asarray(X), jnp.asarray(y))
    assert np.isnan(result.coef).all()


def test_small_residuals_on_nearly_collinear_columns(rng):
    first, second = rng.normal(size=(2, 60, 300))
    X = np.stack([np.ones_like(first), first + 40, first + 40 + 0.03 * second], -1)
    y = X @ [-30.0, 2.0, -1.0] + 1e-8 * rng.normal(size=first.shape)
    result = ef.glm(F.normal(), X, y)
    exact = np.array([np.linalg.lstsq(*pair)[0] for pair in zip(X, y, strict=True)])
    assert result.converged.all()
    assert (np.abs(result.coef - exact) < 2e-3 * result.stderr).all()
