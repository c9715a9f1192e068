"""Turning numbers as users hold them into arrays, or into an error that names the cause."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from expfam_jax.core.mode import Mode

_NUMERIC_OBJECTS = {"boolean", "decimal", "empty", "floating", "integer", "mixed-integer-float"}


def as_table(value: Any) -> Any:
    """A narwhals frame or series, if `value` is a frame or series of any library; else None."""
    if value is None or isinstance(value, np.ndarray | jax.Array | list | tuple | float | int):
        return None
    import narwhals as nw  # imported late: array users never pay for it

    wrapped = nw.from_native(value, allow_series=True, pass_through=True)
    if isinstance(wrapped, nw.LazyFrame):
        raise TypeError("A lazy frame must be collected first.")
    return wrapped if isinstance(wrapped, nw.DataFrame | nw.Series) else None


def is_frame(table: Any) -> bool:
    return hasattr(table, "columns")


def column(data: Any, value: Any) -> Any:
    """`value`, or the columns of `data` that it names."""
    names = [value] if isinstance(value, str) else value
    if isinstance(value, str) and data is None:
        raise TypeError(f"{value!r} is a column's name, so data= is needed.")
    if data is None or not (isinstance(names, list | tuple) and names):
        return value
    if not all(isinstance(name, str) for name in names):
        return value
    frame = as_table(data)
    if not is_frame(frame):
        raise TypeError(f"data must be a data frame, not {type(data).__name__}.")
    if missing := [name for name in names if name not in frame.columns]:
        raise ValueError(f"data has no column {missing[0]!r}. Its columns are {frame.columns}.")
    return frame.get_column(value) if isinstance(value, str) else frame[list(names)]


def in_order(table: Any, names: Sequence[Any], role: str) -> Any:
    """The columns of a frame that have these names, in this order."""
    if table.columns == list(names):
        return table
    place = {name: position for position, name in enumerate(table.columns)}
    if missing := [name for name in names if name not in place]:
        raise ValueError(f"{role} lacks the column {missing[0]!r}.")
    return table[:, [place[name] for name in names]]


def _of_each_type(frame: Any) -> Any:
    """The first column of each type. The schema of a wide frame takes longer than its fits."""
    types = list(getattr(frame.to_native(), "dtypes", ()))
    return frame[:, sorted(map(types.index, set(types)))] if len(types) > 64 else frame


def _from_table(table: Any, role: str) -> np.ndarray:
    import narwhals as nw

    schema = _of_each_type(table).schema if is_frame(table) else {table.name: table.dtype}
    for name, dtype in schema.items():
        if dtype.is_temporal() or dtype == nw.String:
            holder = "it" if name in (None, "") else f"column {name!r}"
            raise TypeError(f"{role} must hold numbers, but {holder} has type {dtype}.")
    return table.to_numpy()


def _from_objects(array: np.ndarray, role: str) -> np.ndarray:
    import pandas as pd

    missing = pd.isna(array)
    present = array[~missing]
    if pd.api.types.infer_dtype(present) not in _NUMERIC_OBJECTS:
        for item in present:
            if isinstance(item, str | bytes) or np.ndim(item) or not hasattr(item, "__float__"):
                raise TypeError(f"{role} must hold numbers, but it holds {item!r}.")
    return np.where(missing, np.nan, array).astype(np.float64)


def to_numpy(value: Any, role: str) -> np.ndarray:
    table = as_table(value)
    try:
        array = np.asarray(value) if table is None else _from_table(table, role)
    except ValueError as error:
        raise ValueError(
            f"{role} is ragged. For samples of different lengths, join them and pass groups=."
        ) from error
    if array.ndim > 1 and isinstance(value, list | tuple) and np.ma.MaskedArray in map(type, value):
        value = np.ma.stack(value)
    if np.ma.is_masked(value):
        array = np.where(value.mask, np.nan, array)
    return _from_objects(array, role) if array.dtype == object else array


def _rounds(array: Any, role: str) -> bool:
    """Whether float32 would change an integer, or lose a visible part of the data's spread."""
    if array.dtype.kind in "iu":
        with np.errstate(invalid="ignore"):
            return bool((array.astype(np.float32).astype(array.dtype) != array).any())
    if role != "x" or array.dtype.itemsize <= 4 or not (finite := array[np.isfinite(array)]).size:
        return False
    return bool(0 < np.ptp(finite) < 1000 * np.finfo(np.float32).eps * np.abs(finite).max())


def _is_blurred(array: Any) -> bool:
    """Whether integers are so large beside their spread that float64 would visibly round them."""
    if array.dtype.kind not in "iu" or not array.size or abs(int(array.flat[0])) < 2**53:
        return False
    return 0 < int(array.max()) - int(array.min()) < 1e5 * np.spacing(abs(float(array.flat[0])))


def numbers(mode: Mode, value: Any, role: str) -> Any:
    """`value` as a real array, with NaN for a missing entry. A NumPy array is not copied."""
    if not mode.numpy and isinstance(value, list | tuple):
        leaves = jax.tree.leaves(value)
        value = jnp.asarray(value) if any(isinstance(v, jax.Array) for v in leaves) else value
    array = value if isinstance(value, jax.Array) else to_numpy(value, role)
    array = array if mode.split is None else mode.split.admit(array)
    if array.dtype.kind not in "biuf" and not jnp.issubdtype(array.dtype, jnp.floating):
        raise TypeError(f"{role} must hold real numbers, but has type {array.dtype}.")
    if isinstance(array, np.ndarray) and _is_blurred(array):
        raise ValueError(f"{role} holds integers that float64 would round. Subtract an origin.")
    if mode.numpy:
        return array
    if mode.dtype.itemsize == 4 and not isinstance(array, jax.core.Tracer) and _rounds(array, role):
        raise ValueError(
            f"{role} holds digits that float32 would round, and a JAX array or transformation "
            "makes this call float32. Pass only NumPy arrays, enable float64, or accept the "
            "rounding with .astype('float32')."
        )
    return mode.xp.asarray(array, mode.dtype)


def as_pairs(value: Any) -> Any:
    """Complex numbers with their two parts on a last axis. Real ones must be such pairs already."""
    array = value if isinstance(value, jax.Array) else np.asarray(value)
    if array.dtype.kind != "c":
        return value
    if isinstance(array, np.ndarray):
        array = np.ma.filled(value, np.nan) if np.ma.is_masked(value) else array
        return np.ascontiguousarray(array[..., None]).view(array.real.dtype)
    return jnp.stack([array.real, array.imag], axis=-1)


def floats(mode: Mode, value: Any, role: str) -> Any:
    """`numbers`, in the mode's dtype."""
    return mode.xp.asarray(numbers(mode, value, role), mode.dtype)
