"""The labels of a batch: the groups of a long table, and the columns of a wide one."""

import dataclasses
import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Int

from expfam_jax.core import intake


@dataclasses.dataclass(frozen=True, eq=False)
class Axis:
    """The labels along one batch axis. A label has one entry in each of `columns`."""

    names: tuple[str, ...]
    columns: tuple[np.ndarray, ...]

    def __len__(self) -> int:
        return len(self.columns[0])

    def __hash__(self) -> int:
        return hash((self.names, len(self)))

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, Axis)
            and self.names == other.names
            and all(map(np.array_equal, self.columns, other.columns))
        )

    @functools.cached_property
    def labels(self) -> np.ndarray:
        """The labels: plain values for one column, tuples for several."""
        labels = self.columns[0].copy()
        if len(self.columns) > 1:
            plain = (c if c.dtype.kind in "mM" else c.tolist() for c in self.columns)
            labels = np.fromiter(zip(*plain, strict=True), object, len(self))
        labels.flags.writeable = False
        return labels

    def label(self, position: int) -> Any:
        parts = [c[position] if c.dtype.kind in "mM" else c.item(position) for c in self.columns]
        return parts[0] if len(parts) == 1 else tuple(parts)

    def _find(self, columns: Sequence[Any]) -> Int[np.ndarray, " rows"]:
        """The position of each label, given by its columns; −1 for one that is not here."""
        import pandas as pd

        several = len(columns) > 1
        return self._index.get_indexer(
            pd.MultiIndex.from_arrays(columns) if several else columns[0]
        )

    @functools.cached_property
    def _index(self) -> Any:
        import pandas as pd

        several = len(self.columns) > 1
        return pd.MultiIndex.from_arrays(self.columns) if several else pd.Index(self.columns[0])

    def _matched(self, columns: Mapping[str, Any]) -> list[Any]:
        """Columns with the same names as these are matched by name, and others by position."""
        if len(columns) != len(self.names):
            raise ValueError(f"The groups are by {self.names}, not by {tuple(columns)}.")
        return [
            columns[name] for name in (self.names if set(columns) == set(self.names) else columns)
        ]

    def locate(self, columns: Mapping[str, Any]) -> Int[np.ndarray, " rows"]:
        """The position of each row's label."""
        codes, given = factorize(dict(zip(self.names, self._matched(columns), strict=True)))
        positions = np.append(self._find(given.columns), -1)[codes]
        if positions.min(initial=0) < 0:
            row = positions.argmin()
            label = (
                "missing"
                if codes[row] < 0
                else f"{given.label(codes[row])!r}, which was not fitted"
            )
            raise ValueError(f"The group label in row {row} is {label}.")
        return positions

    def joined(self, other: "Axis") -> dict[str, Any]:
        """The label columns of this axis followed by those of another."""
        import pandas as pd

        matched = self._matched(dict(zip(other.names, other.columns, strict=True)))
        return {
            name: pd.concat([pd.Series(c) for c in pair if len(c)] or [pd.Series(pair[0])])
            for name, *pair in zip(self.names, self.columns, matched, strict=True)
        }

    def choose(self, key: Any) -> tuple[Any, "Axis | None"]:
        """The position of one label; or those of a list of labels or a mask, with their axis."""
        if isinstance(key, slice):
            raise TypeError("Choose by a label, a list of labels or a mask, not by a slice.")
        if not (isinstance(key, list) or getattr(key, "ndim", 0) > 0):
            return self._position(key), None
        if getattr(key, "dtype", None) == np.dtype(bool):
            positions = np.arange(len(self))[np.asarray(key)]
        else:
            positions = np.unique(np.array([self._position(label) for label in key], int))
        return positions, Axis(self.names, tuple(column[positions] for column in self.columns))

    def _position(self, label: Any) -> int:
        parts = label if len(self.columns) > 1 and isinstance(label, tuple) else (label,)
        if len(parts) != len(self.columns) or (found := self._find([[p] for p in parts])[0]) < 0:
            raise KeyError(label)
        return int(found)


class Labels(NamedTuple):
    """What is known of the last batch axes: a wide frame's columns, then the groups."""

    columns: Axis | None = None
    groups: Axis | None = None
    parts: tuple[Any, ...] | None = None  # a frame's columns, if they made one observation
    library: str = "pandas"  # of the frame that came in, for the frame that goes out

    def axes(self, ndim: int) -> list[Axis | None]:
        known = [axis for axis in (self.columns, self.groups) if axis is not None]
        return [None] * (ndim - len(known)) + known

    def name(self, index: tuple[int, ...]) -> str:
        pairs = zip(self.axes(len(index)), index, strict=True)
        parts = tuple(i if axis is None else axis.label(i) for axis, i in pairs)
        return repr(parts[0] if len(parts) == 1 else parts)

    def choose(self, key: Any, batch: tuple[int, ...]) -> tuple[tuple[Any, ...], "Labels"]:
        """An index into the batch's axes, and the labels that are left.

        The key picks groups by label or mask; else columns likewise; else fits by position.
        """
        field = "columns" if self.groups is None else "groups"
        if (axis := getattr(self, field)) is not None:
            chosen, axis = axis.choose(key)
            return (slice(None),) * (len(batch) - 1) + (chosen,), self._replace(**{field: axis})
        if not batch:
            raise TypeError("This result is a single fit, so it cannot be indexed.")
        # Indexing positions, not leaves, keeps a key from reaching past the batch's axes.
        return np.unravel_index(np.arange(math.prod(batch)).reshape(batch)[key], batch), self

    def table(self, batch: tuple[int, ...]) -> dict[str, np.ndarray]:
        """Columns that identify each fit of the flattened batch."""
        positions = np.indices(batch).reshape(len(batch), math.prod(batch))
        table = {}
        for k, (axis, position) in enumerate(zip(self.axes(len(batch)), positions, strict=True)):
            if axis is None:
                table["fit" if len(batch) == 1 else f"fit_{k}"] = position
            else:
                for name, values in zip(axis.names, axis.columns, strict=True):
                    table[unused_name(name, table)] = values[position]
        return table


def unused_name(name: str, taken: Any) -> str:
    while name in taken:
        name += "_"
    return name


def _values(column: Any) -> Any:
    """One column of labels, in a form that pandas can factorize without changing them."""
    import narwhals as nw
    import pandas as pd

    table = intake.as_table(column)
    if table is not None:
        if table.implementation.is_pandas():
            return table.to_native()
        is_text = table.dtype in (nw.String, nw.Categorical, nw.Enum)
        if not (is_text or (table.dtype.is_integer() and table.null_count())):
            return table.to_numpy()
        # Coded where it lies: NumPy would need a Python string for each row, or floats for nulls.
        table = table.cast(nw.String) if is_text else table
        levels = table.drop_nulls().unique().to_list()
        codes = table.replace_strict(
            [*levels, None], [*range(len(levels)), -1], return_dtype=nw.Int64
        )
        return pd.Categorical.from_codes(codes.to_numpy(), levels)
    if np.ma.is_masked(column):
        return np.where(column.mask, None, column.data)
    # NumPy would turn a list that mixes 1 and "1", or text and NaN, into strings.
    return pd.array(list(column)) if isinstance(column, list | tuple) else np.asarray(column)


def label_columns(groups: Any, rows: int) -> dict[str, Any]:
    """`groups=` in any of its forms, as named columns of `rows` labels."""
    table = intake.as_table(groups)
    parts: Any = [groups]
    if isinstance(groups, str):
        raise TypeError("groups is a column's name, so data= is needed.")
    if intake.is_frame(table):
        parts = list(table.iter_columns())
    elif isinstance(groups, Mapping):
        parts = list(groups.values())
    elif isinstance(groups, list | tuple) and groups and np.ndim(groups[0]):
        by_row = len(groups) == rows and (isinstance(groups[0], tuple) or len(groups[0]) != rows)
        parts = list(zip(*groups, strict=True)) if by_row else groups
    elif getattr(groups, "ndim", 1) == 2:
        parts = list(np.asarray(groups).T)
    names = list(groups) if isinstance(groups, Mapping) else [getattr(p, "name", "") for p in parts]
    columns: dict[str, Any] = {}
    for k, (name, part) in enumerate(zip(names, parts, strict=True)):
        values = _values(part)
        if values.shape != (rows,):
            raise ValueError(
                f"groups must hold {rows} labels, one per row, not shape {values.shape}."
            )
        default = "group" if len(parts) == 1 else f"group_{k}"
        columns[unused_name(default if name in ("", None) else str(name), columns)] = values
    if not columns:
        raise ValueError("groups has no columns.")
    return columns


def _sorted_codes(values: Any) -> tuple[Int[np.ndarray, " rows"], np.ndarray]:
    import pandas as pd

    codes, levels = pd.factorize(
        values, size_hint=4096
    )  # a table for every row would miss the cache
    levels = np.asarray(levels)
    try:
        order = np.argsort(levels, kind="stable")
    except TypeError:
        raise TypeError("The labels in groups are of mixed types, and cannot be sorted.") from None
    rank = np.full(len(levels) + 1, -1)  # the last entry serves the code of a missing label, −1
    rank[order] = np.arange(len(levels))
    return rank.take(codes), levels[order]


def factorize(columns: Mapping[str, Any]) -> tuple[Int[np.ndarray, " rows"], Axis]:
    """Each row's place among the sorted labels, −1 where a label is missing, and the labels."""
    first, *others = columns.values()
    codes, levels = _sorted_codes(first)
    parts = [levels]
    for values in others:
        inner, levels = _sorted_codes(values)
        missing = (codes < 0) | (inner < 0)
        codes, pairs = _sorted_codes(np.where(missing, -1, codes * len(levels) + inner))
        if missing.any():
            codes, pairs = codes - 1, pairs[1:]
        outer, inner = np.divmod(pairs, max(len(levels), 1))
        parts = [*(part[outer] for part in parts), levels[inner]]
    return codes, Axis(tuple(columns), tuple(parts))
