"""The pass over the data: rows to centred moments, and several moments to one."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, PyTree

from expfam_jax.core.centring import Frame, frame_of
from expfam_jax.core.definition import Defined, Definition, Layout, all_finite, inner
from expfam_jax.core.gradients import gate, select
from expfam_jax.core.support import Circle, Points, Range, untruncated
from expfam_jax.core.tiles import Reduction
from expfam_jax.numerics.backend import unfused
from expfam_jax.numerics.loops import anywhere
from expfam_jax.numerics.special.gamma import small_counts

_BY_COLUMN = 9  # the most entries in a row for which each is reduced alone


class Moments(NamedTuple):
    """All that a fit needs of its rows. The shapes are those of one fit."""

    count: Float[Array, ""]  # type: ignore[assignment]  # Σw; NaN if a row is bad
    exposure: Float[Array, ""] | None  # Σw m(x), if the family has an m
    centre: Float[Array, "*event"]
    low: Float[Array, "*event"]
    high: Float[Array, "*event"]
    statistic: PyTree  # the mean of T, in the frame
    # The mean of log h in the frame; given a `log_density`, the mean of that at `_own_fit`.
    log_h: Float[Array, ""]

    @property
    def mass(self) -> Float[Array, ""]:
        """The factor on ⟨η, T⟩ − A(η) in the log-likelihood."""
        return self.count if self.exposure is None else self.exposure

    def frame(self, definition: Definition) -> Frame:
        return frame_of(definition.centring, self.centre, self.low, self.high)


def _over_rows(reduce: Callable[[Array], Array], values: Float[Array, "n *rest"]) -> Array:
    """A reduction over the first axis. XLA does it badly if a short axis follows."""
    if not 1 < values[:1].size <= _BY_COLUMN:
        return reduce(values)
    columns = [reduce(values[:, *place]) for place in np.ndindex(values.shape[1:])]
    return jnp.stack(columns).reshape(values.shape[1:])


def _mean(
    values: Float[Array, "n *rest"], share: Float[Array, " n"] | None
) -> Float[Array, "*rest"]:
    def mean(values: Array) -> Array:
        if share is None:
            return values.mean(0)
        return (values * jnp.expand_dims(share, range(1, values.ndim))).sum(0)

    return _over_rows(mean, values)


def _shares(weights: Float[Array, " n"]) -> tuple[Float[Array, ""], Float[Array, " n"]]:
    total = weights.sum()
    return total, weights / jnp.where(total > 0, total, 1)


def _snap(value: Array, exact: Array) -> Array:
    """`exact`, with the derivative of `value`."""
    return lax.stop_gradient(exact) + (value - lax.stop_gradient(value))


def _own_fit(definition: Definition, statistic: PyTree) -> PyTree:
    """A finite η near the maximum, at which log-densities are small and can be averaged."""
    assert definition.closed_form is not None
    eta = definition.natural(definition.closed_form(lax.stop_gradient(statistic)))
    return lax.stop_gradient(jax.tree.map(lambda a: jnp.nan_to_num(a, posinf=30, neginf=-30), eta))


def mean_log_density(definition: Definition, moments: Moments, eta: PyTree) -> Float[Array, ""]:
    """Over the rows, for a family with a `log_density`. Its change with η is linear in x."""
    density, own = definition.log_density, _own_fit(definition, moments.statistic)
    assert density is not None
    return moments.log_h + (density(eta, moments.centre) - density(own, moments.centre))


def _no_rows(like: Moments) -> Moments:
    zeros = jax.tree.map(jnp.zeros_like, like)
    return zeros._replace(low=zeros.low + jnp.inf, high=zeros.high - jnp.inf)


def _settle(definition: Definition, moments: Moments, valid: Bool[Array, ""]) -> Moments:
    """Make constant data exact, and give no rows and bad rows their one form each."""
    constant = (moments.low == moments.high).all()
    exact = definition.T(moments.frame(definition).local(moments.low))
    snapped = jax.tree.map(_snap, moments.statistic, exact)
    moments = moments._replace(statistic=select(constant, snapped, moments.statistic))
    empty = moments.count == 0
    valid &= empty | all_finite(moments)
    blank = _no_rows(moments)
    blank = blank._replace(count=jnp.where(valid, blank.count, jnp.nan))
    return select(valid & ~empty, moments, blank)


def _mean_statistic(
    definition: Definition,
    x: Float[Array, "n *event"],
    share: Float[Array, " n"] | None,
    known_mean: Float[Array, "*event"] | None,
) -> PyTree:
    """Each part of T is averaged alone: stacking them first is ten times slower."""
    is_x: list[bool] = []

    def statistic(row: Array) -> PyTree:
        parts = definition.T(row)
        is_x.extend(part is row and known_mean is not None for part in jax.tree.leaves(parts))
        return parts

    parts, structure = jax.tree.flatten(jax.vmap(statistic)(x))
    pairs = zip(parts, is_x, strict=True)
    return jax.tree.unflatten(
        structure, [known_mean if same else _mean(t, share) for t, same in pairs]
    )


_Rows = tuple[Float[Array, "n *event"], Float[Array, " n"] | None]


def kept_rows(omit: bool, rows: _Rows, present: Bool[Array, " n"] | None) -> _Rows:
    """The rows and their weights, which are None if all count alike and 0 for one that is out."""
    x, weights = rows
    if not (omit or weights is not None or present is not None):
        return rows
    weights = jnp.ones(len(x), x.dtype) if weights is None else weights
    keep = weights != 0 if present is None else present & (weights != 0)
    if omit:
        keep &= ~jnp.isnan(weights) & ~jnp.isnan(x).reshape(len(x), -1).any(1)
    # A removed row may hold anything, so a kept row takes its place.
    kept_row = x[jnp.where(keep, jnp.arange(len(x), dtype=x.dtype), 0).max().astype(int)]
    x = jnp.where(jnp.expand_dims(keep, range(1, x.ndim)), x, kept_row)
    return x, jnp.where(keep, weights, 0)


class _Table(NamedTuple):
    """For counts, whose log h costs many times the rest of the pass."""

    usable: Bool[Array, ""]  # the fits of the block share their fixed numbers
    log_h: Float[Array, " counts"] | None  # at 0, 1, 2, …; None for rows of several counts


def _tabulate(family: Defined, x: Float[Array, "fits n *event"]) -> _Table | None:
    first = jax.tree.map(lambda leaf: leaf[0], family).definition.full if len(x) else None
    if not (first and first.support and first.support.discrete) or first.centring:
        return None
    if first.event_ndim:
        return _Table(jnp.asarray(True), None) if first.log_density else None
    if isinstance(untruncated(first.support), Points):
        return None
    alike = jnp.array([True, *((leaf == leaf[0]).all() for leaf in jax.tree.leaves(family))]).all()
    return _Table(alike, jax.vmap(first.log_h)(jnp.arange(small_counts(x), dtype=x.dtype)))


def _mean_log_h(
    definition: Definition,
    moments: Moments,
    x: Float[Array, "n *event"],
    share: Float[Array, " n"] | None,
    table: _Table | None,
) -> Float[Array, ""]:
    density = definition.log_density
    own = _own_fit(definition, moments.statistic) if density else None
    if not density and (constant := definition.constant_log_h(x[0])) is not None:
        return constant

    def row_by_row() -> Array:
        return _mean(jax.vmap(partial(density, own) if density else definition.log_h)(x), share)

    def for_small_counts() -> Array:
        """Their terms are too small to cancel, so the plain form of the density will do."""
        assert table is not None
        if table.log_h is None:
            log_h = _mean(jax.vmap(definition.log_h)(x), share)
        else:
            log_h = _mean(
                table.log_h.at[x.astype(jnp.int32)].get(mode="clip", wrap_negative_indices=False),
                share,
            )
        if not density:
            return log_h
        rest = inner(own, moments.statistic) - definition.A(own)
        return log_h + rest * (1 if moments.exposure is None else moments.exposure / moments.count)

    if table is None:
        return row_by_row()
    large = anywhere((moments.low < 0) | (moments.high >= small_counts(x)))
    return lax.cond(table.usable & ~large, for_small_counts, row_by_row)


def _of_rows(
    omit: bool,
    table: _Table | None,
    definition: Definition,
    rows: _Rows,
    present: Bool[Array, " n"] | None,
) -> Moments:
    x, weights = kept_rows(omit, rows, present)
    if 1 < x[:1].size <= _BY_COLUMN:  # one strided pass, after which each column is contiguous
        x = jnp.moveaxis(unfused(jnp.moveaxis(x, 0, -1)), -1, 0)
    count, share, valid = jnp.asarray(len(x), x.dtype), None, jnp.asarray(True)
    if weights is not None:
        (count, share), valid = _shares(weights), weights.min() >= 0

    low, high = (
        _over_rows(partial(end, axis=0), lax.stop_gradient(x)) for end in (jnp.min, jnp.max)
    )
    mean = _mean(x, share)
    centre = _snap(mean, jnp.clip(mean, low, high))
    frame, support = frame_of(definition.centring, centre, low, high), definition.support
    whole = support and untruncated(support)
    if isinstance(whole, Range | Circle) and not whole.discrete:
        inside = definition.contains(low) & definition.contains(high)
    else:
        inside = jax.vmap(definition.contains)(x).all()
    valid &= inside | (count == 0)

    local, exposure, mass, mass_share = frame.local(x), None, count, share
    if definition.exposure:
        weights = jax.vmap(definition.exposure)(local) * (1 if weights is None else weights)
        exposure, mass_share = _shares(weights)
        mass = exposure
    if definition.weighted_sum:
        # Whole weights add up exactly, and shares would not.
        sums = definition.weighted_sum(
            local, jnp.ones(len(x), x.dtype) if weights is None else weights
        )
        statistic = jax.tree.map(lambda total: total / jnp.where(mass > 0, mass, 1), sums)
    else:
        unshifted = definition.centring and definition.centring.kind == "scale"
        statistic = _mean_statistic(
            definition, local, mass_share, frame.local(mean) if unshifted else None
        )
    moments = Moments(count, exposure, centre, low, high, statistic, jnp.zeros_like(count))
    moments = moments._replace(log_h=_mean_log_h(definition, moments, local, share, table))
    return _settle(definition, moments, valid)


def restate(
    definition: Definition, statistic: PyTree, log_h: Array, change: Frame
) -> tuple[PyTree, Array]:
    """The means of T and log h after a change of variable."""
    if (centring := definition.centring) is None:
        return statistic, log_h
    rise = centring.log_base_measure(statistic, *change)
    return centring.statistic(statistic, *change), log_h + rise


def _of_moments(
    definition: Definition, parts: Moments, present: Bool[Array, " n"] | None
) -> Moments:
    keep = parts.count != 0 if present is None else present & (parts.count != 0)
    parts = select(keep, parts, _no_rows(parts))
    (count, share), (mass, mass_share) = _shares(parts.count), _shares(parts.mass)
    low, high = parts.low.min(0), parts.high.max(0)
    mean = _mean(parts.centre, share)
    centre = _snap(mean, jnp.clip(mean, low, high))
    frame = frame_of(definition.centring, centre, low, high)

    def in_frame(keep: Array, part: Moments) -> tuple[PyTree, Array]:
        change = select(keep, part.frame(definition), frame).within(frame)
        return restate(definition, part.statistic, part.log_h, change)

    statistics, log_hs = jax.vmap(in_frame)(keep, parts)
    statistic = jax.tree.map(lambda t: _mean(t, mass_share), statistics)
    if definition.log_density:
        pooled_fit = _own_fit(definition, statistic)
        log_hs = jax.vmap(lambda part: mean_log_density(definition, part, pooled_fit))(parts)
    exposure = None if parts.exposure is None else mass
    pooled = Moments(count, exposure, centre, low, high, statistic, _mean(log_hs, share))
    return _settle(definition, pooled, jnp.asarray(True))


def _block(
    reduce: Callable[..., Moments], traced: bool, family: Defined, rows: Any, present: Any
) -> Moments:
    def run(family: Defined, rows: Any) -> Moments:
        return jax.vmap(lambda f, r, p: reduce(f.definition.full, r, p))(family, rows, present)

    moments = run(family, rows)
    # The second run repeats the first, so the compiler drops it unless a gradient is taken.
    return run(*gate(moments.count > 0, (family, rows))) if traced else moments


def _block_of_rows(omit: bool, traced: bool, family: Defined, rows: _Rows, present: Any) -> Moments:
    # A table would give all the gradient in the fixed numbers to the first fit.
    table = None if traced else _tabulate(family, rows[0])
    return _block(partial(_of_rows, omit, table), traced, family, rows, present)


def row_reduction(
    definition: Definition, layout: Layout, event: tuple[int, ...], omit: bool, traced: bool
) -> Reduction:
    cost = math.prod(event) if definition.weighted_sum else max(math.prod(event), layout.size // 2)
    return Reduction(_block_of_rows, (omit, traced), max(cost, definition.row_work, 1))


def pooling(layout: Layout, traced: bool) -> Reduction:
    return Reduction(_block, (_of_moments, traced), 5 + layout.size)
