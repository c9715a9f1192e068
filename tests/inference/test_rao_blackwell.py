import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import integrate, optimize, stats

import expfam_jax as ef
from expfam_jax.inference import rao_blackwell
from tests.checks import assert_close
from tests.slow import needs_every_family

F = ef.families
POSITIVE = np.array([0.4, 1.1, 2.9, 0.7, 1.6])
DIE = ef.Family.from_support(lambda x: (x / 10, x * x), ef.support.integers(-1, 3), jnp.sin)


def first(x):
    return x[0]


def first_is_zero(x):
    return x[0] == 0


def first_is_small(x):
    return x[0] < 0.8


def mixed(x):
    return {"largest": x.max(), "pair": x[0] * x[-1] ** 2}


def assert_within_error(found, truth):
    assert found.method == "sampling"
    assert np.all(np.abs(found.value - truth) < 4 * found.error)


def test_the_first_row_becomes_the_mean(precision, rng):
    x = rng.gamma(2, size=(3, 1000))
    for family in (F.normal(1.0), ef.Family(jnp.exp, lambda x: x)):
        found = rao_blackwell(first, family, precision(x))
        assert_close(found.value, x.mean(1), precision.rtol / 100)
        assert not found.error.any()
        assert set(found.method) == {"symmetry"}


def test_a_poisson_zero_is_exact_at_any_n(precision, rng):
    x = rng.poisson(1.5, (3, 20_000)) * np.array([[1], [1], [0]])
    found = rao_blackwell(first_is_zero, F.poisson(), precision(x))
    assert_close(found.value, (1 - 1 / 20_000) ** x.sum(1), precision.rtol / 100)
    assert not found.error.any()
    assert found.exact.all()


def test_few_rows_of_many_lengths_share_their_code(rng, compilations):
    counts, waits = rng.poisson(1.5, (9, 64)), rng.exponential(size=64)
    for n in range(33, 65):
        found = rao_blackwell(first_is_zero, F.poisson(), counts[:, :n])
        assert_close(found.value, (1 - 1 / n) ** counts[:, :n].sum(1))
        found = rao_blackwell(first_is_small, F.exponential(), waits[:n], draws=1000)
        assert_within_error(found, share_truth(waits[:n], 1, 0.8))
    assert len(compilations) <= 12


@pytest.mark.parametrize(
    "estimator",
    [lambda x: x[0] * len(x) / 3, lambda x: (x * np.array([1.0, 2, 3]))[0], lambda x: x[-1]],
)
def test_an_estimator_that_knows_its_length_is_given_that_length(estimator):
    assert_close(rao_blackwell(estimator, F.poisson(), [0, 5, 1]).value, 2)


COUNTS = {
    "geometric": (F.geometric(), [1, 4, 2, 1], range(1, 6), lambda x: 1),
    "binomial": (F.binomial(3), [3, 0, 2, 3], range(4), stats.binom(3, 0.5).pmf),
    "categorical": (F.categorical(3), [0, 2, 2, 1], range(3), lambda x: 1),
    "from_support": (DIE, [-1, 2, 0, 3], range(-1, 4), lambda x: np.exp(np.sin(x))),
    "poisson": (F.poisson(), [0, 3, 1, 2], range(7), stats.poisson(1).pmf),
    "negative_binomial": (
        F.negative_binomial(0.4),
        [0, 3, 1, 2],
        range(7),
        stats.nbinom(0.4, 0.5).pmf,
    ),
    "log_series": (F.log_series(), [1, 4, 2, 1], range(1, 6), lambda x: 1 / x),
    "truncated": (ef.truncated(F.poisson(), 1, 3), [1, 3, 2, 1], range(1, 4), stats.poisson(1).pmf),
}


@pytest.mark.parametrize("name", COUNTS)
def test_sums_match_brute_force(name, request):
    needs_every_family(request, list(COUNTS).index(name) > 3)
    family, x, values, h = COUNTS[name]
    t = {v: np.hstack(jax.tree.leaves(family.statistic(np.float64(v)))) for v in values}
    samples = np.array(
        [
            y
            for y in itertools.product(values, repeat=len(x))
            if np.allclose(sum(t[v] for v in y), sum(t[v] for v in x))
        ]
    )
    weights = np.broadcast_to(h(samples), samples.shape).prod(1)
    truth = {
        key: np.average([mixed(y)[key] for y in samples], weights=weights)
        for key in mixed(samples[0])
    }
    found = rao_blackwell(mixed, family, x)
    assert found.method == "sum"
    assert_close(found.value, truth, 1e-12)


@pytest.mark.parametrize("name", COUNTS)
def test_rows_that_only_pad_a_sample_are_not_counted(name, request):
    needs_every_family(request, name != "categorical")
    family, x, *_ = COUNTS[name]
    x = [*x, x[1]]
    padded = rao_blackwell(lambda x: x[0] * x[2] ** 2, family, x)
    assert_close(padded.value, rao_blackwell(mixed, family, x).value["pair"], 1e-12)


def share_of_ones(x):
    return (x == 1) @ jnp.linspace(0, 2 / len(x), len(x))


@pytest.mark.parametrize(
    ("family", "x", "truth"),
    [
        (F.negative_binomial(2.0), [1, 0, 5] * 6, stats.betabinom(36, 2, 34).pmf(1)),
        (F.binomial(5), [1, 0, 5] * 6, stats.hypergeom(90, 36, 5).pmf(1)),
        (F.categorical(3), [1, 0, 2] * 6, 1 / 3),
        (ef.truncated(F.poisson(), 0), [1, 0, 5] * 6, stats.binom(36, 1 / 18).pmf(1)),
    ],
    ids=["negative_binomial", "binomial", "categorical", "lattice"],
)
def test_counts_too_many_to_list_are_sampled(family, x, truth):
    assert_within_error(rao_blackwell(share_of_ones, family, x, draws=10_000), truth)


def test_rows_of_a_table_keep_their_own_totals():
    x = np.array([[3, 0, 1], [0, 9, 2], [1, 1, 0]])
    found = rao_blackwell(lambda x: x[1] ** 2, F.multinomial(3), x)
    assert_close(found.value, [stats.hypergeom(17, total, 11).moment(2) for total in x.sum(0)])


def test_spins_lie_on_a_lattice():
    """Two spins have four states and three statistics, so T leaves only the order of the rows."""
    x = np.array([[1, 1], [1, -1], [-1, 1], [1, 1]])
    found = rao_blackwell(lambda x: x[0, 0] * x[1, 1], F.ising(), x)
    assert_close(found.value, np.mean([a[0] * b[1] for a, b in itertools.permutations(x, 2)]))


def normal_truth(x, c):
    n, length = len(x), np.sqrt(len(x) - 1) * x.std()
    return stats.beta(n / 2 - 1, n / 2 - 1, -length, 2 * length).cdf(c - x.mean())


def share_truth(t, shape, c):
    return stats.beta(shape, shape * (len(t) - 1)).cdf(c / t.sum())


def inverse_gaussian_truth(x, c):
    """From the density of one row times that of the sums of the others."""
    n, mean = len(x), x.mean()
    v = (1 / x - 1 / mean).sum()

    def density(y):
        rest = 1 - n * (y - mean) ** 2 / (v * y * mean * (n * mean - y))
        return (y * (n * mean - y)) ** -1.5 * rest.clip(0) ** ((n - 4) / 2)

    grid = np.linspace(0, n * mean, 200_001)[1:-1]
    return np.average(grid < c, weights=density(grid))


CONTINUOUS = {
    "normal": (F.normal(), normal_truth(POSITIVE, 0.8)),
    "weibull": (F.weibull(1.7), share_truth(POSITIVE**1.7, 1, 0.8**1.7)),
    "inverse_gaussian": (F.inverse_gaussian(), inverse_gaussian_truth(POSITIVE, 0.8)),
    "known_variance": (F.normal(2.0), stats.norm(POSITIVE.mean(), 1.5**0.5).cdf(0.8)),
    "log_normal": (F.log_normal(), normal_truth(np.log(POSITIVE), np.log(0.8))),
    "exponential": (F.exponential(), share_truth(POSITIVE, 1, 0.8)),
    "maxwell": (F.maxwell(), share_truth(POSITIVE**2, 1.5, 0.8**2)),
    "levy": (F.levy(), 1 - share_truth(1 / POSITIVE, 0.5, 1 / 0.8)),
    "pareto": (F.pareto(0.3), share_truth(np.log(POSITIVE / 0.3), 1, np.log(0.8 / 0.3))),
    "laplace": (F.laplace(), (1 + share_truth(POSITIVE, 1, 0.8)) / 2),
    "curved": (ef.curved(F.exponential(), lambda t: -t * t, 1.0), share_truth(POSITIVE, 1, 0.8)),
}


@pytest.mark.parametrize("name", CONTINUOUS)
def test_draws_match_closed_forms(name, precision, request):
    needs_every_family(request, list(CONTINUOUS).index(name) > (2 if precision.double else 0))
    family, truth = CONTINUOUS[name]
    found = rao_blackwell(first_is_small, family, precision(POSITIVE))
    assert_within_error(found, truth)
    assert found.error < 0.005 * np.sqrt(truth * (1 - truth))


def test_gamma_rows_given_their_sum_and_product():
    """With three rows, the density of the first is 1 / (x₁ |x₂ − x₃|)."""
    x = np.array([0.02, 1.1, 2.9])

    def squared_difference(y):
        return (x.sum() - y) ** 2 - 4 * x.prod() / y

    ends = [optimize.brentq(squared_difference, *pair) for pair in ((1e-9, 1), (1, x.sum()))]
    masses = [
        integrate.quad(lambda y: 1 / (y * np.sqrt(squared_difference(y))), *pair)[0]
        for pair in ((ends[0], 0.8), (0.8, ends[1]))
    ]
    assert_within_error(rao_blackwell(first_is_small, F.gamma(), x), masses[0] / sum(masses))


def test_vectors_keep_their_scatter_far_from_the_origin(rng):
    x = rng.normal(size=(5, 2)) @ [[1, 0.5], [0, 2]] + 1e9

    def outer(x):
        return jnp.outer(x[0] - 1e9, x[0] - 1e9)

    found = rao_blackwell(outer, F.multivariate_normal(), x, draws=10_000)
    assert_within_error(found, (x - 1e9).T @ (x - 1e9) / 5)


def test_applied_twice_it_changes_nothing():
    def once(x):
        return rao_blackwell(first_is_small, F.normal(), x).value

    twice = rao_blackwell(once, F.normal(), POSITIVE)
    assert (twice.value, twice.error, twice.method) == (once(POSITIVE), 0, "unchanged")
    assert_close(once(POSITIVE[::-1]), once(POSITIVE))

    # Under another family the inner mean is no function of T.
    def mean(x):
        return rao_blackwell(first, F.normal(), x).value

    assert rao_blackwell(mean, F.half_normal(), POSITIVE, draws=100).method == "sampling"


@pytest.mark.parametrize(
    ("estimator", "method", "truth"),
    [
        (lambda x: 0.75 ** x.sum(), "unchanged", 0.75**6),
        (lambda x: 3 * x[:2] @ jnp.array([1.0, -2.0]) + 1, "symmetry", -3.5),
        (lambda x: (x[0] == 0) * x.sum(), "sum", 6 * 0.75**6),
        (lambda x: jnp.floor(x / 6)[2], "sum", 0.25**6),
    ],
)
def test_shortcuts_are_taken_only_where_they_hold(estimator, method, truth):
    found = rao_blackwell(estimator, F.poisson(), [0, 3, 1, 2])
    assert found.method == method
    assert_close(found.value, truth)


def test_a_rare_event_is_not_called_exact():
    found = rao_blackwell(first_is_small, F.normal(), POSITIVE + 1e3)
    assert found.value == 0
    assert found.error > 0
    assert not found.exact


def test_under_jit_each_sample_is_summed_or_sampled():
    x = jnp.array([[0, 1, 0, 2], [200, 100, 150, 50], [0, 1, -1, 2]])
    found = jax.jit(jax.vmap(lambda x: rao_blackwell(jnp.var, F.poisson(), x, draws=2000)))(x)
    assert found.method[:2].tolist() == ["sum", "sampling"]
    assert np.isnan(found.value[2])
    assert np.all(np.abs(found.value - x.sum(1) * 3 / 16)[:2] < 4 * found.error[:2] + 1e-6)


def test_refusals():
    with pytest.raises(ValueError, match=r"cannot be drawn given T.*normal.*lattice"):
        rao_blackwell(jnp.max, F.beta(), POSITIVE / 3)
    with pytest.raises(ValueError, match="totals of 2,000 rows are too many"):
        rao_blackwell(jnp.max, F.log_series(), np.full(2000, 3))
    with pytest.raises(ValueError, match="In row 1, x is -1"):
        rao_blackwell(first, F.poisson(), [0, -1, 1, 2])
    with pytest.raises(TypeError, match="written with jax"):
        rao_blackwell(lambda x: float(x[0]), F.poisson(), [0, 1, 1, 2])
    with pytest.warns(ef.FitWarning, match="BAD_DATA: 1, at 1"):
        found = rao_blackwell(first, F.poisson(), [[0, 1], [np.nan, 1]])
    assert_close(found.value, [0.5, np.nan])
