"""Pictures of results. Each takes `ax=` and returns the axes. They need matplotlib."""

from expfam_jax.plot._density import components, density
from expfam_jax.plot._forest import forest
from expfam_jax.plot._history import em_likelihood, em_parameters, error_ratio
from expfam_jax.plot._profile import profile
from expfam_jax.plot._qq import qq
from expfam_jax.plot._residuals import residuals
from expfam_jax.plot._states import states
from expfam_jax.plot._surface import likelihood_surface

__all__ = [
    "components",
    "density",
    "em_likelihood",
    "em_parameters",
    "error_ratio",
    "forest",
    "likelihood_surface",
    "profile",
    "qq",
    "residuals",
    "states",
]
