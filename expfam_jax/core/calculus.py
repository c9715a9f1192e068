"""What follows from differentiating A, for one parameter. For a curved family that is θ."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, PRNGKeyArray, PyTree

from expfam_jax.core import measure
from expfam_jax.core.centring import Frame, Params, frame_of
from expfam_jax.core.definition import MAX_DENSE, Definition, Layout, inner, ravel
from expfam_jax.core.gradients import nan_unless
from expfam_jax.core.measure import Density
from expfam_jax.core.support import Range
from expfam_jax.numerics.quadrature.chart import Chart


def _frame_around(definition: Definition, eta: PyTree) -> Frame | None:
    """A frame that puts the distribution near 0 or 1, if ⟨η, T⟩ and A can both be huge."""
    centring = definition.centring
    if centring is None or not has_own_frame(definition):
        return None
    location = centring.location(definition.params(eta))
    return frame_of(centring.without_stretch(), location, location, location)


def _into(definition: Definition, frame: Frame, eta: PyTree) -> PyTree:
    if definition.reframe:
        return definition.move(eta, frame)
    return definition.natural(definition.carry(definition.params(eta), frame.inverse()))


def centred(
    definition: Definition, point: PyTree, wanted: bool = True
) -> tuple[Definition, PyTree, Frame]:
    """The full family and η, in the distribution's own frame where that saves digits."""
    definition, eta = definition.full, definition.eta(point)
    frame = _frame_around(definition, eta) if wanted else None
    if frame is None:
        zero = jnp.zeros((), ravel(eta).dtype)
        return definition, eta, Frame(zero, zero + 1)
    return definition.within(frame), _into(definition, frame, eta), frame


def has_own_frame(definition: Definition) -> bool:
    """Whether `centred` moves the distribution."""
    return bool(definition.centring and (definition.closed_form or definition.reframe))


def on_tangent(definition: Definition, change: PyTree, theta: PyTree) -> Float[Array, ""]:
    """A along a curve's tangent at θ. Its Hessian at no change is the information about θ."""
    if (frame := _frame_around(definition.full, definition.eta(theta))) is not None:
        definition = definition.within(frame)
    return definition.A(jax.tree.map(jnp.add, *jax.jvp(definition.eta, (theta,), (change,))))


def natural(definition: Definition, params: Params) -> tuple[PyTree, Bool[Array, ""]]:
    return definition.natural(params), definition.in_range(params)


def mean(definition: Definition, point: PyTree) -> PyTree:
    value, gradient = jax.value_and_grad(definition.A)(definition.eta(point))
    return nan_unless(jnp.isfinite(value), gradient)


def _derivative(definition: Definition, order: int, point: PyTree) -> Float[Array, "*d"]:
    layout = Layout.of(point)
    if layout.size**order > MAX_DENSE**2:
        raise ValueError(
            f"A cumulant is limited to {MAX_DENSE**2:,} entries; this has {layout.size}^{order}."
        )

    def along(flat: Array) -> Array:
        if definition.curve:
            return on_tangent(definition, layout.unravel(flat), point)
        return definition.A(layout.unravel(flat))

    derivative = jax.grad(along)
    for _ in range(order - 1):
        derivative = jax.jacfwd(derivative)
    at = jnp.zeros_like(ravel(point)) if definition.curve else ravel(point)
    return nan_unless(jnp.isfinite(along(at)), derivative(at))


def cumulant(definition: Definition, order: int, point: PyTree) -> Float[Array, "*d"]:
    return _derivative(definition.full, order, definition.eta(point))


def fisher(definition: Definition, point: PyTree) -> Float[Array, "d d"]:
    return _derivative(definition, 2, point)


def log_prob(definition: Definition, point: PyTree, x: Float[Array, "*event"]) -> Float[Array, ""]:
    _, eta, frame = centred(definition, point)
    frame = Frame(*(jnp.broadcast_to(part, x.shape) for part in frame))
    return definition.full.log_prob(eta, frame, x)


def score(definition: Definition, point: PyTree, x: Float[Array, "*event"]) -> PyTree:
    exposure = definition.exposure(x) if definition.exposure else 1
    means = mean(definition, point)
    residual = jax.tree.map(lambda t, m: exposure * (t - m), definition.T(x), means)
    return nan_unless(definition.contains(x), jax.vjp(definition.eta, point)[1](residual)[0])


def kl(definition: Definition, p: PyTree, q: PyTree) -> Float[Array, ""]:
    full, p, q = definition.full, definition.eta(p), definition.eta(q)
    if (frame := _frame_around(full, p)) is not None:
        full, p, q = full.within(frame), _into(full, frame, p), _into(full, frame, q)
    at_p, gradient = jax.value_and_grad(full.A)(p)
    divergence = full.A(q) - at_p - inner(gradient, jax.tree.map(jnp.subtract, q, p))
    return jnp.where(divergence < 0, 0, divergence)


def entropy(definition: Definition, event: tuple[int, ...], point: PyTree) -> Float[Array, ""]:
    if (known := definition.full.entropy) is not None:
        eta = definition.eta(point)
        return known(eta) + 0 * definition.A(eta)
    definition, eta, frame = centred(definition, point)
    stretch = jnp.log(jnp.broadcast_to(frame.scale, event)).sum()
    log_h = definition.constant_log_h(jnp.ones(event, stretch.dtype))
    if log_h is not None:
        value, means = jax.value_and_grad(definition.A)(eta)
        size = jnp.abs(value) + inner(*jax.tree.map(jnp.abs, (eta, means)))
        found = measure.unless_rough(
            value - inner(eta, means) - log_h, jnp.finfo(size.dtype).eps * size
        )
        return found + stretch
    if event and not measure.is_measurable(definition):
        raise TypeError("A family of vectors whose base measure varies needs an entropy=.")
    measure.require_measurable(definition.support, "With a base measure that varies, entropy")
    density, log_total = Density.of(definition, eta)

    def surprise(x: Array) -> Array:
        log = density.log(x)
        return jnp.where(log == -jnp.inf, 0, log_total - log)

    return (
        measure.unless_rough(
            density.mean(surprise), jnp.finfo(stretch.dtype).eps * jnp.abs(log_total)
        )
        + stretch
    )


def sample(
    definition: Definition, shape: tuple[int, ...], key: PRNGKeyArray, point: PyTree
) -> Float[Array, "*shape"]:
    support = definition.support
    definition, eta, frame = centred(definition, point, definition.sampler is None)
    if definition.sampler is not None:
        x = definition.sampler(key, eta, shape)
    else:
        if definition.event_ndim and not measure.is_measurable(definition):
            raise TypeError("A family of vectors needs a sampler=.")
        measure.require_measurable(definition.support, "Without a sampler=, sample")
        x = frame.shift + frame.scale * Density.of(definition, eta)[0].draw(key, shape)
        x = measure.held_within(support, x)  # type: ignore[arg-type]
    value = definition.A(eta)
    if isinstance(support, Range) and not support.closed:
        # A draw that rounds onto an open end would be bad data to `fit`.
        chart = Chart.between(support.low, support.high, value.dtype)
        x = x if chart.is_identity else jnp.clip(x, *chart.inner_ends(value.dtype))
    return jnp.where(jnp.isfinite(value), x, jnp.nan).astype(value.dtype)
