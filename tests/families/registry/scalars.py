"""The families of numbers."""

import mpmath
import numpy as np
from scipy import integrate, special, stats

import expfam_jax as ef
from tests.families.registry.entry import Entry

F = ef.families


def categorical(p):
    return stats.rv_discrete(values=(np.arange(len(p)), np.divide(p, np.sum(p))))


class _ContinuousBernoulli(stats.rv_continuous):
    """For a p that is not ½."""

    def _logpdf(self, x, p):
        eta = special.logit(p)
        return eta * x - np.log(special.exprel(eta))

    def _pdf(self, x, p):
        return np.exp(self._logpdf(x, p))

    def _cdf(self, x, p):
        return np.expm1(special.logit(p) * x) / np.expm1(special.logit(p))

    def _sf(self, x, p):
        return self._cdf(1 - x, 1 - p)

    def _ppf(self, q, p):
        return np.log1p(q * np.expm1(special.logit(p))) / special.logit(p)


class _Borel(stats.rv_discrete):
    def _logpmf(self, k, rate):
        return (k - 1) * np.log(rate * k) - rate * k - special.gammaln(k + 1)

    def _pmf(self, k, rate):
        return np.exp(self._logpmf(k, rate))

    def _sf(self, k, rate):
        """By a sum, which for a rate up to 0.8 leaves out less than rounding."""
        beyond = np.floor(k)[..., None] + np.arange(1, 2000)
        return self._pmf(beyond, np.asarray(rate)[..., None]).sum(-1)

    def _entropy(self, rate):
        return special.entr(self._pmf(np.arange(1, 2000), rate)).sum()

    def _rvs(self, rate, size=None, random_state=None):
        total = living = np.ones(size, int)
        while living.any():
            living = random_state.poisson(rate * living)
            total = total + living
        return total


class _Summed:
    """A count distribution from its unnormalised log-probabilities, by brute force."""

    def __init__(self, log_weight):
        self.logs = special.log_softmax(log_weight(np.arange(400)))
        self.p = np.exp(self.logs)

    def logpmf(self, x):
        return self.logs[np.asarray(x, int)]

    def rvs(self, size, random_state):
        return random_state.choice(len(self.p), size, p=self.p)

    def cdf(self, x):
        return self.p.cumsum()[np.asarray(x, int)]

    def sf(self, x):
        return self.p[::-1].cumsum()[::-1][np.asarray(x, int) + 1]

    def entropy(self):
        return -self.p @ self.logs


class _CompoundPoisson:
    """Tweedie's distribution for the power 1.4 and the dispersion 0.8, term by term."""

    def __init__(self, mean):
        self.count, self.counts = stats.poisson(mean**0.6 / (0.6 * 0.8)), np.arange(1, 150)
        self.scale = 0.8 * 0.4 * mean**0.4

    def _mixed(self, method, x):
        each = method(np.asarray(x)[..., None], 1.5 * self.counts, scale=self.scale)
        return each @ self.count.pmf(self.counts)

    def logpdf(self, x):
        return np.log(self._mixed(stats.gamma.pdf, x) + (x == 0) * self.count.pmf(0))

    def rvs(self, size, random_state):
        return random_state.gamma(1.5 * self.count.rvs(size, random_state), self.scale)

    def cdf(self, x):
        return self._mixed(stats.gamma.cdf, x) + self.count.pmf(0)

    def sf(self, x):
        return self._mixed(stats.gamma.sf, x)

    def entropy(self):
        spread = integrate.quad(lambda x: special.entr(np.exp(self.logpdf(x))), 0, 80, epsabs=1e-12)
        return spread[0] + special.entr(self.count.pmf(0))


class _Zeta(type(stats.zipf)):
    def _entropy(self, exponent):
        """SciPy's own sum stops short."""
        slope = mpmath.zeta(float(exponent), derivative=1) / special.zeta(exponent)
        return np.log(special.zeta(exponent)) - exponent * float(slope)


def scaled(distribution, *shapes):
    return lambda scale: distribution(*shapes, scale=scale)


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
    "beta_prime": Entry(F.beta_prime, {"a": 2.5, "b": 6.0}, stats.betaprime, 0, 0.7),
    "inverse_gamma": Entry(
        F.inverse_gamma,
        {"shape": 4.5, "scale": 3.0},
        lambda shape, scale: stats.invgamma(shape, scale=scale),
        0,
        0.7,
    ),
    "nakagami": Entry(
        F.nakagami,
        {"shape": 1.8, "spread": 5.0},
        lambda shape, spread: stats.nakagami(shape, scale=spread**0.5),
        0,
        0.7,
    ),
    "chi_squared": Entry(F.chi_squared, {"df": 4.5}, stats.chi2, 0),
    "chi": Entry(F.chi, {"df": 3.5}, stats.chi, 0),
    "half_normal": Entry(F.half_normal, {"scale": 2.5}, scaled(stats.halfnorm), -1, 0),
    "rayleigh": Entry(F.rayleigh, {"scale": 2.5}, scaled(stats.rayleigh), 0),
    "maxwell": Entry(F.maxwell, {"scale": 2.5}, scaled(stats.maxwell), 0),
    "levy": Entry(F.levy, {"scale": 2.5}, scaled(stats.levy), 0),
    "weibull": Entry(lambda: F.weibull(1.7), {"scale": 2.5}, scaled(stats.weibull_min, 1.7), -1),
    "pareto": Entry(
        lambda: F.pareto(1.5), {"shape": 3.5}, lambda shape: stats.pareto(shape, scale=1.5), 1, 1.5
    ),
    "laplace": Entry(lambda: F.laplace(-2), {"scale": 2.5}, scaled(stats.laplace, -2), np.inf, -2),
    "continuous_bernoulli": Entry(
        F.continuous_bernoulli, {"p": 0.2}, _ContinuousBernoulli(a=0, b=1), 1.5, 1
    ),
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
    "zeta": Entry(F.zeta, {"exponent": 3.5}, lambda exponent: _Zeta(a=1)(exponent), 0, 1),
    "borel": Entry(F.borel, {"rate": 0.6}, _Borel(a=1), 0, 1),
    "conway_maxwell_poisson": Entry(
        F.conway_maxwell_poisson,
        {"rate": 2.5, "dispersion": 0.6},
        lambda rate, dispersion: _Summed(
            lambda x: x * np.log(rate) - dispersion * special.gammaln(x + 1)
        ),
        -1,
        3,
    ),
    "tweedie": Entry(lambda: F.tweedie(1.4, 0.8), {"mean": 1.5}, _CompoundPoisson, -1, 0),
    "generalized_inverse_gaussian": Entry(
        F.generalized_inverse_gaussian,
        {"p": 0.4, "a": 0.5, "b": 1.2},
        lambda p, a, b: stats.geninvgauss(p, (a * b) ** 0.5, scale=(b / a) ** 0.5),
        0,
        0.7,
    ),
    "truncated_normal": Entry(
        lambda: ef.truncated(F.normal(), 1, 4.5),
        {"mean": 2.0, "variance": 1.2},
        lambda mean, variance: stats.truncnorm(
            *(np.array([1, 4.5]) - mean) / variance**0.5, mean, variance**0.5
        ),
        0.9,
        1.7,
    ),
    "negative_binomial": Entry(
        lambda: F.negative_binomial(size=2.5),
        {"mean": 6.0},
        lambda mean: stats.nbinom(2.5, 2.5 / (2.5 + mean)),
        -1,
        0,
    ),
}
