"""A number to be profiled, and the scale on which it is searched, for a block of fits."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, PyTree

from expfam_jax.core.definition import Defined, Definition, each_fit, to_vectors
from expfam_jax.mle.region import PerFit, Region
from expfam_jax.numerics import linalg
from expfam_jax.numerics.linalg import Matrix, Vector, entrywise

_LINEAR = 4.0  # standard errors, beyond which a quantity without a range is taken by its logarithm


class Quantity(NamedTuple):
    """A function g of the point in the frame."""

    function: Callable[[Definition, PyTree, PyTree], Float[Array, ""]]  # of the point and `given`
    given: PyTree  # for each fit
    positive: Bool[Array, ""]
    probability: Bool[Array, ""]

    def at(self, region: Region, point: Vector) -> PerFit:
        return each_fit(self.function, region.family, region.layout.from_vectors(point), self.given)

    def gradient(self, region: Region, point: Vector) -> tuple[PerFit, Vector]:
        def on_one(family: Defined, point: PyTree, given: PyTree) -> PyTree:
            return jax.value_and_grad(self.function, 1)(family.definition, point, given)

        points = region.layout.from_vectors(point)
        value, slope = jax.vmap(on_one)(region.family, points, self.given)
        return value, to_vectors(slope)

    def unbounded(self, centre: PerFit, error: PerFit, value: PerFit) -> PerFit:
        """The value on a scale that has no ends, and on which poles are mild."""
        ranged = self.positive | self.probability
        inside = jnp.where(ranged, value, 0.5)
        log = jnp.log(inside) - jnp.log1p(-jnp.where(self.probability, inside, 0))
        return jnp.where(ranged, log, jnp.arcsinh((value - centre) / (_LINEAR * error)))

    def end(self, side: PerFit) -> PerFit:
        low = jnp.where(self.positive | self.probability, 0, -jnp.inf)
        return jnp.where(side > 0, jnp.where(self.probability, 1, jnp.inf), low)


def with_curvature(
    function: Callable[[Vector], tuple[PerFit, Vector]], point: Vector, steps: Vector
) -> tuple[PerFit, Vector, Matrix]:
    """A value and its gradient, and a Hessian from differences of the gradient.

    That only steers the search. An exact one of a quantile would take a minute to compile.
    """

    def like_point(array: Array) -> Vector:
        listed = isinstance(point, list) and array.ndim > 1
        return [like_point(row) for row in array] if listed else array

    here, steps = linalg.stack(point), linalg.stack(steps)
    moves = jnp.eye(len(here) + 1, len(here), -1, dtype=here.dtype)[..., None] * steps
    values, slopes = jax.vmap(lambda at: function(like_point(at)))(here + moves)
    stacked = jnp.stack(slopes, 1) if isinstance(slopes, list) else slopes
    bend = (stacked[1:] - stacked[0]) / steps[:, None]
    return (
        values[0],
        entrywise(lambda s: s[0], slopes),
        like_point((bend + bend.swapaxes(0, 1)) / 2),
    )
