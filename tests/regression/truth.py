"""Independent answers: statsmodels' fits, and minima found by SciPy."""

import warnings

import numpy as np
import statsmodels.api as sm
from scipy import optimize

import expfam_jax as ef
from tests.checks import assert_close


def design(rng, rows=60, columns=3):
    return np.column_stack([np.ones(rows), rng.uniform(-1, 1, (rows, columns - 1))])


def peer(family, link, X, y, *arguments, start=None, fit=None, **options):
    """A statsmodels GLM, by the names of its family and link."""
    with warnings.catch_warnings(action="ignore"):
        family = getattr(sm.families, family)(getattr(sm.families.links, link)(), *arguments)
        model = sm.GLM(y, X, family, **options)
        return model.fit(start, maxiter=1000, tol=1e-13, tol_criterion="params", **fit or {})


def assert_matches(result, other, rtol=1e-6):
    assert result.status == ef.Status.CONVERGED
    assert_close(result.coef, other.params, rtol, rtol * other.bse.min())
    assert_close(result.stderr, other.bse, rtol)
    assert_close(result.deviance, other.deviance, rtol)


def minimum(loss, start):
    """To about seven digits."""
    found = optimize.minimize(loss, start, method="BFGS", jac="3-point", options={"gtol": 1e-9})
    return found.x
