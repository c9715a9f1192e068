"""The k members of a family at some rows: their log-densities, and weighted sums of T."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from expfam_jax.core.blocks import fold
from expfam_jax.core.centring import Frame
from expfam_jax.core.definition import Definition, ravel
from expfam_jax.latent.records import At, Model
from expfam_jax.numerics import backend
from expfam_jax.numerics.backend import unfused
from expfam_jax.numerics.linalg import add_along, long_product
from expfam_jax.numerics.loops import anywhere

_ByMember = Float[Array, "k n"]

_ENTRYWISE = 3  # the longest statistic for which a matrix product does not pay
_HELD = 2**16  # numbers in a chunk's statistics


def natural(model: Model, point: Float[Array, " d"], frame: Frame) -> tuple[Array, Array]:
    """One member's flattened η in its frame, and A there."""
    definition = model.family.definition.within(frame)
    eta = definition.eta(model.layout.unravel(point))
    return ravel(eta), definition.A(eta)


def mean(model: Model, eta: Float[Array, " statistics"], frame: Frame) -> Array:
    """The flattened mean of T in the frame."""
    full = model.family.definition.within(frame).full
    return jax.grad(lambda flat: full.A(model.statistic.unravel(flat)))(eta)


def naturals(model: Model, at: At) -> tuple[Float[Array, "k statistics"], Float[Array, " k"]]:
    return jax.vmap(lambda *one: natural(model, *one))(at.members, at.frames)


def can_move(model: Model) -> bool:
    """Whether a member can take its own origin, which keeps a far, narrow one's digits."""
    definition = model.family.definition
    if not (definition.centring and definition.closed_form and model.own_frames):
        return False
    kind = definition.centring.kind
    return bool({"shift", "affine"} & set(kind if isinstance(kind, tuple) else [kind]))


def gain_by_sharing(model: Model) -> bool:
    """Whether one frame for all the members saves time. Their T is then built only once."""
    return model.statistic.size > _ENTRYWISE


def by_member(statistics: int, function: Callable[..., Any], *given: Any) -> Any:
    """Side by side if T is short, and in turn if not."""
    if statistics <= _ENTRYWISE:
        return jax.vmap(function)(*given)
    return lax.map(lambda own: function(*own), given)


class Seen(NamedTuple):
    """Some rows as one frame sees them, with the rows last."""

    parts: list[Float[Array, "_ n"]]  # of T
    exposure: Float[Array, " n"] | None
    log_h: Float[Array, " n"] | None  # where the frame changes it

    @classmethod
    def of(cls, definition: Definition, frame: Frame, x: Float[Array, "n *event"]) -> "Seen":
        def one(x: Array) -> tuple[Any, ...]:
            exposure = definition.exposure(x) if definition.exposure else None
            return definition.T(x), exposure, definition.log_h(x) if definition.centring else None

        local = jnp.moveaxis(x, 0, -1)
        local = unfused(local) if x.ndim > 1 else local
        if definition.centring:  # XLA would otherwise divide again for each row
            reciprocal = unfused(1 / frame.scale)
            local = (local - frame.shift[..., None]) * reciprocal[..., None]
            local = unfused(local) if x.ndim > 1 else local
        t, exposure, log_h = jax.vmap(one, -1, -1)(local)
        parts = [part.reshape(-1, len(x)) for part in jax.tree.leaves(t)]
        if not (backend.current().is_host or cls._is_short(parts)):
            parts = [jnp.concatenate(parts)]  # so that each step is one product, stored once
        return cls(parts if cls._is_short(parts) else unfused(parts), exposure, log_h)

    @staticmethod
    def _is_short(parts: list[Array]) -> bool:
        return sum(map(len, parts)) <= _ENTRYWISE

    def log_densities(
        self, eta: Float[Array, "k statistics"], partition: Array, rise: Array
    ) -> _ByMember:
        if self._is_short(self.parts):
            rows = [row for part in self.parts for row in part]
            terms = [eta[:, j, None] * row for j, row in enumerate(rows)]
        else:
            pieces = jnp.split(
                eta, np.cumsum([len(part) for part in self.parts[:-1]], dtype=int), 1
            )
            terms = [piece @ part for piece, part in zip(pieces, self.parts, strict=True)]
        found = sum(terms, -partition[:, None])
        found = found if self.exposure is None else found * self.exposure
        return found + (rise[:, None] if self.log_h is None else self.log_h + rise[:, None])

    def totals(self, weights: _ByMember) -> tuple[Float[Array, " k"], Float[Array, "k statistics"]]:
        """Each member's mass, and its sum of T."""
        weights = weights if self.exposure is None else weights * self.exposure
        if self._is_short(self.parts):
            # A reduction is several times slower with a product folded into it.
            terms = unfused([folded(jnp.add, weights * row) for part in self.parts for row in part])
            sums = jnp.stack([term.sum(1) for term in terms], 1)
        else:  # this way round, the larger factor needs no transposing
            sums = jnp.concatenate([unfused(long_product(p, weights.T)) for p in self.parts]).T
        return weights.sum(1), sums


def _chunk(statistics: int, k: int) -> int:
    """The rows whose T is held at once."""
    in_cache = min(512, max(128, 2 ** int(math.log2(_HELD / statistics))))
    in_cache = 2048 if statistics <= _ENTRYWISE else in_cache
    return backend.current().rows_at_once(in_cache, statistics + k)


def sums_in_frame(model: Model, frame: Frame, x: Array, weights: _ByMember) -> tuple[Array, Array]:
    def of(x: Array, weights: _ByMember) -> tuple[Array, Array]:
        return Seen.of(model.family.definition.full, frame, x).totals(weights)

    def part(start: Array, fresh: Array) -> tuple[Array, Array]:
        own = lax.dynamic_slice_in_dim(weights, start, chunk, 1) * fresh
        return of(lax.dynamic_slice_in_dim(x, start, chunk), own)

    size = model.statistic.size
    chunk = _chunk(size, len(weights))
    return (
        of(x, weights) if len(x) * size <= _HELD or len(x) <= chunk else fold(part, len(x), chunk)
    )


def _is_exact(definition: Definition, x: Array) -> bool:
    """In float32, ⟨η, T⟩ − A cancels for counts in the thousands, so their own form is used."""
    return x.dtype.itemsize == 4 and definition.log_density is not None and not definition.row_work


class Members:
    """With `apart`, each member has its own frame; without, they share the first one's."""

    def __init__(self, model: Model, at: At, apart: bool) -> None:
        self.definition, self.frames, self.apart = model.family.definition.full, at.frames, apart
        self.eta, self.partition = unfused(naturals(model, at))
        self.stretch = jnp.log(at.frames.scale[0]).sum()
        self.statistic, size = model.statistic, self.eta.shape[1]
        self.entrywise = size <= _ENTRYWISE
        self.chunk = _chunk(size, len(self.eta))

    def at(
        self, x: Float[Array, "n *event"], log_weights: Float[Array, " k"] | None = None
    ) -> tuple[_ByMember, Callable[[_ByMember], tuple[Array, Array]]]:
        """The log-densities less `base(x)`, and a function from weights to the members' totals."""
        rise = jnp.zeros_like(self.partition) if log_weights is None else log_weights
        given = self.eta, self.partition, unfused(rise - self.stretch)
        if not self.apart:
            seen = Seen.of(self.definition, jax.tree.map(lambda a: a[0], self.frames), x)
            if _is_exact(self.definition, x):
                etas = jax.vmap(self.statistic.unravel)(self.eta)
                of_rows = jax.vmap(self.definition.log_density, (None, 0))
                return jax.vmap(of_rows, (0, None))(etas, x) + rise[:, None], seen.totals
            return seen.log_densities(*given), seen.totals

        def apart(method: Any, *arguments: Array) -> Any:
            def one(frame: Frame, *own: Array) -> Any:
                found = method(Seen.of(self.definition, frame, x), *(a[None] for a in own))
                return jax.tree.map(lambda a: a[0], found)

            return by_member(self.statistic.size, one, self.frames, *arguments)

        return apart(Seen.log_densities, *given), functools.partial(apart, Seen.totals)

    def by_chunks(self, x: Float[Array, "n *event"]) -> _ByMember:
        """The log-densities, without holding the T of many rows."""
        if self.entrywise or len(x) <= 2 * self.chunk:
            return self.at(x)[0]
        padded = jnp.concatenate([x, x[: -len(x) % self.chunk]])
        found = lax.map(lambda part: self.at(part)[0], padded.reshape(-1, self.chunk, *x.shape[1:]))
        return found.swapaxes(0, 1).reshape(len(self.eta), -1)[:, : len(x)]


def base(definition: Definition, x: Float[Array, "*event"]) -> Float[Array, ""]:
    """The part of a row's log-density that no frame or parameter changes."""
    whole = definition.centring or _is_exact(definition, x)
    return jnp.zeros((), x.dtype) if whole else definition.log_h(x)


def with_members(model: Model, at: At, function: Callable[[Members], Any]) -> Any:
    """`function` of the members, which share one T wherever their frames agree."""
    movable = can_move(model)
    if not (movable and gain_by_sharing(model)):
        return function(Members(model, at, apart=movable))
    return lax.cond(
        anywhere(at.frames.shift != at.frames.shift[0]),
        lambda: function(Members(model, at, apart=True)),
        lambda: function(Members(model, at, apart=False)),
    )


def softmax(logs: _ByMember) -> tuple[_ByMember, Float[Array, " n"], Float[Array, " n"]]:
    """Over the members. Its denominator is the exponential of a shift times a sum from 1 to k."""
    if len(logs) == 2:  # one exponential is enough, and they are most of the time
        first = logs[0] >= logs[1]
        top, other = jnp.where(first, logs[0], logs[1]), jnp.where(first, logs[1], logs[0])
        odds = unfused(jnp.exp(other - top))
        leads = first == jnp.expand_dims(jnp.array([True, False]), range(1, logs.ndim))
        return jnp.where(leads, 1, odds) * unfused(1 / (1 + odds)), top, 1 + odds
    top = largest(logs)
    shares = unfused(jnp.exp(logs - top))
    total = unfused(add_along(shares, 0))
    return shares * unfused(1 / total), top, total


def normalise(logs: _ByMember) -> tuple[_ByMember, Float[Array, " n"]]:
    """The softmax over the members, and the log of its denominator."""
    shares, top, total = softmax(logs)
    return shares, top + jnp.log(total)


def folded(join: Callable[[Array, Array], Array], a: Float[Array, "... n"]) -> Array:
    """Up to four rows joined into one. Unlike a reduction, this is fused with what feeds it."""
    parts = math.gcd(a.shape[-1], 4) if backend.current().is_host else 1
    return functools.reduce(join, jnp.split(a, parts, -1))


def largest(logs: Float[Array, "k ..."]) -> Float[Array, "..."]:
    """A shift, so it has no derivative. Without the barrier XLA finds it again for each member."""
    logs = lax.stop_gradient(logs)
    return unfused(functools.reduce(jnp.maximum, logs) if len(logs) <= 8 else logs.max(0))
