"""Saying why a posterior, or one of its numbers, is missing."""

import numpy as np
from jaxtyping import Bool, Int

from expfam_jax.core import status as statuses
from expfam_jax.core.labels import Labels
from expfam_jax.core.status import Status, first_few

_OF_STATUS = {
    Status.NO_MLE: (
        "The posterior is improper, or its mode is on the edge of the domain. Add rows, or use a "
        "proper prior."
    ),
    Status.IMPRECISE: (
        "Rounding would show in the posterior. Use float64, or centre and rescale the data. "
        "method='laplace' also needs a smooth mode."
    ),
    Status.MAX_ITER: "No mode was found. Is the prior finite anywhere near the data?",
}
NO_EVIDENCE = (
    "There is no evidence: the prior is improper, as with a count of 0 or a statistic on the edge "
    "of its range, or rounding in this dtype would spoil it."
)
UNRESOLVED = (
    "Some numbers are NaN. They do not exist, as for the mean of a heavy tail or a named parameter "
    "that is not defined for every η, or quadrature could not resolve them in this dtype. "
    "For many rows, use float64 or method='laplace'."
)


def reasons(status: Int[np.ndarray, "*batch"]) -> dict[str, Bool[np.ndarray, "*batch"]]:
    kinds = [Status(kind) for kind in np.unique(status) if kind]
    return {f"{kind.name}: {_OF_STATUS.get(kind, kind.advice)}": status == kind for kind in kinds}


def warn(failures: dict[str, Bool[np.ndarray, "*batch"]], labels: Labels) -> None:
    """One `FitWarning`, with each reason and the first of the fits that it concerns."""
    lines = []
    for reason, failed in failures.items():
        if failed.ndim and failed.any():
            first = first_few(failed, labels.name)
            lines.append(f"{failed.sum():,} of {failed.size:,}, at {first}. {reason}")
        elif failed.any():
            lines.append(reason)
    if lines:
        statuses.warn("\n".join(lines))
