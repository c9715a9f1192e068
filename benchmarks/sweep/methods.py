"""The methods of a gamma family and of its fit, at the sizes of `fit`. A method of η alone gets one
η, 7,001 or 1,300,021; `quantile` and `natural_from_mean` get a tenth of the large size."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
from scipy import optimize, special, stats

import expfam_jax as ef
from benchmarks.sweep.cells import INTERFACES, Call, Peer, Sides, Size, samples
from benchmarks.sweep.fit import SHAPES, gammas

GAMMA = ef.families.gamma()
_HOLDERS = {"NumPy": np.asarray, "JAX": jnp.asarray, "pandas": pd.Series, "Polars": pl.Series}


def _parameters(count: int) -> tuple[np.ndarray, np.ndarray]:
    rng = np.random.default_rng(9)
    return rng.uniform(1, 6, count), rng.uniform(0.02, 0.2, count)


def _of_eta(ours: Callable[..., Any], peer: Callable[..., Any], size: Size, part: int = 1) -> Sides:
    """`ours(eta)` beside `peer(shape, rate)`."""
    a, b = _parameters({"tiny": 1, "many": SHAPES["many"][0]}.get(size, SHAPES[size][1] // part))
    return Sides(
        {name: partial(ours, (hold(a - 1), hold(-b))) for name, hold in _HOLDERS.items()},
        [Peer("SciPy", partial(peer, a, b))],
    )


def _of_rows(
    ours: Callable[..., Any], peer: Callable[..., Any], size: Size, levels: bool = False
) -> Sides:
    """`ours(eta, x)` beside `peer(shape, rate, x)`."""
    x = gammas(size)
    if levels:
        x = np.random.default_rng(9).random(x.shape)[:, : 130_003 if size == "large" else None]
    a, b = (p[:, None] if len(x) > 1 else p[0] for p in _parameters(len(x)))
    holders = _HOLDERS if len(x) == 1 else {name: _HOLDERS[name] for name in ("NumPy", "JAX")}
    x = x.squeeze()
    return Sides(
        {name: partial(ours, (a - 1, -b), hold(x)) for name, hold in holders.items()},
        [Peer("SciPy", partial(peer, a, b, x))],
    )


def _sample(size: Size) -> Sides:
    (fits, rows), rng = SHAPES[size], np.random.default_rng(9)
    a, b = _parameters(fits)
    keys = {"NumPy": 0, "JAX": jax.random.key(0)}
    return Sides(
        {name: partial(GAMMA.sample, key, (a - 1, -b), rows) for name, key in keys.items()},
        [Peer("NumPy", partial(rng.gamma, a[:, None], 1 / b[:, None], (fits, rows)))],
        rtol=None,
    )


def _fisher(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return np.stack([special.polygamma(1, a), 1 / b, 1 / b, a / b**2], -1)


def _entropy(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """`scipy.stats` loops in Python for it."""
    return a - np.log(b) + special.gammaln(a) + (1 - a) * special.psi(a)


def _kl(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """To the unit exponential."""
    return (a - 1) * special.psi(a) - special.gammaln(a) + np.log(b) + a * (1 - b) / b


def _shape_from_mean(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    gap = np.log(a) - special.psi(a)
    return -1 + optimize.newton(
        lambda s: np.log(s) - special.psi(s) - gap,
        (3 - gap + np.sqrt((gap - 3) ** 2 + 24 * gap)) / (12 * gap),
        lambda s: 1 / s - special.polygamma(1, s),
    )


def _of_result(
    ours: Callable[..., Any], peer: Callable[..., Any], name: str, size: Size, rows: bool = False
) -> Sides | None:
    """`ours(result, **rows)` beside `peer(shape, rate, x)`."""
    if size == "large" and not rows:
        return None
    x = gammas(size)
    given = {interface: samples(x, interface) for interface in INTERFACES}
    results = {interface: ef.fit(GAMMA, **held) for interface, held in given.items()}
    a, b = map(np.atleast_1d, results["NumPy"].params.values())

    def call(result: ef.FitResult, held: dict[str, Any]) -> Any:
        return ours(jax.tree.map(lambda leaf: leaf, result), **held)  # a copy has nothing cached

    return Sides(
        {i: partial(call, results[i], given[i] if rows else {}) for i in INTERFACES},
        [Peer(name, partial(peer, a, b, x))],
    )


def _shape_error(a: np.ndarray, b: np.ndarray, x: np.ndarray) -> np.ndarray:
    information = x.shape[1] * _fisher(a, b).reshape(-1, 2, 2)
    return np.sqrt(np.linalg.inv(information)[:, 0, 0])


def _interval(a: np.ndarray, b: np.ndarray, x: np.ndarray) -> np.ndarray:
    reach = np.outer(_shape_error(a, b, x) / a, special.ndtri([0.025, 0.975]))
    return a[:, None] * np.exp(reach)


def _frame(a: np.ndarray, b: np.ndarray, x: np.ndarray) -> pd.Series:
    return pd.DataFrame({"shape": a, "rate": b, "stderr": _shape_error(a, b, x)})["stderr"]


def _total_log_prob(result: ef.FitResult, **rows: Any) -> tuple[Any, Any]:
    """The interfaces order the rows differently, so only the likelihood is compared."""
    return result.log_likelihood, result.log_prob(**rows)


def _density(a: Any, b: Any, x: np.ndarray) -> np.ndarray:
    return stats.gamma.logpdf(x, a, scale=1 / b)


def _mean_of_x(eta: Any) -> Any:
    return (eta[0] + 1) / -eta[1]


_OF_ETA = {
    "mean": (GAMMA.mean, lambda a, b: (special.psi(a) - np.log(b), a / b)),
    "fisher": (GAMMA.fisher, _fisher),
    "entropy": (GAMMA.entropy, _entropy),
    "kl": (lambda eta: GAMMA.kl(eta, (0.0, -1.0)), _kl),
    "params": (lambda eta: tuple(GAMMA.params(eta).values()), lambda a, b: (a - 1 + 1, -b)),
}
_OF_ROWS = {
    "log_prob": (GAMMA.log_prob, _density),
    "score": (GAMMA.score, lambda a, b, x: (np.log(b * x) - special.psi(a), x - a / b)),
    "cdf": (GAMMA.cdf, lambda a, b, x: special.gammainc(a, b * x)),
    "log_sf": (GAMMA.log_sf, lambda a, b, x: stats.gamma.logsf(x, a, scale=1 / b)),
}
_OF_RESULT = {
    "stderr": (lambda r: r.stderr["shape"], _shape_error, "NumPy"),
    "confint": (lambda r: r.confint()["shape"], _interval, "NumPy"),
    "estimate": (
        lambda r: r.estimate(_mean_of_x).stderr,
        lambda a, b, x: np.sqrt(a / x.shape[1]) / b,
        "NumPy, by a formula",
    ),
    "to_frame": (lambda r: r.to_frame()["shape_stderr"], _frame, "pandas"),
}
CALLS = [
    *(Call(f"family.{name}", partial(_of_eta, *sides)) for name, sides in _OF_ETA.items()),
    Call(
        "family.natural_from_mean",
        partial(
            _of_eta, lambda eta: GAMMA.natural_from_mean(GAMMA.mean(eta)), _shape_from_mean, part=10
        ),
    ),
    *(Call(f"family.{name}", partial(_of_rows, *sides)) for name, sides in _OF_ROWS.items()),
    Call(
        "family.quantile",
        partial(
            _of_rows, GAMMA.quantile, lambda a, b, q: special.gammaincinv(a, q) / b, levels=True
        ),
    ),
    Call("family.sample", _sample),
    *(Call(f"result.{name}", partial(_of_result, *sides)) for name, sides in _OF_RESULT.items()),
    Call(
        "result.log_prob",
        partial(
            _of_result,
            _total_log_prob,
            lambda a, b, x: _density(a[:, None], b[:, None], x).sum(1),
            "SciPy",
            rows=True,
        ),
    ),
]
