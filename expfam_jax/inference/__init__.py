"""What can be asked of a family or a fit."""

from expfam_jax.inference._check import FamilyCheck, check_family

__all__ = ["FamilyCheck", "check_family"]
