"""Regressions on 5 columns and 73 rows (tiny), 1,700 such fits of 141 rows on one design (many),
and one on 13 columns and 170,003 rows (large). A formula has 3 numbers and a factor of 7 levels,
and its many fits are groups. `groups` gives each fit its own copy of the design. A peer that
computes no standard errors (scikit-learn, glum, glmax, `lstsq`) still counts if it is the fastest.
The methods are those of the Poisson fits, with nothing kept from an earlier call."""

import copy
import functools
from collections.abc import Callable
from importlib.util import find_spec
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import statsmodels.api as sm
import statsmodels.formula.api as smf
from scipy import special
from sklearn import linear_model

import expfam_jax as ef
from benchmarks.glm import glmax_side, our_side
from benchmarks.sweep.cells import Call, Interface, Peer, Sides, Size

F = ef.families
_SHAPES = {"tiny": (1, 73, 5), "many": (1700, 141, 5), "large": (1, 170_003, 13)}
_LOOPED = 20  # the fits that a peer's loop is timed on
_NEWTON: dict[str, Any] = {"disp": 0, "tol": 1e-5, "skip_hessian": True}
_Fitter = Callable[[np.ndarray, np.ndarray], Any]


def _offset(rows: int) -> np.ndarray:
    return np.log(np.linspace(0.5, 2, rows))


def _discrete(model: Any, offset: bool = False, **options: Any) -> _Fitter:
    def fit(X: np.ndarray, y: np.ndarray) -> Any:
        extra = {"offset": _offset(len(y))} if offset else {}
        found = model(y, X, check_rank=False, **extra).fit(**_NEWTON | options)
        return found.params[: X.shape[1]].T

    return fit


def _scikit_learn(model: Any, alpha: float = 0) -> _Fitter:
    def fit(X: np.ndarray, y: np.ndarray) -> Any:
        made = model(solver="newton-cholesky", tol=1e-7, fit_intercept=False)
        # Logistic regression took C, and not alpha, before version 1.10.
        made.set_params(**{"alpha": alpha / len(y)} if hasattr(made, "alpha") else {"C": np.inf})
        coef = np.atleast_2d(made.fit(X, y).coef_)
        return coef if len(coef) == 1 else coef[1:] - coef[0]

    return fit


def _glum(family: str, offset: bool = False, alpha: float = 0) -> _Fitter:
    def fit(X: np.ndarray, y: np.ndarray) -> Any:
        from glum import GeneralizedLinearRegressor

        options = {"solver": "irls-ls", "gradient_tol": 1e-7, "fit_intercept": False}
        model = GeneralizedLinearRegressor(family=family, alpha=alpha / len(y), **options)
        return model.fit(X, y, offset=_offset(len(y)) if offset else None).coef_

    return fit


class _Model(NamedTuple):
    family: Any
    draw: Callable[[np.random.Generator, np.ndarray], np.ndarray]  # given the predictors
    peers: dict[str, _Fitter]
    options: dict[str, Any] = {}  # noqa: RUF012
    offset: bool = False


def _counts(rng: np.random.Generator, z: np.ndarray) -> np.ndarray:
    return rng.poisson(np.exp(1 + z))


_LOG_GAMMA = sm.families.Gamma(sm.families.links.Log())
_MODELS = {
    "normal": _Model(F.normal(), lambda rng, z: rng.normal(z), {}),
    "logistic": _Model(
        F.bernoulli(),
        lambda rng, z: rng.binomial(1, special.expit(2 * z)),
        {
            "statsmodels": _discrete(sm.Logit),
            "scikit-learn": _scikit_learn(linear_model.LogisticRegression),
            "glum": _glum("binomial"),
        },
    ),
    "Poisson, offset": _Model(
        F.poisson(),
        lambda rng, z: _counts(rng, z + _offset(z.shape[1])),
        {"statsmodels": _discrete(sm.Poisson, offset=True), "glum": _glum("poisson", offset=True)},
        offset=True,
    ),
    "gamma, log link": _Model(
        F.gamma(),
        lambda rng, z: rng.gamma(3, np.exp(z)),
        {
            "statsmodels": lambda X, y: sm.GLM(y, X, _LOG_GAMMA).fit(tol=1e-9).params,
            "scikit-learn": _scikit_learn(linear_model.GammaRegressor),
        },
        {"link": "log"},
    ),
    "negative binomial": _Model(
        F.negative_binomial(),
        lambda rng, z: rng.negative_binomial(2, 2 / (2 + np.exp(2 + z))),
        {"statsmodels": _discrete(sm.NegativeBinomial, method="newton")},
    ),
    "multinomial": _Model(
        F.categorical(3),
        lambda rng, z: (z[..., None] * [0, 1, -1] + rng.gumbel(size=(*z.shape, 3))).argmax(-1),
        {
            "statsmodels": _discrete(sm.MNLogit),
            "scikit-learn": _scikit_learn(linear_model.LogisticRegression),
        },
    ),
    "Poisson, hc0": _Model(
        F.poisson(),
        _counts,
        {"statsmodels": _discrete(sm.Poisson, cov_type="HC0", skip_hessian=False)},
        {"cov": "hc0"},
    ),
    "Poisson, l2": _Model(
        F.poisson(),
        _counts,
        {
            "scikit-learn": _scikit_learn(linear_model.PoissonRegressor, alpha=3),
            "glum": _glum("poisson", alpha=3),
        },
        {"l2": 3.0},
    ),
    "Poisson": _Model(
        F.poisson(),
        _counts,
        {
            "statsmodels": _discrete(sm.Poisson),
            "scikit-learn": _scikit_learn(linear_model.PoissonRegressor),
        },
    ),
}


def _sample(model: _Model, size: Size) -> tuple[np.ndarray, np.ndarray]:
    (fits, rows, columns), rng = _SHAPES[size], np.random.default_rng(5)
    X = np.column_stack([np.ones(rows), rng.normal(size=(rows, columns - 1))])
    coef = rng.uniform(-0.7, 0.7, (fits, columns)) / np.sqrt(columns)
    return X, model.draw(rng, coef @ X.T).astype(float)


def _arguments(X: np.ndarray, y: np.ndarray, offset: bool = False) -> dict[Interface, Any]:
    """For `y` shaped (fits, rows). One fit is unbatched."""
    one, extra = len(y) == 1, {"offset": _offset(len(X))} if offset else {}
    found: dict[Interface, Any] = {
        "NumPy": {"X": X, "y": y[0] if one else y} | extra,
        "pandas": {"X": pd.DataFrame(X), "y": pd.Series(y[0]) if one else pd.DataFrame(y.T)}
        | extra,
        "Polars": {"X": pl.DataFrame(X), "y": pl.Series(y[0]) if one else pl.DataFrame(y.T)}
        | extra,
    }
    found["JAX"] = {name: jnp.asarray(array) for name, array in found["NumPy"].items()}
    if not one:
        order = np.random.default_rng(1).permutation(y.size)
        groups, row = np.divmod(order, len(X))
        found["groups"] = {"X": X[row], "y": y.ravel()[order], "groups": groups}
        found["groups"] |= {name: array[row] for name, array in extra.items()}
    return found


def _loop(name: str, call: Callable[[Any], Any], each: Any, fits: int) -> Peer:
    return Peer(name, lambda: np.array([call(one) for one in each]), len(each) / fits)


def _fit(name: str, size: Size) -> Sides:
    model = _MODELS[name]
    X, y = _sample(model, size)
    peers = [
        _loop(peer, functools.partial(fit, X), y[:_LOOPED], len(y))
        for peer, fit in model.peers.items()
        if peer != "glum" or size == "large" and find_spec("glum")
    ]
    if name == "normal":
        peers.append(Peer("lstsq", lambda: np.linalg.lstsq(X, y.T)[0].T))
    if name == "Poisson" and find_spec("glmax"):
        peers.append(Peer("glmax", glmax_side(jnp.asarray(X), jnp.asarray(y))))
    ours = {
        interface: our_side(model.family, **arguments, **model.options)
        for interface, arguments in _arguments(X, y, model.offset).items()
    }
    return Sides(ours, peers, rtol=1e-3)


def _formula(size: Size) -> Sides:
    (fits, rows, _), rng = _SHAPES[size], np.random.default_rng(6)
    table = {name: rng.normal(size=fits * rows) for name in "abc"}
    table["day"] = np.array([*"mtwhfsu"])[np.arange(fits * rows) % 7]
    table["y"] = _counts(rng, 0.3 * table["a"] - 0.2 * (table["day"] == "s"))
    table["fit"] = np.arange(fits).repeat(rows)
    frames: dict[Interface, Any] = {"pandas": pd.DataFrame(table), "Polars": pl.DataFrame(table)}
    formula, groups = "y ~ day + a + b + c", "fit" if fits > 1 else None
    ours = {k: our_side(F.poisson(), formula, data=f, groups=groups) for k, f in frames.items()}
    parts = [frames["pandas"][k * rows : (k + 1) * rows] for k in range(min(fits, _LOOPED))]

    def peer(frame: pd.DataFrame) -> Any:
        return smf.poisson(formula, frame, check_rank=False).fit(**_NEWTON).params

    return Sides(ours, [_loop("statsmodels", peer, parts, fits)], rtol=1e-3)


# Ours takes a result and the arguments for new rows; statsmodels' a result and the new design.
_METHODS: dict[str, tuple[Any, Any]] = {
    "predict": (lambda r, new: r.predict(**new), lambda r, X: r.predict(X)),
    "predict, interval": (
        lambda r, new: r.predict(**new, interval=0.95).low,
        lambda r, X: r.get_prediction(X).conf_int()[:, 0],
    ),
    "residuals": (lambda r, _: r.residuals(), lambda r, _: r.resid_deviance),
    "deviance": (lambda r, _: r.deviance, lambda r, _: r.deviance),
    "confint": (lambda r, _: r.confint(), lambda r, _: r.conf_int()),
    "to_frame": (lambda r, _: r.to_frame(), lambda r, _: r.summary2().tables[1]),
    "summary": (lambda r, _: r.summary(), lambda r, _: str(r.summary())),
}


@functools.cache
def _fitted(size: Size) -> tuple[np.ndarray, dict[Interface, Any], list[Any]]:
    X, y = _sample(_MODELS["Poisson"], size)
    ours = {
        interface: (ef.glm(F.poisson(), **arguments), {"X": arguments["X"]})
        for interface, arguments in _arguments(X, y).items()
    }
    if "groups" in ours:  # in the order of the other interfaces, so that they can be compared
        new = {"X": np.tile(X, (len(y), 1)), "groups": np.arange(len(y)).repeat(len(X))}
        ours["groups"] = ef.glm(F.poisson(), y=y.ravel(), **new), new
    return X, ours, [sm.GLM(row, X, sm.families.Poisson()).fit(tol=1e-10) for row in y[:_LOOPED]]


def _method(name: str, size: Size) -> Sides:
    (ours, theirs), (X, results, others) = _METHODS[name], _fitted(size)
    is_table = name in ("to_frame", "summary")

    def our_call(result: Any, new: Any) -> Any:
        found = ours(copy.copy(result), new)
        return None if is_table else found

    def their_call(result: Any) -> Any:
        result._results._cache = {}
        found = theirs(result, X)
        return 0 if is_table else found

    sides = {interface: functools.partial(our_call, *pair) for interface, pair in results.items()}
    peer = _loop("statsmodels", their_call, others, _SHAPES[size][0])
    return Sides(sides, [peer], rtol=None if is_table else 1e-4)


CALLS = [
    *(Call(f"glm, {name}", functools.partial(_fit, name)) for name in _MODELS),
    Call("glm, formula", _formula),
    *(Call(f"GLMResult.{name}", functools.partial(_method, name)) for name in _METHODS),
]
