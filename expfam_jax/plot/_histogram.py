"""A sample of numbers as bars, and the points at which a fitted curve is compared with them."""

import math
from typing import Any, NamedTuple

import numpy as np

from expfam_jax.core import measure
from expfam_jax.core.mode import enter
from expfam_jax.core.support import Circle, Points, untruncated
from expfam_jax.plot._canvas import Numbers
from expfam_jax.plot._members import POINTS
from expfam_jax.plot._reading import Sample, count, quantiles

_MOST_BARS = 100
_HEAD = 40  # the values that get bars, where the tail of some counts would dwarf the rest
_SKEWED = 25  # the ratio of the 99th percentile to the median, past which the axis is logarithmic


class Bars(NamedTuple):
    edges: Numbers | None  # None where each of the points has a bar of its own
    heights: Numbers
    points: Numbers
    discrete: bool
    log: bool = False  # the heights are a density of log₁₀ x
    beyond: int = 0  # rows that lie outside the bars


def ends(support: Any) -> tuple[float, float]:
    if not _is_a_line(support):
        return -math.inf, math.inf
    with enter() as mode:
        low, high = measure.ends(support, mode.dtype)
    return float(low), float(high)


def _is_a_line(support: Any) -> bool:
    whole = untruncated(support)
    return isinstance(whole, Points) or hasattr(whole, "low")


def on_support(rows: Sample, support: Any) -> Sample:
    """Angles are wrapped to the turn on which the family reports them."""
    if not isinstance(untruncated(support), Circle):
        return rows
    low = ends(support)[0]
    with np.errstate(invalid="ignore"):
        return rows._replace(x=low + (rows.x - low) % math.tau)


def _bulk(x: Numbers, weights: Numbers) -> tuple[float, float]:
    """The range of x, without any stray rows that would squeeze the rest into a few bars."""
    low, high = quantiles(x, weights, [0.005, 0.995])
    near = x[(x >= low - (high - low)) & (x <= high + (high - low))] if high > low else x
    return near.min(), near.max()


def _bins(x: Numbers, weights: Numbers, span: float) -> int:
    """Freedman and Diaconis's number of bins, or Rice's where clusters make that too few."""
    spread, root = np.ptp(quantiles(x, weights, [0.25, 0.75])), count(weights) ** (1 / 3)
    return round(np.clip(root * max(span / (2 * spread) if spread else 0, 2), 8, _MOST_BARS))


def _edges(x: Numbers, weights: Numbers, limits: tuple[float, float], bins: Any) -> Numbers:
    if np.ndim(bins):
        return np.histogram_bin_edges(x, bins).astype(float)
    low, high = _bulk(x, weights)
    bins = _bins(x, weights, high - low) if bins is None else bins
    if not isinstance(bins, int | np.integer) or bins < 1:
        raise ValueError(f"bins must be a number of bins, or their edges, not {bins!r}.")
    if _is_whole(x) and high - low < 1000 * bins:  # or bins would hold unequal numbers of values
        width = math.ceil((high - low + 1) / bins)
        return low - 0.5 + width * np.arange(math.ceil((high - low + 1) / width) + 1)
    if low == high:
        low, high = low - abs(low) / 10, high + abs(high) / 10
    # An end of the support that lies within a bin's width of the rows is an edge.
    reach = (high - low) / bins
    low = limits[0] if 0 < low - limits[0] < reach else low
    high = limits[1] if 0 < limits[1] - high < reach else high
    return np.linspace(low, high, bins + 1)


def _is_whole(x: Numbers) -> bool:
    return bool((x == x.round()).all())


def is_skewed(x: Numbers, weights: Numbers) -> bool:
    median, top = quantiles(x, weights, [0.5, 0.99])
    return x.min() > 0 and top > _SKEWED * median


def _values(x: Numbers, weights: Numbers, support: Any) -> Numbers | None:
    """The values that each get a bar, if they are few enough."""
    if isinstance(untruncated(support), Points):
        return measure.listed(support)
    (low, high), (least, most) = _bulk(x, weights), ends(support)
    if most - least < 30:
        low, high = min(low, least), max(high, most)
    elif high - low > 2 * _HEAD and quantiles(x, weights, 0.9) < low + _HEAD / 2:
        high = low + _HEAD
    return np.arange(low, high + 1) if high - low < 2 * _MOST_BARS else None


def bars(rows: Sample, support: Any, bins: Any, log: bool | None) -> Bars:
    """Heights are shares of all the rows, so those that are not drawn still count."""
    kept = np.isfinite(rows.x)
    discrete = _is_whole(rows.x) if support is None else support.discrete
    if discrete and not (_is_whole(rows.x) or isinstance(untruncated(support), Points)):
        raise ValueError(f"Each x must be {support}, but x holds fractions.")
    limits = ends(support)
    if support is not None and measure.has_atom(support):
        kept &= rows.x != limits[0]
    if not kept.any():
        raise ValueError("There are no rows to make a histogram of.")
    x, weights, total = rows.x[kept], rows.weights[kept], rows.weights.sum()
    infinite = np.isinf(rows.x).sum()
    if log and (discrete or x.min() <= 0):
        raise ValueError("log=True needs a continuous family, and rows above 0.")
    if discrete and bins is None and (values := _values(x, weights, support)) is not None:
        place = np.searchsorted(values, x).clip(max=len(values) - 1)
        # A listed value may have been through float32.
        place -= (place > 0) & (x - values[place - 1] < values[place] - x)
        drawn = np.abs(values[place] - x) <= np.diff(values).min(initial=1) / 4
        heights = np.bincount(place[drawn], weights[drawn], len(values)) / total
        return Bars(None, heights, values, True, beyond=infinite + (~drawn).sum())
    if log is None:
        log = not discrete and not np.ndim(bins) and limits[0] >= 0 and is_skewed(x, weights)
    if log:
        x, limits = np.log10(x), (-math.inf, math.inf)
        bins = np.log10(bins) if np.ndim(bins) else bins
    edges = _edges(x, weights, limits, bins)
    heights = np.histogram(x, edges, weights=weights)[0] / total / np.diff(edges)
    inside = (x >= edges[0]) & (x <= edges[-1])
    # Half of the points follow the rows, so that a narrow peak is not stepped over.
    middles = (np.arange(POINTS // 2) + 0.5) / (POINTS // 2)
    points = edges[0] + (edges[-1] - edges[0]) * middles
    points = np.append(points, quantiles(x, weights, middles).clip(*points[[0, -1]]))
    points = np.unique(points.round() if discrete else points)
    if log:
        edges, points = 10**edges, 10**points
    return Bars(edges, heights, points, discrete, log, infinite + (~inside).sum())
