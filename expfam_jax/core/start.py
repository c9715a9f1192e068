"""Finding a point inside the domain of A, and from it a start for each fit."""

import dataclasses
import itertools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, PyTree

from expfam_jax.core.definition import Definition, Layout, all_finite, inner, is_square, ravel
from expfam_jax.numerics import definite
from expfam_jax.numerics.linalg import independent_rows

# Whole numbers, since the stock gammaln is infinite at the negative ones but finite between them.
_RUNGS = (0, 1, -1, 2, -2, 4, -4, 16, -16, 256, -256)
_MAX_CANDIDATES = 1500
_SHORT = 0.003  # in standard deviations of T


@dataclasses.dataclass(frozen=True)
class FixedStart:
    flat: tuple[float, ...]

    def __call__(self, target: PyTree) -> Array:
        return jnp.asarray(self.flat, ravel(target).dtype)


class Anchor(NamedTuple):
    """A plain point of the domain, which does not depend on the data."""

    found: Bool[Array, ""]
    eta: Float[Array, " d"]
    mean: Float[Array, " d"]
    scale: Float[Array, " d"]  # the standard deviation of each statistic
    free: Bool[Array, " d"]  # the statistics that are not redundant


def ladder(layout: Layout) -> Float[np.ndarray, "candidates d"]:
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
    both = jax.value_and_grad(lambda flat: definition.A(layout.unravel(flat)))
    (value, mean), push = jax.linearize(both, eta)
    _, hessian = jax.vmap(push)(jnp.eye(len(eta), dtype=eta.dtype))
    free = independent_rows(hessian)
    scale = jnp.sqrt(jnp.diagonal(hessian))
    # At a kink in A's formula, such as a norm at 0, autodiff can be finite and wrong. A step
    # that is short by every measure must move the mean as the Hessian says.
    lengths = _SHORT / len(eta) * jnp.linspace(1, 0.5, len(eta), dtype=eta.dtype)
    step = lengths / jnp.maximum(scale, _SHORT)
    if definition.summed:  # a sum has no kinks, but it can be finite on the domain's very edge
        around = jax.vmap(lambda flat: definition.A(layout.unravel(flat)))
        smooth = jnp.isfinite(around(jnp.stack([eta - step, eta + step])))
    else:
        missed = jnp.abs(both(eta + step)[1] - mean - hessian @ (eta + step - eta))
        smooth = missed <= 0.1 * lengths * scale + 64 * jnp.finfo(eta.dtype).eps * jnp.abs(mean)
    found = all_finite((value, mean, hessian, scale)) & free.any() & smooth.all()
    return Anchor(found, eta, mean, scale, free)


def find_anchor(definition: Definition, layout: Layout, dtype: np.dtype) -> Anchor:
    """The first candidate of the ladder at which A and its derivatives are finite."""
    candidates = jnp.asarray(ladder(layout), dtype)
    zeros = jnp.zeros(layout.size, dtype)
    _, anchor = lax.while_loop(
        lambda state: (state[0] < len(candidates)) & ~state[1].found,
        lambda state: (state[0] + 1, _examine(definition, layout, candidates[state[0]])),
        (0, Anchor(jnp.asarray(False), zeros, zeros, zeros, zeros > 0)),
    )
    return anchor._replace(free=anchor.free | ~anchor.found)


def declared_start(definition: Definition, target: PyTree) -> PyTree:
    assert definition.start is not None
    layout, start = Layout.of(target), definition.start(target)
    if Layout.of(start) != layout:
        if len(flat := ravel(start)) != layout.size:
            raise ValueError(f"start has {len(flat)} entries, but the statistic has {layout.size}.")
        start = layout.unravel(flat)
    return jax.tree.map(lambda s, t: jnp.asarray(s, t.dtype), start, target)


def _over_the_data(definition: Definition, layout: Layout, low: Array, high: Array) -> PyTree:
    """The η whose log-density is most like a plain hump over the range of a scalar sample.

    From a fixed point, the way to data far off can lead along the edge of the domain.
    """
    u = jnp.asarray(np.cos(np.linspace(0, np.pi, 4 * layout.size + 8)), low.dtype)
    x = jnp.clip((low + high) / 2 + (high - low) / 2 * u, low, high)
    x = x.round() if definition.support and definition.support.discrete else x
    t = jax.vmap(lambda x: ravel(definition.T(x)))(x)
    t -= t.mean(0)
    # Every even power of cosh falls away, so that a polynomial of any degree starts inside.
    wanted = -0.3 * jnp.cosh(3 * u) - jax.vmap(definition.log_h)(x)
    unit = jnp.where((t != 0).any(0), jnp.abs(t).max(0), 1)
    t /= unit
    # A trace of a ridge serves the statistics that the range does not tell apart.
    ridge = 64 * jnp.finfo(t.dtype).eps * jnp.eye(layout.size, dtype=t.dtype)
    return layout.unravel(definite.solve(t.T @ t + ridge, t.T @ (wanted - wanted.mean())) / unit)


def choose_start(
    definition: Definition, anchor: Anchor, target: PyTree, low: Array, high: Array
) -> PyTree:
    """The start for one fit: the family's own if it is in the domain, else the best of a few."""
    layout = Layout.of(target)
    plain, mean = layout.unravel(anchor.eta), layout.unravel(anchor.mean)

    def adapted(eta: Array, mean: Array, t: Array) -> Array:
        # An entry of ±1 was chosen because 0 is on the domain's edge. Such an entry is nearly
        # always a rate or a precision, which varies inversely with its statistic.
        rescaled = eta * jnp.where(jnp.abs(eta) == 1, jnp.abs(mean / t), 1)
        # A domain of packed definite matrices holds no candidate, but it does hold −T.
        return jnp.where(anchor.found, rescaled, -t * (layout.size / inner(target, target)))

    def objective(eta: PyTree) -> Array:
        value = definition.A(eta) - inner(eta, target)
        return jnp.where(jnp.isfinite(value), value, jnp.inf)

    candidates = [plain, jax.tree.map(adapted, plain, mean, target)]
    if definition.summed and not definition.event_ndim:
        candidates.append(_over_the_data(definition, layout, low, high))
    own = [declared_start(definition, target)] if definition.start else []
    stacked = jax.tree.map(lambda *each: jnp.stack(each), *candidates, *own)
    values = jax.vmap(objective)(stacked)
    best = jnp.where(anchor.found, values.argmin(), 1 + values[1:].argmin())
    best = jnp.where(bool(own) & (values[-1] < jnp.inf), len(values) - 1, best)
    return jax.tree.map(lambda leaf: leaf[best], stacked)
