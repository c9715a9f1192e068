import pickle

import jax
import numpy as np
import pytest
from scipy import stats

import expfam_jax as ef
from tests.checks import assert_close, assert_same_fit, flat

F = ef.families
INF, NAN = np.inf, np.nan


@pytest.mark.parametrize(
    ("family", "x", "limits", "log_likelihood"),
    [
        (F.normal(), [0.1] * 7, {"mean": 0.1, "variance": 0}, INF),
        (F.normal(), [0], {"mean": 0, "variance": 0}, INF),
        (F.log_normal(), [0.1] * 7, {"mean": np.log(0.1), "variance": 0}, INF),
        (F.inverse_gaussian(), [0.3] * 7, {"mean": 0.3, "shape": INF}, INF),
        (F.beta(), [0.3] * 7, {"a": INF, "b": INF}, INF),
        (F.exponential(), [0, 0], {"rate": INF}, INF),
        (F.poisson(), [0, 0], {"rate": 0}, 0),
        (F.binomial(49), [49] * 3, {"p": 1}, 0),
        (F.geometric(), [1, 1], {"p": 1}, 0),
        (F.log_series(), [1, 1], {"p": 0}, 0),
        (F.categorical(3), [0, 2, 2], {"p": [1 / 3, 0, 2 / 3]}, np.log(4 / 27)),
        (F.categorical(3), [0, 1, 1], {"p": [1 / 3, 2 / 3, 0]}, np.log(4 / 27)),
        (
            F.multivariate_normal(),
            [[0, 1], [1, 4], [2, 7]],
            {"mean": [1, 4], "covariance": [[2 / 3, 2], [2, 6]]},
            INF,
        ),
    ],
    ids=lambda value: value.name if isinstance(value, ef.Family) else "",
)
def test_without_an_estimate_the_numbers_are_limits(family, x, limits, log_likelihood, precision):
    if family.name == "multivariate_normal" and not precision.double:
        x, limits = [[0, 1], [2, 1]], {"mean": [1, 1], "covariance": [[1, 0], [0, 0]]}
    with pytest.warns(ef.FitWarning, match="NO_MLE.*prior="):
        result = ef.fit(family, precision(x))
    assert_close(result.params, limits, precision.rtol)
    assert_close(result.log_likelihood, log_likelihood, precision.rtol, atol=precision.rtol)
    assert not np.isfinite(flat(result.eta)).all()
    assert np.isnan(result.cov).all()


@pytest.mark.parametrize("absent", [0, 2])
def test_an_absent_category_leaves_the_others_their_errors(absent):
    with pytest.warns(ef.FitWarning):
        result = ef.fit(F.categorical(3), [1, 1, 1, 2 - absent])
    p = np.array([0.25, 0.75, 0.25]) * (np.arange(3) != absent)
    assert_close(result.stderr["p"], np.where(p > 0, np.sqrt(p * (1 - p) / 4), NAN))
    assert_close(np.exp(result.log_prob([0, 1, 2])), p)


def test_fewer_rows_than_dimensions_have_no_estimate(precision, rng):
    with pytest.warns(ef.FitWarning):
        result = ef.fit(F.multivariate_normal(), precision(rng.normal(50, size=(500, 4, 4))))
    # float32 cannot tell a singular covariance from a strong correlation.
    assert (result.status == ef.Status["NO_MLE" if precision.double else "IMPRECISE"]).all()


@pytest.mark.parametrize(
    ("family", "powers"),
    [
        (F.gamma(), {"shape": 0, "rate": -1}),
        (F.exponential(), {"rate": -1}),
        (F.normal(), {"mean": 1, "variance": 2}),
        (F.inverse_gaussian(), {"mean": 1, "shape": 1}),
    ],
    ids=str,
)
def test_units_do_not_change_the_fit(family, powers, precision, rng):
    x, reach = rng.gamma(30, size=50), 140 if precision.double else 15
    units = 10.0 ** np.array([0, -reach, reach])
    result = ef.fit(family, precision(x * units[:, None]))
    for name, power in powers.items():
        for field in (result.params, result.stderr):
            assert_close(field[name] / units**power, field[name][0], precision.rtol)
    assert_close(
        result.log_likelihood + 50 * np.log(units), result.log_likelihood[0], precision.rtol
    )


@pytest.mark.parametrize(
    "family", [F.normal(), F.normal(variance=2), F.multivariate_normal()], ids=str
)
def test_an_offset_does_not_change_the_fit(family, rng):
    x = rng.integers(-1000, 1000, (50, 2) if family.event_ndim else 50) / 512
    near, far = (
        ef.fit(family, x),
        ef.fit(family, ef.summarize(family, x[:9] + 1e12) + ef.summarize(family, x[9:] + 1e12)),
    )
    assert_close((far.stderr, far.log_likelihood), (near.stderr, near.log_likelihood))
    assert_close(far.log_prob(x + 1e12), near.log_prob(x))


def test_priors_give_the_textbook_modes():
    beta_2_3 = ef.Prior(statistic=2 / 5, count=5)
    assert ef.fit(F.bernoulli(), [1, 1, 1], prior=beta_2_3).params["p"] == pytest.approx(5 / 8)
    rates = ef.fit(F.poisson(), [0, 0], prior=ef.Prior(3, [1, 2, 6])).params["rate"]
    assert_close(rates, [1, 1.5, 2.25])
    rescued = ef.fit(F.normal(), [3, 3, 3], prior=ef.Prior((3, 13), 1))
    assert_close(rescued.params, {"mean": 3, "variance": 1})
    with pytest.warns(ef.FitWarning, match="NO_MLE"):
        ef.fit(F.normal(), [3, 3, 3], prior=ef.Prior((3, 13), 0))


def test_weights_broadcast_into_a_batch(rng):
    x, weights = rng.normal(size=30), rng.poisson(1, (5, 30))
    assert_close(
        ef.fit(F.normal(), x, weights=weights).params["mean"], weights @ x / weights.sum(1)
    )


def test_fixed_numbers_broadcast_into_a_batch():
    result = ef.fit(F.binomial([10, 20]), [1, 2, 3])
    assert_close(result.params["p"], [0.2, 0.1])
    assert_close(result[1].log_prob([4]), stats.binom.logpmf([4], 20, 0.1))


def test_intervals_cover(rng):
    result = ef.fit(F.gamma(), rng.gamma(2, 1 / 3, size=(20_000, 200)))
    mean = result.estimate(lambda eta: (eta[0] + 1) / -eta[1], level=0.9)
    for (low, high), truth, level in (
        (result.confint()["shape"].T, 2, 0.95),
        (result.confint(0.8)["rate"].T, 3, 0.8),
        ((mean.low, mean.high), 2 / 3, 0.9),
    ):
        assert np.mean((low < truth) & (truth < high)) == pytest.approx(level, abs=0.012)


def test_intervals_stay_in_range_unless_linear():
    result = ef.fit(F.bernoulli(), [1] + [0] * 9)
    reach = stats.norm.ppf([0.025, 0.975])
    assert_close(result.confint()["p"], stats.logistic.cdf(np.log(1 / 9) + reach / np.sqrt(0.9)))
    assert_close(result.confint(scale="linear")["p"], 0.1 + reach * np.sqrt(0.009))


def test_information_criteria():
    result = ef.fit(F.normal(), [1, 2, 6], weights=[2, 1, 1])
    best = stats.norm(2.5, np.sqrt(4.25)).logpdf([1, 1, 2, 6]).sum()
    assert_close((result.aic, result.bic), (4 - 2 * best, 2 * np.log(4) - 2 * best))


def test_results_are_immutable_picklable_pytrees_without_rows(rng):
    family = ef.Family(lambda eta: eta**2 / 2, lambda x: x)
    result = ef.fit(family, rng.normal(size=20_000), groups=np.arange(20_000) % 2)
    assert len(pickle.dumps(result)) < 5000
    assert_same_fit(pickle.loads(pickle.dumps(result))[1], result[1])
    assert_same_fit(jax.tree.map(lambda leaf: leaf, result), result)
    with pytest.raises(AttributeError):
        result.eta = 0
    with pytest.raises(ValueError, match="read-only"):
        result.eta[0] = 0


def test_a_summary_from_another_process_merges():
    family = ef.Family(lambda eta: eta**2 / 2, lambda x: x)
    copy = pickle.loads(pickle.dumps(ef.summarize(family, [1, 2])))
    assert ef.fit(family, copy + ef.summarize(family, [6])).eta == pytest.approx(3)


def test_reports():
    single = ef.fit(F.normal(), [1, 3])
    assert repr(single) == "FitResult(normal(), CONVERGED, mean=2, variance=1)"
    assert single.summary().splitlines()[2].split() == [
        "mean",
        "2",
        "0.707107",
        "0.614096",
        "3.3859",
    ]
    with pytest.warns(ef.FitWarning):
        batch = ef.fit(F.poisson(), [[0, 0], [1, 2]])
    assert repr(batch) == "FitResult(poisson(), batch=(2,), 1 CONVERGED, 1 NO_MLE)"
    assert ef.Status.NO_MLE.advice in batch.summary()


def test_a_closed_form_needs_no_dense_hessian():
    result = ef.fit(F.categorical(5000), np.arange(10_000) % 5000)
    assert_close(result.params["p"], np.full(5000, 1 / 5000))
    with pytest.raises(ValueError, match="limited to 2,048 parameters"):
        _ = result.stderr


def summary(family, x=(1, 2), **options):
    return ef.summarize(family, x, **options)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: ef.fit(F.gamma, [1, 2]), TypeError, "Call it"),
        (
            lambda: ef.fit(F.gamma(), [1, -2, 0]),
            ValueError,
            r"row 1, x is -2.0, outside.*\(0, inf\).*row 2",
        ),
        (lambda: ef.fit(F.gamma(), [1, 2], weights=[1, -1]), ValueError, "row 1.*weight is -1"),
        (lambda: ef.fit(F.gamma(), [1, 2], weights=[NAN, 1]), ValueError, "row 0.*weight is nan"),
        (lambda: ef.fit(F.gamma(), [1, 2], weights=[0, 0]), ValueError, "no rows"),
        (lambda: ef.fit(F.gamma(), [1, 2], weights=[1, 1, 1]), ValueError, "one per row"),
        (lambda: ef.fit(F.gamma(), [1, INF], nan_policy="omit"), ValueError, "row 1.*infinite"),
        (lambda: ef.fit(F.gamma(), [1, 2], nan_policy="drop"), ValueError, "nan_policy must be"),
        (lambda: ef.fit(F.gamma(), [1, 2], prior=(1, 2)), TypeError, "ef.Prior"),
        (lambda: ef.fit(F.gamma(), [1, 2], prior=ef.Prior(1, 2)), ValueError, "prior's statistic"),
        (
            lambda: ef.fit(F.poisson(), [1, 2], prior=ef.Prior(1, -2)),
            ValueError,
            "count of at least 0",
        ),
        (
            lambda: ef.fit(F.poisson(), [1, 2], prior=ef.Prior(-9, 2)),
            ValueError,
            "cannot be the mean",
        ),
        (lambda: ef.fit(F.binomial([5, 6]), [1, 2]), ValueError, "one per fit"),
        (lambda: ef.fit(F.multinomial(3), [[1, 2]]), ValueError, "3 counts"),
        (lambda: ef.fit(F.dirichlet(), [0.5, 0.5]), ValueError, "must be shaped"),
        (lambda: ef.fit(F.dirichlet(), np.ones((2, 3000))), ValueError, "limited to"),
        (
            lambda: ef.fit(ef.Family(jax.numpy.exp, jax.numpy.log), [1, -1]),
            ValueError,
            "not finite",
        ),
        (lambda: ef.fit(F.normal(), summary(F.gamma())), ValueError, "another family"),
        (lambda: ef.fit(F.binomial(6), summary(F.binomial(5))), ValueError, "another family"),
        (lambda: ef.fit(F.gamma(), summary(F.gamma()), weights=[1]), TypeError, "no rows"),
        (lambda: summary(F.gamma(), [1, 0]), ValueError, "row 1"),
        (lambda: summary(F.gamma()) + summary(F.gamma(), [[1, 2]] * 2), ValueError, "Cannot merge"),
        (
            lambda: summary(F.gamma()) + summary(F.gamma(), groups=[0, 0]),
            ValueError,
            "Cannot merge",
        ),
        (
            lambda: summary(ef.Family(abs, abs)) + summary(ef.Family(abs, lambda x: x)),
            ValueError,
            "another",
        ),
        (lambda: ef.fit(F.gamma(), [1, 2]).confint(95), ValueError, "between 0 and 1"),
    ],
)
def test_errors_name_their_cause(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize("k", [3, 10, 20])
def test_an_absent_last_category_is_found_at_any_size(k, precision):
    with pytest.warns(ef.FitWarning, match="NO_MLE"):
        result = ef.fit(F.categorical(k), precision(np.arange(5000) % (k - 1)))
    assert result.params["p"][-1] == 0


@pytest.mark.parametrize(
    ("family", "exact"),
    [
        (F.poisson(), lambda mean: stats.poisson(mean)),
        (F.binomial(3e6), lambda mean: stats.binom(3_000_000, mean / 3e6)),
        (F.negative_binomial(1e6), lambda mean: stats.nbinom(1e6, 1e6 / (1e6 + mean))),
    ],
    ids=["poisson", "binomial", "negative_binomial"],
)
def test_the_log_likelihood_of_large_counts_keeps_its_digits(family, exact, precision, rng):
    x = exact(1e6).rvs(1000, random_state=rng)
    expected, rtol = exact(x.mean()).logpmf(x), 1e-8 if precision.double else 1e-5
    merged = ef.summarize(family, precision(x[:300])) + ef.summarize(family, precision(x[300:]))
    for result in (ef.fit(family, precision(x)), ef.fit(family, merged)):
        assert_close(result.log_likelihood, expected.sum(), rtol)
        assert_close(result.log_prob(precision(x)), expected, 100 * rtol)


def test_a_proper_prior_rules_out_the_boundary_in_float32_too():
    x, weights = jax.numpy.ones(1), jax.numpy.array([1e8])
    with pytest.warns(ef.FitWarning, match="IMPRECISE"):
        ef.fit(F.bernoulli(), x, weights=weights, prior=ef.Prior(0.5, 2))
    with pytest.warns(ef.FitWarning, match="NO_MLE"):
        ef.fit(F.bernoulli(), x, prior=ef.Prior(1, 2))


@pytest.mark.parametrize("family", [F.normal(), F.inverse_gaussian(), F.gamma()], ids=str)
def test_one_imagined_row_is_a_prior(family):
    with jax.enable_x64(True):
        row = jax.tree.map(float, family.statistic(0.7))
    assert_close(
        ef.fit(family, [1, 3], prior=ef.Prior(row, 1)).params, ef.fit(family, [1, 3, 0.7]).params
    )


@pytest.mark.parametrize(
    ("family", "x", "statistic"),
    [
        (F.bernoulli(), [0, 0, 1], 2),
        (F.normal(), [0, 9, 20], (0, -1)),
        (F.gamma(), [1, 2], (50, 1)),
        (F.normal(), [1e9, 1e9 + 2], (1e9, 1e18 + 1)),
    ],
    ids=["bernoulli", "normal", "gamma", "rounded"],
)
def test_an_impossible_prior_is_refused(family, x, statistic):
    with pytest.raises(ValueError, match="cannot be the mean of T"):
        ef.fit(family, x, prior=ef.Prior(statistic, 1))


def test_a_failed_fit_keeps_nan_out_of_the_gradient_of_new_rows():
    x = jax.numpy.array([[1, 2, 4], [2, 2, 2], [1, NAN, 3]])
    gradient = jax.grad(lambda y: ef.fit(F.gamma(), x).log_prob(y)[0, 0])(jax.numpy.array([2.0]))
    shape, rate = ef.fit(F.gamma(), [1, 2, 4]).params.values()
    assert_close(gradient, (shape - 1) / 2 - rate, 1e-3)


def test_many_new_rows_of_a_wide_family_are_scored_in_blocks(rng):
    result = ef.fit(F.categorical(3000), np.arange(3000), weights=np.arange(1, 3001))
    x = rng.integers(0, 3000, 10_001)
    assert_close(result.log_prob(x), np.log(result.params["p"][x]))
