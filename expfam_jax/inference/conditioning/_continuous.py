"""Continuous samples given T. Each law draws all the rows, and keeps those that are read."""

import dataclasses
import math
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax, random
from jaxtyping import Array, Float, PRNGKeyArray

from expfam_jax.core.family import Family
from expfam_jax.families._gamma import rough_shape
from expfam_jax.inference.conditioning._law import Law, Weighted
from expfam_jax.numerics import draws
from expfam_jax.numerics.special.poisson import deviance

_Sample = Float[Array, "n *event"]
_Draw = Any  # `(key, size)` to whole samples and their log-weights

_NEWTON_STEPS = 6
_LEAST_GAP = 5e-4  # of a proposal: below it the direction's law hardly changes, and digits go


def _of_rows(draw: _Draw, rows: Any) -> Law:
    def some(key: PRNGKeyArray, size: int) -> Weighted:
        samples, log_weights = draw(key, size)
        return samples if isinstance(rows, range) else samples[:, np.array(rows)], log_weights

    return Law(some)


def _centred(x: Array, axis: int) -> tuple[Array, Array]:
    """The mean and the deviations. The second pass removes what rounding left of the mean."""
    mean = x.mean(axis, keepdims=True)
    rest = (x - mean).mean(axis, keepdims=True)
    return mean + rest, x - mean - rest


def _length(x: Array, axis: Any) -> Array:
    top = jnp.abs(x).max(axis, keepdims=True)
    return top * jnp.sqrt(((x / jnp.where(top > 0, top, 1)) ** 2).sum(axis, keepdims=True))


def _factors(centred: Float[Array, "*b n k"]) -> tuple[Array, Array]:
    """Orthonormal columns that sum to 0, and a triangle with no negative diagonal entry."""
    ones = jnp.ones_like(centred[..., :1])
    q, r = jnp.linalg.qr(jnp.concatenate([ones, centred], -1))
    sign = jnp.where(jnp.diagonal(r, 0, -2, -1) < 0, -1, 1)[..., 1:]
    return q[..., 1:] * sign[..., None, :], r[..., 1:, 1:] * sign[..., None]


@dataclasses.dataclass(frozen=True)
class Normal:
    """The deviations from the mean are normal noise, scaled to the spread if T holds that."""

    spread: Literal["known", "each", "shared", "matrix"]

    def __call__(self, family: Family, x: _Sample, rows: Any) -> Law:
        mean, deviations = _centred(x, 0)

        def draw(key: PRNGKeyArray, size: int) -> Weighted:
            noise = _centred(random.normal(key, (size, *x.shape), x.dtype), 1)[1]
            if self.spread == "known":
                return mean + jnp.sqrt(family.fixed["variance"]) * noise, 0.0
            if self.spread == "matrix":
                return mean + _factors(noise)[0] @ _factors(deviations)[1], 0.0
            axes = (1,) if self.spread == "each" else tuple(range(1, noise.ndim))
            length = jnp.sqrt((noise**2).sum(axes, keepdims=True))
            unit = noise / jnp.where(length > 0, length, 1)
            return mean + unit * _length(deviations[None], axes), 0.0

        return _of_rows(draw, rows)


def _log_deviations(x: Float[Array, " n"]) -> tuple[Array, Array]:
    """The geometric mean, and the logarithms of the ratios to it."""
    typical = jnp.exp(jnp.log(x).mean())
    near = jnp.abs(x - typical) < typical / 2
    logs = jnp.where(near, jnp.log1p((x - typical) / typical), jnp.log(x) - jnp.log(typical))
    rest, logs = _centred(logs, 0)
    return typical * jnp.exp(rest), logs


def log_normal(family: Family, x: Float[Array, " n"], rows: Any) -> Law:
    typical, logs = _log_deviations(x)
    draw = Normal("each")(family, logs, rows).draw
    return Law(lambda key, size: (typical * jnp.exp(draw(key, size)[0]), 0.0))


def _log_shares(key: PRNGKeyArray, shape: float, size: tuple[int, int], like: Array) -> Array:
    """Of a symmetric Dirichlet distribution."""
    parts = draws.half_integer_gamma(key, shape, size, like) + jnp.finfo(like.dtype).tiny
    return jnp.log(parts / parts.sum(1, keepdims=True))


@dataclasses.dataclass(frozen=True)
class Power:
    """x to this power is gamma of a known shape, so the rows share its total as a Dirichlet."""

    shape: float
    power: float | None  # None for the Weibull, whose fixed number it is

    def __call__(self, family: Family, x: Float[Array, " n"], rows: Any) -> Law:
        power = self.power or family.fixed["shape"]
        unit = x.min() if self.power and self.power < 0 else x.max()
        log_total = jnp.log(((x / jnp.where(unit > 0, unit, 1)) ** power).sum())

        def draw(key: PRNGKeyArray, size: int) -> Weighted:
            shares = _log_shares(key, self.shape, (size, len(x)), x)
            if self.power is None:  # a small shape would overflow the one factor
                return unit * jnp.exp((log_total + shares) / power), 0.0
            # The last factor is computed once for a whole block of samples.
            return unit * (jnp.exp(log_total / power) * jnp.exp(shares / power)), 0.0

        return _of_rows(draw, rows)


def _exponential_statistic(family: Family, x: Float[Array, " n"], rows: Any) -> Any:
    draw = Power(1, 1)(family, jax.vmap(family.definition.T)(x), rows).draw
    return lambda key, size: draw(key, size)[0]


def pareto(family: Family, x: Float[Array, " n"], rows: Any) -> Law:
    logs = _exponential_statistic(family, x, rows)
    return Law(lambda key, size: (family.fixed["scale"] * jnp.exp(logs(key, size)), 0.0))


def laplace(family: Family, x: Float[Array, " n"], rows: Any) -> Law:
    distances = _exponential_statistic(family, x, rows)

    def draw(key: PRNGKeyArray, size: int) -> Weighted:
        first, second = random.split(key)
        signs = random.rademacher(second, (size, len(rows)), x.dtype)
        return family.fixed["loc"] + signs * distances(first, size), 0.0

    return Law(draw)


def inverse_gaussian(family: Family, x: Float[Array, " n"], rows: Any) -> Law:
    """Σ (1/x − 1/x̄) is a sum of n − 1 independent χ², one for each row that is split off.

    If a row takes the share w of the total s of m rows, its part is (1 − m w)² / (s w (1 − w)).
    Of the two roots, each has a chance in proportion to 1 / (1 + (m − 2) w).
    """
    n, (mean, deviations) = len(x), _centred(x, 0)
    excess = ((deviations / mean) * (deviations / x)).sum()  # in units of the mean

    def split_off(total: Array, given: tuple[Array, Array, Array]) -> tuple[Array, Array]:
        m, part, u = given
        c = part * total
        root = c + jnp.sqrt(c) * jnp.sqrt(c + 4 * (m - 1))
        # The odds w / (1 − w), whose two values have the product 1 / (m − 1)².
        small = 2 / (2 * (m - 1) + root)
        odds = jnp.stack([small, 1 / (small * (m - 1) ** 2)])
        chances = (1 + odds) / (1 + (m - 1) * odds)
        chosen = jnp.where(u * chances.sum(0) < chances[0], odds[0], odds[1])
        return total / (1 + chosen), total * chosen / (1 + chosen)

    def draw(key: PRNGKeyArray, size: int) -> Weighted:
        first, second = random.split(key)
        parts = excess * jnp.exp(_log_shares(first, 0.5, (size, n - 1), x)).T
        given = (
            jnp.arange(n, 1, -1, dtype=x.dtype),
            parts,
            random.uniform(second, parts.shape, x.dtype),
        )
        last, others = lax.scan(split_off, jnp.full(size, n, x.dtype), given)
        return mean * jnp.concatenate([others, last[None]]).T, 0.0

    return _of_rows(draw, rows)


def _gap(logs: Float[Array, "*b n"], careful: bool = True) -> Float[Array, "*b"]:
    """log mean exp of logarithms that sum to 0. With care, it does not cancel if they are tiny."""
    excess = jnp.maximum(logs.max(-1, keepdims=True) - 30, 0)  # taken out, lest it overflow
    grown = jnp.expm1(logs - excess)
    rises = grown - logs
    if careful:
        rises = jnp.where(
            jnp.abs(logs) < 0.3, deviance(jnp.ones_like(logs), 1 + grown, -grown), rises
        )
    return excess[..., 0] + jnp.log1p(jnp.where(excess > 0, grown, rises).mean(-1))


def _log_lengths(n: int) -> Float[np.ndarray, " nodes"]:
    """Nodes for the trapezoid rule. Few rows give the integrand a long tail to the left."""
    deviations = np.arange(-32, 16) * 0.4 if n < 20 else np.arange(-12, 11) * 0.6
    return deviations / math.sqrt(max(n - 1, 1))


@dataclasses.dataclass(frozen=True)
class Gamma:
    """x to this power is gamma of unknown shape. T fixes the mean of the logarithms, and `_gap`.

    The centred logarithms of a gamma sample are stretched until they have that gap. Their
    direction then has nearly the right law, and a weight makes up the difference exactly.
    """

    power: int

    def __call__(self, family: Family, x: Float[Array, " n"], rows: Any) -> Law:
        n, (typical, logs) = len(x), _log_deviations(x)
        varies = x.min() < x.max()
        gap = jnp.where(varies, _gap(self.power * logs), 1)
        proposed_gap = jnp.maximum(gap, _LEAST_GAP)
        shape = rough_shape(proposed_gap)

        def gap_and_slope(v: Array) -> tuple[Array, Array]:
            """The slope is in the logarithm of the stretch."""
            found = _gap(v)
            return found, (v * jnp.expm1(v - found[:, None])).mean(1)

        def stretch(_: int, v: Array) -> Array:
            found, slope = gap_and_slope(v)
            return v * ((gap / found) ** (found / slope))[:, None]

        def draw(key: PRNGKeyArray, size: int) -> Weighted:
            noise = _centred(draws.log_gamma(key, shape, (size, n)), 1)[1]
            v = lax.fori_loop(0, _NEWTON_STEPS, stretch, noise)
            # The proposal's density of this direction is an integral over all lengths.
            usual = v * jnp.sqrt(proposed_gap / gap)

            def height(s: Array) -> Array:
                return (n - 1) * s - n * shape * (_gap(usual * jnp.exp(s), False) - proposed_gap)

            heights = lax.map(height, jnp.asarray(_log_lengths(n), x.dtype))
            log_weights = -jnp.log(gap_and_slope(v)[1] / gap) - jax.nn.logsumexp(heights, 0)
            samples = typical * jnp.exp(v / self.power)
            return jnp.where(varies, samples, x), jnp.where(varies, log_weights, 0)

        return _of_rows(draw, rows)
