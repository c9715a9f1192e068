"""A sequence, and the states of a hidden Markov model that likeliest gave it."""

from typing import Any

import numpy as np

from expfam_jax.latent.result import EMResult
from expfam_jax.plot import _canvas, _reading
from expfam_jax.plot._canvas import MOST_ENTRIES, Axes

_MOST_MARKS = 500  # shaded runs or lines between sequences: more would be thinner than a pixel


def states(
    result: EMResult,
    x: Any,
    *,
    lengths: Any = None,
    data: Any = None,
    column: Any = 0,
    ax: Axes | None = None,
) -> Axes:
    """The rows in order, coloured and shaded by the Viterbi path. Lines part the sequences.

    Args:
        lengths: those of the sequences that the rows were joined from.
        column: for vectors, the one to draw.
    """
    result = _reading.one_fit(result, EMResult)
    if not result.model.has_sequences:
        raise TypeError(f"States are those of an hmm, and {result.model!r} has none.")
    if not np.isfinite(result.log_likelihood):
        raise _reading.failure(result)
    rows = _reading.sample(result, x, None, data)
    if rows.x.ndim > 2:
        raise TypeError(f"Numbers and vectors can be drawn, but {result._title} is of matrices.")
    missing, place = rows.present().remark, rows.position(column)
    values, path = (
        rows.x.reshape(len(rows.x), -1)[:, place],
        result.predict(rows.x, lengths=lengths),
    )
    steps = np.arange(len(values), dtype=float)
    starts = np.flatnonzero(np.diff(path, prepend=-2))
    runs = np.stack([starts - 0.5, np.diff(starts, append=len(path))], 1)
    ax = _canvas.axes(ax)
    for k in range(result.model.k):
        label = f"state {k}" * (result.model.k <= MOST_ENTRIES)
        key = _canvas.dots(ax, steps[path == k], values[path == k], len(path), label=label)
        if len(runs) <= _MOST_MARKS:
            shade = {"facecolor": key.get_color(), "alpha": 0.15, "linewidth": 0}
            for begin, width in runs[path[starts] == k]:
                ax.axvspan(begin, begin + width, **shade)
    if (impossible := path < 0).any():
        _canvas.dots(ax, steps[impossible], values[impossible], color=_canvas.ink(ax), label="none")
    if lengths is not None and len(lengths) <= _MOST_MARKS:
        for end in np.cumsum(lengths)[:-1]:
            ax.axvline(end - 0.5, **_canvas.guide(ax))
    ax.set_xlim(-0.5, len(path) - 0.5)
    _canvas.whole_ticks(ax)
    _canvas.name_axes(ax, "row", rows.names[place])
    _canvas.legend(ax)
    crowded = f"{len(runs):,} runs, too many to shade" * (len(runs) > _MOST_MARKS)
    _canvas.remark(ax, [_reading.caveat(result), missing, crowded])
    return ax
