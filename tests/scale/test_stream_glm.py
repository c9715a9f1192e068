"""Regressions over chunks and files, against statsmodels and the same rows in memory."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose

import expfam_jax as ef
from expfam_jax.core import chunks
from expfam_jax.regression.streaming import census, passes
from tests.slow import needs_every_family

ROWS = 4000
POISSON = ef.families.poisson()


@pytest.fixture(autouse=True)
def _in_miniature(monkeypatch):
    """A sample of about a third of the rows, which compiles as the whole table does."""
    monkeypatch.setattr(census, "SAMPLE_ROWS", 1500)
    monkeypatch.setattr(passes, "PIECE", 2**13)


@pytest.fixture
def long_run(request):
    needs_every_family(request)


@pytest.fixture
def X(rng):
    return np.column_stack([np.ones(ROWS), rng.normal(size=(ROWS, 3))])


@pytest.fixture
def counts(rng, X):
    return rng.poisson(np.exp(X @ [1, 0.3, -0.2, 0]))


class Source:
    """Uneven chunks, one of them empty, that count the passes."""

    def __init__(self, *arrays, edges=(0, 1, 700, 700, 2900, ROWS)):
        self.arrays, self.edges, self.passes = arrays, edges, 0

    def __iter__(self):
        self.passes += 1
        for part in map(slice, self.edges, self.edges[1:]):
            found = tuple(a[part] for a in self.arrays)
            yield found if len(found) > 1 else found[0]


def chunked(*arrays, **options):
    return ef.Chunks(Source(*arrays, **options))


def table(X, **columns):
    return pd.DataFrame({"a": X[:, 1], "b": X[:, 2], "c": X[:, 3]} | columns)


def assert_same(found, expected, *more, rtol=1e-7):
    for name in ("status", "n", "df", "coef", "stderr", *more):
        assert_allclose(getattr(found, name), getattr(expected, name), rtol, 1e-10, err_msg=name)


def test_chunks_agree_with_statsmodels_in_few_passes(precision, X, counts):
    source = Source(*precision((X, counts)))
    result = ef.glm(POISSON, ef.Chunks(source))
    assert result.converged
    assert source.passes <= 6
    assert isinstance(result.coef, np.ndarray if precision.double else jax.Array)
    truth = sm.GLM(counts, X, sm.families.Poisson()).fit(tol=1e-13)
    rtol = 1e-8 if precision.double else 1e-4
    assert_allclose(result.coef, truth.params, atol=rtol * truth.bse.min())
    assert_allclose(result.stderr, truth.bse, rtol)
    found = result.deviance, result.log_likelihood, result.null_deviance
    assert_allclose(found, (truth.deviance, truth.llf, truth.null_deviance), rtol)


def test_other_chunk_lengths_give_the_same_bits_and_compile_nothing(X, counts, caplog):
    first = ef.glm(POISSON, chunked(X, counts))
    with jax.log_compiles():
        second = ef.glm(POISSON, chunked(X, counts, edges=(0, 33, 1999, ROWS)))
    assert not caplog.records
    assert np.array_equal(first.coef, second.coef)


def test_weights_offsets_gaps_and_a_sandwich_on_an_ill_conditioned_design(rng, X):
    w, v, offset = rng.integers(0, 3, ROWS), rng.uniform(0.5, 2, ROWS), rng.normal(0, 0.1, ROWS)
    y = rng.gamma(3, np.exp(X @ [1, 0.3, -0.2, 0] + offset) / 3)
    w[1024:2048] = 0  # a whole piece
    frame = table(X, y=y, w=w, v=v, o=offset).assign(a=lambda f: f.a + 1e6)
    frame.loc[[5, 3999], "b"] = np.nan
    options = {"weights": "w", "var_weights": "v", "offset": "o", "nan_policy": "omit"}
    options |= {"link": "log", "cov": "hc3"}
    found, expected = (
        ef.glm(ef.families.gamma(), "y ~ a + b + c", data=data, **options)
        for data in (chunked(frame), frame)
    )
    assert_same(found, expected, "dispersion", "log_likelihood", "pvalues")


def test_a_ridge(X, counts):
    found = ef.glm(POISSON, chunked(X, counts), l2=[0, 500, 500, 500])
    mean, ridge = np.exp(X @ found.coef), np.diag([0, 500, 500, 500])
    assert_allclose((counts - mean) @ X, ridge @ found.coef, atol=1e-7)
    cov = np.linalg.inv(X.T * mean @ X + ridge)
    assert_allclose(found.cov, cov, 1e-6)
    assert_allclose(found.df, 4 - np.trace(cov @ ridge))


@pytest.mark.parametrize("baseline", [False, True])
def test_a_level_of_one_row_is_found_wherever_it_lies(X, counts, baseline):
    """As the baseline it has no column of its own, so the sample may miss it."""
    for row in (3997, 3998, 3999):
        X[:, 3] = (np.arange(ROWS) == row) != baseline
        y = np.maximum(counts, 1)
        truth = sm.GLM(y, X, sm.families.Poisson()).fit(tol=1e-13)
        assert_allclose(ef.glm(POISSON, chunked(X, y)).coef, truth.params, 1e-7)


def test_aliased_columns_and_separation_come_out_as_in_memory(X, counts):
    X[:, 2] = 2 * X[:, 1] - 1
    X[:, 3] = np.arange(ROWS) % 40 != 0
    counts[::40] = 0
    with pytest.warns(ef.FitWarning, match="NO_MLE"):
        found, expected = ef.glm(POISSON, chunked(X, counts)), ef.glm(POISSON, X, counts)
    assert_allclose(found.coef[[0, 2, 3]], [-np.inf, np.nan, np.inf])
    assert_same(found, expected, "deviance")
    assert_allclose(found.predict(X[:2]), [0, expected.fitted[1]])
    for row in (3880, 3920, 3960):  # one row, which the sample may miss, ends the separation
        y = counts + (np.arange(ROWS) == row)
        with pytest.warns(ef.FitWarning, match="NOT_IDENTIFIED"):
            assert_same(ef.glm(POISSON, chunked(X, y)), ef.glm(POISSON, X, y))


def test_a_formula_is_coded_as_the_whole_table_is(X, counts):
    level = np.where(np.arange(ROWS) < 3000, "m", np.where(X[:, 2] > 0, "a", "z")).astype(object)
    level[10] = "only in a row with a gap"
    frame = table(X, y=counts, g=level)
    frame.loc[10, "a"] = np.nan
    found, expected = (
        ef.glm(POISSON, "y ~ g + np.tanh(a)", data=data, nan_policy="omit")
        for data in (chunked(frame), frame)
    )
    assert found.names == expected.names == ("Intercept", "g[T.m]", "g[T.z]", "np.tanh(a)")
    assert_same(found, expected)
    assert_allclose(found.predict(frame[-2:]), expected.predict(frame[-2:]))
    assert_allclose(found.residuals(), expected.residuals(), atol=1e-9)


@pytest.mark.parametrize("term", ["center(a)", "bs(a, df=4)", "I(a - a.mean())", "np.cumsum(a)"])
def test_a_term_that_needs_other_rows_is_refused(X, counts, term):
    with pytest.raises(ValueError, match="other rows"):
        ef.glm(POISSON, f"y ~ {term}", data=chunked(table(X, y=counts)))


def test_tests_pickles_and_what_needs_the_rows(X, counts):
    full, reduced = (ef.glm(POISSON, chunked(x, counts)) for x in (X, X[:, :3]))
    truth = [sm.GLM(counts, x, sm.families.Poisson()).fit(tol=1e-13) for x in (X, X[:, :3])]
    statistic = ef.inference.lr_test(full, reduced).statistic
    assert_allclose(statistic, 2 * (truth[0].llf - truth[1].llf), 1e-6)
    assert_allclose(ef.inference.wald_test(full, reduced).pvalue, truth[0].pvalues[3], 1e-6)
    with pytest.raises(ValueError, match="same responses"):
        ef.inference.lr_test(ef.glm(POISSON, chunked(X, counts + 1)), reduced)
    assert pickle.loads(pickle.dumps(full)).summary() == full.summary()
    for call in (
        lambda: full.confint(method="profile"),
        lambda: ef.inference.bootstrap(full, 10),
        lambda: ef.inference.score_test(full, reduced),
    ):
        with pytest.raises(ValueError, match="was streamed"):
            call()


def test_a_large_file_is_streamed_unless_an_option_needs_the_rows(tmp_path, monkeypatch, X, counts):
    monkeypatch.setattr(chunks, "LARGE_FILE", 1000)
    np.save(tmp_path / "X.npy", X)
    mapped = np.load(tmp_path / "X.npy", mmap_mode="r")
    found = ef.glm(POISSON, mapped, counts)
    assert found._problem.data.x.size == 0
    assert_same(found, ef.glm(POISSON, X, counts))
    assert ef.glm(POISSON, mapped, counts[None]).coef.shape == (1, 4)


def test_a_short_stream_is_loaded(X, counts):
    found = ef.glm(POISSON, chunked(X[:1400], counts[:1400]))
    assert_same(found, ef.glm(POISSON, X[:1400], counts[:1400]), rtol=1e-12)


def test_bad_data_names_the_row_from_the_streams_start(X, counts):
    X[3210, 2] = np.nan
    with pytest.raises(ValueError, match="In row 3210, column 'x2' of X is nan"):
        ef.glm(POISSON, chunked(X, counts))
    with pytest.raises(ValueError, match="no rows to fit"):
        ef.glm(POISSON, chunked(X * np.nan, counts), nan_policy="omit")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"groups": "g"}, "groups="),
        ({"cluster": "g"}, "cluster="),
        ({"firth": True}, "firth"),
        ({"dispersion": "ml"}, "'ml'"),
        ({"l2": np.ones((2, 1))}, "one regression"),
    ],
)
def test_options_that_need_the_rows_are_refused(X, counts, options, message):
    with pytest.raises(ValueError, match=message):
        ef.glm(POISSON, chunked(X, counts), **options)


@pytest.mark.usefixtures("long_run")
def test_a_multinomial_with_a_class_that_a_level_never_has(rng, X):
    X[:, 3] = np.arange(ROWS) % 10 == 0
    y = rng.integers(0, 3 - X[:, 3].astype(int))
    family = ef.families.categorical(3)
    with pytest.warns(ef.FitWarning, match="NO_MLE"):
        found, expected = ef.glm(family, chunked(X, y)), ef.glm(family, X, y)
    assert_same(found, expected, "log_likelihood", "null_deviance")
    assert_allclose(found.predict(X[:2]), expected.predict(X[:2]))


@pytest.mark.usefixtures("long_run")
def test_trials_and_a_users_own_family(rng, X, counts):
    trials = rng.integers(0, 9, ROWS)
    frame = table(X, y=rng.binomial(trials, 0.3), m=trials, o=X[:, 1] ** 2 / 9)
    options = {"trials": "m", "offset": "o", "link": "probit", "dispersion": "pearson"}
    found, expected = (
        ef.glm(ef.families.bernoulli(), "y ~ a + b + c", data=data, **options)
        for data in (chunked(frame), frame)
    )
    assert_same(found, expected, "dispersion", "null_deviance")
    own = ef.Family(jnp.exp, lambda x: x)
    assert_same(ef.glm(own, chunked(X, counts)), ef.glm(POISSON, X, counts), "null_deviance")


@pytest.mark.usefixtures("long_run")
@pytest.mark.parametrize("link", ["identity", "sqrt"])
def test_a_maximum_on_a_wall_is_undecided_and_one_near_it_is_found(X, counts, link):
    X[:, 1:3], X[:, 3] = 0, np.arange(ROWS) % 40 != 0
    X, counts[::40] = X[:, [0, 3]], 0
    with pytest.warns(ef.FitWarning, match="MAX_ITER"):
        ef.glm(POISSON, chunked(X, counts), link=link)
    for row in (3880, 3920, 3960):
        y = counts + (np.arange(ROWS) == row)
        assert_allclose(ef.glm(POISSON, chunked(X, y), link=link).predict(X[:1]), 0.01, 1e-6)
