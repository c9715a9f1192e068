"""What is known of η: as a first prior and the rows since, and as a density to integrate."""

import dataclasses
import pickle
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.scipy.linalg import solve_triangular
from jaxtyping import Array, Bool, Float, PyTree

from expfam_jax.core import calculus
from expfam_jax.core.centring import Frame, Params
from expfam_jax.core.definition import Definition, Layout, all_finite, cast, inner, ravel
from expfam_jax.core.family import Family
from expfam_jax.core.prior import Prior
from expfam_jax.mle.moments import Moments
from expfam_jax.numerics import definite

Point = Float[Array, " d"]  # η in a frame, or θ on a curve, flattened


@dataclasses.dataclass(frozen=True)
class LogPrior:
    """A user's function, in a form that can be pickled even if it is a lambda."""

    function: Callable[[PyTree], Any]

    def __getstate__(self) -> bytes:
        import cloudpickle

        return cloudpickle.dumps(self.function)

    def __setstate__(self, payload: bytes) -> None:
        vars(self).update(function=pickle.loads(payload))


class Knowledge(NamedTuple):
    """The rows stay apart from the prior, since their moments are centred and its are raw."""

    family: Family
    origin: Prior | None  # None where the first prior is a function
    moments: Moments


def reframed(definition: Definition, point: PyTree, change: Frame) -> tuple[PyTree, Array]:
    """The parameter of `change`'s local variable, and the log of that linear map's determinant."""
    flat, layout = ravel(point), Layout.of(point)
    if definition.curve or not definition.centring:
        return point, jnp.zeros((), flat.dtype)

    def moved(flat: Point) -> Point:
        return ravel(definition.move(layout.unravel(flat), change))

    slope = jax.jacfwd(moved)(jnp.zeros_like(flat))
    return layout.unravel(moved(flat)), jnp.linalg.slogdet(slope)[1]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Target:
    """The density exp(mass (⟨η, statistic⟩ − A(η)) + log_prior(η)) of one fit, in its frame."""

    family: Family
    frame: Frame
    statistic: PyTree
    mass: Float[Array, ""]
    peak: PyTree  # the mode; NaN where none is known
    free: PyTree  # shaped like it: whether an entry is not redundant
    root: Float[Array, "d d"] | None  # lower triangular, of a covariance about as wide as the peak
    log_prior: LogPrior | None = dataclasses.field(metadata={"static": True})

    @property
    def definition(self) -> Definition:
        return self.family.definition.within(self.frame)

    @property
    def layout(self) -> Layout:
        return Layout.of(self.peak)

    @property
    def named_layout(self) -> Layout:
        return Layout.of(self.definition.params(self.peak))

    @property
    def log_volume(self) -> Float[Array, ""]:
        """Of a unit of the standardised coordinates."""
        assert self.root is not None
        return jnp.log(jnp.diagonal(self.root)).sum()

    @property
    def is_concave(self) -> bool:
        return self.log_prior is None and self.family.definition.curve is None

    @property
    def is_known(self) -> Bool[Array, ""]:
        return all_finite(self.peak)

    def point(self, z: Point) -> Point:
        """At these standardised coordinates. The first entry depends on the first of them alone."""
        assert self.root is not None
        return ravel(self.peak) + (self.root * z).sum(1)

    def _held(self, point: Point) -> PyTree:
        return self.layout.unravel(jnp.where(ravel(self.free), point, ravel(self.peak)))

    def params(self, point: Point) -> Params:
        return self.definition.params(self._held(point))

    def prior_at(self, point: PyTree) -> Float[Array, ""]:
        """The user's log-prior, as a density in the frame's η."""
        if self.log_prior is None:
            return jnp.zeros_like(self.mass)
        eta, log_volume = reframed(self.family.definition, point, self.frame.inverse())
        value = cast(self.log_prior.function(eta), eta)
        if not isinstance(value, jax.Array) or value.size != 1:
            raise ValueError(
                "The prior must return one number for one eta, but it returned shape "
                f"{jax.tree.map(jnp.shape, value)}."
            )
        return value.reshape(()) + log_volume

    def tilt(self, point: PyTree) -> tuple[Float[Array, ""], Float[Array, ""]]:
        """The conjugate term less its value at the peak, and the rounding to expect in that."""
        definition, info = self.definition, jnp.finfo(self.mass.dtype)
        eta, origin = definition.eta(point), definition.eta(self.peak)
        partition = definition.A(eta)
        gain = inner(jax.tree.map(jnp.subtract, eta, origin), self.statistic)
        size = jnp.abs(partition) + inner(*jax.tree.map(jnp.abs, (eta, self.statistic)))
        # Mass that piles up against an overflow goes on beyond it.
        noise = jnp.maximum(info.eps * self.mass * size, jnp.abs(partition) > info.max / 1024)
        return self.mass * (gain - (partition - definition.A(origin))), noise

    def log_density(self, point: Point) -> tuple[Float[Array, ""], Float[Array, ""]]:
        """Up to a constant, and −inf outside the domain; then its rounding."""
        at = self._held(point)
        (tilt, noise), prior = self.tilt(at), self.prior_at(at)
        # The density is flat along a redundant entry, so any proper one may stand in there.
        value = tilt + prior - ((point - ravel(at)) ** 2).sum() / 2
        noise += jnp.finfo(point.dtype).eps * jnp.abs(prior)
        return jnp.where(jnp.isfinite(value), value, -jnp.inf), noise

    def information(self, point: PyTree) -> Float[Array, "d d"]:
        """Fisher's, in one row."""
        definition = self.family.definition
        return calculus.fisher(definition if definition.curve else self.definition, point)

    def with_curvature(self, curvature: Float[Array, "d d"]) -> "Target":
        """With the `root` of its inverse, which is NaN unless it is definite."""
        free = ravel(self.free)
        unit = jnp.eye(len(free), dtype=curvature.dtype)
        upper = jnp.flip(
            definite.cholesky(jnp.flip(jnp.where(free & free[:, None], curvature, unit)))
        )
        return dataclasses.replace(self, root=solve_triangular(upper.T, unit, lower=True))
