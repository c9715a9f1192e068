"""The jobs of `benchmarks.gpu`, in float32.

A job's data are copies of one sample, so its answer is that of the sample. The sides that would
take minutes get a single copy, and their time is multiplied.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import expfam_jax as ef
from benchmarks import em, fit, glm, textbook

Side = Callable[[], tuple]


class Job(NamedTuple):
    """A side is made from the data. It returns its estimates first."""

    name: str
    sample: np.ndarray
    copies: int
    ours: Callable[[jax.Array], Side]
    plain: Callable[[jax.Array], Side]
    peers: dict[str, Callable[[jax.Array], Side]]  # by the name of the module
    operations: float  # the least for each row, in one step
    target: float | None  # seconds for one step, on an H100
    steps: int = 1  # in a call, each of which must read the data
    sequential: bool = False  # the plain vmap and the peers take one row at a time


def gamma(small: bool) -> Job:
    fits, copies = (500, 2) if small else (100_000, 100)
    return Job(
        f"{fits * copies:,} gamma fits of 100 rows",
        fit.gamma_samples(fits),
        copies,
        partial(fit.our_side, ef.families.gamma()),
        lambda x: lambda: (textbook.gamma_shape(x) - 1,),
        {"efax": lambda x: fit.efax_side("GammaNP", x, lambda found: found.shape_minus_one)},
        operations=3 * 100,
        target=0.010,
    )


def poisson(small: bool) -> Job:
    (fits, copies), rows, p = (100, 2) if small else (20_000, 50), 200, 6
    design, y = glm.poisson_samples(fits, rows, p)

    def with_design(side: Callable[..., Side]) -> Callable[[jax.Array], Side]:
        return lambda y: side(jax.device_put(design.astype(y.dtype), y.device), y)

    # Four Newton steps, each with a predictor, a score and half a Hessian.
    return Job(
        f"{fits * copies:,} Poisson regressions of {rows} × {p}",
        y,
        copies,
        with_design(partial(glm.our_side, ef.families.poisson())),
        with_design(lambda X, y: lambda: (textbook.poisson_coefficients(X, y),)),
        {"glmax": with_design(glm.glmax_side)},
        operations=4 * rows * (4 * p + p * (p + 1)),
        target=0.100,
    )


def _plain_em(function: Callable[..., Any], init: em.Params, x: jax.Array) -> Side:
    start = em.in_jax(init).values()
    return lambda: (em.joined(*function(em.STEPS, x, *start)),)


def mixture(small: bool) -> Job:
    (rows, copies, k), d = (1000, 2, 3) if small else (200_000, 50, 16), 8
    x, init = em.clusters(rows, d, k)
    model = ef.latent.mixture(ef.families.multivariate_normal(), k)
    return Job(
        f"an EM step on {rows * copies:,} × {d} with {k} components",
        x,
        copies,
        lambda x: em.our_side(model, x, init, progress=False),
        partial(_plain_em, textbook.mixture, init),
        {"gmmx": lambda x: em.gmmx_side(x, em.in_jax(init))},
        operations=2 * k * d * (d + 3),  # two products with T
        target=0.005,
        steps=em.STEPS,
    )


def chain(small: bool) -> Job:
    (rows, copies), k = (120, 1) if small else (20_000, 500), em.STATES
    [x], init = em.chains(1, rows)
    model = ef.latent.hmm(ef.families.normal(), k)
    # Its prior shows in so short a chain.
    peers = {} if small else {"dynamax": lambda x: em.dynamax_side(x[None], em.in_jax(init))}
    return Job(
        f"an EM step on one chain of {rows * copies:,} with {k} states",
        x,
        copies,
        lambda x: em.our_side(model, x, init, progress=False),
        partial(_plain_em, textbook.hmm, init),
        peers,
        operations=6 * k**2 + 8 * k,
        target=None,
        steps=em.STEPS,
        sequential=True,
    )


def on_device(job: Job) -> tuple[jax.Array, jax.Array]:
    """One copy of the sample, and all of them."""
    one = jnp.asarray(job.sample, jnp.float32)
    return one, jnp.tile(one, (job.copies, *[1] * (one.ndim - 1)))


JOBS = (gamma, poisson, mixture, chain)
