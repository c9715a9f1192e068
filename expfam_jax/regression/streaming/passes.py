"""A pass over a stream in pieces of one length, so that no chunk's length is ever compiled for."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PyTree

from expfam_jax.core.arrangement import flatten
from expfam_jax.core.batching import next_power, owned
from expfam_jax.core.blocks import each
from expfam_jax.core.chunks import Stream
from expfam_jax.core.mode import Mode
from expfam_jax.regression import bad_data
from expfam_jax.regression.block import Block, Data, Fit, Given, Plan, model_of, prepare
from expfam_jax.regression.reading import Inputs, cleaned
from expfam_jax.regression.streaming.source import Reader

PIECE = 2**20  # numbers in a piece, about

OnHost = Any  # a `Solution` of one fit, in NumPy and with no axis of fits

# The directions that a separated fit leaves unidentified, scaled as in a `Solution`'s root.
Span = Float[Any, "held d"]


class Piece(NamedTuple):
    start: int  # the number of its first row
    rows: int  # the rest is padding, of weight 0
    data: Data  # with the rows first


def margins(fit: Fit, span: Span) -> tuple[Float[Array, "held outcomes n"], Int[Array, "_ n"]]:
    """Of each row along each direction, and the row's sides. A margin under 1 is rounding."""
    rows, sides = fit.rows, fit.model.sides(fit.rows.t, fit.centre)
    found = jax.vmap(lambda direction: fit.model.margins(rows.predict(direction), rows.t, sides))
    return jnp.where(rows.kept, found(span), 0), sides


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _run(
    function: Any, static: Any, plan: Plan, data: Data, given: Given, span: Any, arguments: Any
) -> tuple[Array, PyTree]:
    def one(block: Block, data: Data, given: Given) -> tuple[Array, PyTree]:
        if span is not None:
            along, sides = margins(block.fit, span)
            rows = block.fit.rows.replace(limit=sides * (jnp.abs(along) >= 1).any(0))
            block = block.with_rows(rows)
        return block.fit.n > 0, function(*static, block, data, given, *arguments)

    with jax.default_matmul_precision("highest"):
        data = jax.tree.map(lambda a: a[None], data)
        found = each(one, prepare(plan, data, None, given), data, given)
        return jax.tree.map(lambda a: a[0], found)


class Job(NamedTuple):
    """`function(*static, block, data, given, *arguments)`, for the rows of one piece."""

    function: Callable[..., PyTree]
    static: tuple[Any, ...] = ()
    arguments: tuple[PyTree, ...] = ()


def add(total: PyTree, part: PyTree) -> PyTree:
    """In float64. `total` begins as None."""
    part = jax.tree.map(lambda a: np.asarray(a, float), part)
    with np.errstate(all="ignore"):
        return part if total is None else jax.tree.map(np.add, total, part)


def row_shapes(inputs: Inputs, predictors: int) -> Data:
    """The shape of one row of each argument that a piece holds."""
    shapes = jax.tree.map(lambda a: np.empty(a.shape[1:]), inputs.data)
    return shapes._replace(offset=np.empty(predictors), weights=np.empty(()))


@dataclasses.dataclass(frozen=True)
class Passes:
    mode: Mode
    stream: Stream
    read: Reader
    names: tuple[str, ...]
    row: Data  # the shapes of one
    plan: Plan
    given: Given  # with no axis of fits
    span: Span | None = None  # a row that moves along it has gone to infinity
    bare: bool = False  # the design is replaced by an intercept

    @property
    def predictors(self) -> int:
        return model_of(self.given.family, self.plan).predictors

    def _blank(self, length: int) -> Data:
        row = self.row._replace(x=np.empty(1)) if self.bare else self.row
        zeros = jax.tree.map(lambda a: np.broadcast_to(0.0, (1, length, *a.shape)), row)
        return jax.tree.map(lambda a: owned(a, self.mode.dtype, None)[0], zeros)

    def _rows_of(self, start: int, inputs: Inputs) -> Data:
        shapes = (
            [a.shape for a in jax.tree.leaves(row)]
            for row in (self.row, row_shapes(inputs, self.predictors))
        )
        if inputs.names != self.names or next(shapes) != next(shapes):
            raise ValueError(
                f"Each chunk must have the columns of the first, but that from row {start} has "
                f"{list(inputs.names)}, with y shaped {inputs.data.y.shape}."
            )
        data, ones = inputs.data, np.broadcast_to(1.0, inputs.rows)
        if self.bare:  # a row with a gap in x must stay out
            data = data._replace(x=np.where(np.isnan(data.x).any(1, keepdims=True), np.nan, 1))
        offset = np.broadcast_to(0.0, (inputs.rows, 1)) if data.offset is None else data.offset
        return data._replace(weights=ones if data.weights is None else data.weights, offset=offset)

    def _pieces(self) -> Iterator[Piece]:
        length = next_power(2, max(PIECE / self.predictors / max(len(self.names), 8) / 1.5, 256))
        piece = Piece(0, 0, self._blank(length))
        for start, chunk in self.stream:
            inputs = self.read(chunk)
            data, done = self._rows_of(start, inputs), 0
            while count := min(inputs.rows - done, length - piece.rows):
                for target, part in zip(*map(jax.tree.leaves, (piece.data, data)), strict=True):
                    target[piece.rows : piece.rows + count] = part[done : done + count]
                piece, done = piece._replace(rows=piece.rows + count), done + count
                if piece.rows == length:
                    yield piece
                    piece = Piece(piece.start + length, 0, self._blank(length))
        if piece.rows:
            yield piece

    def launch(self, job: Job, data: Data) -> tuple[Array, PyTree]:
        """Whether any of the rows is in the fit, and the job's result, without waiting."""
        given = flatten(self.mode, self.given._replace(l2=None), ())
        with jax.enable_x64(self.mode.dtype.itemsize == 8):
            return _run(*job[:2], self.plan, data, given, self.span, job.arguments)

    def map(self, *jobs: Job) -> Iterator[tuple[Piece, bool, list[PyTree]]]:
        """One pass. Each piece is read while the device works on the one before."""

        def finish(piece: Piece, launched: Any) -> tuple[Piece, bool, list[PyTree]]:
            found = jax.device_get(launched)
            return piece, bool(found[0][0]), [result for _, result in found]

        waiting = None
        for piece in self._pieces():
            piece = piece._replace(data=cleaned(self.mode, self.given.family, piece.data))
            launched = [self.launch(job, piece.data) for job in jobs]
            if waiting:
                yield finish(*waiting)
            waiting = piece, launched
        if waiting:
            yield finish(*waiting)

    def total(self, job: Job) -> PyTree:
        parts = (found for _, in_fit, [found] in self.map(job) if in_fit)
        return functools.reduce(add, parts, None)

    def explain(self, piece: Piece) -> str:
        """Why this piece is bad, from its chunks as they were given."""
        for start, chunk in self.stream:
            inputs = self.read(chunk)
            if start + inputs.rows > piece.start:
                given = self.given.family, inputs, self.given.whole
                bad, cause = bad_data.examine(self.mode, self.plan, *given)
                if len(bad):
                    return f"In row {start + bad[0]}, {cause}"
            if start >= piece.start + piece.rows:
                break
        return bad_data.no_bad_row(self.mode, piece.rows, True)
