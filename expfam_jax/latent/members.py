"""The k members of a family at some rows: their log-densities, and weighted sums of T."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from expfam_jax.core.blocks import fold
from expfam_jax.core.centring import Frame
from expfam_jax.core.definition import Definition, ravel
from expfam_jax.latent.records import At, Model
from expfam_jax.numerics.linalg import add_along
from expfam_jax.numerics.loops import anywhere

_ByMember = Float[Array, "k n"]

_ENTRYWISE = 3  # the longest statistic for which a matrix product does not pay
_HELD = 2**17  # numbers in a chunk's statistics


def natural(model: Model, point: Float[Array, " d"], frame: Frame) -> tuple[Array, Array]:
    """One member's flattened η in its frame, and A there."""
    definition = model.family.definition.within(frame)
    eta = definition.eta(model.layout.unravel(point))
    return ravel(eta), definition.A(eta)


def naturals(model: Model, at: At) -> tuple[Float[Array, "k statistics"], Float[Array, " k"]]:
    return jax.vmap(lambda *one: natural(model, *one))(at.members, at.frames)


def can_move(model: Model) -> bool:
    """Whether a member can take its own origin, which keeps a far, narrow one's digits."""
    definition = model.family.definition
    if not (definition.centring and definition.closed_form and model.own_frames):
        return False
    kind = definition.centring.kind
    return bool({"shift", "affine"} & set(kind if isinstance(kind, tuple) else [kind]))


def _statistics(definition: Definition, x: Float[Array, "n *event"]) -> list[Array]:
    """The parts of T, with the rows last."""
    if x.ndim > 1:
        parts = jax.vmap(definition.T, -1, -1)(lax.optimization_barrier(jnp.moveaxis(x, 0, -1)))
    else:
        parts = jax.vmap(definition.T, 0, -1)(x)
    return [part.reshape(-1, len(x)) for part in jax.tree.leaves(parts)]


def _exposure(definition: Definition, x: Float[Array, "n *event"]) -> Array | int:
    return jax.vmap(definition.exposure)(x) if definition.exposure else 1


def sums_in_frame(model: Model, frame: Frame, x: Array, weights: _ByMember) -> tuple[Array, Array]:
    definition = model.family.definition.full
    local = frame.local(x) if definition.centring else x
    parts, weights = _statistics(definition, local), weights * _exposure(definition, local)
    if model.statistic.size <= _ENTRYWISE:
        sums = jnp.stack([(weights * row).sum(1) for part in parts for row in part], 1)
    else:
        sums = lax.optimization_barrier(weights @ jnp.concatenate(parts).T)
    return weights.sum(1), sums


class Members:
    """With `apart`, each member has its own frame; without, they share the first one's."""

    def __init__(self, model: Model, at: At, apart: bool) -> None:
        self.definition, self.frames, self.apart = model.family.definition.full, at.frames, apart
        self.model, (self.eta, self.partition) = model, naturals(model, at)
        self.entrywise = self.eta.shape[1] <= _ENTRYWISE
        self.chunk = min(2048, max(256, 2 ** int(math.log2(_HELD / self.eta.shape[1]))))

    def _in_frames(self, function: Callable[..., Any], *by_member: Array) -> Any:
        """`function(frame, ...)`, which takes arrays that lead with an axis of members."""
        if not self.apart:
            return function(jax.tree.map(lambda a: a[0], self.frames), *by_member)

        def one(given: Any) -> Any:
            return jax.tree.map(lambda a: a[0], function(given[0], *(a[None] for a in given[1])))

        given = self.frames, by_member
        return jax.vmap(one)(given) if self.entrywise else lax.map(one, given)

    def log_densities(self, x: Float[Array, "n *event"]) -> _ByMember:
        """Less `base(x)`."""

        def of(frame: Frame, eta: Array, partition: Array) -> _ByMember:
            local = frame.local(x) if self.definition.centring else x
            parts = _statistics(self.definition, local)
            if self.entrywise:
                rows = [row for part in parts for row in part]
                exponent = sum(eta[:, j, None] * row for j, row in enumerate(rows))
            else:
                exponent = eta @ jnp.concatenate(parts)
            found = _exposure(self.definition, local) * (exponent - partition[:, None])
            if self.definition.centring is None:
                return found
            return found + (jax.vmap(self.definition.log_h)(local) - jnp.log(frame.scale).sum())

        return self._in_frames(of, self.eta, self.partition)

    def totals(self, x: Float[Array, "n *event"], weights: _ByMember) -> tuple[Array, Array]:
        """Each member's mass, and its sum of T."""
        return self._in_frames(lambda frame, w: sums_in_frame(self.model, frame, x, w), weights)

    def by_chunks(self, x: Float[Array, "n *event"]) -> _ByMember:
        """`log_densities`, without holding the T of many rows."""
        if self.entrywise or len(x) <= 2 * self.chunk:
            return self.log_densities(x)
        padded = jnp.concatenate([x, x[: -len(x) % self.chunk]])
        found = lax.map(self.log_densities, padded.reshape(-1, self.chunk, *x.shape[1:]))
        return found.swapaxes(0, 1).reshape(len(self.eta), -1)[:, : len(x)]

    def total_by_chunks(self, x: Float[Array, "n *event"], weights: _ByMember) -> Any:
        if self.entrywise or len(x) <= 2 * self.chunk:
            return self.totals(x, weights)

        def part(start: Array, fresh: Array) -> Any:
            shares = fresh * lax.dynamic_slice_in_dim(weights, start, self.chunk, 1)
            return self.totals(lax.dynamic_slice_in_dim(x, start, self.chunk), shares)

        return fold(part, len(x), self.chunk)


def base(definition: Definition, x: Float[Array, "*event"]) -> Float[Array, ""]:
    """The part of a row's log-density that no frame or parameter changes."""
    definition = definition.full
    return jnp.zeros((), x.dtype) if definition.centring else definition.log_h(x)


def with_members(model: Model, at: At, function: Callable[[Members], Any]) -> Any:
    """`function` of the members, which share one T wherever their frames agree."""
    movable = can_move(model)
    if not movable or model.statistic.size <= _ENTRYWISE:
        return function(Members(model, at, apart=movable))
    return lax.cond(
        anywhere(at.frames.shift != at.frames.shift[0]),
        lambda: function(Members(model, at, apart=True)),
        lambda: function(Members(model, at, apart=False)),
    )


def normalise(logs: _ByMember) -> tuple[_ByMember, Float[Array, " n"]]:
    """The softmax over the members, and the log of its denominator."""
    top = lax.stop_gradient(largest(logs))
    shares = jnp.exp(logs - top)
    total = add_along(shares, 0)
    return shares * (1 / total), top + jnp.log(total)


def largest(logs: Float[Array, "k ..."]) -> Float[Array, "..."]:
    return functools.reduce(jnp.maximum, logs) if len(logs) <= 24 else logs.max(0)
