"""`fit` and `summarize`, with standard errors and statuses. Tiny is 1 × 37 rows, many is
7,001 × 53, and large is 1 × 1,300,021. The vectors have 3 entries."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
from scipy import optimize, special, stats

import expfam_jax as ef
from benchmarks.fit import USERS_GAMMA
from benchmarks.sweep.cells import INTERFACES, Call, Interface, Peer, Sides, Size, samples

SHAPES = {"tiny": (1, 37), "many": (7_001, 53), "large": (1, 1_300_021)}
_LOOPED = 40  # fits


def draws(size: Size, law: Callable[..., np.ndarray]) -> np.ndarray:
    """`law(rng, a, shape)`, where `a` lies between 1 and 6 and differs from fit to fit."""
    rng, shape = np.random.default_rng(7), SHAPES[size]
    return law(rng, rng.uniform(1, 6, (shape[0], 1)), shape)


def gammas(size: Size) -> np.ndarray:
    return draws(size, lambda rng, a, shape: rng.gamma(a, 40 / a, shape))


def loop(name: str, one: Callable[[np.ndarray], Any], x: np.ndarray) -> Peer:
    return Peer(name, lambda: np.array([one(row) for row in x[:_LOOPED]]), min(1, _LOOPED / len(x)))


def _fit(family: ef.Family, name: str, **arguments: Any) -> tuple[Any, ...]:
    result = ef.fit(family, **arguments)
    return result.params[name] if name else result.eta[0], result.stderr, result.status


def _sides(
    family: ef.Family, name: str, x: np.ndarray, peers: list[Peer], rtol: float = 1e-6, **more: Any
) -> Sides:
    ours = {i: partial(_fit, family, name, **samples(x, i), **more) for i in INTERFACES}
    return Sides(ours, peers, rtol)


def _scipy_gamma(row: np.ndarray) -> float:
    return stats.gamma.fit(row, floc=0)[0]


def _gamma(size: Size) -> Sides:
    x = gammas(size)
    return _sides(ef.families.gamma(), "shape", x, [loop("SciPy", _scipy_gamma, x)])


def _own_gamma(size: Size) -> Sides:
    x = gammas(size)
    return _sides(USERS_GAMMA, "", x, [loop("SciPy", lambda row: _scipy_gamma(row) - 1, x)])


def _with_gaps(size: Size) -> Sides:
    x = gammas(size)
    x[:, ::11] = np.nan
    peer = loop("SciPy", lambda row: _scipy_gamma(row[~np.isnan(row)]), x)
    return _sides(ef.families.gamma(), "shape", x, [peer], nan_policy="omit")


def _normal(size: Size) -> Sides:
    x = draws(size, lambda rng, a, shape: rng.normal(100 * a, a, shape))
    peers = [Peer("NumPy", lambda: (x.var(1), x.mean(1)))]
    return _sides(ef.families.normal(), "variance", x, peers)


def _weighted(size: Size) -> Sides:
    x = gammas(size)
    weights = np.random.default_rng(8).integers(1, 5, x.shape)

    def ours(interface: Interface) -> Callable[[], Any]:
        given = samples(x, interface) | {"weights": samples(weights, interface)["x"]}
        return partial(_fit, ef.families.normal(), "variance", **given)

    def numpy() -> np.ndarray:
        return np.average((x - np.average(x, 1, weights, keepdims=True)) ** 2, 1, weights)

    return Sides({interface: ours(interface) for interface in INTERFACES}, [Peer("NumPy", numpy)])


def _poisson(size: Size) -> Sides:
    x = draws(size, lambda rng, a, shape: rng.poisson(3 * a, shape))

    def numpy() -> tuple[Any, ...]:
        rate = x.mean(1)
        return rate, rate * (np.log(rate) - 1) - special.gammaln(np.arange(1, 200))[x].mean(1)

    return _sides(ef.families.poisson(), "rate", x, [Peer("NumPy, with the likelihood", numpy)])


def _beta(size: Size) -> Sides:
    x = draws(size, lambda rng, a, shape: rng.beta(a, 7 - a, shape))
    peer = loop("SciPy", lambda row: stats.beta.fit(row, floc=0, fscale=1)[0], x)
    return _sides(ef.families.beta(), "a", x, [peer])


def _von_mises(size: Size) -> Sides:
    x = draws(size, lambda rng, a, shape: rng.vonmises(a - 3, a, shape))
    peer = loop("SciPy", lambda row: stats.vonmises.fit(row, fscale=1)[0], x)
    return _sides(ef.families.von_mises(), "concentration", x, [peer])


def _negative_binomial(size: Size) -> Sides:
    x = draws(size, lambda rng, a, shape: rng.negative_binomial(a, a / (a + 60), shape))

    def brent(row: np.ndarray) -> float:
        def score(r: float) -> float:
            return (special.psi(row + r) - special.psi(r)).mean() - np.log1p(row.mean() / r)

        return optimize.brentq(score, 0.1, 100, rtol=1e-8)

    return _sides(ef.families.negative_binomial(), "size", x, [loop("SciPy", brent, x)])


def _vectors(size: Size) -> Sides:
    x = draws(size, lambda rng, a, shape: rng.normal(a[..., None], 2, (*shape, 3)))
    long = samples(np.arange(x[..., 0].size).reshape(x.shape[:2]), "groups")
    given = {"NumPy": {"x": x}, "JAX": {"x": jnp.asarray(x)}}
    if len(x) == 1:
        given = {name: {"x": held["x"][0]} for name, held in given.items()}
        given |= {"pandas": {"x": pd.DataFrame(x[0])}, "Polars": {"x": pl.DataFrame(x[0])}}
    given["groups"] = long | {"x": x.reshape(-1, 3)[long["x"]]}

    def numpy() -> np.ndarray:
        centred = x - x.mean(1, keepdims=True)
        return centred.mT @ centred / x.shape[1]

    family = ef.families.multivariate_normal()
    ours = {name: partial(_fit, family, "covariance", **held) for name, held in given.items()}
    return Sides(ours, [Peer("NumPy", numpy)])


def _merged(size: Size) -> Sides:
    x, gamma = gammas(size), ef.families.gamma()
    halves = np.array_split(x, 2, axis=1)

    def ours(parts: list[dict[str, Any]]) -> Any:
        return _fit(gamma, "shape", x=sum(ef.summarize(gamma, **part) for part in parts))

    return Sides(
        {i: partial(ours, [samples(half.copy(), i) for half in halves]) for i in INTERFACES},
        [loop("SciPy, on all rows", _scipy_gamma, x)],
    )


CALLS = [
    Call("fit(gamma)", _gamma),
    Call("fit(a user's gamma)", _own_gamma),
    Call("fit(gamma, nan_policy='omit')", _with_gaps),
    Call("fit(normal)", _normal),
    Call("fit(normal, weights=)", _weighted),
    Call("fit(poisson)", _poisson),
    Call("fit(beta)", _beta),
    Call("fit(von_mises)", _von_mises),
    Call("fit(negative_binomial)", _negative_binomial),
    Call("fit(multivariate_normal)", _vectors),
    Call("fit(summarize + summarize)", _merged),
]
