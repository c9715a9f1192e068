import datetime

import numpy as np
import pandas as pd
import polars as pl
import pytest

import expfam_jax as ef
from expfam_jax.core.tiles import Runs
from tests.checks import assert_close, assert_same_fit

F = ef.families
TABLE = {
    "city": ["Oslo", "Bern", "Oslo", "Bern", "Oslo", "Bern"],
    "month": [10, 2, 9, 2, 10, 10],
    "count": [1, 2, 3, 4, 5, 6],
    "weight": [1, 1, 2, 3, 1, 1],
}
LABELS, RATES = [("Bern", 2), ("Bern", 10), ("Oslo", 9), ("Oslo", 10)], [3, 6, 3, 3]
PANDAS, POLARS = pd.DataFrame(TABLE), pl.DataFrame(TABLE)
KEYS = ["city", "month"]


@pytest.mark.parametrize(
    "groups",
    [
        PANDAS[KEYS],
        POLARS[KEYS],
        POLARS[KEYS].to_arrow(),
        POLARS[KEYS].cast({"city": pl.Enum(["Unused", "Oslo", "Bern"])}),
        PANDAS[KEYS].astype(
            {"city": pd.CategoricalDtype(["Unused", "Oslo", "Bern"]), "month": "Int8"}
        ),
        [PANDAS.city, PANDAS.month],
        (TABLE["city"], np.array(TABLE["month"])),
        {key: TABLE[key] for key in KEYS},
        list(zip(TABLE["city"], TABLE["month"], strict=True)),
        PANDAS[KEYS].to_numpy(),
        pd.MultiIndex.from_frame(PANDAS[KEYS]),
    ],
)
def test_forms_of_several_columns(groups):
    result = ef.fit(F.poisson(), TABLE["count"], groups=groups)
    assert result.groups.tolist() == LABELS
    assert_close(result.params["rate"], RATES)
    assert result["Bern", 10].params["rate"] == 6


@pytest.mark.parametrize("data", [PANDAS, POLARS])
def test_columns_by_name_and_a_frame_out(data):
    result = ef.fit(F.poisson(), "count", groups=KEYS, weights="weight", data=data)
    frame = result.to_frame()
    assert type(frame) is type(data)
    assert list(frame.columns) == [*KEYS, "status", "n", "rate", "rate_stderr", "log_likelihood"]
    assert_close(frame["rate"].to_numpy(), [3.5, 6, 3, 3])
    assert list(frame["month"]) == [2, 10, 9, 10]
    with pytest.raises(ValueError, match="no column 'town'"):
        ef.fit(F.poisson(), "count", groups="town", data=data)


@pytest.mark.parametrize("wrap", [list, pd.Series, pl.Series])
def test_dates_as_labels(wrap):
    days = [datetime.datetime(2013, 1, day) for day in (2, 1, 2)]
    result = ef.fit(F.poisson(), [1, 2, 7], groups=wrap(days))
    assert result[days[0]].params["rate"] == 4
    assert_close(result.to_frame()["rate"].to_numpy(), [2, 4])


def test_an_integer_key_is_a_label_not_a_position():
    result = ef.fit(F.poisson(), [1, 2, 7], groups=[5, 0, 1])
    assert result[1].params["rate"] == 7
    with pytest.raises(KeyError):
        result[2]


@pytest.mark.parametrize(
    "groups",
    [
        ["a", None, "a", "b"],
        [1, np.nan, 1, 2],
        pl.Series(["a", None, "a", "b"]),
        ([0] * 4, [1, None, 1, 2]),
    ],
)
def test_a_missing_label_is_never_dropped_in_silence(groups):
    with pytest.raises(ValueError, match="label in row 1 is missing"):
        ef.fit(F.poisson(), [1, 50, 3, 4], groups=groups)
    result = ef.fit(F.poisson(), [1, 50, 3, 4], groups=groups, nan_policy="omit")
    assert_close(result.params["rate"], [2, 4])


def test_failed_groups_are_named_in_one_warning():
    with pytest.warns(ef.FitWarning) as caught:
        result = ef.fit(
            F.gamma(), [1, 2, 3, np.nan, 5, 6], groups=list("aabccd"), weights=[1] * 5 + [0]
        )
    assert [ef.Status(s).name for s in result.status] == [
        "CONVERGED",
        "NO_MLE",
        "BAD_DATA",
        "BAD_DATA",
    ]
    (warning,) = caught
    assert "NO_MLE: 1, at 'b'" in str(warning.message)
    assert "BAD_DATA: 2, at 'c', 'd'" in str(warning.message)
    assert warning.filename == __file__


def test_groups_come_after_the_other_batch_axes():
    result = ef.fit(F.poisson(), ["count", "weight"], groups="city", data=PANDAS)
    assert_close(result.params["rate"], [[4, 3], [5 / 3, 4 / 3]])
    assert result["Oslo"]["count"].params["rate"] == pytest.approx(3)
    assert result.to_frame()[["column", "city"]].iloc[2].tolist() == ["weight", "Bern"]


def test_a_fixed_number_for_each_group():
    result = ef.fit(F.binomial([10, 20]), TABLE["count"], groups=TABLE["city"])
    assert_close(result.params["p"], [0.4, 0.15])


def test_new_rows_are_scored_by_their_own_group():
    result = ef.fit(F.poisson(), "count", groups=KEYS, data=PANDAS)
    found = result.log_prob([0, 0], groups={"month": [10, 2], "city": ["Bern", "Bern"]})
    assert_close(found, [-6, -3])
    with pytest.raises(ValueError, match=r"row 0 is \('Rome', 2\), which was not fitted"):
        result.log_prob([0], groups=[("Rome", 2)])


def test_summaries_merge_over_the_union_of_their_groups(rng):
    x, labels = rng.normal(1e9, size=90), np.repeat(["c", "a", "bb"], 30)
    parts = [
        ef.summarize(F.normal(), x[s], groups=labels[s])
        for s in np.split(np.arange(90), [20, 20, 45])
    ]
    merged = ef.fit(F.normal(), sum(parts))
    assert merged.groups.tolist() == ["a", "bb", "c"]
    assert_same_fit(merged, ef.fit(F.normal(), x, groups=labels))


def test_a_label_column_cannot_hide_a_result_column():
    frame = ef.fit(F.poisson(), [1, 2], groups={"rate": ["<b>{x}", "y"]}).to_frame()
    assert (frame["rate_"].tolist(), frame["rate"].tolist()) == (["<b>{x}", "y"], [1, 2])


@pytest.mark.parametrize(
    ("groups", "error", "message"),
    [
        ([1, 2], ValueError, "3 labels"),
        ([1, "1", 2], TypeError, "mixed types"),
        ("city", TypeError, "data="),
    ],
)
def test_refusals(groups, error, message):
    with pytest.raises(error, match=message):
        ef.fit(F.poisson(), [1, 2, 3], groups=groups)


@pytest.mark.parametrize("wrap", [list, pl.Series, lambda labels: pd.Series(labels, dtype="Int64")])
def test_large_integer_labels_stay_apart_beside_a_missing_one(wrap):
    labels = [2**60 + 1, 2**60 + 2]
    result = ef.fit(F.poisson(), [1, 2, 3], groups=wrap([*labels, None]), nan_policy="omit")
    assert result.groups.tolist() == labels


def test_several_groups_by_mask_or_list():
    result = ef.fit(F.poisson(), "count", groups=KEYS, data=PANDAS)
    assert result[result.params["rate"] > 4].groups.tolist() == [("Bern", 10)]
    assert_close(result[[("Bern", 10), ("Oslo", 9)]].to_frame()["rate"].to_numpy(), [6, 3])


def test_a_prior_cannot_widen_the_axis_of_groups():
    with pytest.raises(ValueError, match="does not fit the groups"):
        ef.fit(F.poisson(), [1, 2], groups=["a", "a"], prior=ef.Prior(np.ones(3), 1))


@pytest.mark.parametrize("count", [0, 1, 255, 65_535, 65_536, 200_000])
def test_rows_keep_their_order_within_any_number_of_groups(rng, count):
    codes = np.append(count - 1, rng.integers(-1, count, 5000))
    sizes, order = Runs.from_codes(codes, count)
    np.testing.assert_array_equal(order, codes.argsort(kind="stable")[(codes < 0).sum() :])
    np.testing.assert_array_equal(np.arange(count).repeat(sizes), codes[order])
