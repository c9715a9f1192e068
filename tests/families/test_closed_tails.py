"""Each family's `log_tails` and `inverse_cdf` against mpmath, far into both tails."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import mpmath as mp
import numpy as np
import pytest

import expfam_jax as ef
from tests.families.registry.scalars import SCALARS
from tests.slow import needs_every_family
from tests.tails import (
    DIGITS,
    beta_tails,
    evaluate,
    from_lower,
    from_upper,
    gamma_tails,
    tail_error,
)

F = ef.families

POSITIVE = [1e-300, 1e-100, 1e-30, 1e-8, 0.01, 0.3, 0.7, 1, 2, 5, 11, 25, 400, 1e5, 1e12, 1e30]
UNIT = [1e-300, 1e-30, 1e-8, 0.01, 0.3, 0.5, 0.8, 0.99, 1 - 1e-6]
REAL = [sign * x for sign in (-1, 1) for x in (0, 0.3, 2, 5.5, 5.8, 11, 11.5, 21, 30, 450, 1e15)]
COUNTS = [1, 2, 3, 6, 7, 11, 12, 30, 150, 1e4, 1e7]


def normal(z):
    return from_lower(mp.ncdf(z)) if z < 0 else from_upper(mp.ncdf(-z))


def exponential(y):
    return (mp.log(-mp.expm1(-y)) if y < 1 else mp.log1p(-mp.exp(-y))), -y


@mp.workdps(2 * DIGITS)
def inverse_gaussian(a, b, x):
    p, q = mp.sqrt(-a * x), mp.sqrt(-b / x)
    second = mp.exp(4 * p * q) * mp.erfc(p + q)
    if p < q:
        return from_lower((mp.erfc(q - p) + second) / 2)
    return from_upper((mp.erfc(p - q) - second) / 2)


def continuous_bernoulli(eta, x):
    lower = mp.expm1(eta * x) / mp.expm1(eta) if eta else x
    upper = mp.expm1(-eta * (1 - x)) / mp.expm1(-eta) if eta else 1 - x
    return from_lower(lower) if lower < upper else from_upper(upper)


def zeta(eta, x):
    with mp.workdps(DIGITS - int(eta * mp.log10(x + 1))):  # mpmath's error here is absolute
        return from_upper(mp.zeta(-eta, x + 1 + mp.mpf(10) ** -40) / mp.zeta(-eta))


class Case(NamedTuple):
    family: ef.Family
    etas: list
    xs: list
    exact: Callable  # the entries of η, and x, to both logarithms
    loops: bool = False  # test_incomplete.py has float32 for these, which are slow to compile


CASES = {
    "normal": Case(
        F.normal(),
        [(0, -0.5), (3, -2)],
        REAL,
        lambda a, b, x: normal((x + a / b / 2) * mp.sqrt(-2 * b)),
    ),
    "normal_known_variance": Case(F.normal(4), [0.25], REAL, lambda e, x: normal(x / 2 - 2 * e)),
    "log_normal": Case(
        F.log_normal(),
        [(3, -2)],
        POSITIVE,
        lambda a, b, x: normal((mp.log(x) + a / b / 2) * mp.sqrt(-2 * b)),
    ),
    "inverse_gaussian": Case(
        F.inverse_gaussian(), [(-1, -3), (-0.1, -0.5), (-40, -40)], POSITIVE[2:], inverse_gaussian
    ),
    "exponential": Case(F.exponential(), [-1e-20, -3], POSITIVE, lambda e, x: exponential(-e * x)),
    "rayleigh": Case(F.rayleigh(), [-1e-30, -3], POSITIVE, lambda e, x: exponential(-e * x * x)),
    "weibull": Case(F.weibull(50), [-1e-30, -3], POSITIVE, lambda e, x: exponential(-e * x**50)),
    "half_normal": Case(
        F.half_normal(), [-0.7], POSITIVE, lambda e, x: gamma_tails(0.5, -e * x * x)
    ),
    "levy": Case(F.levy(), [-0.7], POSITIVE, lambda e, x: gamma_tails(0.5, -e / x)[::-1]),
    "pareto": Case(
        F.pareto(2.0**-40),
        [-1.125, -4.5, -1e4],
        [2.0**-40 * x for x in (1 + 1e-6, 1.01, 3)] + [1, 1e30, 1e300],
        lambda e, x: exponential(-(e + 1) * mp.log(x * 2**40)),
    ),
    "laplace": Case(
        F.laplace(1),
        [-0.5, -15],
        REAL,
        lambda e, x: (from_lower if x < 1 else from_upper)(mp.exp(e * abs(x - 1)) / 2),
    ),
    "continuous_bernoulli": Case(
        F.continuous_bernoulli(),
        [0, *(s * e for s in (-1, 1) for e in (1e-20, 1e-4, 1, 3.9, 4.1, 60, 500, 1e5))],
        UNIT,
        continuous_bernoulli,
    ),
    "bernoulli": Case(
        F.bernoulli(), REAL, [0], lambda e, x: (-mp.log1p(mp.exp(e)), -mp.log1p(mp.exp(-e)))
    ),
    "geometric": Case(F.geometric(), [-1e-25, -0.3, -9], COUNTS, lambda e, x: exponential(-e * x)),
    "zeta": Case(F.zeta(), [-1 - 1e-6, -1.05, -1.5, -2, -7, -25, -90], COUNTS, zeta),
    "gamma": Case(
        F.gamma(),
        [(1.5, -0.3), (-0.9, -1e-20)],
        POSITIVE,
        lambda a, b, x: gamma_tails(a + 1, -b * x),
        loops=True,
    ),
    "inverse_gamma": Case(
        F.inverse_gamma(),
        [(-4, -2)],
        POSITIVE,
        lambda a, b, x: gamma_tails(-a - 1, -b / x)[::-1],
        loops=True,
    ),
    "nakagami": Case(
        F.nakagami(),
        [(2, -0.3)],
        POSITIVE,
        lambda a, b, x: gamma_tails((a + 1) / 2, -b * x * x),
        loops=True,
    ),
    "chi_squared": Case(
        F.chi_squared(), [-0.5, 200], POSITIVE, lambda e, x: gamma_tails(e + 1, x / 2), loops=True
    ),
    "chi": Case(
        F.chi(), [0, 7], POSITIVE, lambda e, x: gamma_tails((e + 1) / 2, x * x / 2), loops=True
    ),
    "maxwell": Case(
        F.maxwell(), [-0.7], POSITIVE, lambda e, x: gamma_tails(1.5, -e * x * x), loops=True
    ),
    "poisson": Case(
        F.poisson(),
        [-900, -20, 0, 2.5, 6, 11.5],
        [0, *COUNTS],
        lambda e, x: gamma_tails(x + 1, mp.exp(e))[::-1],
        loops=True,
    ),
    "beta": Case(
        F.beta(),
        [(0.5, 11), (-0.75, 400)],
        UNIT,
        lambda a, b, x: beta_tails(a + 1, b + 1, x),
        loops=True,
    ),
    "beta_prime": Case(
        F.beta_prime(),
        [(1.5, 7), (300, 1.25)],
        POSITIVE,
        lambda a, b, x: beta_tails(a + 1, b - 1, x / (1 + x), 1 / (1 + x)),
        loops=True,
    ),
    "binomial": Case(
        F.binomial(200),
        [-900, -20, -1, 0, 3, 50, 900],
        [0, 1, 50, 100, 190, 199],
        lambda e, x: beta_tails(200 - x, x + 1, 1 / (1 + mp.exp(e)), 1 / (1 + mp.exp(-e))),
        loops=True,
    ),
    "negative_binomial": Case(
        F.negative_binomial(size=0.25),
        [-900, -20, -0.3, -0.02, -1e-9],
        [0, *COUNTS],
        lambda e, x: beta_tails(0.25, x + 1, -mp.expm1(e), mp.exp(e)),
        loops=True,
    ),
}


def on_grid(function, etas, points, precision):
    """`function(eta, point)` at every pair whose point the precision can hold."""
    held = [x for x in points if precision.double or x == 0 or 1e-37 < abs(x) < 1e37]
    rows = [(*np.ravel(eta), x) for eta in etas for x in held]

    def flat(*row):
        return function(row[:2] if len(row) == 3 else row[0], row[-1])

    columns, found = evaluate(flat, np.transpose(rows), precision)
    return [tuple(map(mp.mpf, row)) for row in columns.T.tolist()], found


def test_every_closed_tail_has_a_case():
    closed = {name for name, entry in SCALARS.items() if entry.family.definition.log_tails}
    assert closed == set(CASES)


@pytest.mark.parametrize("name", CASES)
def test_log_tails(name, precision, request):
    family, etas, xs, exact, loops = CASES[name]
    needs_every_family(request, loops and not precision.double)
    rows, found = on_grid(family.definition.log_tails, etas, xs, precision)
    with mp.workdps(DIGITS):
        error = tail_error(found, [exact(*row) for row in rows])
    assert error.max() < 100, (rows[error.argmax()], error.max())


@pytest.mark.parametrize("name", [n for n, c in CASES.items() if c.family.definition.inverse_cdf])
def test_inverse_cdf(name, precision):
    family, etas, _, exact, _ = CASES[name]
    last = 1 - (2.0**-53 if precision.double else 2.0**-24)
    shares = [1e-140 if precision.double else 1e-15, 1e-8, 0.01, 0.3, 0.49, 0.6, 0.99, last]
    rows, found = on_grid(family.definition.inverse_cdf, etas, shares, precision)
    info = np.finfo(found.dtype)
    low, high = family.support.low, min(family.support.high, float(info.max))
    with mp.workdps(DIGITS):
        for (*eta, q), x in zip(rows, np.minimum(found, info.max).tolist(), strict=True):
            reach = mp.mpf(100 * float(info.eps)) * abs(x)
            assert x - reach <= low or exact(*eta, x - reach)[0] <= mp.log(q), (eta, q, x)
            assert x + reach >= high or exact(*eta, x + reach)[0] >= mp.log(q), (eta, q, x)


def test_the_inverse_gaussian_gives_nan_where_its_terms_cancel(precision):
    tails = F.inverse_gaussian().definition.log_tails
    rows, found = on_grid(tails, [(-1e-6, -1e-6)], POSITIVE[3:], precision)
    lost = np.isnan(found).any(0)
    assert lost.any()
    assert not lost[0]
    with mp.workdps(DIGITS):
        assert tail_error(found, [inverse_gaussian(*row) for row in rows])[~lost].max() < 500


@pytest.mark.parametrize(
    ("name", "eta", "x"),
    [
        ("continuous_bernoulli", 0, 0.3),
        ("half_normal", -2, 9),
        ("zeta", -1.25, 3),
        ("laplace", -2, 1),
    ],
)
def test_gradient_in_eta(name, eta, x):
    case = CASES[name]
    with jax.enable_x64(True):
        slopes = jax.jit(jax.jacrev(case.family.definition.log_tails))(float(eta), float(x))
    with mp.workdps(DIGITS):
        step = mp.mpf(1e-12)
        above, below = (case.exact(eta + h, mp.mpf(x)) for h in (step, -step))
        expected = [float((a - b) / (2 * step)) for a, b in zip(above, below, strict=True)]
    np.testing.assert_allclose(slopes, expected, rtol=1e-12)
