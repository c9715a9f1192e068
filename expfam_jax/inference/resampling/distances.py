"""How far each of many samples is from its own fit."""

import functools
import itertools
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PyTree

from expfam_jax.core import measure, tails
from expfam_jax.core.batching import map_fits
from expfam_jax.core.broadcasting import reshape_batch
from expfam_jax.core.centring import Frame
from expfam_jax.core.definition import Definition, each_fit
from expfam_jax.core.family import Family
from expfam_jax.core.status import has_supremum
from expfam_jax.inference.resampling.by_rows import TILE, Samples
from expfam_jax.mle.result import FitResult
from expfam_jax.numerics.linalg import add_along

Statistic = Literal["ad", "cvm", "ks", "spread"]
NAMES = {
    "ad": "Anderson-Darling",
    "cvm": "Cramér-von Mises",
    "ks": "Kolmogorov-Smirnov",
    "spread": "the variance of the log-density",
}

_Rows = Float[np.ndarray, "lanes rows"]


def _has_ties(definition: Definition) -> bool:
    support = definition.support
    return support is not None and (support.discrete or measure.has_atom(support))


def _log_shares(
    definition: Definition, mend: bool, local: PyTree, frame: Frame, x: Array, above: Array | None
) -> tuple[Array, Array]:
    """The logarithms of the probability below a row and above it.

    Rows that are equal are spread evenly over their value's own probability, of which the share
    `above` lies above this one.
    """
    framed = definition.within(frame)
    lower, upper = tails.log_tails(framed.full, mend, framed.eta(local), frame.local(x))
    if above is None:
        return lower, upper
    support: Any = definition.support
    is_atom = support.discrete | (x == measure.ends(support, x.dtype)[0])
    part = jnp.where(is_atom, definition.log_prob(local, frame, x) + jnp.log(above), -jnp.inf)
    return lower + jnp.log1p(-jnp.minimum(jnp.exp(part - lower), above)), jnp.logaddexp(upper, part)


def _term(statistic: Statistic, mend: bool, definition: Definition, fit: Any, *row: Any) -> Array:
    (local, frame, n, log_likelihood), (x, rank, above) = fit, row
    if statistic == "spread":
        return (definition.log_prob(local, frame, x) - log_likelihood / n) ** 2 / n
    lower, upper = _log_shares(definition, mend, local, frame, x, above)
    share = (rank + 0.5) / n
    if statistic == "ad":
        return -2 * (share * lower + (1 - share) * upper) - 1
    gap = jnp.exp(lower) - share
    return jnp.abs(gap) + 0.5 / n if statistic == "ks" else gap**2 + 1 / (12 * n * n)


def _of_tiles(
    statistic: Statistic, mend: bool, family: Family, fit: Any, *rows: Any
) -> Float[Array, " tiles"]:
    def one(definition: Definition, fit: Any, x: Array, first: Array, above: Any) -> Array:
        rank = first + jnp.arange(TILE)
        term = functools.partial(_term, statistic, mend, definition, fit)
        terms = jax.vmap(term)(x, rank.astype(x.dtype), above)
        terms = jnp.where(rank < jnp.round(fit[2]), terms, 0)
        return terms.max() if statistic == "ks" else add_along(terms, 0)

    return each_fit(one, family, fit, *rows)


def _pick(source: PyTree, owner: Int[np.ndarray, " tiles"], *rows: Any) -> tuple[PyTree, ...]:
    return *jax.tree.map(lambda a: a[owner], source), *rows


def _sort(samples: Samples, x: _Rows) -> None:
    """In place, with the padding last. NumPy's sort is many times faster than XLA's."""
    x[:, ~samples.present] = np.inf
    tiles, first = np.unique(samples.tiles, return_index=True)
    edges = itertools.pairwise([*TILE * samples.first_tile[first], x.shape[1]])
    for width, (begin, end) in zip(TILE * tiles, edges, strict=True):
        x[:, begin:end].reshape(len(x), -1, width).sort()


def _shares_above(samples: Samples, x: _Rows) -> _Rows:
    """Among the rows of its sample that equal it, the share that comes after each."""
    begins = np.tile(samples.rank.ravel() == 0, (len(x), 1))
    begins[:, 1:] |= x[:, 1:] != x[:, :-1]
    edges = np.append(np.flatnonzero(begins), x.size)
    ties = np.diff(edges)
    after = edges[1:].repeat(ties) - np.arange(x.size) - 0.5
    return (after / ties.repeat(ties)).astype(x.dtype)


def of(
    statistic: Statistic, samples: Samples, refits: FitResult, x: Float[np.ndarray, "lanes rows *e"]
) -> Float[np.ndarray, "lanes fits"]:
    """NaN where a refit failed. The rows of x are put in order."""
    mode, definition, fit = samples.mode, refits.family.definition, refits._fit
    (lanes, fits), above = refits.status.shape, None
    if statistic != "spread":
        _sort(samples, x)
        above = _shares_above(samples, x).reshape(-1, TILE) if _has_ties(definition) else None
    source = refits.family, (fit.local, fit.frame, fit.n, fit.log_likelihood)
    per_tile = (
        (fits * np.arange(lanes)[:, None] + samples.owner).ravel(),
        x.reshape(-1, TILE, *samples.event),
        np.tile(samples.rank[:, 0], lanes),
        above,
    )
    usable = has_supremum(refits)

    def run(mend: bool) -> np.ndarray:
        work = measure.WORK if mend else tails.WORK
        found = map_fits(
            mode,
            _of_tiles,
            per_tile,
            cost=TILE * max(work, x[0, 0].size ** 2, definition.row_work),
            static=(statistic, mend),
            gather=_pick,
            source=reshape_batch(source, 2, (lanes * fits,)),
        )
        join = np.maximum if statistic == "ks" else np.add
        with np.errstate(invalid="ignore"):
            return join.reduceat(np.asarray(found).reshape(lanes, -1), samples.first_tile, 1)

    # Quadrature is slow to compile, so it waits until a closed form has failed.
    found = run(mend := statistic != "spread" and definition.log_tails is None)
    if not mend and statistic != "spread" and np.isnan(found[usable]).any():
        found = run(True)
    return np.where(usable, found, np.nan)
