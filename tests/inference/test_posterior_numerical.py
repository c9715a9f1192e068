"""Quadrature and Laplace's approximation, against closed forms and plain sums."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy.stats import norm
from numpy.testing import assert_allclose
from scipy import special, stats

import expfam_jax as ef
from expfam_jax import families
from expfam_jax.inference import posterior
from expfam_jax.inference.bayes._lines import Lines
from tests.slow import needs_every_family

ENDS = np.array([0.025, 0.975])
UNIT_NORMAL = families.normal(1.0)


def gamma_truth(statistic, count):
    """With the rate integrated out: the log total, and the shapes of a grid with their masses."""
    shape = np.exp(np.arange(-30, 12, 2e-4))
    power = count * shape + 1
    logs = count * ((shape - 1) * statistic[0] - special.gammaln(shape)) + np.log(shape)
    logs += special.gammaln(power) - power * np.log(count * statistic[1])
    return special.logsumexp(logs), shape, special.softmax(logs)


@pytest.mark.parametrize(("x", "count"), [([0.01, 3.0], 0.1), ([1.1e8, 0.9e8], 2.0)])
def test_a_skewed_posterior_of_two_parameters(request, precision, x, count):
    x, atol = np.array(x), 1e-6 if precision.double else 2e-3
    before = np.array([np.log(x.mean()) - 0.5, x.mean()])
    after = (count * before + [np.log(x).sum(), x.sum()]) / (count + 2)
    result = posterior(families.gamma(), ef.Prior(tuple(before), count), precision(x))
    log_total, shape, masses = gamma_truth(after, count + 2)
    assert result.method == "quadrature"
    assert_allclose(result.log_evidence, log_total - gamma_truth(before, count)[0], 0, atol)
    if precision.double or request.config.getoption("--every-family"):
        ends = result.credible_interval()
        assert_allclose(
            np.interp(ends["shape"], shape, masses.cumsum() - masses / 2), ENDS, 0, atol
        )
        rate = stats.gamma((count + 2) * shape[:, None] + 1, scale=1 / ((count + 2) * after[1]))
        assert_allclose(masses @ rate.cdf(np.asarray(ends["rate"])), ENDS, 0, atol)


def test_a_users_family_at_the_edge_of_its_domain(precision):
    family = ef.Family(lambda eta: -jnp.log(-eta), lambda x: x)
    result = posterior(family, ef.Prior(2e-8, 0.2), precision([3e-8]))
    rate, rtol = stats.gamma(2.2, scale=1 / 3.4e-8), max(precision.rtol, 1e-8)
    assert_allclose(result.evidence, stats.lomax(1.2, scale=0.4e-8).pdf(3e-8), rtol)
    assert_allclose(result.credible_interval()["eta"], -rate.ppf(ENDS[::-1]), rtol)


def test_a_batch_mixes_tame_posteriors_with_skewed_and_failed_ones():
    family, rows = ef.Family(lambda eta: -jnp.log(-eta), lambda x: x), np.array([[500], [12], [1]])
    with pytest.warns(ef.FitWarning):
        result = posterior(
            family, ef.Prior(1.0, 0), [[2], [2], [2], [np.inf]], weights=np.r_[rows, [[1]]]
        )
    ends = result.credible_interval()["eta"]
    assert_allclose(ends[:3], -stats.gamma(rows + 1, scale=0.5 / rows).ppf(ENDS[::-1]), 1e-8)
    assert np.isnan(ends[3]).all()


def test_a_narrow_bent_ridge_beside_the_edge_is_followed():
    def log_density(z):
        across = z[1] - z[0] ** 2
        log = norm.logpdf(z[0]) + norm.logpdf(across, 0, 1e-3)
        return jnp.where(across > -0.01, log, -jnp.inf), 0 * z[0]

    with jax.enable_x64(True):
        total = jax.jit(lambda: Lines(2, float).marginal(log_density).total().log)()
    assert_allclose(total, 0, atol=1e-7)


def two_humps(eta):
    return jnp.logaddexp(norm.logpdf(eta, -3, 0.02), norm.logpdf(eta, 2.5, 0.1)) - np.log(2)


def test_a_prior_with_two_humps(request):
    needs_every_family(request)
    result = posterior(UNIT_NORMAL, two_humps, [-0.2])
    centres, variances = np.array([-3, 2.5]), np.array([0.02, 0.1]) ** 2
    joint = stats.norm(centres, np.sqrt(1 + variances)).pdf(-0.2) / 2
    shares, variances = joint / joint.sum(), variances / (1 + variances)
    centres = centres + variances * (-0.2 - centres)
    assert not isinstance(result, ef.Prior)
    assert_allclose(result.evidence, joint.sum(), 1e-8)
    assert_allclose(result.mode["mean"], centres[0], 1e-8)
    assert_allclose(result.mean["mean"], shares @ centres, 1e-8)
    below = stats.norm(centres, np.sqrt(variances)).cdf(result.credible_interval()["mean"][:, None])
    assert_allclose(below @ shares, ENDS, 1e-8)
    truth = stats.norm(centres, np.sqrt(1 + variances)).pdf(1.0) @ shares
    assert_allclose(posterior(UNIT_NORMAL, result, [1.0]).evidence, truth, 1e-8)


def test_a_prior_that_rules_out_the_rows_own_fit(request, precision):
    needs_every_family(request)
    result = posterior(
        UNIT_NORMAL,
        lambda eta: jnp.where((eta > 3) & (eta < 3.5), np.log(2), -jnp.inf),
        precision([0]),
    )
    truth, rtol = stats.truncnorm(3, 3.5), max(precision.rtol, 1e-8)
    assert_allclose(result.mode["mean"], 3, rtol)
    assert_allclose(result.evidence, 2 * (stats.norm.sf(3) - stats.norm.sf(3.5)), rtol)
    assert_allclose(result.credible_interval()["mean"], truth.ppf(ENDS), rtol)
    assert stats.kstest(result.sample(0, 2000)["mean"], truth.cdf).pvalue > 0.001


def test_a_flat_function_gives_no_evidence_and_may_give_no_posterior():
    def flat(eta):
        return 0.0

    with pytest.warns(ef.FitWarning, match="improper"):
        assert posterior(families.poisson(), flat, [0, 0, 0]).status == ef.Status.NO_MLE
    result = posterior(families.poisson(), flat, [1, 4, 2])
    assert_allclose(pickle.loads(pickle.dumps(result)).mode["rate"], 7 / 3)
    with pytest.warns(ef.FitWarning, match="the prior is improper"):
        assert np.isnan(result.log_evidence)


@pytest.mark.parametrize(
    ("family", "statistic", "x"),
    [
        (families.log_normal(), (1.0, 3.0), [1.0, 30.0]),
        (families.categorical(3), np.full(2, 1 / 3), [0, 1, 1]),
        (families.negative_binomial(2.5), 2.0, [0, 7]),
    ],
    ids=["log_normal", "categorical", "negative_binomial"],
)
def test_quadrature_agrees_with_the_closed_form(request, family, statistic, x):
    needs_every_family(request)
    exact, found = (
        posterior(family, ef.Prior(statistic, 0.8), x, method=m) for m in ("exact", "quadrature")
    )
    assert_allclose(found.to_frame().iloc[:, 1:], exact.to_frame().iloc[:, 1:], 1e-6)
    assert_allclose(found.log_predictive(x), exact.log_predictive(x), 1e-6)


def test_an_angle_is_measured_around_its_mode(request):
    needs_every_family(request)
    result = posterior(families.von_mises(), ef.Prior((0.0, 0.0), 1), [3.0, -3.0, 2.8])
    kappa, turn = np.arange(0.005, 60, 0.01)[:, None], np.linspace(-np.pi, np.pi, 2001)
    length = np.abs(np.exp(1j * np.array([3.0, -3.0, 2.8])).sum())
    logs = kappa * (length * np.cos(turn) - 4) - 4 * np.log(special.i0e(kappa)) + np.log(kappa)
    masses = special.softmax(logs).sum(0)
    truth = result.mode["loc"] + np.interp(ENDS, masses.cumsum() - masses / 2, turn)
    assert_allclose(result.credible_interval()["loc"], truth, 1e-4)


def test_laplace_is_close_for_many_rows():
    family, counts = families.categorical(4), np.array([400, 300, 200, 100])
    result = posterior(
        family, ef.Prior(np.full(3, 0.25), 400), np.arange(4), weights=counts, method="laplace"
    )
    alpha = counts + 100
    truth = special.gammaln(alpha).sum() - special.gammaln(1400)
    truth -= 4 * special.gammaln(100) - special.gammaln(400)
    assert_allclose(result.log_evidence, truth, 0, 0.005)
    truth = stats.beta(alpha[:, None], 1400 - alpha[:, None]).ppf(ENDS)
    assert_allclose(result.credible_interval()["p"], truth, 0.005)


def test_laplace_is_exact_for_a_normal_prior_on_normal_means(request):
    needs_every_family(request)
    family, x = ef.independent(UNIT_NORMAL), np.array([[1.0, 20, -3]])
    result = posterior(family, lambda eta: norm.logpdf(eta, 0, 3).sum(), x)
    assert result.method == "laplace"
    assert_allclose(result.log_evidence, stats.norm(0, np.sqrt(10)).logpdf(x).sum())
    truth = stats.norm(0.9 * x.T, np.sqrt(0.9))
    assert_allclose(result.credible_interval()["mean"], truth.ppf(ENDS))
    assert_allclose(result.log_predictive(x[0]), stats.norm(0.9 * x, np.sqrt(1.9)).logpdf(x).sum())
