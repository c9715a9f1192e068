"""Models of incomplete data, which `ef.em` fits."""

from expfam_jax.latent._censored import censored
from expfam_jax.latent._exponential_sum import exponential_sum
from expfam_jax.latent._hmm import hmm
from expfam_jax.latent._missing_normal import missing_normal
from expfam_jax.latent._mixture import mixture
from expfam_jax.latent.selection import choose_k

__all__ = ["censored", "choose_k", "exponential_sum", "hmm", "missing_normal", "mixture"]
