"""The conjugate priors that have a name: gamma, Dirichlet, normal and normal-inverse-Wishart.

A prior is a density in η, so each law's numbers differ a little from those of the textbook's prior
on the named parameters. `log_density` may leave out any term that depends on η alone.
"""

import functools
from collections import OrderedDict
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import random
from jax.scipy.special import ndtri
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from expfam_jax import families
from expfam_jax.core.centring import Params
from expfam_jax.core.definition import Definition
from expfam_jax.core.factors import numbered, of_column
from expfam_jax.core.family import Family
from expfam_jax.inference.bayes._standard import (
    gamma_quantile,
    log_dirichlet,
    log_gamma,
    odds_quantile,
)
from expfam_jax.inference.bayes._wishart import NormalWishart
from expfam_jax.numerics.special.gamma import betaln, gammaln

_Pair = Float[Array, "2"]


def _at_ends(definition: Definition, etas: _Pair) -> Params:
    """The interval of a named parameter that rises or falls with a scalar η."""
    return jax.tree.map(jnp.sort, jax.vmap(definition.params, out_axes=-1)(etas))


class Gamma(NamedTuple):
    """u is gamma, and the named parameter is a power of u."""

    definition: Definition
    shape: Array
    rate: Array
    u: Callable[[Array], Array]
    eta: Callable[[Array], Array]

    def log_density(self, eta: Array) -> Array:
        return log_gamma(self.shape, self.rate * self.u(eta))

    def ends(self, q: _Pair) -> Params:
        return _at_ends(self.definition, self.eta(gamma_quantile(self.shape, q) / self.rate))

    def mean(self) -> Params:
        def of(value: Array, slope: Array) -> Array:
            power = slope / value
            least, size = self.shape + jnp.minimum(power, 0), jnp.abs(power)
            log_ratio = jnp.sign(power) * (gammaln(size) - betaln(least, size))
            moment = jnp.exp(log_ratio - power * jnp.log(self.shape))
            return value * jnp.where(least > 0, moment, jnp.inf)

        u = self.shape / self.rate
        return jax.tree.map(of, *jax.jvp(lambda u: self.definition.params(self.eta(u)), (u,), (u,)))

    def draw(self, key: PRNGKeyArray) -> Params:
        u = random.gamma(key, self.shape, dtype=self.shape.dtype) / self.rate
        return self.definition.params(self.eta(u))


def _of_rate(family: Family, mode: Params, count: Array) -> Gamma:
    return Gamma(family.definition, count * mode["rate"], count, jnp.exp, jnp.log)


def _of_scale(family: Family, mode: Params, count: Array, edge: float = 0.0) -> Gamma:
    """For A = −k log(edge − η)."""
    definition, eta = family.definition, family.definition.natural(mode)
    rate = count * jax.grad(definition.A)(eta)
    return Gamma(definition, rate * (edge - eta) + 1, rate, *[lambda a: edge - a] * 2)


class Dirichlet(NamedTuple):
    """The probabilities are Dirichlet, and η holds their log odds against the last."""

    alpha: Float[Array, " k"]
    shown: Any  # which of them are named

    def log_density(self, eta: Array) -> Array:
        return log_dirichlet(self.alpha, jax.nn.softmax(jnp.append(eta, 0)))

    def ends(self, q: _Pair) -> Params:
        others = (self.alpha * (1 - jnp.eye(len(self.alpha), dtype=q.dtype))).sum(1)
        odds = jax.vmap(odds_quantile, (0, 0, None))(self.alpha, others, q)
        return {"p": 1 / (1 + 1 / odds[self.shown])}

    def mean(self) -> Params:
        return {"p": self.alpha[self.shown] / self.alpha.sum()}

    def draw(self, key: PRNGKeyArray) -> Params:
        return {"p": random.dirichlet(key, self.alpha, dtype=self.alpha.dtype)[self.shown]}


def _of_shares(family: Family, mode: Params, count: Array) -> Dirichlet:
    p, trials = mode["p"], count * family.fixed.get("trials", 1)
    return Dirichlet(trials * p, ...) if p.ndim else Dirichlet(trials * jnp.stack([p, 1 - p]), 0)


class Beta(NamedTuple):
    """exp η, the chance of a failure, is beta."""

    definition: Definition
    a: Array
    b: Array

    def log_density(self, eta: Array) -> Array:
        shares = jnp.stack([jnp.exp(eta), -jnp.expm1(eta)])
        return log_dirichlet(jnp.stack([self.a, self.b]), shares)

    def ends(self, q: _Pair) -> Params:
        return _at_ends(self.definition, -jnp.log1p(1 / odds_quantile(self.a, self.b, q)))

    def draw(self, key: PRNGKeyArray) -> Params:
        logs = random.loggamma(key, jnp.stack([self.a, self.b]), dtype=self.a.dtype)
        return self.definition.params(jax.nn.log_sigmoid(logs[0] - logs[1]))

    def mean(self) -> Params:
        """The mean count is linear in the odds, whose mean is a / (b − 1)."""
        by_odds = self.definition.params(-jnp.log1p((self.b - 1) / self.a))
        return by_odds if "mean" in by_odds else {"p": self.b / (self.a + self.b)}


def _of_failures(family: Family, mode: Params, count: Array) -> Beta:
    successes, eta = count * family.fixed.get("size", 1), family.definition.natural(mode)
    return Beta(family.definition, successes / jnp.expm1(-eta), successes + 1)


class Normal(NamedTuple):
    """The mean is normal."""

    definition: Definition
    centre: Array
    deviation: Array

    def log_density(self, eta: Array) -> Array:
        z = (self.definition.params(eta)["mean"] - self.centre) / self.deviation
        return -z * z / 2 - jnp.log(self.deviation)

    def ends(self, q: _Pair) -> Params:
        return {"mean": self.centre + self.deviation * ndtri(q[0]) * jnp.array([1, -1], q.dtype)}

    def mean(self) -> Params:
        return {"mean": self.centre}

    def draw(self, key: PRNGKeyArray) -> Params:
        return {"mean": self.centre + self.deviation * random.normal(key, (), self.centre.dtype)}


def _of_normal(family: Family, mode: Params, count: Array) -> Normal | NormalWishart:
    if "variance" in family.fixed:
        return Normal(family.definition, mode["mean"], jnp.sqrt(family.fixed["variance"] / count))
    return NormalWishart(family.definition, mode, count)


class Columns(NamedTuple):
    """Independent columns of one family, each with its own law."""

    family: Family
    mode: Params
    count: Array  # type: ignore[assignment]

    def _each(self, ask: Callable[..., PyTree], *by_column: PyTree) -> PyTree:
        def one(mode: Params, *rest: PyTree) -> PyTree:
            return ask(exact_law(self.family, mode, self.count), *rest)

        return jax.vmap(one)(self.mode, *by_column)

    def log_density(self, eta: PyTree) -> Array:
        return self._each(lambda law, eta: law.log_density(eta), eta).sum()

    def ends(self, q: _Pair) -> Params:
        return self._each(lambda law: law.ends(q))

    def mean(self) -> Params:
        return self._each(lambda law: law.mean())

    def draw(self, key: PRNGKeyArray) -> Params:
        keys = random.split(key, len(jax.tree.leaves(self.mode)[0]))
        return self._each(lambda law, key: law.draw(key), keys)


class Product(NamedTuple):
    """Independent columns of several families."""

    laws: list[Any]

    def log_density(self, eta: PyTree) -> Array:
        pairs = zip(self.laws, eta, strict=True)
        return jnp.stack([law.log_density(part) for law, part in pairs]).sum()

    def ends(self, q: _Pair) -> Params:
        return numbered([law.ends(q) for law in self.laws])

    def mean(self) -> Params:
        return numbered([law.mean() for law in self.laws])

    def draw(self, key: PRNGKeyArray) -> Params:
        return numbered([law.draw(random.fold_in(key, k)) for k, law in enumerate(self.laws)])


def _of_factors(family: Family, mode: Params, count: Array) -> Columns | Product:
    if isinstance(factors := family.definition.factors, Family):
        return Columns(factors, mode, count)
    return Product([exact_law(part, of_column(mode, k), count) for k, part in enumerate(factors)])


_LAWS: dict[Any, Callable[..., Any]] = {
    families.poisson: _of_rate,
    families.pareto: functools.partial(_of_scale, edge=-1.0),
    families.diagonal_normal: lambda _, *given: Columns(families.normal(), *given),
    **dict.fromkeys((families.exponential, families.laplace, families.weibull), _of_scale),
    **dict.fromkeys((families.half_normal, families.rayleigh, families.maxwell), _of_scale),
    families.levy: _of_scale,
    **dict.fromkeys((families.bernoulli, families.binomial), _of_shares),
    **dict.fromkeys((families.categorical, families.multinomial), _of_shares),
    **dict.fromkeys((families.geometric, families.negative_binomial), _of_failures),
    **dict.fromkeys((families.normal, families.log_normal), _of_normal),
    families.multivariate_normal: _of_normal,
}


def _maker(family: Family) -> Callable[..., Any] | None:
    if (factors := family.definition.factors) is not None:
        parts = factors if isinstance(factors, tuple) else (factors,)
        return _of_factors if all(map(_maker, parts)) else None
    return _LAWS.get(family.factory)


def has_exact_law(family: Family) -> bool:
    return _maker(family) is not None


def exact_law(family: Family, mode: Params, count: Array) -> Any:
    """The law of η under the conjugate prior that has this mode and count."""
    return _maker(family)(family, OrderedDict(mode), count)  # type: ignore[misc]
