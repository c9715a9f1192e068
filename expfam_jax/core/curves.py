"""The objective of a curved family, which is not convex in θ."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PyTree

from expfam_jax.core import newton
from expfam_jax.core.calculus import on_tangent
from expfam_jax.core.definition import (
    Defined,
    Definition,
    Framed,
    Layout,
    expand,
    inner,
    to_vectors,
)
from expfam_jax.numerics import linalg
from expfam_jax.numerics.linalg import Matrix, Vector, entrywise


def objective(definition: Definition, point: PyTree, target: PyTree) -> Float[Array, ""]:
    """The negative log-likelihood of one row, less what does not depend on the parameter."""
    eta = definition.eta(point)
    return definition.A(eta) - inner(eta, target)


def information(family: Defined, layout: Layout, theta: Vector) -> Matrix:
    """The Fisher information about θ, for a block of fits."""
    origin = entrywise(jnp.zeros_like, theta)
    return expand(family, layout, origin, on_tangent, layout.from_vectors(theta))[2]


def expansion(
    family: Framed, layout: Layout, target: PyTree, size: PyTree, theta: Vector
) -> newton.Expansion:
    """Fisher scoring, until the true Hessian's own step is short enough to trust."""
    value, gradient, observed = expand(family, layout, theta, objective, target)
    expected = information(family.family, layout, theta)
    free = entrywise(lambda entry: jnp.ones(entry.shape, bool), theta)
    step = linalg.times(linalg.inverse(observed, free), gradient)
    near = linalg.dot(linalg.times(expected, step), step) < 0.1

    def sizes(family: Defined, theta: PyTree, size: PyTree) -> tuple[Array, PyTree]:
        eta, push = jax.linearize(family.definition.eta, theta)

        def weighed(change: PyTree) -> Array:
            return inner(jax.tree.map(jnp.abs, change), size)

        units = jnp.eye(layout.size, dtype=value.dtype)
        return weighed(eta), layout.unravel(
            jax.vmap(lambda u: weighed(push(layout.unravel(u))))(units)
        )

    value_size, gradient_size = jax.vmap(sizes)(family, layout.from_vectors(theta), size)
    hessian = entrywise(lambda a, b: jnp.where(near, a, b), observed, expected)
    return newton.Expansion(
        value, gradient, hessian, jnp.abs(value) + 2 * value_size, to_vectors(gradient_size)
    )
