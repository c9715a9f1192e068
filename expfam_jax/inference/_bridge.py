"""The total of a density over vectors, estimated from its own draws by bridge sampling."""

import math
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from expfam_jax.core.support import Points, Sphere, Support
from expfam_jax.numerics.linalg import independent_rows

_Rows = Float[np.ndarray, "n *event"]
_Logs = Float[np.ndarray, " n"]


def _uniform(
    x: _Rows, support: Sphere | Points, rng: np.random.Generator
) -> tuple[_Rows, _Logs, _Logs]:
    size = x[0].size
    if isinstance(support, Points):
        other, log_area = rng.choice(support.values, x.shape), size * math.log(len(support.values))
    else:
        other = rng.normal(size=x.shape)
        other /= np.linalg.norm(other, axis=1, keepdims=True)
        log_area = math.log(2) + size / 2 * math.log(math.pi) - math.lgamma(size / 2)
    return other, np.full(len(x), -log_area), np.full(len(x), -log_area)


def _normal(x: _Rows, rng: np.random.Generator) -> tuple[_Rows, _Logs, _Logs]:
    """A normal over the entries that vary freely; a sum or a symmetry then fixes the others."""
    flat = x.reshape(len(x), -1)
    centre, whole = np.median(flat, 0), (flat == flat.round()).all(0)
    free = np.asarray(independent_rows(jnp.atleast_2d(np.cov(flat.T)), 1e-9))
    rest = np.linalg.lstsq((flat - flat[0])[:, free], flat - flat[0])[0]
    # A count stands for the unit interval about it.
    z = (flat + whole * rng.uniform(-0.5, 0.5, flat.shape) - centre)[:, free]
    tame = np.clip(z, *np.quantile(z, [0.02, 0.98], axis=0))
    root = np.linalg.cholesky(np.atleast_2d(np.cov(tame.T)))
    white = rng.normal(size=z.shape)
    drawn = white @ root.T + centre[free]
    drawn = np.where(whole[free], drawn.round(), drawn)
    other = flat[0] + (drawn - flat[0, free]) @ rest
    other = np.where(whole, other.round(), other).reshape(x.shape)
    constant = np.log(np.diagonal(root)).sum() + len(root) / 2 * math.log(2 * math.pi)
    at_x, at_other = (-(u**2).sum(1) / 2 - constant for u in (np.linalg.solve(root, z.T).T, white))
    return other, at_x, at_other


def log_total(
    log_density: Callable[[_Rows], _Logs], x: _Rows, support: Support, rng: np.random.Generator
) -> tuple[float, float]:
    """The logarithm of the total, given draws `x` from the density, and its standard error."""
    uniform = isinstance(support, Sphere | Points)
    other, at_x, at_other = _uniform(x, support, rng) if uniform else _normal(x, rng)  # type: ignore[arg-type]
    ratios = at_x - log_density(x), np.nan_to_num(log_density(other) - at_other, nan=-np.inf)
    log = 0.0
    for _ in range(30):
        below, above = (
            np.exp(-np.logaddexp(0, s * log - r)) for s, r in zip((-1, 1), ratios, strict=True)
        )
        log += float(np.log(above.mean() / below.mean()))
    return log, math.sqrt(sum(side.var() / side.mean() ** 2 / len(x) for side in (below, above)))
