"""Deciding whether one fit has a maximum, by the simplex method.

The directions along which no row's likelihood falls form a cone. The maximum exists exactly if
that is the origin alone. Otherwise each row that some direction of the cone improves is fitted
perfectly in the limit, and the other rows have a maximum of their own.

Vectors are the rows of a square table. Each belongs to one constraint of the simplex basis, or to
a coordinate that stands in for one, and is orthogonal to the rest of the basis.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from expfam_jax.numerics.linalg import add_along
from expfam_jax.numerics.loops import anywhere
from expfam_jax.regression.block import Fit

UNDETERMINED = 2  # in the place of a sign

_Direction = Float[Array, " d"]
_Table = Float[Array, "d d"]
_Mask = Bool[Array, " m"]


class _Constraints(NamedTuple):
    """m linear functions of a direction, each of about unit length."""

    values: Callable[[_Direction], Float[Array, " m"]]
    row: Callable[[Int[Array, ""]], _Direction]
    tolerance: Float[Array, ""]


def _lengths(vectors: Float[Array, "... d"]) -> Float[Array, "..."]:
    return jnp.sqrt(add_along(vectors**2, -1))


def _unit_rows(matrix: Float[Array, "m d"]) -> Float[Array, "m d"]:
    largest = jnp.abs(matrix).max(-1, keepdims=True)
    matrix = matrix / jnp.where(largest > 0, largest, 1)
    return matrix / jnp.maximum(_lengths(matrix), 1)[:, None]


def _largest(values: Float[Array, " m"]) -> tuple[Float[Array, ""], Int[Array, ""]]:
    """One of the largest finite values, to all but their last bits, and its place.

    The place is carried in those bits, since one plain reduction is much faster than `argmax`.
    """
    if values.dtype.itemsize == 4 or len(values) > 2**20:
        return values.max(), values.argmax().astype(jnp.int32)
    low = 2 ** len(values).bit_length() - 1
    bits = lax.bitcast_convert_type(values + 1e-300, jnp.int64) & ~low | jnp.arange(len(values))
    top = lax.bitcast_convert_type(bits, values.dtype).max()
    place = (lax.bitcast_convert_type(top, jnp.int64) & low).astype(jnp.int32)
    return values[place], place


def _exchange(vectors: _Table, slot: Array | int, products: _Direction) -> _Table:
    """Put a constraint in a slot of the basis, given its product with each vector."""
    new = vectors[slot] / products[slot]
    return (vectors - products[:, None] * new).at[slot].set(new)


def _eliminate(constraints: _Constraints, among: _Mask, vectors: _Table) -> _Table:
    """A basis, in echelon form, of the directions in their span on which `among` all vanish."""
    slots = jnp.arange(len(vectors))

    def step(slot: int, vectors: _Table) -> _Table:
        def pivot() -> _Table:
            size, index = _largest(among * jnp.abs(constraints.values(vectors[slot])))
            products = jnp.where(slots >= slot, vectors @ constraints.row(index), 0)
            rest = jnp.where((slots == slot)[:, None], 0, _exchange(vectors, slot, products))
            return jnp.where(size > constraints.tolerance * _lengths(vectors[slot]), rest, vectors)

        return lax.cond(anywhere(needed & (vectors[slot] != 0)), pivot, lambda: vectors)

    needed = among.any()
    return lax.fori_loop(0, len(vectors), step, vectors)


class _Simplex(NamedTuple):
    steps: Int[Array, ""]
    going: Bool[Array, ""]
    vectors: _Table
    levels: _Direction  # the multiple of each member of the basis in the sum that gives −gain
    standing: Bool[Array, " d"]  # the slots that a coordinate still stands in

    @property
    def ray(self) -> _Direction:
        return -add_along(self.standing[:, None] * self.vectors, 0)

    @property
    def length(self) -> Float[Array, ""]:
        """Of the ray, magnified as its rounding is where the basis is all but dependent."""
        lengths = _lengths(self.vectors)
        magnified = 1 + add_along(~self.standing * lengths, 0) / 32
        return add_along(self.standing * lengths, 0) * magnified


def _seek(
    constraints: _Constraints, among: _Mask, vectors: _Table, gain: _Direction, going: Array
) -> _Simplex:
    """End at a ray on which `among` are ≥ 0, and which has a positive gain if any such ray has."""
    d, tolerance = len(vectors), constraints.tolerance
    levels, standing = -vectors @ gain, (vectors != 0).any(1)
    # Uneven traces break the ties that could send the method round in a cycle.
    traces = jnp.asarray(1 + np.arange(d) * 0.618034 % 1, gain.dtype) * _lengths(vectors)
    traces *= 4 * jnp.finfo(gain.dtype).eps * _lengths(gain)
    vectors = jnp.where(levels[:, None] < 0, -vectors, vectors)

    def pivot(state: _Simplex) -> _Simplex:
        violation, index = _largest(-(among * constraints.values(state.ray)))
        products = add_along(state.vectors * constraints.row(index), 1)
        usable = products > tolerance / 2 * _lengths(state.vectors)
        ratios = jnp.where(usable, state.levels / products, jnp.inf)
        slot = ratios.argmin()
        least = -ratios[slot]
        going = state.going & (violation > tolerance * state.length) & usable.any()
        levels = jnp.maximum(state.levels + least * products, 0).at[slot].set(-least)
        new = _exchange(state.vectors, slot, products), levels, state.standing.at[slot].set(False)
        old = state.vectors, state.levels, state.standing
        return _Simplex(
            state.steps + 1, going, *(jnp.where(going, *a) for a in zip(new, old, strict=True))
        )

    first = _Simplex(
        jnp.int32(0), going & standing.any(), vectors, jnp.abs(levels) + traces, standing
    )
    return lax.while_loop(lambda s: anywhere(s.going) & (s.steps < 50 * d + 100), pivot, first)


def _escaping(
    constraints: _Constraints, open_rows: _Mask, vectors: _Table, active: Array
) -> tuple[_Mask, Bool[Array, ""]]:
    """The constraints that some direction of the cone makes positive, and whether that is sure."""

    def widen(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        # A large multiple of the earlier rays mends whatever a later one does to their rows.
        left, going, sure = state
        [gain] = jax.linear_transpose(constraints.values, vectors[0])(left.astype(vectors.dtype))
        found = _seek(constraints, left, vectors, gain, going)
        freed = (
            going
            & left
            & (constraints.values(found.ray) > 4 * constraints.tolerance * found.length)
        )
        left &= ~freed
        return left, freed.any() & left.any() & ~found.going, sure & ~found.going

    first = open_rows, active & open_rows.any(), jnp.asarray(True)
    left, _, sure = lax.while_loop(lambda state: anywhere(state[1]), widen, first)
    return open_rows & ~left, sure


def _signs(
    constraints: _Constraints, escaped: _Mask, span: _Table, functions: Float[Array, "r d"]
) -> tuple[Int[Array, " r"], Bool[Array, ""]]:
    """The sign of the infinity that each linear function goes to; 0 if it stays finite."""
    tolerance, functions = 4 * constraints.tolerance, _unit_rows(functions)
    moves = (jnp.abs(functions @ span.T) > tolerance * _lengths(span)).any(1)
    gains = jnp.concatenate([functions, -functions])

    def settle(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        pending, possible, sure = state
        _, index = _largest(pending.astype(gains.dtype))
        found = _seek(constraints, escaped, span, gains[index], pending.any())
        # One search answers for every function that its ray, or else its basis, speaks of.
        shown = pending & (gains @ found.ray > tolerance * found.length)
        levels, slack = -gains @ found.vectors.T, tolerance * _lengths(found.vectors)
        refuted = ((levels >= -slack) & (~found.standing | (levels <= slack))).all(1)
        refuted = pending & refuted.at[index].set(True) & ~shown
        implied = jnp.roll(refuted, len(functions))
        return (
            pending & ~(shown | refuted | implied),
            possible | shown | implied,
            sure & ~found.going,
        )

    first = jnp.tile(moves, 2), jnp.zeros(len(gains), bool), jnp.asarray(True)
    _, possible, sure = lax.while_loop(lambda state: anywhere(state[0]), settle, first)
    rises, falls = possible.reshape(2, -1)
    sign = jnp.where(rises == falls, UNDETERMINED, jnp.where(rises, 1, -1))
    return (sign * moves).astype(jnp.int8), sure


@jax.jit
def signs_in_cone(rows: Float[Array, "m d"], functions: Float[Array, "r d"]) -> Int[Array, " r"]:
    """`_signs` for unit rows that some direction makes all positive. Rows of zeros are padding."""
    tolerance = jnp.finfo(rows.dtype).eps ** 0.7
    constraints = _Constraints(lambda direction: rows @ direction, lambda i: rows[i], tolerance)
    span = jnp.eye(rows.shape[1], dtype=rows.dtype)
    signs, sure = _signs(constraints, rows.any(1), span, functions)
    return jnp.where(sure, signs, UNDETERMINED)


class Separation(NamedTuple):
    limit: Int[Array, "outcomes n"]  # the sign of each logit that goes to infinity
    free: Bool[Array, " d"]  # coordinates that the other rows identify, once the rest are held
    signs: Int[Array, " r"]
    decided: Bool[Array, ""]
    # In the column of each held coordinate, a direction that the other rows do not feel. It is
    # scaled so that its product with such a row is under 1.
    span: _Table


def separate(
    fit: Fit,
    free: Bool[Array, " d"],
    growth: Float[Array, ""],
    functions: Float[Array, "r d"],
    active: Bool[Array, ""],
) -> Separation:
    """The cone of a fit whose design is in an orthonormal basis, which has this `growth`."""
    model, t, dtype = fit.model, fit.rows.t, growth.dtype
    rows, sides = fit.rows.replace(x=_unit_rows(fit.rows.x)), model.sides(t, fit.centre)
    if rows.limit is not None:  # these rows are known to be one-sided
        sides = jnp.where(rows.limit != 0, rows.limit, sides)
    # The data's own rounding, as the basis magnifies it, cannot be told from a tie.
    tolerance = jnp.finfo(dtype).eps * ((256 if dtype.itemsize == 8 else 16) + 4 * growth)

    def row(index: Array) -> _Direction:
        outcome, i = jnp.divmod(index, t.shape[1])
        units = jnp.eye(model.predictors, dtype=dtype)[..., None]
        contrast = jax.vmap(lambda z: model.margins(z, t[:, i, None], sides[:, i, None]))(units)
        return jnp.outer(contrast[:, outcome, 0], rows.x[i]).ravel()

    constraints = _Constraints(
        lambda direction: model.margins(rows.predict(direction), t, sides).ravel(), row, tolerance
    )
    vectors = jnp.diag(free.astype(dtype))
    if fit.ridge is not None:
        held = jnp.kron(jnp.eye(model.predictors, dtype=dtype), _unit_rows(fit.ridge))
        penalty = _Constraints(lambda direction: held @ direction, lambda i: held[i], tolerance)
        vectors = _eliminate(penalty, (held != 0).any(1), vectors)
    kept = rows.kept & active
    vectors = _eliminate(constraints, (kept & (sides == 0)).ravel(), vectors)
    open_rows = (kept & (sides != 0)).ravel()
    escaped, sure = _escaping(constraints, open_rows, vectors, active)
    span = _eliminate(constraints, open_rows & ~escaped, vectors * escaped.any())
    held = (span != 0).any(1)
    signs, also_sure = _signs(constraints, escaped, span, functions)
    limit = sides * (escaped & held.any()).reshape(sides.shape)
    rounding = jnp.maximum(4 * tolerance * len(span) ** 0.5, 1e-10) * jnp.where(
        held, _lengths(span), 1
    )
    return Separation(limit, free & ~held, signs, sure & also_sure, span.T / rounding)
