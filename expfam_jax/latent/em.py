"""`em`: maximum likelihood from incomplete data, for a batch of samples."""

import dataclasses
import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from expfam_jax.core import intake
from expfam_jax.core.arrangement import Arrangement
from expfam_jax.core.broadcasting import Batched, batch_shape
from expfam_jax.core.chunks import Chunk, Chunks, Stream, stream_of
from expfam_jax.core.family import Family
from expfam_jax.core.mode import Mode, enter
from expfam_jax.core.prior import Prior
from expfam_jax.core.sharding import on_host
from expfam_jax.core.status import Status, warn, warn_of_failures
from expfam_jax.core.tiles import Runs
from expfam_jax.latent import online, reading, streamed, windows
from expfam_jax.latent.kernels import Plan
from expfam_jax.latent.model import Model
from expfam_jax.latent.passes import StreamPasses
from expfam_jax.latent.result import EMResult
from expfam_jax.latent.solving import DEFAULT_MAX_ITER, Options, Problem, solve
from expfam_jax.mle.priors import read_prior
from expfam_jax.mle.sample import NanPolicy, omits, read_groups

_MOST_STATISTICS = 2**19  # of one member: T is held for a chunk of rows
_MOST_PARAMETERS = 2**22  # of all the restarts of one fit, each of which holds two dozen copies


def _check_size(model: Model, restarts: int) -> None:
    if model.statistic.size > _MOST_STATISTICS:
        raise ValueError(
            f"em is limited to {_MOST_STATISTICS:,} statistics for each member, and on rows of "
            f"shape {model.event} {model!r} has {model.statistic.size:,}."
        )
    if restarts * model.size > _MOST_PARAMETERS:
        raise ValueError(
            f"em is limited to {_MOST_PARAMETERS:,} parameters in all the restarts of a fit, and "
            f"this has {restarts:,} of {model.size:,} each. Lower k or restarts, or give init=."
        )


def _flat_prior(mode: Mode, prior: Batched, ndim: int) -> Prior:
    given = prior.with_axes(ndim)
    leaves = jax.tree.leaves(given.statistic)
    lead = np.broadcast_shapes(*(leaf.shape[:ndim] for leaf in leaves))
    parts = [mode.xp.broadcast_to(a, lead + a.shape[ndim:]).reshape(*lead, -1) for a in leaves]
    return Prior(mode.xp.concatenate(parts, -1), given.count)


def _pose(
    mode: Mode,
    plan: Plan,
    model: Model,
    init: Any,
    prior: Prior | None,
    data: Any,
    groups: Any,
    x: Any,
    weights: Any,
    lengths: Any,
) -> tuple[reading.Given, Problem]:
    given = reading.read(mode, mode.floats(model), x, weights, lengths, data)
    model, labels, runs = given.model, given.labels, Runs(np.array([given.length]))
    _check_size(model, plan.restarts)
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
    return given, Problem(
        plan,
        batch,
        arrangement,
        reading.keep(mode, given, arrangement, batch),
        Batched.scalars(model).with_axes(ndim),
        named and named.with_axes(ndim),
        priors and _flat_prior(mode, priors, ndim),
        allowed,
    )


def _stream_for(
    model: Model, rows: Chunk, groups: Any, data: Any, is_online: bool, progress: bool
) -> Stream | None:
    sources = [source for source in (rows["x"], data) if isinstance(source, Chunks)]
    if sources and groups is not None:
        raise TypeError("em fits one model to a stream, so it cannot take groups= with chunks.")
    if is_online and not sources:
        raise TypeError("Online EM takes a step at each chunk, so step_size= needs ef.Chunks.")
    whole = model.has_sequences  # whose weights may be one for each sequence
    return stream_of(
        rows,
        data,
        title="em",
        progress=progress,
        axes={
            "x": -1 if model.takes_intervals else -1 - model.event_ndim,
            "weights": None if whole else -1,
            "lengths": None,
        },
        once=is_online and sources[0].is_one_shot,
        files=groups is None
        and rows["lengths"] is None
        and not (whole or model.family.definition.is_complex),
        cuts=not (whole or is_online),
        pairs=model.family.definition.is_complex,
    )


def _solve(mode: Mode, problem: Problem, options: Options, explain: Callable[[], str]) -> EMResult:
    if windows.suit(mode, problem.model, problem.batch, problem.arrangement.length):
        passes = windows.Windows(
            mode, problem.model, problem.plan.omit, problem.rows, many_passes=True
        )
        found = streamed.solve(passes, problem, options, explain)
    else:
        found = solve(mode, problem, options, None if mode.traced or problem.batch else explain)
    if reading.is_lent(mode, problem.rows.x, problem.batch):
        found = dataclasses.replace(found, _checksum=reading.checksum(problem.rows.x))
    return found


def _has_stumbled(found: EMResult, max_iter: int) -> bool:
    return ((on_host(found.status) == Status.MAX_ITER) & (on_host(found.n_iter) < max_iter)).any()


def _report(found: EMResult, is_online: bool) -> None:
    status = on_host(found.status)
    if is_online and status == Status.MAX_ITER:
        return warn(online.UNVERIFIED)
    if (
        (status == Status.MAX_ITER) & np.isnan(on_host(found.log_likelihood))
    ).all() and status.size:
        raise ValueError(
            "The log-likelihood is not finite at the start. Give an init= inside the model's "
            "domain, under which every row can occur."
        )
    return warn_of_failures(status, found._labels.name)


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
    step_size: online.Schedule | float | None = None,
) -> EMResult:
    """Fit a latent model by EM to each sample of a batch.

    Args:
        model: one from `ef.latent`, or an `ef.LatentModel`.
        x: the rows, as for `fit`; for `censored`, an `ef.Interval`. `Chunks` give one fit.
        weights: a frequency for each row. For an `hmm` they count whole sequences.
        groups: a label for each row, in one column or several. There is one fit per label.
        lengths: for an `hmm`, those of the sequences that the rows were joined from. With chunks
            it is a key of each, and without it each chunk is one sequence.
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
        data: a data frame, or `Chunks`. `x`, `weights` and `groups` may then name its columns.
        step_size: for online EM on `Chunks`, the share of each new chunk in the running totals: a
            number, or a function of the step such as an optax schedule.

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
    options, is_online = Options(seed, tol, max_iter, history, progress), step_size is not None
    rows = {"x": x, "weights": weights, "lengths": lengths}
    if stream := _stream_for(model, rows, groups, data, is_online, progress):
        with stream.enter(model, prior, init, seed) as mode:
            problem = _pose(mode, plan, model, init, prior, None, None, **stream.first())[1]
            if not problem.batch:
                labels = problem.arrangement.labels
                passes = StreamPasses(mode, stream, problem.model, labels, plan.omit)
                if step_size is None:
                    found = streamed.solve(passes, problem, options)
                else:
                    found = online.solve(passes, problem, options, step_size)
                _report(found, is_online)
                return mode.output(found)
        if not stream.is_file:
            raise ValueError(
                f"em fits one model to a stream, but the first chunk and the other arguments make "
                f"a batch of shape {problem.batch}. Under a family of numbers, x must be flat."
            )
    with enter(model, x, weights, groups, prior, init, seed) as mode:
        if history and mode.traced:
            raise TypeError("A history cannot be recorded inside jit, vmap or grad.")
        given, problem = _pose(mode, plan, model, init, prior, data, groups, **rows)
        explain = functools.partial(
            reading.explain, given.model, given.rows.tree, plan.omit, mode.dtype
        )
        found = _solve(mode, problem, options, explain)
        if not mode.traced:
            if (surer := problem.model.surer()) and _has_stumbled(found, max_iter):
                found = _solve(mode, problem._replace(model=surer), options, explain)
            _report(found, is_online)
        return mode.output(found)
