"""Joining new rows to what was known, across batches and groups."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int, PyTree

from expfam_jax.core.broadcasting import Batched, batch_shape, reshape_batch
from expfam_jax.core.family import Family
from expfam_jax.core.labels import Labels
from expfam_jax.core.mode import Mode
from expfam_jax.core.prior import Prior
from expfam_jax.inference.bayes._target import Knowledge
from expfam_jax.mle.moments import Moments
from expfam_jax.mle.summary import Summary, adopt


class Update(NamedTuple):
    now: Knowledge
    rows: Moments  # the new ones
    # Fits that share a prior share its integral, so the priors are kept as a flat batch of their
    # own. There are none where the prior was a function.
    before: Knowledge | None
    source: Int[Array, "*batch"]  # each fit's place in `before`


def flat(tree: PyTree, batch: tuple[int, ...]) -> PyTree:
    return reshape_batch(tree, len(batch), (math.prod(batch),))


def _spread(mode: Mode, tree: PyTree, own: tuple[int, ...], batch: tuple[int, ...]) -> PyTree:
    return Batched.leading(tree, len(own)).spread(mode, batch)


def _no_rows(mode: Mode, like: Moments, ndim: int, batch: tuple[int, ...]) -> Moments:
    zeros = jax.tree.map(lambda a: mode.xp.zeros(batch + a.shape[ndim:], mode.dtype), like)
    return zeros._replace(low=zeros.low + np.inf, high=zeros.high - np.inf)


def _positions(mode: Mode, own: tuple[int, ...], batch: tuple[int, ...]) -> Int[Array, "*batch"]:
    places = mode.xp.arange(math.prod(own), dtype=np.int32).reshape(own)
    return mode.xp.broadcast_to(places, batch)


def _require_labels_fit(labels: Labels, batch: tuple[int, ...]) -> None:
    axes = zip(labels.axes(len(batch)), batch, strict=True)
    if any(axis is not None and len(axis) != size for axis, size in axes):
        raise ValueError(
            f"The batch {batch} of the prior and x does not fit the groups or columns."
        )


def first_update(mode: Mode, family: Family, prior: Batched | None, rows: Summary) -> Update:
    """From a conjugate prior, or from a function."""
    shapes, given = [] if prior is None else prior.shapes(), rows.n.shape
    batch = batch_shape(given, *shapes)
    _require_labels_fit(rows._labels, batch)
    spread, moments = _spread(mode, (rows.family, rows._moments), given, batch)
    if prior is None:
        return Update(Knowledge(spread, None, moments), moments, None, _positions(mode, (), batch))
    fixed = Batched.scalars(mode.floats(family))
    own = batch_shape(*shapes, *fixed.shapes())
    nothing = _no_rows(mode, rows._moments, len(given), own)
    before = Knowledge(fixed.spread(mode, own), prior.spread(mode, own), nothing)
    # The caller may change the prior's arrays before a lazy field reads them.
    before = before._replace(origin=jax.tree.map(mode.xp.array, before.origin))
    now = Knowledge(spread, _spread(mode, before.origin, own, batch), moments)
    return Update(now, moments, flat(before, own), _positions(mode, own, batch))


def _for_more_groups(mode: Mode, origin: Prior | None, ndim: int, batch: tuple[int, ...]) -> Any:
    first = jax.tree.map(lambda a: a[(slice(None),) * (ndim - 1) + (slice(1),)], origin)
    if any((a != b).any() for a, b in zip(*map(jax.tree.leaves, (origin, first)), strict=True)):
        raise ValueError("x has new groups, but the first prior was given group by group.")
    return Batched.leading(first, ndim).spread(mode, batch)


def _on_all_groups(
    mode: Mode, known: Knowledge, labels: Labels, rows: Summary
) -> tuple[Knowledge, Summary]:
    """Both on the union of their groups. A group that one lacks has no rows there."""
    earlier = Summary(known.family, known.moments, labels)

    def emptied(s: Summary) -> Summary:
        return Summary(s.family, _no_rows(mode, s._moments, s.n.ndim, s.n.shape), s._labels)

    lanes = batch_shape(earlier.n.shape[:-1], rows.n.shape[:-1])
    earlier, rows = (_spread(mode, s, s.n.shape, (*lanes, s.n.shape[-1])) for s in (earlier, rows))
    origin = _spread(mode, known.origin, known.moments.count.shape, earlier.n.shape)
    wider, rows = mode.floats((earlier + emptied(rows), emptied(earlier) + rows))
    if wider.n.shape != earlier.n.shape:
        origin = _for_more_groups(mode, origin, wider.n.ndim, wider.n.shape)
    return Knowledge(wider.family, origin, wider._moments), rows


def pooled(mode: Mode, known: Knowledge, rows: Moments) -> Knowledge:
    """For rows of the same batch."""
    both = Summary(known.family, known.moments, Labels()) + Summary(known.family, rows, Labels())
    return known._replace(moments=mode.floats(both._moments))


def next_update(
    mode: Mode, known: Knowledge, labels: Labels, rows: Summary
) -> tuple[Update, Labels]:
    """From an earlier posterior, which has these labels."""
    if (event := known.moments.centre.shape[known.moments.count.ndim :]) != rows._event:
        raise ValueError(f"The prior is of observations of shape {event}, not {rows._event}.")
    if labels.groups is not None and rows._labels.groups is not None:
        known, rows = _on_all_groups(mode, known, labels, rows)
        labels = rows._labels
    mine, theirs = ((each.columns, each.groups) for each in (labels, rows._labels))
    if (None, None) not in (mine, theirs) and mine != theirs:
        raise ValueError("The prior and x must have the same columns, and both groups or neither.")
    if labels.parts and rows._labels.parts and labels.parts != rows._labels.parts:
        raise ValueError(f"The prior is of the columns {labels.parts}, not {rows._labels.parts}.")
    labels = labels if theirs == (None, None) and not rows._labels.parts else rows._labels
    own, given = known.moments.count.shape, rows.n.shape
    batch = batch_shape(own, given)
    _require_labels_fit(labels, batch)
    earlier = adopt(mode, rows.family, Summary(known.family, known.moments, labels))
    known, moments = (
        known._replace(family=earlier.family),
        _spread(mode, rows._moments, given, batch),
    )
    now = pooled(mode, _spread(mode, known, own, batch), moments)
    return Update(now, moments, flat(known, own), _positions(mode, own, batch)), labels


def in_mode(mode: Mode, tree: PyTree) -> PyTree:
    """`mode.floats`, for a tree that also holds integers and booleans."""

    def one(leaf: Any) -> Any:
        return mode.xp.asarray(
            leaf, mode.dtype if jnp.issubdtype(leaf.dtype, jnp.floating) else None
        )

    return jax.tree.map(one, tree)
