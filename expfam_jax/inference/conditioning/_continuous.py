"""Continuous samples given T."""

import dataclasses
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax, random
from jaxtyping import Array, Float, PRNGKeyArray

from expfam_jax.core.family import Family
from expfam_jax.families._gamma import rough_shape
from expfam_jax.inference.conditioning._law import Given, Law, Weighted
from expfam_jax.numerics import draws
from expfam_jax.numerics.special.poisson import deviance

_NEWTON_STEPS = 6
_LEAST_GAP = 5e-4  # of a proposal: below it the direction's law hardly changes, and digits go


def _centred(x: Array, given: Given) -> tuple[Array, Array]:
    """The mean and the deviations. The second pass removes what rounding left of the mean."""
    mean = given.total(x) / given.size
    rest = given.total(x - mean) / given.size
    return mean + rest, given.masked(x - mean - rest)


def _chi_squared(key: PRNGKeyArray, df: Array, shape: tuple[int, ...]) -> Array:
    """0 where there are no degrees of freedom."""
    return jnp.where(df > 0, draws.chi_squared(key, jnp.maximum(df, 1), shape), 0)


def _length(x: Array, axis: Any) -> Array:
    top = jnp.abs(x).max(axis, keepdims=True)
    return top * jnp.sqrt(((x / jnp.where(top > 0, top, 1)) ** 2).sum(axis, keepdims=True))


def _factors(centred: Float[Array, "*b n k"], ones: Float[Array, " n"]) -> tuple[Array, Array]:
    """Orthonormal columns at right angles to `ones`, and a triangle with no negative diagonal."""
    first = jnp.broadcast_to(ones[:, None], (*centred.shape[:-1], 1))
    q, r = jnp.linalg.qr(jnp.concatenate([first, centred], -1))
    sign = jnp.where(jnp.diagonal(r, 0, -2, -1) < 0, -1, 1)[..., 1:]
    return q[..., 1:] * sign[..., None, :], r[..., 1:, 1:] * sign[..., None]


@dataclasses.dataclass(frozen=True)
class Normal:
    """The deviations from the mean are normal noise, scaled to the spread if T holds that."""

    spread: Literal["known", "each", "shared", "matrix"]

    def _noise(self, key: PRNGKeyArray, size: int, given: Given) -> tuple[Array, Array]:
        """Centred noise, and a row of ones, in a basis that starts with the rows that are wanted.

        The others come down to their mean and a root of their scatter, as in Bartlett's factors.
        """
        x, read, (first, second) = given.x, len(given.rows), random.split(key)
        roots = x.shape[1] if self.spread == "matrix" else 1
        ones = jnp.ones(read if given.is_whole else read + 1 + roots, x.dtype)
        noise = random.normal(first, (size, len(ones), *x.shape[1:]), x.dtype)
        if not given.is_whole:
            others, root = given.size - read, noise[:, read + 1 :]
            df = others - 1 - jnp.arange(roots, dtype=x.dtype)
            if self.spread == "matrix":
                diagonal = jnp.sqrt(_chi_squared(second, df, (size, roots)))[..., None]
                root = jnp.triu(root, 1) * (df > 0)[:, None] + diagonal * np.eye(roots, dtype=bool)
            else:
                root = jnp.sqrt(_chi_squared(second, df[0], root.shape))
            noise = noise.at[:, read + 1 :].set(root)
            ones = ones.at[read].set(jnp.sqrt(others)).at[read + 1 :].set(0)
        along = jnp.expand_dims(ones, range(1, x.ndim))
        for _ in range(2):
            noise -= along * (along * noise).sum(1, keepdims=True) / given.size
        return noise, ones

    def __call__(self, family: Family, given: Given) -> Law:
        (mean, deviations), read = _centred(given.x, given), len(given.rows)

        def draw(key: PRNGKeyArray, size: int) -> Weighted:
            noise, ones = self._noise(key, size, given)
            if self.spread == "known":
                return mean + jnp.sqrt(family.fixed["variance"]) * noise[:, :read], 0.0
            if self.spread == "matrix":
                triangle = _factors(deviations, given.real.astype(ones.dtype))[1]
                return mean + _factors(noise, ones)[0][:, :read, : len(triangle)] @ triangle, 0.0
            axes = (1,) if self.spread == "each" else tuple(range(1, noise.ndim))
            length = jnp.sqrt((noise**2).sum(axes, keepdims=True))
            unit = noise[:, :read] / jnp.where(length > 0, length, 1)
            return mean + unit * _length(deviations[None], axes), 0.0

        return Law(draw)


def _log_deviations(given: Given) -> tuple[Array, Array]:
    """The geometric mean, and the logarithms of the ratios to it."""
    x = given.x
    typical = jnp.exp(given.total(jnp.log(x)) / given.size)
    near = jnp.abs(x - typical) < typical / 2
    logs = jnp.where(near, jnp.log1p((x - typical) / typical), jnp.log(x) - jnp.log(typical))
    rest, logs = _centred(logs, given)
    return typical * jnp.exp(rest), logs


def log_normal(family: Family, given: Given) -> Law:
    typical, logs = _log_deviations(given)
    draw = Normal("each")(family, given._replace(x=logs)).draw
    return Law(lambda key, size: (typical * jnp.exp(draw(key, size)[0]), 0.0))


def _log_shares(
    key: PRNGKeyArray, shape: float, size: tuple[int, int], others: Array | None, like: Array
) -> Float[Array, "parts size"]:
    """Of a symmetric Dirichlet distribution, which may have `others` that are not wanted."""
    first, second = random.split(key)
    parts = draws.half_integer_gamma(first, shape, size, like) + jnp.finfo(like.dtype).tiny
    rest = 0 if others is None else _chi_squared(second, 2 * shape * others, size[1:]) / 2
    return jnp.log(parts / (parts.sum(0) + rest))


@dataclasses.dataclass(frozen=True)
class Power:
    """x to this power is gamma of a known shape, so the rows share its total as a Dirichlet."""

    shape: float
    power: float | None  # None for the Weibull, whose fixed number it is

    def __call__(self, family: Family, given: Given) -> Law:
        x, read, power = given.x, len(given.rows), self.power or family.fixed["shape"]
        unit = x.min() if self.power and self.power < 0 else x.max()
        log_total = jnp.log(given.total((x / jnp.where(unit > 0, unit, 1)) ** power))
        others = None if given.is_whole else given.size - read

        def draw(key: PRNGKeyArray, size: int) -> Weighted:
            shares = _log_shares(key, self.shape, (read, size), others, x).T
            if self.power is None:  # a small shape would overflow the one factor
                return unit * jnp.exp((log_total + shares) / power), 0.0
            # The last factor is computed once for a whole block of samples.
            return unit * jnp.exp(log_total / power) * jnp.exp(shares / power), 0.0

        return Law(draw)


def _exponential_statistic(family: Family, given: Given) -> Any:
    draw = Power(1, 1)(family, given._replace(x=jax.vmap(family.definition.T)(given.x))).draw
    return lambda key, size: draw(key, size)[0]


def pareto(family: Family, given: Given) -> Law:
    logs = _exponential_statistic(family, given)
    return Law(lambda key, size: (family.fixed["scale"] * jnp.exp(logs(key, size)), 0.0))


def laplace(family: Family, given: Given) -> Law:
    distances = _exponential_statistic(family, given)

    def draw(key: PRNGKeyArray, size: int) -> Weighted:
        first, second = random.split(key)
        signs = random.rademacher(second, (size, len(given.rows)), given.x.dtype)
        return family.fixed["loc"] + signs * distances(first, size), 0.0

    return Law(draw)


def inverse_gaussian(family: Family, given: Given) -> Law:
    """Σ (1/x − 1/x̄) is a sum of n − 1 independent χ², one for each row that is split off.

    If a row takes the share w of the total s of m rows, its part is (1 − m w)² / (s w (1 − w)).
    Of the two roots, each has a chance in proportion to 1 / (1 + (m − 2) w).
    """
    x, n, read = given.x, given.size, len(given.rows)
    (mean, deviations), free = _centred(x, given), min(read, len(x) - 1)
    excess = ((deviations / mean) * (deviations / x)).sum()  # in units of the mean

    def split_off(total: Array, row: tuple[Array, Array, Array]) -> tuple[Array, Array]:
        m, part, u = row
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
        unwanted = None if given.is_whole else n - 1 - free
        parts = excess * jnp.exp(_log_shares(first, 0.5, (free, size), unwanted, x))
        u = random.uniform(second, parts.shape, x.dtype)
        by_row = n - jnp.arange(free, dtype=x.dtype), parts, u
        last, others = lax.scan(split_off, jnp.full(size, n), by_row)
        return mean * jnp.concatenate([others, last[None]])[:read].T, 0.0

    return Law(draw)


def _gap(logs: Float[Array, "length *b"], given: Given, careful: bool = True) -> Float[Array, "*b"]:
    """log mean exp of logarithms that sum to 0. With care, it does not cancel if they are tiny."""
    excess = jnp.maximum(logs.max(0) - 30, 0)  # taken out, lest it overflow
    grown = jnp.expm1(logs - excess)
    rises = grown - logs
    if careful:
        rises = jnp.where(
            jnp.abs(logs) < 0.3, deviance(jnp.ones_like(logs), 1 + grown, -grown), rises
        )
    return excess + jnp.log1p(given.total(jnp.where(excess > 0, grown, rises)) / given.size)


def _log_lengths(given: Given) -> Float[Array, " nodes"]:
    """Nodes for the trapezoid rule. Few rows give the integrand a long tail to the left."""
    few = len(given.x) < (20 if given.is_whole else 40)  # half of a padded sample may be real
    deviations = np.arange(-32, 16) * 0.4 if few else np.arange(-12, 11) * 0.6
    return jnp.asarray(deviations, given.x.dtype) * lax.rsqrt(jnp.maximum(given.size - 1, 1))


@dataclasses.dataclass(frozen=True)
class Gamma:
    """x to this power is gamma of unknown shape. T fixes the mean of the logarithms, and `_gap`.

    The centred logarithms of a gamma sample are stretched until they have that gap. Their
    direction then has nearly the right law, and a weight makes up the difference exactly.
    """

    power: int

    def __call__(self, family: Family, given: Given) -> Law:
        x, n, read = given.x, given.size, len(given.rows)
        (typical, logs), varies = _log_deviations(given), x.min() < x.max()
        gap = jnp.where(varies, _gap(self.power * logs, given), 1)
        proposed_gap = jnp.maximum(gap, _LEAST_GAP)
        shape = rough_shape(proposed_gap)

        def gap_and_slope(v: Array) -> tuple[Array, Array]:
            """The slope is in the logarithm of the stretch."""
            found = _gap(v, given)
            return found, (v * jnp.expm1(v - found)).sum(0) / n

        def stretch(_: int, v: Array) -> Array:
            found, slope = gap_and_slope(v)
            return v * (gap / found) ** (found / slope)

        def draw(key: PRNGKeyArray, size: int) -> Weighted:
            noise = _centred(draws.log_gamma(key, shape, (len(x), size)), given)[1]
            v = lax.fori_loop(0, _NEWTON_STEPS, stretch, noise)
            # The proposal's density of this direction is an integral over all lengths.
            usual = v * jnp.sqrt(proposed_gap / gap)

            def height(s: Array) -> Array:
                rise = _gap(usual * jnp.exp(s), given, careful=False) - proposed_gap
                return (n - 1) * s - n * shape * rise

            heights = lax.map(height, _log_lengths(given))
            log_weights = -jnp.log(gap_and_slope(v)[1] / gap) - jax.nn.logsumexp(heights, 0)
            samples = typical * jnp.exp(v[:read].T / self.power)
            return jnp.where(varies, samples, x[0]), jnp.where(varies, log_weights, 0)

        return Law(draw)
