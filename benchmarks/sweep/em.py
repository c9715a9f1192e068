"""Latent models of 173 rows (tiny), 230 such fits of 141 rows (many), and one of 70,003 rows
(large). Both sides have their defaults. For a mixture or a chain that is 16 restarts to 1e-5
standard errors on our side, and one run to a loose stop on the peer's. Only the fits of censored
and missing data must therefore agree. The peers' methods are given our parameters, and nothing is
kept from an earlier call. hmmlearn gets its faster implementation, `scaling`. Groups and standard
errors compile for seconds, so only the chain has them."""

import copy
import functools
import logging
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
from hmmlearn.hmm import GaussianHMM
from scipy import stats
from sklearn.mixture import GaussianMixture

import expfam_jax as ef
from benchmarks.sweep.cells import Call, Interface, Peer, Sides, Size

F, L = ef.families, ef.latent
_SHAPES = {"tiny": (1, 173), "many": (230, 141), "large": (1, 70_003)}
_LOOPED = 8  # the fits that a peer's loop is timed on
_ERRORS = {("hmm", "tiny"), ("hmm", "large")}  # the rows that time standard errors
_LIMIT = 1.0  # of censoring

logging.getLogger("hmmlearn").setLevel(logging.ERROR)


def _clusters(rng: np.random.Generator, shape: tuple[int, int]) -> np.ndarray:
    member = rng.choice(3, shape, p=[0.5, 0.3, 0.2])
    noise = rng.normal(size=(*shape, 2)) @ [[1, 0.4], [0, 0.9]]
    return np.array([[0, 0], [4, 0], [1, 4]])[member] + noise * (1 - 0.2 * member[..., None])


def _chains(rng: np.random.Generator, shape: tuple[int, int]) -> np.ndarray:
    states = (rng.random(shape) < 0.12).cumsum(1) % 2
    return rng.normal(3.0 * states, 1 + 0.4 * states)


def _censored(rng: np.random.Generator, shape: tuple[int, int]) -> np.ndarray:
    x = rng.normal(0.3, 1.4, shape)
    return np.stack([np.minimum(x, _LIMIT), np.where(x > _LIMIT, np.inf, x)], -1)


def _with_gaps(rng: np.random.Generator, shape: tuple[int, int]) -> np.ndarray:
    x = rng.normal(3, 1, (*shape, 4)) + rng.normal(size=(*shape, 1))
    return np.where((rng.random(x.shape) < 0.2) & (np.arange(4) > 0), np.nan, x)


def _by_patterns(x: np.ndarray) -> np.ndarray:
    """The textbook's EM for a normal with gaps, with one regression for each pattern of them."""
    gaps, mean, covariance = np.isnan(x), np.nanmean(x, 0), np.diag(np.nanvar(x, 0))
    codes = gaps @ 2 ** np.arange(x.shape[1])
    parts = [x[codes == code] for code in np.unique(codes)]
    while True:
        sums, squares = np.zeros_like(mean), np.zeros_like(covariance)
        for part in parts:
            seen = ~np.isnan(part[0])
            slopes = np.linalg.solve(covariance[seen][:, seen], covariance[seen])
            filled = (part[:, seen] - mean[seen]) @ slopes
            sums += filled.sum(0)
            squares += filled.T @ filled + len(part) * (covariance - covariance[:, seen] @ slopes)
        move, old = sums / len(x), covariance
        mean, covariance = mean + move, squares / len(x) - np.outer(move, move)
        if np.abs(covariance - old).max() < 1e-6:
            return mean


def _scikit_learn() -> Any:
    return GaussianMixture(3, random_state=0)


def _hmmlearn() -> Any:
    return GaussianHMM(2, random_state=0, implementation="scaling")


def _scipy(x: np.ndarray) -> float:
    return stats.norm.fit(stats.CensoredData.right_censored(x[:, 0], np.isinf(x[:, 1])))[0]


class _Model(NamedTuple):
    model: Any
    draw: Callable[[np.random.Generator, tuple[int, int]], np.ndarray]
    peer: str
    means: Callable[[np.ndarray], Any]  # the peer's


_MODELS = {
    "mixture": _Model(
        L.mixture(F.multivariate_normal(), 3),
        _clusters,
        "scikit-learn",
        lambda x: _scikit_learn().fit(x).means_,
    ),
    "hmm": _Model(
        L.hmm(F.normal(), 2), _chains, "hmmlearn", lambda x: _hmmlearn().fit(x[:, None]).means_
    ),
    "censored": _Model(L.censored(F.normal()), _censored, "SciPy", _scipy),
    "missing": _Model(L.missing_normal(), _with_gaps, "NumPy", _by_patterns),
}


@functools.cache
def _sample(name: str, size: Size) -> np.ndarray:
    return _MODELS[name].draw(np.random.default_rng(7), _SHAPES[size])


def _arguments(name: str, size: Size) -> dict[Interface, dict[str, Any]]:
    """One fit is unbatched. A batch has no frame, and its groups are interleaved."""
    x, model = _sample(name, size), _MODELS[name].model

    def held(x: np.ndarray, holder: Callable[[np.ndarray], Any]) -> dict[str, Any]:
        ends = model.takes_intervals
        return {"x": ef.Interval(holder(x[..., 0]), holder(x[..., 1])) if ends else holder(x)}

    holders: dict[Interface, Any] = {"NumPy": np.asarray, "JAX": jnp.asarray}
    if len(x) == 1:
        holders["pandas"] = lambda a: pd.Series(a) if a.ndim == 1 else pd.DataFrame(a)
        holders["Polars"] = lambda a: pl.Series(a) if a.ndim == 1 else pl.DataFrame(a)
        return {interface: held(x[0], holder) for interface, holder in holders.items()}
    found = {interface: held(x, holder) for interface, holder in holders.items()}
    if name != "hmm":
        return found
    rows = held(x.swapaxes(0, 1).reshape(-1, *x.shape[2:]), np.asarray)
    return found | {"groups": rows | {"groups": np.tile(np.arange(len(x)), x.shape[1])}}


def _loop(name: str, call: Callable[[int], Any], size: Size) -> Peer:
    count = min(fits := _SHAPES[size][0], _LOOPED)
    return Peer(name, lambda: np.array([call(index) for index in range(count)]), count / fits)


def _fit(name: str, size: Size) -> Sides:
    (model, _, peer, means), x = _MODELS[name], _sample(name, size)

    def ours(arguments: dict[str, Any]) -> tuple:
        result = ef.em(model, **arguments, progress=False)
        return result.params["mean"], result.status

    sides = {k: functools.partial(ours, given) for k, given in _arguments(name, size).items()}
    rtol = 1e-3 if model.k == 1 else None
    return Sides(sides, [_loop(peer, lambda index: means(x[index]), size)], rtol)


def _holding(name: str, params: dict[str, np.ndarray]) -> Any:
    """The peer's model, with these parameters."""
    if name == "hmm":
        model = _hmmlearn()
        model.startprob_, model.transmat_ = params["initial"], params["transition"]
        model.means_, model.covars_ = params["mean"][:, None], params["variance"][:, None]
        model.n_features = 1
        return model
    model = _scikit_learn()
    model.weights_, model.means_ = params["weights"], params["mean"]
    model.covariances_ = params["covariance"]
    model.precisions_cholesky_ = np.linalg.inv(np.linalg.cholesky(model.covariances_)).mT
    return model


@functools.cache
def _fitted(name: str, size: Size) -> tuple[dict[Interface, Any], list[Any]]:
    ours = {
        interface: (ef.em(_MODELS[name].model, **arguments, progress=False), arguments)
        for interface, arguments in _arguments(name, size).items()
    }
    first = ours["NumPy"][0]
    each = [first[index] for index in range(_LOOPED)] if size == "many" else [first]
    return ours, [_holding(name, result.params) for result in each]


# Ours takes a result and the arguments for new rows; the peer's its model and the rows.
_METHODS: dict[str, tuple[Any, Any]] = {
    "predict": (lambda r, new: r.predict(**new), lambda m, x: m.predict(x)),
    "posterior": (lambda r, new: r.posterior(**new), lambda m, x: m.predict_proba(x)),
    "log_prob": (lambda r, new: r.log_prob(**new), lambda m, x: m.score(x)),
    "sample": (lambda r, _: r.sample(0, 1009), lambda m, _: m.sample(1009)[0]),
    "stderr": (lambda r, _: r.stderr["mean"], None),
}


def _method(model: str, name: str, size: Size) -> Sides | None:
    if name == "sample" and size != "tiny" or name == "stderr" and (model, size) not in _ERRORS:
        return None
    (ours, theirs), (results, others) = _METHODS[name], _fitted(model, size)
    x = _sample(model, size).reshape(*_SHAPES[size], -1)
    sides = {
        interface: lambda result=result, new=new: ours(copy.copy(result), new)
        for interface, (result, new) in results.items()
        if interface != "groups" or name == "predict"  # for which each method compiles again
    }
    peer = _loop(_MODELS[model].peer, lambda index: theirs(others[index], x[index]), size)
    agree = name == "predict" and size != "many"  # where the groups' rows are in another order
    return Sides(sides, [peer] if theirs else [], 1e-6 if agree else None)


CALLS = [
    *(Call(f"em, {name}", functools.partial(_fit, name)) for name in _MODELS),
    *(
        Call(f"EMResult.{name}, {model}", functools.partial(_method, model, name))
        for model in ("mixture", "hmm")
        for name in _METHODS
    ),
]
