"""`rao_blackwell`: the mean of an estimator given the sufficient statistic."""

from expfam_jax.inference.conditioning._rao_blackwell import rao_blackwell
from expfam_jax.inference.conditioning._result import Conditioned

__all__ = ["Conditioned", "rao_blackwell"]
