"""The Fisher information at one parameter, in coordinates that keep its digits."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, PyTree

from expfam_jax.core import calculus
from expfam_jax.core.centring import Frame
from expfam_jax.core.definition import Definition, Layout, ravel
from expfam_jax.core.start import find_anchor
from expfam_jax.numerics import linalg

Flat = Float[Array, " d"]
Square = Float[Array, "d d"]

_MOST_ROUNDING = 0.02  # in an inverse that is still given
_STATIONS = 9  # along a step, at which the domain is checked


def invert(information: Square, free: Bool[Array, " d"]) -> Square:
    """The inverse on the free entries and zero elsewhere; NaN where rounding would show."""
    inverse = linalg.inverse(information[..., None], free[:, None])[..., 0]
    inflation = (jnp.diagonal(information) * jnp.diagonal(inverse)).max()
    return jnp.where(inflation * jnp.finfo(inverse.dtype).eps < _MOST_ROUNDING, inverse, jnp.nan)


class Metric(NamedTuple):
    """Local coordinates are η in the distribution's own frame, or θ on a curve."""

    given: Definition
    definition: Definition  # of the frame's variable
    frame: Frame
    point: PyTree
    information: Square
    outward: Callable[[Flat], Flat]  # a local move to the same move of the user's parameter
    inward: Callable[[Flat], Flat]

    @classmethod
    def at(cls, definition: Definition, point: PyTree) -> "Metric":
        full, local, frame = calculus.centred(definition, point)
        layout, framed = Layout.of(point), calculus.has_own_frame(definition.full)
        if definition.curve or not framed:
            own = definition.within(frame) if framed else definition
            return cls(
                definition, own, frame, point, calculus.fisher(definition, point), ravel, ravel
            )

        def carried(frame: Frame) -> Callable[[Flat], Flat]:
            return jax.linearize(
                lambda flat: ravel(definition.move(layout.unravel(flat), frame)), ravel(local)
            )[1]

        information = calculus.fisher(full, local)
        return cls(
            definition, full, frame, local, information, carried(frame.inverse()), carried(frame)
        )

    @property
    def free(self) -> Bool[Array, " d"]:
        """The entries that are not redundant."""
        definition, dtype = self.definition, self.information.dtype
        if definition.minimal and not definition.curve or definition.closed_form:
            return jnp.ones(len(self.information), bool)
        # The rank is that at a plain point, since here an entry may merely be ill-conditioned.
        if not (curve := definition.curve):
            return find_anchor(definition, Layout.of(self.point), dtype).free
        plain = calculus.fisher(self.given, curve.layout.unravel(jnp.asarray(curve.init, dtype)))
        independent = linalg.independent_rows(plain) | linalg.independent_rows(self.information)
        return independent & (jnp.diagonal(self.information) != 0) | jnp.isnan(self.information[0])

    def local_gradient(self, gradient: Flat) -> Flat:
        return jax.linear_transpose(self.outward, gradient)(gradient)[0]

    def admits(self, move: Flat) -> Bool[Array, ""]:
        """Whether a local move ends in the domain."""
        start, layout = self.definition.eta(self.point), Layout.of(self.point)
        end = self.definition.eta(layout.unravel(ravel(self.point) + move))

        def on_the_way(share: Array) -> Array:
            return self.definition.A(jax.tree.map(lambda a, b: a + share * (b - a), start, end))

        # Beyond a pole a formula for A can be finite again, but it is not convex on the way.
        shares = jnp.linspace(0, 1, _STATIONS, dtype=move.dtype)
        values, slopes = jax.vmap(lambda s: jax.jvp(on_the_way, (s,), (jnp.ones_like(s),)))(shares)
        chords = jnp.diff(values) * (_STATIONS - 1)
        slack = jnp.finfo(move.dtype).eps ** 0.5 * (1 + jnp.abs(values).max())
        convex = (slopes[:-1] <= chords + slack) & (chords <= slopes[1:] + slack)
        return jnp.isfinite(values).all() & convex.all()
