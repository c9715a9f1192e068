"""`em`: maximum likelihood from incomplete data, for a batch of samples."""

import dataclasses
import math
import operator
from typing import Any

import jax
import numpy as np
from jax import lax

from expfam_jax.core import intake
from expfam_jax.core.arrangement import Arrangement, flatten
from expfam_jax.core.broadcasting import Batched, batch_shape, reshape_batch
from expfam_jax.core.family import Family
from expfam_jax.core.mode import Mode, enter
from expfam_jax.core.prior import Prior
from expfam_jax.core.status import Status, also_bad, warn_of_failures
from expfam_jax.core.tiles import Runs
from expfam_jax.latent import driver, evaluation, information, kernels, reading, search, survey
from expfam_jax.latent import history as _history
from expfam_jax.latent.kernels import Plan, Solution
from expfam_jax.latent.model import Model
from expfam_jax.latent.result import EMResult
from expfam_jax.mle.priors import read_prior
from expfam_jax.mle.sample import NanPolicy, omits, read_groups

DEFAULT_MAX_ITER = 10_000


def _flat_prior(mode: Mode, prior: Batched, ndim: int) -> Prior:
    given = prior.with_axes(ndim)
    leaves = jax.tree.leaves(given.statistic)
    lead = np.broadcast_shapes(*(leaf.shape[:ndim] for leaf in leaves))
    parts = [mode.xp.broadcast_to(a, lead + a.shape[ndim:]).reshape(*lead, -1) for a in leaves]
    return Prior(mode.xp.concatenate(parts, -1), given.count)


def _explain(model: Model, given: reading.Given, omit: bool, dtype: np.dtype) -> str:
    """Why an unbatched sample cannot be fitted: the first bad row, its value and the cause."""
    x, weights = np.asarray(given.rows.tree.x, dtype), given.rows.tree.weight
    weights = np.ones(len(x)) if weights is None else np.asarray(weights)
    missing, possible = (
        np.asarray(jax.vmap(f)(jax.numpy.asarray(x))) for f in (model.is_missing, model.is_possible)
    )
    kept = (weights != 0) & ~(missing & (omit or model.has_gaps)) & ~(omit & np.isnan(weights))
    causes = {
        "a missing value (NaN). Pass nan_policy='omit' to leave such rows out": missing,
        "whose weight is {weight}, but a weight must be finite and not negative": ~(
            np.isfinite(weights) & (weights >= 0)
        ),
        "but for {model} it must be {requirement}": ~possible,
    }
    [bad] = np.nonzero(kept & np.any(list(causes.values()), axis=0))
    if not len(bad):
        return (
            f"The sums of the weights or of log h overflow {dtype}."
            if kept.any()
            else "There are no rows to fit."
        )
    cause = next(text for text, rows in causes.items() if rows[bad[0]])
    cause = cause.format(weight=weights[bad[0]], model=model, requirement=model.requirement)
    return f"In row {bad[0]}, x is {x[bad[0]]}, {cause}.{also_bad(bad)}"


def _judge_flatness(found: Solution, rate: Any, n: Any, status: Status, xp: Any) -> Solution:
    """EM also comes to rest where the likelihood is flat, at a saddle, and on a slope too gentle
    for the floats. n (1 − rate) is how many complete rows the least information is worth.
    """
    least, rounding = (1e-4, 1e-12) if rate.dtype.itemsize == 8 else (0.02, 2e-4)
    converged, gap = found.status == Status.CONVERGED, 1 - rate
    flat = converged & (abs(gap) * n <= least)
    blurred = converged & ~flat & (abs(gap) <= rounding)
    saddle = converged & ~flat & (gap < -rounding)
    silent = kernels.silence(found, ~(flat | blurred))
    ending = xp.select(
        [flat, blurred, saddle],
        [int(s) for s in (status, Status.IMPRECISE, Status.MAX_ITER)],
        found.status,
    )
    value = xp.where(blurred, np.nan, found.log_likelihood)
    return jax.tree.map(
        xp.asarray, silent._replace(status=ending.astype(np.int32), log_likelihood=value)
    )


def em(
    model: Model,
    x: Any,
    *,
    weights: Any = None,
    groups: Any = None,
    lengths: Any = None,
    nan_policy: NanPolicy = "raise",
    prior: Prior | None = None,
    init: Any = None,
    restarts: int | None = None,
    seed: Any = 0,
    max_iter: int = DEFAULT_MAX_ITER,
    tol: float | None = None,
    accelerate: bool = True,
    history: bool = False,
    progress: bool = True,
    data: Any = None,
) -> EMResult:
    """Fit a latent model by EM to each sample of a batch.

    Args:
        model: one from `ef.latent`, or an `ef.LatentModel`.
        x: the rows, as for `fit`; for `censored`, an `ef.Interval`.
        weights: a frequency for each row. For an `hmm` they count whole sequences.
        groups: a label for each row, in one column or several. There is one fit per label.
        lengths: for an `hmm`, those of the sequences that the rows were joined from.
        nan_policy: "raise" treats a missing value as bad data. "omit" leaves its row out; in a
            sequence, the step is then one that was not observed.
        prior: a conjugate prior on each member of the family. It rules out a collapse.
        init: parameters in the form of `.params`. There is then one run, which keeps their order.
        restarts: the runs for each fit: by default 16 for a mixture or an hmm.
        seed: an integer or a JAX key, for the starts.
        max_iter: the most E-steps in one run.
        tol: the distance to the maximum at which to stop, in standard errors: by default 1e-5 in
            float64 and 0.01 in float32. With 0, exactly `max_iter` steps are taken.
        accelerate: False takes plain EM steps.
        history: whether to record the winning run's path.
        progress: whether a long run shows a bar, on a terminal or in a notebook.
        data: a data frame. `x`, `weights` and `groups` may then be names of its columns.

    Bad data raises `ValueError` in an unbatched call. Any other failure sets that fit's status,
    and the call issues one `FitWarning`.
    """
    if not isinstance(model, Model):
        hint = " To fit a family to complete data, use ef.fit." * isinstance(model, Family)
        raise TypeError(f"model must come from ef.latent, or be an ef.LatentModel.{hint}")
    if init is not None and restarts not in (None, 1):
        raise ValueError("With init there is one run, so restarts cannot be given too.")
    restarts = 1 if init is not None else model.restarts if restarts is None else restarts
    if min(operator.index(restarts), operator.index(max_iter)) < 1 or not (
        tol is None or 0 <= tol < math.inf
    ):
        raise ValueError("restarts and max_iter must be at least 1, and tol must not be negative.")
    plan = Plan(omits(nan_policy), bool(accelerate), int(restarts))
    with enter(model, x, weights, groups, prior, init, seed) as mode:
        if history and mode.traced:
            raise TypeError("A history cannot be recorded inside jit, vmap or grad.")
        given = reading.read(mode, mode.floats(model), x, weights, lengths, data)
        model, labels, runs = given.model, given.labels, Runs(np.array([given.length]))
        named = None if init is None else reading.read_params(mode, model, init, "init")
        priors = None if prior is None else read_prior(mode, model.family, model.event, prior)
        batch = batch_shape(*given.rows.shapes())
        if groups is not None:
            runs, axis = read_groups(intake.column(data, groups), given.length, plan.omit)
            labels, batch = labels._replace(groups=axis), (*batch, len(axis))
        per_fit = [part for part in (Batched.scalars(model), named, priors) if part is not None]
        wide = batch_shape(batch, *(shape for part in per_fit for shape in part.shapes()))
        if any(
            axis is not None and len(axis) != n
            for axis, n in zip(labels.axes(len(wide)), wide, strict=True)
        ):
            raise ValueError(f"The per-fit arguments do not fit the groups or columns: {batch}.")
        batch, ndim, arrangement = wide, len(wide), Arrangement(runs, given.length, labels)
        if named is not None and not mode.traced:
            model.check_init(named.with_axes(ndim), ndim)
        if given.length == 1 and model.k > 1 and math.prod(batch) > 1 and prior is None:
            raise ValueError(
                f"x is read as {math.prod(batch):,} samples of one row each. Under a family of "
                "numbers the rows are on the last axis, so pass a column as x[:, 0]."
            )
        allowed = reading.allowed(mode, model, named, ndim)
        if model.has_sequences and named is not None and (mode.traced or not allowed.all()):
            model = dataclasses.replace(model, has_zeros=True)
        model, rows = (
            Batched.scalars(model).with_axes(ndim),
            reading.keep(mode, given, arrangement, batch),
        )
        table = arrangement.table(mode, rows, batch, math.prod(model.event))
        flat_model, flat_init, flat_prior, allowed = flatten(
            mode,
            (
                model,
                named and named.with_axes(ndim),
                priors and _flat_prior(mode, priors, ndim),
                allowed,
            ),
            batch,
        )

        plain = lax.stop_gradient if mode.traced else lambda tree: tree
        fixed = table._replace(rows=plain(table.rows))
        kernel = evaluation.kernel(survey.survey, (plan.omit,), model)
        setting = fixed.map(kernel, plain((flat_model, flat_prior, allowed)))[0]
        if not (mode.traced or batch or setting.valid[0]):
            raise ValueError(_explain(given.model, given, plan.omit, mode.dtype))
        key = jax.random.key(seed) if isinstance(seed, int | np.integer) else seed
        key = key if key.dtype == np.uint32 else jax.random.key_data(key)
        bar, path = search.Progress(progress), []
        task = search.Search(
            plan,
            fixed,
            plain(flat_model),
            setting,
            plain(flat_init),
            mode.xp.asarray(key)[None],
            driver.default_tol(mode.dtype) if tol is None else tol,
            max_iter,
            bar,
            (lambda runs: path.append(_history.glimpse(runs))) if history else None,
        )
        try:
            found = search.run(task)
        finally:
            bar.close()
        if model.flat is not None:
            kernel = evaluation.kernel(information.information, (plan.omit,), model)
            rate = fixed.map(kernel, (task.model, setting, found.at, found.params))[0].rate
            found = _judge_flatness(found, rate, setting.n, model.flat, mode.xp)
        if mode.traced:
            kernel = evaluation.kernel(kernels.attach, (plan,), model)
            found = table.map(kernel, (flat_model, flat_prior, setting, found))[0]
        recorded = _history.assemble(path, flat_model, setting, init is None) if history else None
        found, setting, recorded = reshape_batch((found, setting, recorded), 1, batch)
        if not mode.traced:
            status = np.asarray(found.status)
            if ((status == Status.MAX_ITER) & np.isnan(found.log_likelihood)).all() and status.size:
                raise ValueError(
                    "The log-likelihood is not finite at the start. Give an init= inside the "
                    "model's domain, under which every row can occur."
                )
            warn_of_failures(status, labels.name)
        return mode.output(EMResult(model, found, setting, rows, recorded, arrangement, plan.omit))
