"""The diagnostics of a regression."""

from typing import Any, Literal, get_args

import numpy as np

from expfam_jax.plot import _canvas, _qq, _reading
from expfam_jax.plot._canvas import Axes, Numbers
from expfam_jax.regression.arguments import one_of
from expfam_jax.regression.result import GLMResult

Kind = Literal["fitted", "qq", "scale", "leverage"]

_NAMED = 3  # the most extreme rows, which get their numbers
_COOK = (0.5, 1)


def _leverage(result: GLMResult, weights: Numbers) -> Numbers:
    """The diagonal of the hat matrix, for one of a row's repeats. QR squares no column."""
    given, free = result._problem.given, result._solution.free
    scales = np.sqrt(weights * np.nan_to_num(result._by_row("information")))
    design = scales[:, None] * np.where(scales[:, None] > 0, result._problem.data.x[:, free], 0)
    if given.l2 is not None:
        design = np.vstack([design, np.diag(np.sqrt(given.l2 * given.dispersion)[free])])
    squares = (np.linalg.qr(design)[0][: len(weights)] ** 2).sum(1)
    return squares / np.where(weights > 0, weights, np.nan)


def _trend(ax: Axes, x: Numbers, y: Numbers, weights: Numbers) -> str:
    """The means in bins of about equal weight."""
    bins = min(round(len(x) ** 0.5 / 2), 25)
    if bins > 1:
        place = np.searchsorted(np.unique(_reading.quantiles(x, weights, np.r_[1:bins] / bins)), x)
        mass, *sums = (np.bincount(place, weights * a) for a in (1, x, y))
        means = (total[mass > 0] / mass[mass > 0] for total in sums)
        ax.plot(*means, path_effects=_canvas.halo(ax))
    return "line: means in bins" * (bins > 1)


def _number_rows(ax: Axes, x: Numbers, y: Numbers, size: Numbers, rows: np.ndarray) -> None:
    for k in np.argsort(size)[-_NAMED:]:
        beside: dict[str, Any] = {"xytext": (4, 0), "textcoords": "offset points", "va": "center"}
        ax.annotate(str(rows[k]), (x[k], y[k]), fontsize="x-small", **beside)


def _cook_contours(ax: Axes, coefficients: int) -> None:
    ax.set(xlim=(0, ax.get_xlim()[1]), ylim=ax.get_ylim())
    h = np.linspace(0, min(ax.get_xlim()[1], 1), 200)[1:]
    for distance, style in zip(_COOK, ("--", ":"), strict=True):
        edge = np.sqrt(distance * coefficients * (1 - h) / h)
        if edge[-1] < np.abs(ax.get_ylim()).max():
            line = _canvas.guide(ax, linestyle=style, label=f"Cook's distance {distance}")
            ax.plot(np.r_[h, np.nan, h], np.r_[edge, np.nan, -edge], **line)
    _canvas.legend(ax)


def residuals(
    result: GLMResult, kind: Kind = "fitted", *, residual: Any = None, ax: Axes | None = None
) -> Axes:
    """One of four diagnostics. The three most extreme rows are marked with their positions.

    Args:
        kind: "fitted" draws residuals against the fitted mean. The others standardise them by
            √(dispersion · (1 − leverage)): "qq" draws them against normal quantiles, "scale" their
            root against the fitted mean, and "leverage" draws them against that.
        residual: a kind for `result.residuals`: by default "deviance", or "pearson" for leverage.
    """
    from scipy import special

    result = _reading.one_fit(result, GLMResult)
    result._require_rows("A plot of residuals")
    one_of("kind", kind, get_args(Kind), " (residual= chooses the residual)")
    if result.classes:
        raise TypeError("A multinomial has no single fitted mean to draw its residuals against.")
    residual = residual or ("pearson" if kind == "leverage" else "deviance")
    y, x, name = result.residuals(residual), result.fitted, f"{residual} residual"
    name = name.replace("pearson", "Pearson")
    if np.isnan(y).all():
        raise _reading.failure(result)
    weights, fitted = result._problem.data.weights, ~np.isnan(y)
    weights = np.where(fitted, 1 if weights is None else weights, 0.0)
    if kind != "fitted":
        one_of("residual", residual, ("deviance", "pearson"))
        leverage = _leverage(result, weights)
        # A row with a coefficient to itself has a residual of 0 / 0.
        rest = np.where(1 - leverage > 1e-10, 1 - leverage, np.nan)
        with np.errstate(all="ignore"):
            y, name = y / np.sqrt(result.dispersion * rest), f"standardised {name}"
        x = leverage if kind == "leverage" else x
    [rows] = np.nonzero(np.isfinite(x + y))
    if not len(rows):
        raise ValueError("The fit is exact, so its residuals cannot be standardised.")
    x, y, weights = x[rows], y[rows], weights[rows]
    ax, trend = _canvas.axes(ax), ""
    if kind == "qq":
        q = _qq.positions(weights)
        _qq.against_diagonal(ax, special.ndtri(q), _reading.quantiles(y, weights, q))
        _canvas.name_axes(ax, "normal quantile", name)
    elif kind == "leverage":
        _canvas.dots(ax, x, y)
        _number_rows(ax, x, y, y * y * x / (1 - x), rows)
        _cook_contours(ax, result._solution.df)
        _canvas.name_axes(ax, "leverage", name)
    else:
        if kind == "scale":
            y, name = np.sqrt(np.abs(y)), f"√|{name}|"
        _canvas.dots(ax, x, y)
        trend = _trend(ax, x, y, weights)
        _number_rows(ax, x, y, np.abs(y), rows)
        _canvas.name_axes(ax, "fitted mean", name)
    if kind in ("fitted", "leverage"):
        ax.axhline(0, **_canvas.guide(ax, linestyle="-", linewidth=0.6))
    lost = np.count_nonzero(fitted) - len(rows)
    undefined = f"rows with no such residual: {lost:,}" * bool(lost)
    _canvas.remark(ax, [_reading.caveat(result), undefined, trend])
    return ax
