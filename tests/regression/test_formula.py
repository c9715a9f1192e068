import datetime
import pickle

import formulaic
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from expfam_jax.regression.formula import read_formula

NAN = np.nan
COLUMNS = {
    "y": [1, 0, 3, 2, 5, 4, 2, 1],
    "x": [0.5, 1.5, 2.0, 4.0, 3.0, 1.0, 2.5, 3.5],
    "n": [6, 7, 6, 8, 9, 9, 7, 8],
    "g": ["b", "a", "c", "a", "b", "c", "a", "b"],
    "ok": [True, False, False, True, True, False, True, False],
}
LIBRARIES = {
    "pandas": lambda c: pd.DataFrame(c).set_axis([7] * len(next(iter(c.values())))),
    "object": lambda c: pd.DataFrame(c, dtype=object),
    "nullable": lambda c: pd.DataFrame(c).convert_dtypes(),
    "arrow-backed": lambda c: pa.table(c).to_pandas(types_mapper=pd.ArrowDtype),
    "polars": pl.DataFrame,
    "arrow": pa.table,
}


@pytest.fixture(params=LIBRARIES)
def frame(request):
    return LIBRARIES[request.param]


def changed(name, row, value):
    return COLUMNS | {name: [value if i == row else v for i, v in enumerate(COLUMNS[name])]}


@pytest.mark.parametrize(
    "right",
    [
        "1",
        "x:g + n + g",
        "x * g - 1",
        "g:C(ok) + ok",
        "log(x) + np.log(n) + I(x**2) + x.clip(1, 3)",
        "C(n) + C(g, levels=['c', 'b', 'a'])",
        "C(g, contr.sum) + C(n, Treatment(8))",
        "center(x) + scale(n) + poly(x, 2):g",
        "bs(x, df=4, include_intercept=True) + cr(n, df=3)",
        "g / x + 2:n",
        ". - n",
        "(x + n + g)**2",
    ],
)
def test_complete_data_is_coded_as_formulaic_codes_it(right, frame):
    expected = formulaic.model_matrix(f"y ~ {right}", pd.DataFrame(COLUMNS), context={}).rhs
    coded = read_formula(f"y ~ {right}", frame(COLUMNS))
    assert coded.coding.names == tuple(expected.columns)
    assert coded.X.dtype == coded.y.dtype == np.float64
    assert_allclose(coded.X, expected.to_numpy(float), atol=1e-14)
    assert_array_equal(coded.y, COLUMNS["y"])
    new = frame({name: values[2:4] for name, values in COLUMNS.items() if name != "y"})
    X, offset = pickle.loads(pickle.dumps(coded.coding)).design(new)
    assert_allclose(X, coded.X[2:4], atol=1e-14)
    assert offset is coded.offset is coded.trials is coded.levels is None


@pytest.mark.parametrize("name", COLUMNS)
def test_a_gap_shows_only_in_what_depends_on_it(name, frame):
    formula = "y ~ scale(x) + g + ok + C(n) + x:g + offset(log(n))"
    coded = read_formula(formula, frame(changed(name, 6, None)))
    rest = read_formula(formula, frame({k: v[:6] + v[7:] for k, v in COLUMNS.items()}))
    assert coded.coding == rest.coding
    assert_array_equal(np.delete(coded.X, 6, 0), rest.X)
    affected = [name in column for column in coded.coding.names]
    assert np.isnan(coded.X[6]).tolist() == [False, *affected[1:]]
    assert np.isnan([coded.y[6], coded.offset[6]]).tolist() == [name == "y", name == "n"]
    assert_array_equal(coded.coding.design(frame(changed(name, 6, None)))[0], coded.X)


def test_an_incomplete_row_gives_no_level_and_no_knot(frame):
    data = changed("y", 3, None) | {"g": changed("g", 3, "rare")["g"]}
    coded = read_formula("y ~ g + bs(x, df=3)", frame(data))
    assert coded.coding.names[:4] == ("Intercept", "g[T.b]", "g[T.c]", "bs(x, df=3)[1]")
    assert np.isnan(coded.X).any(1).nonzero()[0].tolist() == [3]


def test_unused_rows_may_hold_anything():
    data = pd.DataFrame(changed("x", 0, "n/a") | {"g": changed("g", 0, "A")["g"]})
    coded = read_formula("y ~ center(x) + g", data, used=np.arange(8) > 0)
    rest = read_formula("y ~ center(x) + g", pd.DataFrame(COLUMNS)[1:])
    assert coded.coding == rest.coding
    assert_array_equal(coded.X, [[NAN] * 4, *rest.X])
    assert_array_equal(coded.y, [NAN, *rest.y])


def test_the_order_of_levels():
    order, data = ["unused", "c", "a", "b"], pl.DataFrame(COLUMNS)
    for ordered in (
        pd.DataFrame(COLUMNS).astype({"g": pd.CategoricalDtype(order)}),
        data.cast({"g": pl.Enum(order)}),
    ):
        assert read_formula("y ~ g", ordered).coding.names[1:] == ("g[T.a]", "g[T.b]")
        assert read_formula("g ~ x", ordered).levels == ("c", "a", "b")
    assert read_formula("g ~ x", data.cast({"g": pl.Categorical})).levels == ("a", "b", "c")


def test_responses(frame):
    data, (y, n) = frame(COLUMNS), (np.array(COLUMNS[name]) for name in "yn")
    counts = read_formula("cbind(y, n - y) ~ .", data)
    assert_array_equal([counts.y, counts.trials], [y, n])
    assert counts.responses == ("y",)
    assert counts.coding.names == ("Intercept", "x", "g[T.b]", "g[T.c]", "ok")
    several = read_formula("y + log(n) ~ x", data)
    assert_allclose(several.y.T, [y, np.log(n)])
    assert (several.responses, several.trials) == (("y", "log(n)"), None)
    assert read_formula("cbind(y, n, x) ~ 1", data).y.shape == (8, 3)
    text = read_formula("g ~ x", frame(changed("g", 0, None)))
    assert_array_equal(text.y, [NAN, 0, 2, 0, 1, 2, 0, 1])
    assert text.levels == ("a", "b", "c")
    assert_array_equal(read_formula("ok ~ x", data).y, COLUMNS["ok"])
    assert_array_equal(read_formula("I(g == 'a') ~ x", data).y, text.y == 0)


def test_offsets_add_up(frame):
    coded = read_formula("y ~ offset(log(n)) + offset(x) - 1", frame(COLUMNS))
    assert coded.X.shape == (8, 0)
    assert coded.coding.has_offset
    assert_allclose(coded.offset, np.log(COLUMNS["n"]) + COLUMNS["x"])
    assert_array_equal(coded.coding.design(frame(COLUMNS))[1], coded.offset)


def test_arithmetic_neither_wraps_nor_warns():
    data = pd.DataFrame({"y": [1, 2], "x": np.array([200, 0], np.uint8)})
    X = read_formula("y ~ I(x**2) + log(x - 1) - 1", data).X
    assert_array_equal(X, [[40000, np.log(199)], [0, NAN]])


def test_names_that_are_not_identifiers_or_are_those_of_functions(frame):
    x = np.array(COLUMNS["x"])
    names = ["yield", "a b", "a b c", "it's", "Sepal.Length", "scale", "df", "x", "offset"]
    data = frame(dict.fromkeys(names, COLUMNS["x"]))
    right = (
        "`a b` + I(`a b c` * `a b`) + log(`it's`) + log(Sepal.Length) + scale(scale) + exp(`x`)"
        " + bs(df, df=1, degree=1) + Q('a b c')"
    )
    coded = read_formula(f"yield ~ {right} + offset(offset) - 1", data)
    assert coded.coding.names[:3] == ("a b", "I(`a b c` * `a b`)", "log(`it's`)")
    scaled = (x - x.mean()) / x.std(ddof=1)
    expected = [x, x * x, np.log(x), np.log(x), scaled, np.exp(x), (x - 0.5) / 3.5, x]
    assert_allclose(coded.X.T, expected)
    assert_array_equal(coded.offset, x)


def test_text_in_the_data_is_not_code(frame):
    texts = sorted(["__import__('os')", "1 / 0", 'a"]`', "{0}", "log(x)", "a:b", "_column_0_"])
    data = {"y": COLUMNS["y"], "g": [texts[0], *texts]} | dict.fromkeys([*texts, "1"], COLUMNS["x"])
    coded = read_formula("y ~ .", frame(data))
    assert coded.coding.names == ("Intercept", *(f"g[T.{t}]" for t in texts[1:]), *texts, "1_")
    assert_array_equal(coded.X[1:, 1:7], np.eye(7)[:, 1:])
    assert_array_equal(coded.X[:, 7:].T, [COLUMNS["x"]] * 8)
    assert_array_equal(coded.coding.design(frame(data))[0], coded.X)


def test_dates_need_a_transform(frame):
    data = frame(COLUMNS | {"t": [datetime.datetime(2000 + k, 1, 1) for k in range(8)]})
    with pytest.raises(TypeError, match=r"t must hold numbers.*need a transform"):
        read_formula("y ~ t", data)
    assert_array_equal(read_formula("y ~ I(t.dt.year)", data).X[:, 1], np.arange(2000, 2008))


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("x + g", "no left side"),
        (" ~ x", "no left side"),
        ("y ~ x | g", r"'\|'"),
        ("y ~ z", "no column 'z'"),
        ("y ~ scale", "no column 'scale'"),
        ("y ~ log(`z z`)", "no column 'z z'"),
        ("y ~ log(message)", "no column 'message'"),
        ("y ~ (x", "cannot be read"),
        ("y ~ log(x x)", "cannot be read"),
        ("y ~ log(g)", r"log\(g\) cannot be evaluated"),
        ("n - y ~ x", r"needs I\(...\)"),
        ("y + g ~ x", "g must be one column of numbers"),
        ("y ~ offset(g)", "must be one column of numbers"),
        ("y ~ I(x.shift(1))", "other rows by their order"),
        ("y ~ I(x.fillna(0))", "never see a row with a gap"),
        ("y ~ C(n + 2**60)", "too large to tell apart"),
        ("y ~ x:offset(n)", "interaction"),
        ("y ~ C(x > 0)", "2 levels or more"),
        ("y ~ C(g, levels=['a', 'b'])", "the level 'c'"),
        ("y ~ C(g, Treatment('z'))", "z"),
    ],
)
def test_errors_name_the_cause(formula, message):
    with pytest.raises(ValueError, match=message):
        read_formula(formula, pd.DataFrame(COLUMNS))


def test_data_that_cannot_be_read():
    with pytest.raises(TypeError, match="data frame, not dict"):
        read_formula("y ~ x", COLUMNS)
    with pytest.raises(ValueError, match="No row"):
        read_formula("y ~ x", pd.DataFrame({"y": [1, None], "x": [None, 1]}))


def test_new_data(frame):
    coding = read_formula("y ~ x + g", pd.DataFrame(COLUMNS)).coding
    with pytest.raises(ValueError, match="g holds the level 'z'"):
        coding.design(frame({"x": [1, 2], "g": ["a", "z"]}))
    with pytest.raises(ValueError, match="no column 'g'"):
        coding.design(frame({"x": [1]}))
    with pytest.raises(TypeError, match="x must hold numbers"):
        coding.design(frame({"x": ["1"], "g": ["a"]}))
    assert_array_equal(coding.design(frame({"x": [2], "g": [None]}))[0], [[1, 2, NAN, NAN]])
    assert coding.design(frame({"x": [], "g": []}))[0].shape == (0, 4)


def test_codings_are_equal_if_they_code_alike():
    formula = "y ~ I(center(x) * center(x)) + g"
    first = read_formula(formula, pd.DataFrame(COLUMNS))
    same = read_formula(formula, pl.DataFrame(dict(reversed(COLUMNS.items())))).coding
    other = read_formula(formula, pd.DataFrame(changed("x", 0, 0.6))).coding
    assert len({first.coding, same, pickle.loads(pickle.dumps(same))}) == 1
    assert first.coding != other
    assert_array_equal(same.design(pd.DataFrame(COLUMNS)[:1])[0], first.X[:1])
