"""The families of vectors and matrices."""

import numpy as np
from scipy import stats

import expfam_jax as ef
from tests.families.registry.entry import Entry

F = ef.families


class RaggedMultinomial:
    """Rows with totals of their own."""

    def __init__(self, p):
        self.p = p

    def rvs(self, size, random_state):
        return random_state.multinomial(random_state.integers(0, 9, size), self.p)

    def logpmf(self, x):
        return np.array([stats.multinomial.logpmf(row, int(row.sum()), self.p) for row in x])


SHARES = {"p": [0.2, 0.5, 0.3]}

VECTORS = {
    "multivariate_normal": Entry(
        F.multivariate_normal,
        {"mean": [1.0, -2.0], "covariance": [[2.0, 0.9], [0.9, 1.0]]},
        lambda mean, covariance: stats.multivariate_normal(mean, covariance),
        [0, np.inf],
        [0.7, 0.1],
        in_depth=True,
    ),
    "dirichlet": Entry(
        F.dirichlet,
        {"alpha": [0.8, 2.0, 5.0, 1.0, 3.0]},
        stats.dirichlet,
        [0.3] * 5,
        [0.1, 0.2, 0.3, 0.3, 0.1],
        in_depth=True,
    ),
    "multinomial": Entry(
        lambda: F.multinomial(3, trials=7),
        SHARES,
        lambda p: stats.multinomial(7, p),
        [1, 2, 3],
        [3, 4, 0],
    ),
    "multinomial_ragged": Entry(
        lambda: F.multinomial(3), SHARES, RaggedMultinomial, [1, -1, 3], [0, 2, 1], in_depth=True
    ),
}
