import chex
import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import pytest
from scipy import integrate, stats

import expfam_jax as ef
from tests.checks import assert_close

F, Status = ef.families, ef.Status
UNIT = ef.truncated(F.normal(), 0, 1)


def test_u_shaped_data_converge_outside_the_normals_domain(rng, precision):
    x = rng.beta(0.5, 0.5, 200)
    result = ef.fit(UNIT, precision(x))
    assert result.status == Status.CONVERGED
    a, b = map(float, result.eta)
    assert b > 0
    total, *means = (
        integrate.quad(lambda x, k=k: x**k * np.exp(a * x + b * x * x), 0, 1)[0] for k in range(3)
    )
    assert_close(np.divide(means, total), [x.mean(), (x * x).mean()], precision.rtol)
    assert np.isnan([*result.params.values(), *result.stderr.values()]).all()
    assert np.isfinite(result.cov).all()


def test_units_offsets_and_bounds_per_fit_change_nothing(rng):
    x = rng.beta(3, 4, 200)
    shift, scale = np.array([0, 1e9, 0, -5e15]), np.array([1, 1, 1e-12, 1e12])
    moved = shift[:, None] + scale[:, None] * x
    result = ef.fit(ef.truncated(F.normal(), shift, shift + scale), moved)
    assert_close((result.params["mean"] - shift) / scale, result.params["mean"][0], 1e-6)
    assert_close(result.stderr["variance"] / scale**2, result.stderr["variance"][0], 1e-6)
    assert_close(result.log_prob(moved).sum(1), result.log_likelihood)
    assert_close(result[1].family.cdf(result[1].eta, 1e9 + 0.5), UNIT.cdf(result[0].eta, 0.5), 1e-6)


def test_a_half_line_has_the_exponential_as_its_limit(rng):
    """An estimate exists exactly if the data vary less than their mean, however near that is."""
    x = rng.gamma(rng.uniform(0.5, 2, (200, 1)), size=(200, 50))
    with pytest.warns(ef.FitWarning, match="NO_MLE"):
        result = ef.fit(ef.truncated(F.normal(), low=0), x)
    exists, mean = x.std(1) < x.mean(1), x.mean(1)
    assert_close(result.status, np.where(exists, Status.CONVERGED, Status.NO_MLE))
    limit = result[~exists]
    assert_close(limit.eta, (-1 / mean[~exists], 0), 1e-6)
    assert_close(limit.log_likelihood, -50 * (1 + np.log(mean[~exists])), 1e-8)
    fitted = result[exists]
    assert_close(fitted.family.mean(fitted.eta), (mean[exists], (x * x).mean(1)[exists]), 1e-7)


def test_a_log_normal_tail_has_the_power_law_as_its_limit(rng):
    logs = rng.gamma([[0.7], [0.8], [1.3], [3]], 0.5, (4, 200))
    with pytest.warns(ef.FitWarning, match="NO_MLE"):
        result = ef.fit(ef.truncated(F.log_normal(), 1), np.exp(logs))
    assert_close(result.status, np.where(logs.std(1) < logs.mean(1), 0, Status.NO_MLE))


def test_counts_at_a_bound_have_no_estimate():
    with pytest.warns(ef.FitWarning, match="NO_MLE: 2"):
        result = ef.fit(ef.truncated(F.poisson(), 1, 6), [[1, 1, 1], [6, 6, 6], [1, 2, 6]])
    assert_close(result.params["rate"][:2], [0, np.inf])
    assert_close(result.log_likelihood[:2], 0, atol=1e-9)


def test_removed_categories_are_not_estimated():
    result = ef.fit(ef.truncated(F.categorical(5), 1, 3), [1, 2, 2, 3, 3, 3])
    assert (result.status, result.df) == (Status.CONVERGED, 2)
    assert_close(np.exp(result.log_prob(np.arange(5))), [0, 1 / 6, 2 / 6, 3 / 6, 0])


def test_far_from_the_parents_mass_and_next_to_its_singularity():
    far = ef.truncated(F.normal(), low=40)
    x = np.array([40.001, 40.1, 50])
    assert_close(far.log_sf((0.0, -0.5), x), stats.norm.logsf(x) - stats.norm.logsf(40))
    # A negative shape, which only truncation allows.
    steep = ef.truncated(F.gamma(), 1e-30, 5)
    total = mpmath.gammainc(-0.1, 1e-30, 5)
    expected = [float(mpmath.gammainc(-0.1, x, 5) / total) for x in (1e-29, 1e-9, 3)]
    assert_close(steep.sf((-1.1, -1.0), [1e-29, 1e-9, 3]), expected)


def test_truncating_twice_keeps_the_overlap(rng):
    x = rng.beta(3, 4, 200)
    twice = ef.truncated(ef.truncated(F.normal(), -3, 1), low=0)
    assert_close(twice.log_prob((2.0, -3.0), [*x, -1, 2]), UNIT.log_prob((2.0, -3.0), [*x, -1, 2]))


def test_the_parents_fixed_numbers_and_new_bounds_do_not_recompile():
    @jax.jit
    @chex.assert_max_traces(1)
    def mean(family):
        return family.mean(jnp.float32(0))

    for trials, low in ((3.0, 1.0), (8.0, 6.0)):
        p = stats.binom.pmf(k := np.arange(low, trials + 1), trials, 0.5)
        assert_close(mean(ef.truncated(F.binomial(trials), low)), k @ p / p.sum(), 1e-5)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ((F.normal(), 1, 1), ValueError, "at most one point"),
        ((F.gamma(), None, -1), ValueError, "at most one point"),
        ((F.poisson(), 1.5, 2.5), ValueError, "at most one point"),
        ((F.normal(), np.nan), ValueError, "low must be"),
        ((F.dirichlet(), 0, 1), TypeError, "is of vectors"),
        ((F.normal, 0, 1), TypeError, "Call it"),
        ((F.negative_binomial(), 1), ValueError, "size="),
        ((ef.Family(jnp.exp, lambda x: x), 1), TypeError, "needs a support="),
    ],
)
def test_bad_arguments(arguments, error, message):
    with pytest.raises(error, match=message):
        ef.truncated(*arguments)


def test_a_row_beyond_a_bound_is_named():
    with pytest.raises(ValueError, match=r"In row 1, x is 1\.5, outside .* from 0 to 1"):
        ef.fit(UNIT, [0.5, 1.5, 0.2])
