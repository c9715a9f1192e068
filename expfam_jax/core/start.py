"""Finding a point inside the domain of A, and from it a start for each fit."""

import itertools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, PyTree

from expfam_jax.core.definition import Definition, Layout, all_finite, inner, is_square, ravel
from expfam_jax.numerics.linalg import independent_rows

# Whole numbers, since the stock gammaln is infinite at the negative ones but finite between them.
_RUNGS = (0, 1, -1, 2, -2, 4, -4, 16, -16, 256, -256)
_MAX_CANDIDATES = 1500


class Anchor(NamedTuple):
    """A plain point of the domain, which does not depend on the data."""

    found: Bool[Array, ""]
    eta: Float[Array, " d"]
    mean: Float[Array, " d"]
    scale: Float[Array, " d"]  # the standard deviation of each statistic
    free: Bool[Array, " d"]  # the statistics that are not redundant


def _ladder(layout: Layout) -> Float[np.ndarray, "candidates d"]:
    """Candidates, the plainest first: all combinations of a few rungs, by entry or by leaf."""
    sizes = [1] * layout.size if layout.size <= 4 else [int(np.prod(s)) for s in layout.shapes]
    if len(sizes) > 6:
        sizes = [layout.size - 1, 1]
    rungs = min(len(_RUNGS), int(_MAX_CANDIDATES ** (1 / len(sizes))))
    ranks = sorted(
        itertools.product(range(rungs), repeat=len(sizes)), key=lambda r: (max(r), sum(r))
    )
    units = [np.eye(shape[0]) if is_square(shape) else np.ones(shape) for shape in layout.shapes]
    return np.repeat(np.take(_RUNGS, ranks), sizes, axis=1) * np.concatenate(units, axis=None)


def _examine(definition: Definition, layout: Layout, eta: Float[Array, " d"]) -> Anchor:
    value, mean, hessian = definition.expand(layout.unravel(eta))
    free = independent_rows(hessian[..., None])[:, 0]
    scale = jnp.sqrt(jnp.diagonal(hessian))
    return Anchor(all_finite((value, mean, hessian, scale)) & free.any(), eta, mean, scale, free)


def find_anchor(definition: Definition, layout: Layout, dtype: np.dtype) -> Anchor:
    """The first candidate of the ladder at which A and its derivatives are finite."""
    ladder = jnp.asarray(_ladder(layout), dtype)
    zeros = jnp.zeros(layout.size, dtype)
    _, anchor = lax.while_loop(
        lambda state: (state[0] < len(ladder)) & ~state[1].found,
        lambda state: (state[0] + 1, _examine(definition, layout, ladder[state[0]])),
        (0, Anchor(jnp.asarray(False), zeros, zeros, zeros, zeros > 0)),
    )
    return anchor._replace(free=anchor.free | ~anchor.found)


def declared_start(definition: Definition, target: PyTree) -> Float[Array, " d"]:
    assert definition.start is not None
    start, size = ravel(definition.start(target)), Layout.of(target).size
    if len(start) != size:
        raise ValueError(f"start has {len(start)} entries, but the statistic has {size}.")
    return start.astype(jax.tree.leaves(target)[0].dtype)


def choose_start(definition: Definition, anchor: Anchor, target: PyTree) -> Float[Array, " d"]:
    """The start for one fit: the family's own if it is in the domain, else the best of a few."""
    layout, t = Layout.of(target), ravel(target)
    # An entry of ±1 was chosen because 0 is on the domain's edge. Such an entry is nearly always
    # a rate or a precision, which varies inversely with its statistic.
    rescaled = anchor.eta * jnp.where(jnp.abs(anchor.eta) == 1, jnp.abs(anchor.mean / t), 1)
    # A domain of packed definite matrices holds no constant vector, but it does hold −T.
    opposite = -t / jnp.abs(t).max() * (layout.size / jnp.abs(t).sum())
    candidates = [anchor.eta, jnp.where(anchor.found, rescaled, opposite)]
    if definition.start:
        candidates.append(declared_start(definition, target))

    def objective(flat: Array) -> Array:
        eta = layout.unravel(flat)
        value = definition.A(eta) - inner(eta, target)
        return jnp.where(jnp.isfinite(value), value, jnp.inf)

    values = jax.vmap(objective)(jnp.stack(candidates))
    start = jnp.where(anchor.found & (values[0] <= values[1]), *candidates[:2])
    return jnp.where(values[2] < jnp.inf, candidates[2], start) if definition.start else start
