"""Order, weights, splitting, batching and units leave a fit as it is: every family and verb."""

import jax
import numpy as np
import pytest

import expfam_jax as ef
from tests.checks import assert_close
from tests.families.registry import REGISTRY
from tests.slow import needs_every_family
from tests.stress.variants import (
    DISTINCT,
    LARGE,
    OTHER,
    REPEATED,
    SMALL,
    WEIGHTED,
    Variants,
    times,
)

FREE_SIZE = "negative_binomial_free_size"
IN_DEPTH = {"gamma", "normal", "multivariate_normal", "binomial"}  # in the default run

# The power of y's unit in the predictor, under the default link.
PREDICTOR_POWERS = {
    **dict.fromkeys(["normal", "normal_known_variance", "levy"], 1),
    **dict.fromkeys(["gamma", "exponential", "laplace"], -1),
    **dict.fromkeys(["inverse_gaussian", "half_normal", "rayleigh", "maxwell"], -2),
    "weibull": -1.7,
    "pareto": 0,
}
REGRESSED = [
    *PREDICTOR_POWERS,
    *["bernoulli", "binomial", "poisson", "geometric", "negative_binomial", FREE_SIZE, "tweedie"],
    *["log_series", "zeta", "borel", "chi", "chi_squared", "continuous_bernoulli"],
    *["categorical", "categorical_wide", "multinomial", "multinomial_ragged"],
]

# A mixture's second member has these parameters. For the rest, the first is 8 times as large.
APART = {
    **dict.fromkeys(["bernoulli", "binomial", "continuous_bernoulli"], {"p": 0.9}),
    **dict.fromkeys(["categorical", "multinomial", "multinomial_ragged"], {"p": [0.8, 0.1, 0.1]}),
    **dict.fromkeys(["half_normal", "laplace", "levy"], {"scale": 100.0}),
    "categorical_wide": {"p": [0.15] * 5 + [0.05] * 5},
    "log_normal": {"mean": 5.0},
    "geometric": {"p": 0.02},
    "log_series": {"p": 0.999},
    "zeta": {"exponent": 1.3},
    "borel": {"rate": 0.97},
    "von_mises": {"loc": -0.6},
    "von_mises_fisher": {"direction": [-2 / 7, 3 / 7, -6 / 7]},
    "conway_maxwell_poisson": {"rate": 10.0},
    "generalized_inverse_gaussian": {"a": 0.005, "b": 120.0},
    "truncated_normal": {"mean": 4.0, "variance": 0.03},
}
# Mixtures of these are members again, or nearly so, and only the likelihood is determined.
FLAT = {"bernoulli", "categorical", "categorical_wide"}


@pytest.fixture(autouse=True)
def _release_compiled_code(request):
    yield
    if request.config.getoption("--every-family"):
        jax.clear_caches()


def draw(name, rng):
    return REGISTRY["negative_binomial" if name == FREE_SIZE else name].draw(rng, 2 * DISTINCT)


def lane(found, index):
    return jax.tree.map(lambda leaf: np.asarray(leaf, float)[index], found)


def assert_alike(found, expected, rtol):
    """An entry near zero is judged by the largest of its array."""
    for (path, a), e in zip(
        jax.tree.leaves_with_path(found), jax.tree.leaves(expected), strict=True
    ):
        size = np.abs(np.nan_to_num(e)).max()
        np.testing.assert_allclose(a, e, rtol, rtol * size, err_msg=jax.tree_util.keystr(path))


def assert_lanes_agree(found, rtol):
    assert_close(found["status"], ef.Status.CONVERGED)
    for index in range(OTHER):
        assert_alike({index: lane(found, index)}, lane(found, REPEATED), rtol)


def long_table(variants, *arrays):
    """The rows that count, in no order, with their weights and their lanes."""
    places = np.random.default_rng(0).permutation(np.argwhere(variants.weights > 0)).T
    return *(array[*places] for array in (*arrays, variants.weights)), places[0]


def read(result, *fields):
    return {field: getattr(result, field) for field in ("status", "n", "log_likelihood", *fields)}


def in_first_units(variants, drawn, found):
    moved = {
        field: variants.convert(found[field], -1, moves=field == "params")
        for field in found.keys() & {"params", "stderr"}
    }
    return (
        found | moved | {"log_likelihood": found["log_likelihood"] + variants.log_jacobian(drawn)}
    )


def plain(found):
    return jax.tree.map(lambda leaf: np.asarray(leaf, float), found)


@pytest.mark.parametrize("name", [*REGISTRY, FREE_SIZE])
def test_fit(name, precision, rng, request):
    in_depth = name in IN_DEPTH
    variants, drawn = Variants.of(name, rng, 1e30 if precision.double else 1e6), draw(name, rng)
    family, rtol = variants.family(), 1e-9 if precision.double else 1e-3
    cheap = precision.double and family.definition.centring and not family.definition.summed
    needs_every_family(request, not (in_depth or cheap))
    drawn[:DISTINCT] = drawn[np.argsort(drawn.reshape(len(drawn), -1)[:DISTINCT, 0])]
    x, weights = variants.lay_out(drawn), variants.weights

    def fit(*given, **options):
        return plain(read(ef.fit(*given, **options), "params", "stderr"))

    found = fit(family, precision(x), weights=precision(weights))
    assert_lanes_agree(in_first_units(variants, drawn, found), rtol)

    def assert_same(other):
        for index in range(len(x)):
            assert_alike(lane(other, index), lane(found, index), rtol)

    if name != FREE_SIZE:  # the rows are sorted, so the parts are unlike, and one is empty
        part = np.digitize(np.arange(x.shape[1]), [30, 60, 60])
        summaries = (
            ef.summarize(family, precision(x), weights=precision(weights * (part == k)))
            for k in range(4)
        )
        assert_same(fit(family, sum(summaries)))
    if not (in_depth and precision.double or request.config.getoption("--every-family")):
        return
    alone = precision(x[REPEATED, weights[REPEATED] > 0])
    assert_alike(fit(variants.family(REPEATED), alone), lane(found, REPEATED), rtol)
    rows, weight, label = long_table(variants, x)
    assert_same(fit(family, precision(rows), weights=precision(weight), groups=label))
    chunks = ef.Chunks([alone[:60], alone[:0], alone[60:120], alone[120:]])
    assert_alike(fit(variants.family(REPEATED), chunks), lane(found, REPEATED), rtol)


def regression(name, precision, rng):
    """The variants, their designs and responses, and the unit of each coefficient."""
    variants = Variants.of(name, rng, 1e20 if precision.double else 1e4)
    if name not in PREDICTOR_POWERS:
        variants = variants._replace(unit=np.ones_like(variants.unit))
    design = np.column_stack([np.ones(2 * DISTINCT), rng.uniform(-1, 1, 2 * DISTINCT)])
    columns = np.ones((len(variants.unit), 2))
    columns[[SMALL, LARGE]] = [[0.3, 1e5], [7, 1e-5]]
    X = variants.lay_out(design, 1) * columns[:, None]
    unit = times(variants.unit ** PREDICTOR_POWERS.get(name, 0), 1 / columns)
    return variants, X, draw(name, rng), unit


def glm(family, X, y, weights, precision, **options):
    result = ef.glm(family, precision(X), precision(y), weights=precision(weights), **options)
    return plain(read(result, "coef", "stderr"))


@pytest.mark.parametrize("name", REGRESSED)
def test_glm(name, precision, rng, request):
    needs_every_family(request, name != ("gamma" if precision.double else "poisson"))
    variants, X, drawn, unit = regression(name, precision, rng)
    y, rtol = variants.lay_out(drawn), 1e-6 if precision.double else 2e-3
    found = glm(variants.family(), X, y, variants.weights, precision)
    alike = found | {"log_likelihood": found["log_likelihood"] + variants.log_jacobian(drawn)}
    for field in ("coef", "stderr"):
        alike[field] = found[field].reshape(len(unit), -1, 2) / unit[:, None]
    assert_lanes_agree(alike, rtol)
    given = X[WEIGHTED], y[WEIGHTED], variants.weights[WEIGHTED]
    assert_alike(glm(variants.family(WEIGHTED), *given, precision), lane(found, WEIGHTED), rtol)


@pytest.mark.parametrize("name", ["gamma", "exponential", "categorical", FREE_SIZE])
def test_glm_by_groups(name, precision, rng, request):
    needs_every_family(request)
    variants, X, drawn, _ = regression(name, precision, rng)
    family, y = variants.family(), variants.lay_out(drawn)
    *table, label = long_table(variants, X, y)
    found = glm(family, *table, precision, groups=label)
    expected = glm(family, X, y, variants.weights, precision)
    for index in range(len(X)):
        assert_alike(lane(found, index), lane(expected, index), 1e-6 if precision.double else 2e-3)


def mixture(name, precision, rng):
    """The variants, rows from two members, and a start at those members in each lane's unit."""
    entry, variants = REGISTRY[name], Variants.of(name, rng, 1e20 if precision.double else 1e4)
    key, value = next(iter(entry.params.items()))
    second = entry._replace(params=entry.params | APART.get(name, {key: np.multiply(8, value)}))
    drawn = rng.permutation(np.concatenate([e.draw(rng, DISTINCT) for e in (entry, second)]))
    lanes = len(variants.unit)
    init = {key: [[value, second.params[key]]] * lanes for key, value in entry.params.items()}
    return variants, drawn, variants.convert(init | {"weights": [[0.4, 0.6]] * lanes}, 1)


def em(name, family, x, **options):
    result = ef.em(ef.latent.mixture(family, 2), x, **options)
    return plain(read(result, *["params"] * (name not in FLAT)))


# Two Isings have more parameters than three spins have states, and their best fit is at infinity.
@pytest.mark.parametrize("name", [name for name in REGISTRY if name != "ising"])
def test_em(name, precision, rng, request):
    needs_every_family(
        request, name not in (["gamma", "tweedie", "zeta"] if precision.double else ["normal"])
    )
    variants, drawn, init = mixture(name, precision, rng)
    x, weights, init = precision((variants.lay_out(drawn), variants.weights, init))
    found = em(name, variants.family(), x, weights=weights, init=init)
    rtol = 1e-5 if precision.double else 1e-2
    assert_lanes_agree(in_first_units(variants, drawn, found), rtol)
    x, weights, init = precision(lane((x, weights, init), WEIGHTED))
    alone = em(name, variants.family(WEIGHTED), x, weights=weights, init=init)
    assert_alike(alone, lane(found, WEIGHTED), rtol)


@pytest.mark.parametrize("name", ["gamma", "poisson", "multivariate_normal"])
def test_em_by_groups_and_chunks(name, precision, rng, request):
    needs_every_family(request)
    variants, drawn, init = mixture(name, precision, rng)
    family, x, init = variants.family(), variants.lay_out(drawn), precision(init)
    expected = em(name, family, precision(x), weights=precision(variants.weights), init=init)
    rows, weights, label = long_table(variants, x)
    found = em(name, family, precision(rows), weights=precision(weights), groups=label, init=init)
    rtol = 1e-5 if precision.double else 1e-2
    for index in range(len(x)):
        assert_alike(lane(found, index), lane(expected, index), rtol)
    chunks = ef.Chunks([precision(part) for part in np.array_split(rows[label == REPEATED], 3)])
    streamed = em(name, family, chunks, init=precision(lane(init, REPEATED)))
    assert_alike(streamed, lane(expected, REPEATED), rtol)
