"""Which calls of `glm` are streamed, and how each of their chunks is read."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from expfam_jax.core import intake
from expfam_jax.core.chunks import Chunk, Chunks, Stream, stream_of
from expfam_jax.core.family import Family
from expfam_jax.core.form import Categories
from expfam_jax.core.mode import Mode
from expfam_jax.regression.reading import Inputs, read_inputs
from expfam_jax.regression.streaming import coding

Reader = Callable[[Chunk], Inputs]

ONE_FIT = (
    "glm fits one regression to chunks, but these arguments make a batch. Each chunk needs X "
    "shaped (rows, columns) and a single response; fit several responses one after another."
)


def _unsupported(family: Family, options: dict[str, Any]) -> str | None:
    if family.definition.profile:
        return "a negative binomial whose size is free. Give size=, or use dispersion='pearson'"
    if isinstance(method := options["dispersion"], str) and method in ("ml", "cox_reid"):
        return f"dispersion={method!r}. Use 'pearson', or give a number"
    if options["firth"]:
        return "firth=True. Use l2= to keep estimates finite"
    named = [name for name in ("groups", "cluster") if options[name] is not None]
    return f"{named[0]}=, which needs the rows in memory" if named else None


def _is_one_fit(family: Family, arrays: Chunk, options: dict[str, Any]) -> bool:
    """And in NumPy's mode, from arrays whose rows are their first axis."""
    if any(isinstance(a, jax.Array) for a in jax.tree.leaves((family, arrays, options))):
        return False
    classes = isinstance(family.definition.regression, Categories)
    most = {"X": 2, "y": 1 + family.event_ndim, "offset": 1 + classes}
    return (
        all(np.ndim(value) <= most.get(name, 1) for name, value in arrays.items())
        and not any(map(np.ndim, jax.tree.leaves(family)))
        and (np.ndim(options["dispersion"]), np.ndim(options["l2"])) in ((0, 0), (0, 1))
    )


def stream_for(
    family: Family, X: Any, y: Any, data: Any, rows: Chunk, options: dict[str, Any], progress: bool
) -> Stream | None:
    """None for an ordinary call, as that on a large file is if its `options` need the rows."""
    chunked, formula = isinstance(X, Chunks) or isinstance(data, Chunks), isinstance(X, str)
    if not (chunked or isinstance(X, np.ndarray) and X.base is not None or isinstance(y, Chunks)):
        return None
    unsupported = _unsupported(family, options)
    if chunked and unsupported:
        raise ValueError(f"With chunks, glm does not take {unsupported}.")
    if isinstance(X, Chunks) and y is not None:
        raise TypeError("Each chunk of X is a pair (X, y), so y must not be given beside them.")
    arguments = ({"y": y} if formula else {"X": X, "y": y}) | rows
    arrays = all(isinstance(v, np.ndarray | float | int | None) for v in arguments.values())
    return stream_of(
        arguments,
        data,
        title="glm",
        progress=progress,
        axes=dict.fromkeys(arguments, 0),
        leading=2,
        files=arrays and not unsupported and _is_one_fit(family, arguments, options),
        with_data=formula,
    )


def _frame(chunk: Chunk) -> Any:
    if intake.as_table(chunk["data"]) is not None:
        return chunk["data"]
    import pandas as pd

    return pd.DataFrame({name: np.asarray(column) for name, column in chunk["data"].items()})


def _beside(chunk: Chunk) -> Chunk:
    return {role: chunk[role] for role in ("offset", "weights", "var_weights", "trials")}


def reader(mode: Mode, stream: Stream, family: Family, X: Any, omit: bool) -> Reader:
    """A formula with a factor costs a pass here."""
    formula, sides = isinstance(X, str), None
    if formula:
        frames = ((_frame(chunk), _beside(chunk)) for _, chunk in stream)
        first = stream.first()
        sides = coding.learn_sides(X, (_frame(first), _beside(first)), frames, omit)

    def read(chunk: Chunk) -> Inputs:
        design, frame = (X, _frame(chunk)) if formula else (chunk["X"], None)
        given = _beside(chunk) | {"cluster": None}
        return read_inputs(mode, family, design, chunk["y"], frame, given, omit, sides)

    return read
