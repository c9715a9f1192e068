"""The conjugate prior."""

import dataclasses

import jax
from jaxtyping import ArrayLike, Float, PyTree


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Prior:
    """`count` imagined rows whose mean T is `statistic`: the density exp(count (⟨η, T⟩ − A(η))).

    Both broadcast against the batch. `family.mean(family.natural(...))` gives the `statistic` of
    a prior that is centred on named parameters.
    """

    statistic: PyTree
    count: Float[ArrayLike, "*#batch"]
