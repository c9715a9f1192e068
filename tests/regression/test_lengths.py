"""Rows are padded to a few lengths, which changes no answer."""

import pickle

import numpy as np
import pytest

import expfam_jax as ef
from expfam_jax.core.padding import pad, padded_length, with_room
from tests.checks import assert_close
from tests.regression.truth import assert_matches, design, peer

F = ef.families


@pytest.mark.parametrize(
    ("fits", "lengths"), [((), range(17_000, 32_000, 499)), ((200,), range(130, 256, 4))]
)
def test_many_lengths_compile_each_kernel_once_or_twice(rng, compilations, fits, lengths):
    X, y = design(rng, lengths[-1], 8), rng.poisson(2.0, (*fits, lengths[-1]))
    for n in lengths:
        result = ef.glm(F.poisson(), X[:n], y[..., :n])
        found = result.predict(X[:n]), result.residuals()
    assert 0 < len(compilations) <= 7
    first = (0,) * len(fits)
    other = peer("Poisson", "Log", X[:n], y[first][:n])
    assert_close(result.coef[first], other.params, 1e-6, 1e-9)
    assert_close(result.stderr[first], other.bse, 1e-6)
    assert_close(found[0][first], other.mu, 1e-7)
    assert_close(found[1][first], other.resid_deviance, 1e-6, 1e-7)


@pytest.mark.parametrize(
    ("numbers_in_a_row", "lengths"), [(10, range(50_000, 500_000, 50)), (6000, range(20, 1000))]
)
def test_a_range_of_lengths_has_a_dozen_padded_ones(numbers_in_a_row, lengths):
    padded = np.array([padded_length(n, n * numbers_in_a_row) for n in lengths])
    assert len(set(padded)) <= 12
    assert ((padded >= lengths) & (padded < 2 * np.array(lengths))).all()


def test_only_the_whole_of_a_kept_array_is_padded_in_place(rng):
    kept = with_room(rng.normal(size=(3, 10, 2)), np.dtype(float), None, 16)
    assert np.shares_memory(pad(kept, 16), kept)
    for rows, length in [
        (kept, 16),
        (kept, 32),
        (kept[1:], 16),
        (kept[:, :9], 16),
        (kept[::-1], 16),
    ]:
        expected = np.pad(rows, [(0, 0), (0, length - rows.shape[1]), (0, 0)])
        np.testing.assert_array_equal(pad(rows, length), expected)


def test_a_wide_fit_with_gaps_and_a_sandwich(rng):
    X, y = design(rng, 2500, 70), rng.poisson(2.0, 2500)
    X[[7, -1], 3] = np.nan
    result = ef.glm(F.poisson(), X, y, nan_policy="omit", cov="hc0")
    kept = ~np.isnan(X[:, 3])
    other = peer("Poisson", "Log", X[kept], y[kept], fit={"cov_type": "HC0"})
    assert_matches(pickle.loads(pickle.dumps(result)), other)


def test_many_short_groups_agree_with_a_batch(rng, optimised):
    X, y = design(rng, 70, 3), rng.poisson(2.0, (1100, 70))
    rows = np.tile(X, (len(y), 1))
    rows[-70:, 2] = 3.0  # the last group alone has an aliased column
    with pytest.warns(ef.FitWarning):
        result = ef.glm(F.poisson(), rows, y.ravel(), groups=np.arange(len(y)).repeat(70))
    for k in (0, 1098):
        assert_matches(result[k], peer("Poisson", "Log", X, y[k]))
    assert result.status[-1] == ef.Status.NOT_IDENTIFIED
    assert_close(result.coef[-1, 1], peer("Poisson", "Log", X[:, :2], y[-1]).params[1], 1e-6)
