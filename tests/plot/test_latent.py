"""Pictures of `em`."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import expfam_jax as ef
from tests.plot.drawn import AWKWARD, legend, line, outline, remarks, render
from tests.slow import needs_every_family

_rng = np.random.default_rng(4)
SUMS = _rng.exponential(5, 100) + _rng.exponential(20, 100)
SEQUENCE = _rng.normal(np.repeat([0, 4, 0, 4], [30, 10, 15, 5]))
START = {"rate1": 0.5, "rate2": 0.1}


def density_of_sum(x, a, b):
    return a * b / (a - b) * (np.exp(-b * x) - np.exp(-a * x))


@pytest.fixture(scope="module")
def plain():
    return ef.em(ef.latent.exponential_sum(), SUMS, init=START, accelerate=False, history=True)


@pytest.fixture(scope="module")
def chain():
    init = {
        "initial": [0.5, 0.5],
        "transition": [[0.9, 0.1], [0.1, 0.9]],
        "mean": [0, 4],
        "variance": [1, 1],
    }
    return ef.em(ef.latent.hmm(ef.families.normal(), 2), SEQUENCE, lengths=[35, 25], init=init)


def test_the_path(ax, plain):
    ef.plot.em_parameters(plain, ax=ax)
    a, b = line(ax, "rate1")[1], line(ax, "rate2")[1]
    np.testing.assert_allclose([a[0], b[0], a[-1]], [0.5, 0.1, plain.params["rate1"]])
    ax.clear()
    values = ef.plot.em_likelihood(plain, ax=ax).lines[0].get_ydata()
    np.testing.assert_allclose(values, np.log(density_of_sum(SUMS[:, None], a, b)).sum(0))
    assert "<td>rate1</td>" in plain._repr_html_()


def test_the_error_ratio_ends_at_the_rate(ax, plain):
    steps, ratios = line(ef.plot.error_ratio(plain, ax=ax), "observed")
    assert 20 < len(steps) < len(plain.history.log_likelihood)
    np.testing.assert_allclose(ratios[-10:], plain.rate, atol=1e-4)
    np.testing.assert_allclose(line(ax, "predicted")[1], plain.rate)


def test_the_distribution_of_a_sum(ax, plain):
    a, b = plain.params.values()
    grid, curve = line(ef.plot.density(plain, SUMS, ax=ax), "exponential_sum")
    np.testing.assert_allclose(curve, density_of_sum(grid, a, b))
    x = ef.plot.qq(plain, SUMS, ax=ax).lines[1].get_xdata()
    above = (a * np.exp(-b * x) - b * np.exp(-a * x)) / (a - b)
    np.testing.assert_allclose(1 - above, (np.arange(100) + 0.5) / 100)


def test_the_surface_of_a_sum(ax, plain):
    ef.plot.likelihood_surface(plain, levels=[0.5], ax=ax)
    there = np.log(density_of_sum(SUMS[:, None], *outline(ax.collections[-1], 0))).sum(0)
    np.testing.assert_allclose(plain.log_likelihood - there, np.log(2), atol=0.01)


def test_components_and_their_quantiles(ax, chain):
    shares = chain.posterior(SEQUENCE, lengths=[35, 25]).mean(0)
    members = stats.norm(chain.params["mean"], np.sqrt(chain.params["variance"]))
    grid, total = line(ef.plot.components(chain, SEQUENCE, ax=ax), "hmm")
    parts = shares * members.pdf(grid[:, None])
    np.testing.assert_allclose(total, parts.sum(1))
    np.testing.assert_allclose(line(ax, "state 1")[1], parts[:, 1])
    ax.clear()
    x = ef.plot.qq(chain, SEQUENCE, ax=ax).lines[0].get_xdata()
    np.testing.assert_allclose(members.cdf(x[:, None]) @ shares, (np.arange(60) + 0.5) / 60)


def test_states(ax, chain):
    x = np.where(np.arange(60) == 33, np.nan, SEQUENCE)
    rows, values = line(ef.plot.states(chain, x, lengths=[35, 25], ax=ax), "state 1")
    np.testing.assert_array_equal(rows, np.r_[30:33, 34:40, 55:60])
    np.testing.assert_array_equal(values, x[rows.astype(int)])
    assert (len(ax.patches), remarks(ax)) == (4, "rows with missing values: 1")


def test_ellipses_hold_their_share(ax, rng):
    x = rng.normal(size=(50, 3)) @ rng.normal(size=(3, 3))
    frame = pd.DataFrame(x, columns=["u", "v", AWKWARD])
    result = ef.fit(ef.families.multivariate_normal(), frame)
    ef.plot.density(result, frame.iloc[:, ::-1], columns=(AWKWARD, "u"), ax=ax)
    pair = x[:, [2, 0]]
    np.testing.assert_array_equal(ax.lines[0].get_xydata(), pair)
    for edge, level in zip(ax.lines[-2:], (0.5, 0.95), strict=True):
        away = edge.get_xydata() - pair.mean(0)
        squares = (away @ np.linalg.inv(np.cov(pair.T, ddof=0)) * away).sum(1)
        np.testing.assert_allclose(stats.chi2.cdf(squares, 2), level)
    render(ax)


def test_contours_of_a_mixture_of_pairs(request, ax, rng):
    needs_every_family(request)
    x = np.r_[rng.exponential([1, 30], (100, 2)), rng.exponential([30, 1], (100, 2))]
    result = ef.em(ef.latent.mixture(ef.independent(ef.families.exponential()), 2), x)
    ef.plot.components(result, x, ax=ax)
    np.testing.assert_array_equal(line(ax, "member 0").T, x[result.predict(x) == 0])
    exponent = ax.lines[2].get_xydata() @ result.params["rate"][0]
    np.testing.assert_allclose(stats.gamma.cdf(exponent[~np.isnan(exponent)], 2), 0.5, atol=0.015)
    assert len(legend(ax)) == 2


@pytest.mark.usefixtures("ax")
def test_refusals(plain, chain):
    with pytest.raises(ValueError, match="history=True"):
        ef.plot.em_likelihood(chain)
    with pytest.raises(ValueError, match="accelerate=False"):
        ef.plot.error_ratio(chain)
    with pytest.raises(TypeError, match="hmm"):
        ef.plot.states(plain, SUMS)
    with pytest.raises(TypeError, match="no components"):
        ef.plot.components(plain, SUMS)
