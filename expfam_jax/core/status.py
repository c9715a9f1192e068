"""How a fit ended, and the one warning that reports the failures of a call."""

import enum
import inspect
import warnings
from collections.abc import Callable
from pathlib import Path
from types import FrameType
from typing import Any

import jax
import numpy as np
from jaxtyping import Bool, Int, PyTree


class Status(enum.IntEnum):
    """How a fit ended. A result's `status` is an integer array of these."""

    CONVERGED = 0
    NO_MLE = 1
    NOT_IDENTIFIED = 2
    DEGENERATE = 3
    IMPRECISE = 4
    MAX_ITER = 5
    BAD_DATA = 6

    @property
    def advice(self) -> str:
        """What this status means, and what to try."""
        return _ADVICE[self]


_ADVICE = {
    Status.CONVERGED: "The estimate is at the maximum.",
    Status.NO_MLE: (
        "The likelihood has no maximum inside the model, as when all rows are equal, an outcome "
        "never occurs, the columns separate the outcomes, or a simpler family at this one's edge "
        "fits best. The numbers are limits. Add data or fit that family; or pass prior=, "
        "or to glm firth=True or l2=."
    ),
    Status.NOT_IDENTIFIED: (
        "The data do not determine every parameter, as when a design is not of full rank. Drop "
        "the columns, or fix the parameters, that got NaN."
    ),
    Status.DEGENERATE: "Every restart drove the likelihood to +inf. Pass prior=, or lower k.",
    Status.IMPRECISE: (
        "Rounding would show in the estimate, so it is NaN. Use float64, centre and rescale the "
        "data, or raise tol= to accept fewer digits."
    ),
    Status.MAX_ITER: (
        "The search ended undecided, and the numbers are its last iterate. Raise max_iter=, or "
        "give the family a start=, or em an init=."
    ),
    Status.BAD_DATA: (
        "A value is missing or outside the support, a weight is negative, or there are no rows. "
        "Fit one alone to have the row named; nan_policy='omit' leaves out missing values."
    ),
}


def is_settled(status: Int[Any, "*batch"]) -> Bool[Any, "*batch"]:
    """Whether a fit's numbers are estimates or limits, as far as the data determine them."""
    return status <= int(Status.NOT_IDENTIFIED)


def has_supremum(fit: Any) -> Bool[Any, "*batch"]:
    """Whether its `log_likelihood` is the finite supremum of the likelihood, attained or not."""
    return is_settled(fit.status) & (abs(fit.log_likelihood) < np.inf)


def has_gaps(found: PyTree, batch_ndim: int) -> Bool[np.ndarray, "*batch"]:
    """Which fits have a NaN among their numbers."""
    leaves = map(np.asarray, jax.tree.leaves(found))
    return np.any([np.isnan(a).any(tuple(range(batch_ndim, a.ndim))) for a in leaves], axis=0)


class FitWarning(UserWarning):
    """Some fits of a call did not converge."""


def _frames_to_caller() -> int:
    """The `stacklevel` at which a warning points at the user's line."""
    package = str(Path(__file__).parents[1])
    level = 0
    frame: FrameType | None = inspect.currentframe()
    while frame and frame.f_code.co_filename.startswith(package):
        frame, level = frame.f_back, level + 1
    return level


def warn(message: str) -> None:
    """Issue a `FitWarning` that points at the user's line."""
    warnings.warn(message, FitWarning, stacklevel=_frames_to_caller())


def also_bad(rows: Int[np.ndarray, " bad"]) -> str:
    """What an error that names the first of these rows adds about the others."""
    others = f" Also bad: {len(rows) - 1:,} more, from row {', row '.join(map(str, rows[1:6]))}."
    return others * (len(rows) > 1)


def index_name(index: tuple[int, ...]) -> str:
    return repr(index[0] if len(index) == 1 else index)


def first_few(failed: np.ndarray, name: Callable[[tuple[int, ...]], str] = index_name) -> str:
    """The names of the first fits of a batch that failed."""
    where = np.argwhere(failed)
    return ", ".join(name(tuple(index.tolist())) for index in where[:5]) + ", ..." * (
        len(where) > 5
    )


def warn_of_some(
    failed: np.ndarray, message: str, name: Callable[[tuple[int, ...]], str] = index_name
) -> None:
    """Issue `message` if any fit `failed`. In a batch, its `{which}` counts and names them."""
    if failed.ndim and failed.any():
        count = f"{np.count_nonzero(failed):,} of {failed.size:,}"
        warn(message.format(which=f" for {count} fits, first at {first_few(failed, name)}"))
    elif failed.any():
        warn(message.format(which=""))


def warn_of_failures(
    status: Int[np.ndarray, "*batch"], name: Callable[[tuple[int, ...]], str] = index_name
) -> None:
    """Issue one `FitWarning` for all the fits that did not converge, each known by its `name`."""
    failed = np.count_nonzero(status)
    if not failed:
        return
    if status.ndim == 0:
        only = Status(int(status))
        lines = [f"The fit ended with {only.name}. {only.advice}"]
    else:
        lines = [f"{failed:,} of {status.size:,} fits did not converge."]
        for kind in map(Status, np.unique(status[status != Status.CONVERGED])):
            count, first = np.count_nonzero(status == kind), first_few(status == kind, name)
            lines.append(f"{kind.name}: {count:,}, at {first}. {kind.advice}")
    warn("\n".join(lines))
