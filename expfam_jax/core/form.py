"""A family as regression sees it: one parameter, the mean, and perhaps a dispersion."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float

_Rows = Float[Array, "*rows"]


class Mean(NamedTuple):
    """A mean μ in three forms, each of which a link can give without cancelling."""

    value: _Rows
    log: _Rows
    log_complement: _Rows  # log(1 − μ)

    @classmethod
    def of(cls, value: _Rows) -> "Mean":
        return cls(value, jnp.log(value), jnp.log1p(-value))


class MeanForm(NamedTuple):
    """The density exp(saturated(y, φ) − half_deviance(y, μ) / φ), whose variance is φ V(μ).

    `glm` derives this from A where T is one number. A family gives it to name a dispersion φ or a
    default link, or to gain speed and digits. Each function works entry by entry.

    Attributes:
        link: the name of the default link.
        deviation: a `Mean` to √V(μ).
        half_deviance: `(y, Mean)` to half the unit deviance.
        saturated: `(y, φ)` to the log-density at y when the mean is y.
        loss: `half_deviance` plus any function of y, where that is cheaper.
        sampler: `(key, μ, φ)` to a row for each mean, for `bootstrap`. A share's φ is 1 / trials,
            and its row the number of successes.
        canonical: the name of the link under which the predictor is a multiple of η.
        dispersion: φ, if it is known.
        low, high: the ends of the mean's range.
        trials: for a share of successes, how many trials a row holds.
    """

    link: str
    deviation: Callable[[Mean], _Rows]
    half_deviance: Callable[[_Rows, Mean], _Rows]
    saturated: Callable[[_Rows, _Rows], _Rows]
    loss: Callable[[_Rows, Mean], _Rows] | None = None
    sampler: Any = None
    canonical: str | None = None
    dispersion: Any = None
    low: float = 0.0
    high: float = math.inf
    trials: Any = None


class Categories(NamedTuple):
    """What stands in the place of a `MeanForm` for draws from k categories."""

    k: int


def weigh(y: _Rows, log: _Rows) -> _Rows:
    """y · log, in which 0 · ∞ is 0."""
    return y * jnp.where((y == 0) & jnp.isinf(log), 0, log)
