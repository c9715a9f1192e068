"""The natural gradient, as a transformation for optax."""

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, PyTree

from expfam_jax.core.broadcasting import Batched, apply, events, layout_of, parameters
from expfam_jax.core.definition import Definition, Layout, ravel
from expfam_jax.core.family import Family, require_family
from expfam_jax.core.mode import enter
from expfam_jax.inference._metric import Flat, Metric, Square, invert
from expfam_jax.numerics.linalg import independent_rows

if TYPE_CHECKING:
    import optax

_HALVINGS = 60
_AT_ONCE = 2**22  # entries of a Jacobian


def _damped(information: Square, damping: Array) -> Square:
    return information + damping * jnp.diag(jnp.diagonal(information))


def _limited(
    step: Flat, gradient: Flat, longest: Array | None, admits: Callable[[Flat], Bool[Array, ""]]
) -> Flat:
    """The step, cut to a length in the Fisher norm, and then until twice it is in the domain."""
    if longest is None:
        return step
    square = step @ gradient
    step *= jnp.where(
        square > longest**2, longest * jax.lax.rsqrt(jnp.maximum(square, longest**2)), 1
    )
    whole = jax.lax.stop_gradient(step)

    def too_long(share: Array) -> Array:
        return (share > 2.0**-_HALVINGS) & ~admits(-2 * share * whole)

    return step * jax.lax.while_loop(too_long, lambda share: share / 2, jnp.ones_like(square))


def _of_member(
    definition: Definition, point: PyTree, gradient: PyTree, damping: Array, longest: Array | None
) -> PyTree:
    metric = Metric.at(definition, point)
    local = metric.local_gradient(ravel(gradient))
    step = invert(_damped(metric.information, damping), metric.free) @ local
    return Layout.of(point).unravel(metric.outward(_limited(step, local, longest, metric.admits)))


def _local(definition: Definition, point: PyTree) -> tuple[Square, Square]:
    """The local information, and the matrix that makes a move local."""
    metric = Metric.at(definition, point)
    units = jnp.eye(len(metric.information), dtype=metric.information.dtype)
    return metric.information, jax.vmap(metric.inward, out_axes=1)(units)


def _times(_: Definition, matrices: tuple[Square, Square], move: PyTree) -> PyTree:
    information, inward = matrices
    return Layout.of(move).unravel(inward.T @ (information @ (inward @ ravel(move))))


def _admits(definition: Definition, start: PyTree, end: PyTree) -> Bool[Array, ""]:
    metric = Metric.at(definition, start)
    return metric.admits(metric.inward(ravel(end) - ravel(start)))


@jax.jit(static_argnums=0)
def _through(
    natural: Callable[[PyTree], PyTree],
    family: Family,
    params: PyTree,
    gradient: PyTree,
    damping: Array,
    longest: Array | None,
) -> PyTree:
    """With the information Jᵀ I J, averaged over the members that the parameters give."""
    layout, flat, gradient = Layout.of(params), ravel(params), ravel(gradient)
    layout.require_dense()
    with enter(flat) as mode, jax.default_matmul_precision("highest"):

        def members(flat: Flat) -> Batched:
            return parameters(mode, family, natural(layout.unravel(flat)), "natural(params)")

        here = members(flat)
        matrices = Batched(apply(mode, _local, family, here), (2, 2))
        batch = matrices.shapes()[0]
        _, push = jax.linearize(lambda flat: members(flat).spread(mode, batch), flat)

        def column(unit: Flat) -> Flat:
            weighted = apply(mode, _times, family, matrices, here._replace(tree=push(unit)))
            return jax.linear_transpose(push, flat)(weighted)[0] / math.prod(batch)

        def admits(move: Flat) -> Array:
            return apply(mode, _admits, family, here, members(flat + move)).all()

        at_once = max(1, _AT_ONCE // max(1, matrices.tree[0].size))
        information = jax.lax.map(column, jnp.eye(len(flat), dtype=flat.dtype), batch_size=at_once)
        information = _damped((information + information.T) / 2, damping)
        free = independent_rows(information) | jnp.isnan(information).any()
        step = _limited(invert(information, free) @ gradient, gradient, longest, admits)
        # What does not enter η has no information, and keeps its plain gradient.
        return layout.unravel(jnp.where(jnp.diagonal(information) == 0, gradient, step))


def _as_eta(family: Family, tree: PyTree) -> PyTree:
    """The arrays of a tree in η's structure. `optax.masked` leaves them in the whole model's."""
    structure = layout_of(family, next(events(family)), "point").structure
    if len(leaves := jax.tree.leaves(tree)) != structure.num_leaves:
        raise ValueError(
            f"eta has {structure.num_leaves} arrays, but the params have {len(leaves)}. Pick eta "
            "out with optax.masked, or pass natural=, a function from the params to eta."
        )
    return structure.unflatten(leaves)


def natural_gradient(
    family: Family,
    *,
    natural: Callable[[PyTree], PyTree] | None = None,
    damping: float = 0.0,
    max_length: float | None = None,
) -> "optax.GradientTransformation":
    """Multiply gradients by the inverse of the Fisher information of one observation.

    Chained with `optax.sgd(1.0)` on the mean negative log-likelihood, this is Fisher scoring.
    The params are η, or θ on a curve. With batch axes each member has its own information, so the
    loss should be the sum of the members' means. A redundant entry is held fixed.

    Args:
        natural: a function from any params to η. The information is then JᵀIJ, averaged over the
            batch axes of that η, such as the rows of a regression. Params that do not enter η
            keep their gradient.
        damping: the share of its own diagonal that is added to the information.
        max_length: the longest step, in standard deviations of one observation. A step is then
            also halved until it stays well inside the domain at a learning rate of 1.

    >>> import expfam_jax as ef, jax.numpy as jnp
    >>> transform, eta = ef.inference.natural_gradient(ef.families.bernoulli()), jnp.zeros(2)
    >>> transform.update(jnp.array([0.1, -0.25]), transform.init(eta), eta)[0].tolist()[1]
    -1.0
    """
    import optax

    require_family(family)
    if natural is not None and not callable(natural):
        raise TypeError("natural must be a function from the params to eta.")
    if isinstance(damping, int | float) and not 0 <= damping < math.inf:
        raise ValueError(f"damping must be finite and at least 0, not {damping}.")
    if isinstance(max_length, int | float) and not max_length > 0:
        raise ValueError(f"max_length must be positive, not {max_length}.")

    def precondition(gradient: PyTree, params: PyTree | None) -> PyTree:
        if params is None:
            raise ValueError("natural_gradient needs the params: update(gradient, state, params).")
        with enter(family, gradient, params) as mode:
            settings: Any = mode.floats((damping, max_length))
            if natural is not None:
                given = mode.floats((family, params, gradient))
                return mode.output(_through(natural, *given, *settings))
            both = (
                parameters(mode, family, _as_eta(family, t), "params") for t in (params, gradient)
            )
            step = apply(mode, _of_member, family, *both, *map(Batched.scalars, settings))
        if Layout.of(step).shapes != Layout.of(gradient).shapes:
            raise ValueError(
                "Members of the batch share a parameter. Pass natural=lambda eta: eta."
            )
        return jax.tree.unflatten(jax.tree.structure(gradient), jax.tree.leaves(step))

    return optax.stateless(precondition)
