"""The parametric bootstrap: drawing samples from each fit, and refitting them as one batch."""

from expfam_jax.inference.resampling.bootstrap import Bootstrap, bootstrap
from expfam_jax.inference.resampling.goodness import goodness_of_fit

__all__ = ["Bootstrap", "bootstrap", "goodness_of_fit"]
