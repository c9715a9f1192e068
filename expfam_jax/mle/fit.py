"""`fit`: maximum likelihood for a batch of samples."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from expfam_jax.core import inversion
from expfam_jax.core.batching import map_fits, run_in_turn
from expfam_jax.core.broadcasting import Batched, batch_shape, reshape_batch
from expfam_jax.core.centring import Frame
from expfam_jax.core.definition import Definition, Layout, each_fit, inner
from expfam_jax.core.family import Family, require_a_start, require_family
from expfam_jax.core.gradients import gate
from expfam_jax.core.measure import has_atom
from expfam_jax.core.mode import Mode
from expfam_jax.core.prior import Prior
from expfam_jax.core.problem import Problem, Solution
from expfam_jax.core.sharding import on_host
from expfam_jax.core.status import Status, warn_of_failures
from expfam_jax.core.tiles import Reduction, as_a_block
from expfam_jax.mle.moments import Moments, mean_log_density
from expfam_jax.mle.negative_binomial import fit_table, fit_with_size
from expfam_jax.mle.priors import blame_prior, pose, read_prior
from expfam_jax.mle.result import FitResult
from expfam_jax.mle.sample import NanPolicy, Sample
from expfam_jax.mle.source import Source, read_source
from expfam_jax.mle.summary import Summary, reductions, summarize_sample
from expfam_jax.mle.tallies import tally, tally_of
from expfam_jax.mle.uncertainty import Fitted

_WORTH_A_TALLY = 1024  # rows in a fit: past this, few of its counts are distinct


def _log_likelihood(
    definition: Definition, moments: Moments, target: Any, frame: Frame, s: Solution
) -> Float[Array, ""]:
    """Of the data alone, though `target` may hold a prior."""
    eta = definition.within(frame).eta(s.local)
    if definition.full.log_density:
        total = moments.count * mean_log_density(definition.full, moments, eta)
        if definition.support and has_atom(definition.support):  # in the limit it is certain
            return jnp.where((s.status == Status.NO_MLE) & (moments.low == moments.high), 0, total)
        return total
    excess = jax.tree.map(jnp.subtract, moments.statistic, target)
    per_row = jnp.where(jnp.isinf(s.value), 0, inner(eta, excess)) - s.value
    return moments.mass * per_row + moments.count * (moments.log_h - jnp.log(frame.scale).sum())


def _fit_block(
    traced: bool,
    family: Family,
    moments: Moments,
    prior: Prior | None,
    tol: Float[Array, ""],
    max_iter: Int[Array, ""],
) -> Fitted:
    problem = Problem(family, *each_fit(pose, family, moments, prior))
    s = inversion.solve(problem, tol, max_iter)
    if traced:
        family, moments, prior = gate(s.status == Status.CONVERGED, (family, moments, prior))
        problem = Problem(family, *each_fit(pose, family, moments, prior))
        s = inversion.attach(problem, s)
    log_likelihood = each_fit(_log_likelihood, family, moments, problem.target, problem.frame, s)
    definition = family.definition
    solves_for_mean = definition.closed_form or definition.minimal and definition.steep
    return Fitted(
        status=s.status,
        n_iter=s.n_iter,
        params=s.params,
        eta=s.eta,
        log_likelihood=log_likelihood,
        n=None,  # type: ignore[arg-type]  # the summary's array is put here, which saves a copy
        mass=problem.mass,
        frame=problem.frame,
        local=s.local,
        drift=None if definition.limits_are_spikes else s.drift,
        free=s.free,
        target=None if solves_for_mean and not definition.curve else problem.target,
    )


def fit_summary(
    mode: Mode, summary: Summary, prior: Batched | None, settings: tuple[Any, Any]
) -> FitResult:
    batch = summary.n.shape
    fits: tuple[Any, ...] = (summary.family, summary._moments, None)
    if prior is not None:
        given, batch = Batched.leading(fits, len(batch)), batch_shape(batch, *prior.shapes())
        axes = zip(summary._labels.axes(len(batch)), batch, strict=True)
        if any(axis is not None and len(axis) != size for axis, size in axes):
            raise ValueError(
                f"The prior's batch does not fit the groups or columns: {summary.n.shape}."
            )
        fits = (*given.spread(mode, batch)[:2], prior.spread(mode, batch))
    layout = Layout.of(fits[1].statistic, len(batch))
    fitted = map_fits(
        mode,
        _fit_block,
        reshape_batch(fits, len(batch), (math.prod(batch),)),
        cost=inversion.cost(summary.family.definition, layout),
        static=(mode.traced,),
        shared=settings,
    )
    kept = jax.tree.map(mode.xp.array, fits[2])  # a copy, since the caller may change the arrays
    fitted = reshape_batch(fitted, 1, batch)._replace(n=fits[1].count, prior=kept)
    return FitResult(fits[0], fitted, summary._labels)


def _summary_block(
    reduction: Reduction, family: Family, rows: Any, present: Array, settings: tuple[Any, Any]
) -> tuple[Any, ...]:
    """The arguments of `_fit_block`, as `fit_summary` gives them, so that it compiles once."""
    return family, reduction.kernel(*reduction.static, family, rows, present), None, *settings


def _fit_short(
    mode: Mode, family: Family, sample: Sample, reduction: Reduction, settings: tuple[Any, Any]
) -> FitResult:
    family = mode.floats(family)
    steps = (_summary_block, (reduction,)), (_fit_block, (mode.traced,))
    block = as_a_block(mode, family, (sample.x, sample.weights))
    (_, moments, *_), fitted = run_in_turn(steps, (*block, settings))
    return FitResult(family, reshape_batch(fitted._replace(n=moments.count), 1, ()), sample.labels)


def fit_sample(
    mode: Mode, family: Family, sample: Sample, prior: Batched | None, settings: tuple[Any, Any]
) -> FitResult:
    """`fit` for arguments that have been read. It neither raises for bad data nor warns."""
    if not family.definition.profile:
        if mode.on_host and prior is None and not sample.batch:
            reduction, _ = reductions(mode, family, sample)
            if 0 < len(sample.x) <= reduction.widest // 4:
                return _fit_short(mode, family, sample, reduction, settings)
        return fit_summary(mode, summarize_sample(mode, family, sample), prior, settings)
    sizes = sample.runs.sizes
    if mode.on_host and sample.x.size and sizes.sum() > _WORTH_A_TALLY * len(sizes) > 0:
        return fit_table(tally_of(sample).table(mode), False, settings, sample.batch, sample.labels)
    return fit_with_size(mode, sample, settings)


def _fit_source(source: Source, prior: Batched | None, settings: tuple[Any, Any]) -> FitResult:
    mode, family, given, stream, nan_policy = source
    if stream and family.definition.profile:
        found = tally(mode, family, stream, nan_policy)
        return fit_table(found.table(mode), False, settings, found.batch, found.labels)
    if stream or isinstance(given, Summary):
        return fit_summary(mode, source.summary(), prior, settings)
    return fit_sample(mode, family, given, prior, settings)


def fit(
    family: Family,
    x: Any,
    *,
    weights: Any = None,
    groups: Any = None,
    nan_policy: NanPolicy = "raise",
    prior: Prior | None = None,
    data: Any = None,
    tol: float | None = None,
    max_iter: int = inversion.DEFAULT_MAX_ITER,
    progress: bool = True,
) -> FitResult:
    """Fit `family` by maximum likelihood to each sample of a batch.

    Args:
        x: an array shaped `(*batch, n, *event)`; a series; a data frame, each column of which is
            a fit under a scalar family; a `Summary`; or `Chunks`.
        weights: a frequency for each row, shaped `(*batch, n)` or broadcastable to it. A zero
            weight removes its row, whatever the row holds.
        groups: a label for each row, in one column or several. There is one fit per label, on
            the last batch axis, in sorted order.
        nan_policy: "raise" treats a missing value as bad data; "omit" leaves its row out.
        prior: a conjugate prior. The fit is then the posterior mode in η.
        data: a data frame, or `Chunks`. `x`, `weights` and `groups` may then name its columns.
        tol: the most rounding error to accept, in standard errors, before a fit is `IMPRECISE`:
            by default 1e-5 in float64 and 0.05 in float32.
        max_iter: the most trial points for one fit.
        progress: whether a long stream shows a bar, on a terminal or in a notebook.

    Bad data raises `ValueError` in an unbatched call. Any other failure sets that fit's status,
    and the call issues one `FitWarning`.

    >>> import expfam_jax as ef
    >>> result = ef.fit(ef.families.poisson(), [2, 4, 9, 1], groups=["a", "a", "b", "b"])
    >>> result.groups.tolist(), result.params["rate"].tolist()
    (['a', 'b'], [3.0, 5.0])
    """
    require_family(family, profile=prior is None and not isinstance(x, Summary))
    with read_source(
        "fit", family, x, weights, groups, nan_policy, data, prior, progress
    ) as source:
        mode = source.mode
        tol = inversion.promised_tol(mode.dtype) if tol is None else tol
        settings = inversion.settings(mode.dtype, tol, max_iter)
        priors = None if prior is None else read_prior(mode, family, source.event, prior)
        result = _fit_source(source, priors, settings)
        if not mode.traced and result.status.any():  # which spares a GPU from sending them all
            status = on_host(result.status)
            source.refuse_alone(status == Status.BAD_DATA)
            require_a_start(status, on_host(result.n_iter))
            if priors is not None:
                blame_prior(mode, family, priors, status)
            warn_of_failures(status, result._labels.name)
        return mode.output(result)
