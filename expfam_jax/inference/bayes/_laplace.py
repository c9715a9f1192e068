"""Laplace's approximation: η is normal, with the posterior's own mode and curvature."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax, random
from jax.scipy.special import ndtri
from jaxtyping import Array, Float, PRNGKeyArray

from expfam_jax.core.centring import Params
from expfam_jax.core.definition import ravel
from expfam_jax.core.gradients import nan_unless
from expfam_jax.inference.bayes._target import Target
from expfam_jax.mle.uncertainty import intervals
from expfam_jax.numerics.loops import anywhere

_MAX_ROUNDS = 200


class Laplace(NamedTuple):
    target: Target

    def log_total(self) -> Float[Array, ""]:
        target = self.target
        normal = target.layout.size * math.log(2 * math.pi) / 2
        return target.prior_at(target.peak) + target.log_volume + normal

    def _params(self, z: Float[Array, " d"]) -> Params:
        return self.target.params(self.target.point(z))

    def ends(self, q: Float[Array, "2"]) -> Params:
        """As `confint` makes them, on the scale that keeps each parameter in its range."""
        origin = jnp.zeros(self.target.layout.size, q.dtype)
        slopes = jax.jacfwd(self._params)(origin)
        errors = jax.tree.map(lambda slope: jnp.linalg.norm(slope, axis=-1), slopes)
        return intervals(self.target.definition, True, self.mean(), errors, -ndtri(q[0]))

    def mean(self) -> Params:
        return self.target.params(ravel(self.target.peak))

    def draws(self, key: PRNGKeyArray, n: int) -> Params:
        """A draw that falls outside the domain, or the prior's support, is drawn again."""
        target = self.target

        def redraw(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            turn, wanted, z = state
            z = jnp.where(
                wanted[:, None], random.normal(random.fold_in(key, turn), z.shape, z.dtype), z
            )
            logs, _ = jax.vmap(lambda z: target.log_density(target.point(z)))(z)
            return turn + 1, wanted & (logs == -jnp.inf), z

        known = jnp.isfinite(self.log_total())
        _, wanted, z = lax.while_loop(
            lambda state: anywhere(state[1]) & (state[0] < _MAX_ROUNDS),
            redraw,
            (
                jnp.int32(0),
                jnp.full(n, known),
                jnp.zeros((n, target.layout.size), target.mass.dtype),
            ),
        )
        return nan_unless(~wanted, jax.vmap(self._params)(z))
