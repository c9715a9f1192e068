"""What follows from differentiating A, for one parameter."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, PRNGKeyArray, PyTree

from expfam_jax.core.centring import Frame, Params, frame_of
from expfam_jax.core.definition import MAX_DENSE, Definition, Layout, inner, ravel
from expfam_jax.core.gradients import nan_unless


def _frame_around(definition: Definition, eta: PyTree) -> Frame:
    """A frame in which the distribution lies near the origin or near 1."""
    centring = definition.centring
    assert centring is not None
    location = centring.location(definition.params(eta))
    kind = "scale" if centring.kind == "scale" else "shift"
    return frame_of(centring._replace(kind=kind), location, location, location)  # type: ignore[arg-type]


def _into(definition: Definition, frame: Frame, eta: PyTree) -> PyTree:
    return definition.natural(definition.carry(definition.params(eta), frame.inverse()))


def _is_shifted(definition: Definition) -> bool:
    """Whether ⟨η, T⟩ and A can both be huge, so that their difference needs a frame."""
    return definition.centring is not None and definition.closed_form is not None


def natural(definition: Definition, params: Params) -> tuple[PyTree, Bool[Array, ""]]:
    return definition.natural(params), definition.in_range(params)


def mean(definition: Definition, eta: PyTree) -> PyTree:
    value, gradient = jax.value_and_grad(definition.A)(eta)
    return nan_unless(jnp.isfinite(value), gradient)


def cumulant(definition: Definition, order: int, eta: PyTree) -> Float[Array, "*d"]:
    layout = Layout.of(eta)
    if layout.size**order > MAX_DENSE**2:
        raise ValueError(
            f"A cumulant is limited to {MAX_DENSE**2:,} entries; this has {layout.size}^{order}."
        )
    derivative = jax.grad(lambda flat: definition.A(layout.unravel(flat)))
    for _ in range(order - 1):
        derivative = jax.jacfwd(derivative)
    return nan_unless(jnp.isfinite(definition.A(eta)), derivative(ravel(eta)))


def log_prob(definition: Definition, eta: PyTree, x: Float[Array, "*event"]) -> Float[Array, ""]:
    if not _is_shifted(definition):
        return definition.log_prob(eta, frame_of(None, x, x, x), x)
    frame = _frame_around(definition, eta)
    return definition.log_prob(_into(definition, frame, eta), frame, x)


def score(definition: Definition, eta: PyTree, x: Float[Array, "*event"]) -> PyTree:
    exposure = definition.exposure(x) if definition.exposure else 1
    residual = jax.tree.map(lambda t, m: exposure * (t - m), definition.T(x), mean(definition, eta))
    return nan_unless(definition.contains(x), residual)


def kl(definition: Definition, p: PyTree, q: PyTree) -> Float[Array, ""]:
    if _is_shifted(definition):
        frame = _frame_around(definition, p)
        p, q = _into(definition, frame, p), _into(definition, frame, q)
    at_p, gradient = jax.value_and_grad(definition.A)(p)
    divergence = definition.A(q) - at_p - inner(gradient, jax.tree.map(jnp.subtract, q, p))
    return jnp.where(divergence < 0, 0, divergence)


def sample(
    definition: Definition, shape: tuple[int, ...], key: PRNGKeyArray, eta: PyTree
) -> Float[Array, "*shape"]:
    assert definition.sampler is not None
    value = definition.A(eta)
    return jnp.where(jnp.isfinite(value), definition.sampler(key, eta, shape), jnp.nan).astype(
        value.dtype
    )
