"""Independent answers for a log-likelihood that is written out with SciPy."""

import numpy as np
from statsmodels.tools.numdiff import approx_fprime, approx_hess3

import expfam_jax as ef
from tests.checks import assert_close


def assert_is_the_maximum(result, log_likelihood, point, stderr, rtol=1e-3):
    """`point` and `stderr` are the result's, in the coordinates that the function takes."""
    point = np.atleast_1d(np.array(point, float))
    assert result.status == ef.Status.CONVERGED
    assert_close(result.log_likelihood, log_likelihood(point), 1e-9)
    unit = np.atleast_1d(stderr)

    def scaled(step):
        return log_likelihood(point + unit * step)

    information = -approx_hess3(0 * point, scaled, 1e-3)
    assert_close(np.diag(np.linalg.inv(information)), 1, 2 * rtol)
    slope = approx_fprime(0 * point, scaled, 1e-4, centered=True).ravel()
    assert slope @ np.linalg.solve(information, slope) < 1e-10
