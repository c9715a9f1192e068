"""Small made-up regressions on which plain Fisher scoring fails or misleads.

Finite answers come from damped Newton at 70 digits, with errors from the expected information.
Infinite ones come from linear programs over the directions along which no row's likelihood falls.
"""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import expfam_jax as ef
from tests.checks import assert_close

HARD = json.loads(Path(__file__).with_name("hard_cases.json").read_text())
LIMITS = {"-inf": -np.inf, "+inf": np.inf, "undetermined": np.nan}


def cases(outcome):
    chosen = [case for case in HARD if case["expect"]["outcome"] == outcome]
    return pytest.mark.parametrize("case", chosen, ids=lambda case: case["id"])


def fit(case):
    if dtypes := case.get("column_dtypes"):
        X = pd.DataFrame(case["data"]["X"]).astype(dict(enumerate(dtypes["X"])))
        given = {"X": X.add_prefix("x"), "y": pd.Series(case["data"]["y"], dtype=dtypes["y"])}
    else:
        given = {name: np.array(values) for name, values in case["data"].items()}
    family = getattr(ef.families, case["family"])()
    return ef.glm(family, given.pop("X"), given.pop("y"), link=case["link"], **given)


def fit_with_warning(case, status):
    with pytest.warns(ef.FitWarning, match=status.name) as caught:
        result = fit(case)
    assert len(caught) == 1
    assert result.status == status
    return result


@cases("converged")
def test_a_finite_maximum_is_found(case):
    result, expect = fit(case), case["expect"]
    assert result.status == ef.Status.CONVERGED
    for field in expect.keys() - {"outcome"}:
        np.testing.assert_allclose(getattr(result, field), expect[field], 1e-6, err_msg=field)


@cases("no_mle")
def test_separation_gives_each_coefficients_limit(case):
    result, expect = fit_with_warning(case, ef.Status.NO_MLE), case["expect"]
    limits = [
        expect["finite_coef"][j] if limit == "finite" else LIMITS[limit]
        for j, limit in enumerate(expect["coef_limit"])
    ]
    assert_close(result.coef, limits, 1e-6)
    np.testing.assert_array_equal(np.isfinite(result.stderr), np.isfinite(limits))


@cases("boundary")
def test_a_maximum_on_the_boundary_keeps_its_coefficients(case):
    result, expect = fit_with_warning(case, ef.Status.NO_MLE), case["expect"]
    assert_close(result.coef, expect["coef"], 1e-6)
    if case["family"] == "negative_binomial":
        assert result.size == np.inf
    else:
        assert_close(result.predict(np.array(case["data"]["X"])[expect["rows"]]), 1, 1e-6)


@cases("rank_deficient")
def test_the_last_aliased_column_is_dropped(case):
    result, expect = fit_with_warning(case, ef.Status.NOT_IDENTIFIED), case["expect"]
    assert_close(result.coef, [*expect["coef_with_last_column_dropped"], np.nan], 1e-6)
    np.testing.assert_array_equal(np.isnan(result.stderr), np.isnan(result.coef))
    assert result.df_residual == len(case["data"]["y"]) - expect["rank"]


@cases("bad_data")
def test_a_missing_value_is_named(case):
    (row,) = case["expect"]["rows"]
    with pytest.raises(ValueError, match=rf"row {row}\b"):
        fit(case)
