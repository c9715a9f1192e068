"""Showing results: as columns, as a data frame and as text."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jaxtyping import ArrayLike, Int, PyTree

from expfam_jax.core.labels import unused_name
from expfam_jax.core.status import Status

_ROWS_SHOWN = 30

Table = dict[str, np.ndarray]


class _Text(str):
    """A string that shows itself as text at a prompt."""

    __repr__ = str.__str__


def entries(named: Mapping[str, PyTree], batch: tuple[int, ...]) -> Table:
    """One column over the flattened batch for each entry of each parameter, such as `alpha[2]`."""
    table = {}
    for name, value in named.items():
        for path, leaf in jax.tree.leaves_with_path(value):
            array = np.asarray(leaf)
            for index in np.ndindex(array.shape[len(batch) :]):
                suffix = f"[{','.join(map(str, index))}]" if index else ""
                table[f"{name}{jax.tree_util.keystr(path)}{suffix}"] = array[..., *index].ravel()
    return table


def with_labels(labels: Table, numbers: Table) -> Table:
    """Both side by side. A label column whose name is taken gains an underscore."""
    table: Table = {}
    for name, values in labels.items():
        table[unused_name(name, numbers | table)] = values
    return table | numbers


def status_names(status: Int[ArrayLike, "*batch"]) -> np.ndarray:
    return np.array([kind.name for kind in Status])[np.ravel(status)]


def status_counts(status: Int[ArrayLike, "*batch"]) -> str:
    counts = np.bincount(np.ravel(status))
    return ", ".join(f"{count:,} {Status(k).name}" for k, count in enumerate(counts) if count)


def advice(status: Int[ArrayLike, "*batch"]) -> list[str]:
    return [f"{kind.name}: {kind.advice}" for kind in map(Status, np.unique(status)) if kind]


def to_frame(table: Table, library: Any) -> Any:
    import narwhals as nw

    # As a list, a column of objects gets its proper type in every library.
    columns = {name: a.tolist() if a.dtype == object else a for name, a in table.items()}
    return nw.from_dict(columns, backend=library).to_native()


def report(title: str, table: Table, notes: Sequence[str], whole: bool = False) -> str:
    rows = None if whole else _ROWS_SHOWN
    body = to_frame(table, "pandas").to_string(
        index=False, max_rows=rows, min_rows=10, max_cols=20, float_format="{:.6g}".format
    )
    return _Text("\n".join([title, body, *notes]))
