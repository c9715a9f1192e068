"""The families of vectors and matrices."""

import itertools

import numpy as np
from scipy import special, stats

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


class NegativeMultinomial:
    """A negative binomial total, shared out by a multinomial."""

    def __init__(self, size, mean):
        self.total = stats.nbinom(size, size / (size + np.sum(mean)))
        self.shares = RaggedMultinomial(np.divide(mean, np.sum(mean)))

    def rvs(self, size, random_state):
        return random_state.multinomial(self.total.rvs(size, random_state), self.shares.p)

    def logpmf(self, x):
        return self.total.logpmf(x.sum(1)) + self.shares.logpmf(x)

    def entropy(self):
        x = np.array(list(np.ndindex((70,) * len(self.shares.p))))
        logs = self.total.logpmf(x.sum(1)) + stats.multinomial.logpmf(x, x.sum(1), self.shares.p)
        return -np.exp(logs) @ logs


class BrokenStick:
    """Each part is a beta share of what the earlier ones left."""

    def __init__(self, a, b):
        self.shares, self.breaks = stats.beta(a, b), len(a)

    def rvs(self, size, random_state):
        z = self.shares.rvs((*np.atleast_1d(size), self.breaks), random_state)
        left = np.cumprod(1 - z, axis=-1)
        return np.concatenate([z[..., :1], z[..., 1:] * left[..., :-1], left[..., -1:]], axis=-1)

    def logpdf(self, x):
        left = np.cumsum(x[:, ::-1], axis=1)[:, :0:-1]
        return (self.shares.logpdf(x[:, :-1] / left) - np.log(left)).sum(1)

    def entropy(self):
        a, b = map(np.asarray, self.shares.args)
        mean_log_left = np.cumsum(special.digamma(b) - special.digamma(a + b))[:-1]
        return self.shares.entropy().sum() + mean_log_left.sum()


class Wishart:
    """SciPy's Wisharts, which want the axis of rows last."""

    def __init__(self, df, scale, inverted=False):
        self.df, self.scale, self.inverted = float(df), scale, inverted
        self.frozen = (stats.invwishart if inverted else stats.wishart)(self.df, scale)
        self.rvs = self.frozen.rvs

    def logpdf(self, x):
        return self.frozen.logpdf(np.moveaxis(x, 0, -1))

    def entropy(self):
        if not self.inverted:
            return self.frozen.entropy()
        # SciPy's own disagrees with its logpdf. This is the inverse's, and the Jacobian's mean.
        scale, k = np.linalg.inv(self.scale), len(self.scale)
        log_det = (
            special.digamma((self.df - np.arange(k)) / 2).sum() + np.linalg.slogdet(2 * scale)[1]
        )
        return stats.wishart(self.df, scale).entropy() - (k + 1) * log_det


class Spins:
    """The Ising model, by brute force."""

    def __init__(self, field, coupling):
        self.field, self.coupling = np.asarray(field), np.asarray(coupling)
        self.states = np.array(list(itertools.product([-1.0, 1.0], repeat=len(field))))

    def _exponent(self, x):
        return x @ self.field + np.einsum("ni,ij,nj->n", x, self.coupling, x) / 2

    def rvs(self, size, random_state):
        return random_state.choice(self.states, size, p=np.exp(self.logpmf(self.states)))

    def logpmf(self, x):
        return self._exponent(x) - special.logsumexp(self._exponent(self.states))

    def entropy(self):
        return stats.entropy(np.exp(self.logpmf(self.states)))


SHARES = {"p": [0.2, 0.5, 0.3]}

VECTORS = {
    "complex_normal": Entry(
        F.complex_normal,
        {"mean_real": 1.0, "mean_imag": -2.0, "variance": 3.0},
        lambda mean_real, mean_imag, variance: stats.multivariate_normal(
            [mean_real, mean_imag], variance / 2
        ),
        [0, np.inf],
        [0.7, 0.1],
    ),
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
    "negative_multinomial": Entry(
        lambda: F.negative_multinomial(2.5),
        {"mean": [0.7, 4.0, 2.0]},
        lambda mean: NegativeMultinomial(2.5, mean),
        [1, 0.5, 3],
        [2, 0, 1],
    ),
    "generalized_dirichlet": Entry(
        F.generalized_dirichlet,
        {"a": [0.8, 4.0], "b": [3.0, 1.5]},
        BrokenStick,
        [0.3] * 3,
        [0.1, 0.2, 0.7],
    ),
    "diagonal_normal": Entry(
        F.diagonal_normal,
        {"mean": [1.0, -2.0], "variance": [2.0, 0.3]},
        lambda mean, variance: stats.multivariate_normal(mean, np.diag(variance)),
        [0, np.inf],
        [0.7, 0.1],
    ),
    "isotropic_normal": Entry(
        F.isotropic_normal,
        {"mean": [1.0, -2.0, 0.5], "variance": 1.7},
        lambda mean, variance: stats.multivariate_normal(mean, variance),
        [0, np.inf, 0],
        [0.7, 0.1, -3.0],
    ),
    "von_mises_fisher": Entry(
        F.von_mises_fisher,
        {"direction": [2 / 7, -3 / 7, 6 / 7], "concentration": 4.0},
        lambda direction, concentration: stats.vonmises_fisher(direction, concentration),
        [0.6, 0.8, 0.1],
        [0.6, 0.0, -0.8],
    ),
    "wishart": Entry(
        F.wishart,
        {"df": 5.5, "scale": [[2.0, 0.9], [0.9, 1.0]]},
        Wishart,
        [[1, 2], [2, 1]],
        [[0.7, 0.1], [0.1, 0.3]],
    ),
    "inverse_wishart": Entry(
        F.inverse_wishart,
        {"df": 7.5, "scale": [[2.0, -0.9], [-0.9, 1.0]]},
        lambda df, scale: Wishart(df, scale, inverted=True),
        [[1, 0.5], [0.4, 1]],
        [[0.7, 0.1], [0.1, 0.3]],
    ),
    "ising": Entry(
        F.ising,
        {"field": [0.3, -0.4, 0.2], "coupling": [[0, 0.5, -0.3], [0.5, 0, 0.4], [-0.3, 0.4, 0]]},
        Spins,
        [1, 0, -1],
        [1, -1, 1],
    ),
}
