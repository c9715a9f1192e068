"""What a kind of hard fit must say of itself, and the ways in which its samples are made hard."""

from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import NamedTuple

import numpy as np

from tests.stress.hard_fits.jets import LONG

FITS, ROWS = 256, 256  # one shape for every batch, so that each case compiles once


class Dice:
    """Draws for one batch. What is the same for all the rows of a fit is shaped (FITS, 1)."""

    shape = FITS, ROWS

    def __init__(self, rng, dtype):
        self.rng, self.dtype, self.digits = rng, dtype, np.finfo(dtype).precision + 1
        reach = np.finfo(dtype).maxexp // 10
        self.unit = self.sometimes(0.3, self.decades(-reach, reach), self.decades(-3, 3))
        self.offset = self.sometimes(0.6, self.signed(-1, self.digits - 2), 0)

    def uniform(self, low, high):
        return self.rng.uniform(low, high, (FITS, 1))

    def decades(self, low, high):
        return 10 ** self.uniform(low, high)

    def signed(self, low, high):
        return self.decades(low, high) * self.sometimes(0.5, 1, -1)

    def sometimes(self, chance, a, b):
        first = self.uniform(0, 1) < chance
        return np.where(first[..., None] if np.ndim(a) == 3 else first, a, b)

    def rounded(self, x):
        """To the dtype, in which a subnormal number counts as zero."""
        x = np.asarray(x, self.dtype)
        return np.where(np.abs(x) < np.finfo(self.dtype).tiny, 0, x).astype(float)


class Case(NamedTuple):
    """`given` holds each fit's arrays by name: `x`, `weights`, and those that `fixed` draws."""

    draw: Callable  # (dice, **fixed) -> x, and the parameters that it was drawn from
    log_density: Callable  # (given, *parameters) -> that of each row
    fit: Callable  # given -> the library's result
    read: Callable  # result -> its parameters, and their errors or None; each (fits, parameters)
    fixed: Callable = lambda dice: {}
    squeezes: float = 1  # the share of the dtype's digits that rows may have in common
    share: float = 1  # of the fits, beside other cases
    logged: tuple = ()  # the parameters that are logarithms of what the library returns
    bound: Mapping = MappingProxyType({})  # on the error in each dtype, if the verb has its own
    has_likelihood: bool = True  # whether `log_density` adds up to the result's log-likelihood
    terms: Callable = lambda given: 0  # the size of those that cancel in a row's log-likelihood
    from_cov: bool = False  # whether the errors come from variances, which overflow sooner
    may_lack_errors: bool = False  # whether they are NaN where rounding hides the information
    judged: Callable = lambda given, eps, *found: True  # false where no truth is to be had
    may_be_flat: bool = False  # whether a maximum can be singular, and still CONVERGED


class Given(dict):
    __getattr__ = dict.__getitem__

    def of(self, fits, rows=None):
        """Those fits, in long doubles."""
        return Given({name: a[fits, :rows].astype(LONG) for name, a in self.items()})

    def mean(self, values):
        return (self.weights * values).sum(1, keepdims=True) / self.weights.sum(1, keepdims=True)


def _weights(dice):
    rng, rows = dice.rng, np.floor(2 ** dice.uniform(1, np.log2(ROWS + 1)))
    spread = np.exp(rng.normal(size=dice.shape) * dice.uniform(0, 4))
    weights = dice.sometimes(0.5, rng.geometric(dice.decades(-2, 0), dice.shape), spread)
    weights = weights * dice.sometimes(0.2, dice.decades(-2, 6), 1)
    return dice.sometimes(0.4, weights, 1) * (np.arange(ROWS) < rows)


def hard_batch(case, rng, dtype):
    """Samples of 2 to ROWS rows, and the parameters that they were drawn from before spoiling."""
    dice = Dice(rng, dtype)
    fixed = {name: dice.rounded(a) for name, a in case.fixed(dice).items()}
    (x, parameters), (stranger, _) = (case.draw(dice, **fixed) for _ in range(2))
    x, start = np.array(x, float), np.hstack(parameters).astype(LONG)
    if case.squeezes:
        factor = dice.decades(-case.squeezes * dice.digits, -1).reshape(-1, *[1] * (x.ndim - 1))
        x = dice.sometimes(0.12, x[:, :1] + (x - x[:, :1]) * factor, x)
    x = dice.sometimes(0.04, x[:, rng.integers(0, 2, ROWS)], x)  # two values, or one
    x[:, 1:2] = dice.sometimes(0.15, stranger[:, :1], x[:, 1:2])  # an outlier
    given = Given(fixed, x=dice.rounded(x), weights=dice.rounded(_weights(dice)))
    # Rounding can take a row out of the support, which would make the sample bad and not hard.
    possible = np.isfinite(case.log_density(given.of(slice(None)), *start.T[..., None]))
    given["weights"] = given.weights * possible
    given.x[~possible] = given.x[np.arange(FITS), possible.argmax(1)][np.nonzero(~possible)[0]]
    return given, start
