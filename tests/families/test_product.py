import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import expfam_jax as ef
from tests.checks import assert_close, assert_same_fit, flat
from tests.slow import needs_every_family

F = ef.families
PARTS = F.gamma(), F.binomial(9), F.normal(), ef.Family(jnp.exp, lambda x: x)
MIXED = ef.product(*PARTS)


@pytest.fixture
def table(rng):
    columns = (
        rng.gamma(2, 1e-4, 90),
        rng.binomial(9, 0.3, 90),
        rng.normal(1e4, 1, 90),
        rng.poisson(3, 90),
    )
    return np.stack(columns, axis=1).astype(np.float32).astype(float)


def test_a_product_is_fitted_column_by_column(table, precision):
    result, alone = ef.fit(MIXED, precision(table)), list(map(ef.fit, PARTS, table.T))
    for field in ("params", "stderr"):
        each = [getattr(one, field) for one in alone]
        expected = {f"{name}_{k}": v for k, part in enumerate(each) for name, v in part.items()}
        assert_close(getattr(result, field), expected, precision.rtol)
    assert_close(result.aic, sum(one.aic for one in alone), precision.rtol)
    assert_close(result.log_prob(precision(table)).sum(), result.log_likelihood, precision.rtol)
    assert_close(np.diag(result.cov), flat([np.diag(one.cov) for one in alone]), precision.rtol)


def test_merging_pickling_and_gradients(table):
    merged = ef.summarize(MIXED, table[:30]) + ef.summarize(MIXED, table[30:])
    assert_same_fit(pickle.loads(pickle.dumps(ef.fit(MIXED, merged))), ef.fit(MIXED, table))
    with jax.enable_x64(True):
        slope = jax.jit(jax.grad(lambda x: ef.fit(MIXED, x).params["p_1"]))(table)
    assert_close(slope, np.tile([0, 1 / 810, 0, 0], (90, 1)), atol=1e-15)


def test_methods_add_over_the_columns():
    family = ef.product(F.normal(), F.poisson())
    eta = family.natural(mean_0=1e9, variance_0=4.0, rate_1=3.0)
    assert_close(family.entropy(eta), stats.norm.entropy(0, 2) + stats.poisson.entropy(3))
    expected = stats.norm.logpdf(1, 0, 2) + stats.poisson.logpmf(2, 3)
    assert_close(family.log_prob(eta, [[1e9 + 1, 2], [0, 0.5]]), [expected, -np.inf])
    x = family.sample(0, eta, 20_000)
    assert_close(np.cov(x.T), np.diag([4, 3]), atol=0.15)


def test_a_column_without_an_estimate_leaves_the_others_theirs(rng):
    x = rng.gamma(2, size=(2, 50, 3))
    x[1, :, 1] = 0.7
    with pytest.warns(ef.FitWarning, match="NO_MLE: 1"):
        result, alone = ef.fit(ef.independent(F.gamma()), x), ef.fit(F.gamma(), x.mT)
    assert result.status.tolist() == [ef.Status.CONVERGED, ef.Status.NO_MLE]
    assert_close((result.params, result.stderr), (alone.params, alone.stderr))
    assert_close(result.log_likelihood, alone.log_likelihood.sum(1))


def test_many_columns_need_no_dense_hessian(rng):
    x = rng.gamma(2, size=(40, 3000))
    assert_close(ef.fit(ef.independent(F.gamma()), x).stderr, ef.fit(F.gamma(), x.T).stderr)


def test_independent_counts_and_truncated_columns(rng, request):
    needs_every_family(request)
    x = rng.poisson([2, 1e9], (50, 2))
    counts = ef.fit(ef.independent(F.poisson()), x)
    assert_close(counts.log_likelihood, ef.fit(F.poisson(), x.T).log_likelihood.sum())
    y = 1e8 + rng.beta(3, 4, (80, 2))
    result = ef.fit(ef.independent(ef.truncated(F.normal(), 1e8, 1e8 + 1)), y)
    assert_close(result.log_prob(y).sum(), result.log_likelihood)


def test_bad_input(table):
    with pytest.raises(ValueError, match="must have 4 columns"):
        ef.fit(MIXED, table[:, :3])
    table[3, 1] = 10
    with pytest.raises(ValueError, match=r"(?s)In row 3, .* a whole number in \[0, 9\]"):
        ef.fit(MIXED, table)
    with pytest.raises(TypeError, match="family of numbers"):
        ef.independent(F.dirichlet())
    with pytest.raises(TypeError, match="must be an ef.Family"):
        ef.product()
