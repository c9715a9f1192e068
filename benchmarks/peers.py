"""Other ways to fit each family. Each gives the log-density of a sample's first row at its fit."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from scipy import optimize, special, stats
from scipy.optimize import elementwise


class Peer(NamedTuple):
    name: str
    # The samples to a call that fits them, and a function from its answer to the log-densities.
    prepare: Callable[[np.ndarray], tuple[Callable[[], Any], Callable[[Any], np.ndarray]]]
    fits: int | None = None  # a loop is timed on so many, and its time is scaled up
    needs: str = "scipy"
    atol: float = 1e-6


def efax(
    name: str, encode: Callable = lambda x: x, jacobian: Callable | None = None, **fixed: Any
) -> Peer:
    def prepare(x: np.ndarray) -> tuple[Callable, Callable]:
        import efax

        given = jnp.asarray(x)

        @jax.jit
        def fit(x: jax.Array) -> Any:
            numbers = {key: jnp.full(x.shape[:2], value) for key, value in fixed.items()}
            statistics = getattr(efax, name).sufficient_statistics(encode(x), **numbers)
            return jax.tree.map(lambda t: t.mean(1), statistics).to_nat()

        def score(natural: Any) -> np.ndarray:
            return natural.log_pdf(encode(given[:, 0])) + (jacobian(x[:, 0]) if jacobian else 0)

        return lambda: fit(given), score

    return Peer("efax", prepare, needs="efax")


def loop(name: str, fit: Callable, log_density: Callable, fits: int, atol: float = 1e-3) -> Peer:
    def prepare(x: np.ndarray) -> tuple[Callable, Callable]:
        def score(found: list) -> np.ndarray:
            return np.array(
                [log_density(rows[0], *np.ravel(p)) for rows, p in zip(x, found, strict=True)]
            )

        return lambda: [fit(rows) for rows in x], score

    return Peer(name, prepare, fits, atol=atol)


def scipy_fit(distribution: Any, fits: int = 100, **fixed: float) -> Peer:
    return loop(
        "SciPy fit", lambda x: distribution.fit(x, **fixed), distribution.logpdf, fits, 1e-2
    )


def minimize(
    statistic: Callable, log_partition: Callable, start: list[float], fits: int = 50
) -> Peer:
    """BFGS on the likelihood, with the data reduced to their statistic first."""

    def fit(x: np.ndarray) -> np.ndarray:
        t = statistic(x).mean(-1)
        with np.errstate(all="ignore"):
            return optimize.minimize(
                lambda eta: np.nan_to_num(log_partition(eta), nan=1e9) - eta @ t, start
            ).x

    def log_density(x: np.ndarray, *eta: float) -> float:
        return statistic(x[None])[:, 0] @ eta - log_partition(np.array(eta))

    return loop("SciPy minimize", fit, log_density, fits, 1e-2)


def vectorised(statistic: Callable, log_partition: Callable, bracket: tuple[float, ...]) -> Peer:
    """SciPy's minimiser for a whole array of problems in one unknown."""

    def prepare(x: np.ndarray) -> tuple[Callable, Callable]:
        def fit() -> np.ndarray:
            t = statistic(x).mean(1)
            return elementwise.find_minimum(
                lambda e, t: log_partition(e) - e * t, bracket, args=(t,)
            ).x

        return fit, lambda eta: eta * statistic(x[:, 0]) - log_partition(eta)

    return Peer("SciPy find_minimum", prepare, atol=1e-5)


def _size_by_brentq(x: np.ndarray) -> tuple[float, float]:
    mean = x.mean()

    def score(size: float) -> float:
        return special.digamma(x + size).mean() - special.digamma(size) - np.log1p(mean / size)

    size = optimize.brentq(score, 0.01, 1e4)
    return size, size / (size + mean)


def _truncated_normal(x: np.ndarray) -> tuple[float, ...]:
    """Written on `ndtr`, which is several times faster than going through `truncnorm`."""

    def loss(point: np.ndarray) -> float:
        mean, sd = point[0], np.exp(point[1])
        mass = special.ndtr((1 - mean) / sd) - special.ndtr(-mean / sd)
        return np.mean((x - mean) ** 2) / (2 * sd**2) + np.log(sd * mass)

    with np.errstate(all="ignore"):
        mean, log_sd = optimize.minimize(loss, [x.mean(), np.log(x.std())]).x
    return -mean / np.exp(log_sd), (1 - mean) / np.exp(log_sd), mean, np.exp(log_sd)


def _spin_statistic(x: np.ndarray) -> np.ndarray:
    first, second = np.triu_indices(x.shape[1], 1)
    return np.concatenate([x, x[:, first] * x[:, second]], axis=1).T


def _log_bessel_total(eta: np.ndarray) -> float:
    p, a, b = eta + [1, 0, 0]
    return np.log(2 * special.kv(p, 2 * np.sqrt(a * b))) + p / 2 * np.log(b / a)


def _count_statistic(x: np.ndarray) -> np.ndarray:
    return np.stack([x, special.gammaln(x + 1)])


def _log_sum(logs: np.ndarray) -> float:
    return np.logaddexp.reduce(logs)


_COUNTS = _count_statistic(np.arange(100))
_STATES = _spin_statistic(2.0 * np.array(list(np.ndindex(2, 2, 2, 2))) - 1)

NEGATIVE_BINOMIAL = loop("SciPy brentq", _size_by_brentq, stats.nbinom.logpmf, 200, 1e-6)
TRUNCATED_NORMAL = loop("SciPy minimize", _truncated_normal, stats.truncnorm.logpdf, 100, 1e-2)
CONWAY_MAXWELL_POISSON = minimize(_count_statistic, lambda eta: _log_sum(eta @ _COUNTS), [1, -1])
ISING = minimize(_spin_statistic, lambda eta: _log_sum(eta @ _STATES), [0] * 10)
GENERALIZED_INVERSE_GAUSSIAN = minimize(
    lambda x: np.stack([np.log(x), x, 1 / x]), _log_bessel_total, [-1, -0.3, -0.3]
)
