"""The incomplete gamma and beta functions against mpmath, from the centre to the far tails."""

import jax
import jax.numpy as jnp
import mpmath as mp
import numpy as np
import pytest
from scipy import special

from expfam_jax.numerics.special.incomplete import log_beta_tails, log_gamma_tails
from tests.slow import needs_every_family
from tests.tails import beta_tails, evaluate, gamma_tails, tail_error

DEVIATIONS = np.array([-30, -6, -1.5, -0.3, 0, 0.3, 1.5, 6, 30])


def gamma(a, x):
    return log_gamma_tails(a, x, jnp.log(x))


def beta(a, b, x):
    return log_beta_tails(a, b, x, 1 - x, jnp.log(x), jnp.log1p(-x))


def check(function, exact, rows, precision, spread):
    """Rounding x moves a tail by `spread` roundings, which is the root of the lesser shape."""
    columns, found = evaluate(function, np.transpose(rows), precision)
    error = tail_error(found, [exact(*row) for row in columns.T.tolist()]) / spread(*columns)
    assert error.max() < 150, (columns[:, error.argmax()], error.max())


def test_gamma(precision):
    rows = [
        (a, x)
        for a in (1e-12, 1e-3, 0.2, 0.499, 0.5, 1, 2, 2.5, 9.5, 40, 1e3, 4e4)
        for x in (1e-35, 1e-8, 0.1, 1, a + 0.99, a + 1.01, 1e5, 1e30, *(a + DEVIATIONS * a**0.5))
        if x > 0
    ]
    check(gamma, gamma_tails, rows, precision, lambda a, x: np.sqrt(1 + a))


def test_beta(precision):
    shapes = (1e-9, 0.01, 0.499, 0.5, 1, 3, 17.5, 600)
    pairs = [(a, b) for a in shapes for b in shapes] + [(0.1, 1e6), (4, 1e6), (2e3, 5e3)]
    rows = [
        (a, b, x)
        for a, b in pairs
        for centre, width in [
            ((a + 1) / (a + b + 2), np.sqrt((a + 1) * (b + 1) / (a + b + 2) ** 3))
        ]
        for x in (1e-30, 1e-4, *(centre + DEVIATIONS * width), *[1 - 1e-6] * (b < 1e3))
        if 0 < x < 1
    ]
    check(beta, beta_tails, rows, precision, lambda a, b, x: np.sqrt(1 + np.minimum(a, b)))


def test_huge_shapes_across_the_centre(precision):
    z = np.array([-3, -1.1, -0.9, 0, 0.9, 1.1, 3])
    columns, found = evaluate(gamma, [0 * z + 1e6, 1e6 + 1e3 * z], precision)
    np.testing.assert_allclose(np.exp(found[0]), special.gammainc(*columns), precision.rtol)
    columns, found = evaluate(beta, [0 * z + 2e6, 0 * z + 2e6, 0.5 + z / 4e3], precision)
    np.testing.assert_allclose(np.exp(found[1]), special.betaincc(*columns), precision.rtol)


def test_the_ends_and_nan(precision):
    _, found = evaluate(gamma, [[2, 0.1, 2, 2, np.nan], [0, 0, np.inf, np.nan, 1]], precision)
    expected = [[-np.inf, -np.inf, 0, np.nan, np.nan], [0, 0, -np.inf, np.nan, np.nan]]
    np.testing.assert_array_equal(found, expected)


# Whole shapes end the fraction early, which must not end its derivative.
GAMMA_POINTS = [(1, 2.5), (2, 3.1), (3, 1), (0.1, 0.3), (0.1, 4), (30, 28), (2.5, 300), (4, 1e-20)]
BETA_POINTS = [(2, 1, 0.55), (3, 2, 0.7), (0.1, 2, 0.2), (5, 0.2, 0.95), (40, 70, 0.3)]


@pytest.mark.parametrize(
    ("function", "exact", "rows"),
    [(gamma, gamma_tails, GAMMA_POINTS), (beta, beta_tails, BETA_POINTS)],
    ids=["gamma", "beta"],
)
def test_gradients(function, exact, rows, precision, request):
    needs_every_family(request, function is beta and not precision.double)

    def log_odds(*row):
        return jnp.subtract(*function(*row))

    def slope(row, k):
        with mp.workdps(50):
            step = mp.mpf(row[k]) * 1e-15
            above, below = (exact(*row[:k], row[k] + h, *row[k + 1 :]) for h in (step, -step))
            return float((above[0] - above[1] - below[0] + below[1]) / (2 * step))

    arguments = tuple(range(len(rows[0])))
    columns, found = evaluate(jax.grad(log_odds, arguments), np.transpose(rows), precision)
    expected = [[slope(row, k) for row in columns.T.tolist()] for k in arguments]
    np.testing.assert_allclose(found, expected, rtol=300 * np.finfo(found.dtype).eps)


def test_second_derivative_in_a_whole_shape(request):
    needs_every_family(request)
    with jax.enable_x64(True):
        found = jax.grad(jax.grad(lambda a: gamma(a, 3.5)[1]))(2.0)
    expected = mp.diff(lambda a: mp.log(mp.gammainc(a, 3.5, regularized=True)), 2, 2)
    assert float(found) == pytest.approx(float(expected), rel=1e-12)
