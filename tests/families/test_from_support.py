"""Families whose A is a sum or an integral, against the closed forms."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import integrate, optimize, special, stats

import expfam_jax as ef
from tests.checks import assert_close, flat
from tests.slow import needs_every_family

S, from_support = ef.support, ef.Family.from_support
NORMAL = from_support(lambda x: (x, x * x), S.interval())
QUARTIC = from_support(lambda x: (x, x**2, x**3, x**4), S.interval())
NAN = np.nan


def log_partition(family, etas):
    with jax.enable_x64(True):
        columns = [jnp.asarray(column, float) for column in np.transpose(etas)]
        return np.asarray(jax.jit(jax.vmap(family.log_partition))(tuple(columns)))


def two_peaks(a, b, c):
    x, step = np.linspace(-2, 2, 400_001, retstep=True)
    x, step = (part * np.sqrt(b / -c / 2) for part in (x, step))
    return special.logsumexp(a * x + b * x**2 + c * x**4) + np.log(step)


def bessel(p, a, b):
    z = 2 * np.sqrt(a * b)
    return np.log(2 * special.kve(p + 1, z)) - z + (p + 1) / 2 * np.log(b / a)


# A statistic, its support, the exact A, points of the domain, and points outside it.
CASES = {
    "narrow, far and in any units": (
        lambda x: (x, x * x),
        S.interval(),
        lambda a, b: -a * a / 4 / b + np.log(-np.pi / b) / 2,
        [(0, -0.5), (1000, -0.5), (-1e15, -5e23), (1e-8, -5e-21), (0, -1e100)],
        [(0, 0), (1, 1e-9), (-1, 0)],
    ),
    "singular at 0": (
        lambda x: (jnp.log(x), x),
        S.interval(0),
        lambda a, b: special.gammaln(a + 1) - (a + 1) * np.log(-b),
        [(1, -1), (-0.5, -2), (-0.999, -1e9), (1e-6 - 1, -1), (1e4, -1e-6), (1e8, -1)],
        [(-1, -1), (-1.1, -1), (1, 0), (1, 1e-9)],
    ),
    "singular at 1, where the floats are sparse": (
        lambda x: (jnp.log(x), jnp.log1p(-x)),
        S.interval(0, 1),
        lambda a, b: special.betaln(a + 1, b + 1),
        [(0, 0), (-0.5, -0.5), (-0.99, -0.99), (3, -0.9), (1e5, 1e5), (1e4, -0.5)],
        [(0, -1), (-1.01, 3)],
    ),
    "a heavy tail on the left": (
        lambda x: (jnp.log(-x),),
        S.interval(high=-1),
        lambda a: -np.log(-a - 1),
        [(-3,), (-1.01,), (-1e4,)],
        [(-1,), (0,)],
    ),
    "kinks": (
        lambda x: (abs(x), abs(x - 1)),
        S.interval(),
        lambda a, b: np.log(-2 / (a + b)),
        [(-1, 0), (0, -1), (0, -1e3), (-1e-9, 0)],
        [(1, -1)],
    ),
    "a narrow core with heavy tails": (
        lambda x: (jnp.log1p((x - 100) ** 2),),
        S.interval(),
        lambda a: special.betaln(0.5, -a - 0.5),
        [(-1,), (-3,), (-0.6,)],
        [(-0.5,)],
    ),
    "two peaks far apart": (
        lambda x: (x, x**2, x**4),
        S.interval(),
        two_peaks,
        [(0, 20, -1), (1e-3, 2, -1e-6), (-1e-3, 2, -1e-6), (-10, 2, -1e-6), (0.1, 200, -1)],
        [(0, -1, 1e-30)],
    ),
    "an essential singularity": (
        lambda x: (jnp.log(x), x, 1 / x),
        S.interval(0),
        bessel,
        [(0, -1, -1), (-3, -1e-9, -1), (1, -1, -1e-20), (1, -1e3, -1e3)],
        [(1, -1, 1e-20)],
    ),
    "Poisson sums": (
        lambda x: (x, ef.special.gammaln(x + 1)),
        S.integers(0),
        lambda a, _: np.exp(a),
        [(np.log(rate), -1) for rate in (0.1, 3, 100, 1e4, 1e6, 1e9)],
        [(-0.14, 1e-5)],  # its terms fall for as far as the floats go
    ),
    "long sums": (
        lambda x: (x, jnp.log(x)),
        S.integers(1),
        lambda a, b: -np.log(np.expm1(-a)) if a else np.log(special.zeta(-b)),
        [(-50, 0), (-1e-2, 0), (-1e-6, 0), (-1e-20, 0), (0, -3), (0, -1.5)],
        [(0, 0), (1e-9, 0), (0, -1)],
    ),
    "terms that are not smooth": (
        lambda x: (x, x % 2, x == 50),
        S.integers(0),
        lambda a, b, c: np.log(
            (1 + np.exp(a + b)) / -np.expm1(2 * a) + np.exp(50 * a) * np.expm1(c)
        ),
        [(-0.1, 1, 0), (-0.01, 1, 3)],
        [],
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_log_partition(case):
    statistic, support, exact, inside, outside = CASES[case]
    expected = [exact(*eta) for eta in inside] + [NAN] * len(outside)
    found = log_partition(from_support(statistic, support), inside + outside)
    assert_close(found, expected, 1e-10, atol=1e-10)


def test_the_normal_matches_its_closed_form_to_1000_deviations_from_zero(rng):
    normal = ef.families.normal()
    means, sds = np.meshgrid([0, 0.5, 30, 1000, -1000], [1e-6, 1, 1e6])
    x = sds[..., None] * (means[..., None] + rng.normal(size=100))
    ours, exact = ef.fit(NORMAL, x), ef.fit(normal, x)
    assert ours.converged.all()
    assert_close((ours.eta, ours.log_likelihood), (exact.eta, exact.log_likelihood), 1e-8)
    assert_close(NORMAL.mean(exact.eta), normal.mean(exact.eta), 1e-8)
    assert_close(NORMAL.fisher(exact.eta), normal.fisher(exact.eta), 1e-8)
    far = x[..., 0] + 30 * sds
    assert_close(NORMAL.log_sf(exact.eta, far), normal.log_sf(exact.eta, far), 1e-8)


def test_accuracy_out_of_reach_is_imprecise(rng, precision, request):
    needs_every_family(request, not precision.double)
    offsets = np.array([[3], [1e7 if precision.double else 1e3]])
    x = offsets + rng.normal(size=100)
    with pytest.warns(ef.FitWarning, match="IMPRECISE: 1, at 1"):
        result = ef.fit(NORMAL, precision(x))
    assert_close(result.eta[1][0], -0.5 / x[0].var(), precision.rtol)
    assert np.isnan(result.eta[1][1])


def test_a_density_of_maximum_entropy_has_the_given_moments():
    moments = (0.2, 1.3, 0.3, 2.4)
    eta = QUARTIC.natural_from_mean(moments)
    x = np.linspace(-8, 8, 4001)
    density = np.exp(np.polyval([*eta[::-1], 0], x))
    assert_close([(density * x**k).sum() / density.sum() for k in range(1, 5)], list(moments))


def test_quartics_fit_ordinary_samples_wherever_they_lie(rng, request):
    needs_every_family(request)
    two = rng.normal(np.repeat([-2, 2], 100))
    x = np.array([rng.uniform(size=200), two + 20, two * 1e-6, rng.normal(3, 1, 200)])
    result = ef.fit(QUARTIC, x)
    assert_close(QUARTIC.mean(result.eta), tuple((x**k).mean(1) for k in range(1, 5)), 1e-6)


def test_polynomials_on_five_points_are_the_multinomial(rng):
    powers = np.arange(1, 5)
    family = from_support(lambda x: x ** jnp.asarray(powers, x.dtype), S.points(range(5)))
    x = rng.choice(5, 300, p=[0.1, 0.3, 0.2, 0.15, 0.25])
    result = ef.fit(family, x)
    assert_close(np.exp(result.log_prob(np.arange(5))), np.bincount(x) / 300)
    assert_close(family.cdf(result.eta, [-1, 1.5, 4]), [0, (x < 2).mean(), 1])
    assert_close(family.quantile(result.eta, family.cdf(result.eta, np.arange(5))), np.arange(5))
    with pytest.warns(ef.FitWarning, match="NO_MLE"):
        limit = ef.fit(family, x[x != 2])
    assert_close(limit.log_prob(0), np.log((x == 0).sum() / (x != 2).sum()), 1e-6)


def test_points_may_be_vectors_or_fractions():
    corners = from_support(lambda x: x, S.points([(0, 0), (1, 0), (0, 1)]))
    x = [[0, 0], [1, 0], [1, 0], [0, 1], [0, 1], [0, 1]]
    assert_close(ef.fit(corners, x).eta, np.log([2, 3]))
    assert corners.sample(0, np.zeros(2), 5).shape == (5, 2)
    assert_close(corners.entropy(np.zeros(2)), np.log(3))
    halves = from_support(lambda x: x, S.points([0.5, 1.5, 4]))
    assert_close(halves.sf(0.0, [0.4, 0.5, 1.6, 4]), [1, 2 / 3, 1 / 3, 0])


def test_an_atom_and_a_base_measure(request):
    needs_every_family(request)
    hurdle = from_support(lambda x: (x > 0, x), S.interval(0, atom=True), lambda x: x * 0 + 2)
    x = np.array([0, 0, 0, 1.0, 2.0, 6.0, 3.0])
    eta = ef.fit(hurdle, x).eta
    assert_close(hurdle.sf(eta, [0, 3]), 4 / 7 * np.exp([0, -1]))
    assert_close(hurdle.quantile(eta, [0.4, 1 - 4 / 7 / np.e]), [0, 3])
    assert (hurdle.sample(0, eta, 20_000) == 0).mean() == pytest.approx(3 / 7, abs=0.015)


def test_draws_follow_two_peaks():
    eta = (0.3, 8.0, 0.0, -1.0)
    x = np.linspace(-4, 4, 8001)
    total = integrate.cumulative_simpson(np.exp(np.polyval([*eta[::-1], 0], x)), x=x, initial=0)
    draws = QUARTIC.sample(1, eta, 50_000)
    assert stats.kstest(draws, lambda at: np.interp(at, x, total / total[-1])).pvalue > 1e-3


def test_draws_of_counts_with_a_wide_range():
    geometric = from_support(lambda x: x, S.integers(1))
    chances = np.array([0.4, 1e-4])
    for p, x in zip(chances, geometric.sample(2, np.log1p(-chances), 50_000), strict=True):
        edges = np.unique(stats.geom.ppf(np.linspace(0, 0.98, 30), p))
        counts = np.bincount(np.searchsorted(edges, x))[1:]
        assert (
            stats.chisquare(counts, 50_000 * np.diff([*stats.geom.cdf(edges, p), 1])).pvalue > 1e-3
        )


def test_the_gradient_in_a_bound_and_the_data(rng, request):
    needs_every_family(request)

    @ef.family_factory(high=S.interval(0))
    def bounded(high):
        return from_support(lambda x: x, S.interval(0, high))

    x = rng.uniform(0, 1, 30)

    def exact(high, shift):
        def excess(eta):
            return high / -np.expm1(-eta * high) - 1 / eta - (x + shift).mean()

        return optimize.brentq(excess, -50, -0.01, xtol=1e-14)

    with jax.enable_x64(True):
        found = jax.jit(jax.grad(lambda h, s: ef.fit(bounded(h), x + s).eta, (0, 1)))(2.0, 0.0)
    assert_close(flat(found), optimize.approx_fprime([2, 0], lambda v: exact(*v), 1e-7), 1e-5)


def test_bad_supports_are_refused():
    with pytest.raises(TypeError, match="from_support needs a support="):
        from_support(jnp.log, S.simplex())
    with pytest.raises(ValueError, match="low end must lie below"):
        S.interval(2, 1)
    with pytest.raises(ValueError, match="finite numbers"):
        S.points([])


def test_the_same_parts_make_the_same_pytree():
    first, second = (from_support(jnp.log, S.interval(1)) for _ in range(2))
    assert jax.tree.structure(first) == jax.tree.structure(second)
