"""Which law each family's samples have, given T."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import random
from jaxtyping import Array, PRNGKeyArray

from expfam_jax import families
from expfam_jax.core.family import Family
from expfam_jax.families._curved import uncurved
from expfam_jax.inference.conditioning import _continuous, _counts
from expfam_jax.inference.conditioning._continuous import Gamma, Normal, Power
from expfam_jax.inference.conditioning._labels import labels
from expfam_jax.inference.conditioning._law import Conditioner, Given, Law, Weighted
from expfam_jax.inference.conditioning._planning import plan

_BUILT_IN: dict[Callable[..., Family], Conditioner] = {
    families.bernoulli: labels,
    families.binomial: _counts.binomial,
    families.categorical: labels,
    families.complex_normal: Normal("shared"),
    families.diagonal_normal: Normal("each"),
    families.exponential: Power(1, 1),
    families.gamma: Gamma(1),
    families.geometric: _counts.geometric,
    families.half_normal: Power(0.5, 2),
    families.inverse_gamma: Gamma(-1),
    families.inverse_gaussian: _continuous.inverse_gaussian,
    families.isotropic_normal: Normal("shared"),
    families.laplace: _continuous.laplace,
    families.levy: Power(0.5, -1),
    families.log_normal: _continuous.log_normal,
    families.maxwell: Power(1.5, 2),
    families.multinomial: _counts.multinomial,
    families.multivariate_normal: Normal("matrix"),
    families.nakagami: Gamma(2),
    families.negative_binomial: _counts.negative_binomial,
    families.normal: Normal("each"),
    families.pareto: _continuous.pareto,
    families.poisson: _counts.poisson,
    families.rayleigh: Power(1, 2),
    families.weibull: Power(1, None),
}


@dataclasses.dataclass(frozen=True)
class _OnCurve:
    """A curved family has the T of its full family, and so the same law."""

    full: Conditioner

    def __call__(self, family: Family, given: Given) -> Law:
        return self.full(uncurved(family), given)


def _column_families(family: Family, count: int) -> tuple[Family, ...]:
    factors = family.definition.factors
    return factors if isinstance(factors, tuple) else (factors,) * count


@dataclasses.dataclass(frozen=True)
class _ByColumn:
    """Independent columns stay independent given T."""

    columns: tuple[Conditioner, ...]

    def __call__(self, family: Family, given: Given) -> Law:
        x, parts = given.x, _column_families(family, len(self.columns))

        def draw(key: PRNGKeyArray, size: int) -> Weighted:
            def one(j: int, column: Array, key: PRNGKeyArray) -> tuple[Array, Array]:
                law = self.columns[j](parts[j], given._replace(x=column))
                found, log_weights = law.draw(key, size)
                return found, jnp.zeros(size, x.dtype) + log_weights

            keys = random.split(key, len(parts))
            if isinstance(family.definition.factors, tuple):
                each = map(one, range(len(parts)), x.T, keys)
                found, log_weights = map(jnp.stack, zip(*each, strict=True))
            else:
                found, log_weights = jax.vmap(one, (None, 0, 0))(0, x.T, keys)
            return jnp.moveaxis(found, 0, -1), log_weights.sum(0)

        return Law(draw)


def draws_every_row(law_of: Conditioner) -> bool:
    """The others pool the rows that are not wanted."""
    if isinstance(law_of, _ByColumn):
        return any(map(draws_every_row, law_of.columns))
    return draws_every_row(law_of.full) if isinstance(law_of, _OnCurve) else type(law_of) is Gamma


def conditioner(family: Family, x: Any, shape: tuple[int, ...]) -> Conditioner:
    """For samples of this shape. `x` holds all the good ones, or is None under a trace."""
    definition, factory = family.definition, family.factory
    if factory is families.normal and family.fixed:
        return Normal("known")
    if factory in _BUILT_IN:
        return _BUILT_IN[factory]
    if (full := uncurved(family)) is not family:
        return _OnCurve(conditioner(full, x, shape))
    if isinstance(definition.factors, tuple):
        columns = (None if x is None else x[..., j] for j in range(shape[1]))
        pairs = zip(definition.factors, columns, strict=True)
        return _ByColumn(tuple(conditioner(part, column, shape[:1]) for part, column in pairs))
    if definition.factors is not None:
        stacked = None if x is None else x.swapaxes(1, 2).reshape(-1, shape[0])
        return _ByColumn((conditioner(definition.factors, stacked, shape[:1]),) * shape[1])
    if (lattice := plan(family, x, shape)) is not None:
        return lattice
    raise ValueError(
        f"The samples of {family!r} cannot be drawn given T. That needs one of the built-in "
        f"{', '.join(factory.__name__ for factory in _BUILT_IN)}; or a support of points or whole "
        "numbers on which T lies on a lattice; or a curve or a product of those. If x is a part of "
        "T(x), any family takes an estimator that is affine in x."
    )
