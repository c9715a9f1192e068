"""Checking that the options of `glm` suit its family and each other."""

from typing import Any, get_args

from expfam_jax.core.broadcasting import layout_of
from expfam_jax.core.family import Family
from expfam_jax.core.form import Categories, MeanForm
from expfam_jax.families import negative_binomial
from expfam_jax.regression.block import Method, Plan, model_of
from expfam_jax.regression.errors import Covariance, Options
from expfam_jax.regression.links import LINKS
from expfam_jax.regression.models import LinkChoice


def one_of(name: str, value: Any, choices: Any, other: str = "") -> None:
    if not isinstance(value, str) or value not in choices:
        listed = ", ".join(map(repr, choices))
        raise ValueError(f"{name} must be one of {listed}{other}, not {value!r}.")


def _link(family: Family, link: Any) -> LinkChoice:
    form = family.definition.regression
    if isinstance(form, Categories):
        if link not in (None, "logit"):
            raise ValueError(f"The only link of {family!r} is 'logit', not {link!r}.")
        return None
    if link is None:
        return form and form.link
    if not callable(link):
        one_of("link", link, LINKS, " or a JAX function from the predictor to the mean")
    return link


def require_one_statistic(family: Family, event: tuple[int, ...]) -> None:
    definition = family.definition
    if definition.regression is not None:
        return
    if definition.curve or definition.exposure:
        raise ValueError(f"glm needs a full family whose rows are single trials, not {family!r}.")
    if (size := layout_of(family, event).size) != 1:
        raise ValueError(
            f"glm needs a family whose statistic is one number, and that of {family!r} has {size}. "
            "Fix its other parameters, or transform y to suit normal() or gamma()."
        )


def choose(
    family: Family, link: Any, dispersion: Any, cov: Any, clustered: bool, firth: bool, omit: bool
) -> tuple[Family, Plan, Options]:
    """The family for the kernels, and what they are to do."""
    one_of("cov", cov, get_args(Covariance))
    method: Any = dispersion if isinstance(dispersion, str) else None
    if method is not None:
        one_of("dispersion", method, get_args(Method), " or numbers")
    size: Method | None = None
    if family.definition.profile:
        if dispersion is not None and method not in ("ml", "cox_reid"):
            raise ValueError(
                "With its size free, the negative binomial takes dispersion='ml' or 'cox_reid'. "
                "For a known dispersion α, use negative_binomial(size=1 / α)."
            )
        family, size, method = negative_binomial(1.0), method or "ml", None
    form = family.definition.regression
    has_one = isinstance(form, MeanForm) and form.dispersion is None
    if method in ("ml", "cox_reid") and not has_one:
        raise ValueError(
            f"The likelihood of {family!r} has no dispersion to estimate. For a quasi-likelihood, "
            "pass dispersion='pearson'."
        )
    method = "pearson" if has_one and dispersion is None else method
    plan = Plan(_link(family, link), (), omit, method is not None, size, bool(firth))
    if cov == "hc3" and (clustered or isinstance(form, Categories)):
        raise ValueError(
            "cov='hc3' is for single rows with one predictor each. Use 'hc0' or 'hc1'."
        )
    if firth and (size or has_one and method):
        raise ValueError(
            "Firth's penalty depends on the dispersion, so that must be known: give dispersion= "
            "a number, or the negative binomial a size."
        )
    if firth and form and isinstance(plan.link, str) and model_of(family, plan).walled:
        raise ValueError(
            f"Firth's penalty is unbounded where the {plan.link} link reaches the end of the "
            "mean's range. Use a link that does not."
        )
    return family, plan, Options(method, cov)
