"""Every built-in family, beside its fastest peer and beside one bare pass over its data."""

from importlib.util import find_spec
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from scipy import special, stats

import expfam_jax as ef
from benchmarks import peers
from benchmarks.harness import best_times
from benchmarks.peers import Peer, efax, scipy_fit, vectorised

F = ef.families
ROWS = 100


class Case(NamedTuple):
    family: ef.Family
    params: dict[str, Any]
    peers: tuple[Peer, ...] = ()
    fits: int = 100_000
    iterates: bool = False  # the peers have no closed form
    floor: float = 2  # where they iterate
    source: ef.Family | None = None  # to draw from, if not the family itself


class Row(NamedTuple):
    case: Case
    ours: float
    bare: float
    peer: tuple[float, str] | None

    @property
    def meets_floor(self) -> bool | None:
        if not self.case.iterates:
            return self.ours <= 2 * self.bare
        return self.peer and self.peer[0] >= self.case.floor * self.ours


def _closed(family: ef.Family, *rivals: Peer, fits: int = 100_000, **params: Any) -> Case:
    return Case(family, params, rivals, 20_000 if family.event_ndim else fits)


def _iterated(family: ef.Family, *rivals: Peer, fits: int = 20_000, **params: Any) -> Case:
    return Case(family, params, rivals, fits, iterates=True)


def _on_circle(x: jax.Array) -> jax.Array:
    return jnp.stack([jnp.cos(x), jnp.sin(x)], -1)


def _but_last(x: jax.Array) -> jax.Array:
    return x[..., :-1]


_MEAN, _SHARES, _MATRIX = [1.0, 2.0, 3.0], [0.2, 0.5, 0.3], np.eye(3) + 0.5

CASES = [
    _closed(F.bernoulli(), efax("BernoulliNP"), p=0.3),
    _iterated(F.beta(), efax("BetaNP"), scipy_fit(stats.beta, floc=0, fscale=1), a=2, b=5),
    _iterated(
        F.beta_prime(),
        efax("BetaNP", lambda x: x / (1 + x), lambda x: -2 * np.log1p(x)),
        scipy_fit(stats.betaprime, 20, floc=0, fscale=1),
        a=2,
        b=5,
    ),
    _closed(F.binomial(20), p=0.3),
    _closed(F.borel(), rate=0.5),
    _closed(F.categorical(3), efax("CategoricalNP", lambda x: jax.nn.one_hot(x, 2)), p=_SHARES),
    _iterated(F.chi(), efax("ChiNP"), fits=100_000, df=3.5),
    _iterated(F.chi_squared(), efax("ChiSquareNP"), fits=100_000, df=3.5),
    _closed(F.complex_normal(), mean_real=1, mean_imag=2, variance=3),
    _iterated(
        F.continuous_bernoulli(),
        vectorised(lambda x: x, lambda eta: np.log(special.exprel(eta)), (-20, -1, 20)),
        p=0.2,
    ),
    _iterated(
        F.conway_maxwell_poisson(), peers.CONWAY_MAXWELL_POISSON, fits=5000, rate=4, dispersion=0.8
    ),
    _closed(F.diagonal_normal(), efax("MultivariateDiagonalNormalNP"), mean=_MEAN, variance=_MEAN),
    _iterated(F.dirichlet(), efax("DirichletNP", _but_last), alpha=_MEAN),
    _closed(F.exponential(), efax("ExponentialNP"), rate=2),
    _iterated(
        F.gamma(), efax("GammaNP"), scipy_fit(stats.gamma, floc=0), fits=100_000, shape=3, rate=2
    ),
    _iterated(
        F.generalized_dirichlet(),
        efax("GeneralizedDirichletNP", _but_last),
        fits=5000,
        a=[2, 3],
        b=[4, 2],
    ),
    _iterated(
        F.generalized_inverse_gaussian(),
        peers.GENERALIZED_INVERSE_GAUSSIAN,
        fits=5000,
        p=0.2,
        a=0.5,
        b=0.5,
    ),
    _closed(F.geometric(), efax("GeometricNP", lambda x: x - 1), p=0.3),
    _closed(F.half_normal(), scipy_fit(stats.halfnorm, floc=0), scale=2),
    _iterated(F.inverse_gamma(), efax("InverseGammaNP"), fits=100_000, shape=3, scale=2),
    _closed(F.inverse_gaussian(), efax("InverseGaussianNP"), mean=2, shape=5),
    _iterated(
        F.inverse_wishart(),
        efax("WishartNP", jnp.linalg.inv, lambda x: -4 * np.linalg.slogdet(x)[1]),
        fits=5000,
        df=7,
        scale=_MATRIX,
    ),
    _iterated(F.ising(), peers.ISING, fits=5000, field=[0.1] * 4, coupling=0.1 - 0.1 * np.eye(4)),
    _closed(F.isotropic_normal(), efax("IsotropicNormalNP"), mean=_MEAN, variance=2),
    _closed(F.laplace(), scipy_fit(stats.laplace, floc=0), scale=2),
    _closed(F.levy(), scipy_fit(stats.levy, 20, floc=0), scale=2),
    _closed(F.log_normal(), efax("LogNormalNP"), mean=1, variance=0.5),
    _iterated(F.log_series(), efax("LogarithmicNP"), fits=100_000, p=0.7),
    _closed(F.maxwell(), scipy_fit(stats.maxwell, 20, floc=0), scale=2),
    _closed(F.multinomial(3, 20), p=_SHARES),
    _closed(F.multivariate_normal(), efax("MultivariateNormalNP"), mean=_MEAN, covariance=_MATRIX),
    _iterated(
        F.nakagami(),
        efax("GammaNP", jnp.square, lambda x: np.log(2 * x)),
        fits=100_000,
        shape=2,
        spread=3,
    ),
    _closed(F.negative_binomial(3), efax("NegativeBinomialNP", failures=3), mean=6),
    _iterated(F.negative_binomial(), peers.NEGATIVE_BINOMIAL, mean=6)._replace(
        source=F.negative_binomial(2)
    ),
    _closed(F.negative_multinomial(3), mean=_MEAN),
    _closed(F.normal(), efax("NormalNP"), mean=3, variance=2),
    _closed(F.pareto(), scipy_fit(stats.pareto, floc=0, fscale=1), shape=3),
    _closed(F.poisson(), efax("PoissonNP"), rate=14),
    _closed(F.rayleigh(), efax("RayleighNP"), scale=2),
    _closed(F.tweedie(1.5), fits=5000, mean=2),
    _iterated(
        F.von_mises(),
        efax("VonMisesFisherNP", _on_circle),
        scipy_fit(stats.vonmises, fscale=1),
        loc=1,
        concentration=3,
    ),
    _iterated(
        F.von_mises_fisher(), efax("VonMisesFisherNP"), direction=[0.6, 0, 0.8], concentration=5
    ),
    _closed(F.weibull(1.7), efax("WeibullNP", concentration=1.7), scale=2),
    _iterated(F.wishart(), efax("WishartNP"), fits=5000, df=7, scale=_MATRIX),
    _iterated(
        F.zeta(),
        vectorised(np.log, lambda eta: np.log(special.zeta(-eta)), (-12, -2.5, -1.01)),
        exponent=2.5,
    ),
    _iterated(
        ef.truncated(F.normal(), 0, 1), peers.TRUNCATED_NORMAL, fits=10_000, mean=0.3, variance=0.06
    )._replace(floor=100),
]


def measure(case: Case) -> Row:
    family, source = case.family, case.source or case.family
    drawn = source.sample(0, source.natural(**case.params), (case.fits, ROWS))
    given, x = jnp.asarray(drawn), np.array(drawn)
    parts = jnp.stack([given.real, given.imag], -1) if np.iscomplexobj(x) else given
    rows_to_statistic = jax.vmap(jax.vmap(source.statistic))
    bare = jax.jit(lambda x: jax.tree.map(lambda t: t.mean(1), rows_to_statistic(x)))

    def ours() -> tuple:
        result = ef.fit(family, given)
        return result.params, result.stderr, result.log_likelihood, result.status

    result = ef.fit(family, given)
    expected = np.asarray(result.log_prob(given[:, :1]))[:, 0]
    rivals, calls = [peer for peer in case.peers if find_spec(peer.needs)], []
    for peer in rivals:
        call, score = peer.prepare(x[: peer.fits])
        converged = np.asarray(result.converged)[: peer.fits]
        found, wanted = np.asarray(score(call()))[converged], expected[: peer.fits][converged]
        np.testing.assert_allclose(found, wanted, 0, peer.atol, err_msg=f"{family!r}, {peer.name}")
        calls.append(call)
    mine, once, *theirs = best_times([ours, lambda: bare(parts), *calls], rounds=3, seconds=0.15)
    scaled = [
        (seconds * case.fits / (peer.fits or case.fits), peer.name)
        for seconds, peer in zip(theirs, rivals, strict=True)
    ]
    fastest = min(scaled, default=None)
    # A peer's whole fit is sometimes the quicker pass, as where XLA averages a plain xxᵀ badly.
    return Row(case, mine, min(once, fastest[0]) if fastest else once, fastest)
