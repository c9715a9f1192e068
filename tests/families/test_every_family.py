"""The tests that every family of the registry gets."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import expfam_jax as ef
from tests.checks import assert_close, assert_same_fit, flat
from tests.families.registry import REGISTRY
from tests.slow import needs_every_family

ROWS = 200


# These tests are of code that all families share, so by default one of each kind gets them.
in_depth = pytest.mark.usefixtures("_in_depth")
single_in_depth = pytest.mark.usefixtures("_single_in_depth")


@pytest.fixture
def _in_depth(entry, request):
    if not (entry.in_depth or request.config.getoption("--every-family")):
        pytest.skip("needs --every-family")


@pytest.fixture
def _single_in_depth(precision, request):
    if not precision.double:
        request.getfixturevalue("_in_depth")


@pytest.fixture(params=REGISTRY, scope="module")
def entry(request):
    yield REGISTRY[request.param]
    jax.clear_caches()


def statistics(family, x):
    with jax.enable_x64(True):
        parts = jax.tree.leaves(jax.vmap(family.statistic)(jnp.asarray(x)))
    return np.concatenate([np.reshape(np.asarray(part, float), (len(x), -1)) for part in parts], 1)


def perturbed(eta, step):
    leaves, structure = jax.tree.flatten(eta)
    parts = np.split(flat(eta) + step, np.cumsum([np.size(leaf) for leaf in leaves])[:-1])
    return structure.unflatten(map(np.reshape, parts, map(np.shape, leaves)))


def test_the_registry_covers_the_catalogue():
    assert {entry.family.name for entry in REGISTRY.values()} >= set(ef.families.__all__)
    assert len(ef.families.__all__) >= 40


def test_named_parameters_round_trip(entry, precision):
    params = entry.family.params(entry.family.natural(**precision(entry.params)))
    assert list(params) == list(entry.params)
    assert_close(params, entry.params, precision.rtol)


def test_density_matches_scipy(entry, precision, rng):
    family, x = entry.family, entry.draw(rng, ROWS)
    eta = family.natural(**precision(entry.params))
    found = family.log_prob(eta, precision(x))
    assert_close(found, entry.log_density(x), precision.rtol, atol=precision.rtol / 10)
    x[0] = entry.outside
    assert family.log_prob(eta, precision(x))[0] == -np.inf


def test_derivatives_are_the_moments_of_scipys_draws(entry, rng):
    family, x = entry.family, entry.draw(rng, 40_000)
    if family.definition.exposure:
        x = x[x.sum(1) == 1]
    eta, t = family.natural(**entry.params), statistics(family, x)
    centred = t - flat(family.mean(eta))
    powers = (
        centred,
        np.einsum("ni,nj->nij", centred, centred),
        np.einsum("ni,nj,nk->nijk", *[centred] * 3),
    )
    for draws, exact in zip(
        powers, (0, family.covariance(eta), family.cumulant(eta, 3)), strict=True
    ):
        assert (np.abs(draws.mean(0) - exact) <= 5 * draws.std(0) / np.sqrt(len(x))).all()


@in_depth
def test_natural_from_mean_undoes_mean(entry):
    family, eta = entry.family, entry.family.natural(**entry.params)
    assert_close(family.natural_from_mean(family.mean(eta)), eta, atol=1e-12)


@single_in_depth
def test_sampler_draws_what_scipy_draws(entry, precision, rng):
    family = entry.family
    key = 7 if precision.double else jax.random.key(7)
    ours = np.asarray(family.sample(key, family.natural(**precision(entry.params)), 20_000))
    ours = (np.stack([ours.real, ours.imag], -1) if np.iscomplexobj(ours) else ours).astype(float)
    theirs = entry.draw(rng, 20_000)
    if family.definition.exposure:
        theirs = theirs[theirs.sum(1) == 1]
    assert ours.shape == (20_000, *theirs.shape[1:])
    for a, b in zip(statistics(family, ours).T, statistics(family, theirs).T, strict=True):
        assert stats.ks_2samp(a, b, method="asymp").pvalue > 1e-4


@single_in_depth
def test_tails_and_quantiles_match_scipy(entry, precision, rng, request):
    family, frozen = entry.family, entry.scipy(**entry.params)
    if family.event_ndim:
        with pytest.raises(TypeError, match="is of vectors"):
            family.cdf(family.natural(**entry.params), 0.5)
        return
    needs_every_family(request, not (entry.in_depth or family.definition.log_tails))
    eta, x = family.natural(**precision(entry.params)), np.sort(entry.draw(rng, ROWS))
    lower, upper = frozen.cdf(x), frozen.sf(x)
    if family.name == "von_mises":  # SciPy counts from the point opposite the mode
        lower = frozen.cdf(x) - frozen.cdf(-np.pi)
        upper = 1 - lower
    rtol = max(precision.rtol, 1e-7)  # some of SciPy's tails are integrals
    assert_close(family.cdf(eta, precision(x)), lower, rtol)
    assert_close(np.exp(family.log_sf(eta, precision(x))), upper, rtol, atol=1e-13)
    if family.support.discrete:  # a probability inside each step
        lower = lower - np.exp(entry.log_density(x)) / 2
    found = family.quantile(eta, precision(np.where(x == 0, lower / 2, lower)))
    assert_close(found, x, rtol, atol=0 if precision.double else 1e-4)


def test_entropy_matches_scipy(entry, request):
    family = entry.family
    needs_every_family(request, not (entry.in_depth or family.definition.entropy))
    frozen = entry.scipy(**entry.params)
    expected = stats.entropy(entry.params["p"]) if family.definition.exposure else frozen.entropy()
    assert_close(family.entropy(family.natural(**entry.params)), expected, 1e-6)


@in_depth
def test_it_passes_check_family(entry):
    report = ef.inference.check_family(entry.family)
    assert (report.problems, report.unchecked, report.full_rank) == ([], [], True)


def test_fit_is_the_maximum_of_scipys_likelihood(entry, rng):
    family, samples = entry.family, entry.draw(rng, (3, ROWS))  # one shape, so one compilation
    x, batch = samples[0], ef.fit(family, samples)
    result, errors = batch[0], jax.tree.map(lambda error: error[0], batch.stderr)

    def log_likelihood(step):
        return entry.log_density(x, family.params(perturbed(result.eta, step))).sum()

    assert result.status == ef.Status.CONVERGED
    assert_close(result.log_likelihood, log_likelihood(0), 1e-11)
    assert_close(result.log_prob(x), entry.log_density(x, result.params), atol=1e-12)
    # If `cov` is right, the log-likelihood is −|u|² / 2 along the columns of its square root.
    root, h = np.linalg.cholesky(result.cov), 0.01
    for direction in (*root.T, root.sum(1) / np.sqrt(len(root))):
        above, below = (log_likelihood(s * direction) - result.log_likelihood for s in (h, -h))
        assert abs(above - below) / (2 * h) < 1e-4
        assert (above + below) / h**2 == pytest.approx(-1, rel=1e-3)
    jacobian = np.array(
        [
            flat(family.params(perturbed(result.eta, 1e-4 * column)))
            - flat(family.params(perturbed(result.eta, -1e-4 * column)))
            for column in root.T
        ]
    )
    assert_close(flat(errors), np.linalg.norm(jacobian, axis=0) / 2e-4, 1e-6)


@in_depth
def test_a_and_t_alone_give_the_same_fit(entry, rng):
    family, x = entry.family, entry.draw(rng, ROWS)
    if family.definition.exposure:
        x = rng.multinomial(6, entry.params["p"], ROWS)
    bare = ef.Family(family.log_partition, family.statistic, event_ndim=family.event_ndim)
    assert_close(ef.fit(bare, x).eta, ef.fit(family, x).eta, atol=1e-11)


@in_depth
def test_float32_agrees_with_float64_under_jit(entry, rng):
    x = entry.draw(rng, (3, ROWS)).astype(np.float32)
    single = jax.jit(ef.fit)(entry.family, jnp.asarray(x))
    assert flat(single.params).dtype == np.float32
    assert_same_fit(single, ef.fit(entry.family, x), 5e-4)


@in_depth
def test_order_weights_merging_and_groups_leave_the_fit_alone(entry, rng):
    family, x = entry.family, entry.draw(rng, 100)
    counts = rng.integers(0, 4, len(x))
    rows = np.repeat(x, counts, axis=0)
    expected = ef.fit(family, rows)
    assert_same_fit(ef.fit(family, rng.permutation(rows)), expected)
    x[counts == 0] = np.nan
    assert_same_fit(ef.fit(family, x, weights=counts), expected)
    merged = ef.summarize(family, rows[:70]) + ef.summarize(family, rows[70:])
    assert_same_fit(ef.fit(family, merged), expected)
    both = np.concatenate([rows, entry.draw(rng, len(rows))])
    order = rng.permutation(len(both))
    assert_same_fit(ef.fit(family, both[order], groups=order >= len(rows))[False], expected)


def test_summaries_of_unlike_halves_merge(entry, rng):
    family, x = entry.family, entry.draw(rng, (3, ROWS))
    x[0] = x[0, np.argsort(x[0].reshape(ROWS, -1)[:, 0])]
    merged = ef.summarize(family, x[:, :100]) + ef.summarize(family, x[:, 100:])
    assert_same_fit(ef.fit(family, merged), ef.fit(family, x))


@in_depth
def test_a_prior_acts_as_rows(entry, rng):
    family, x = entry.family, entry.draw(rng, ROWS)
    if family.definition.exposure:
        x = rng.multinomial(1, entry.params["p"], ROWS)
    prior = ef.Prior(family.mean(ef.fit(family, x[:100]).eta), 100)
    posterior, pooled = ef.fit(family, x[100:], prior=prior), ef.fit(family, x)
    assert_close((posterior.params, posterior.stderr), (pooled.params, pooled.stderr))
    assert_close(posterior.log_likelihood, entry.log_density(x[100:], pooled.params).sum())


def test_a_failed_fit_is_named_and_disturbs_no_other(entry, precision, rng, request):
    quick = precision.double or entry.in_depth or entry.family.definition.closed_form
    needs_every_family(request, not quick)
    x = entry.draw(rng, (3, ROWS))
    expected = ef.fit(entry.family, precision(x))
    x[1, 5] = entry.outside
    if entry.degenerate is not None:
        x[2] = entry.degenerate
    with pytest.warns(ef.FitWarning, match="BAD_DATA: 1, at 1"):
        result = ef.fit(entry.family, precision(x))
    found, before = ((r.params, r.stderr, r.log_likelihood) for r in (result, expected))
    for now, then in zip(jax.tree.leaves(found), jax.tree.leaves(before), strict=True):
        assert_close(now[0], then[0], 1e-12 if precision.double else 1e-5)
        assert np.isnan(now[1]).all()
    assert result.status[2] == ef.Status["CONVERGED" if entry.degenerate is None else "NO_MLE"]
    with pytest.raises(ValueError, match="In row 5, x is"):
        ef.summarize(entry.family, precision(x[1]))


@in_depth
def test_gradient_in_the_weights_matches_finite_differences(entry, rng):
    x, direction = entry.draw(rng, ROWS), rng.normal(size=ROWS)

    def loss(step):
        result = ef.fit(entry.family, x, weights=1 + step * direction)
        first = jax.tree.leaves(result.params)[0]
        return first.ravel()[0] + result.log_likelihood / ROWS

    with jax.enable_x64(True):
        derivative = jax.jit(jax.grad(loss))(0.0)
    assert float(derivative) == pytest.approx((loss(1e-4) - loss(-1e-4)) / 2e-4, rel=1e-5)


def test_pickle_and_a_second_construction_give_the_same_pytree(entry):
    structure = jax.tree.structure(entry.family)
    assert jax.tree.structure(entry.make()) == structure
    assert jax.tree.structure(pickle.loads(pickle.dumps(entry.family))) == structure
