"""A log-density on grids of θ and x, and the singular values of its likelihood ratios.

With d statistics, the table of log p(x; θ) is a term in θ, plus a term in x, plus a matrix of rank
d. Everything here runs on the host in float64, since the rank lies in the last digits.
"""

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Bool, Float

_MARGIN = 100  # by which a gap must exceed the square of the steepest fall above it
_UNDERFLOW = (-746.0, -700.0)  # where the logarithm of a vanishing float64 gives out

_Table = Float[np.ndarray, "thetas xs"]
Tabulate = Callable[[np.ndarray, np.ndarray], _Table]


class Survey(NamedTuple):
    """What one pair of grids shows."""

    values: Float[np.ndarray, " values"] = np.zeros(0)  # 1 is what rounding alone could reach
    rank: int = 0
    sharp: bool = False  # the last value above 1 is too large for a decay to end there
    whole_support: bool = False  # the xs hold all the probability
    left_out: bool = False  # some θ or x gave no finite value


def tabulator(log_density: Callable[..., Any]) -> Tabulate:
    on_grid = jax.jit(jax.vmap(jax.vmap(log_density, (None, 0)), (0, None)))
    is_jax, has_worked = True, False

    def at_point(theta: Any, x: Any) -> Any:
        nonlocal has_worked
        try:
            value, has_worked = log_density(theta, x), True
        except (ValueError, ArithmeticError):  # how `math` says NaN
            if not has_worked:
                raise
            return np.nan
        return value

    def evaluate(thetas: np.ndarray, xs: np.ndarray) -> Any:
        nonlocal is_jax
        if is_jax:
            try:
                return on_grid(thetas, xs)
            except (jax.errors.JAXTypeError, jax.errors.JAXIndexError):
                is_jax = False  # it is written with NumPy, SciPy or Python's `if`
        with np.errstate(all="ignore"):
            return [[at_point(theta, x) for x in xs] for theta in thetas]

    def tabulate(thetas: np.ndarray, xs: np.ndarray) -> _Table:
        table = np.asarray(evaluate(thetas, xs), float)
        if table.size != len(thetas) * len(xs):
            raise ValueError(f"log_density must return one number, not shape {table.shape[2:]}.")
        return table.reshape(len(thetas), len(xs))

    return tabulate


def _edge_between(tabulate: Tabulate, inside: np.ndarray, outside: np.ndarray, x: Any) -> bool:
    """Whether the density at x ends strictly between two θ, other than by leaving the floats."""
    low, high, last = 0.0, 1.0, -np.inf
    for _ in range(40):
        share = (low + high) / 2
        value = tabulate(np.array([inside + share * (outside - inside)]), np.array([x])).item()
        low, high, last = (share, high, value) if np.isfinite(value) else (low, share, last)
    overflows = abs(last) > 1e300 or _UNDERFLOW[0] < last < _UNDERFLOW[1]
    return 0 < low < high < 1 and not overflows


def moving_support(tabulate: Tabulate, thetas: np.ndarray, xs: np.ndarray, table: _Table) -> str:
    """An example of an x whose being possible depends on θ, if there is one."""
    finite = np.isfinite(table)
    valid = finite.any(1)
    mixed = finite.any(0) & ~finite[valid].all(0) & ~np.isposinf(table).any(0)
    columns = np.flatnonzero(mixed)
    for j in columns[:: 1 + len(columns) // 6]:
        ends = thetas[finite[:, j]], thetas[valid & ~finite[:, j]]
        for inside, outside in itertools.product(*(np.unique(e[[0, -1]], axis=0) for e in ends)):
            if _edge_between(tabulate, inside, outside, xs[j]):
                return f"x = {xs[j]} is possible at θ = {inside} but not at θ = {outside}"
    return ""


def _usable(table: _Table) -> tuple[Bool[np.ndarray, " thetas"], Bool[np.ndarray, " xs"]]:
    """The rows and columns that remain when those with most gaps are left out, one by one."""
    gaps = ~np.isfinite(table)
    if gaps.any():  # a density that underflows has lost digits just before
        gaps |= (table > _UNDERFLOW[0]) & (table < _UNDERFLOW[1])
    kept = [np.ones(size, bool) for size in table.shape]
    while gaps.any():
        shares = [gaps.sum(1) / kept[1].sum(), gaps.sum(0) / kept[0].sum()]
        axis = int(shares[1].max() >= shares[0].max())
        kept[axis][shares[axis].argmax()] = False
        gaps &= np.outer(*kept)
    return kept[0], kept[1]


def _rounding(tabulate: Tabulate, thetas: np.ndarray, xs: np.ndarray, table: _Table) -> _Table:
    """The error of each entry. Terms that cancel inside show in differences over tiny steps."""
    with np.errstate(all="ignore"):
        single = (table.astype(np.float32) == table).all() and (table % 2.0**-12).any()
        size = np.maximum(np.ptp(thetas, axis=0), np.spacing(thetas) * 1e10)
        size = np.minimum(size, np.abs(thetas))
        steps = [(thetas + share * size) - thetas for share in (1.1e-10, 2.3e-10, 3.7e-10)]
        bends = [
            tabulate(thetas + s, xs) - table + (tabulate(thetas - s, xs) - table) for s in steps
        ]
    bend = np.nan_to_num(np.abs(bends), posinf=0).max(0)
    eps = np.finfo(np.float32 if single else np.float64).eps
    least = eps * (1 + np.abs(table))
    # A kink bends one entry by far more than rounding bends its neighbours.
    typical = np.maximum(np.median(bend, 0), np.median(bend, 1)[:, None])
    return least + np.minimum(bend, 100 * np.maximum(least, typical))


def _spectrum(table: _Table, error: _Table) -> Survey:
    """Of the ratios against the best-known θ and x, with rows and columns scaled by their error."""
    i, j = error.max(1).argmin(), error.max(0).argmin()

    def others(a: _Table) -> _Table:
        return np.delete(np.delete(a, i, 0), j, 1)

    ratios = others((table - table[i]) - (table[:, [j]] - table[i, j]))
    error = others(error + error[i] + error[:, [j]] + error[i, j])
    nats = np.abs(ratios).max()
    for axis in (1, 0):
        scale = error.max(axis, keepdims=True)
        ratios, error = ratios / scale, error / scale
    values = np.linalg.svd(ratios, compute_uv=False)
    values /= 2 * np.linalg.norm(error) + 4 * np.finfo(float).eps * values[0]
    above = values[values > 1]
    # On a narrow grid a decay is steep, and its first step is that from one nat to the ratios.
    steepest = min(1, nats, *(above[1:] / above[:-1]))
    return Survey(values, len(above), bool(len(above) and above[-1] * steepest**2 > _MARGIN))


def survey(tabulate: Tabulate, thetas: np.ndarray, xs: np.ndarray, table: _Table) -> Survey:
    rows, columns = _usable(table)
    table, left_out = table[rows][:, columns], not (rows.all() and columns.all())
    if min(table.shape) < 2:
        return Survey(left_out=left_out)
    error = _rounding(tabulate, thetas[rows], xs[columns], table)
    whole = (np.abs(np.logaddexp.reduce(table, 1)) < 4 * error.max(1).clip(max=1e-6)).all()
    return _spectrum(table, error)._replace(whole_support=bool(whole), left_out=left_out)
