"""What is given to the solvers for a block of fits, and what they give back."""

from typing import Any, NamedTuple

from jaxtyping import Array, Float, Int, PyTree

from expfam_jax.core.centring import Frame, Params
from expfam_jax.core.definition import Defined, Definition


class Problem(NamedTuple):
    """A block of fits. Every leaf leads with the axis of fits."""

    family: Defined
    target: PyTree  # the mean statistic, in the frame
    size: PyTree  # of the terms that were rounded to make the target
    frame: Frame
    low: Float[Array, "fits *event"]
    high: Float[Array, "fits *event"]
    mass: Float[Array, " fits"]  # the number of rows; not positive where the data are bad


class Solution(NamedTuple):
    status: Int[Array, " fits"]
    n_iter: Int[Array, " fits"]
    local: PyTree  # η in the frame; under NO_MLE, a point far along the way to the limit
    drift: PyTree  # under NO_MLE, one more stride along that way
    free: PyTree  # shaped like η: whether an entry is not redundant
    value: Float[Array, " fits"]  # A(η) − ⟨η, t⟩ in the frame
    params: Params
    eta: PyTree


def publish(definition: Definition, frame: Frame, params: Params, eta: PyTree) -> tuple[Any, Any]:
    """The named and natural parameters of the data as given, from those in the frame."""
    params = definition.carry(params, frame)
    if definition.curve:
        return params, eta
    if definition.reframe:  # its domain may outgrow the named parameters
        return params, definition.move(eta, frame.inverse())
    return params, definition.natural(params) if definition.centring else definition.symmetrise(eta)
