"""The jobs for `ef.em`.

Most take the same plain EM steps from the same start on both sides, with no regularisation, so
the parameters must agree. Our side also scores its last step. The default calls choose their own
starts and stop where they please: they are not compared, and a note says how high each side got.
"""

import logging
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import expfam_jax as ef
from benchmarks.harness import Contest, Job

F = ef.families
Side = Callable[[], tuple]
Params = dict[str, np.ndarray]
STEPS = 20
STATES = 4

# Means and covariances pass through 0, so an offset makes their comparison an absolute one. The
# slowest peers take ten seconds a call, hence the few rounds.
_SameSteps = partial(Contest, offset=20, rtol=1e-8, rounds=2)


def clusters(rows: int, columns: int, k: int) -> tuple[np.ndarray, Params]:
    """Overlapping normals, each with its own covariance, and a rough start."""
    rng = np.random.default_rng(0)
    means = rng.normal(0, 6 / np.sqrt(columns), (k, columns))
    roots = np.eye(columns) + rng.normal(0, 0.5 / np.sqrt(columns), (k, columns, columns))
    shares = rng.dirichlet(np.full(k, 10))
    x = np.empty((rows, columns))
    # In pieces, so that making the data does not set the process's peak memory.
    for piece in np.array_split(x, 1 + rows // 50_000):
        members = rng.choice(k, len(piece), p=shares)
        noise = rng.normal(size=piece.shape)
        for j in range(k):
            piece[members == j] = means[j] + noise[members == j] @ roots[j]
    return x, {
        "weights": np.full(k, 1 / k),
        "mean": means + rng.normal(0, 0.5, means.shape),
        "covariance": np.tile(2 * np.eye(columns), (k, 1, 1)),
    }


def chains(sequences: int, length: int) -> tuple[np.ndarray, Params]:
    """Rows of sticky chains with normal emissions, and a rough start."""
    rng, shape = np.random.default_rng(0), (sequences, length)
    jumps = rng.choice(STATES, shape, p=[0.9, 0.05, 0.03, 0.02])
    states = (rng.integers(STATES, size=(sequences, 1)) + jumps.cumsum(1)) % STATES
    return rng.normal(2.5 * states, 0.7 + 0.2 * states), {
        "initial": np.full(STATES, 1 / STATES),
        "transition": 0.6 * np.eye(STATES) + 0.4 / STATES,
        "mean": 1 + 2.0 * np.arange(STATES),
        "variance": np.full(STATES, 2.0),
    }


def joined(*parts: Any, batch: tuple[int, ...] = ()) -> np.ndarray:
    return np.concatenate([np.reshape(np.asarray(part), (*batch, -1)) for part in parts], -1)


def plain_steps(model: Any, x: Any, init: Params, steps: int = STEPS, **options: Any) -> Any:
    with warnings.catch_warnings(action="ignore", category=ef.FitWarning):
        return ef.em(model, x, init=init, tol=0, max_iter=steps, accelerate=False, **options)


def our_side(model: Any, x: Any, init: Params, **options: Any) -> Side:
    def call() -> tuple:
        result = plain_steps(model, x, init, **options)
        params = (result.params[name] for name in init)
        return joined(*params, batch=result.status.shape), result.log_likelihood, result.status

    return call


def _scikit_learn_steps(
    x: np.ndarray, weights: np.ndarray, means: np.ndarray, precisions: np.ndarray, kind: str
) -> np.ndarray:
    from sklearn.exceptions import ConvergenceWarning
    from sklearn.mixture import GaussianMixture

    model = GaussianMixture(
        len(weights),
        covariance_type=kind,
        tol=0,
        reg_covar=0,
        max_iter=STEPS,
        init_params="random_from_data",  # the cheapest, for the versions that run it regardless
        weights_init=weights,
        means_init=means,
        precisions_init=precisions,
    )
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        model.fit(x)
    return joined(model.weights_, model.means_, model.covariances_)


def _against_scikit_learn(rows: int, columns: int, k: int) -> Contest:
    x, init = clusters(rows, columns, k)
    start = init["weights"], init["mean"], np.linalg.inv(init["covariance"])
    return _SameSteps(
        our_side(ef.latent.mixture(F.multivariate_normal(), k), x, init),
        lambda: (_scikit_learn_steps(x, *start, "full"),),
        rounds=1,
    )


def in_jax(init: Params) -> dict[str, jax.Array]:
    """In the same order, which is that of the answers."""
    return {name: jnp.asarray(value) for name, value in init.items()}


def gmmx_side(x: jax.Array, init: dict[str, jax.Array]) -> Side:
    import gmmx

    start = gmmx.GaussianMixtureModelJax.from_squeezed(
        init["mean"], init["covariance"], init["weights"]
    )
    fitter = gmmx.EMFitter(max_iter=STEPS, tol=0, reg_covar=0)

    def peer() -> tuple:
        found = fitter.fit(x, start).gmm
        return (joined(found.weights, found.means, found.covariances.values),)

    return peer


def _against_gmmx(rows: int, columns: int, k: int) -> Contest:
    x, init = clusters(rows, columns, k)
    x, init = jnp.asarray(x), in_jax(init)
    ours = our_side(ef.latent.mixture(F.multivariate_normal(), k), x, init)
    return _SameSteps(ours, gmmx_side(x, init), rtol=1e-4)


def _against_scikit_learn_loop(fits: int = 4000, rows: int = 200, timed: int = 100) -> Contest:
    rng = np.random.default_rng(0)
    second = rng.random((fits, rows)) < rng.uniform(0.3, 0.7, (fits, 1))
    x = rng.normal(second * rng.uniform(2, 5, (fits, 1)), 1 + 0.3 * second)
    init = {"weights": np.full(2, 0.5), "mean": np.array([-0.5, 3]), "variance": np.full(2, 2.0)}
    start = init["weights"], init["mean"][:, None], 1 / init["variance"][:, None]
    # In one dimension "diag" is the same model as "full", and needs no Cholesky factor.
    return _SameSteps(
        our_side(ef.latent.mixture(F.normal(), 2), x, init),
        lambda: (np.array([_scikit_learn_steps(y[:, None], *start, "diag") for y in x[:timed]]),),
        compared=slice(timed),
        peer_share=timed / fits,
    )


def _our_chain(x: Any, init: Params) -> Side:
    sequences, length = x.shape
    lengths = np.full(sequences, length) if sequences > 1 else None
    return our_side(ef.latent.hmm(F.normal(), STATES), x.ravel(), init, lengths=lengths)


def _against_hmmlearn(sequences: int, length: int) -> Contest:
    from hmmlearn.hmm import GaussianHMM

    x, init = chains(sequences, length)
    logging.getLogger("hmmlearn").setLevel(logging.ERROR)  # it reports a fall of one rounding error

    def peer() -> tuple:
        model = GaussianHMM(
            STATES,
            min_covar=0,
            covars_prior=0,
            n_iter=STEPS,
            tol=-np.inf,
            init_params="",
            implementation="scaling",
        )
        model.startprob_, model.transmat_ = init["initial"], init["transition"]
        model.means_, model.covars_ = init["mean"][:, None], init["variance"][:, None]
        model.fit(x.reshape(-1, 1), [length] * sequences)
        return (joined(model.startprob_, model.transmat_, model.means_, model.covars_),)

    return _SameSteps(_our_chain(x, init), peer)


def dynamax_side(x: jax.Array, init: dict[str, jax.Array]) -> Side:
    from dynamax.hidden_markov_model import GaussianHMM

    # Its M-step is a posterior mode. The flattest prior that it takes adds 4 to the count that
    # divides each variance, hence the looser tolerance.
    flat = 1 + 8 * float(jnp.finfo(x.dtype).eps)  # at 1, a count that rounds away gives NaN
    model = GaussianHMM(
        STATES,
        1,
        initial_probs_concentration=flat,
        transition_matrix_concentration=flat,
        emission_prior_concentration=1e-12,
        emission_prior_scale=1e-12,
        emission_prior_extra_df=1e-12,
    )
    start, properties = model.initialize(
        initial_probs=init["initial"],
        transition_matrix=init["transition"],
        emission_means=init["mean"][:, None],
        emission_covariances=init["variance"][:, None, None],
    )

    # Without this jit, fit_em would compile on every call.
    @jax.jit
    def fit(start: Any, x: jax.Array) -> Any:
        return model.fit_em(start, properties, x[..., None], num_iters=STEPS, verbose=False)[0]

    return lambda: (joined(*jax.tree.leaves(fit(start, x))),)


def _against_dynamax(sequences: int, length: int) -> Contest:
    x, init = chains(sequences, length)
    x, init = jnp.asarray(x), in_jax(init)
    return _SameSteps(_our_chain(x, init), dynamax_side(x, init), rtol=1e-4)


def _defaults(model: Any, x: Any, peer: Callable[[], Any], score: Callable[[Any], Any]) -> Contest:
    """`score` gives the log-likelihood of what `peer` returns, and is not timed."""

    def ours() -> tuple:
        result = ef.em(model, x, progress=False)
        return result.log_likelihood, result.status, result.n_iter

    def note(found: tuple, theirs: tuple) -> str:
        value, status, steps = found
        return (
            f"we reach a log-likelihood of {float(value):,.2f} ({ef.Status(int(status)).name}, "
            f"{int(steps):,} E-steps in all), and the peer {float(score(theirs[0])):,.2f}"
        )

    return Contest(ours, lambda: (peer(),), note=note, rounds=1 if len(x) > 10_000 else 3)


def _default_scikit_learn(rows: int, columns: int, k: int) -> Contest:
    from sklearn.mixture import GaussianMixture

    x = clusters(rows, columns, k)[0]
    return _defaults(
        ef.latent.mixture(F.multivariate_normal(), k),
        x,
        lambda: GaussianMixture(k, random_state=0).fit(x),
        lambda fitted: rows * fitted.score(x),
    )


def _default_gmmx(rows: int, columns: int, k: int) -> Contest:
    from gmmx import GaussianMixtureSKLearn

    x = jnp.asarray(clusters(rows, columns, k)[0])

    def peer() -> Any:
        fitted = GaussianMixtureSKLearn(k, random_state=0).fit(x)
        _ = fitted.means_  # waits for the fit
        return fitted

    model = ef.latent.mixture(F.multivariate_normal(), k)
    return _defaults(model, x, peer, lambda fitted: rows * fitted.score(x))


def _default_hmmlearn(length: int) -> Contest:
    from hmmlearn.hmm import GaussianHMM

    x = chains(1, length)[0][0]
    return _defaults(
        ef.latent.hmm(F.normal(), STATES),
        x,
        lambda: GaussianHMM(STATES, random_state=0).fit(x[:, None]),
        lambda fitted: fitted.score(x[:, None]),
    )


_LONG, _WIDE, _SMALL = (200_000, 8, 16), (50_000, 32, 8), (500, 2, 3)


def _name(how: str, size: tuple[int, int, int], arrays: str) -> str:
    return "mixture em, {}, {:,} × {}, k = {}, {}".format(how, *size, arrays)


_FIXED = f"{STEPS} steps"
JOBS = [
    Job(_name(_FIXED, _LONG, "float32"), "gmmx", 6, partial(_against_gmmx, *_LONG), "gmmx", False),
    Job(
        _name(_FIXED, _LONG, "NumPy"),
        "scikit-learn",
        20,
        partial(_against_scikit_learn, *_LONG),
        "sklearn",
    ),
    Job(_name(_FIXED, _WIDE, "float32"), "gmmx", 2, partial(_against_gmmx, *_WIDE), "gmmx", False),
    Job(
        f"mixture em, {_FIXED}, 4,000 fits × 200, k = 2, NumPy",
        "scikit-learn loop",
        150,
        _against_scikit_learn_loop,
        "sklearn",
    ),
    Job(
        f"HMM em, {_FIXED}, 1,000 × 500, NumPy",
        "hmmlearn",
        5,
        partial(_against_hmmlearn, 1000, 500),
        "hmmlearn",
    ),
    Job(
        f"HMM em, {_FIXED}, 1,000 × 500, JAX",
        "dynamax",
        2,
        partial(_against_dynamax, 1000, 500),
        "dynamax",
    ),
    Job(
        f"HMM em, {_FIXED}, 1 × 500,000, NumPy",
        "hmmlearn",
        3,
        partial(_against_hmmlearn, 1, 500_000),
        "hmmlearn",
    ),
    *(
        Job(_name("defaults", size, arrays), peer, None, partial(prepare, *size), needs, double)
        for size in (_SMALL, _LONG)
        for arrays, peer, prepare, needs, double in (
            ("NumPy", "scikit-learn", _default_scikit_learn, "sklearn", True),
            ("float32", "gmmx", _default_gmmx, "gmmx", False),
        )
    ),
    *(
        Job(
            f"HMM em, defaults, 1 × {length:,}, NumPy",
            "hmmlearn",
            None,
            partial(_default_hmmlearn, length),
            "hmmlearn",
        )
        for length in (500, 100_000)
    ),
]
