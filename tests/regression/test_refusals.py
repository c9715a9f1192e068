"""Bad arguments and bad data are refused with their cause."""

import tracemalloc

import numpy as np
import pandas as pd
import pytest

import expfam_jax as ef

F = ef.families
X, Y = np.column_stack([np.ones(4), np.arange(4)]), np.array([1, 0, 1, 1])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"X": X[:, 1]}, r"X\[:, None\]"),
        ({"X": np.ones((4, 3000))}, "1 to 2,048 coefficients"),
        ({"family": F.categorical(2000)}, "this has 3,998"),
        ({"y": Y[:, None]}, "X has 4 rows"),
        ({"family": F.beta()}, "statistic is one number"),
        ({"family": F.categorical(3), "link": "log"}, "only link"),
        ({"family": F.binomial([1, 2, 3, 4])}, "one number per row"),
        ({"family": F.negative_binomial(), "dispersion": 0.3}, "size=1 / α"),
        ({"family": F.gamma(), "firth": True}, "must be known"),
        ({"link": "identity", "firth": True}, "unbounded"),
        ({"link": "cauchit"}, "link must be one of"),
        ({"dispersion": "ml"}, "no dispersion to estimate"),
        ({"dispersion": -1}, "be positive"),
        ({"cov": "hc3", "cluster": Y}, "hc3"),
        ({"cluster": Y[:3]}, "cluster must hold 4 labels"),
        ({"l2": [1, 2, 3]}, "one for each column"),
        ({"l2": -1}, "not be negative"),
        ({"trials": 3}, "goes with bernoulli"),
        ({"offset": np.ones(3)}, "offset must end in an axis of 4"),
        ({"y": [1, 0, 0.5, 1]}, "row 2, y is 0.5, outside the support"),
        ({"y": [1, np.nan, 0, 1]}, "row 1, y is nan, a missing value"),
        ({"X": X + [[0], [0], [0], [np.inf]]}, "row 3, column 'x0' of X is inf"),
        ({"offset": [0, -np.inf, 0, 0]}, "row 1, offset is -inf"),
        ({"weights": [1, 1, -2, 1]}, "row 2, weights is -2"),
        ({"weights": 0}, "no rows"),
        ({"X": X[:0], "y": Y[:0]}, "no rows"),
        ({"family": F.bernoulli(), "trials": [1, 1, 0, 1]}, "row 2, y is 1.0, .* trials"),
    ],
)
def test_the_cause_is_named(changes, message):
    with pytest.raises(ValueError, match=message):
        ef.glm(**{"family": F.poisson(), "X": X, "y": Y} | changes)


def test_a_response_of_labels_must_suit_the_family():
    frame = pd.DataFrame({"y": [*"abca"], "x": range(4)})
    with pytest.raises(ValueError, match=r"needs categorical\(3\)"):
        ef.glm(F.bernoulli(), "y ~ x", data=frame)
    with pytest.raises(TypeError, match="data="):
        ef.glm(F.categorical(3), "y ~ x", frame)


@pytest.mark.parametrize(
    ("family", "formula", "message"),
    [
        (F.poisson(), "y ~ C(row)", r"the term C\(row\) alone needs 100,000"),
        (F.poisson(), "y ~ C(row % 50):C(row // 2000)", "alone needs 2,500"),
        (F.poisson(), "y ~ C(row % 1500) + C(row % 1000) + row", "this has 2,500"),
        (F.categorical(30), "y ~ C(row % 100)", "alone needs 2,900"),
        (F.categorical(100_000), "row ~ 1", "alone needs 99,999"),
    ],
)
def test_too_many_coefficients_are_refused_before_the_design_is_made(family, formula, message):
    frame = pd.DataFrame({"y": 1, "row": np.arange(100_000)})
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match=message):
            ef.glm(family, formula, data=frame)
        assert tracemalloc.get_traced_memory()[1] < 1e8
    finally:
        tracemalloc.stop()
