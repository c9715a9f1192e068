"""The distribution of some rows of a sample given its T, and means over it."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax, random
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, PyTree

from expfam_jax.numerics.loops import anywhere

MOST_OUTCOMES = 2**18  # summing more would take longer than sampling does
MOST_LISTED_ROWS = 1024  # outcomes are counted in int32, times the number of rows
_MOST_EXTRA = 8  # uneven weights may call for this many times the draws

Rows = Float[Array, "size rows *event"]
Weighted = tuple[Rows, Float[Array, "#size"] | float]  # with the logarithms of their weights


class Law(NamedTuple):
    """Weights need not be normalised, and are all alike for an exact sampler."""

    draw: Callable[[PRNGKeyArray, int], Weighted]
    count: Int[Array, ""] | None = None  # type: ignore[assignment]  # of outcomes, if it is small
    outcomes: Callable[[Int[Array, " size"]], Weighted] | None = None  # by number, from 0


class Given(NamedTuple):
    """One sample, and how many of its rows are wanted. The laws are alike for any such rows.

    If those are few, copies of the first row may follow the real ones, so that samples of many
    lengths share their compiled code.
    """

    x: Float[Array, "length *event"]
    n: Int[Array, ""] | int  # the real rows; a plain number if all of them are wanted
    rows: range | tuple[int, ...]

    @property
    def is_whole(self) -> bool:
        return isinstance(self.n, int)

    @property
    def real(self) -> Bool[Array, " length"]:
        return jnp.arange(len(self.x)) < self.n

    @property
    def size(self) -> Float[Array, ""]:
        return jnp.asarray(self.n, self.x.dtype)

    def masked(self, by_row: Array, fill: float = 0) -> Array:
        real = jnp.expand_dims(self.real, range(1, by_row.ndim))
        return by_row if self.is_whole else jnp.where(real, by_row, fill)

    def total(self, by_row: Array) -> Array:
        return self.masked(by_row).sum(0)


Conditioner = Callable[[Any, Given], Law]  # of a family; it is hashable


class _Sums(NamedTuple):
    """Of weights w, measured from the largest, and of values v."""

    top: Float[Array, ""]
    linear: tuple[Array, PyTree]  # Σw, Σwv
    square: tuple[Array, PyTree, PyTree]  # Σw², Σw²v, Σw²|v|²

    @classmethod
    def of(cls, values: PyTree, log_weights: Float[Array, " size"]) -> "_Sums":
        top = jnp.maximum(log_weights.max(), jnp.finfo(log_weights.dtype).min)
        weights = jnp.exp(log_weights - top)

        def total(w: Array, power: Callable[[Array], Array] = lambda v: v) -> PyTree:
            # An impossible outcome may have any value.
            return jax.tree.map(lambda v: jnp.where(w > 0, w * power(v).T, 0).sum(-1).T, values)

        squares = weights**2
        spread = total(squares, lambda v: jnp.abs(v) ** 2)
        return cls(top, (weights.sum(), total(weights)), (squares.sum(), total(squares), spread))

    def merge(self, other: "_Sums") -> "_Sums":
        top = jnp.maximum(self.top, other.top)
        a, b = jnp.exp(self.top - top), jnp.exp(other.top - top)
        linear = jax.tree.map(lambda p, q: a * p + b * q, self.linear, other.linear)
        square = jax.tree.map(lambda p, q: a * a * p + b * b * q, self.square, other.square)
        return _Sums(top, linear, square)

    @property
    def mean(self) -> PyTree:
        return jax.tree.map(lambda total: total / self.linear[0], self.linear[1])


def _add_up(
    chunk: Callable[[Array], tuple[PyTree, Array]],
    wanted: Callable[[Array, _Sums], Array],
    shifted: bool,
) -> tuple[PyTree, _Sums]:
    """The sums over chunks 0, 1, … while they are `wanted`, about the first value if `shifted`."""
    chunk = jax.jit(chunk)  # traced once
    values, log_weights = jax.tree.map(jnp.zeros_like, jax.eval_shape(chunk, jnp.int32(0)))

    def step(state: tuple[Array, PyTree, _Sums]) -> tuple[Array, PyTree, _Sums]:
        turn, origin, sums = state
        values, log_weights = chunk(turn)
        if shifted:
            origin = jax.tree.map(
                lambda o, v: jnp.where((turn == 0) & jnp.isfinite(v[0]), v[0], o), origin, values
            )
            values = jax.tree.map(jnp.subtract, values, origin)
        log_weights = jnp.where(wanted(turn, sums), log_weights, -jnp.inf)
        return turn + 1, origin, sums.merge(_Sums.of(values, log_weights))

    origin, nothing = jax.tree.map(lambda v: v[0], values), _Sums.of(values, log_weights - jnp.inf)
    # A batch counts its turns together, so that its samples share their random numbers' cost.
    first = jnp.int32(0), origin, nothing
    return lax.while_loop(lambda s: anywhere(wanted(s[0], s[2])), step, first)[1:]


def by_summing(law: Law, estimate: Callable[[Rows], PyTree], count: Array, size: int) -> PyTree:
    """The mean over the first `count` outcomes, `size` at a time."""

    def chunk(turn: Array) -> tuple[PyTree, Array]:
        assert law.outcomes is not None
        number = turn * size + jnp.arange(size, dtype=jnp.int32)
        rows, log_weights = law.outcomes(jnp.where(number < count, number, 0))
        return estimate(rows), jnp.where(number < count, log_weights, -jnp.inf).astype(rows.dtype)

    return _add_up(chunk, lambda turn, _: turn * size < count, shifted=False)[1].mean


def by_sampling(
    law: Law, estimate: Callable[[Rows], PyTree], key: PRNGKeyArray, draws: Array, size: int
) -> tuple[PyTree, PyTree]:
    """The mean of as many draws as are worth `draws` of equal weight, and its standard error."""

    def chunk(turn: Array) -> tuple[PyTree, Array]:
        rows, log_weights = law.draw(random.fold_in(key, turn), size)
        return estimate(rows), jnp.zeros(size, rows.dtype) + log_weights

    def wanted(turn: Array, sums: _Sums) -> Array:
        short = (turn == 0) | (sums.linear[0] ** 2 < draws * sums.square[0])
        return short & (turn * size < _MOST_EXTRA * draws)

    origin, sums = _add_up(chunk, wanted, shifted=True)
    total, (squares, *moments) = sums.linear[0], sums.square

    def error(origin: Array, mean: Array, first: Array, second: Array) -> Array:
        spread = second - 2 * jnp.real(jnp.conj(mean) * first) + squares * jnp.abs(mean) ** 2
        # An indicator that never changed may be of a rare event: one more draw could differ.
        unseen = (second == 0) & ((origin == 0) | (origin == 1))
        return jnp.where(unseen, 1, jnp.sqrt(jnp.maximum(spread, 0))) / total

    return jax.tree.map(jnp.add, origin, sums.mean), jax.tree.map(
        error, origin, sums.mean, *moments
    )
