"""Data as users hold it gives the fit of a clean array, or an error that names the cause."""

import decimal

import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import expfam_jax as ef
from expfam_jax.core import intake
from tests.checks import assert_close, assert_same_fit

F = ef.families
VALUES = [3, 1, 4, 100, 5, 9]
CLEAN = np.array(VALUES, float)


@pytest.mark.parametrize(
    "x",
    [
        VALUES,
        tuple(VALUES),
        *(CLEAN.astype(kind) for kind in ("i1", "u8", "f2", ">f8", np.longdouble, object)),
        np.repeat(CLEAN, 2)[::2],
        CLEAN[::-1],
        np.frombuffer(CLEAN.tobytes()),
        [decimal.Decimal(value) for value in VALUES],
        *(pd.Series(VALUES, dtype=kind) for kind in ("Int64", "category", "float32[pyarrow]")),
        pd.Index(VALUES),
        pl.Series(VALUES, dtype=pl.UInt8),
        pa.array(VALUES),
        pa.chunked_array([VALUES[:2], VALUES[2:]]),
    ],
)
def test_forms_of_one_sample(x):
    assert_same_fit(ef.fit(F.normal(), x), ef.fit(F.normal(), CLEAN))


@pytest.mark.parametrize(
    "x",
    [
        [None, *VALUES],
        np.array([np.nan, *VALUES]),
        np.ma.masked_equal([-99, *VALUES], -99),
        pd.Series([pd.NA, *VALUES], dtype="Int64"),
        pd.Series([None, *VALUES], dtype="category"),
        pl.Series([None, *VALUES]),
    ],
)
def test_forms_of_a_missing_value(x):
    with pytest.raises(ValueError, match=r"In row 0, x is nan, a missing value.*nan_policy='omit'"):
        ef.fit(F.normal(), x)
    assert_same_fit(ef.fit(F.normal(), x, nan_policy="omit"), ef.fit(F.normal(), CLEAN))


@pytest.mark.parametrize("wrap", [list, lambda v: pd.Series(v, dtype="boolean"), pl.Series])
def test_booleans(wrap):
    x = wrap([True, False, None, True, True])
    assert ef.fit(F.bernoulli(), x, nan_policy="omit").params["p"] == 0.75


@pytest.mark.parametrize("library", [pd, pl])
def test_each_column_of_a_frame_is_a_fit_or_part_of_an_observation(library, rng):
    x = rng.normal(size=(30, 2))
    frame = library.DataFrame({"b": x[:, 0], "a": x[:, 1]})
    result = ef.fit(F.normal(), frame)
    assert result.columns.tolist() == ["b", "a"]
    assert_same_fit(result["a"], ef.fit(F.normal(), x[:, 1]))
    assert isinstance(result.to_frame(), library.DataFrame)
    assert_close(result.log_prob(frame[["a", "b"]]), result.log_prob(x.T))
    assert_close(
        ef.fit(F.multivariate_normal(), frame).params["covariance"], np.cov(x.T, bias=True)
    )


@pytest.mark.parametrize(
    ("x", "error", "message"),
    [
        (["1", "2"], TypeError, "must hold real numbers"),
        (np.array([1, "2"], object), TypeError, "it holds '2'"),
        (pd.Series(["1", "2"], dtype="category"), TypeError, "it holds '1'"),
        (pd.DataFrame({"x": [1.0], "city": ["Oslo"]}), TypeError, "column 'city'"),
        (
            pl.DataFrame({"x": [1.0], "day": pl.Series([1]).cast(pl.Date)}),
            TypeError,
            "column 'day'",
        ),
        (pl.LazyFrame({"x": [1.0]}), TypeError, "collected"),
        (np.array([1, 2], "m8[s]"), TypeError, "must hold real numbers"),
        ([1 + 2j], TypeError, "must hold real numbers"),
        ({"a": 1}, TypeError, "must hold numbers"),
        ([[1, 2], [3]], ValueError, "ragged.*groups="),
        (3.0, ValueError, "must be shaped"),
        ([], ValueError, "no rows"),
        (jnp.array([2**24 + 1, 2**24 + 3]), ValueError, "float32 would round"),
    ],
)
def test_refusals(x, error, message):
    with pytest.raises(error, match=message):
        ef.fit(F.normal(), x)


def test_the_input_is_neither_changed_nor_kept(rng):
    x = rng.normal(size=(3000, 40))
    before = x.copy()
    result = ef.fit(F.normal(), x)
    np.testing.assert_array_equal(x, before)
    x[:] = 0
    assert_close(result.stderr["mean"], before.std(1) / np.sqrt(40))


@pytest.mark.parametrize("library", [pd, pl])
def test_columns_are_matched_by_name(library, rng):
    frame = library.DataFrame({"u": rng.uniform(size=9), "v": rng.uniform(5, 9, size=9)})
    swapped, vectors = frame[["v", "u"]], F.multivariate_normal()
    result = ef.fit(vectors, frame)
    assert_close(result.log_prob(swapped), result.log_prob(frame.to_numpy()))
    with pytest.raises(ValueError, match="Cannot merge the columns"):
        ef.summarize(vectors, frame) + ef.summarize(vectors, swapped)
    assert_close(ef.fit(F.normal(), frame, weights=swapped).n, frame.to_numpy().sum(0))


def test_a_jax_argument_does_not_round_float64_data_in_silence():
    with pytest.raises(ValueError, match="float32 would round"):
        ef.fit(F.normal(), 1e9 + CLEAN, weights=jnp.ones(6, int))
    assert_same_fit(
        ef.fit(F.normal(), CLEAN / 7, weights=jnp.ones(6)), ef.fit(F.normal(), CLEAN / 7), 1e-5
    )


@pytest.mark.parametrize("library", [pd, pl])
def test_one_column_of_text_is_found_in_a_wide_frame(library):
    columns = {f"c{k}": [1.0, 2.0] for k in range(500)} | {"c321": ["a", "b"]}
    with pytest.raises(TypeError, match="column 'c321'"):
        ef.fit(F.normal(), library.DataFrame(columns))


def test_a_mask_survives_a_list_and_complex_numbers():
    x = np.ma.array([1, 2, 999], mask=[0, 0, 1])
    assert np.isnan(intake.to_numpy([x, x.data], "x")).tolist() == [[0, 0, 1], [0, 0, 0]]
    assert np.isnan(intake.as_pairs(x * 1j)).any(-1).tolist() == [0, 0, 1]


def test_integers_that_float64_would_blur_are_refused():
    start, steps = 1_700_000_000_000_000_000, np.array([0, 100, 350, 700])
    with pytest.raises(ValueError, match="Subtract an origin"):
        ef.fit(F.normal(), start + steps)
    assert_close(ef.fit(F.normal(), start + steps * 10**9).params["variance"], steps.var() * 1e18)


def test_fixed_numbers_whose_labels_are_out_of_order_are_refused():
    trials = pd.Series({"z": 100, "a": 10})
    with pytest.raises(ValueError, match="sort_index"):
        F.binomial(trials)
    assert_close(
        ef.fit(F.binomial(trials.sort_index()), [5, 5], groups=["z", "a"]).params["p"], [0.5, 0.05]
    )
