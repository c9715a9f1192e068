"""What is particular to the families of vectors and matrices."""

import jax
import jax.numpy as jnp
import mpmath as mp
import numpy as np
import pytest
from scipy import optimize, special, stats

import expfam_jax as ef
from tests.checks import assert_close
from tests.families.registry.vectors import BrokenStick, Spins

F = ef.families
CONVERGED, NO_MLE, IMPRECISE = ef.Status.CONVERGED, ef.Status.NO_MLE, ef.Status.IMPRECISE

pytestmark = pytest.mark.filterwarnings("ignore::expfam_jax.FitWarning")


def resultant(d, kappa):
    """The mean cosine of a von Mises-Fisher distribution."""
    with mp.workdps(40):
        above, below = (mp.hyp0f1(d / 2 + n, kappa**2 / 4, maxterms=10**5) for n in (1, 0))
        return float(kappa / d * above / below)


@pytest.mark.parametrize("d", [2, 1000])
def test_von_mises_fisher_over_all_concentrations(d):
    family, kappa = F.von_mises_fisher(), np.array([1e-8, 0.1, 3, 24, 700, 1e5, 1e8])
    direction = np.linspace(-1, 2, d) / np.linalg.norm(np.linspace(-1, 2, d))
    eta, cosine = kappa[:, None] * direction, np.array([resultant(d, k) for k in kappa])
    assert_close(family.mean(eta) @ direction, cosine, 1e-14)
    found = family.natural_from_mean(cosine[:, None] * direction) @ direction
    assert (np.abs(found / kappa - 1) < 1e-14 + 4e-15 / (1 - cosine)).all()
    with mp.workdps(40):
        order = mp.mpf(d) / 2 - 1
        at_mode = [
            k + mp.log(k**order / mp.besseli(order, k, maxterms=10**5) / (2 * mp.pi) ** (order + 1))
            for k in map(mp.mpf, kappa)
        ]
    error = family.log_prob(eta, direction) - np.array(at_mode, float)
    assert (np.abs(error) < 4e-15 * (kappa + d)).all()
    draws = family.sample(0, eta, 300) @ direction
    assert (np.abs(draws.mean(1) - cosine) < 4 * draws.std(1) / np.sqrt(300)).all()


def test_directions_that_cancel_are_uniform():
    result = ef.fit(F.von_mises_fisher(), np.concatenate([np.eye(4), -np.eye(4)]))
    assert result.status == CONVERGED
    assert result.params["concentration"] < 1e-30
    assert_close(result.cov, np.eye(4) / 2, atol=1e-12)


def test_tight_directions_that_have_been_through_float32(rng):
    kappa, family = np.array([1e2, 1e5, 1e6, 1e8]), F.von_mises_fisher()
    x = np.stack([stats.vonmises_fisher([0.5] * 4, k).rvs(500, rng) for k in kappa])
    exact, rounded = ef.fit(family, x), ef.fit(family, x.astype(np.float32))
    assert_close(rounded.params["concentration"], exact.params["concentration"], 1e-4)
    assert ef.fit(family, jnp.asarray(x)).status.tolist() == [CONVERGED] + 3 * [IMPRECISE]


@pytest.mark.parametrize(
    ("family", "reference", "k"),
    [(F.wishart(), stats.wishart, 3), (F.inverse_wishart(), stats.invwishart, 6)],
    ids=["wishart", "inverse_wishart"],
)
def test_the_units_of_matrices_do_not_matter(family, reference, k, rng):
    x = reference(k + 3, np.eye(k) + 0.5).rvs(60, rng)
    roots = np.stack([np.ones(k), np.full(k, 1e-10), np.full(k, 1e10), np.logspace(-10, 10, k)])
    units = roots[:, :, None] * roots[:, None]
    result = ef.fit(family, x * units[:, None])
    assert result.converged.all()
    for found in (result.params, result.stderr):
        assert_close(found["df"], found["df"][0], 1e-11)
        assert_close(found["scale"], found["scale"][0] * units, 1e-10)
    frozen = reference(float(result.params["df"][0]), result.params["scale"][0])
    assert_close(result.log_likelihood[0], frozen.logpdf(x.T).sum())
    assert_close(np.abs(family.mean(result.eta)[0][0]), np.abs(np.linalg.slogdet(x)[1].mean()))


@pytest.mark.parametrize("k", [1, 60])
def test_wishart_degrees_of_freedom_from_the_least_to_the_largest(k):
    df = k - 1 + np.logspace(-4, 6, 21)
    log_det = (special.digamma((df[:, None] - np.arange(k)) / 2) - np.log(df[:, None] / 2)).sum(1)
    eta = F.wishart().natural_from_mean((log_det, np.eye(k)[np.triu_indices(k)]))
    assert_close(2 * eta[0] + 2, df - (k - 1), 1e-8)


def test_matrices_outside_the_support():
    good = np.array([[1e-30, 0.5], [0.5 + 1e-7, 1e30]])
    bad = [[[1e-30, 0.5], [0.6, 1e30]], np.ones((2, 2)), -np.eye(2), np.diag([1, np.inf])]
    for k in (2, 7):
        padded = np.tile(np.eye(k), (5, 1, 1))
        padded[:, :2, :2] = [good, *bad]
        found = jax.jit(jax.vmap(ef.support.positive_definite().contains))(padded)
        assert found.tolist() == [True] + 4 * [False]
    with pytest.raises(ValueError, match="square matrix"):
        ef.fit(F.wishart(), np.ones((5, 2, 3)))


def test_float32_refuses_units_in_which_the_information_would_vanish(rng):
    x = rng.normal(size=(50, 2)) * np.array([1e-12, 1e-6, 1e6, 1e12])[:, None, None]
    result = ef.fit(F.isotropic_normal(), jnp.asarray(x))
    assert result.status.tolist() == [IMPRECISE, CONVERGED, CONVERGED, IMPRECISE]


@pytest.mark.parametrize("family", [F.diagonal_normal(), F.isotropic_normal()], ids=str)
def test_an_offset_costs_no_digits_and_one_constant_column(family, rng):
    x = 1e9 + rng.normal(size=(2, 80, 3))
    x[1, :, 0] = 0.1
    result, variance = ef.fit(family, x), (x - x[:, :1]).var(1)
    diagonal = family.name == "diagonal_normal"
    assert result.status.tolist() == [CONVERGED, NO_MLE if diagonal else CONVERGED]
    assert_close(result.params["variance"], variance if diagonal else variance.mean(1), 1e-12)


@pytest.mark.parametrize("k", [5, 6])
def test_multivariate_normal_on_both_sides_of_unrolling(k, rng):
    x = rng.normal(size=(40, k)) @ rng.normal(size=(k, k))
    result, covariance = ef.fit(F.multivariate_normal(), x), np.cov(x.T, bias=True)
    assert_close(result.eta[0], np.linalg.solve(covariance, x.mean(0)))
    variances = np.diag(covariance)
    errors = np.sqrt((covariance**2 + np.outer(variances, variances)) / len(x))
    assert_close(result.stderr["covariance"], errors)
    frozen = stats.multivariate_normal(x.mean(0), covariance)
    assert_close(result.log_likelihood, frozen.logpdf(x).sum())


def test_a_constant_share_has_no_estimate(rng):
    x = BrokenStick([2, 3, 4], [5, 2, 1]).rvs((2, 50), rng)
    x[0, :, 1:] = x[0, :, 1:].sum(1, keepdims=True) * np.insert(
        0.7 * x[0, :, 2:] / x[0, :, 2:].sum(1, keepdims=True), 0, 0.3, axis=1
    )
    result = ef.fit(F.generalized_dirichlet(), x)
    assert result.status.tolist() == [NO_MLE, CONVERGED]
    np.testing.assert_array_equal(result.params["a"][0], [np.nan, np.inf, np.nan])


def test_a_category_that_is_never_counted():
    result = ef.fit(F.negative_multinomial(2), [[1, 0], [4, 0], [7, 0]])
    alone = ef.fit(F.negative_binomial(2), [1, 4, 7])
    assert result.status == NO_MLE
    assert_close(result.params["mean"], [4, 0])
    assert_close(result.log_likelihood, alone.log_likelihood)
    assert_close(result.stderr["mean"][0], alone.stderr["mean"])


def test_a_dirichlet_ignores_the_rounding_in_its_rows_sums(rng):
    x = rng.dirichlet([2e5, 3e5, 5e5], 50)
    result = ef.fit(F.dirichlet(), x * np.array([1, 1 + 9e-7, 1 - 9e-6])[:, None, None])
    assert result.converged.all()
    assert_close(result.params["alpha"][1:], result.params["alpha"][[0, 0]], 1e-6)
    assert_close(result.log_likelihood[1:], result.log_likelihood[[0, 0]], 1e-6)


def test_ising_has_an_estimate_just_where_a_linear_programme_says(rng):
    spins = Spins([0.2, 0, -0.1, 0.3], 0.2 - 0.2 * np.eye(4))
    x = spins.rvs((60, 25), rng)
    x[0, :, 1] = x[0, :, 0]
    for rows in x[40:]:  # strong couplings, under which states die out at different rates
        rows[:] = Spins(
            rng.normal(size=4), (upper := np.triu(rng.normal(size=(4, 4)), 1)) + upper.T
        ).rvs((25,), rng)

    def statistic(x):
        return np.hstack([x, (x[:, :, None] * x[:, None])[:, *np.triu_indices(4, 1)]])

    def is_interior(rows):
        """Whether positive weights on all the states have the same mean statistic."""
        directions = (statistic(spins.states) - statistic(rows).mean(0)).T
        return optimize.linprog(np.zeros(16), A_eq=directions, b_eq=np.zeros(10), bounds=(1, None))

    exists = np.array([is_interior(rows).success for rows in x])
    result = ef.fit(F.ising(), x)
    assert 5 < exists.sum() < 55
    np.testing.assert_array_equal(result.status, np.where(exists, CONVERGED, NO_MLE))
    assert result.params["coupling"][0, 0, 1] == np.inf

    # No direction in which the likelihood never falls may go against an infinite limit.
    for rows, eta in zip(x[:12], np.hstack(result.eta), strict=False):
        gaps = statistic(spins.states) - statistic(rows).mean(0)
        for sign in np.diag(np.sign(eta))[np.isinf(eta)]:
            assert optimize.linprog(sign, gaps, np.zeros(16), bounds=(-1, 1)).fun > -1e-9


def test_a_small_sample_of_correlated_spins_converges_in_float32(rng):
    x = np.sign(rng.normal(size=(16, 60, 6)) + rng.normal(size=(16, 60, 1)))
    assert ef.fit(F.ising(), jnp.asarray(x)).converged.all()


def test_a_spin_that_never_turns_leaves_the_likelihood_bounded():
    result = ef.fit(F.ising(), [[1, 1, 1], [1, 1, 1], [1, -1, 1], [-1, -1, 1]])
    assert result.status == ef.Status.NO_MLE
    assert_close(result.log_likelihood, 2 * np.log(1 / 2) + 2 * np.log(1 / 4), 1e-6)


def test_ising_refuses_too_many_spins():
    with pytest.raises(ValueError, match="limited to 16 spins; this has 17"):
        ef.fit(F.ising(), np.ones((5, 17)))
    with pytest.raises(ValueError, match="limited to 16 spins; this has 40"):
        F.ising().mean((np.zeros(40), np.zeros(780)))
