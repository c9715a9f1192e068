"""Vectors in a plane, under the regions that hold half and 95% of each member's mass."""

from typing import Any

import numpy as np
from jaxtyping import Float

from expfam_jax import families
from expfam_jax.inference._comparable import family_of
from expfam_jax.plot import _canvas, _reading
from expfam_jax.plot._canvas import Axes
from expfam_jax.plot._members import Members, distribution, member_names
from expfam_jax.plot._reading import Sample

_LEVELS = np.array([0.5, 0.95])
_STYLES = ("-", "--")
_NORMALS = (families.multivariate_normal, families.diagonal_normal, families.isotropic_normal)
_SIDE = 128  # of a grid
_DRAWS = 16_384

_Outlines = list[Float[np.ndarray, "points 2"]]  # of one member, by level


def _ellipses(fitted: Members, pair: list[int]) -> list[_Outlines]:
    """A normal's marginal in two columns is normal, so it needs no more than their moments."""
    params = {name: a[:, 0] for name, a in fitted.family.params(fitted.etas).items()}
    angle = np.linspace(0, 2 * np.pi, _SIDE)
    circle, found = np.stack([np.cos(angle), np.sin(angle)], 1), []
    for k, mean in enumerate(params["mean"]):
        if "covariance" in params:
            root = np.linalg.cholesky(params["covariance"][k][np.ix_(pair, pair)])
        else:
            root = np.diag(np.sqrt(np.broadcast_to(params["variance"][k], mean.shape)[pair]))
        found.append([mean[pair] + r * circle @ root.T for r in np.sqrt(-2 * np.log1p(-_LEVELS))])
    return found


def _outlines(grid: Float[np.ndarray, "a b 2"], heights: Any, levels: Any) -> _Outlines:
    _canvas.require_matplotlib()
    from contourpy import contour_generator  # which comes with it

    heights = np.ma.masked_invalid(heights)
    tracer: Any = contour_generator(grid[..., 0], grid[..., 1], heights, line_type="Separate")
    gap = np.full((1, 2), np.nan)
    return [np.vstack([gap, *(np.vstack([a, gap]) for a in tracer.lines(z))]) for z in levels]


def _contours(fitted: Members, pair: list[int]) -> list[_Outlines]:
    """Draws from a member give the extent of its grid, and the density at each region's edge."""
    found = []
    for k, draws in enumerate(np.asarray(fitted.family.sample(0, fitted.etas, _DRAWS))[:, 0]):
        draws = np.stack([draws.real, draws.imag], 1) if np.iscomplexobj(draws) else draws
        if (draws == draws.round()).all(0).any():
            raise TypeError(f"{fitted.family!r} has discrete values, so it has no contours.")
        sides = np.quantile(draws, (1 + np.tanh(np.linspace(-4.5, 4.5, _SIDE))) / 2, axis=0).T
        grid = np.stack(np.meshgrid(*sides), -1)
        heights = fitted.log_densities(grid.reshape(-1, 2))[k].reshape(_SIDE, _SIDE)
        if np.isfinite(heights).mean() < 0.1:
            raise TypeError(f"{fitted.family!r} lies on a curve, so it has no contours.")
        levels = np.quantile(fitted.log_densities(draws)[k], 1 - _LEVELS)
        found.append(_outlines(grid[..., pair], heights, levels))
    return found


def draw(result: Any, rows: Sample, apart: bool, columns: Any, ax: Axes | None) -> Axes:
    fitted, event = distribution(result), rows.x.shape[1:]
    is_normal = family_of(result).factory in _NORMALS
    if not isinstance(fitted, Members) or not (event == (2,) or is_normal and event > (2,)):
        raise TypeError(
            f"Numbers, pairs and normal vectors can be drawn, but {result._title} is of "
            f"observations of shape {event}."
        )
    pair = [rows.position(column) for column in columns]
    if len(pair) != 2 or pair[0] == pair[1]:
        raise ValueError(f"columns must be two different columns, not {columns!r}.")
    members = (_ellipses if is_normal else _contours)(fitted, pair)
    # To tell a row's member takes all of its columns.
    rows = (rows if apart else rows._replace(x=rows.x[:, pair])).present()
    x, y = rows.x[:, pair].T if apart else rows.x.T
    ax = _canvas.axes(ax)
    if apart:
        likeliest = fitted.log_parts(rows.x).argmax(0)
        keys = [
            _canvas.dots(ax, x[likeliest == k], y[likeliest == k], len(x), label=name)
            for k, name in enumerate(member_names(result, fitted))
        ]
    else:
        _canvas.dots(ax, x, y, color=_canvas.ink(ax), alpha=0.25)
        keys = ax.plot([], [], label=_canvas.entry(result._title)) * len(members)
    for outlines, key in zip(members, keys, strict=True):
        for outline, style in zip(outlines, _STYLES, strict=True):
            ax.plot(*outline.T, style, color=key.get_color(), path_effects=_canvas.halo(ax))
    _canvas.name_axes(ax, *(rows.names[k] for k in pair))
    _canvas.legend(ax)
    regions = "50% and 95% regions" + " of each member" * (len(members) > 1)
    _canvas.remark(ax, [_reading.caveat(result), rows.remark, regions])
    return ax
