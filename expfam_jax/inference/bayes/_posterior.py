"""`posterior`: Bayes' rule for a batch of samples."""

from collections.abc import Callable
from typing import Any, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from expfam_jax.core.broadcasting import Batched, apply, layout_of, reshape_batch
from expfam_jax.core.definition import Definition
from expfam_jax.core.family import Family, require_family
from expfam_jax.core.mode import Mode
from expfam_jax.core.prior import Prior
from expfam_jax.inference.bayes import _failures
from expfam_jax.inference.bayes._exact import has_exact_law
from expfam_jax.inference.bayes._knowledge import first_update, flat, in_mode, next_update
from expfam_jax.inference.bayes._lines import MAX_PARAMETERS
from expfam_jax.inference.bayes._result import ConjugatePosterior, Posterior
from expfam_jax.inference.bayes._solved import Method, solve
from expfam_jax.inference.bayes._target import Knowledge, LogPrior
from expfam_jax.mle.moments import Moments, restate
from expfam_jax.mle.priors import blame_prior, read_prior
from expfam_jax.mle.sample import NanPolicy
from expfam_jax.mle.source import read_source


def _choose(
    method: Method | None, family: Family, event: tuple[int, ...], conjugate: bool
) -> Method:
    if method not in (None, *get_args(Method)):
        raise ValueError(f"method must be 'exact', 'quadrature' or 'laplace', not {method!r}.")
    layout = layout_of(family, event, "point")
    is_known, is_small = conjugate and has_exact_law(family), layout.size <= MAX_PARAMETERS
    if method == "exact" and not is_known:
        cause = f"{family!r} has" if conjugate else "a prior that is a function gives"
        raise ValueError(f"method='exact' needs a closed form, but {cause} none.")
    if method == "quadrature" and not is_small:
        raise ValueError(
            f"Quadrature is limited to {MAX_PARAMETERS} parameters; the family has {layout.size:,}."
        )
    method = method or ("exact" if is_known else "quadrature" if is_small else "laplace")
    if method != "exact":
        layout.require_dense()
    return method


def _updated(definition: Definition, origin: Prior, moments: Moments) -> tuple[PyTree, Array]:
    """The raw statistic and the count of the real and the imagined rows together."""
    full, count = definition.full, origin.count + moments.mass + 0 * moments.count
    real, _ = restate(full, moments.statistic, moments.log_h, moments.frame(full))
    total = jnp.where(count == 0, 1, count)
    kept = jnp.where(count == 0, 1, origin.count / total)

    def joined(real: Array, imagined: Array) -> Array:
        return moments.mass / total * real + kept * imagined

    return jax.tree.map(joined, real, origin.statistic), count


def _as_prior(mode: Mode, known: Knowledge) -> tuple[PyTree, Array]:
    given = (Batched.leading(part, known.moments.count.ndim) for part in known[1:])
    return apply(mode, _updated, known.family, *given)


def posterior(
    family: Family,
    prior: Prior | Posterior | Callable[[PyTree], Any],
    x: Any,
    *,
    weights: Any = None,
    groups: Any = None,
    nan_policy: NanPolicy = "raise",
    data: Any = None,
    method: Method | None = None,
) -> Posterior:
    """The posterior of η for each sample of a batch. The other arguments are those of `fit`.

    Args:
        prior: an `ef.Prior`; an earlier result, to go on from it; or a JAX function from one η
            (θ on a curve) to the log of its density with respect to η.
        x: as for `fit`, a `Summary` included. It may have no rows.
        method: by default "exact" where there is a closed form, else "quadrature" for one or two
            parameters, else "laplace".

    Bad data raises `ValueError` in an unbatched call. Any other failure, such as an improper
    posterior, sets that fit's status, and the call issues one `FitWarning`.

    >>> import expfam_jax as ef
    >>> uniform = ef.Prior(statistic=0.5, count=2)
    >>> coin = ef.inference.posterior(ef.families.bernoulli(), uniform, [1, 1, 0])
    >>> coin.method, float(coin.count), round(float(1 / coin.evidence), 9)
    ('exact', 5.0, 12.0)
    """
    require_family(family)
    if not (isinstance(prior, Prior | Posterior) or callable(prior)):
        raise TypeError(
            f"prior must be an ef.Prior, a Posterior or a function, not {type(prior).__name__}."
        )
    with read_source("posterior", family, x, weights, groups, nan_policy, data, prior) as source:
        mode, event = source.mode, source.event
        method = _choose(method, family, event, isinstance(prior, Prior))
        rows = source.summary()
        if not mode.traced:
            source.refuse_alone(np.isnan(np.asarray(rows.n)))

        labels, first, log_prior = rows._labels, None, None
        if isinstance(prior, Posterior):
            known, log_prior = in_mode(mode, prior._update.now), prior._solved.target.log_prior
            update, labels = next_update(mode, known, prior._labels, rows)
        else:
            if isinstance(prior, Prior):
                first = read_prior(mode, family, event, prior)
            else:
                log_prior = LogPrior(prior)
            update = first_update(mode, family, first, rows)

        batch = update.source.shape
        solved = reshape_batch(solve(mode, method, log_prior, flat(update.now, batch)), 1, batch)
        if not mode.traced and (status := np.asarray(solved.status)).any():
            if first is not None:
                blame_prior(mode, family, first, status)
            _failures.warn(_failures.reasons(status), labels)
        if log_prior is not None:
            return mode.output(Posterior(update, solved, method, labels))
        statistic, count = _as_prior(mode, update.now)
        return mode.output(ConjugatePosterior(statistic, count, update, solved, method, labels))
