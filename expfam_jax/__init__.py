"""Batched maximum likelihood for exponential families, from A and T alone."""

import importlib
from types import ModuleType
from typing import TYPE_CHECKING

from expfam_jax import families, latent, special
from expfam_jax.core import support
from expfam_jax.core.centring import Centring
from expfam_jax.core.chunks import Chunks
from expfam_jax.core.definition import Boundary
from expfam_jax.core.factory import family_factory
from expfam_jax.core.family import Family
from expfam_jax.core.form import MeanForm
from expfam_jax.core.prior import Prior
from expfam_jax.core.status import FitWarning, Status
from expfam_jax.families._curved import curved
from expfam_jax.families._product import independent, product
from expfam_jax.families._truncated import truncated
from expfam_jax.latent.conditional import LatentModel
from expfam_jax.latent.em import em
from expfam_jax.latent.reading import Interval
from expfam_jax.latent.result import EMResult
from expfam_jax.mle.fit import fit
from expfam_jax.mle.result import Estimate, FitResult
from expfam_jax.mle.source import summarize
from expfam_jax.mle.summary import Summary
from expfam_jax.regression.glm import glm
from expfam_jax.regression.result import GLMResult

if TYPE_CHECKING:
    from expfam_jax import inference, plot

__version__ = "0.1.0"

__all__ = [
    "Boundary",
    "Centring",
    "Chunks",
    "EMResult",
    "Estimate",
    "Family",
    "FitResult",
    "FitWarning",
    "GLMResult",
    "Interval",
    "LatentModel",
    "MeanForm",
    "Prior",
    "Status",
    "Summary",
    "curved",
    "em",
    "families",
    "family_factory",
    "fit",
    "glm",
    "independent",
    "inference",
    "latent",
    "plot",
    "product",
    "special",
    "summarize",
    "support",
    "truncated",
]


def __getattr__(name: str) -> ModuleType:
    """These two are a third of the time that an import takes, so they wait until they are used."""
    if name not in ("inference", "plot"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return importlib.import_module(f"{__name__}.{name}")


def __dir__() -> list[str]:
    return __all__
