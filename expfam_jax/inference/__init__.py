"""What can be asked of a family or a fit."""

from expfam_jax.inference._adjust import adjust_pvalues
from expfam_jax.inference._check import FamilyCheck, check_family
from expfam_jax.inference._compare import compare
from expfam_jax.inference._efficiency import cramer_rao, one_step
from expfam_jax.inference._natural_gradient import natural_gradient
from expfam_jax.inference._outcome import HypothesisTest
from expfam_jax.inference._profile import Profile, profile
from expfam_jax.inference._ratios import likelihood_ratio
from expfam_jax.inference._recognize import Recognition, recognize
from expfam_jax.inference.bayes import Posterior, posterior
from expfam_jax.inference.conditioning import Conditioned, rao_blackwell
from expfam_jax.inference.hypotheses import lr_test, score_test, wald_test
from expfam_jax.inference.resampling import Bootstrap, bootstrap, goodness_of_fit

__all__ = [
    "Bootstrap",
    "Conditioned",
    "FamilyCheck",
    "HypothesisTest",
    "Posterior",
    "Profile",
    "Recognition",
    "adjust_pvalues",
    "bootstrap",
    "check_family",
    "compare",
    "cramer_rao",
    "goodness_of_fit",
    "likelihood_ratio",
    "lr_test",
    "natural_gradient",
    "one_step",
    "posterior",
    "profile",
    "rao_blackwell",
    "recognize",
    "score_test",
    "wald_test",
]
