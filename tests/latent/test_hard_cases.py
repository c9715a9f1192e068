"""Small made-up samples on which a plain mixture or hidden Markov model fails or misleads.

Each bound is the log-likelihood, at 50 digits, of the best of 12 or 24 runs of a separate EM with
no variance floor. The scores of given parameters are forward products of matrices at 50 digits.
"""

import json
import warnings
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest

import expfam_jax as ef
from tests.checks import assert_close

HARD = json.loads(Path(__file__).with_name("hard_cases.json").read_text())


def cases(outcome):
    chosen = [case for case in HARD if case["expect"]["outcome"] == outcome]
    return pytest.mark.parametrize("case", chosen, ids=lambda case: case["id"])


def problem(case):
    model = getattr(ef.latent, case["model"])(getattr(ef.families, case["family"])(), case["k"])
    x = np.tile(case["data"]["x"], case["data"].get("repeat", 1))
    return model, jnp.asarray(x, case["dtype"]) if "dtype" in case else x


@cases("converged")
def test_the_best_known_maximum_is_found(case):
    result, expect = ef.em(*problem(case), lengths=case["data"].get("lengths")), case["expect"]
    assert result.status == ef.Status.CONVERGED
    assert result.log_likelihood.dtype == case.get("dtype", "float64")
    assert_close(result.log_likelihood, expect["loglik_lower_bound"], 0, expect["atol"])

    found = {name: np.array(value, float) for name, value in result.params.items()}
    wanted = {name: np.array(value) for name, value in expect["at"].items()}
    assert found.keys() == wanted.keys()
    if "transition" in found:
        # The data say nothing of an unseen row, but it must still be a distribution.
        assert (found["transition"] >= 0).all()
        assert_close(found["transition"].sum(1), 1)
        unseen = expect.get("unseen_transition_rows", [])
        wanted["transition"][unseen] = found["transition"][unseen]
    # A mean is judged against its spread, whatever the offset and the unit.
    units = {"rate": wanted.get("rate"), "variance": wanted.get("variance")}
    units["mean"] = np.sqrt(wanted.get("variance", 1))
    for name in wanted:
        error = (found[name] - wanted[name]) / units.get(name, 1)
        np.testing.assert_allclose(error, 0, atol=expect["atol"], err_msg=name)


@cases("degenerate")
def test_a_collapse_is_never_given_as_an_estimate(case):
    """A proper local maximum is as good an answer as the status."""
    with warnings.catch_warnings(record=True, action="always") as caught:
        result = ef.em(*problem(case))
    if result.status == ef.Status.DEGENERATE:
        [warning] = caught
        assert warning.category is ef.FitWarning
        assert "prior=" in str(warning.message)
        assert all(np.isnan(value).all() for value in result.params.values())
    else:
        assert result.status == ef.Status.CONVERGED
        assert not caught
        assert result.log_likelihood >= case["expect"]["or_converged_at_least"]
        assert result.params["variance"].min() > 1e-3 * np.var(case["data"]["x"])


@cases("evaluated")
def test_given_parameters_are_scored(case):
    (model, x), expect = problem(case), case["expect"]
    value = model.log_likelihood(case["params"], x)
    assert value.dtype == x.dtype
    assert_close(value, expect["loglik"], expect.get("rtol", 1e-12))
