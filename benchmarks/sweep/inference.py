"""Tiny is one sample of 37 rows, many is 1,903 of 53 (61 where they are resampled 199 times or
integrated over), and large is one of 200,003 (20,011). A call that takes a result is timed with its
fit, on both sides. A regression has 4 columns. "NumPy" is the few vectorised lines that one would
write for that family alone, with no statuses and, for a posterior, a fixed grid.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
import statsmodels.api as sm
from scipy import optimize, special, stats
from statsmodels.stats.multitest import multipletests

import expfam_jax as ef
from benchmarks.sweep.cells import INTERFACES, Call, Peer, Sides, Size, samples
from expfam_jax import inference

F = ef.families
GAMMA, POISSON, NORMAL = F.gamma(), F.poisson(), F.normal()
POSITIVE = ef.truncated(POISSON, low=1)
SHAPES = {"tiny": (1, 37), "many": (1903, 53), "large": (1, 200_003)}
COSTLY = {"tiny": (1, 37), "many": (61, 53), "large": (1, 20_011)}
RESAMPLES, LOOPED, ENDS = 199, 4, np.array([0.025, 0.975])
PRIOR = ef.Prior((0.4, 2.1), 3.0)
ARRAYS = INTERFACES[:2]
rng = np.random.default_rng(0)

DRAWS: dict[str, Callable[..., np.ndarray]] = {
    "gamma": lambda rng, shape: rng.gamma(2.3, 0.9, shape),
    "counts": lambda rng, shape: 1.0 + rng.poisson(1.7, shape),
    "claims": lambda rng, shape: rng.gamma(rng.poisson(2.3, shape), 0.6),
}


def on_samples(
    name: str,
    ours: Callable[..., Any],
    peer: tuple[str, Callable[[np.ndarray], Any]] | None = None,
    *,
    data: str = "gamma",
    shapes: dict[str, tuple[int, int]] = SHAPES,
    interfaces: tuple[Any, ...] = INTERFACES,
    rtol: float | None = 1e-6,
) -> Call:
    """`ours(x=, groups=)`. A peer gets (fits, rows), or one sample at a time if it is a loop."""

    def prepare(size: Size) -> Sides | None:
        if size not in shapes:
            return None
        x, peers = DRAWS[data](np.random.default_rng(7), shapes[size]), []
        if peer and peer[0].endswith("loop"):
            part = x[:LOOPED]
            peers = [Peer(peer[0], lambda: np.array([*map(peer[1], part)]), len(part) / len(x))]
        elif peer:
            peers = [Peer(peer[0], lambda: peer[1](x))]
        return Sides({k: functools.partial(ours, **samples(x, k)) for k in interfaces}, peers, rtol)

    return Call(name, prepare)


def on_numbers(name: str, ours: Callable, peer: tuple[str, Callable], **counts: int) -> Call:
    """Of a vector of numbers in (0, 1)."""

    def prepare(size: Size) -> Sides | None:
        if size not in counts:
            return None
        u = np.random.default_rng(7).random(counts[size])
        given = zip(ARRAYS, (u, jnp.asarray(u)), strict=True)
        sides = {interface: functools.partial(ours, a) for interface, a in given}
        return Sides(sides, [Peer(peer[0], lambda: peer[1](u))])

    return Call(name, prepare)


def gamma_fit(x: np.ndarray) -> tuple[np.ndarray, ...]:
    """The shape, the mean, and the log of the mean less the mean of the logs."""
    mean = x.mean(-1)
    gap = np.log(mean) - np.log(x).mean(-1)
    shape = (3 - gap + np.sqrt((gap - 3) ** 2 + 24 * gap)) / (12 * gap)
    for _ in range(3):
        slope = 1 / shape - special.zeta(2, shape)
        shape = shape - (np.log(shape) - special.digamma(shape) - gap) / slope
    return shape, mean, gap


def gamma_profile(shape: Any, gap: Any) -> Any:
    """The log-likelihood of a row at this shape, less a constant."""
    return shape * (np.log(shape) - 1 - gap) - special.gammaln(shape)


def gamma_test(kind: str, x: np.ndarray) -> np.ndarray:
    (shape, _, gap), null = gamma_fit(x), 2.3
    if kind == "lr":
        per_row = 2 * (gamma_profile(shape, gap) - gamma_profile(null, gap))
    elif kind == "wald":
        per_row = (shape - null) ** 2 * (special.zeta(2, shape) - 1 / shape)
    else:
        score = np.log(null) - special.digamma(null) - gap
        per_row = score**2 / (special.zeta(2, null) - 1 / null)
    return special.chdtrc(1, x.shape[1] * per_row)


def shape_interval(x: np.ndarray) -> list[float]:
    shape, _, gap = gamma_fit(x)
    cutoff = gamma_profile(shape, gap) - special.chdtri(1, 0.05) / 2 / len(x)
    return [
        optimize.brentq(lambda a: gamma_profile(a, gap) - cutoff, shape, shape * factor)
        for factor in (0.01, 100)
    ]


def best_aic(x: np.ndarray) -> np.ndarray:
    (shape, mean, gap), n = gamma_fit(x), x.shape[1]
    gamma = gamma_profile(shape, gap) - np.log(mean) + gap
    return 4 - 2 * n * np.maximum(gamma, -np.log(2 * np.pi * np.e * x.var(1)) / 2)


def resampled_shapes(x: np.ndarray) -> np.ndarray:
    shapes = gamma_fit(rng.gamma(gamma_fit(x)[0][:, None], size=(RESAMPLES, *x.shape)))[0]
    return np.quantile(shapes, ENDS, axis=0).T


def positive_rate(mean: np.ndarray) -> np.ndarray:
    return mean + special.lambertw(-mean * np.exp(-mean)).real


def resampled_positive_rates(x: np.ndarray) -> np.ndarray:
    """The first event comes at a truncated exponential time, and the others after it."""
    rate = positive_rate(x.mean(1))[:, None]
    first = -np.log1p(rng.random((RESAMPLES, *x.shape)) * np.expm1(-rate))
    means = 1 + rng.poisson((rate - first).sum(-1)) / x.shape[1]
    return np.quantile(positive_rate(means), ENDS, axis=0).T


def by_scipy(distribution: Any, **known: float) -> tuple[str, Callable]:
    options = {"known_params": known, "n_mc_samples": RESAMPLES, "rng": 0}
    return "SciPy loop", lambda x: stats.goodness_of_fit(distribution, x, **options).statistic


def poisson_goodness(x: np.ndarray) -> np.ndarray:
    """Cramér-von Mises, from a table of each sample's counts."""
    draws = np.concatenate([x[None], rng.poisson(x.mean(1)[:, None], (RESAMPLES, *x.shape))])
    values = np.arange(draws.max() + 1)
    seen, means = (draws[..., None] <= values).mean(2), draws.mean(2)[..., None]
    squares = (seen - stats.poisson.cdf(values, means)) ** 2 * stats.poisson.pmf(values, means)
    return (squares.sum(-1) >= squares[0].sum(-1)).mean(0)


def gamma_on_a_grid(x: np.ndarray) -> np.ndarray:
    """The interval of the shape, from 200 × 200 points in the logarithms of it and of the mean."""
    n = len(x) + PRIOR.count
    logs, total = PRIOR.count * np.array(PRIOR.statistic) + [np.log(x).sum(), x.sum()]
    shape, mean, _ = gamma_fit(x)
    steps = np.exp(np.linspace(-9, 9, 200) / np.sqrt(n))
    shapes = shape * steps[:, None]
    rates = shapes / (mean * steps)
    log = (n * shapes + 1) * np.log(rates) - rates * total
    log += shapes * logs - n * special.gammaln(shapes) + np.log(shapes)
    masses = special.softmax(log).sum(1)
    return np.interp(ENDS, masses.cumsum() - masses / 2, shapes[:, 0])


def poisson_posterior(x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    shape, rate = 3 + x.sum(1), 1.5 + x.shape[1]
    evidence = special.gammaln(shape) - shape * np.log(rate) - special.gammaln(x + 1).sum(1)
    return special.gammaincinv(shape[:, None], ENDS) / rate, evidence + 3 * np.log(1.5) - np.log(2)


def gamma_step(x: np.ndarray) -> np.ndarray:
    """From a shape of 2 and a rate of 1."""
    score = np.stack([np.log(x).mean(1) - special.digamma(2), x.mean(1) - 2])
    return 1 + np.linalg.solve([[special.zeta(2, 2), 1], [1, 2]], score)[0]


def gamma_ratios(x: np.ndarray) -> np.ndarray:
    shapes = np.array([1.0, 2, 3])
    logs = np.log(x).sum(1)[:, None] * (shapes - 1) - x.shape[1] * special.gammaln(shapes)
    return logs - logs[:, :1]


def largest_given_total(x: np.ndarray) -> np.ndarray:
    return rng.dirichlet(np.ones(x.shape[1]), 50_000).max(1).mean() * x.sum(1)


def after_fit(ask: Callable[[ef.FitResult], Any], family: ef.Family = GAMMA) -> Callable:
    return lambda **rows: ask(ef.fit(family, **rows))


def tested(test: Callable) -> Callable:
    return after_fit(lambda result: test(result, {"shape": 2.3}).pvalue)


def resampled(name: str, family: ef.Family) -> Callable:
    return after_fit(lambda result: inference.bootstrap(result, RESAMPLES).confint()[name], family)


def goodness(family: ef.Family) -> Callable:
    def ours(**rows: Any) -> tuple:
        found = inference.goodness_of_fit(ef.fit(family, **rows), n=RESAMPLES, **rows)
        return found.statistic, found.pvalue

    return ours


def compared(**rows: Any) -> np.ndarray:
    table = inference.compare({"gamma": ef.fit(GAMMA, **rows), "normal": ef.fit(NORMAL, **rows)})
    return table["aic"].to_numpy()[::2]


def updated(family: ef.Family, prior: ef.Prior, name: str) -> Callable:
    def ours(**rows: Any) -> tuple:
        found = inference.posterior(family, prior, **rows)
        return found.credible_interval()[name], found.log_evidence

    return ours


@functools.cache
def design(rows: int) -> np.ndarray:
    return sm.add_constant(np.random.default_rng(3).normal(size=(rows, 3)))


def regression(x: Any, columns: int = 4) -> ef.GLMResult:
    return ef.glm(POISSON, design(x.shape[-1])[:, :columns], x)


def their_regression(y: np.ndarray, columns: int = 4) -> Any:
    return sm.GLM(y, design(len(y))[:, :columns], sm.families.Poisson()).fit()


def their_bootstrap(y: np.ndarray) -> np.ndarray:
    draws = rng.poisson(their_regression(y).mu, (RESAMPLES, len(y)))
    X, coef = design(len(y)), np.zeros((RESAMPLES, 4))
    coef[:, 0] = np.log(y.mean())
    products = (X[:, :, None] * X[:, None]).reshape(len(y), -1)
    for _ in range(5):
        mean = np.exp(coef @ X.T)
        hessian = (mean @ products).reshape(-1, 4, 4)
        coef += np.linalg.solve(hessian, ((draws - mean) @ X)[..., None])[..., 0]
    return coef.std(0)


REGRESSIONS = {
    "lr_test": (
        lambda x: inference.lr_test(regression(x), regression(x, 2)).pvalue,
        lambda y: stats.chi2.sf(2 * (their_regression(y).llf - their_regression(y, 2).llf), 2),
    ),
    "wald_test": (
        lambda x: inference.wald_test(regression(x), np.eye(4)[2:]).pvalue,
        lambda y: their_regression(y).wald_test(np.eye(4)[2:], scalar=True).pvalue,
    ),
    "score_test": (
        lambda x: inference.score_test(regression(x), regression(x, 2)).pvalue,
        lambda y: np.ravel(their_regression(y, 2).score_test(design(len(y))[:, 2:])[1])[0],
    ),
}


def gamma_mean(eta: tuple) -> Any:
    return -(eta[0] + 1) / eta[1]


def first_is_one(x: Any) -> Any:
    return x[0] == 1


def natural_step(u: Any) -> Any:
    transform, eta = inference.natural_gradient(GAMMA), (u, -u)
    return transform.update(eta, transform.init(eta), eta)[0][0]


def once(name: str, call: Callable[[], Any]) -> Call:
    return Call(name, lambda size: Sides({"NumPy": call}, []) if size == "tiny" else None)


def curved_normal(theta: Any, x: Any) -> Any:
    return -((x / theta - 1) ** 2) / 2


_costly = functools.partial(on_samples, shapes=COSTLY)
_short = functools.partial(on_samples, shapes={size: COSTLY[size] for size in ("tiny", "many")})
_on_counts = functools.partial(on_samples, data="counts", interfaces=ARRAYS)
_MANY = {"many": COSTLY["many"]}  # for a call that is slow to compile at each size
_GRID = np.linspace(1, 3, 13)

CALLS = [
    *(
        on_samples(f"{kind}_test", tested(test), ("NumPy", functools.partial(gamma_test, kind)))
        for kind in ("lr", "wald", "score")
        for test in [getattr(inference, f"{kind}_test")]
    ),
    *(
        _on_counts(f"{name}, glm", ours, ("statsmodels loop", theirs), rtol=1e-4)
        for name, (ours, theirs) in REGRESSIONS.items()
    ),
    on_numbers(
        "adjust_pvalues",
        inference.adjust_pvalues,
        ("statsmodels", lambda p: multipletests(p, method="fdr_bh")[1]),
        tiny=37,
        large=200_003,
    ),
    on_samples("compare", compared, ("NumPy", best_aic)),
    _costly("bootstrap, gamma", resampled("shape", GAMMA), ("NumPy", resampled_shapes), rtol=None),
    on_samples(
        "bootstrap, truncated Poisson",
        resampled("rate", POSITIVE),
        ("NumPy", resampled_positive_rates),
        data="counts",
        shapes=_MANY,
        interfaces=ARRAYS,
        rtol=None,
    ),
    _on_counts(
        "bootstrap, glm",
        lambda x: inference.bootstrap(regression(x), RESAMPLES).stderr["coef"],
        ("NumPy loop", their_bootstrap),
        shapes=_MANY,
        rtol=None,
    ),
    _short("goodness_of_fit, gamma", goodness(GAMMA), by_scipy(stats.gamma, loc=0)),
    _costly(
        "goodness_of_fit, normal",
        goodness(NORMAL),
        by_scipy(stats.norm),
        interfaces=ARRAYS,
        rtol=None,
    ),
    _on_counts(
        "goodness_of_fit, Poisson",
        goodness(POISSON),
        ("NumPy", poisson_goodness),
        shapes=_MANY,
        rtol=None,
    ),
    on_samples(
        "goodness_of_fit, Tweedie",
        goodness(F.tweedie(1.5)),
        data="claims",
        shapes={"tiny": COSTLY["tiny"]},
        interfaces=ARRAYS,
    ),
    on_samples(
        "confint, profile",
        after_fit(lambda result: result.confint(method="profile")["shape"]),
        ("SciPy loop", shape_interval),
    ),
    on_samples(
        "profile",
        after_fit(lambda result: inference.profile(result, "rate").values),
        shapes=_MANY,
        interfaces=ARRAYS,
    ),
    on_numbers(
        "cramer_rao",
        lambda u: inference.cramer_rao(GAMMA, (u, -u), gamma_mean, 37),
        ("NumPy", lambda u: (u + 1) / u**2 / 37),
        tiny=1,
        many=19_031,
    ),
    on_samples(
        "one_step",
        lambda **rows: inference.one_step(GAMMA, (1.0, -1.0), **rows),
        ("NumPy", gamma_step),
    ),
    on_samples(
        "likelihood_ratio",
        lambda **rows: inference.likelihood_ratio(GAMMA, (np.arange(3.0), -np.ones(3)), **rows),
        ("NumPy", gamma_ratios),
    ),
    on_samples(
        "rao_blackwell, exact",
        lambda x: inference.rao_blackwell(first_is_one, POISSON, x).value,
        ("SciPy", lambda x: stats.binom.pmf(1, x.sum(1), 1 / x.shape[1])),
        data="counts",
        shapes={size: SHAPES[size] for size in ("tiny", "many")},
        interfaces=INTERFACES[:4],
    ),
    _short(
        "rao_blackwell, sampled",
        lambda x: inference.rao_blackwell(jnp.max, F.exponential(), x).value,
        ("NumPy", largest_given_total),
        interfaces=ARRAYS,
        rtol=0.01,
    ),
    on_samples(
        "posterior, exact",
        updated(POISSON, ef.Prior(2.0, 1.5), "rate"),
        ("NumPy", poisson_posterior),
        data="counts",
    ),
    _short(
        "posterior, quadrature",
        updated(GAMMA, PRIOR, "shape"),
        ("NumPy loop", gamma_on_a_grid),
        rtol=0.002,
    ),
    on_numbers(
        "natural_gradient",
        natural_step,
        (
            "NumPy",
            lambda u: (u + 1) * (1 + u / (u + 1)) * u / (special.zeta(2, u + 1) * (u + 1) - 1),
        ),
        tiny=1,
        many=19_031,
    ),
    once("check_family", lambda: inference.check_family(GAMMA).ok),
    once("recognize", lambda: inference.recognize(curved_normal, _GRID, _GRID).dimension),
]
