"""Bayesian updating: exact for the classical conjugate pairs, else by quadrature or Laplace."""

from expfam_jax.inference.bayes._posterior import posterior
from expfam_jax.inference.bayes._result import Posterior

__all__ = ["Posterior", "posterior"]
