"""One batch of the hard fits, for the cases in which they have shown faults."""

import numpy as np
import pytest

from tests.slow import needs_every_family
from tests.stress.hard_fits.__main__ import CASES
from tests.stress.hard_fits.judge import judge

pytestmark = pytest.mark.skipif(np.finfo(np.longdouble).eps > 1e-18, reason="needs long doubles")

QUICK = [("inverse_gamma", "float32"), ("weibull", "float32"), ("wishart", "float32")]
COSTLY = [("glm cloglog", "float64"), ("glm gamma log", "float32"), ("mixture poisson", "float32")]
COSTLY += [("user's dirichlet", "float32"), ("user's von_mises", "float64")]


@pytest.mark.parametrize(("name", "dtype"), QUICK + COSTLY)
def test_no_fit_is_converged_and_wrong(name, dtype, request):
    needs_every_family(request, (name, dtype) in COSTLY)
    verdicts = judge(name, CASES[name], dtype, seed=0, batch=0)
    assert not verdicts.wrong.any()
    assert (name, dtype) in COSTLY or not (verdicts.plain & verdicts.refused).any()


@pytest.mark.parametrize(
    ("name", "dtype", "seed", "batch"),
    [
        ("glm user's poisson", "float32", 1, 0),  # a heavy row magnifies the basis's rounding
        ("glm normal log", "float64", 1, 1),  # rounding alone identifies a direction
        ("glm poisson identity", "float32", 2, 0),  # the start lies just inside a wall
    ],
)
def test_batches_with_a_rare_kind_of_regression(name, dtype, seed, batch, request):
    needs_every_family(request, True)
    assert not judge(name, CASES[name], dtype, seed, batch).wrong.any()
