"""Whether the likelihoods of two results can be set side by side."""

import operator
from typing import Any

import jax
import numpy as np

from expfam_jax.core.broadcasting import batch_shape
from expfam_jax.core.definition import Definition
from expfam_jax.core.family import Family
from expfam_jax.core.status import Status
from expfam_jax.latent.result import EMResult
from expfam_jax.mle.result import FitResult
from expfam_jax.regression.result import GLMResult

AnyResult = FitResult | GLMResult | EMResult


def require_result(result: Any, role: str) -> None:
    if not isinstance(result, AnyResult):
        raise TypeError(f"{role} must come from fit, glm or em, not be {type(result).__name__}.")


def family_of(result: AnyResult) -> Family:
    return result.model.family if isinstance(result, EMResult) else result.family


def _has_base_measure(definition: Definition) -> bool:
    factors = definition.full.factors
    parts = () if factors is None else factors if isinstance(factors, tuple) else (factors,)
    known = definition.log_base_measure is not None
    return known and all(_has_base_measure(part.definition) for part in parts)


def require_base_measure(result: AnyResult, role: str) -> None:
    """Raise if the log-likelihood is known only up to a constant."""
    model = getattr(result, "model", None)
    if hasattr(model, "log_base_measure"):  # a user's own, whose rows are not its family's
        known = model.log_base_measure is not None  # type: ignore[union-attr]
    else:
        known = _has_base_measure(family_of(result).definition)
    if not known:
        raise ValueError(
            f"{role} has no base measure, so its log-likelihood lacks a constant and cannot be "
            "set beside another family's. Give it a log_base_measure=."
        )


def uncurved(family: Family) -> Family:
    while family.name == "curved":
        family = family.fixed["family"]
    return family


def same_kind(first: Family, second: Family) -> bool:
    """Whether they are one family, but for their fixed numbers."""
    return operator.eq(*map(jax.tree.structure, (first, second)))


def require_same_rows(
    first: AnyResult, second: AnyResult, roles: str, traced: bool, pooled: bool = False
) -> None:
    """Raise where the two are known to be of different data, or of masses and of densities.

    With `pooled`, the second is of the rows of all the groups of the first.
    """
    supports = [family_of(result).support for result in (first, second)]
    if len({support.discrete for support in supports if support is not None}) > 1:
        raise ValueError(
            f"Of {roles}, one gives probabilities and the other densities, which have units."
        )
    n, status = (first.n.sum(-1), first.status.max(-1)) if pooled else (first.n, first.status)
    batch_shape(status.shape, second.status.shape)
    for axis in ("groups", "columns"):
        a, b = (getattr(result._labels, axis) for result in (first, second))
        if a is not None and b is not None and not np.array_equal(a.labels, b.labels):
            raise ValueError(f"The {axis} of {roles} differ.")
    if traced:
        return
    one, other = np.broadcast_arrays(n, second.n)
    fitted = np.maximum(status, second.status) != Status.BAD_DATA
    if (differs := fitted & ~np.isclose(one, other, rtol=1e-5, atol=0)).any():
        raise ValueError(
            f"The rows of {roles} differ: one has {one[differs].flat[0]:g} and the other "
            f"{other[differs].flat[0]:g}. Fit both to the same rows, with the same weights."
        )
