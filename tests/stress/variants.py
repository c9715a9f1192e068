"""One sample in several guises, laid side by side so that they are fitted as one batch."""

from typing import NamedTuple

import numpy as np

import expfam_jax as ef
from tests.families.registry import REGISTRY

F = ef.families

DISTINCT, WIDTH = 100, 256
# The lanes of a batch. The last is another sample, so that a mix-up between fits would show.
REPEATED, SHUFFLED, WEIGHTED, SPLIT, SMALL, LARGE, OTHER = range(7)

# The power of the unit in each parameter, for the families that are closed under a change of it.
_NORMAL = {"mean": 1, "variance": 2}
POWERS = {
    **dict.fromkeys(["normal", "truncated_normal", "diagonal_normal", "isotropic_normal"], _NORMAL),
    **{
        name: {"scale": 1}
        for name in ("half_normal", "rayleigh", "maxwell", "levy", "weibull", "laplace")
    },
    **dict.fromkeys(["inverse_gamma", "wishart", "inverse_wishart"], {"scale": 1}),
    **dict.fromkeys(["exponential", "gamma"], {"rate": -1}),
    **dict.fromkeys(["normal_known_variance", "tweedie"], {"mean": 1}),
    "log_normal": {},
    "pareto": {},
    "nakagami": {"spread": 2},
    "inverse_gaussian": {"mean": 1, "shape": 1},
    "generalized_inverse_gaussian": {"a": -1, "b": 1},
    "complex_normal": {"mean_real": 1, "mean_imag": 1, "variance": 2},
    "multivariate_normal": {"mean": 1, "covariance": 2},
}
_FIXED_IN_UNITS = {
    "normal_known_variance": lambda unit: F.normal(variance=4 * unit**2),
    "pareto": lambda unit: F.pareto(1.5 * unit),
    "laplace": lambda unit: F.laplace(-2 * unit),
    "tweedie": lambda unit: F.tweedie(1.4, 0.8 * unit**0.6),
    "truncated_normal": lambda unit: ef.truncated(F.normal(), unit, 4.5 * unit),
}


def times(factor, array):
    """Each lane of the array by its own factor."""
    return (np.asarray(array, float).T * factor).T


class Variants(NamedTuple):
    name: str
    row: np.ndarray  # (lanes, WIDTH): which of 2 · DISTINCT drawn rows is at each place
    weights: np.ndarray
    unit: np.ndarray  # (lanes,)

    @classmethod
    def of(cls, name, rng, extreme):
        """`extreme` is the largest unit, where the family has units."""
        counts = rng.integers(0, 4, DISTINCT)
        each, share = np.arange(DISTINCT), rng.integers(1, 8, DISTINCT) / 8
        repeated = np.repeat(each, counts)
        lanes = [(repeated, np.ones(len(repeated)))] * 2 + [(each, counts)]
        lanes += [(np.tile(each, 2), np.r_[counts * share, counts * (1 - share)])]
        lanes += [(each, counts)] * 2 + [(each + DISTINCT, counts)]
        row, weights = (
            np.stack([np.pad(part, (0, WIDTH - len(part))) for part in parts])
            for parts in zip(*lanes, strict=True)
        )
        order = rng.permutation(WIDTH)
        row[SHUFFLED], weights[SHUFFLED] = row[SHUFFLED, order], weights[SHUFFLED, order]
        unit = np.ones(len(row))
        if name in POWERS:
            unit[[SMALL, LARGE]] = 1 / extreme, extreme
        return cls(name, row, weights, unit)

    def family(self, lanes=slice(None)):
        if self.name in _FIXED_IN_UNITS:
            return _FIXED_IN_UNITS[self.name](self.unit[lanes])
        return REGISTRY[self.name].family if self.name in REGISTRY else F.negative_binomial()

    def lay_out(self, drawn, unit=None):
        """The drawn rows in each lane's order and unit. Those of no weight are NaN."""
        x = times(self.unit if unit is None else unit, drawn[self.row])
        x[self.weights == 0] = np.nan
        return x

    def convert(self, params, sign, moves=True):
        """Named parameters into each lane's unit, or with a `sign` of −1 out of it."""
        powers = POWERS.get(self.name, {})
        found = {k: times(self.unit ** (sign * powers.get(k, 0)), v) for k, v in params.items()}
        if self.name == "log_normal" and moves:
            found["mean"] = (found["mean"].T + sign * np.log(self.unit)).T
        return found

    def log_jacobian(self, drawn):
        """What each lane's unit takes from its log-likelihood."""
        shape = drawn.shape[1:]
        free = shape[0] * (shape[0] + 1) // 2 if len(shape) == 2 else np.prod(shape)
        has_density = drawn[self.row] > 0 if self.name == "tweedie" else 1
        return free * (self.weights * has_density).sum(1) * np.log(self.unit)
