"""Every layout of a batch gives each fit the answer that it has alone."""

import pickle
import warnings

import numpy as np
import pandas as pd
import polars as pl
import pytest
from scipy import special

import expfam_jax as ef
from tests.checks import assert_close
from tests.regression.truth import assert_matches, design, peer

F, Status = ef.families, ef.Status


def assert_each_is_as_alone(result, alone, chosen):
    for index in chosen:
        with warnings.catch_warnings(action="ignore", category=ef.FitWarning):
            one = alone(index)
        assert result.status[index] == one.status
        for field in ("coef", "stderr", "deviance"):
            assert_close(getattr(result, field)[index], getattr(one, field), 1e-6, 1e-9)


def test_a_shared_design_with_every_kind_of_ending(rng):
    X = design(rng, 60)
    X[:, 2] = np.arange(60) < 6
    y, weights = rng.poisson(3.0, (2, 500, 60)).astype(float), rng.integers(1, 3, (500, 60))
    y[0, 1, :6], y[1, 2], y[1, 3, 0], weights[4, :6] = 0, 0, 0.5, 0
    with pytest.warns(ef.FitWarning, match=r"(?s)5 of 1,000.*NO_MLE: 2, at \(0, 1\), \(1, 2\)"):
        result = ef.glm(F.poisson(), X, y, weights=weights)
    assert result.status[1, 3] == Status.BAD_DATA
    assert np.isnan([*result.coef[1, 3], result.deviance[1, 3]]).all()
    chosen = [(0, 0), (0, 1), (1, 2), (0, 4), (1, 499)]
    assert_each_is_as_alone(
        result, lambda at: ef.glm(F.poisson(), X, y[at], weights=weights[at[1]]), chosen
    )
    assert_close(result[0, 1].fitted[:6], 0)


def test_a_design_for_each_fit(rng):
    X = np.stack([design(rng, 60) for _ in range(800)])
    y = rng.poisson(3.0, (800, 60))
    X[1, :, 2], X[2, :, 1], y[3] = X[1, :, 1], X[2, :, 1] + 1e6, 0
    with pytest.warns(ef.FitWarning, match="2 of 800"):
        result = ef.glm(F.poisson(), X, y)
    assert_each_is_as_alone(result, lambda k: ef.glm(F.poisson(), X[k], y[k]), [0, 1, 2, 3, 799])


@pytest.mark.parametrize("rare_flag", [False, True])
def test_a_long_fit(rng, rare_flag):
    """The pilot fit to part of the rows does not see the flag, and must not be trusted."""
    X = design(rng, 210_000)
    X[:, 2] = np.arange(210_000) // 30 == 1000 if rare_flag else X[:, 2]
    y = rng.binomial(1, special.expit(X @ [-1, 1, 0.5]))
    assert_matches(ef.glm(F.bernoulli(), np.asfortranarray(X), y), peer("Binomial", "Logit", X, y))


def test_many_columns(rng):
    X = design(rng, 200, 30)
    y = rng.poisson(2.0, (3, 200))
    X[:, 7] = X[:, 1] - X[:, 2]
    with pytest.warns(ef.FitWarning, match="NOT_IDENTIFIED: 3"):
        result = ef.glm(F.poisson(), X, y)
    other = peer("Poisson", "Log", np.delete(X, 7, axis=1), y[2])
    assert_close(result.coef[2], np.insert(other.params, 7, np.nan), 1e-6)
    assert_close(result.stderr[2], np.insert(other.bse, 7, np.nan), 1e-6)


@pytest.fixture
def stores(rng):
    store = rng.permutation(np.repeat(["b", "a", "c"], [50, 30, 20]))
    day = np.where(
        store == "c", rng.choice(["fri", "mon"], 100), rng.choice(["fri", "mon", "sun"], 100)
    )
    hours, price = rng.uniform(1, 3, 100), rng.normal(size=100)
    sales = rng.poisson(2 * hours) * ~((store == "a") & (day == "sun"))
    return {"store": store, "day": day, "price": price, "open": np.log(hours), "sales": sales}


@pytest.mark.parametrize("library", [pd, pl])
def test_groups_share_one_coding(stores, library):
    frame, table = library.DataFrame(stores), pd.DataFrame(stores)
    with pytest.warns(ef.FitWarning, match="(?s)NO_MLE: 1, at 'a'.*NOT_IDENTIFIED: 1, at 'c'"):
        result = ef.glm(
            F.poisson(), "sales ~ day + price", data=frame, offset="open", groups="store"
        )
    assert result.groups.tolist() == ["a", "b", "c"]
    assert result.names == ("Intercept", "day[T.mon]", "day[T.sun]", "price")
    assert_close(result.coef[[0, 2], 2], [-np.inf, np.nan])
    rows = stores["store"] == "b"
    alone = ef.glm(F.poisson(), "sales ~ day + price", data=table[rows], offset="open")
    assert_close(result["b"].coef, alone.coef)
    assert_close(result["b"].residuals(), alone.residuals(), 1e-7)
    assert_close(result.residuals()[rows], alone.residuals(), 1e-7)
    assert_close(result.null_deviance[1], alone.null_deviance)
    assert_close(result.predict(frame), result.fitted)
    # A store that was never open on a Sunday has no prediction for one.
    sunday = pd.DataFrame({"day": ["sun"], "price": [0.0]})
    assert_close(
        result.predict(sunday, offset=0)[:, 0], [0, np.exp(alone.coef[[0, 2]].sum()), np.nan]
    )
    long = result.to_frame()
    assert isinstance(long, library.DataFrame)
    assert list(long["store"]) == [*"aaaabbbbcccc"]
    assert_close(np.asarray(long["stderr"]), result.stderr.ravel())
    assert_close(pickle.loads(pickle.dumps(result)).predict(frame), result.fitted)


def test_groups_of_very_different_sizes_with_clusters(rng):
    groups = np.repeat(np.arange(400), np.r_[1000, np.full(399, 12)])
    X, y = design(rng, len(groups), 2), rng.normal(size=len(groups))
    cluster = np.arange(len(groups)) // 3
    result = ef.glm(F.normal(), X, y, groups=groups, cluster=cluster)
    for k in (0, 1, 399):
        rows = groups == k
        alone = ef.glm(F.normal(), X[rows], y[rows], cluster=cluster[rows])
        assert_close(result.cov[k], alone.cov, 1e-8)


def test_each_column_of_a_frame_is_a_fit(rng):
    X, y = design(rng), pd.DataFrame(rng.poisson(2, (60, 3)), columns=[*"uvw"])
    result = ef.glm(F.poisson(), X, y)
    assert result.columns.tolist() == [*"uvw"]
    assert_matches(result["v"], peer("Poisson", "Log", X, y["v"].to_numpy()))


def test_the_result_keeps_its_own_rows(rng):
    X, y = design(rng), rng.poisson(2.0, 60).astype(float)
    result, other = ef.glm(F.poisson(), X, y), peer("Poisson", "Log", X.copy(), y.copy())
    expected = other.deviance
    X[:], y[:] = 0, 0
    assert_close(result.deviance, expected)


def test_an_empty_batch(rng):
    result = ef.glm(F.poisson(), design(rng), np.zeros((0, 60)))
    assert result.coef.shape == (0, 3)
    assert result.deviance.shape == (0,)


def test_one_responses_gaps_do_not_touch_another(stores):
    frame = pd.DataFrame(stores).eval("other = sales")
    frame["other"] = frame.other.where(frame.day != "fri")
    with pytest.warns(ef.FitWarning, match="NOT_IDENTIFIED: 1, at 'other'"):
        both = ef.glm(F.poisson(), "sales + other ~ day", data=frame, nan_policy="omit")
    assert_close(both["sales"].coef, ef.glm(F.poisson(), "sales ~ day", data=frame).coef)
    with pytest.raises(ValueError, match="column 'other' is nan"):
        ef.glm(F.poisson(), "other ~ day", data=frame)


@pytest.mark.parametrize("term", ["", "+ log(hours)"])
def test_omitted_rows_define_no_level_or_scale(stores, term):
    frame = pd.DataFrame(stores).assign(hours=lambda f: np.where(f.day == "fri", -1, f.open))
    frame["open"] = frame.open.where((frame.day != "fri") | bool(term))
    formula, options = (
        f"sales ~ day + scale(price) {term}",
        {"offset": "open", "nan_policy": "omit"},
    )
    result, expected = (
        ef.glm(F.poisson(), formula, data=f, **options) for f in (frame, frame[frame.day != "fri"])
    )
    assert_close(result.coef, expected.coef)
