"""The likelihood of two parameters."""

import operator
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Bool, Float

from expfam_jax.core import tables
from expfam_jax.core.broadcasting import Batched, apply
from expfam_jax.core.centring import Params
from expfam_jax.core.definition import Definition, inner
from expfam_jax.core.mode import enter
from expfam_jax.core.results import tail_of
from expfam_jax.core.tables import listing
from expfam_jax.latent._exponential_sum import ExponentialSum
from expfam_jax.latent.reading import Interval
from expfam_jax.latent.result import EMResult
from expfam_jax.mle.result import FitResult
from expfam_jax.mle.uncertainty import Fitted
from expfam_jax.plot import _canvas, _reading
from expfam_jax.plot._canvas import Axes

_SIDE = 64  # of the grid
_MOST_ROWS = 20_000  # for a latent model, each of which is read at every point of the grid
_WIDENINGS = 3
_MARGIN = 0.02
_DECADES = 1.5  # that a positive parameter spans before its axis is logarithmic

_Grid = Float[np.ndarray, "side side"]
_Pair = Float[np.ndarray, "2 side side"]
_Fall = Callable[[_Pair], _Grid]  # from the maximum of the log-likelihood


def _named(result: Any, grid: _Pair) -> dict[str, Any]:
    params = OrderedDict(result.params)
    leaves = jax.tree.leaves(params)
    pieces = np.split(np.moveaxis(grid, 0, -1), np.cumsum([np.size(a) for a in leaves])[:-1], -1)
    shaped = (a.reshape(grid.shape[1:] + np.shape(b)) for a, b in zip(pieces, leaves, strict=True))
    return dict(jax.tree.unflatten(jax.tree.structure(params), shaped))


def _fall_per_row(definition: Definition, fit: Fitted, params: Params) -> Float[Array, ""]:
    """A(η) − A(η̂) − ⟨η − η̂, mean T⟩, in the fit's frame. The mean T is ∇A(η̂) unless it is kept."""
    local = definition.within(fit.frame)
    if definition.curve or not definition.reframe:
        point = definition.natural(definition.carry(params, fit.frame.inverse()))
    else:
        point = definition.move(definition.natural(params), fit.frame)
    best, eta = local.eta(fit.local), local.eta(point)
    top, mean = jax.value_and_grad(local.A)(best)
    mean = mean if fit.target is None else fit.target
    return local.A(eta) - top - inner(mean, jax.tree.map(operator.sub, eta, best))


def _fall_of_fit(result: FitResult) -> _Fall:
    if result.is_profile:
        raise TypeError(
            f"The likelihood of {result._title} needs the rows, which a result does not keep."
        )

    def fall(grid: _Pair) -> _Grid:
        given = Batched.leading(result._fit, 0), Batched.leading(_named(result, grid), 2)
        with enter() as mode:
            return np.asarray(result._fit.mass * apply(mode, _fall_per_row, result.family, *given))

    return fall


def _fall_of_em(result: Any) -> _Fall:
    model, rows = result.model, result._rows
    if result._setting.prior is not None:
        raise ValueError("With a prior, the estimate is not at the top of the likelihood.")
    if len(rows.x) > _MOST_ROWS:
        raise ValueError(
            f"The surface of a latent model is limited to {_MOST_ROWS:,} rows; the fit has "
            f"{len(rows.x):,}. Join equal rows with weights=."
        )
    x = Interval(*rows.x.T) if model.takes_intervals else rows.x
    options: dict[str, Any] = {"weights": rows.weight, "nan_policy": "omit"}

    def fall(grid: _Pair) -> _Grid:
        found = result.log_likelihood - model.log_likelihood(_named(result, grid), x, **options)
        # Where a sum's rates are out of order, the surface is only its own mirror image.
        return np.where((grid[0] < grid[1]) & isinstance(model, ExponentialSum), np.nan, found)

    return fall


def _moved(kind: str | None, value: float, change: _Grid) -> _Grid:
    """value + change to first order, and always within the parameter's range."""
    if kind == "probability":
        return value / (value + (1 - value) * np.exp(-change / (value * (1 - value))))
    return value * np.exp(change / value) if kind in ("positive", "covariance") else value + change


def _reaches_edge(found: _Grid, depth: float) -> Bool[np.ndarray, "ends 2"]:
    inside = np.asarray(found) < depth
    return np.array([[inside[end].any(), inside[:, end].any()] for end in (0, -1)])


def _survey(fall: _Fall, place: Callable[[_Pair], _Pair], depth: float) -> tuple[_Pair, _Grid]:
    """A grid that holds the contour at `depth`, sheared to lie along any ridge.

    `place` takes offsets in standard errors to the parameters.
    """

    def square(low: Any, high: Any) -> _Pair:
        return np.stack(np.meshgrid(*np.linspace(low, high, _SIDE).T, indexing="ij"))

    corners = fall(place(square([-0.02] * 2, [0.02] * 2)))[[0, -1]][:, [0, -1]]
    along, across = np.trace(corners), np.trace(corners[::-1])
    correlation = np.nan_to_num((across - along) / (across + along))
    shear = np.array([[1, 0], [correlation, np.sqrt(max(1 - correlation**2, 1e-12))]])
    reach = np.full((2, 2), 1.3 * np.sqrt(2 * depth))  # below and above, for each parameter
    for _ in range(1 + _WIDENINGS):
        grid = place(np.tensordot(shear, square(-reach[0], reach[1]), 1))
        reached = _reaches_edge(found := fall(grid), depth)
        if not reached.any():
            break
        reach *= np.where(reached, 1.5, 1)
    return grid, found


def _frame(ax: Axes, side: str, kind: str | None, low: float, high: float) -> None:
    if kind == "positive" and high > low * 10**_DECADES:
        margin = (high / low) ** _MARGIN
        ax.set(**{f"{side}scale": "log", f"{side}lim": (low / margin, high * margin)})
    else:
        margin = (high - low) * _MARGIN
        ax.set(**{f"{side}lim": (low - margin, high + margin)})


def likelihood_surface(
    result: FitResult | EMResult,
    *,
    levels: Any = (0.5, 0.9, 0.99),
    ax: Axes | None = None,
) -> Axes:
    """The likelihood of a fit with two parameters, as confidence regions around the estimate.

    The region of level p is where the log-likelihood is within −log(1 − p) of its maximum.
    """
    result = _reading.one_fit(result, FitResult, EMResult)
    if not result.converged:
        raise _reading.failure(result)
    params = tables.entries(result.params, ())
    is_fit = isinstance(result, FitResult)
    if len(params) != 2 or result.df != 2:
        raise ValueError(
            f"A surface needs two free parameters, but {result._title} has {result.df}: "
            f"{listing(list(params))}.{' Use ef.plot.profile for one.' * is_fit}"
        )
    fall = _fall_of_fit(result) if is_fit else _fall_of_em(result)
    levels = np.unique(levels)
    depths = [-np.log(2 * tail_of(level)) for level in levels]
    estimate, errors = _reading.flat(result.params), _reading.flat(result.stderr)
    if not np.isfinite(estimate + errors).all():
        raise ValueError("The fit has no standard errors, as at an edge of its parameters' range.")
    ranges = dict(result.family.definition.ranges) if is_fit else result.model.ranges
    kinds = [ranges.get(name.partition("[")[0]) for name in params]
    with np.errstate(all="ignore"):
        grid, found = _survey(
            fall,
            lambda z: np.stack(list(map(_moved, kinds, estimate, errors[:, None, None] * z))),
            depths[-1],
        )
    found = np.ma.masked_invalid(found)
    ax = _canvas.axes(ax)
    colour = ax.plot(*estimate, marker="+", markersize=9, linestyle="")[0].get_color()
    for depth in depths:
        ax.contourf(*grid, found, [-1, depth], colors=[colour], alpha=0.12)
    contours = ax.contour(*grid, found, depths, colors=[colour], linewidths=1)
    near = grid[:, found.filled(np.inf) < 1.3 * depths[-1]]
    for side, kind, values in zip("xy", kinds, near, strict=True):
        _frame(ax, side, kind, values.min(), values.max())
    names = {depth: f"{100 * level:g}%" for depth, level in zip(depths, levels, strict=True)}
    ax.clabel(contours, fmt=names, fontsize="small")
    _canvas.name_axes(ax, *params)
    has_prior = is_fit and result._fit.prior is not None
    unbounded = "a region goes on beyond the grid" * bool(_reaches_edge(found, depths[-1]).any())
    _canvas.remark(ax, ["with the prior's imagined rows" * has_prior, unbounded])
    return ax
