from collections.abc import Callable
from typing import NamedTuple

import numpy as np

import expfam_jax as ef


class Entry(NamedTuple):
    make: Callable[[], ef.Family]
    params: dict
    scipy: Callable  # named parameters -> a frozen distribution
    outside: object  # an observation outside the support
    degenerate: object = None  # an observation that, repeated, has no estimate
    in_depth: bool = False  # whether it gets the slower tests without --every-family

    @property
    def family(self):
        return self.make()

    def draw(self, rng, size):
        return np.asarray(self.scipy(**self.params).rvs(size=size, random_state=rng), float)

    def log_density(self, x, params=None):
        frozen = self.scipy(**(params or self.params))
        if self.family.name == "dirichlet":
            return frozen.logpdf(x.T)
        return frozen.logpmf(x) if hasattr(frozen, "logpmf") else frozen.logpdf(x)
