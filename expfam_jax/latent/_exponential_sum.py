"""Deconvolving the sum of two exponential variables."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, PRNGKeyArray, PyTree

from expfam_jax.core import support
from expfam_jax.core.centring import Frame, Params
from expfam_jax.core.definition import ravel
from expfam_jax.core.factory import fixed_number
from expfam_jax.families import exponential
from expfam_jax.families._product import product
from expfam_jax.latent.conditional import Unframed
from expfam_jax.latent.records import At, Rows, Setting, Start
from expfam_jax.numerics.special.series import polynomial

_SINH = tuple(1 / math.factorial(2 * n + 1) for n in range(9))
_SPLITS = (0.25, 0.05, 0.45, 0.005)  # of the mean, that the faster variable starts with
_SCALES = (0.5, 0.05, 1.0, 0.005)  # the same, for the one whose rate is unknown


def _log_density(first: Array, second: Array, x: Array) -> Array:
    """With the rates' difference in sinh(u) / u, which is smooth where they meet."""
    u = (first - second) * x / 2
    near = jnp.abs(u) < 1
    size, slower = jnp.where(near, 1, jnp.abs(u)), jnp.where(u > 0, second, first)
    close = jnp.log(polynomial(_SINH, jnp.where(near, u, 0) ** 2)) - (first + second) * x / 2
    apart = jnp.log1p(-jnp.exp(-2 * size)) - jnp.log(2 * size) - slower * x
    return jnp.log(first * x) + jnp.log(second) + jnp.where(near, close, apart)


def _tied(rates: Float[Array, "2"]) -> Bool[Array, ""]:
    return jnp.abs(rates[0] / rates[1] - 1) < (1e-4 if rates.dtype.itemsize == 8 else 1e-2)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, repr=False)
class ExponentialSum(Unframed):
    rate2: Any = None

    restarts = len(_SPLITS)
    draws_observed = True

    def __repr__(self) -> str:
        return "exponential_sum()" if self.rate2 is None else f"exponential_sum(rate2={self.rate2})"

    @property
    def event_ndim(self) -> int:
        return 0

    def for_rows(self, event: tuple[int, ...]) -> "ExponentialSum":
        return self

    @property
    def requirement(self) -> str:
        return "a positive number"

    @property
    def ranges(self) -> dict[str, str]:
        return {"rate1": "positive", "rate2": "positive"}

    def is_possible(self, x: Array) -> Bool[Array, ""]:
        return (x > 0) & (x < jnp.inf)

    def _rates(self, eta: PyTree) -> Float[Array, "2"]:
        return -ravel(eta) if self.rate2 is None else jnp.append(-ravel(eta), self.rate2)

    def log_prob(self, eta: PyTree, frame: Frame, x: Array) -> Float[Array, ""]:
        first, second = self._rates(eta)
        return _log_density(first, second, x)

    def start(self, setting: Setting, rows: Rows, key: PRNGKeyArray, index: Array) -> Start:
        mean = jnp.average(rows.x, weights=rows.weight)  # these may be a sample of the rows
        shares = jnp.asarray(_SPLITS if self.rate2 is None else _SCALES, mean.dtype)
        share = shares[index % len(shares)] / (1 + index // len(shares))
        means = mean * jnp.stack([share, 1 - share])[: self.layout.size]
        return -1 / means, setting.frame.shift[None]

    def predictions(self, at: At, rows: Rows) -> Float[Array, "n 2"]:
        """The expected two parts of each sum."""
        first = jax.tree.leaves(self.posteriors(at, rows))[0]
        return jnp.stack([first, rows.x - first], axis=1)

    def draw(self, at: At, key: PRNGKeyArray, n: int) -> tuple[Array, Array]:
        parts = jax.random.exponential(key, (n, 2), at.members.dtype) / self._rates(at.members)
        return parts.sum(1), parts

    def shapes(self, named: Params) -> Params:
        return {f"rate{k + 1}": shape for k, shape in enumerate(named.values())}

    def split(self, params: Params) -> tuple[Params, Array]:
        if self.rate2 is not None:
            return super().split({"rate": params["rate1"]})
        return super().split({"rate_0": params["rate1"], "rate_1": params["rate2"]})

    def join(self, named: Params, probabilities: Array) -> Params:
        return self.shapes(super().join(named, probabilities))

    def tidied(self, at: At, order: Array) -> At:
        if self.rate2 is not None:
            return at
        eta = jnp.sort(at.members)
        return at._replace(members=jnp.where(_tied(eta[0]), 2 / (1 / eta).sum(), eta))

    def without_errors(self, params: Params) -> Bool[Array, ""]:
        return jnp.asarray(False) if self.rate2 is not None else _tied(ravel(params))


def exponential_sum(rate2: ArrayLike | None = None) -> ExponentialSum:
    """Each row is the sum of two independent exponential variables.

    The parameters are `rate1` ≥ `rate2`; or `rate1` alone, of any size, if `rate2` is given.
    """
    if rate2 is None:
        return ExponentialSum(product(exponential(), exponential()), event=(2,))
    return ExponentialSum(exponential(), fixed_number("rate2", rate2, support.interval(0)))
