"""What every picture needs of matplotlib: axes, text that stays text, and many points."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from jaxtyping import Float, Int

if TYPE_CHECKING:
    from matplotlib.axes import Axes
else:
    Axes = Any

Numbers = Float[np.ndarray, " n"]

LITERAL: dict[str, Any] = {"parse_math": False, "usetex": False}  # for text that a user wrote

MOST_ENTRIES = 10  # in a legend: the usual cycle has no more colours

_DOT = 5  # the size of a point among few
_CROWD = 10_000  # points
_CELLS = 500  # along each side of the grid on which a crowd is thinned


def require_matplotlib() -> None:
    try:
        import matplotlib  # noqa: F401
    except ImportError as error:
        raise ImportError(
            "ef.plot needs matplotlib, which the extra 'plot' installs. In a clone, run: "
            'pip install ".[plot]"'
        ) from error


def axes(ax: Axes | None, rows: int = 0) -> Axes:
    """The given axes, or those of a new figure that has room for so many rows of text."""
    require_matplotlib()
    import matplotlib.axes

    if isinstance(ax, matplotlib.axes.Axes):
        return ax
    if ax is not None:
        raise TypeError(f"ax must be one matplotlib Axes, not {type(ax).__name__}.")
    import matplotlib.pyplot as plt

    width, height = plt.rcParams["figure.figsize"]
    needed = 1 + rows * 1.5 * plt.rcParams["font.size"] / 72
    return plt.subplots(figsize=(width, max(height, needed)), layout="constrained")[1]


def ink(ax: Axes) -> Any:
    """The colour of data and guides, which leaves the colour cycle to what was fitted."""
    return ax.xaxis.label.get_color()


def guide(ax: Axes, **changes: Any) -> dict[str, Any]:
    """The style of a line to compare with."""
    return {"color": ink(ax), "alpha": 0.6, "linestyle": "--", "linewidth": 1} | changes


def halo(ax: Axes) -> list[Any]:
    """Path effects that set a line off from points of its own colour."""
    from matplotlib.patheffects import withStroke

    return [withStroke(linewidth=3, foreground=ax.get_facecolor())]


def name_axes(ax: Axes, x: str, y: str) -> None:
    ax.set_xlabel(x, **LITERAL)
    ax.set_ylabel(y, **LITERAL)


def whole_ticks(ax: Axes) -> None:
    from matplotlib.ticker import MaxNLocator

    ax.xaxis.set_major_locator(MaxNLocator("auto", integer=True, steps=[1, 2, 5, 10]))


def entry(label: str) -> str:
    """A label that a legend will keep: it drops those that begin with an underscore."""
    return " " * label.startswith("_") + label


def legend(ax: Axes, **options: Any) -> None:
    if not ax.get_legend_handles_labels()[0]:
        return
    box: Any = ax.legend(**options)
    for text, key in zip(box.get_texts(), box.legend_handles, strict=True):
        text.set(**LITERAL)
        if hasattr(key, "get_marker") and key.get_linestyle() == "None":  # a crowd's dot is faint
            key.set(alpha=1, markersize=_DOT)


def remark(ax: Axes, remarks: Sequence[str]) -> None:
    """Say what the picture leaves out, above its right corner."""
    if text := "\n".join(filter(None, remarks)):
        ax.set_title(text, loc="right", fontsize="small", **LITERAL)


def distinct(x: Numbers, y: Numbers) -> Int[np.ndarray, " kept"]:
    """The finite points; of a crowd, one from each cell of a fine grid, so no outlier is lost."""
    [kept] = np.nonzero(np.isfinite(x) & np.isfinite(y))
    if len(kept) <= _CROWD:
        return kept
    across, up = (
        ((a - a.min()) / (np.ptp(a) or 1) * (_CELLS - 1)).astype(int) for a in (x[kept], y[kept])
    )
    cells = np.full((_CELLS, _CELLS), -1)
    cells[across, up] = kept
    return np.sort(cells[cells >= 0])


def dots(ax: Axes, x: Numbers, y: Numbers, among: int | None = None, **style: Any) -> Any:
    """Points, which are smaller and fainter the more there are `among` all that the axes hold."""
    kept, crowding = distinct(x, y), np.log10(max(among or len(x), 1))
    style = {
        "markersize": np.interp(crowding, [2, 4], [_DOT, 2]),
        "alpha": np.interp(crowding, [1.5, 4], [0.9, 0.4]),
        "rasterized": len(x) > _CROWD,
    } | style
    [line] = ax.plot(x[kept], y[kept], marker="o", linestyle="", markeredgewidth=0, **style)
    return line
