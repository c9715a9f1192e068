"""Pictures of `fit`, and what all pictures share."""

import subprocess
import sys

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import polars as pl
import pytest
from scipy import stats

import expfam_jax as ef
from tests.plot.drawn import AWKWARD, legend, line, outline, remarks, render

normal, poisson = ef.families.normal(), ef.families.poisson()
X = np.random.default_rng(1).normal(3, 2, 60)
COUNTS = np.random.default_rng(2).poisson(4, 60)


def test_the_density_and_its_histogram(ax, precision):
    weights = np.arange(60) % 3
    x = X.repeat(weights)
    result = ef.fit(normal, precision(X), weights=precision(weights))
    assert ef.plot.density(result, precision(X), weights=weights, ax=ax) is ax
    grid, curve = line(ax, "normal()")
    np.testing.assert_allclose(curve, stats.norm.pdf(grid, x.mean(), x.std()), precision.rtol)
    heights, edges, _ = ax.patches[0].get_data()
    inside = x.clip(edges[0], edges[-1])
    np.testing.assert_allclose(heights, np.histogram(inside, edges, density=True)[0])


def test_a_tally_has_the_bins_of_its_rows(ax):
    result, weights = ef.fit(normal, X), 50 * (np.arange(60) % 3)
    ef.plot.density(result, X, weights=weights, ax=ax)
    ef.plot.density(result, X.repeat(weights), ax=ax)
    for tallied, repeated in zip(*(bars.get_data() for bars in ax.patches), strict=True):
        np.testing.assert_allclose(tallied, repeated)


@pytest.mark.parametrize(("shift", "scale"), [(0, 1e-8), (0, 1e8), (1e9, 1)])
def test_units_do_not_change_a_picture(ax, shift, scale):
    plain, x = ef.fit(normal, X), shift + scale * X
    expected = line(ef.plot.density(plain, X, ax=ax), "normal()")
    ax.clear()
    grid, curve = line(ef.plot.density(ef.fit(normal, x), x, ax=ax), "normal()")
    np.testing.assert_allclose([(grid - shift) / scale, curve * scale], expected, atol=1e-6)


def test_counts_get_a_bar_each(ax):
    ef.plot.density(ef.fit(poisson, COUNTS), pl.Series("calls", COUNTS), ax=ax)
    values, curve = line(ax, "poisson()")
    np.testing.assert_array_equal(values, np.arange(COUNTS.min(), COUNTS.max() + 1))
    np.testing.assert_allclose(curve, stats.poisson.pmf(values, COUNTS.mean()))
    heights = [bar.get_height() for bar in ax.patches]
    np.testing.assert_allclose(heights, np.bincount(COUNTS)[COUNTS.min() :] / 60)
    assert (ax.get_xlabel(), ax.get_ylabel()) == ("calls", "probability")


def test_skewed_rows_get_the_density_of_their_logarithm(ax):
    x = np.exp(X)
    grid, curve = line(ef.plot.density(ef.fit(ef.families.log_normal(), x), x, ax=ax), "log_")
    logs = np.log10(x)
    np.testing.assert_allclose(curve, stats.norm.pdf(np.log10(grid), logs.mean(), logs.std()))
    assert ax.get_xscale() == "log"


def test_rows_that_are_not_drawn_are_counted(ax, rng):
    x = np.r_[rng.normal(3, 2, 997), np.nan, 1e6, np.inf]
    ef.plot.density(ef.fit(normal, X), x, ax=ax)
    assert remarks(ax) == "rows with missing values: 1\nrows beyond the bars: 2"
    heights, edges, _ = ax.patches[0].get_data()
    np.testing.assert_allclose(heights @ np.diff(edges), 997 / 999)


def test_quantiles(ax, precision):
    weights = np.arange(60) % 3
    x = X.repeat(weights)
    result = ef.fit(normal, precision(X), weights=precision(weights))
    found = ef.plot.qq(result, X, weights=weights, ax=ax).lines[0].get_xydata().T
    expected = stats.norm.ppf((np.arange(60) + 0.5) / 60, x.mean(), x.std()), np.sort(x)
    np.testing.assert_allclose(found, expected, atol=precision.rtol)


def test_a_long_sample_keeps_its_extremes(ax, rng):
    x = np.sort(rng.normal(size=200_000))
    expected, seen = ef.plot.qq(ef.fit(normal, X), x, ax=ax).lines[0].get_xydata().T
    assert len(seen) <= 1024
    np.testing.assert_array_equal(seen[np.r_[:100, -100:0]], x[np.r_[:100, -100:0]])
    q = (np.searchsorted(x, seen) + 0.5) / len(x)
    np.testing.assert_allclose(expected, stats.norm.ppf(q, X.mean(), X.std()))


def test_contours_lie_at_their_confidence_levels(ax, precision):
    ef.plot.likelihood_surface(ef.fit(normal, precision(X)), levels=[0.5, 0.95], ax=ax)
    for k, level in enumerate([0.5, 0.95]):
        mean, variance = outline(ax.collections[-1], k)
        there = stats.norm.logpdf(X[:, None], mean, np.sqrt(variance)).sum(0)
        ratio = 2 * (stats.norm.logpdf(X, X.mean(), X.std()).sum() - there)
        np.testing.assert_allclose(stats.chi2.cdf(ratio, 2), level, atol=0.003)
    assert (ax.get_xlabel(), ax.get_ylabel(), remarks(ax)) == ("mean", "variance", "")


def test_the_profile(ax):
    ef.plot.profile(ef.fit(poisson, COUNTS), "rate", level=0.9, ax=ax)
    rates, curve = ax.lines[0].get_xydata().T
    np.testing.assert_allclose(curve, stats.poisson.logpmf(COUNTS[:, None], rates).sum(0))
    ends, cut = line(ax, "90% interval")
    np.testing.assert_allclose(cut, stats.poisson.logpmf(COUNTS[:, None], ends).sum(0))
    np.testing.assert_allclose(2 * (curve.max() - cut), stats.chi2.ppf(0.9, 1))


@pytest.fixture(scope="module")
def batch():
    counts = np.r_[1, 2, 0, 0, np.nan, 1, 7, 9, 0, 0]
    with pytest.warns(ef.FitWarning):
        return ef.fit(poisson, counts, groups={AWKWARD: np.repeat([AWKWARD, *"abcd"], 2)})


def test_a_forest_marks_failures_and_says_what_it_leaves_out(ax, batch):
    ef.plot.forest(batch, max_rows=4, ax=ax)
    labels = [text.get_text() for text in ax.get_yticklabels()]
    assert labels == [AWKWARD, "a (NO_MLE)", "b (BAD_DATA)", "c"]
    np.testing.assert_allclose(ax.lines[0].get_xydata(), [[1.5, 0], [8, 3]])
    ends = np.array(ax.collections[0].get_segments())[..., 0]
    np.testing.assert_allclose(ends, batch.confint()["rate"][[0, 3]])
    assert remarks(ax) == "the first 4 of 5 fits\nof the rest, 1 did not converge"
    render(ax)


def test_results_are_tables_in_a_notebook(batch):
    html = batch._repr_html_()
    assert html == batch.summary()._repr_html_()
    assert "<td>1.5</td>" in html
    assert not any(text in html for text in ("<b>", "$", "\\"))
    assert "<td>rate</td>" in batch["c"]._repr_html_()
    assert ef.fit(poisson, np.ones((5000, 2)))._repr_html_().count("<tr") == 12
    assert jax.eval_shape(lambda result: result._repr_html_(), batch) is None


def test_labels_stay_text_and_colours_follow_the_cycle(ax):
    own = ef.Family(lambda eta: -jnp.log(-eta), lambda x: x, name=AWKWARD)
    frame = pd.DataFrame({AWKWARD: np.abs(X)})
    ax.set_prop_cycle(color=["red", "green"])
    for family in (own, normal):
        ef.plot.density(ef.fit(family, np.abs(X)), AWKWARD, data=frame, ax=ax)
    assert (ax.get_xlabel(), legend(ax)) == (AWKWARD, ["data", f"{AWKWARD}()", "normal()"])
    assert [each.get_color() for each in ax.lines] == ["red", "green"]
    render(ax)


def test_without_axes_there_is_one_new_figure():
    ax = ef.plot.density(ef.fit(normal, X), X.tolist())
    assert plt.get_fignums() == [ax.figure.number]
    plt.close(ax.figure)


@pytest.mark.usefixtures("ax")
def test_refusals_leave_no_figure(batch):
    result = ef.fit(poisson, COUNTS)
    without_h = ef.fit(ef.Family(jnp.exp, lambda x: x), COUNTS)
    for draw, message in [
        (lambda: ef.plot.density(batch, COUNTS), r"result\[label\]"),
        (lambda: ef.plot.qq(batch["b"], COUNTS), "BAD_DATA"),
        (lambda: ef.plot.density(result, X), "fractions"),
        (lambda: ef.plot.density(result, np.ones((2, 3))), "one sample"),
        (lambda: ef.plot.density(result, COUNTS, weights=-COUNTS), "weights"),
        (lambda: ef.plot.density(result, []), "no rows"),
        (lambda: ef.plot.density(without_h, COUNTS), "log_base_measure"),
        (lambda: ef.plot.likelihood_surface(result), "two free parameters"),
        (lambda: ef.plot.forest(result), "batch"),
        (lambda: ef.plot.forest(batch, "mean"), "'rate'"),
    ]:
        with pytest.raises(ValueError, match=message):
            draw()
    with pytest.raises(TypeError, match="ef.glm"):
        ef.plot.residuals(result)


def test_matplotlib_is_an_extra(monkeypatch):
    check = "import sys, expfam_jax; assert 'matplotlib' not in sys.modules"
    subprocess.run([sys.executable, "-c", check], check=True)
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(ImportError, match=r'pip install "\.\[plot\]"'):
        ef.plot.density(ef.fit(normal, X), X)
