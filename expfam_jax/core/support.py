"""The sets that observations live in."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float

from expfam_jax.numerics import definite
from expfam_jax.numerics.linalg import add_entries

__all__ = [
    "Support",
    "circle",
    "counts",
    "integers",
    "interval",
    "points",
    "positive_definite",
    "simplex",
    "sphere",
]


class Support(Protocol):
    """A set of observations. `str` of it completes the sentence "x must be …"."""

    @property
    def discrete(self) -> bool: ...

    def contains(self, x: Float[Array, "*event"]) -> Bool[Array, "..."]:
        """Whether one observation is in the set: true in every entry."""


def _number(value: Any) -> str:
    return f"{float(value):g}" if np.ndim(value) == 0 else "its bound"


@dataclasses.dataclass(frozen=True)
class Range:
    """The numbers between two ends, or the whole numbers. An array is checked entry by entry."""

    low: Any
    high: Any
    closed: bool
    discrete: bool
    atom: bool = False

    def contains(self, x: Any) -> Any:
        if self.closed:
            between = (x >= self.low) & (x <= self.high) & (abs(x) < math.inf)
        else:
            between = (x > self.low) & (x < self.high)
        return between & (x.round() == x) if self.discrete else between

    def __str__(self) -> str:
        low, high = _number(self.low), _number(self.high)
        left = "[" if self.closed and low != "-inf" else "("
        right = "]" if self.closed and high != "inf" else ")"
        return f"{'a whole number' if self.discrete else 'a number'} in {left}{low}, {high}{right}"


class _ExtendedReals:
    def contains(self, x: Any) -> Any:
        return x == x

    def __str__(self) -> str:
        return "a number, or infinite"


@dataclasses.dataclass(frozen=True)
class Points:
    values: tuple[Any, ...]  # numbers, or tuples of numbers
    discrete = True

    def contains(self, x: Array) -> Array:
        values = x.__array_namespace__().asarray(self.values, x.dtype)
        if values.ndim == 1:
            return (x[..., None] == values).any(-1)
        if x.shape != values.shape[1:]:
            raise ValueError(f"Each row must have shape {values.shape[1:]}, not {x.shape}.")
        return (x == values).all(1).any()

    def __str__(self) -> str:
        shown = (str(v) if isinstance(v, tuple) else _number(v) for v in self.values[:12])
        return f"one of {', '.join(shown)}{', ...' * (len(self.values) > 12)}"


@dataclasses.dataclass(frozen=True)
class Circle:
    low = -math.pi
    high = math.pi
    discrete = False

    def contains(self, x: Any) -> Any:
        return abs(x) < math.inf

    def __str__(self) -> str:
        return "a finite angle in radians"


@dataclasses.dataclass(frozen=True)
class Part:
    """What truncation leaves of a set of numbers."""

    whole: Support
    low: Any
    high: Any

    @property
    def discrete(self) -> bool:
        return self.whole.discrete

    def contains(self, x: Array) -> Array:
        return self.whole.contains(x) & (x >= self.low) & (x <= self.high)

    def __str__(self) -> str:
        return f"{self.whole}, from {_number(self.low)} to {_number(self.high)}"


def untruncated(support: Support) -> Support:
    return support.whole if isinstance(support, Part) else support


@dataclasses.dataclass(frozen=True)
class Each:
    """Rows whose columns lie each in its own set, where it has one."""

    columns: tuple[Support | None, ...]

    @property
    def discrete(self) -> bool:
        return all(column and column.discrete for column in self.columns)

    def contains(self, x: Array) -> Array:
        pairs = zip(self.columns, x, strict=True)
        inside = [column.contains(value) if column else value == value for column, value in pairs]
        return x.__array_namespace__().stack(inside)

    def __str__(self) -> str:
        return "by column, " + "; ".join(str(column or "a number") for column in self.columns)


@dataclasses.dataclass(frozen=True)
class Simplex:
    discrete = False

    def contains(self, x: Array) -> Array:
        # Proportions have often been through float32, whatever their type is now.
        return abs(add_entries(x / (x > 0)) - 1) < 1e-5  # a part that is not positive spoils it

    def __str__(self) -> str:
        return "positive parts that sum to 1"


@dataclasses.dataclass(frozen=True)
class Counts:
    parts: int
    total: Any
    discrete = True

    def contains(self, x: Array) -> Array:
        if x.shape != (self.parts,):
            raise ValueError(f"Each row must hold {self.parts} counts, but has shape {x.shape}.")
        whole = integers(0).contains(x)
        return whole if self.total is None else whole.all() & (add_entries(x) == self.total)

    def __str__(self) -> str:
        return "counts" if self.total is None else f"counts that sum to {_number(self.total)}"


def _not_empty(found: Range) -> Range:
    low, high = found.low, found.high
    known = isinstance(low, int | float) and isinstance(high, int | float)
    if known and not (low <= high if found.discrete else low < high):
        raise ValueError(f"The low end must lie below the high one, but they are {low} and {high}.")
    return found


def interval(
    low: ArrayLike = -math.inf,
    high: ArrayLike = math.inf,
    *,
    closed: bool = False,
    atom: bool = False,
) -> Range:
    """The numbers from `low` to `high`. Finite ends belong to it only if `closed`.

    With `atom`, the density at `low` is the probability of that one value, as of a claim of 0.
    """
    return _not_empty(Range(low, high, closed or atom, discrete=False, atom=atom))


def integers(low: ArrayLike, high: ArrayLike | None = None) -> Range:
    """The whole numbers from `low` to `high`, both included."""
    return _not_empty(Range(low, math.inf if high is None else high, closed=True, discrete=True))


def extended_reals() -> Any:
    """Any number but NaN: the range of a bound."""
    return _ExtendedReals()


def points(values: Sequence[Any]) -> Points:
    """A finite set of numbers, or of vectors."""
    array = np.asarray(values, float)
    if array.ndim not in (1, 2) or not array.size or not np.isfinite(array).all():
        raise ValueError("points needs a list of finite numbers, or of vectors of them.")
    distinct = np.unique(array, axis=0).tolist()
    return Points(tuple(distinct if array.ndim == 1 else map(tuple, distinct)))


def circle() -> Circle:
    """Angles in radians. Any finite one is taken; tails and draws run from −π to π."""
    return Circle()


def simplex() -> Simplex:
    """Vectors of positive parts that sum to 1, within 1e-5."""
    return Simplex()


def counts(parts: int, total: ArrayLike | None = None) -> Counts:
    """Vectors of `parts` counts, with the given sum if there is one."""
    return Counts(parts, total)


@dataclasses.dataclass(frozen=True)
class Sphere:
    discrete = False

    def contains(self, x: Array) -> Array:
        return abs(add_entries(x * x) - 1) < 2e-5

    def __str__(self) -> str:
        return "a vector of length 1"


@dataclasses.dataclass(frozen=True)
class PositiveDefinite:
    discrete = False

    def contains(self, x: Array) -> Array:
        if x.ndim != 2 or x.shape[0] != x.shape[1]:
            raise ValueError(f"Each row must be a square matrix, but has shape {x.shape}.")
        return definite.is_definite(x, asymmetry=1e-5)

    def __str__(self) -> str:
        return "a symmetric, positive definite matrix"


def sphere() -> Sphere:
    """Vectors of length 1, within 1e-5, so that they may have been through float32."""
    return Sphere()


def positive_definite() -> PositiveDefinite:
    """Positive definite matrices, symmetric within 1e-5 on the scale of correlations."""
    return PositiveDefinite()
