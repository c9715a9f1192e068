"""Data that are larger than memory: a user's source of chunks, and the passes over it."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from expfam_jax.core import intake, pieces
from expfam_jax.core.labels import label_columns
from expfam_jax.core.mode import Mode, enter, is_traced
from expfam_jax.core.progress import Progress

Chunk = dict[str, Any]  # a verb's per-row arguments, by name

LARGE_FILE = 2**26  # bytes of an `np.memmap`, above which it is streamed
LONGEST = 2**22  # numbers in a chunk, above which it is cut
_FEWEST_ROWS = 1024  # in a cut: a batch that is wider is better taken a few fits at a time
_LABELS = ("groups", "cluster")


class Chunks:
    """Rows that arrive a chunk at a time, for `fit`, `summarize`, `glm` and `em`.

    Args:
        source: something that can be iterated again and again, or a function of no arguments that
            returns a fresh iterable. An iterator will do where one pass is enough.

    In the place of a verb's data, each chunk is `x`, or for `glm` a pair `(X, y)`. As `data=`, each
    is a data frame or a dict of arrays, and the per-row arguments name its columns.

    >>> import expfam_jax as ef
    >>> ef.fit(ef.families.poisson(), ef.Chunks([[2, 4], [], [9]])).params["rate"].item()
    5.0
    """

    def __init__(self, source: Iterable[Any] | Callable[[], Iterable[Any]]) -> None:
        if isinstance(source, str | Mapping) or intake.as_table(source) is not None:
            raise TypeError("Chunks takes a source of chunks, such as a list, not one chunk.")
        if not (isinstance(source, Iterable) or callable(source)):
            raise TypeError(
                "Chunks takes an iterable, or a function that returns one, not "
                f"{type(source).__name__}."
            )
        self.source: Any = source.source if isinstance(source, Chunks) else source
        self.is_one_shot = isinstance(self.source, Iterator)

    def __iter__(self) -> Iterator[Any]:
        return iter(self.source if isinstance(self.source, Iterable) else self.source())

    def __repr__(self) -> str:
        return f"Chunks({type(self.source).__name__})"


def _plain(chunk: Chunk, axes: Mapping[str, int]) -> tuple[Chunk, int]:
    """The chunk in a form that can be cut, and how many rows it has."""

    def plain(value: Any, role: str) -> Any:
        if isinstance(value, Mapping):
            return {name: plain(part, role) for name, part in value.items()}
        if hasattr(value, "_make"):
            return value._make(plain(part, role) for part in value)
        if isinstance(value, list | tuple) and role == "data":
            return np.array(value, object if any(isinstance(v, str) for v in value) else None)
        if isinstance(value, np.ndarray) or intake.as_table(value) is not None:
            return value
        return intake.to_numpy(value, role) if pieces.has_rows(value) else value

    found = {k: v if k in _LABELS or k not in axes else plain(v, k) for k, v in chunk.items()}
    lengths = {
        name: {pieces.length(leaf, axes[name]) for leaf in pieces.leaves(value)}
        for name, value in found.items()
        if name in axes and name not in _LABELS
    }
    if not (counts := set().union(*lengths.values())):
        raise ValueError(
            "A chunk has no rows in it. To pass one array as a chunk, put it in a list."
        )
    rows, *others = counts
    if all(np.shape(leaf) == (0,) for leaf in pieces.leaves(found)):  # whatever axes a row has
        return found, 0
    if rows is None or others:
        shapes = {k: [np.shape(a) for a in pieces.leaves(found[k])] for k in lengths if lengths[k]}
        raise ValueError(f"The arrays of a chunk must have the same rows, but they are {shapes}.")
    for name in set(_LABELS) & set(found):
        if isinstance(labels := found[name], list | tuple | Mapping):
            found[name] = label_columns(labels, rows)
        elif labels is not None and len(labels) != rows:
            raise ValueError(f"{name} must hold {rows} labels, one per row, not {len(labels)}.")
        elif isinstance(labels, jax.Array):
            found[name] = np.asarray(labels)
    return found, rows


class Stream:
    """Iterating makes one pass, and yields each chunk with the number of its first row.

    No chunk is empty, and its arrays are NumPy's. A source may fill the same buffer again, so it is
    never read ahead, and what is kept of a chunk must be copied.
    """

    def __init__(
        self,
        chunks: Callable[[], Iterable[Chunk]],
        axes: Mapping[str, int],
        progress: Progress,
        once: bool,
        cuts: bool,
        is_file: bool = False,
    ) -> None:
        self._chunks, self._axes, self._cuts = chunks, axes, cuts
        self.once, self.is_file = once, is_file
        self._x64 = jnp.result_type(float) == np.float64
        self._like: list[jax.Array] = []  # of the first chunk's JAX arrays
        self._begun: Iterator[tuple[Chunk, int]] | None = None
        self._checksum = 0
        self.progress, self.passes = progress, 0
        self.rows: int | None = None  # known after a pass

    def _read(self) -> Iterator[tuple[Chunk, int]]:
        def unchanged(function: Callable[..., Any], *arguments: Any) -> Any:
            with jax.enable_x64(self._x64):  # the source must not see the library's own scope
                return function(*arguments)

        source, first = unchanged(lambda: iter(self._chunks())), self.rows is None
        while (given := unchanged(next, source, None)) is not None:
            chunk, rows = _plain(given, self._axes)
            if rows and first:
                arrays = [a for a in pieces.leaves(given) if isinstance(a, jax.Array)]
                self._like, first = [unchanged(jnp.zeros, (), a.dtype) for a in arrays], False
            if rows:
                yield chunk, rows

    def first(self) -> Chunk:
        """The first chunk, which the next pass then begins with."""
        source = self._begun or self._read()
        if (found := next(source, None)) is None:
            raise ValueError("There are no rows to fit: the source of chunks is empty, or used up.")
        self._begun = itertools.chain([found], source)
        return next(self._cut(*found))[0]

    @contextmanager
    def enter(self, *arguments: Any) -> Iterator[Mode]:
        """`mode.enter` for the first chunk and the call's other arguments. It closes the bar."""
        if is_traced():
            raise TypeError("Chunks cannot be read inside jit, vmap or grad.")
        if self.rows is None:
            self.first()
        with enter(self._like, *arguments) as mode:
            try:
                yield mode._replace(on_host=True, split=None)
            finally:
                self.progress.close()

    def _cut(self, chunk: Chunk, rows: int) -> Iterator[tuple[Chunk, int]]:
        most = max(LONGEST * rows // max(pieces.numbers_in(chunk), 1), _FEWEST_ROWS)
        most = 2 ** (most.bit_length() - 1)
        if rows <= 2 * most or not self._cuts:
            yield chunk, rows
            return
        for begin in range(0, rows, most):
            part = slice(begin, begin + most)
            cuts = {k: pieces.cut(v, self._axes[k], part) for k, v in chunk.items()}
            yield cuts, min(most, rows - begin)

    def __iter__(self) -> Iterator[tuple[int, Chunk]]:
        source, self._begun = self._begun or self._read(), None
        seen, checksum, self.passes = 0, 0, self.passes + 1
        self.progress.restart()
        for whole in source:
            for chunk, rows in self._cut(*whole):
                checksum += 0 if self.once else pieces.checksum(chunk)
                yield seen, chunk
                seen += rows
                pieces.release(chunk)
                self.progress.update(rows, "" if self.once else f"pass {self.passes}", self.rows)
        if self.rows is None:
            self.rows, self._checksum = seen, checksum % 2**64
        if (self.rows, self._checksum) != (seen, checksum % 2**64):
            change = "other values" if seen == self.rows else f"{seen:,} rows, not {self.rows:,}"
            raise ValueError(
                f"The source of chunks must give the same rows each time, but pass {self.passes} "
                f"gave {change}. A function must return a fresh iterable, and seed what it draws."
            )


def _named(chunk: Any, value: Any, role: str) -> Any:
    """`value`, with the names in it replaced by the chunk's columns."""
    if hasattr(value, "_make"):
        return value._make(_named(chunk, part, role) for part in value)
    names = [value] if isinstance(value, str) else value
    if not (isinstance(names, list | tuple) and names and all(isinstance(n, str) for n in names)):
        return _constant(value, role)
    if not isinstance(chunk, Mapping):
        return intake.column(chunk, value)
    if missing := [name for name in names if name not in chunk]:
        raise ValueError(f"A chunk has no key {missing[0]!r}. Its keys are {list(chunk)}.")
    if isinstance(value, str):
        return {value: chunk[value]} if role in _LABELS else chunk[value]
    import pandas as pd

    return pd.DataFrame({name: chunk[name] for name in names})


def _constant(value: Any, role: str) -> Any:
    if isinstance(value, str | Chunks) or pieces.has_rows(value):
        raise TypeError(
            f"With chunks, {role} must come in them: pass data=ef.Chunks(...), whose chunks are "
            f"frames or dicts, and give {role} as a column's name."
        )
    return value


def _is_large_file(arguments: Chunk, axes: Mapping[str, int]) -> bool:
    return any(
        pieces.mapping_of(leaf) is not None
        and leaf.nbytes > LARGE_FILE
        and (pieces.length(leaf, axes[name]) or 0) * LONGEST >= _FEWEST_ROWS * leaf.size
        for name, value in arguments.items()
        if isinstance(value, np.ndarray) or hasattr(value, "_make")
        for leaf in pieces.leaves(value)
    )


def stream_of(
    arguments: Chunk,
    data: Any,
    *,
    title: str,
    progress: bool,
    axes: Mapping[str, int | None] | None = None,
    leading: int = 1,
    once: bool = False,
    files: bool = True,
    cuts: bool = True,
    with_data: bool = False,
    pairs: bool = False,
) -> Stream | None:
    """The stream of a verb's per-row `arguments`, or None for an ordinary call.

    Args:
        axes: that of the rows in each argument's arrays: by default the last, and for labels the
            first. None marks an argument that comes with a chunk but is not per row.
        leading: a chunk that is passed as the first argument holds so many of them.
        once: one pass is enough, so the source may be an iterator.
        files: a large `np.memmap` is streamed too.
        cuts: a long chunk may be cut.
        with_data: each chunk of `data` is also given whole, under "data".
        pairs: complex numbers in "x" become pairs on a last axis, as `axes` expects.
    """
    chosen = {name: 0 if name in _LABELS else -1 for name in arguments} | {
        "data": 0,
        **(axes or {}),
    }
    row_axes = {name: axis for name, axis in chosen.items() if axis is not None}
    names, values = list(arguments)[:leading], list(arguments.values())
    source = values[0] if isinstance(values[0], Chunks) else data

    def from_arrays(chunk: Any) -> Chunk:
        if leading > 1 and not (isinstance(chunk, tuple | list) and len(chunk) == leading):
            raise TypeError(f"Each chunk must be a tuple ({', '.join(names)}).")
        if isinstance(chunk, Mapping):
            raise TypeError("Chunks that are dicts go in data=, with the arguments naming keys.")
        return arguments | dict(zip(names, chunk if leading > 1 else [chunk], strict=True))

    def from_columns(chunk: Any) -> Chunk:
        if not (isinstance(chunk, Mapping) or intake.is_frame(intake.as_table(chunk))):
            raise TypeError(
                f"A chunk of data must be a frame or a dict, not {type(chunk).__name__}."
            )
        found = {name: _named(chunk, value, name) for name, value in arguments.items()}
        return {"data": chunk} | found if with_data else found

    bar = Progress(progress, title, "rows")
    if not isinstance(source, Chunks):
        for name, value in arguments.items():
            if isinstance(value, Chunks):
                _constant(value, name)
        if not (files and data is None and _is_large_file(arguments, row_axes)) or is_traced():
            return None
        try:
            _plain(arguments, row_axes)
        except (TypeError, ValueError):  # the verb accepts more than can be cut, or says it better
            return None
        return Stream(lambda: [arguments], row_axes, bar, once, cuts, is_file=True)
    if source is not data:
        if data is not None:
            raise TypeError(f"Pass the chunks as {names[0]} or as data=, but not both.")
        for name in list(arguments)[1:]:
            _constant(arguments[name], name)
    if not once and source.is_one_shot:
        raise TypeError(
            f"{title} passes over the chunks several times, but an iterator can be read only once. "
            "Give ef.Chunks a list, or a function that returns a fresh iterator."
        )

    def convert(chunk: Any) -> Chunk:
        found = from_columns(chunk) if source is data else from_arrays(chunk)
        return found | {"x": intake.as_pairs(found["x"])} if pairs else found

    return Stream(lambda: map(convert, source), row_axes, bar, once, cuts)
