"""How far each of many samples is from its own fit."""

import itertools
from collections.abc import Callable
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PyTree

from expfam_jax.core import measure, tails
from expfam_jax.core.batching import map_fits
from expfam_jax.core.centring import Frame
from expfam_jax.core.definition import Definition, each_fit
from expfam_jax.core.family import Family
from expfam_jax.core.measure import Density
from expfam_jax.core.mode import Mode
from expfam_jax.core.status import has_supremum
from expfam_jax.inference.resampling.by_rows import Samples, pieces, ranks
from expfam_jax.inference.resampling.refits import pick
from expfam_jax.mle.result import FitResult
from expfam_jax.numerics.quadrature.partial import shares_around

Statistic = Literal["ad", "cvm", "ks", "spread"]
NAMES = {
    "ad": "Anderson-Darling",
    "cvm": "Cramér-von Mises",
    "ks": "Kolmogorov-Smirnov",
    "spread": "the variance of the log-density",
}

_Rows = Float[np.ndarray, " rows"]
_Piece = Float[Array, " width"]
_Sizes = Int[np.ndarray, " samples"]


def _log_density(definition: Definition, local: PyTree, frame: Frame, x: Array) -> list[_Piece]:
    return [jax.vmap(lambda x: definition.log_prob(local, frame, x))(x)]


def _plainly(definition: Definition, eta: PyTree, x: _Piece) -> tuple[_Piece, _Piece]:
    return jax.vmap(lambda x: tails.log_tails(definition, False, eta, x))(x)


def _one_by_one(definition: Definition, eta: PyTree, x: _Piece) -> tuple[_Piece, _Piece]:
    return jax.vmap(lambda x: tails.log_tails(definition, True, eta, x))(x)


def _from_one_integral(definition: Definition, eta: PyTree, x: _Piece) -> tuple[_Piece, _Piece]:
    """NaN where a tail is too small for that to resolve it."""
    density, _ = Density.of(definition, eta)
    log_total, shares, errors = shares_around(density.integrand(), x)
    low, high = measure.ends(density.support, x.dtype)
    atom = jnp.exp(density.log_atom() - log_total) if measure.has_atom(density.support) else 0
    shares = shares.at[0].add(atom)
    lower, upper = measure.unless_rough(jnp.log(shares / (1 + atom)), errors / shares)
    if not density.support.discrete:
        lower = jnp.where(x <= low, jnp.log(atom / (1 + atom)), lower)
    return lower, jnp.where(x >= high, -jnp.inf, upper)


def _has_ties(definition: Definition) -> bool:
    support = definition.support
    return support is not None and (support.discrete or measure.has_atom(support))


def _log_tails(
    way: Callable[..., Any], definition: Definition, local: PyTree, frame: Frame, x: _Piece
) -> list[_Piece]:
    """Up to each x and above it; and, where rows can tie, the log of its own probability."""
    framed, support = definition.within(frame), definition.support
    found = list(way(framed.full, framed.eta(local), frame.local(x)))
    if support is None or not _has_ties(definition):
        return found
    if support.discrete:
        return found + _log_density(definition, local, frame, x)
    return [*found, jnp.where(x == measure.ends(support, x.dtype)[0], found[0], -jnp.inf)]


def _block(function: Any, static: tuple[Any, ...], family: Family, *per_piece: Any) -> Any:
    return each_fit(lambda *given: function(*static, *given), family, *per_piece)


def _by_piece(
    mode: Mode, refits: FitResult, x: np.ndarray, sizes: _Sizes, way: Callable[..., Any] | None
) -> list[_Rows]:
    """`_log_tails` of the rows in this `way`, or else their log-densities."""
    definition = refits.family.definition
    shares_work = way is _from_one_integral and not definition.support.discrete  # type: ignore[union-attr]
    width = 1 if way is _one_by_one else 256 if shares_work else 16
    cost = width * max(tails.WORK, x[0].size ** 2, definition.row_work)
    if way in (_from_one_integral, _one_by_one) or definition.summed:
        cost = 16 * measure.WORK * max(definition.row_work // 16, 1)
    sample, first, filled = pieces(sizes, width)

    def gather(source: PyTree, sample: np.ndarray, first: np.ndarray, last: np.ndarray) -> Any:
        rows = np.minimum(first[:, None] + np.arange(width), last[:, None])
        return *pick(source, sample), x[rows]

    found = map_fits(
        mode,
        _block,
        (sample, first, sizes.cumsum()[sample] - 1),
        cost=cost,
        static=(_log_density, ()) if way is None else (_log_tails, (way,)),
        gather=gather,
        source=(refits.family, refits._fit.local, refits._fit.frame),
        one_shape=True,
    )
    return [part[filled].astype(float, copy=False) for part in found]


def _has_plain_tails(definition: Definition) -> bool:
    return bool(definition.log_tails) or measure.listed(definition.support) is not None  # type: ignore[arg-type]


def work(statistic: Statistic, definition: Definition) -> int:
    """About how many times as long a row takes as with closed forms."""
    is_plain = statistic == "spread" or _has_plain_tails(definition)
    return max(definition.row_work, 1 if is_plain else 16)


def _tails_of(mode: Mode, refits: FitResult, x: _Rows, sizes: _Sizes) -> list[_Rows]:
    """An integral for each row is slow to compile and to run, so it is the last resort."""
    way = _plainly if _has_plain_tails(refits.family.definition) else _from_one_integral
    found = _by_piece(mode, refits, x, sizes, way)
    lost = np.flatnonzero(np.isnan(found[0] + found[1]))
    sample = sizes.cumsum().searchsorted(lost, "right")
    if (usable := has_supremum(refits)[sample]).any():
        lost, sizes = lost[usable], np.bincount(sample[usable], minlength=len(sizes))
        mended = _by_piece(mode, refits, x[lost], sizes, _one_by_one)
        for part, again in zip(found, mended, strict=True):
            part[lost] = again
    return found


def _tails_of_ties(mode: Mode, refits: FitResult, x: _Rows, sizes: _Sizes) -> list[_Rows]:
    """Rows that are equal are spread evenly over their value's own probability."""
    begins, is_new = sizes.cumsum() - sizes, np.r_[True, x[1:] != x[:-1]]
    is_new[begins] = True
    first = np.flatnonzero(is_new)
    ties = np.diff(first, append=len(x))
    values = np.diff(first.searchsorted(begins), append=len(first))
    lower, upper, own = _tails_of(mode, refits, x[first], values)
    before = (ranks(ties) + 0.5) / ties.repeat(ties)
    return [
        log.repeat(ties) + np.log1p(-np.exp(np.fmin(own - log, 0)).repeat(ties) * beyond)
        for log, beyond in ((lower, 1 - before), (np.logaddexp(upper, own), before))
    ]


def _of_tails(statistic: Statistic, lower: np.ndarray, upper: np.ndarray) -> np.ndarray:
    """For samples of one size, with the sorted rows on the last axis."""
    n = lower.shape[1]
    shares = (np.arange(n) + 0.5) / n
    if statistic == "ad":
        return -2 * (np.einsum("sn,n", lower, shares) + np.einsum("sn,n", upper, 1 - shares)) - n
    gaps = np.abs(np.exp(lower) - shares)
    return gaps.max(1) + 0.5 / n if statistic == "ks" else (gaps**2).sum(1) + 1 / (12 * n)


def of(statistic: Statistic, samples: Samples, refits: FitResult) -> Float[np.ndarray, " samples"]:
    """NaN where a refit failed. The rows of each sample are put in order."""
    mode, x, sizes = samples.mode, samples.x, samples.sizes
    lengths, counts = np.unique(sizes, return_counts=True)
    edges = list(itertools.pairwise(np.r_[0, (lengths * counts).cumsum()]))

    def by_size(rows: _Rows) -> list[np.ndarray]:
        return [rows[a:b].reshape(-1, n) for n, (a, b) in zip(lengths, edges, strict=True)]

    with np.errstate(all="ignore"):
        if statistic == "spread":
            found = [logs.var(1) for logs in by_size(*_by_piece(mode, refits, x, sizes, None))]
        else:
            for rows in by_size(x):
                rows.sort()  # many times faster than XLA's
            find = _tails_of_ties if _has_ties(refits.family.definition) else _tails_of
            pairs = zip(*map(by_size, find(mode, refits, x, sizes)), strict=True)
            found = [_of_tails(statistic, *pair) for pair in pairs]
    return np.where(has_supremum(refits), np.concatenate(found), np.nan).astype(mode.dtype)
