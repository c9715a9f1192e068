"""Kernels that apply given parameters to rows."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from expfam_jax.core.batching import next_power
from expfam_jax.core.blocks import each
from expfam_jax.core.runs import Kernel, Table
from expfam_jax.core.sharding import pooled
from expfam_jax.latent import starts, survey
from expfam_jax.latent.records import NEVER, At, Model, Rows
from expfam_jax.numerics import backend

_NARROWEST = 512  # rows
_MOST_PADDED = 2**22  # numbers


def padded(table: Table) -> Table:
    """A single fit's rows, lengthened with ones of no weight to one of very few widths.

    Each width compiles for as long as hundreds of fits take, and the E-step skips the padding.
    """
    rows, length = table.rows, int(table.sizes.sum())
    width = _NARROWEST * next_power(4, length / _NARROWEST)
    if not (table.mode.on_host and table.lanes == len(table.sizes) == 1):
        return table
    is_pilot = length >= 4096 and length.bit_count() == 1  # whose few sizes need no padding
    if is_pilot or width * math.prod(rows.x.shape[2:]) > _MOST_PADDED:
        return table

    def lengthened(a: Any, fill: int = 0) -> np.ndarray:
        found = np.full((1, width, *np.shape(a)[2:]), fill, rows.x.dtype)
        found[:, :length] = 1 if a is None else a
        return found

    chain = () if rows.first is None else (lengthened(rows.first, 1), lengthened(rows.repeats))
    longer = Rows(lengthened(rows.x), lengthened(rows.weight), *chain)
    return Table(table.mode, longer, 1, np.array([width]), small=False)


def kernel(
    function: Any, static: tuple[Any, ...], model: Model, restarts: int = 1, pools: bool = True
) -> Kernel:
    definition = model.family.definition
    size = model.k * model.layout.size
    per_row = restarts * model.k + math.prod(model.event)
    if not backend.current().is_host:  # its chunks are so long that a block holds all of T
        per_row += 2 * model.statistic.size
    per_fit = restarts * (8 * size + model.k * definition.work_at(model.layout.size))

    def cost(n: int) -> int:
        return max(128, (n * per_row * model.row_work + per_fit) // 4)

    return Kernel(function, static, cost, pools and model.is_divisible)


def _log_likelihood(
    omit: bool, model: Model, rows: Rows, present: Any, params: Any, allowed: Array
) -> Array:
    setting = survey.of_one(omit, model, rows, present, None, allowed)
    setting = setting._replace(frame=jax.lax.stop_gradient(setting.frame))
    at = setting.at(*starts.from_params(model, setting, params))
    rows = survey.tidy(omit, model, setting, rows, present)
    value = pooled(rows.across, model.expect(at, rows)[0]) + setting.base
    value = jnp.where(value < NEVER / 2, -jnp.inf, value)
    return jnp.where(setting.valid, value, jnp.where(setting.n == 0, 0, jnp.nan))


def log_likelihood(omit: bool, rows: Rows, present: Any, per_fit: Any) -> tuple[Array, None]:
    model, *rest = per_fit
    return each(functools.partial(_log_likelihood, omit), model, rows, present, *rest), None


def _by_row(
    name: str, trim: bool, model: Model, rows: Rows, present: Any, at: At, typical: Array
) -> Any:
    missing, possible = (jax.vmap(test)(rows.x) for test in (model.is_missing, model.is_possible))
    used = possible & ~missing if present is None else possible & ~missing & present
    x = jnp.where(survey.by_row(used, rows.x), rows.x, typical)
    first = (
        rows.first if present is None or rows.first is None else jnp.where(present, rows.first, 1)
    )
    length = present.sum() if trim else None
    found = getattr(model, name)(at, Rows(x, used.astype(x.dtype), first, used=length))
    if name == "log_probs":
        found = jnp.where(found < NEVER / 2, -jnp.inf, found) + jax.vmap(model.base)(x)
        return jnp.where(used, found, jnp.where(missing, jnp.nan, -jnp.inf))
    # A sequence still has a state at a step that was not observed.
    known = (used | missing & model.has_sequences) & jnp.isfinite(at.members).all()
    return jax.tree.map(
        lambda a: jnp.where(survey.by_row(known, a), a, -1 if a.dtype.kind == "i" else jnp.nan),
        found,
    )


def by_row(name: str, trim: bool, rows: Rows, present: Any, per_fit: Any) -> tuple[Array, Any]:
    """The model's method of this name, at new rows. With `trim` a chain's padding is skipped."""
    model, at, typical = per_fit
    return at.members[:, 0, 0], each(
        functools.partial(_by_row, name, trim), model, rows, present, at, typical
    )
