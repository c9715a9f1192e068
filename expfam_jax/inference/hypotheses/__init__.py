"""The likelihood-ratio, score and Wald tests."""

from expfam_jax.inference.hypotheses.ratio import lr_test
from expfam_jax.inference.hypotheses.score import score_test
from expfam_jax.inference.hypotheses.wald import wald_test

__all__ = ["lr_test", "score_test", "wald_test"]
