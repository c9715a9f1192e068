"""`recognize`: telling from its values whether a density is an exponential family."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jaxtyping import ArrayLike, Float

from expfam_jax.core import intake
from expfam_jax.core.mode import FLOAT64
from expfam_jax.inference._recognize_table import (
    Survey,
    Tabulate,
    moving_support,
    survey,
    tabulator,
)

_MAX_POINTS = 1000  # in one grid
_ADDED = 10  # points of each kind, each time a grid is made finer
_SUGGESTIVE = 3  # so many singular values are worth a look beyond the grids
_CONVINCING = 7  # so many singular values without a gap are a decay, and not a few statistics


@dataclasses.dataclass(frozen=True)
class Recognition:
    """What `recognize` found.

    Attributes:
        is_exponential: True or False; or None, where the grids cannot decide.
        dimension: how many statistics an exponential family needs; otherwise None.
        reason: the evidence, and what to change if it does not suffice.
        singular_values: of the log-likelihood ratios, in units of their rounding error.
    """

    is_exponential: bool | None
    dimension: int | None
    reason: str
    singular_values: Float[np.ndarray, " values"] = dataclasses.field(
        default_factory=lambda: np.zeros(0), repr=False, compare=False
    )

    def __bool__(self) -> bool:
        return bool(self.is_exponential)

    def __str__(self) -> str:
        return self.reason


def _grid(values: Any, role: str) -> np.ndarray:
    grid = intake.floats(FLOAT64, values, role)
    if grid.ndim == 0 or not 0 < len(grid) <= _MAX_POINTS or not np.isfinite(grid).all():
        raise ValueError(f"{role} must hold 1 to {_MAX_POINTS:,} finite points on its first axis.")
    return np.unique(grid, axis=0)


def _directions(thetas: np.ndarray) -> int:
    """In how many independent directions the grid of θ extends."""
    flat = (thetas - thetas[0]).reshape(len(thetas), -1)
    flat = flat / np.where(flat.any(0), np.abs(flat).max(0), 1)
    return int(np.linalg.matrix_rank(flat, rtol=1e-5))


def _some(points: np.ndarray) -> np.ndarray:
    return points[np.unique(np.linspace(0, len(points) - 1, _ADDED * bool(len(points)), dtype=int))]


def _finer(grid: np.ndarray, other: np.ndarray) -> np.ndarray:
    """With points between its own, some of them where an entry equals one of the other grid's.

    That is where a density with a location has its kink or its edge.
    """
    starts, steps = grid[:-1], np.diff(grid, axis=0)
    marks = np.setdiff1d(other, grid)
    added = [grid, _some(starts + 0.45 * steps)]
    for entry in np.ndindex(grid.shape[1:]):
        line = grid[:, *entry]
        within = _some(marks[(marks > line.min()) & (marks < line.max())])[:, None]
        segment = ((within > line[:-1]) != (within > line[1:])).argmax(1)
        share = (within[:, 0] - line[segment]) / np.diff(line)[segment]
        added.append(starts[segment] + (share * steps[segment].T).T)
    return np.unique(np.concatenate(added), axis=0)


def _wider(grid: np.ndarray) -> np.ndarray:
    centre = grid.mean(0)
    return np.concatenate([centre + factor * (_some(grid) - centre) for factor in (1, 2.1, 4.3)])


def _verdict(found: Survey, answer: bool | None, reason: str) -> Recognition:
    note = " Points at which the log-density is not finite were left out." * found.left_out
    return Recognition(answer, found.rank if answer else None, reason + note, found.values)


def _accept(found: Survey) -> Recognition:
    return _verdict(
        found,
        True,
        f"An exponential family with {found.rank} statistic{'s' * (found.rank > 1)}: singular "
        f"value {found.rank} is {found.values[found.rank - 1]:.0e} times the rounding error, and "
        "no later one exceeds that error.",
    )


def _reject(found: Survey) -> Recognition:
    how = "grow in number as the grids are made finer" if found.sharp else "decay smoothly"
    return _verdict(
        found,
        False,
        f"Not an exponential family: the singular values {how}, with no gap. {found.rank} exceed "
        "the rounding error.",
    )


def _undecided(found: Survey) -> Recognition:
    return _verdict(
        found,
        None,
        f"Undecided: {found.rank} of {len(found.values)} singular values exceed the rounding "
        "error, which shows neither a gap nor a decay. Use wider grids of a dozen points or more, "
        "on which every parameter changes the likelihood ratios.",
    )


def _judge(tabulate: Tabulate, thetas: np.ndarray, xs: np.ndarray) -> Recognition:
    """A rank that belongs to the density, and not to the grids, stays as they are made finer."""
    directions, surveys = _directions(thetas), []
    spanned = directions == thetas[0].size or directions < len(thetas) - 2
    for level in range(3):
        thetas, xs = (_finer(thetas, xs), _finer(xs, thetas)) if level else (thetas, xs)
        table = tabulate(thetas, xs)
        if example := moving_support(tabulate, thetas, xs, table):
            reason = f"Not an exponential family: its support moves with θ ({example})."
            return Recognition(False, None, reason)
        surveys.append(last := survey(tabulate, thetas, xs, table))
        if last.whole_support and last.sharp and last.rank == len(xs) - 1:
            return _accept(last)  # on a finite support, no density needs more
        if min(table.shape) < 3:
            return _undecided(last)
    settled = last.sharp and surveys[1].rank == last.rank < len(surveys[1].values) - 1
    if settled:
        return _accept(last) if spanned and last.rank >= directions else _undecided(last)
    convincing = max(_CONVINCING, directions + 4)
    if last.rank >= convincing:
        return _reject(last)
    if last.rank >= _SUGGESTIVE:  # a steep decay soon meets the rounding, and less soon further out
        thetas, xs = _wider(thetas), _wider(xs)
        wide = survey(tabulate, thetas, xs, tabulate(thetas, xs))
        if wide.rank >= convincing and not wide.sharp:
            return _reject(wide)
    return _undecided(last)


def recognize(log_density: Callable[..., Any], thetas: ArrayLike, xs: ArrayLike) -> Recognition:
    """Whether a density is an exponential family, and how many statistics it needs.

    Args:
        log_density: `(theta, x)` to one number, −inf outside the support. Terms in θ alone or in x
            alone may be left out. It is called in float64, and may be written in JAX or not.
        thetas: values of θ on a first axis: numbers, or vectors. A dozen or more are best.
        xs: values of x, likewise. Points between and around those of the grids are tried too.

    >>> import expfam_jax as ef, numpy as np
    >>> grid = np.linspace(1, 3, 12)
    >>> ef.inference.recognize(lambda t, x: -((x / t - 1) ** 2) / 2, grid, grid).dimension
    2
    """
    if not callable(log_density):
        raise TypeError("log_density must be a function of (theta, x).")
    if any(isinstance(grid, jax.core.Tracer) for grid in (thetas, xs)):
        raise TypeError("recognize gives a verdict in words, so it cannot run under jit or vmap.")
    thetas, xs = _grid(thetas, "thetas"), _grid(xs, "xs")
    with jax.enable_x64(True):
        return _judge(tabulator(log_density), thetas, xs)
