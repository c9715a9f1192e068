import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from scipy import special

import expfam_jax as ef
from expfam_jax.inference import cramer_rao, natural_gradient, one_step
from tests.checks import assert_close
from tests.user_families import CASES

F = ef.families
NORMAL, GAMMA = F.normal(), F.gamma()
BY_SD = ef.curved(NORMAL, lambda t: (t[0] / t[1] ** 2, -0.5 / t[1] ** 2), [0, 1])
REDUNDANT = ef.Family(lambda eta: jnp.logaddexp(*eta), lambda x: jnp.stack([x, 1 - x]))


def gamma_information(shape, rate):
    return np.array([[special.polygamma(1, shape), 1 / rate], [1 / rate, shape / rate**2]])


def test_the_bound_of_a_normal_is_free_of_units(precision):
    mean = np.array([0, 1e6 if precision.double else 1e3, 1e6, 1e-8])
    variance, n = np.array([1, 3, 1e12, 1e-16]), np.array([[1], [10]])
    eta = precision((mean / variance, -0.5 / variance))
    bound = cramer_rao(NORMAL, eta, NORMAL.params, n)
    assert bound.shape == (2, 4, 2, 2)
    assert_close(bound[..., 0, 0], variance / n, precision.rtol)
    assert_close(bound[..., 1, 1], 2 * variance**2 / n, precision.rtol)


def test_the_bound_on_a_curve_is_of_theta():
    assert_close(cramer_rao(BY_SD, [1e6, 2], lambda theta: theta[1], [2, 10]), [1, 0.2])


def test_only_an_identified_function_has_a_finite_bound(precision):
    def both(eta):
        return jax.nn.softmax(eta)[0], eta[0]

    bound, p = cramer_rao(REDUNDANT, precision([0.3, 1]), both, 10), special.expit(-0.7)
    assert_close(np.diagonal(bound), [p * (1 - p) / 10, np.inf], precision.rtol)


def test_a_bound_is_nan_outside_the_domain_or_in_rounding():
    eta = np.array([1, 1, 1e9]), np.array([-0.5, 0.5, -0.5])
    bound = cramer_rao(CASES["normal"].family, eta, lambda eta: eta[1], 1)
    assert_close(bound, [0.5, np.nan, np.nan])
    with pytest.raises(ValueError, match="must be positive"):
        cramer_rao(NORMAL, eta, NORMAL.params, 0)


def test_one_step_follows_its_formula(precision, rng):
    x = rng.gamma(3, size=(2, 50))
    score = np.stack([np.log(x).mean(1) - special.digamma(3), x.mean(1) - 3])
    expected = [[2], [-1]] + np.linalg.solve(gamma_information(3, 1), score)
    for given in (precision(x), ef.summarize(GAMMA, precision(x))):
        assert_close(np.array(one_step(GAMMA, (2, -1), given)), expected, precision.rtol)


def test_one_step_on_a_curve_far_from_the_origin(rng):
    x = rng.normal(size=50) + 1e9
    found = one_step(BY_SD, [1e9, 1], x) - [1e9, 0]
    assert_close(found, [(x - 1e9).mean(), (1 + ((x - 1e9) ** 2).mean()) / 2], atol=1e-6)


def test_a_step_out_of_the_domain_is_no_estimate(rng):
    """The second lands where the stock gammaln is finite again."""
    x = rng.beta([[0.9], [0.3]], 1, (2, 500))
    with pytest.warns(ef.FitWarning, match="1 of 2 fits, first at 1"):
        found = one_step(CASES["beta"].family, (0, 0), x)
    assert np.isnan(found).tolist() == [[False, True]] * 2


def descend(transform, loss, params, steps):
    chain = optax.chain(transform, optax.sgd(1.0))

    def step(_, params):
        updates, _ = chain.update(jax.grad(loss)(params), chain.init(params), params)
        return optax.apply_updates(params, updates)

    return jax.lax.fori_loop(0, steps, step, params)


def test_the_natural_gradient_solves_with_the_information(precision):
    eta, gradient = precision((([2, 0.5], [-1, -1e4]), ([1, 2], [5, -4])))
    for damping in (0, 0.1):
        found, _ = natural_gradient(GAMMA, damping=damping).update(gradient, (), eta)
        for k, member in enumerate([(3, 1), (1.5, 1e4)]):
            information = gamma_information(*member) * (1 + damping * np.eye(2))
            expected = np.linalg.solve(information, np.array(gradient)[:, k])
            assert_close(np.array(found)[:, k], expected, precision.rtol)


def test_limited_steps_reach_the_maximum_from_afar_beside_other_params(rng):
    x = rng.gamma(0.05, size=200).clip(1e-20)

    def loss(params):
        return (params["other"] ** 2).sum() / 2 - GAMMA.log_prob(params["eta"], x).mean()

    transform = optax.masked(natural_gradient(GAMMA, max_length=1), {"eta": True, "other": False})
    start = {"eta": (jnp.float32(5), jnp.float32(-300)), "other": jnp.ones(3)}
    found = descend(transform, loss, start, 60)
    shape, rate = found["eta"][0] + 1, -found["eta"][1]
    assert_close(shape / rate, x.mean(), 1e-3)
    assert_close(special.digamma(shape) - np.log(rate), np.log(x).mean(), 1e-3)
    assert not found["other"].any()


def test_a_redundant_entry_is_held():
    found, _ = natural_gradient(REDUNDANT).update(np.array([0.25, -0.25]), (), np.zeros(2))
    assert_close(found, [1, 0])


def test_one_step_through_a_linear_map_is_least_squares(rng):
    X, y, family = rng.normal(size=(30, 2)) + 1, rng.normal(size=30), F.normal(variance=1)

    def natural(params):
        return X[:, [0, 1, 1]] @ params["coef"]

    def loss(params):
        return params["other"] ** 2 / 2 - family.log_prob(natural(params), y).mean()

    start = {"coef": jnp.zeros(3), "other": jnp.float32(3)}
    found = descend(natural_gradient(family, natural=natural, max_length=9), loss, start, 1)
    assert_close(found, {"coef": [*np.linalg.lstsq(X, y)[0], 0], "other": 0}, 1e-4)


def test_the_natural_gradient_names_what_it_lacks():
    with pytest.raises(ValueError, match="needs the params"):
        natural_gradient(GAMMA).update((1.0, 1.0), ())
    with pytest.raises(ValueError, match=r"optax\.masked"):
        natural_gradient(GAMMA).update([1.0] * 3, (), [1.0] * 3)
