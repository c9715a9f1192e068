"""Pictures of `glm`, against statsmodels."""

import numpy as np
import pytest
import statsmodels.api as sm
from scipy import stats

import expfam_jax as ef
from expfam_jax.plot._canvas import distinct
from tests.plot.drawn import line
from tests.slow import needs_every_family

_rng = np.random.default_rng(3)
X = np.c_[np.ones(40), np.r_[_rng.normal(size=39), 4]]
Y = _rng.poisson(np.exp(1 + 0.3 * X[:, 1]))


def test_the_four_diagnostics(request, ax, precision):
    needs_every_family(request, not precision.double)
    result = ef.glm(ef.families.poisson(), precision(X), precision(Y), dispersion="pearson")
    truth = sm.GLM(Y, X, sm.families.Poisson()).fit(scale="X2", tol=1e-13)
    leverage = truth.get_hat_matrix_diag()
    spread = np.sqrt(truth.scale * (1 - leverage))
    deviance = truth.resid_deviance / spread
    for kind, expected in {
        "fitted": (truth.mu, truth.resid_deviance),
        "qq": (stats.norm.ppf((np.arange(40) + 0.5) / 40), np.sort(deviance)),
        "scale": (truth.mu, np.sqrt(np.abs(deviance))),
        "leverage": (leverage, truth.resid_pearson / spread),
    }.items():
        ax.clear()
        found = ef.plot.residuals(result, kind, ax=ax).lines[0].get_xydata().T
        np.testing.assert_allclose(found, expected, atol=max(precision.rtol, 1e-6))
    h, residual = line(ax, "Cook's distance 0.5")[:, :100]
    np.testing.assert_allclose(residual**2 * h / (1 - h) / 2, 0.5)
    assert ax.texts[-1].get_text() == str(truth.get_influence().cooks_distance[0].argmax())
    assert "<td>x1</td>" in result._repr_html_()


def test_a_forest_of_coefficients(ax):
    y = np.stack([Y[::-1], Y])
    ef.plot.forest(batch := ef.glm(ef.families.poisson(), X, y), "x1", sort=True, ax=ax)
    truth = [sm.GLM(row, X, sm.families.Poisson()).fit(tol=1e-13).conf_int()[1] for row in y[::-1]]
    np.testing.assert_allclose(np.array(ax.collections[0].get_segments())[..., 0], truth, 1e-5)
    assert [text.get_text() for text in ax.get_yticklabels()] == ["1", "0"]
    with pytest.raises(ValueError, match="Choose one"):
        ef.plot.forest(batch)


def test_thinning_a_crowd_keeps_its_outliers(rng):
    x, y = rng.normal(size=(2, 200_000))
    x[7], y[8] = 50, np.nan
    kept = distinct(x, y)
    assert len(kept) < 50_000
    assert 7 in kept
    assert 8 not in kept
