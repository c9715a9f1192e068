"""The results and rows that a picture is of, checked and in float64 NumPy."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Float

from expfam_jax.core import intake, tables
from expfam_jax.core.mode import FLOAT64, is_traced
from expfam_jax.core.status import Status
from expfam_jax.inference._comparable import family_of
from expfam_jax.latent.reading import Interval
from expfam_jax.latent.result import EMResult
from expfam_jax.mle.result import FitResult
from expfam_jax.mle.sample import per_row
from expfam_jax.plot._canvas import Numbers
from expfam_jax.regression.result import GLMResult

_VERBS = {FitResult: "ef.fit", GLMResult: "ef.glm", EMResult: "ef.em"}


def on_host(result: Any, *kinds: type) -> Any:
    """A result of one of these kinds. In float64, a grid is not coarsened by the fit's dtype."""
    if not isinstance(result, kinds):
        verbs = " or ".join(_VERBS[kind] for kind in kinds)
        raise TypeError(f"This picture is of a result of {verbs}, not of {type(result).__name__}.")
    found: Any = result
    if is_traced() or not found._is_concrete:
        raise TypeError("Nothing can be drawn inside jit, vmap or grad.")
    if not isinstance(found.status, jax.Array):
        return found  # with what it has already computed
    return jax.tree.map(lambda a: np.asarray(a, float if a.dtype.kind == "f" else None), found)


def one_fit(result: Any, *kinds: type) -> Any:
    result = on_host(result, *kinds)
    if result.status.ndim:
        raise ValueError(
            f"This picture is of one fit, but the result is a batch of shape "
            f"{result.status.shape}. Pick one with result[label], or compare them all with "
            "ef.plot.forest."
        )
    return result


def failure(result: Any) -> ValueError:
    status = Status(int(result.status))
    return ValueError(
        f"There is nothing to draw: the fit ended with {status.name}. {status.advice}"
    )


def caveat(result: Any) -> str:
    """For a fit that has something to draw, though it did not converge."""
    return f"the fit ended with {Status(int(result.status)).name}" * (not result.converged)


def chosen(names: Iterable[str], wanted: Any) -> list[str]:
    """The entries that are `wanted`: one such as "mean[0]", all those of "mean", or a list."""
    names = list(names)
    if wanted is None:
        return names
    found = []
    for one in map(str, wanted if isinstance(wanted, list | tuple) else [wanted]):
        matches = [one] if one in names else [n for n in names if n.startswith(f"{one}[")]
        if not matches:
            raise ValueError(f"There is no parameter {one!r}. There are {tables.listing(names)}.")
        found += matches
    return found


def flat(params: Any) -> Numbers:
    """One fit's entries, in the order of their names."""
    return np.concatenate(list(tables.entries(params, ()).values()))


class Sample(NamedTuple):
    x: Float[np.ndarray, "n *event"]
    weights: Numbers
    names: list[str]  # of the columns
    missing: int = 0  # rows that were left out

    @property
    def remark(self) -> str:
        return f"rows with missing values: {self.missing:,}" * bool(self.missing)

    def present(self) -> "Sample":
        """The rows that have a weight and no gap."""
        gaps = np.isnan(self.x).any(tuple(range(1, self.x.ndim))) | np.isnan(self.weights)
        kept = (self.weights > 0) & ~gaps
        if not kept.any():
            raise ValueError("There are no rows to draw.")
        missing = np.count_nonzero(gaps & (self.weights != 0))
        return Sample(self.x[kept], self.weights[kept], self.names, int(missing))

    def position(self, column: Any) -> int:
        """Of a column that is given by its name or its position."""
        if isinstance(column, int | np.integer) and 0 <= column < len(self.names):
            return int(column)
        if column not in self.names:
            raise ValueError(f"x has no column {column!r}. It has {tables.listing(self.names)}.")
        return self.names.index(column)


def _event(result: Any) -> tuple[int, ...]:
    if isinstance(result, FitResult):
        return result._fit.frame.shift.shape
    return () if result.model.takes_intervals else result._setting.typical.shape


def sample(result: Any, x: Any, weights: Any, data: Any) -> Sample:
    """Rows for one fit. The columns of a frame are matched by name with those that were fitted."""
    if isinstance(x, Interval):
        raise TypeError("Intervals cannot be drawn as values. Pass rows that were fully observed.")
    event, is_complex = _event(result), family_of(result).definition.is_complex
    x, weights = intake.column(data, x), intake.column(data, weights)
    table, names = intake.as_table(x), None
    if intake.is_frame(table):
        parts = result._labels.parts
        x = table = intake.in_order(table, parts, "x") if parts else table
        names = list(map(str, table.columns))
    elif table is not None and table.name not in ("", None):
        names = [str(table.name)]
    values = intake.floats(FLOAT64, intake.as_pairs(x) if is_complex else x, "x")
    values = values[:, 0] if not event and values.shape[1:] == (1,) else values
    if not values.ndim or values.shape[1:] != event:
        wanted = ", ".join(["rows", *map(str, event)])
        raise ValueError(f"x must be one sample of shape ({wanted}), not {values.shape}.")
    weights = per_row(FLOAT64, 1 if weights is None else weights, "weights", len(values), None)
    weights = np.asarray(weights, float)
    if weights.ndim > 1 or (weights < 0).any() or np.isinf(weights).any():
        raise ValueError("weights must hold one finite number for each row, and none below 0.")
    plain = [f"x[{k}]" for k in range(event[0])] if event else ["x"]
    names = ["real part", "imaginary part"] if is_complex else names or plain
    return Sample(values, np.broadcast_to(weights, len(values)), names)


def count(weights: Numbers) -> float:
    """Of the rows. Whole weights count as repeats of theirs."""
    return weights.sum() if (weights == weights.round()).all() else len(weights)


def quantiles(x: Numbers, weights: Numbers, q: Any) -> Numbers:
    """The least x at which the share of the weight reaches each q."""
    if weights.min() == weights.max():
        ordered, shares = np.sort(x), np.arange(1, len(x) + 1)
    else:
        order = x.argsort()
        ordered, shares = x[order], weights[order].cumsum()
    return ordered[np.searchsorted(shares / shares[-1], q)]
