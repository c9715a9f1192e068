"""Whether the likelihoods of two results can be set side by side."""

import math
import operator
from typing import Any

import jax
import numpy as np

from expfam_jax.core.broadcasting import batch_shape
from expfam_jax.core.definition import Definition
from expfam_jax.core.family import Family
from expfam_jax.core.measure import has_atom
from expfam_jax.core.status import Status
from expfam_jax.core.support import Support
from expfam_jax.latent.result import EMResult
from expfam_jax.mle.result import FitResult
from expfam_jax.regression.result import GLMResult
from expfam_jax.regression.streaming.fingerprint import responses
from expfam_jax.regression.streaming.result import comparable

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


def same_kind(first: Family, second: Family) -> bool:
    """Whether they are one family, but for their fixed numbers."""
    return operator.eq(*map(jax.tree.structure, (first, second)))


def is_angle(family: Family, name: str) -> bool:
    """Whether a named parameter is known only up to whole turns."""
    return (name, "angle") in family.definition.ranges


def within_half_a_turn(angle: Any) -> Any:
    return angle - math.tau * (angle / math.tau).round()


def _responses_differ(first: GLMResult, second: GLMResult) -> Any:
    """For each lane. The rows may be in another order, or one may stand for several."""
    (y, counts), (other, other_counts) = (
        responses(jax.device_get(problem.data), problem.about.plan.event)
        for problem in comparable(first, second)
    )
    if y.shape[-1] != other.shape[-1]:
        return np.False_
    one, two = (
        (np.where(often[..., None] > 0, np.abs(rows), 0) * often[..., None]).sum(-2, np.float64)
        for rows, often in ((y, counts), (other, other_counts))
    )
    differ = ~np.isclose(one, two, rtol=1e-6, atol=0).all(-1)
    if y.shape[-2] == other.shape[-2]:  # the same column, with gaps in different places
        alike = ((y == other) | np.isnan(y)).all((-2, -1))
        differ = differ | alike & ((counts > 0) != (other_counts > 0)).any(-1)
    return differ


def _disagree_about_zero(first: Support | None, second: Support | None) -> bool:
    if first is None or second is None or not has_atom(first) or has_atom(second):
        return False
    return all(np.any(support.contains(np.zeros(()))) for support in (first, second))  # type: ignore[arg-type]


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
    if _disagree_about_zero(*supports) or _disagree_about_zero(*supports[::-1]):
        raise ValueError(f"Of {roles}, one gives 0 a probability and the other a density.")
    one, other = np.broadcast_arrays(n, second.n)
    fitted = np.maximum(status, second.status) != Status.BAD_DATA
    if (differs := fitted & ~np.isclose(one, other, rtol=1e-5, atol=0)).any():
        raise ValueError(
            f"The rows of {roles} differ: one has {one[differs].flat[0]:g} and the other "
            f"{other[differs].flat[0]:g}. Fit both to the same rows, with the same weights."
        )
    if isinstance(first, GLMResult) and isinstance(second, GLMResult):
        grouped = not pooled and first._labels.groups is not None
        if (_responses_differ(first, second) & (fitted.all(-1) if grouped else fitted)).any():
            raise ValueError(
                f"The likelihoods of {roles} are not of the same responses. A transformed response "
                "is other data, and so are other rows left out."
            )
