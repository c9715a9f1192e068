"""`likelihood_ratio`: deciding among simple hypotheses from the sufficient statistic."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, PyTree

from expfam_jax.core import calculus
from expfam_jax.core.broadcasting import Batched, apply, batch_shape, layout_of, parameters
from expfam_jax.core.centring import Frame
from expfam_jax.core.definition import Definition, inner
from expfam_jax.core.family import Family, require_family
from expfam_jax.core.mode import Mode
from expfam_jax.mle.moments import Moments, restate
from expfam_jax.mle.sample import NanPolicy
from expfam_jax.mle.source import read_source

_NODES, _WEIGHTS = np.polynomial.legendre.leggauss(6)


def _per_row(
    definition: Definition, t: PyTree, first: PyTree, other: PyTree
) -> tuple[Float[Array, ""], Bool[Array, ""]]:
    """⟨other − first, t⟩ − A(other) + A(first), and whether `other` is in the domain.

    Between close hypotheses those terms cancel, and the integral of the score does not. It is
    taken wherever the two agree to within the rounding of the terms.
    """
    step = jax.tree.map(jnp.subtract, other, first)

    def along(share: Array) -> tuple[Array, Array]:
        eta = jax.tree.map(lambda a, b: (1 - share) * a + share * b, first, other)
        value, mean = jax.value_and_grad(definition.A)(eta)
        return value, inner(step, jax.tree.map(jnp.subtract, t, mean))

    dtype = jax.tree.leaves(step)[0].dtype
    values, slopes = jax.vmap(along)(jnp.asarray([0, 1, *(_NODES + 1) / 2], dtype))
    direct = inner(step, t) - (values[1] - values[0])
    integral = slopes[2:] @ jnp.asarray(_WEIGHTS / 2, dtype)
    size = jnp.abs(values[:2]).sum() + inner(*jax.tree.map(jnp.abs, (first, t)))
    agree = jnp.abs(integral - direct) <= 8 * jnp.finfo(dtype).eps * size
    return jnp.where(agree, integral, direct), jnp.isfinite(values[1])


def _log_ratio(
    definition: Definition, moments: Moments, first: PyTree, other: PyTree
) -> tuple[Float[Array, ""], Bool[Array, ""]]:
    """In the first hypothesis's own frame, so that a shared offset costs no digits."""
    full = definition.full
    local, _, frame = calculus.centred(definition, first)
    frame = Frame(*(jnp.broadcast_to(part, moments.centre.shape) for part in frame))
    etas = [definition.eta(point) for point in (first, other)]
    etas = [full.move(eta, frame) for eta in etas] if full.centring else etas
    t, _ = restate(full, moments.statistic, moments.log_h, moments.frame(full).within(frame))
    per_row, inside = _per_row(local, t, *etas)
    return jnp.where(inside & (moments.count > 0), moments.mass * per_row + 0, jnp.nan), inside


def _read_hypotheses(mode: Mode, family: Family, event: tuple[int, ...], etas: Any) -> Batched:
    """The hypotheses as a batch whose last axis runs over them."""

    def read(value: Any, role: str) -> Batched:
        return parameters(mode, family, value, role, event=event)

    structure = layout_of(family, event, "point").structure
    nested = bool(structure.children())
    in_tuple = isinstance(etas, tuple) and all(jax.tree.structure(e) == structure for e in etas)
    if nested and in_tuple and len(etas) == len(structure.children()):
        raise ValueError(
            "etas is a tuple of tuples, which can be read in two ways. Put the hypotheses in a "
            "list, or give one η whose parts are arrays with the hypotheses on their first axis."
        )
    if nested and (in_tuple or isinstance(etas, list)) and etas:
        each = [read(eta, "Each η in the list etas") for eta in etas]
        batch = batch_shape(*(shape for eta in each for shape in eta.shapes()))
        parts = (eta.spread(mode, batch) for eta in each)
        etas = jax.tree.map(lambda *leaves: mode.xp.stack(leaves), *parts)
    given = read(etas, "etas")
    batch = batch_shape(*given.shapes())
    if not batch or batch[0] < 2:
        raise ValueError("etas must hold two or more hypotheses, in a list or on a first axis.")
    last = jax.tree.map(lambda a: mode.xp.moveaxis(a, 0, len(batch) - 1), given.spread(mode, batch))
    return Batched(last, given.ranks)


def likelihood_ratio(
    family: Family,
    etas: Any,
    x: Any,
    *,
    weights: Any = None,
    groups: Any = None,
    nan_policy: NanPolicy = "raise",
    data: Any = None,
) -> Float[Array, "*batch M"]:
    """The log-likelihood of each of M hypotheses less that of the first, from T alone.

    Args:
        etas: a list of M values of η (of θ, on a curve); or one such pytree whose leaves lead with
            an axis of M. Any further batch axes broadcast against those of the samples.
        x: samples or a `Summary`. It and the other arguments are those of `fit`.

    The first ratio is 0, and `argmax(-1)` is the decision by maximum likelihood.

    >>> import expfam_jax as ef
    >>> ef.inference.likelihood_ratio(ef.families.normal(1.0), [-1.0, 1.0], [0.5, 1.0]).round(9)
    array([0., 3.])
    """
    require_family(family)
    with read_source("ratio", family, x, weights, groups, nan_policy, data, etas) as source:
        mode, summary = source.mode, source.summary()
        others = _read_hypotheses(mode, family, summary._event, etas)
        axis, ndim = len(others.shapes()[0]) - 1, np.ndim(summary.n)
        first = jax.tree.map(lambda a: a[(slice(None),) * axis + (slice(1),)], others.tree)
        fixed, moments = jax.tree.map(
            lambda a: mode.xp.expand_dims(a, ndim), (summary.family, summary._moments)
        )
        given = Batched.leading(moments, ndim + 1), others._replace(tree=first), others
        ratios, inside = apply(mode, _log_ratio, fixed, *given)
        if not mode.traced:
            if not (inside := np.asarray(inside)).all():
                raise ValueError(
                    f"Hypothesis {np.argwhere(~inside)[0, -1]} is not in the domain of {family!r}: "
                    "its η or its log-partition is not finite."
                )
            source.report(~(np.asarray(summary.n) > 0), summary._labels)
        return ratios
