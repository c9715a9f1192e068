"""The cases of `fit` for built-in families of counts."""

import numpy as np

import expfam_jax as ef
from tests.stress.hard_fits.fits import entries, natural, of_counts
from tests.stress.hard_fits.jets import (
    betaln,
    gammaln,
    log,
    log1mexp,
    log1p,
    log_zeta,
    softplus,
    where,
)

F = ef.families


def poisson(x, rate):
    return where(x > 0, x * log(rate), 0) - rate - gammaln(x + 1)


def draw_poisson(d):
    rate = d.decades(-2, 9)
    return d.rng.poisson(rate, d.shape), [rate]


def draw_binomial(d, trials):
    eta = d.signed(-2, 1.2)
    return d.rng.binomial(trials.astype(int), 1 / (1 + np.exp(-eta)), d.shape), [eta]


def binomial(g, eta):
    ways = -betaln(g.x + 1, g.trials - g.x + 1) - log1p(g.trials)
    return ways - g.x * softplus(-eta) - (g.trials - g.x) * softplus(eta)


def draw_categories(d):
    p = d.rng.dirichlet([0.7] * 3, len(d.unit))
    return (d.rng.random((*d.shape, 1)) > p.cumsum(1)[:, None]).sum(-1), [p[:, :1], p[:, 1:2]]


def categorical(g, p, q):
    return log(where(g.x == 0, p, where(g.x == 1, q, 1 - p - q))) + 0 * log(p * q * (1 - p - q))


def negative_binomial(x, mean, size):
    ways = gammaln(x + size) - gammaln(size) - gammaln(x + 1)
    return ways - size * log1p(mean / size) - x * log1p(size / mean)


def draw_negative_binomial(d, size=None):
    mean, r = (d.decades(-1, 6), d.decades(-2, 4)) if size is None else (d.decades(-1, 3), size)
    x = d.rng.poisson(d.rng.gamma(r, mean / r, d.shape))
    return x, [mean, r] if size is None else [mean]


def draw_log_series(d):
    eta = -d.decades(-7, 0.7)
    return d.rng.logseries(np.exp(eta), d.shape), [eta]


def draw_geometric(d):
    p = d.decades(-9, 0)
    return d.rng.geometric(p, d.shape), [p]


def draw_zeta(d):
    exponent = 1 + d.decades(-1.3, 1)
    return np.floor(d.rng.random(d.shape) ** (1 / (1 - exponent))), [exponent]


CASES = {
    "poisson": of_counts(F.poisson, draw_poisson, lambda g, rate: poisson(g.x, rate)),
    "binomial": of_counts(
        F.binomial,
        draw_binomial,
        binomial,
        natural,
        fixed=lambda d: {"trials": d.decades(0, 7).round()},
    ),
    "categorical": of_counts(lambda: F.categorical(3), draw_categories, categorical, entries(0, 1)),
    "geometric": of_counts(
        F.geometric, draw_geometric, lambda g, p: log(p) + (g.x - 1) * log1p(-p)
    ),
    "log_series": of_counts(
        F.log_series,
        draw_log_series,
        lambda g, eta: g.x * eta - log(-g.x * log1mexp(eta)),
        natural,
    ),
    "zeta": of_counts(F.zeta, draw_zeta, lambda g, s: -s * log(g.x) - log_zeta(s)),
    "negative_binomial": of_counts(
        F.negative_binomial,
        draw_negative_binomial,
        lambda g, *p: negative_binomial(g.x, *p),
        share=2,
    ),
}
