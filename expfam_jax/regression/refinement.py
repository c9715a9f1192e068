"""One last step in the design as it was given, for fits whose columns are strongly correlated.

An orthonormal basis of such columns is rounded, which shows beside small residuals or heavy rows.
"""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from expfam_jax.core.blocks import each
from expfam_jax.core.status import Status
from expfam_jax.numerics.loops import anywhere
from expfam_jax.regression.block import Fit, Plan
from expfam_jax.regression.rows import Rows
from expfam_jax.regression.solution import Solution, widening

_CORRELATED = 30  # times by which the other columns widen a standard error


def _step(fit: Fit, s: Solution) -> Float[Array, " d"]:
    def score(rows: Rows) -> Float[Array, " d"]:
        slope = fit.model.expand(fit.state(rows, s.point), rows.t)[1]
        return (rows.weigh(slope) @ rows.x).ravel()

    return -s.spread @ (fit.rows.total(score) @ s.spread) / s.dispersion


def refined(plan: Plan, fit: Fit, s: Solution) -> Solution:
    # The information must be the loss's own curvature, or the step may overshoot.
    if plan.firth or plan.size or fit.ridge is not None or not fit.model.canonical:
        return s
    fit, plain = lax.stop_gradient((fit, s))
    has_maximum = (s.status == Status.CONVERGED) | (s.status == Status.NOT_IDENTIFIED)
    wanted = (has_maximum & (widening(plain.spread) > _CORRELATED))[:, None]
    move = lax.cond(
        anywhere(wanted),
        lambda: jnp.where(wanted, each(_step, fit, plain), 0),
        lambda: jnp.zeros_like(plain.point),
    )
    move = jnp.where(jnp.isfinite(move).all(1, keepdims=True), move, 0)
    return s._replace(point=s.point + move, coef=s.coef + move)
