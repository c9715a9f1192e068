import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import integrate, special, stats

import expfam_jax as ef
from tests.checks import assert_close

F = ef.families


def test_gamma_methods_against_formulas(precision):
    gamma, eta = F.gamma(), precision((1.5, -0.3))
    a, b, rtol = 2.5, 0.3, precision.rtol
    assert_close(gamma.mean(eta), (special.digamma(a) - np.log(b), a / b), rtol)
    assert_close(gamma.fisher(eta), [[special.polygamma(1, a), 1 / b], [1 / b, a / b**2]], rtol)
    assert_close(gamma.cumulant(eta, 4)[1, 1, 1, 1], 6 * a / b**4, rtol)
    assert_close(gamma.score(eta, 2.0), (np.log(2 * b) - special.digamma(a), 2 - a / b), rtol)
    p, q = stats.gamma(a, scale=1 / b), stats.gamma(4, scale=0.5)
    divergence, _ = integrate.quad(lambda x: p.pdf(x) * (p.logpdf(x) - q.logpdf(x)), 0, np.inf)
    assert_close(gamma.kl(eta, (3, -2)), divergence, max(rtol, 1e-7))


def test_normal_density_and_divergence_keep_their_digits_far_from_zero():
    normal = F.normal()
    p, q = normal.natural(mean=2.0**30, variance=1), normal.natural(mean=2.0**30 + 1, variance=1)
    assert_close(normal.log_prob(p, 2.0**30 + 2), stats.norm.logpdf(2))
    assert_close(normal.kl(p, q), 0.5)


def test_batch_axes_of_eta_data_and_fixed_numbers_broadcast():
    trials, p, x = np.array([5, 9])[:, None, None], np.array([[0.2], [0.5], [0.9]]), np.arange(4)
    family = F.binomial(trials)
    assert_close(family.log_prob(family.natural(p=p), x), stats.binom.logpmf(x, trials, p))
    with pytest.raises(ValueError, match="do not broadcast"):
        F.poisson().log_prob(np.zeros(3), np.ones(4))


def test_a_vector_family_finds_its_size_from_eta():
    alpha = np.arange(1.0, 15).reshape(2, 7)
    assert_close(
        F.dirichlet().mean(alpha - 1),
        special.digamma(alpha) - special.digamma(alpha.sum(1))[:, None],
    )
    assert F.dirichlet().fisher(alpha).shape == (2, 7, 7)


def test_outside_the_domain_every_method_is_nan():
    gamma, eta = F.gamma(), (1.0, 2.0)
    assert np.isnan(
        [*gamma.mean(eta), *gamma.fisher(eta).flat, gamma.log_prob(eta, 1), gamma.kl((1, -1), eta)]
    ).all()


def test_natural_from_mean_gives_limits_and_nan():
    with pytest.warns(ef.FitWarning, match="NO_MLE: 1"):
        eta = F.bernoulli().natural_from_mean([0.0, 0.5, 2.0])
    assert_close(eta, [-np.inf, 0, np.nan])


def test_without_names_the_parameter_is_eta():
    family = ef.Family(jnp.exp, lambda x: x)
    assert family.params(0.5) == {"eta": 0.5}
    assert family.natural(eta=0.5) == 0.5


def test_a_family_of_lambdas_survives_pickle():
    family = pickle.loads(pickle.dumps(ef.Family(lambda eta: eta**2, lambda x: x, name="mine")))
    assert (family.name, family.mean(3)) == ("mine", 6)


def test_a_numpy_constant_in_both_modes_works_or_gives_advice():
    weights = np.array([1.0, 2.0])
    family = ef.Family(lambda eta: (weights * eta**2).sum() / 2, lambda x: x, event_ndim=1)
    assert_close(family.mean(np.ones(2)), weights)
    try:
        outcome = str(family.mean(jnp.ones(2)))
    except ValueError as error:
        outcome = str(error)
    assert outcome == "[1. 2.]" or "jnp.asarray(constant, eta.dtype)" in outcome


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: F.binomial(2.5), ValueError, "trials must be a whole number"),
        (
            lambda: F.normal(variance=[1, -1]),
            ValueError,
            r"variance must be a number in \(0, inf\), not -1",
        ),
        (lambda: F.categorical(1), ValueError, "at least 2"),
        (lambda: F.gamma().mean(np.ones(2)), ValueError, r"eta must be \(a number, a number\)"),
        (lambda: F.gamma().natural(shape=1, scale=2), ValueError, "rate: a number"),
        (lambda: F.categorical(4).mean([1, 2]), ValueError, r"shape \(3,\)"),
        (lambda: F.gamma().cumulant((1, -1), 0), ValueError, "at least 1"),
        (lambda: F.categorical(5000).fisher(np.zeros(4999)), ValueError, "limited to"),
        (lambda: ef.Family(jnp.exp, 3), TypeError, "must be functions"),
        (lambda: ef.Family(jnp.exp, jnp.sin).sample(0, 1.0), TypeError, "Without a sampler="),
        (
            lambda: ef.fit(ef.Family(jnp.exp, lambda x: jnp.stack([x, x])), [1]),
            ValueError,
            "one number",
        ),
        (lambda: setattr(F.gamma(), "name", "x"), AttributeError, "immutable"),
    ],
)
def test_errors_name_their_cause(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_methods_differentiate_in_fixed_numbers():
    gradient = jax.grad(lambda v: F.normal(variance=v).log_prob(0.0, 3.0))(2.0)
    assert gradient == pytest.approx(9 / 8 - 1 / 4)
