"""Families that are only A and T: the search for a start, the safeguards and the verdicts."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy.special import gammaln, i0e
from scipy import optimize, special

import expfam_jax as ef
from tests.checks import assert_close, flat
from tests.user_families import CASES, FITS, ROWS, decades, error_in_standard_errors, exact_answers

BERNOULLI = ef.Family(jax.nn.softplus, lambda x: x)
POISSON = ef.Family(jnp.exp, lambda x: x)
CATEGORICAL = ef.Family(
    lambda eta: jax.nn.logsumexp(jnp.append(eta, 0)), lambda x: x == jnp.arange(3)
)

pytestmark = pytest.mark.filterwarnings("ignore::expfam_jax.FitWarning")


@pytest.mark.parametrize("name", CASES)
def test_a_thousand_targets_over_many_decades(name, precision, rng, request):
    case = CASES[name]
    x = precision(case.draw(rng))
    # All must converge, but mpmath is slow, so by default only some are checked against it.
    checked = slice(None, None, 1 if request.config.getoption("--every-family") else 5)
    answers = exact_answers(case, x[checked])
    for family in (case.family, case.built_in):
        result = ef.fit(family, x)
        error = error_in_standard_errors(result[checked], answers)
        converged = np.asarray(result.converged)
        if precision.double:
            assert converged.all()
            assert error.max() < 1e-5
        else:
            assert converged.mean() > 0.55
            assert error[converged[checked]].max() < 0.1
            assert not (result.status == ef.Status.NO_MLE).any()


def test_nearly_constant_data_is_within_the_promise_or_imprecise(rng):
    case, x = CASES["gamma"], rng.gamma(decades(rng, 7, 12), size=(FITS, ROWS))
    answers = exact_answers(case, x[::5])
    for family in (case.family, case.built_in):
        result = ef.fit(family, x)[::5]
        assert set(result.status) == {ef.Status.CONVERGED, ef.Status.IMPRECISE}
        assert error_in_standard_errors(result, answers)[result.converged].max() < 1e-5


@pytest.mark.parametrize("name", CASES)
def test_constant_data_has_no_estimate_however_it_rounds(name, precision, rng):
    x = np.repeat(rng.uniform(0.01, 0.99, (1000, 1)), 40, axis=1)
    result = ef.fit(CASES[name].family, precision(x))
    assert (result.status == ef.Status.NO_MLE).all()
    assert (result.log_likelihood == np.inf).all()
    assert not np.isfinite(flat(result.eta)).any()


def test_one_parameter_never_crosses_a_pole_of_gammaln(rng):
    """Here no second parameter makes the Hessian indefinite on the false branches."""
    family = ef.Family(lambda eta: gammaln(eta + 1), jnp.log, start=20.0)
    shape = 10 ** rng.uniform(-5, 5, 1000)
    assert_close(family.natural_from_mean(special.digamma(shape)) + 1, shape, 1e-9)


@pytest.mark.parametrize("unit", [1e-100, 1e-9, 1e9, 1e100])
def test_units_do_not_change_a_users_gamma(unit, rng):
    x = rng.gamma(3, size=40)
    plain, scaled = (ef.fit(CASES["gamma"].family, x * u) for u in (1, unit))
    assert_close((scaled.eta[0], scaled.eta[1] * unit), plain.eta)


def test_a_users_normal_far_from_zero_is_imprecise_not_wrong(rng):
    result = ef.fit(CASES["normal"].family, 1e9 + rng.normal(size=40))
    assert result.status == ef.Status.IMPRECISE
    assert np.isnan(flat(result.eta)).all()


def test_tol_accepts_fewer_digits(rng):
    x = 1e6 + rng.normal(size=40)
    assert ef.fit(CASES["normal"].family, x).status == ef.Status.IMPRECISE
    assert -0.5 / ef.fit(CASES["normal"].family, x, tol=0.2).eta[1] == pytest.approx(
        x.var(), rel=0.02
    )


@pytest.mark.parametrize(
    ("family", "value", "limit"),
    [(BERNOULLI, 1, np.inf), (BERNOULLI, 0, -np.inf), (POISSON, 0, -np.inf)],
)
def test_a_vanishing_decrement_is_not_convergence(family, value, limit, precision):
    result = ef.fit(family, precision([value] * 9))
    assert (result.status, result.eta) == (ef.Status.NO_MLE, limit)
    assert result.log_likelihood == pytest.approx(0, abs=precision.rtol)


@pytest.mark.parametrize("mean", [1e-4, 1e-12, 1e-20])
def test_a_tiny_mean_is_not_a_runaway(mean):
    result = ef.fit(POISSON, [0, 1], weights=[1, mean])
    assert result.eta == pytest.approx(np.log(mean / (1 + mean)), rel=1e-9)


def test_the_other_entries_keep_their_limits_and_errors(precision):
    result = ef.fit(CATEGORICAL, precision([0] * 6 + [2] * 3 + [3] * 12))
    assert result.status == ef.Status.NO_MLE
    assert_close(result.eta, [np.log(6 / 12), -np.inf, np.log(3 / 12)], precision.rtol)
    errors = np.sqrt([1 / 6 + 1 / 12, np.nan, 1 / 3 + 1 / 12])
    assert_close(result.stderr["eta"], errors, precision.rtol)
    assert_close(result.log_prob(precision([0, 1])), [np.log(6 / 21), -np.inf], precision.rtol)


def test_a_redundant_statistic_fits_and_counts_its_rank(precision):
    family = ef.Family(lambda eta: jnp.logaddexp(*eta), lambda x: (x, 1 - x))
    result = ef.fit(family, precision([1, 0, 0, 0]))
    assert (result.status, result.df) == (ef.Status.CONVERGED, 1)
    logit = result.estimate(lambda eta: eta[0] - eta[1])
    assert_close((logit.value, logit.stderr), (np.log(1 / 3), np.sqrt(4 / 3)), precision.rtol)


def test_a_statistic_with_a_whole_outer_product(rng):
    family = ef.Family(
        lambda eta: (
            -eta[0] @ jnp.linalg.solve(eta[1], eta[0]) / 4 - jnp.linalg.slogdet(-2 * eta[1])[1] / 2
        ),
        lambda x: (x, jnp.outer(x, x)),
        event_ndim=1,
    )
    x = rng.normal(size=(60, 3)) @ rng.normal(size=(3, 3)) + 2
    result, precision = ef.fit(family, x), np.linalg.inv(np.cov(x.T, bias=True))
    assert result.df == 9
    assert_close(result.eta, (precision @ x.mean(0), -precision / 2))


def test_a_domain_that_the_ladder_misses_asks_for_a_start():
    def family(**options):
        return ef.Family(lambda eta: -jnp.log((eta - 0.3) * (0.4 - eta)), lambda x: x, **options)

    with pytest.raises(ValueError, match="start="):
        ef.fit(family(), [1.0, 2.0])
    exact = optimize.brentq(lambda eta: 1 / (0.4 - eta) - 1 / (eta - 0.3) - 1.5, 0.31, 0.39)
    assert ef.fit(family(start=0.31), [1.0, 2.0]).eta == pytest.approx(exact)
    assert ef.fit(family(start=lambda t: 0.35), [1.0, 2.0]).eta == pytest.approx(exact)


def test_domain_marks_out_where_a_formula_holds():
    family = ef.Family(lambda eta: -jnp.log(jnp.abs(eta)), lambda x: x, domain=lambda eta: eta < 0)
    assert ef.fit(family, [1.0, 3.0]).eta == pytest.approx(-0.5)


def test_out_of_iterations_gives_the_last_iterate(rng):
    with pytest.warns(ef.FitWarning, match="MAX_ITER.*max_iter="):
        result = ef.fit(CASES["gamma"].family, rng.gamma(500, size=40), max_iter=6)
    assert (result.status, result.n_iter) == (ef.Status.MAX_ITER, 6)
    assert 0 < result.eta[0] < 100


@pytest.mark.parametrize("offset", [0, 1000, 2000, 1e5, 1e8])
def test_a_badly_scaled_statistic_is_not_taken_for_a_redundant_one(offset, precision):
    def log_partition(eta):
        years = offset + jnp.arange(21.0)
        return jax.nn.logsumexp(eta[0] * years + eta[1] * years**2)

    x = np.array([9, 10, 11, 10, 8, 13.0]) + offset
    if not precision.double and offset > 2**24:
        x = x.astype(np.float32)
    result = ef.fit(ef.Family(log_partition, lambda x: (x, x * x), start=(0, 0)), precision(x))
    assert not result.converged or result.eta[1] == pytest.approx(-0.2022, abs=0.002)
    assert result.converged or offset > 0


@pytest.mark.parametrize(
    ("family", "value"),
    [
        (ef.Family(lambda eta: jnp.log(1 + jnp.exp(eta)), lambda x: x), 0),
        (ef.Family(lambda eta: -jnp.log(1 - jnp.exp(eta)), lambda x: x), 0),
        (ef.Family(jax.nn.logsumexp, lambda x: x == jnp.arange(4)), 3),
    ],
    ids=["bernoulli", "geometric", "one_hot"],
)
def test_a_bounded_likelihood_stays_bounded_when_a_rounds_to_zero(family, value, precision):
    result = ef.fit(family, precision([value] * 3))
    assert result.status == ef.Status.NO_MLE
    assert result.log_likelihood == pytest.approx(0, abs=precision.rtol)


@pytest.mark.parametrize(
    "norm", [jnp.linalg.norm, lambda eta: jnp.hypot(*eta), lambda eta: jnp.sqrt(eta @ eta + 1e-30)]
)
def test_a_kink_in_the_formula_is_not_taken_for_a_start(norm, rng):
    family = ef.Family(
        lambda eta: jnp.log(i0e(norm(eta))) + norm(eta),
        lambda x: jnp.stack([jnp.cos(x), jnp.sin(x)]),
    )
    x = rng.vonmises(2, 3, 40)
    assert_close(ef.fit(family, x).eta, np.array(ef.fit(ef.families.von_mises(), x).eta))


def test_a_weak_coordinate_does_not_cross_a_pole_behind_a_strong_one(precision, rng):
    """With a tiny `a`, the pole in `b` is a small part of the whole function."""
    family = ef.Family(
        lambda eta: gammaln(eta[0]) + gammaln(eta[1]) - gammaln(eta[0] + eta[1]),
        CASES["beta"].family.statistic,
    )
    ab = 10 ** rng.uniform(-3, 0, (2, 20_000))
    found = np.array(
        family.natural_from_mean(precision(tuple(special.digamma(ab) - special.digamma(ab.sum(0)))))
    )
    answered = ~np.isnan(found).any(0)
    assert answered.mean() >= (1 if precision.double else 0.9)
    assert_close(found[:, answered], ab[:, answered], 1e-7 if precision.double else 0.02)


def test_a_very_skewed_family_passes_the_probe(rng):
    mean = 10 ** rng.uniform(-6, 6, 1000)
    shape = mean * 10 ** rng.uniform(-5, -4, 1000)
    eta = CASES["inverse_gaussian"].family.natural_from_mean((mean, 1 / mean + 1 / shape))
    assert_close(eta, (-shape / (2 * mean**2), -shape / 2), 1e-5)
