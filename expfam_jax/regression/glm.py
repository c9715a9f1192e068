"""`glm`: generalised linear models for a batch of responses or designs."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from expfam_jax.core import intake, inversion
from expfam_jax.core.arrangement import Arrangement
from expfam_jax.core.broadcasting import Batched
from expfam_jax.core.family import Family, require_family
from expfam_jax.core.form import Categories
from expfam_jax.core.mode import Mode, enter
from expfam_jax.core.sharding import on_host
from expfam_jax.core.status import Status, warn_of_failures
from expfam_jax.core.tiles import Runs
from expfam_jax.mle.sample import NanPolicy, omits, read_groups
from expfam_jax.regression import arguments, bad_data, reading
from expfam_jax.regression.block import Given, Method, model_of
from expfam_jax.regression.errors import Covariance
from expfam_jax.regression.problem import Description, Problem
from expfam_jax.regression.result import GLMResult
from expfam_jax.regression.solving import solve
from expfam_jax.regression.streaming import source
from expfam_jax.regression.streaming.fit import fit_stream
from expfam_jax.regression.streaming.passes import Passes, row_shapes


def _positive(mode: Mode, value: Any, role: str, *, or_zero: bool = False) -> Any:
    array = intake.floats(mode, value, role)
    if (
        not mode.traced
        and not (good := (array >= 0 if or_zero else array > 0) & (array < np.inf)).all()
    ):
        wanted = "not be negative" if or_zero else "be positive"
        raise ValueError(
            f"{role} must be finite and {wanted}, but holds {array[~good].ravel()[0]}."
        )
    return array


def _ridge(mode: Mode, l2: Any, names: tuple[str, ...]) -> Any:
    if isinstance(l2, int | float) and l2 == 0:
        return None
    l2 = _positive(mode, l2, "l2", or_zero=True)
    if l2.shape[-1:] not in ((), (1,), (len(names),)):
        raise ValueError(
            f"l2 must be a number, or end in an axis of 1 or of {len(names)}, one for each column; "
            f"but has shape {l2.shape}."
        )
    return mode.xp.broadcast_to(l2, (*l2.shape[:-1], len(names)))


def glm(
    family: Family,
    X: Any,
    y: Any = None,
    *,
    link: str | Callable[[jax.Array], jax.Array] | None = None,
    offset: Any = None,
    weights: Any = None,
    var_weights: Any = None,
    trials: Any = None,
    groups: Any = None,
    nan_policy: NanPolicy = "raise",
    dispersion: Method | Any = None,
    cov: Covariance = "model",
    cluster: Any = None,
    l2: Any = 0.0,
    firth: bool = False,
    data: Any = None,
    tol: float | None = None,
    max_iter: int = inversion.DEFAULT_MAX_ITER,
    progress: bool = True,
) -> GLMResult:
    """Regress each response of a batch on its design, with R's conventions.

    Args:
        family: one whose statistic is a number; `normal()`, `gamma()`, `inverse_gaussian()` or
            `negative_binomial()`; or, for the multinomial logit, `categorical` or `multinomial`.
        X: a design shaped `(n, p)` or `(*batch, n, p)`, which gets no intercept; a formula;
            or `Chunks` of pairs `(X, y)`. A large `np.memmap` is streamed too.
        y: the responses, shaped `(*batch, n)`. Each column of a data frame is a fit.
        link: "identity", "log", "logit", "probit", "cloglog", "inverse", "inverse_squared",
            "sqrt", or a monotone JAX function from the predictor to the mean.
        offset: a known part of each row's predictor.
        weights: a frequency for each row. A zero weight removes its row, whatever the row holds.
        var_weights: R's `weights`: each row's variance is divided by its own.
        trials: for `bernoulli()`, the number of trials that each count in `y` is out of.
        groups: a label for each row, in one column or several. There is one fit per label.
        nan_policy: "raise" treats a missing value as bad data; "omit" leaves its row out.
        dispersion: "pearson", "ml", "cox_reid", or a known one for each fit. With a family of
            counts, "pearson" gives a quasi-likelihood.
        cov: "model", or the sandwich "hc0", "hc1" or "hc3".
        cluster: a label for each row, for a sandwich that lets a cluster's rows be dependent.
        l2: adds ½ Σ l2ⱼ βⱼ² to the negative log-likelihood. A single number covers every column,
            the intercept too.
        firth: adds −½ log det of the information, which keeps separated estimates finite.
        data: a data frame or `Chunks` of them, for a formula. Any per-row argument may then be a
            column's name.
        tol: the most rounding error to accept, in standard errors, before a fit is `IMPRECISE`.
        max_iter: the most trial points for one search.
        progress: whether a long stream shows a bar, on a terminal or in a notebook.

    Bad data raises `ValueError` in an unbatched call. Any other failure sets that fit's status,
    and the call issues one `FitWarning`.

    >>> import expfam_jax as ef
    >>> result = ef.glm(ef.families.poisson(), [[1, 0], [1, 0], [1, 1]], [1, 3, 8])
    >>> result.predict([[1, 0], [1, 1]]).round(9)
    array([2., 8.])
    """
    require_family(family, profile=True)
    title, omit = repr(family), omits(nan_policy)
    rows = {"offset": offset, "weights": weights, "var_weights": var_weights, "trials": trials}
    labels = {"cluster": cluster, "groups": groups}
    others = labels | {"dispersion": dispersion, "l2": l2, "firth": firth}
    stream = source.stream_for(family, X, y, data, rows, others, progress)
    with (
        enter(family, X, y, rows, others)
        if stream is None
        else stream.enter(family, rows, others) as mode
    ):
        settings = inversion.settings(mode.dtype, tol, max_iter)
        family, plan, options = arguments.choose(
            family, link, dispersion, cov, cluster is not None, firth, omit
        )
        if stream is None:
            inputs = reading.read_inputs(mode, family, X, y, data, rows | labels, omit)
        else:
            read = source.reader(mode, stream, family, X, omit)
            inputs = read(stream.first())
        arguments.require_one_statistic(family, inputs.event)
        plan, runs = plan._replace(event=inputs.event), Runs(np.array([inputs.rows]))
        if groups is not None:
            runs, axis = read_groups(intake.column(data, groups), inputs.rows, omit)
            inputs = inputs._replace(labels=inputs.labels._replace(groups=axis))

        form, family = family.definition.regression, mode.floats(family)
        known = getattr(form, "dispersion", None)
        if dispersion is not None and not isinstance(dispersion, str):
            known = _positive(mode, dispersion, "dispersion")
        known = mode.floats(1 if known is None or plan.estimated else known)
        ridge = _ridge(mode, l2, inputs.names)
        per_fit = {
            title: Batched.scalars(family).shapes(),
            "dispersion": [known.shape],
            "l2": [] if ridge is None else [ridge.shape[:-1]],
        }
        batch = reading.batch_of(inputs, per_fit)
        arrangement = Arrangement(runs, inputs.rows, inputs.labels)
        if stream is None:
            laid_out = reading.lay_out(mode, family, inputs, arrangement, batch)
        elif batch:
            raise ValueError(source.ONE_FIT)
        else:
            laid_out = row_shapes(inputs, model_of(family, plan).predictors)

        # A quasi-likelihood or a sandwich asks only that the mean be right.
        quasi = dispersion is not None and not plan.size or cov != "model" or cluster is not None
        whole = not quasi and var_weights is None
        columns = np.arange(laid_out.x.shape[-1]) < len(inputs.names)
        if ridge is not None:
            ridge = mode.xp.pad(ridge, [(0, 0)] * (ridge.ndim - 1) + [(0, (~columns).sum())])
        given = Given(family, known, ridge, columns, np.bool_(whole), *settings)
        ranks = (0,) * len(jax.tree.leaves((family, known))) + (1,) * (1 + (ridge is not None))
        given = Batched(given, (*ranks, 0, 0, 0)).with_axes(len(batch))
        classes = (inputs.levels or tuple(range(form.k))) if isinstance(form, Categories) else None
        about = Description(
            plan,
            options,
            title,
            arrangement,
            inputs.names,
            inputs.by_name,
            inputs.coding,
            classes,
            offset if isinstance(offset, str) else offset is not None,
            dispersion is not None and not plan.size and getattr(form, "dispersion", 1) is not None,
        )
        if stream is None:
            result = GLMResult(*solve(mode, Problem(laid_out, given, about), batch))
        else:
            passes = Passes(mode, stream, read, inputs.names, laid_out, plan, given)
            result = fit_stream(passes, about)
        if not mode.traced:
            status = on_host(result.status)
            if status.ndim == 0 and status == Status.BAD_DATA:
                raise ValueError(bad_data.explain(mode, plan, family, inputs, whole))
            warn_of_failures(status, inputs.labels.name)
        return mode.output(result)
