"""The circularly symmetric complex normal distribution."""

import math

import jax.numpy as jnp
from jaxtyping import Array, Float

from expfam_jax.core.centring import Params
from expfam_jax.core.factory import family_factory
from expfam_jax.core.family import Family
from expfam_jax.families._multivariate_normal import isotropic_normal


def _named(plane: Params) -> Params:
    real, imaginary = plane["mean"]
    return {"mean_real": real, "mean_imag": imaginary, "variance": 2 * plane["variance"]}


def _in_plane(mean_real: Array, mean_imag: Array, variance: Array) -> Params:
    return {"mean": jnp.stack([mean_real, mean_imag]), "variance": variance / 2}


def _statistic(x: Float[Array, "2"]) -> tuple[Array, Array]:
    if x.shape != (2,):
        raise ValueError(
            "complex_normal() needs complex numbers, or their parts on a last axis of 2."
        )
    return x, x[0] * x[0] + x[1] * x[1]


@family_factory()
def complex_normal() -> Family:
    """Parameters `mean_real`, `mean_imag` and `variance`, the mean of |x − mean|², for complex x.
    T = ((Re x, Im x), |x|²).
    """
    plane = isotropic_normal().definition
    boundary, centring, closed_form = plane.boundary, plane.centring, plane.closed_form
    assert boundary and boundary.limit and centring and closed_form  # noqa: PT018
    limit = boundary.limit
    return Family(
        log_partition=plane.log_partition,
        statistic=_statistic,
        event_ndim=1,
        is_complex=True,
        log_base_measure=lambda x: -math.log(2 * math.pi),
        support=plane.support,
        sampler=plane.sampler,
        to_params=lambda eta: _named(plane.params(eta)),
        to_natural=lambda **params: plane.natural(_in_plane(**params)),
        ranges={"variance": "positive"},
        closed_form=lambda t: _named(closed_form(t)),
        boundary=boundary._replace(limit=lambda *data: _named(limit(*data))),
        centring=centring._replace(
            params=lambda p, *frame: _named(centring.params(_in_plane(**p), *frame)),
            location=lambda p: _in_plane(**p)["mean"],
        ),
    )
