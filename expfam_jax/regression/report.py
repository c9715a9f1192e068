"""A `GLMResult` as a table and as text."""

from typing import Any

import numpy as np

from expfam_jax.core import tables
from expfam_jax.core.status import Status
from expfam_jax.regression.problem import Description, Problem

_Result = Any  # a GLMResult, which is built on this module

_METHODS = {"pearson": "Pearson's", "ml": "maximum likelihood", "cox_reid": "Cox-Reid"}


def _model(about: Description) -> str:
    link = about.plan.link or ("logit" if about.classes else "natural")
    return f"{about.title}, {link if isinstance(link, str) else 'own'} link"


def _terms(about: Description) -> tables.Table:
    names = np.array(about.names, object)
    if not about.classes:
        return {"term": names}
    classes = np.fromiter(about.classes[1:], object)
    return {"class": classes.repeat(len(names)), "term": np.tile(names, len(classes))}


def long_table(result: _Result, about: Description) -> tables.Table:
    terms, fits = _terms(about), result.status.size
    per_fit = len(terms["term"])
    numbers = {name: np.tile(values, fits) for name, values in terms.items()}
    numbers |= {name: np.ravel(getattr(result, name)) for name in ("coef", "stderr", "statistic")}
    numbers["pvalue"] = np.ravel(result.pvalues)
    numbers["status"] = tables.status_names(result.status).repeat(per_fit)
    labels = about.labels.table(result.status.shape)
    return tables.with_labels({name: a.repeat(per_fit) for name, a in labels.items()}, numbers)


def headline(result: _Result, about: Description) -> str:
    status: Any = result.status
    if not result._is_concrete:
        return f"GLMResult({_model(about)})"
    if status.ndim:
        counts = tables.status_counts(result.status)
        return f"GLMResult({_model(about)}, batch={status.shape}, {counts})"
    pairs = list(zip(_terms(about)["term"], np.ravel(result.coef), strict=True))
    values = ", ".join(f"{name}={value:.6g}" for name, value in pairs[:8]) + ", ..." * (
        len(pairs) > 8
    )
    return f"GLMResult({_model(about)}, {Status(int(status)).name}, {values})"


def summary(result: _Result, problem: Problem) -> str:
    about, clustered = problem.about, problem.data.cluster is not None
    advice, plan = tables.advice(result.status), about.plan
    if result.status.ndim:
        return tables.report(repr(result), long_table(result, about), advice)
    letter = "t" if plan.estimated else "z"
    columns = {
        "Estimate": result.coef,
        "Std. Error": result.stderr,
        f"{letter} value": result.statistic,
        f"Pr(>|{letter}|)": result.pvalues,
    }
    table = _terms(about) | {name: np.ravel(values) for name, values in columns.items()}
    model = (
        _model(about)
        + ", Firth's penalty" * plan.firth
        + ", ridge" * (problem.given.l2 is not None)
    )
    title = [about.coding.formula] if about.coding else []
    title.append(f"{model}: {Status(int(result.status)).name}, n = {result.n:g}")
    method = _METHODS.get(about.options.dispersion or "", "known")
    notes = ["", f"Dispersion: {result.dispersion:.6g} ({method})"]
    if plan.size:
        notes[1] = (
            f"Size: {result.size:.6g}, error {result.size_stderr:.6g} ({_METHODS[plan.size]})"
        )
    if clustered or about.options.cov != "model":
        kind = "" if about.options.cov == "model" else f" {about.options.cov.upper()}"
        notes.append(f"Standard errors:{kind} sandwich{' by cluster' * clustered}")
    notes += [
        f"Null deviance: {result.null_deviance:.6g}",
        f"Residual deviance: {result.deviance:.6g} on {result.df_residual:g} degrees of freedom",
        f"Log-likelihood {result.log_likelihood:.6g}, AIC {result.aic:.6g}, BIC {result.bic:.6g}",
    ]
    return tables.report("\n".join([*title, ""]), table, notes + advice, whole=True)
