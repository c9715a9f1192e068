"""The families of numbers."""

import numpy as np
from scipy import stats

import expfam_jax as ef
from tests.families.registry.entry import Entry

F = ef.families


def categorical(p):
    return stats.rv_discrete(values=(np.arange(len(p)), np.divide(p, np.sum(p))))


SHARES = {"p": [0.2, 0.5, 0.3]}

SCALARS = {
    "normal": Entry(
        F.normal,
        {"mean": 3.0, "variance": 2.5},
        lambda mean, variance: stats.norm(mean, variance**0.5),
        np.inf,
        0.7,
        in_depth=True,
    ),
    "normal_known_variance": Entry(
        lambda: F.normal(variance=4),
        {"mean": -3.0},
        lambda mean: stats.norm(mean, 2),
        np.inf,
        in_depth=True,
    ),
    "log_normal": Entry(
        F.log_normal,
        {"mean": 1.5, "variance": 0.4},
        lambda mean, variance: stats.lognorm(variance**0.5, scale=np.exp(mean)),
        0,
        0.7,
    ),
    "exponential": Entry(
        F.exponential, {"rate": 0.3}, lambda rate: stats.expon(scale=1 / rate), -1, 0
    ),
    "gamma": Entry(
        F.gamma,
        {"shape": 2.5, "rate": 0.3},
        lambda shape, rate: stats.gamma(shape, scale=1 / rate),
        0,
        0.7,
        in_depth=True,
    ),
    "inverse_gaussian": Entry(
        F.inverse_gaussian,
        {"mean": 2.0, "shape": 7.0},
        lambda mean, shape: stats.invgauss(mean / shape, scale=shape),
        -2,
        0.7,
    ),
    "beta": Entry(F.beta, {"a": 1.5, "b": 12.0}, stats.beta, 1, 0.7),
    "von_mises": Entry(
        F.von_mises,
        {"loc": 2.5, "concentration": 3.0},
        lambda loc, concentration: stats.vonmises(concentration, loc),
        np.inf,
        0.7,
    ),
    "bernoulli": Entry(F.bernoulli, {"p": 0.3}, stats.bernoulli, 0.5, 1),
    "binomial": Entry(
        lambda: F.binomial(12), {"p": 0.3}, lambda p: stats.binom(12, p), 13, 12, in_depth=True
    ),
    "categorical": Entry(lambda: F.categorical(3), SHARES, categorical, 3, 1),
    "categorical_wide": Entry(
        lambda: F.categorical(10), {"p": [0.1] * 10}, categorical, -1, 9, in_depth=True
    ),
    "poisson": Entry(F.poisson, {"rate": 14.0}, lambda rate: stats.poisson(rate), 2.5, 0),
    "geometric": Entry(F.geometric, {"p": 0.3}, stats.geom, 0, 1),
    "log_series": Entry(F.log_series, {"p": 0.8}, stats.logser, 0, 1),
    "negative_binomial": Entry(
        lambda: F.negative_binomial(size=2.5),
        {"mean": 6.0},
        lambda mean: stats.nbinom(2.5, 2.5 / (2.5 + mean)),
        -1,
        0,
    ),
}
