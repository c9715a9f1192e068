"""Showing results: as columns, as a data frame, and as text or HTML."""

import html
import re
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jaxtyping import ArrayLike, Int, PyTree

from expfam_jax.core.labels import unused_name
from expfam_jax.core.status import Status

_LONG = 30  # rows: a longer table shows only its ends
_ROWS_SHOWN = 10
_COLUMNS_SHOWN = 20

Table = dict[str, np.ndarray]


class _Text(str):
    """A string that shows itself as text at a prompt, and as a table in a notebook."""

    markup: str

    __repr__ = str.__str__

    def _repr_html_(self) -> str:
        return self.markup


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


def listing(names: Sequence[str]) -> str:
    """The first of some names, for an error."""
    return ", ".join(map(repr, names[:12])) + ", ..." * (len(names) > 12)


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


def _ends(size: int, shown: int) -> Int[np.ndarray, " kept"]:
    """The positions to show, and two more, by which pandas knows to mark a gap."""
    half = shown // 2 + 1
    return np.arange(size) if size <= 2 * half else np.r_[:half, size - half : size]


def _paragraph(text: str) -> str:
    lines = html.escape(text).strip().splitlines()
    return f"<p>{'<br>'.join(lines)}</p>" if lines else ""


def _markup(title: str, table: str, notes: Sequence[str]) -> str:
    body = _paragraph(title) + table + _paragraph("\n".join(notes))
    # MathJax reads entities too, but it never pairs delimiters that lie in different elements.
    body = re.sub(r"[$\\]", lambda found: f"<span>&#{ord(found[0])};</span>", body)
    return f'<div class="tex2jax_ignore mathjax_ignore">{body}</div>'


def report(title: str, table: Table, notes: Sequence[str], whole: bool = False) -> str:
    """Text that also has `_repr_html_`. Unless it is wanted `whole`, a long table is cut short."""
    names, length = list(table), len(next(iter(table.values())))
    shown = length if whole or length <= _LONG else _ROWS_SHOWN
    rows, columns = _ends(length, shown), _ends(len(names), _COLUMNS_SHOWN)
    frame = to_frame({names[k]: table[names[k]][rows] for k in columns}, "pandas")
    options = {
        "index": False,
        "max_rows": shown,
        "max_cols": _COLUMNS_SHOWN,
        "float_format": "{:.6g}".format,
    }
    text = _Text("\n".join([title, frame.to_string(**options), *notes]))
    text.markup = _markup(title, frame.to_html(border=0, **options), notes)
    return text
